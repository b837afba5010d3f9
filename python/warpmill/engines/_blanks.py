"""Tensors to prepare kernels with. Nothing reads or writes them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def result_and_input(w: Any, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Of `linear`, for weights that are packed or a `(data, scale)` pair."""
    matrix = w[0] if isinstance(w, tuple) else w
    out, x = (torch.empty(rows, size, dtype=dtype, device=matrix.device) for size in matrix.shape)
    return out, x
