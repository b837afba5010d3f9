"""The layout in which each of vLLM's methods loads 4-bit weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warpmill import checkpoints
from warpmill.engines._layouts import COMPRESSED_NVFP4, MODELOPT, MXFP4, Layout, awq, compressed_int4, fp4, gptq
from warpmill.engines._policy import leave_if

if TYPE_CHECKING:
    from collections.abc import Callable

_COMPRESSED_MXFP4 = fp4("weight_packed", checkpoints.from_compressed_tensors)


def _compressed_int4(method: Any) -> Layout:
    return compressed_int4(method.num_bits, method.group_size, method.symmetric)


def _modelopt_linear(method: Any) -> Layout | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

    if method.spec.weight != kNvfp4Static:
        return None
    leave_if(type(method.fmt).__name__ not in ("FormatScheme", "_DropInputScale"), type(method.fmt).__name__)
    return MODELOPT


_LAYOUTS: dict[str, Callable[[Any], Layout | None]] = {
    **dict.fromkeys(("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"), lambda _: MXFP4),
    **dict.fromkeys(("CompressedTensorsWNA16MoEMethod", "CompressedTensorsWNA16"), _compressed_int4),
    **dict.fromkeys(("CompressedTensorsW4A4Mxfp4MoEMethod", "CompressedTensorsW4A4Mxfp4"), lambda _: _COMPRESSED_MXFP4),
    **dict.fromkeys(("CompressedTensorsW4A4Nvfp4MoEMethod", "CompressedTensorsW4A4Fp4"), lambda _: COMPRESSED_NVFP4),
    **dict.fromkeys(("AutoAWQMoEMethod", "AutoAWQMarlinLinearMethod", "AutoAWQLinearMethod"), awq),
    **dict.fromkeys(("AutoGPTQMoEMethod", "AutoGPTQLinearMethod"), gptq),
    "ModelOptNvFp4FusedMoE": lambda _: MODELOPT,
    "ModelOptLinearMethod": _modelopt_linear,
}


def layout_of(layer: Any) -> Layout | None:
    """None if its method is no 4-bit one that we know. Classes are told by name, so a subclass is unknown."""
    method = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    return _LAYOUTS.get(type(method).__name__, lambda _: None)(method)
