"""Lets SGLang load the INT8 experts of a compressed-tensors checkpoint, which it would refuse on a GPU."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.w8a8_int8 import W8A8Int8Config, W8A8Int8MoEMethod

from warpmill.engines.sglang._patches import replaced

if TYPE_CHECKING:
    from warpmill.engines.sglang._server import Server


def _is_int8(values: Any, strategy: str, is_dynamic: bool) -> bool:
    wanted = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": strategy, "dynamic": is_dynamic}
    return all(getattr(values, name, None) == value for name, value in wanted.items())


def loading(server: Server) -> contextlib.AbstractContextManager[None]:
    """A context to load in. They get the method of `--quantization w8a8_int8`, which can run any that we leave."""
    stock = CompressedTensorsConfig.get_quant_method

    def choose(config: Any, layer: Any, prefix: str) -> Any:
        try:
            return stock(config, layer, prefix)
        except NotImplementedError:
            scheme = config.get_scheme_dict(layer, f"{prefix}.0.gate_proj") if isinstance(layer, FusedMoE) else None
            weights, inputs = ((scheme or {}).get(name) for name in ("weights", "input_activations"))
            if _is_int8(weights, "channel", False) and _is_int8(inputs, "token", True):
                return W8A8Int8MoEMethod(W8A8Int8Config())
            raise

    if server.why_no_experts:
        return contextlib.nullcontext()
    return replaced(CompressedTensorsConfig, "get_quant_method", choose)
