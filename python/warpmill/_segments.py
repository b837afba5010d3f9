"""GEMM over segments of rows or of K, whose sizes are on the device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._settings import (
    Settings,
    activation_of,
    autocast,
    data_of,
    given_output,
    layout_of,
    options_of,
    result_type,
)
from warpmill._torch import library
from warpmill._types import CONTIGUOUS, K_LENGTHS, K_OFFSETS, LENGTHS, MASKED, NO_OPTIONS, OFFSETS, TF32, Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack


def segment_gemm(
    x: Operand | Tensor,
    weights: Operand | Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    ids: Tensor | None = None,
    counts: Tensor | None = None,
    start_alignment: int = 0,
    weight_indices: Tensor | None = None,
    accumulate: bool = False,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    expected_m: int | None = None,
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """Multiplies each segment of the rows of `x` [M, K] by its own matrix of `weights` [G, K, N].

    Segment i is rows `offsets[i]:offsets[i + 1]`, or the next `lengths[i]`. It takes `weights[i]`, or else
    `weights[weight_indices[i]]`, where -1 skips it. `ids`, `counts` and `start_alignment` are as in `fp8_gemm`.
    With `accumulate` the result is added to `out`. Rows in no segment are left as they were, and are zero in a new
    tensor.
    """
    layout, index = layout_of(
        (OFFSETS, LENGTHS, CONTIGUOUS, MASKED), offsets=offsets, lengths=lengths, ids=ids, counts=counts
    )
    if _torch.autocasts():
        x, weights = autocast(x, weights)
    if out is None:
        _refuse_accumulating(accumulate)
        data, settings["zero_padding"] = data_of(x, "x"), True
        shape = *data.shape[:-1], *data_of(weights, "weights").shape[-1:]
        out = data.new_empty(shape, dtype=result_type(data, out_dtype, data is not x))
    d = out if out_dtype is None else given_output(out, out_dtype)
    library().gemm(
        options_of(settings), layout=layout, a=x, b=weights, d=d,
        c=out if accumulate else None, bias=bias, index=index, weight_index=weight_indices, status=status, alpha=alpha,
        slope=negative_slope, activation=activation_of(activation, negative_slope), flags=TF32 if tf32 else 0,
        expected_m=expected_m, start_alignment=start_alignment,
    )  # fmt: skip
    return out


def _refuse_accumulating(accumulate: bool) -> None:
    if accumulate:
        raise ValueError("accumulate is True: out must be given, to add to")


def k_grouped_gemm(
    a: Operand | Tensor,
    b: Operand | Tensor,
    offsets: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    weight_indices: Tensor | None = None,
    accumulate: bool = False,
    alpha: float = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`out[g] = alpha * a[:, ks] @ b[ks]`, where `ks` is `offsets[g]:offsets[g + 1]`, or the next `lengths[g]`.

    With `a = grad.T` and `b = x`, that is the gradient of each expert's weights. A group with no `ks` gets exactly
    zero. With `accumulate` the result is added to `out`. With `weight_indices`, which needs `out`, each group is
    added to the matrix that it names, or to none for -1.
    """
    layout, index = layout_of((K_OFFSETS, K_LENGTHS), offsets=offsets, lengths=lengths)
    if out is None:
        _refuse_accumulating(accumulate)
        if weight_indices is not None:
            raise ValueError("weight_indices is given: so must out be, to say how many matrices there are")
        data, groups = data_of(a, "a"), max(0, require_tensor(index, "index").numel() - int(layout == K_OFFSETS))
        shape = groups, *data.shape[:1], *data_of(b, "b").shape[-1:]
        out = data.new_empty(shape, dtype=result_type(data, out_dtype, data is not a))
    library().gemm(
        options_of(settings), layout=layout, a=a, b=b, d=given_output(out, out_dtype), c=out if accumulate else None,
        index=index, weight_index=weight_indices, status=status, alpha=alpha, flags=TF32 if tf32 else 0,
    )  # fmt: skip
    return out


def pad_offsets(offsets: Tensor, multiple: int, rows: int, *, status: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Rounds each segment up to a `multiple` of rows. Returns their new offsets, and the new place of each of `rows`.

    A row in no segment gets -1. Both results have the type of `offsets`.
    """
    import torch

    # A size is a tensor under torch.jit.trace, which the boundary refuses.
    if not (isinstance(rows, (int, torch.SymInt)) or torch._C._is_tracing()) or rows < 0:
        raise ValueError(f"rows is {rows!r}: it must be an integer, zero or more")
    padded = require_tensor(offsets, "offsets").new_empty(offsets.shape)
    row_map = offsets.new_empty(rows)
    library().pad_offsets(
        NO_OPTIONS, offsets=offsets, multiple=multiple, padded_offsets=padded, row_map=row_map, status=status
    )
    return padded, row_map
