"""The 16-bit, FP8 or INT8 weights of a layer of experts, which stay as they were loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.model_executor.layers.quantization.utils.fp8_utils import process_fp8_input_tensor_strategy_moe
from vllm.model_executor.utils import replace_parameter

from warpmill.engines._policy import leave_if
from warpmill.engines.vllm._expert_settings import METHODS
from warpmill.engines.vllm._offer import key_of, plain, replace_scales, require_parameters, scales_of

if TYPE_CHECKING:
    from collections.abc import Hashable

    from torch import Tensor

_MATRICES = ("w13", "w2")
_PARTS = ("weight", "weight_scale", "weight_scale_inv", "input_scale", "bias")
_PARAMETERS = ("e_score_correction_bias", *(f"{matrix}_{part}" for matrix in _MATRICES for part in _PARTS))


class PlainExperts:
    def __init__(self, layer: Any) -> None:
        self.layer, self.method, self.moe = layer, layer.quant_method, layer.moe_config
        require_parameters(layer, _PARAMETERS)
        leave_if(self.moe.has_bias != hasattr(layer, "w13_bias"), "biases that are not loaded")
        # vLLM clears the padding only as it lays the weights out.
        sizes = self.moe.hidden_dim_unpadded, self.moe.intermediate_size_per_partition_unpadded
        leave_if(tuple(layer.w2_weight.shape[1:]) != sizes, "padded weights")
        (self.hidden, self.inner), self.device = sizes, layer.w2_weight.device
        self.backend_field, block_field = METHODS[type(self.method).__name__]
        leave_if(
            self.backend_field == "int8_backend" and not self.method.input_quant.symmetric,
            "activations with zero points",
        )
        self.block = getattr(self.method, block_field, None)
        ends = [end for end in ("weight_scale", "weight_scale_inv") if hasattr(layer, f"w2_{end}")]
        self.scale_names = [f"{matrix}_{end}" for end in ends for matrix in _MATRICES]
        self.is_static = getattr(layer, "w2_input_scale", None) is not None
        leave_if(self.is_static and self.block, "static scales with blocks")

    def _scales(self) -> list[Tensor]:
        """From the checkpoint's, without changing the layer."""
        leave_if(self.block and self.inner % self.block[0], "a block of scales that spans gates and ups")
        widths = [self.inner] * self.moe.w13_num_shards, [self.hidden]
        return [
            scales_of(getattr(self.layer, f"{matrix}_weight"), getattr(self.layer, name), self.block, rows)
            for matrix, name, rows in zip(_MATRICES, self.scale_names, widths, strict=False)
        ]

    def key(self) -> Hashable:
        return key_of(self.layer.w13_weight, self.layer.w2_weight, *self._scales(), self.is_static)

    def operands(self, scales: list[Tensor] | None = None) -> dict[str, Any]:
        layer = self.layer
        operands = {"w1": plain(layer.w13_weight), "w2": plain(layer.w2_weight)}
        if self.scale_names:
            first, second = scales or (plain(getattr(layer, name)) for name in self.scale_names)
            operands |= {"w1": (operands["w1"], first), "w2": (operands["w2"], second)}
        if self.moe.has_bias:
            operands |= {"bias1": layer.w13_bias, "bias2": layer.w2_bias}
        if self.is_static:
            operands["activation_scales"] = plain(layer.w13_input_scale), plain(layer.w2_input_scale)
        return operands

    def loaded_operands(self) -> dict[str, Any]:
        """As they will be once the layer is taken."""
        operands = self.operands(self._scales())
        if self.is_static:
            operands["activation_scales"] = [scale.max() for scale in operands["activation_scales"]]
        return operands

    def take(self) -> None:
        # Other parts of vLLM tell the layout from the back end, and Triton's is the checkpoint's.
        setattr(self.method, self.backend_field, type(getattr(self.method, self.backend_field)).TRITON)

    def finish_loading(self) -> None:
        layer = self.layer
        for name, scales in zip(self.scale_names, self._scales(), strict=True):
            replace_scales(layer, name, scales)
        if self.is_static:
            each = plain(layer.w13_input_scale).view(-1), plain(layer.w2_input_scale).view(-1)
            largest = process_fp8_input_tensor_strategy_moe(*each, self.moe.moe_parallel_config.enable_eplb)
            for matrix, scale in zip(_MATRICES, largest, strict=True):
                replace_parameter(layer, f"{matrix}_input_scale", scale)
