"""Runs a quantised linear layer. Its tensors are looked up in each call, so SGLang may rewrite or replace them."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.quantization import fp8_utils

import warpmill
from warpmill.engines._blanks import result_and_input
from warpmill.engines.sglang import _packing
from warpmill.engines.sglang._known import block_size_of, maker_of, require, require_known_layer
from warpmill.engines.sglang._layouts import is_four_bit, layout_of

if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor

    from warpmill.engines.sglang._server import Server


class _ScaledWeights:
    def __init__(self, layer: Any, server: Server) -> None:
        require(server.why_no_linear is None, str(server.why_no_linear))
        require(not fp8_utils.use_triton_w8a8_fp8_kernel, "USE_TRITON_W8A8_FP8_KERNEL is set")
        maker = maker_of(layer)
        self.is_int8 = type(maker).__name__ in ("W8A8Int8LinearMethod", "CompressedTensorsW8A8Int8")
        if self.is_int8:
            require(getattr(maker, "input_symmetric", True), "the activations have zero points")
            require(getattr(maker, "strategy", "channel") == "channel", "SGLang has requantised INT8 by tensor")
        tensors = "weight", "bias", "weight_scale", "weight_scale_inv", "input_scale"
        self.has_blocks = block_size_of(layer, tensors) is not None
        require(
            layer.weight.dtype == (torch.int8 if self.is_int8 else torch.float8_e4m3fn),
            f"the weights are {layer.weight.dtype}",
        )
        self.scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"

    def __repr__(self) -> str:
        return repr(vars(self))

    def operands(self, layer: Any) -> dict[str, Any]:
        """Unless they are in blocks, SGLang keeps them as [K, N], with one scale or N of them in any shape."""
        scale = getattr(layer, self.scale_name)
        w = (layer.weight, scale) if self.has_blocks else (layer.weight.T, scale.reshape(-1, 1))
        # SGLang scales each token of INT8, whatever the checkpoint has.
        return {"w": w, "activation_scale": None if self.is_int8 else getattr(layer, "input_scale", None)}

    to_plan_with = operands

    def take(self, _: object) -> None:
        """They are run as they are."""


class _PackedWeights:
    def __init__(self, layer: Any, server: Server) -> None:
        require(server.why_no_packed_linear is None, str(server.why_no_packed_linear))
        require(_packing.is_held(layer), "SGLang has rearranged the weights")
        self.matrix = _packing.Matrix(layer, layout_of(layer), getattr(layer, "logical_widths", ()))
        require_known_layer(layer, [*self.matrix.known, "bias"])

    def __repr__(self) -> str:
        return repr(self.matrix)

    def operands(self, layer: Any) -> dict[str, Any]:
        return {"w": self.matrix.over(layer.warpmill_packed), "precision": self.matrix.form.precision}

    def to_plan_with(self, _: object) -> dict[str, Any]:
        return {"w": self.matrix.blank(), "precision": self.matrix.form.precision}

    def take(self, layer: Any) -> None:
        _packing.take(layer, [self.matrix])


class Linear:
    def __init__(self, layer: Any, server: Server) -> None:
        self.weights = _PackedWeights(layer, server) if is_four_bit(layer) else _ScaledWeights(layer, server)
        self.dtype = layer.params_dtype
        self.options: dict[str, Any] = {"batch_invariant": server.batch_invariant}
        self.stock_apply = None if is_four_bit(layer) else layer.quant_method.apply

    def apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
        if self.stock_apply is not None and (not isinstance(x, torch.Tensor) or x.dtype != self.dtype):
            return self.stock_apply(layer, x, bias)  # SGLang has quantised it, in a layout for its own kernel.
        return warpmill.linear(x, bias=bias, **self.weights.operands(layer), **self.options)

    def calls(self, layer: Any, most: int) -> Iterator[partial[Tensor]]:
        operands = self.weights.to_plan_with(layer)
        out, x = result_and_input(operands["w"], most, self.dtype)
        # A model may add the bias itself, or on one rank only.
        for bias in [None] if getattr(layer, "bias", None) is None else [layer.bias, None]:
            for m in range(1, most + 1):
                yield partial(warpmill.linear, x[:m], bias=bias, out=out[:m], **operands, **self.options)
