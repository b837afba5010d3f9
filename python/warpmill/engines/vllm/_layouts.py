"""The parameters in which each of vLLM's methods loads 4-bit weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from warpmill import checkpoints
from warpmill.engines.vllm._offer import leave_if

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import Tensor

    from warpmill import Unpacked


class Layout(NamedTuple):
    """`read` is given the parameters of `packed` and then `beside`, and `write` returns the first again."""

    packed: tuple[str, ...]
    read: Callable[..., Unpacked]
    write: Callable[[Unpacked], Mapping[str, Tensor]]
    beside: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    group: int = -1
    """Of INT4, if it is not a whole row."""


def _fp4(codes: str, read: Callable[..., Unpacked], beside: tuple[str, ...] = (), *unused: str) -> Layout:
    return Layout((codes, "weight_scale"), read, lambda w: {codes: w.codes, "weight_scale": w.scales}, beside, unused)


# vLLM loads gpt-oss's blocks flat, which is DeepSeek-V4's layout.
MXFP4 = _fp4("weight", checkpoints.from_deepseek_v4)
_MODELOPT = _fp4("weight", checkpoints.from_modelopt, ("weight_scale_2",), "input_scale")
_COMPRESSED_MXFP4 = _fp4("weight_packed", checkpoints.from_compressed_tensors)
_COMPRESSED_NVFP4 = _fp4(
    "weight_packed",
    lambda codes, scales, divisor: checkpoints.from_compressed_tensors(codes, scales, weight_global_scale=divisor),
    ("weight_global_scale",),
    "input_global_scale",
)


def _compressed_int4(method: Any) -> Layout:
    leave_if(method.num_bits != 4, f"weights of {method.num_bits} bits")
    group = method.group_size

    def read(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Unpacked:
        return checkpoints.from_compressed_tensors(codes, scales, weight_zero_point=zeros, group_size=group)

    names = "weight_packed", "weight_scale", *(() if method.symmetric else ("weight_zero_point",))
    return Layout(names, read, checkpoints.to_compressed_tensors, unused=("weight_shape",), group=group)


def _awq(method: Any) -> Layout:
    config = method.quant_config
    leave_if(config.weight_bits != 4, f"weights of {config.weight_bits} bits")
    leave_if(not config.zero_point, "AWQ with no zero points")

    def read(*tensors: Tensor) -> Unpacked:
        return checkpoints.from_awq(*tensors, group_size=config.group_size)

    return Layout(("qweight", "qzeros", "scales"), read, checkpoints.to_awq, group=config.group_size)


def _gptq(method: Any) -> Layout:
    config = method.quant_config
    leave_if(config.weight_bits != 4, f"weights of {config.weight_bits} bits")
    leave_if(config.desc_act and config.group_size != -1, "act-order")
    leave_if(not config.is_sym, "asymmetric GPTQ")

    def read(codes: Tensor, scales: Tensor, zeros: Tensor) -> Unpacked:
        """Symmetric means 8 to vLLM, whatever was stored, and in whichever version."""
        return checkpoints.from_gptq(codes, zeros, scales, group_size=config.group_size)._replace(zeros=None)

    return Layout(("qweight", "scales"), read, checkpoints.to_gptq, ("qzeros",), group=config.group_size)


def _modelopt_linear(method: Any) -> Layout | None:
    from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

    if method.spec.weight != kNvfp4Static:
        return None
    leave_if(type(method.fmt).__name__ not in ("FormatScheme", "_DropInputScale"), type(method.fmt).__name__)
    return _MODELOPT


_LAYOUTS: dict[str, Callable[[Any], Layout | None]] = {
    **dict.fromkeys(("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"), lambda _: MXFP4),
    **dict.fromkeys(("CompressedTensorsWNA16MoEMethod", "CompressedTensorsWNA16"), _compressed_int4),
    **dict.fromkeys(("CompressedTensorsW4A4Mxfp4MoEMethod", "CompressedTensorsW4A4Mxfp4"), lambda _: _COMPRESSED_MXFP4),
    **dict.fromkeys(("CompressedTensorsW4A4Nvfp4MoEMethod", "CompressedTensorsW4A4Fp4"), lambda _: _COMPRESSED_NVFP4),
    **dict.fromkeys(("AutoAWQMoEMethod", "AutoAWQMarlinLinearMethod", "AutoAWQLinearMethod"), _awq),
    **dict.fromkeys(("AutoGPTQMoEMethod", "AutoGPTQLinearMethod"), _gptq),
    "ModelOptNvFp4FusedMoE": lambda _: _MODELOPT,
    "ModelOptLinearMethod": _modelopt_linear,
}


def layout_of(layer: Any) -> Layout | None:
    """None if its method is no 4-bit one that we know. Classes are told by name, so a subclass is unknown."""
    method = layer.quant_method
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    return _LAYOUTS.get(type(method).__name__, lambda _: None)(method)
