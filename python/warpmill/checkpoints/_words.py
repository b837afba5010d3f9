"""The layouts that hold eight INT4 codes in a word; and the rest of compressed-tensors'."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from warpmill._attributes import require_tensor
from warpmill._pack import Unpacked
from warpmill.checkpoints._checks import ceil_div, checked, require_format
from warpmill.checkpoints._fp4 import global_scale_of, mxfp4, nvfp4
from warpmill.checkpoints._matrices import group_of, zeros_of

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

_SCALE_TYPES = torch.bfloat16, torch.float16, torch.float32
_AWQ_COLUMNS, _AWQ_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat first, as a dimension of size 1 may have any stride."""
    columns = tensor.shape[-1] * tensor.element_size() // dtype.itemsize
    return tensor.contiguous().view(-1).view(dtype).view(*tensor.shape[:-1], columns)


def _padded(tensor: Tensor, step: int) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, -tensor.shape[-1] % step)) if tensor.shape[-1] % step else tensor


def _split(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _paired(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _nibbles(words: Tensor, count: int, is_awq: bool = False) -> Tensor:
    nibbles = _split(_viewed(words, torch.uint8))
    return (nibbles.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2) if is_awq else nibbles)[..., :count]


def _words(nibbles: Tensor, is_awq: bool = False) -> Tensor:
    eights = _padded(nibbles, 8).unflatten(-1, (-1, 8))
    return _viewed(_paired((eights[..., _AWQ_COLUMNS] if is_awq else eights).flatten(-2)), torch.int32)


def _zero_words(zeros: Tensor, less: int = 0, is_awq: bool = False) -> Tensor:
    """Of zero points [..., N, groups], as [..., groups, N / 8]."""
    stored = zeros.mT - less
    if (stored > 15).any():
        raise ValueError(f"a zero point is outside {less} to {15 + less}: this layout holds no others")
    return _words(stored, is_awq)


def _depth(name: str, k: int, words: int | None = None) -> int:
    if words is not None and ceil_div(k, 8) != words:
        raise ValueError(f"{name} says that K is {k}, but a row has {words} words: a part cut from it needs its own")
    if k % 2:
        raise NotImplementedError(f"{name} says that K is {k}: it must be even")
    return k


def _group(name: str, columns: int, k: int, group_size: int | None) -> int | None:
    """As `pack` takes it."""
    if group_size is not None:
        if group_size < 1 and group_size != -1:
            raise ValueError(f"group_size is {group_size}: it must be positive, or -1 for whole rows")
        if columns != (1 if group_size == -1 else ceil_div(k, group_size)):
            raise ValueError(f"{name} has {columns} groups, which a K of {k} and a group_size of {group_size} do not")
    return group_size if columns > 1 else None


def _group_in(name: str, g_idx: Tensor, k: int, group_size: int | None) -> int:
    if g_idx.shape[-1:] != (k,):
        raise ValueError(f"{name} has shape {list(g_idx.shape)}: it must be [..., {k}]")
    if group_size is None:
        first = g_idx.reshape(-1, k)[0]
        group_size = int((first == first[0]).sum())
    # A part that tensor parallelism cut does not start at group 0.
    steps = torch.arange(k, device=g_idx.device) // (group_size if group_size > 0 else k)
    if (g_idx - g_idx[..., :1] != steps).any():
        raise NotImplementedError(
            f"{name} does not put the inputs in groups of {group_size}: act-order is not supported"
        )
    return group_size


def _in_pieces(k: int) -> Iterator[tuple[slice, slice]]:
    """Of K, and of its bytes. Nibbles take twice the room of codes, and are copied several times."""
    step = max(64, ceil_div(k, 32))
    return ((slice(2 * first, 2 * (first + step)), slice(first, first + step)) for first in range(0, k // 2, step))


def _by_columns(
    codes: Tensor, qzeros: Tensor, scales: Tensor, group_size: int | None, more: int = 0, is_awq: bool = False
) -> Unpacked:
    *matrices, n, pairs = codes.shape
    groups = scales.shape[-2]
    scales = checked("scales", scales, *_SCALE_TYPES, shape=(*matrices, groups, n))
    qzeros = checked("qzeros", qzeros, torch.int32, shape=(*matrices, groups, ceil_div(n, 8)))
    zeros, group = _nibbles(qzeros, n, is_awq).mT + more, _group("scales", groups, 2 * pairs, group_size)
    return Unpacked(codes, scales.mT, "int4", zeros if is_awq or (zeros != 8).any() else None, group=group)


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, group_size: int | None = None) -> Unpacked:
    """AWQ's "gemm" layout, whose `qweight` is [..., K, N / 8]. `group_size` is needed where the last group is short."""
    n = checked("scales", scales, *_SCALE_TYPES).shape[-1]
    *matrices, k, _ = checked("qweight", qweight, torch.int32).shape
    qweight = checked("qweight", qweight, torch.int32, shape=(*matrices, _depth("qweight", k), ceil_div(n, 8)))
    codes = qweight.new_empty((*matrices, n, k // 2), dtype=torch.uint8)
    for inputs, pairs in _in_pieces(k):
        codes[..., pairs] = _paired(_nibbles(qweight[..., inputs, :], n, is_awq=True).mT)
    return _by_columns(codes, qzeros, scales, group_size, is_awq=True)


def to_awq(weights: Unpacked) -> dict[str, Tensor]:
    require_format(weights, "int4")
    *matrices, n, half = weights.codes.shape
    qweight = weights.codes.new_empty((*matrices, 2 * half, ceil_div(n, 8)), dtype=torch.int32)
    for inputs, pairs in _in_pieces(2 * half):
        qweight[..., inputs, :] = _words(_split(weights.codes[..., pairs]).mT, is_awq=True)
    qzeros = _zero_words(zeros_of(weights), is_awq=True)
    return {"qweight": qweight, "qzeros": qzeros, "scales": weights.scales.mT.contiguous()}


def _gptq_offset(version: int) -> int:
    if version not in (1, 2):
        raise ValueError(f'version is {version!r}: it must be 1 for the checkpoint format "gptq", or 2 for "gptq_v2"')
    return 2 - version


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    version: int = 1,
    group_size: int | None = None,
) -> Unpacked:
    """`qweight` is [..., K / 8, N]. Version 1 stores each zero point less 1. If they are all 8, the result has none."""
    more, qweight = _gptq_offset(version), checked("qweight", qweight, torch.int32)
    k = 8 * qweight.shape[-2]
    if g_idx is not None and require_tensor(g_idx, "g_idx").numel():
        k = _depth("g_idx", g_idx.shape[-1], qweight.shape[-2])
        group_size = _group_in("g_idx", g_idx, k, group_size)
    codes = _viewed(qweight.mT, torch.uint8)[..., : k // 2]
    return _by_columns(codes, qzeros, checked("scales", scales, *_SCALE_TYPES), group_size, more)


def to_gptq(weights: Unpacked, *, version: int = 1) -> dict[str, Tensor]:
    require_format(weights, "int4")
    *matrices, _, half = weights.codes.shape
    g_idx = torch.arange(2 * half, dtype=torch.int32, device=weights.codes.device) // group_of(weights)
    return {
        "qweight": _viewed(_padded(weights.codes, 4), torch.int32).mT.contiguous(),
        "qzeros": _zero_words(zeros_of(weights), _gptq_offset(version)),
        "scales": weights.scales.mT.contiguous(),
        "g_idx": g_idx.repeat(*matrices, 1),
    }


def _depth_in(weight_shape: Tensor | Sequence[int], words: Tensor) -> int:
    shapes = torch.as_tensor(weight_shape)
    if shapes.dim() < 1 or shapes.shape[-1] < 2 or shapes[..., -1].unique().numel() != 1:
        raise ValueError(f"weight_shape is {shapes.tolist()}: it must be [N, K], the same for each matrix")
    return _depth("weight_shape", int(shapes.flatten()[-1]), words.shape[-1])


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    *,
    weight_shape: Tensor | Sequence[int] | None = None,
    weight_zero_point: Tensor | None = None,
    weight_global_scale: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    group_size: int | None = None,
) -> Unpacked:
    """INT4 if `weight_packed` is int32; else NVFP4 if there is a global scale, which divides; else MXFP4.

    INT4 needs `weight_shape` where K is no multiple of 8, and `group_size` where the last group is short. Without
    `weight_shape`, words of another number of bits cannot be told from these.
    """
    codes = checked("weight_packed", weight_packed, torch.int32, torch.uint8)
    is_int = codes.dtype == torch.int32
    k = 2 * codes.element_size() * codes.shape[-1]
    if is_int and weight_shape is not None:
        k = _depth_in(weight_shape, codes)
    if weight_g_idx is not None and (require_tensor(weight_g_idx, "weight_g_idx") != -1).any():  # -1 means unset.
        group_size = _group_in("weight_g_idx", weight_g_idx, k, group_size)
    if (weight_global_scale if is_int else weight_zero_point) is not None:
        name = "weight_global_scale" if is_int else "weight_zero_point"
        raise NotImplementedError(f"{name} is given, but weight_packed of {codes.dtype} has none")
    if not is_int:
        if weight_global_scale is None and require_tensor(weight_scale, "weight_scale").dtype != torch.float8_e4m3fn:
            weights = mxfp4(codes, "weight_scale", weight_scale)
        else:
            weights = nvfp4(codes, weight_scale, "weight_global_scale", weight_global_scale)  # type: ignore[arg-type]
            weights = weights._replace(global_scale=weights.global_scale.reciprocal())  # type: ignore[union-attr]
        if group_size not in (None, group_of(weights)):
            raise ValueError(f"group_size is {group_size}: that of {weights.format!r} is {group_of(weights)}")
        return weights
    *matrices, n, _ = codes.shape
    groups = checked("weight_scale", weight_scale, *_SCALE_TYPES).shape[-1]
    scales, zeros = checked("weight_scale", weight_scale, *_SCALE_TYPES, shape=(*matrices, n, groups)), None
    if weight_zero_point is not None:
        stored = checked("weight_zero_point", weight_zero_point, torch.int32, shape=(*matrices, ceil_div(n, 8), groups))
        zeros = _nibbles(stored.mT, n).mT
    group = _group("weight_scale", groups, k, group_size)
    return Unpacked(_viewed(codes, torch.uint8)[..., : k // 2], scales, "int4", zeros, group=group)


def to_compressed_tensors(weights: Unpacked, *, weight_global_scale: Tensor | None = None) -> dict[str, Tensor]:
    """Two FP32 numbers can have the same reciprocal, so NVFP4 needs the `weight_global_scale` that was read."""
    tensors = {"weight_packed": weights.codes, "weight_scale": weights.scales}
    if weights.format == "nvfp4":
        read = from_compressed_tensors(weights.codes, weights.scales, weight_global_scale=weight_global_scale)
        if not global_scale_of(read).allclose(global_scale_of(weights), rtol=0, atol=0, equal_nan=True):
            raise ValueError("weight_global_scale is not the one that these weights were read with")
        return {**tensors, "weight_global_scale": weight_global_scale}  # type: ignore[dict-item]
    if weight_global_scale is not None:
        raise ValueError(f"weight_global_scale is given, but {weights.format!r} has none")
    if weights.format == "int4":
        *matrices, n, half = weights.codes.shape
        tensors["weight_packed"] = _viewed(_padded(weights.codes, 4), torch.int32)
        tensors["weight_shape"] = torch.tensor([n, 2 * half], device=weights.codes.device).repeat(*matrices, 1)
        if weights.zeros is not None:
            tensors["weight_zero_point"] = _zero_words(weights.zeros).mT.contiguous()
    return tensors
