"""Quantising to FP8, and the layouts of scales."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _route
from warpmill._attributes import require_tensor
from warpmill._settings import data_of
from warpmill._types import NO_PDL, SCALE_BLOCK, Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def _matrices(value: object, name: str) -> Tensor:
    tensor = require_tensor(value, name)
    if tensor.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it must have 2 or 3 dimensions")
    return tensor


def _empty_scales(like: Tensor, rows: int, cols: int, dtype: torch.dtype, column_major: bool) -> Tensor:
    lead = like.shape[:-2]
    if not column_major:
        return like.new_empty((*lead, rows, cols), dtype=dtype)
    pitch = -(-rows // 4) * 4  # each column starts on 16 bytes
    return like.new_empty_strided((*lead, rows, cols), (pitch * cols, 1, pitch)[-like.dim() :], dtype=dtype)


def aligned_operand(x: Tensor) -> Operand:
    """Room for `x` in blocks of 1 x 128, in the strides that the tensor-core kernels read fastest."""
    import torch

    *lead, rows, cols = x.shape
    data = x.new_empty((*lead, rows, -(-cols // 16) * 16), dtype=torch.float8_e4m3fn)[..., :cols]
    return data, _empty_scales(x, rows, -(-cols // SCALE_BLOCK), torch.float32, column_major=True)


def quantize(
    x: Operand | Tensor,
    block: tuple[int, int] = (1, SCALE_BLOCK),
    *,
    dtype: torch.dtype | None = None,
    power_of_two: bool = False,
    column_major_scales: bool = False,
    out: Operand | None = None,
    sm_budget: int | None = None,
    pdl: bool = True,
) -> Operand:
    """Quantises `x` [(G,) R, C] to `(data, scale)`, with one FP32 scale for each block of rows by columns.

    Use (1, 128) for activations, (128, 128) for weights and (128, 1) for scales per channel. `dtype` is
    torch.float8_e4m3fn unless given. `out` is a (data, scale) pair to fill, in any strides. `x` may itself be
    such a pair, in the same blocks, to requantise it.
    """
    import torch

    if not isinstance(block, (tuple, list)) or len(block) != 2 or not all(isinstance(n, int) and n > 0 for n in block):
        raise ValueError(f"block is {block!r}: it must be two positive integers")
    if out is None:
        like = _matrices(data_of(x, "x"), "x")
        rows, cols = like.shape[-2:]
        scale = _empty_scales(like, -(-rows // block[0]), -(-cols // block[1]), torch.float32, column_major_scales)
        out = like.new_empty(like.shape, dtype=dtype or torch.float8_e4m3fn), scale
    elif dtype is not None and dtype != require_tensor(out[0], "data").dtype:
        raise ValueError(f"dtype is {dtype}: it must be left out or be that of out, {out[0].dtype}")
    _route.quantize(x, out, block[0], block[1], bool(power_of_two), (0 if pdl else NO_PDL, sm_budget, None, None))
    return out


def requantize(operand: Operand, block: tuple[int, int] = (1, SCALE_BLOCK)) -> Operand:
    """The same FP8 matrix with scales that are powers of two, as SM100's own kernels need. Values are rounded again."""
    if not isinstance(operand, (tuple, list)):
        raise TypeError(f"operand is a {type(operand).__name__}: it must be a (data, scale) pair")
    return quantize(operand, block, dtype=data_of(operand, "operand").dtype, power_of_two=True)


def _convert(scale: Tensor, cols: int, dtype: torch.dtype, out: Tensor | None, status: Tensor | None = None) -> Tensor:
    if out is None:
        out = _empty_scales(scale, scale.shape[-2], cols, dtype, column_major=True)
    elif require_tensor(out, "out").dtype != dtype or out.shape[-1:] != (cols,):
        raise ValueError(f"out is {out.dtype} of shape {list(out.shape)}: it must be {dtype} with {cols} columns")
    _route.convert_scales(scale, out, status)
    return out


def _typed(value: object, name: str, dtype: torch.dtype) -> Tensor:
    tensor = _matrices(value, name)
    if tensor.dtype != dtype:
        raise ValueError(f"{name} has type {tensor.dtype}: it must be {dtype}")
    return tensor


def column_major_scales(scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy of FP32 or packed scales whose columns are contiguous and each start on 16 bytes."""
    return _convert(scale, _matrices(scale, "scale").shape[-1], scale.dtype, out)


def pack_ue8m0(scale: Tensor, *, out: Tensor | None = None, status: Tensor | None = None) -> Tensor:
    """Packs power-of-two FP32 scales [(G,) R, B] into column-major int32 [(G,) R, ceil(B / 4)].

    Nothing is rounded. Any other scale becomes NaN and sets BAD_SCALE in `status`; on the CPU, with no `status`, it
    raises ValueError.
    """
    import torch

    return _convert(scale, -(-_typed(scale, "scale", torch.float32).shape[-1] // 4), torch.int32, out, status)


def unpack_ue8m0(packed: Tensor, blocks: int, *, out: Tensor | None = None) -> Tensor:
    """The first `blocks` scales of each row, as column-major FP32."""
    import torch

    words = _typed(packed, "packed", torch.int32).shape[-1]
    if not isinstance(blocks, int) or blocks < 0 or -(-blocks // 4) != words:
        raise ValueError(f"blocks is {blocks!r}: it must be from {max(0, 4 * words - 3)} to {4 * words}")
    return _convert(packed, blocks, torch.float32, out)
