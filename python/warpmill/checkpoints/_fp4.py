"""The layouts whose codes are E2M1, two to a byte."""

from __future__ import annotations

import torch
from torch import Tensor

from warpmill._attributes import require_tensor
from warpmill._pack import Unpacked
from warpmill.checkpoints._checks import ceil_div, checked, require_format
from warpmill.checkpoints._matrices import factors_of

_BYTES = torch.uint8, torch.int8


def _scales_of(codes: Tensor, group: int) -> tuple[int, ...]:
    return (*codes.shape[:-1], ceil_div(2 * codes.shape[-1], group))


def mxfp4(codes: Tensor, name: str, scales: Tensor) -> Unpacked:
    scales = checked(name, scales, torch.uint8, torch.float8_e8m0fnu, shape=_scales_of(codes, 32))
    return Unpacked(codes.view(torch.uint8), scales.view(torch.uint8), "mxfp4", group=32)


def nvfp4(codes: Tensor, weight_scale: Tensor, name: str, global_scale: Tensor) -> Unpacked:
    scales = checked("weight_scale", weight_scale, torch.float8_e4m3fn, shape=_scales_of(codes, 16))
    matrices, given = codes.shape[:-2], require_tensor(global_scale, name).shape
    shape = given if given in (matrices, (*matrices, 1), (), (1,)) else matrices
    return Unpacked(codes, scales, "nvfp4", None, checked(name, global_scale, torch.float32, shape=shape), 16)


def global_scale_of(weights: Unpacked) -> Tensor:
    """One for each matrix."""
    rows = factors_of(weights)[..., 0]
    if (rows.view(torch.int32) != rows[..., :1].view(torch.int32)).any():
        raise ValueError("the rows' global scales differ: `narrow` the weights to the matrices that were joined")
    return rows[..., 0].clone()


def from_gpt_oss(blocks: Tensor, scales: Tensor) -> Unpacked:
    """From `*_blocks` [..., N, K / 32, 16] and `*_scales`. Gates and ups stay interleaved, which `moe` must be told."""
    blocks = checked("blocks", blocks, torch.uint8)
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"blocks has shape {list(blocks.shape)}: it must be [..., N, K / 32, 16]")
    return mxfp4(blocks.flatten(-2), "scales", scales)


def to_gpt_oss(weights: Unpacked) -> dict[str, Tensor]:
    require_format(weights, "mxfp4")
    if weights.codes.shape[-1] % 16:
        raise ValueError(f"K is {2 * weights.codes.shape[-1]}: this layout holds only multiples of 32")
    return {"blocks": weights.codes.unflatten(-1, (-1, 16)), "scales": weights.scales}


def from_deepseek_v4(weight: Tensor, scale: Tensor) -> Unpacked:
    """From an expert's `weight` of int8 [..., N, K / 2], and its `scale`."""
    return mxfp4(checked("weight", weight, *_BYTES), "scale", scale)


def to_deepseek_v4(weights: Unpacked) -> dict[str, Tensor]:
    require_format(weights, "mxfp4")
    return {"weight": weights.codes.view(torch.int8), "scale": weights.scales.view(torch.float8_e8m0fnu)}


def from_modelopt(weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Unpacked:
    """NVFP4. Activations are not quantised, so `input_scale` has no part."""
    return nvfp4(checked("weight", weight, torch.uint8), weight_scale, "weight_scale_2", weight_scale_2)


def to_modelopt(weights: Unpacked) -> dict[str, Tensor]:
    require_format(weights, "nvfp4")
    return {"weight": weights.codes, "weight_scale": weights.scales, "weight_scale_2": global_scale_of(weights)}
