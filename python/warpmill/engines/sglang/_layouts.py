"""The layout in which each of SGLang's methods loads 4-bit weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warpmill import checkpoints
from warpmill.engines._layouts import COMPRESSED_NVFP4, MODELOPT, MXFP4, Layout, awq, by_columns, compressed_int4, gptq
from warpmill.engines._policy import leave_if
from warpmill.engines.sglang._known import maker_of

if TYPE_CHECKING:
    from collections.abc import Callable

    from warpmill import Unpacked

_DEEPSEEK_V4 = Layout(
    ("weight", "weight_scale_inv"),
    checkpoints.from_deepseek_v4,
    lambda weights: {"weight": weights.codes, "weight_scale_inv": weights.scales},
)


def _compressed_linear(scheme: Any) -> Layout:
    leave_if(scheme.has_g_idx, "act-order")
    return compressed_int4(32 // scheme.pack_factor, scheme.group_size, scheme.symmetric)


def _compressed_experts(scheme: Any) -> Layout:
    leave_if(scheme.actorder == "group", "act-order")
    leave_if(not scheme.sym, "experts' zero points, which SGLang reads in another order than the checkpoint's")
    return by_columns(("weight_packed", "weight_scale"), scheme.num_bits, scheme.group_size, "weight_shape")


_LAYOUTS: dict[str, Callable[[Any], Layout]] = {
    "Mxfp4MoEMethod": lambda _: MXFP4,
    "Mxfp4FlashinferCutlassMoEMethod": lambda _: _DEEPSEEK_V4,
    "CompressedTensorsWNA16": _compressed_linear,
    "CompressedTensorsWNA16MoE": _compressed_experts,
    **dict.fromkeys(("CompressedTensorsW4A16Fp4", "CompressedTensorsW4A16Nvfp4MoE"), lambda _: COMPRESSED_NVFP4),
    **dict.fromkeys(("AWQLinearScheme", "AWQMarlinLinearScheme", "AWQMoEScheme"), awq),
    **dict.fromkeys(("GPTQMarlinLinearScheme", "GPTQMarlinMoEScheme"), lambda scheme: gptq(scheme, "g_idx")),
    **dict.fromkeys(
        ("ModelOptFp4LinearMethod", "ModelOptNvFp4A16LinearMethod", "ModelOptNvFp4FusedMoEMethod"), lambda _: MODELOPT
    ),
}


def is_four_bit(layer: Any) -> bool:
    """Classes are told by name, so a subclass is unknown."""
    return type(maker_of(layer)).__name__ in _LAYOUTS


def layout_of(layer: Any) -> Layout:
    return _LAYOUTS[type(maker_of(layer)).__name__](maker_of(layer))


def swap_halves(weights: Unpacked) -> Unpacked:
    rows = weights.codes.shape[-2] // 2
    return checkpoints.join(*(checkpoints.narrow(weights, -2, first, rows) for first in (rows, 0)))
