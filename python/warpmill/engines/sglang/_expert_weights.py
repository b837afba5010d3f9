"""A FusedMoE's weights, as arguments of `warpmill.moe`. They are looked up in each call, so SGLang may rewrite them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat

from warpmill.engines.sglang import _packing
from warpmill.engines.sglang._known import block_size_of, require, require_known, require_known_layer
from warpmill.engines.sglang._layouts import layout_of, swap_halves

if TYPE_CHECKING:
    from collections.abc import Iterable

    from warpmill import Packed
    from warpmill.engines.sglang._server import Server


def _of_both(*endings: str) -> list[str]:
    return [f"{matrix}_{ending}" for matrix in ("w13", "w2") for ending in endings]


# SGLang makes these for its own kernels, and loads nothing into them.
_DERIVED = _of_both("blockscale_swizzled", "g_idx_sort_indices", "weight_g_idx")


def _require_runner(layer: Any, *runners: str) -> None:
    runner = getattr(layer.runner_backend, "value", None)
    require(runner in runners, f"SGLang chose the back end {runner}")


def _require_gates(layer: Any, rows: int, width: int) -> None:
    require(rows == width * (2 if layer.moe_runner_config.is_gated else 1), "the weights' shapes do not match is_gated")


class PlainWeights:
    def __init__(self, layer: Any) -> None:
        tensors = _of_both("weight", "weight_bias", "weight_scale", "weight_scale_inv", "input_scale")
        self.has_blocks = block_size_of(layer, tensors) is not None
        _require_runner(layer, "triton", "deep_gemm")  # The others rearrange the weights, or do the routing themselves.
        _require_gates(layer, layer.w13_weight.shape[1], layer.w2_weight.shape[2])
        is_scaled = layer.w13_weight.dtype in (torch.float8_e4m3fn, torch.int8)
        self.scale_name = is_scaled and (
            "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
        )
        self.device = layer.w2_weight.device

    def __repr__(self) -> str:
        return repr(vars(self))

    def _matrix(self, layer: Any, name: str) -> Any:
        data = getattr(layer, f"{name}_weight")
        if not self.scale_name:
            return data
        scale = getattr(layer, f"{name}_{self.scale_name}")
        return data, scale if self.has_blocks else scale.reshape(data.shape[0], -1, 1)

    def operands(self, layer: Any) -> dict[str, Any]:
        first_scale = getattr(layer, "w13_input_scale", None)
        return {
            "w1": self._matrix(layer, "w13"),
            "w2": self._matrix(layer, "w2"),
            "bias1": getattr(layer, "w13_weight_bias", None),
            "bias2": getattr(layer, "w2_weight_bias", None),
            "activation_scales": None if first_scale is None else (first_scale, layer.w2_input_scale),
        }

    to_plan_with = operands

    def take(self, _: object) -> None:
        """They are run as they are."""


class PackedWeights:
    """Padding that SGLang gives the experts' width holds zeros, and is run with the rest."""

    def __init__(self, layer: Any, owner: Any, server: Server) -> None:
        require(server.why_no_packed_experts is None, str(server.why_no_packed_experts))
        require(_packing.is_held(layer), "SGLang has rearranged the weights")
        require(not getattr(layer, "inference_moe_w13_interleaved", False), "the model interleaves its weights")
        _require_runner(layer, "marlin", "triton", "triton_kernel", "flashinfer_mxfp4")
        require_known(layer.quant_config)
        # With two of those runners, the model's router leaves the routing to the runner.
        self.routers = [child for child in owner.children() if isinstance(child, TopK)]
        if layer.runner_backend.is_triton_kernels():  # Any other model's weights would have been loaded transposed.
            require(type(owner).__name__ == "GptOssSparseMoeBlock", "SGLang chose the back end triton_kernel")
        layout, halves = layout_of(layer), 2 if layer.moe_runner_config.is_gated else 1
        is_up_first = getattr(layer.quant_method, "load_up_proj_weight_first", False) and halves == 2
        first = layout.through(swap_halves, swap_halves) if is_up_first else layout
        self.matrices = (
            _packing.Matrix(layer, first, [layer.intermediate_size_per_partition] * halves, "w13_"),
            _packing.Matrix(layer, layout, [layer.hidden_size], "w2_"),
        )
        known = [name for matrix in self.matrices for name in matrix.known]
        require_known_layer(layer, [*known, *_DERIVED, *_of_both("weight_bias")])
        _require_gates(layer, self.matrices[0].form.matrix_shape[0], self.matrices[1].form.matrix_shape[1])
        self.device = self.matrices[0].form.device

    def __repr__(self) -> str:
        return repr(self.matrices)

    def _with_biases(self, layer: Any, weights: Iterable[Packed]) -> dict[str, Any]:
        operands: dict[str, Any] = dict(zip(("w1", "w2"), weights, strict=True))
        operands["precision"] = operands["w1"].precision
        if layer.with_bias or hasattr(layer, "w13_weight_bias"):
            operands |= {"bias1": layer.w13_weight_bias, "bias2": layer.w2_weight_bias}
        return operands

    def operands(self, layer: Any) -> dict[str, Any]:
        return self._with_biases(layer, [matrix.weights() for matrix in self.matrices])

    def to_plan_with(self, layer: Any) -> dict[str, Any]:
        return self._with_biases(layer, [matrix.blank() for matrix in self.matrices])

    def take(self, layer: Any) -> None:
        for name in set(_DERIVED) & layer._parameters.keys():
            setattr(layer, name, None)
        _packing.take(layer, self.matrices)
        layer.dispatcher.skip_local_expert_mapping = False
        for router in self.routers:
            router.topk_config.output_format = TopKOutputFormat.STANDARD
