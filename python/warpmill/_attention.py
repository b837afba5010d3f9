"""The logits of multi-query attention, as the indexer of DeepSeek-V3.2 needs them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _route
from warpmill._attributes import require_tensor
from warpmill._settings import Settings, data_of, given_output, options_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

    from warpmill._types import Operand

_ROW_ALIGNMENT = 64  # logits, so that a warp's store never straddles two sectors


def new_logits(q: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """A row for each query of `q` [..., heads, D]."""
    if not isinstance(cols, int) or cols < 0:
        raise ValueError(f"the logits are to have {cols!r} columns: that must be an integer, zero or more")
    pitch = (cols + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    return q.new_empty((require_tensor(q, "q").shape[:-2].numel(), pitch), dtype=dtype)[:, :cols]


def mqa_logits(
    q: Tensor,
    keys: Operand,
    weights: Tensor,
    ends: Tensor,
    *,
    starts: Tensor | None = None,
    pages: Tensor | None = None,
    fill: bool = True,
    compress: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`logits[m, n] = scale[n] * sum(weights[m] * relu(q[m] @ data[n]))`, for `starts[m] <= n < ends[m]`.

    `q` is [M, heads, D] and `keys` is `(data, scale)`, in E4M3. docs/attention.md describes the rest.
    """
    import torch

    if out is None:
        data = data_of(keys, "keys")
        tables = 1 if pages is None else require_tensor(pages, "pages").shape[-1:].numel()
        out = new_logits(require_tensor(q, "q"), tables * data.shape[-2:-1].numel(), out_dtype or torch.float32)
    d, options = given_output(out, out_dtype), options_of(**settings)
    _route.mqa_logits(q, keys, weights, starts, ends, pages, d, status, bool(fill), bool(compress), options)
    return out
