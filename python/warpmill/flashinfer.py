"""The grouped calls of FlashInfer's `deep_gemm.py`, under its signatures. Each writes `d` and returns None.

`compiled_dims` is accepted and changes nothing. FP32 scales are used as they are, not cut to powers of two.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill._attributes import require_tensor
from warpmill._gemm import fp8_gemm

if TYPE_CHECKING:
    from torch import Tensor

    from warpmill._types import Operand, Recipe

__all__ = ["m_grouped_fp8_gemm_nt_contiguous", "m_grouped_fp8_gemm_nt_masked"]


def m_grouped_fp8_gemm_nt_contiguous(
    a_fp8: Operand,
    b_fp8: Operand,
    d: Tensor,
    m_indices: Tensor,
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
) -> None:
    """d[i] = a[i] @ b[m_indices[i]].T. Rows whose id is -1 are left as they were."""
    fp8_gemm(a_fp8, b_fp8, ids=require_tensor(m_indices, "m_indices"), out=require_tensor(d, "d"), recipe=recipe)


def m_grouped_fp8_gemm_nt_masked(
    a_fp8: Operand,
    b_fp8: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    compiled_dims: str = "nk",
) -> None:
    """d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T. Other rows are left as they were."""
    counts = require_tensor(masked_m, "masked_m")
    fp8_gemm(a_fp8, b_fp8, counts=counts, out=require_tensor(d, "d"), expected_m=expected_m, recipe=recipe)
