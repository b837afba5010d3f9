"""Quantising to FP8 or INT8, and the layouts of scales."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from warpmill import _core, _torch
from warpmill._attributes import require_tensor
from warpmill._settings import data_of
from warpmill._torch import library
from warpmill._types import NO_OPTIONS, NO_PDL, POWER_OF_TWO_SCALES, SCALE_BLOCK, Operand

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_WHOLE: dict[int, int] = {}  # For is_quantized_whole: the version of each such tensor of scales, by its id.


def _matrices(value: object, name: str) -> Tensor:
    tensor = require_tensor(value, name)
    if tensor.dim() not in (2, 3):
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it must have 2 or 3 dimensions")
    return tensor


def _new_scales(like: Tensor, rows: int, cols: int, dtype: torch.dtype, is_private: bool = False) -> Tensor:
    """Column-major, with each column on 16 bytes. No kernel writes the gaps, and `torch.save` would store them."""
    lead, pitch = like.shape[:-2], (rows + 3) // 4 * 4
    shape, strides = (*lead, rows, cols), (pitch * cols, 1, pitch)[-like.dim() :]
    if is_private or (not _torch.in_dynamo() and isinstance(rows, int) and rows == pitch):
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return like.new_zeros((*lead, cols, pitch), dtype=dtype).as_strided(shape, strides)


def is_quantized_whole(operand: object) -> bool:
    """Whether `quantize` made these very scales from one matrix, and nothing has written them since."""
    if _torch.in_dynamo() or not _WHOLE or not isinstance(operand, (tuple, list)) or len(operand) != 2:
        return False
    return id(operand[1]) in _WHOLE and _WHOLE[id(operand[1])] == operand[1]._version


def _could_be_halves(x: Operand | Tensor, block: tuple[int, int]) -> bool:
    """As a layer's w1, its scales would have the same shape had its gates and ups been quantised apart."""
    is_known = block[0] in (32, 64, SCALE_BLOCK) and not _torch.in_dynamo() and _core.is_plain(x)
    return is_known and data_of(x, "x").dim() == 3 and data_of(x, "x").shape[1] % (2 * block[0]) > block[0]


def quantize(
    x: Operand | Tensor,
    block: tuple[int, int] = (1, SCALE_BLOCK),
    *,
    dtype: torch.dtype | None = None,
    power_of_two: bool = False,
    least_maximum: float = 0.0,
    column_major_scales: bool = False,
    out: Operand | None = None,
    sm_budget: int | None = None,
    pdl: bool = True,
) -> Operand:
    """Quantises `x` [(G,) R, C] to `(data, scale)`, with one FP32 scale for each block of rows by columns.

    Use (1, 128) for activations, (128, 128) for weights and (128, 1) for scales per channel. `dtype` is
    torch.float8_e4m3fn unless given; GEMMs take torch.int8 in blocks of (1, C). `out` is a (data, scale) pair to fill,
    in any strides. `x` may itself be such a pair of FP8, in the same blocks, to requantise it. `least_maximum` stands
    for a block's largest magnitude where that is less.
    """
    down, across = block if isinstance(block, (tuple, list)) and len(block) == 2 else (0, 0)
    if not (isinstance(down, int) and isinstance(across, int) and down > 0 and across > 0):
        raise ValueError(f"block is {block!r}: it must be two positive integers")
    is_noted = out is None and _could_be_halves(x, block)
    if out is None:
        import torch

        like = _matrices(data_of(x, "x"), "x")
        *lead, height, width = like.shape
        rows, cols = (height + down - 1) // down, (width + across - 1) // across
        if column_major_scales:
            scale = _new_scales(like, rows, cols, torch.float32)
        else:
            scale = like.new_empty((*lead, rows, cols), dtype=torch.float32)
        if is_noted:
            with torch.inference_mode(False):  # so that it has a version
                scale = scale.clone() if scale.is_inference() else scale
        out = like.new_empty(like.shape, dtype=dtype or torch.float8_e4m3fn), scale
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise ValueError(f"out is a {type(out).__name__}: it must be a (data, scale) pair")
    elif dtype is not None and dtype != require_tensor(out[0], "data").dtype:
        raise ValueError(f"dtype is {dtype}: it must be left out or be that of out, {out[0].dtype}")
    library().quantize(
        (0 if pdl else NO_PDL, sm_budget, None, None), x=x, data=out[0], scale=out[1], block_rows=down,
        block_cols=across, flags=POWER_OF_TWO_SCALES if power_of_two else 0, least_maximum=least_maximum,
    )  # fmt: skip
    if is_noted:
        _WHOLE[id(out[1])] = out[1]._version
        weakref.finalize(out[1], _WHOLE.pop, id(out[1]))
    return out


def requantize(operand: Operand, block: tuple[int, int] = (1, SCALE_BLOCK)) -> Operand:
    """The same FP8 matrix with scales that are powers of two, as SM100's own kernels need. Values are rounded again."""
    if not isinstance(operand, (tuple, list)):
        raise TypeError(f"operand is a {type(operand).__name__}: it must be a (data, scale) pair")
    return quantize(operand, block, dtype=data_of(operand, "operand").dtype, power_of_two=True)


def _convert(scale: Tensor, cols: int, dtype: torch.dtype, out: Tensor | None, status: Tensor | None = None) -> Tensor:
    if out is None:
        out = _new_scales(scale, scale.shape[-2], cols, dtype)
    elif require_tensor(out, "out").dtype != dtype or out.shape[-1:] != (cols,):
        raise ValueError(f"out is {out.dtype} of shape {list(out.shape)}: it must be {dtype} with {cols} columns")
    library().convert_scales(NO_OPTIONS, from_=scale, to=out, status=status)
    return out


def _typed(value: object, name: str, *dtypes: torch.dtype) -> Tensor:
    tensor = _matrices(value, name)
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has type {tensor.dtype}: it must be {' or '.join(map(str, dtypes))}")
    return tensor


def column_major_scales(scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy of the scales, packed or else in FP32, whose columns are contiguous and each start on 16 bytes."""
    import torch

    cols = _matrices(scale, "scale").shape[-1]
    return _convert(scale, cols, torch.int32 if scale.dtype == torch.int32 else torch.float32, out)


def pack_ue8m0(scale: Tensor, *, out: Tensor | None = None, status: Tensor | None = None) -> Tensor:
    """Packs power-of-two scales [(G,) R, B] into column-major int32 [(G,) R, ceil(B / 4)].

    Nothing is rounded. Any other scale becomes NaN and sets BAD_SCALE in `status`; on the CPU, with no `status`, it
    raises ValueError.
    """
    import torch

    blocks = _typed(scale, "scale", torch.float32, torch.bfloat16, torch.float16).shape[-1]
    return _convert(scale, (blocks + 3) // 4, torch.int32, out, status)


def unpack_ue8m0(packed: Tensor, blocks: int, *, out: Tensor | None = None) -> Tensor:
    """The first `blocks` scales of each row, as column-major FP32."""
    import torch

    words = _typed(packed, "packed", torch.int32).shape[-1]
    if not isinstance(blocks, (int, torch.SymInt)) or blocks < 0 or -(-blocks // 4) != words:
        raise ValueError(f"blocks is {blocks!r}: it must be from {max(0, 4 * words - 3)} to {4 * words}")
    return _convert(packed, blocks, torch.float32, out)
