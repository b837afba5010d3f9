"""Dense and batched GEMM."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._settings import (
    Settings,
    activation_of,
    autocast,
    choice_of,
    data_of,
    given_output,
    options_of,
    result_type,
)
from warpmill._torch import library
from warpmill._types import TF32, Operand

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor
    from typing_extensions import Unpack

_SCHEDULES = (None, "data_parallel", "split_k", "stream_k")


def _batch_shape(a: Tensor, b: Tensor) -> Sequence[int]:
    import torch

    try:
        return tuple(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    except RuntimeError:
        raise ValueError(f"a has shape {list(a.shape)} and b {list(b.shape)}: their batches must broadcast") from None


def _as_one_batch(tensor: Tensor, name: str, batch: Sequence[int], matrix_rank: int = 2) -> Tensor:
    """With several batch dimensions made into one. That copies a tensor which is broadcast along only some of them."""
    lead, rest = require_tensor(tensor, name).shape[:-matrix_rank], tensor.shape[-matrix_rank:]
    if math.prod(lead) == 1:
        return tensor.view(rest)
    try:
        return tensor.expand(*batch, *rest).flatten(0, len(batch) - 1)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}: it must broadcast to a batch of {list(batch)}"
        ) from None


def _operand_as_one_batch(operand: Operand | Tensor, name: str, batch: Sequence[int]) -> Operand | Tensor:
    if not isinstance(operand, (tuple, list)):
        return _as_one_batch(operand, name, batch)
    return _as_one_batch(operand[0], name, batch), _as_one_batch(operand[1], f"{name}_scale", batch)


def _output_as_one_batch(out: Tensor, batch: Sequence[int]) -> Tensor:
    if require_tensor(out, "out").shape[:-2] != batch:
        raise ValueError(f"out has shape {list(out.shape)}: it must start with the batch, {list(batch)}")
    size = math.prod(out.shape[:-2])
    try:
        return out.view(*(() if size == 1 else (size,)), *out.shape[-2:])
    except RuntimeError:
        raise NotImplementedError(f"out has strides {list(out.stride())}: its batch must have one stride") from None


def gemm(
    a: Operand | Tensor,
    b: Operand | Tensor,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    schedule: str | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`activation(alpha * a @ b + bias + beta * c)`. Strides give the layouts, and batch dimensions broadcast.

    `beta` is 1 unless given. FP32 is exact unless `tf32` is set. An FP8 or INT8 operand may be a `(data, scale)` pair.
    `schedule` forces "data_parallel", "split_k" or "stream_k". docs/gemm.md describes the rest.
    """
    if _torch.autocasts():
        a, b = autocast(a, b)
    left, right = data_of(a, "a"), data_of(b, "b")
    rank = max(left.dim(), right.dim())
    batch = _batch_shape(left, right) if rank > 2 else ()
    if out is None:
        shape = [*batch, *[*left.shape][-2:-1], *[*right.shape][-1:]]
        out = left.new_empty(shape, dtype=result_type(left, out_dtype, left is not a))
    d = out if out_dtype is None else given_output(out, out_dtype)
    if rank > 3:
        a, b = _operand_as_one_batch(a, "a", batch), _operand_as_one_batch(b, "b", batch)
        d = _output_as_one_batch(d, batch)
        c = None if c is None else _as_one_batch(c, "c", batch)
        bias = None if bias is None else _as_one_batch(bias, "bias", batch, matrix_rank=1)
    library().gemm(
        options_of(settings), a=a, b=b, d=d, c=c, bias=bias, alpha=alpha, beta=beta, slope=negative_slope,
        activation=activation_of(activation, negative_slope), flags=TF32 if tf32 else 0,
        schedule=0 if schedule is None else choice_of("schedule", schedule, _SCHEDULES),
    )  # fmt: skip
    return out
