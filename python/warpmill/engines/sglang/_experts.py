"""Runs a FusedMoE's experts, on the tokens that its dispatcher brings."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel

import warpmill
from warpmill.engines.sglang._expert_weights import PackedWeights, PlainWeights
from warpmill.engines.sglang._formula import formula_of
from warpmill.engines.sglang._known import require
from warpmill.engines.sglang._layouts import is_four_bit

if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor

    from warpmill.engines.sglang._server import Server

_DEEPEP_BLOCK = 128


class _Experts:
    def __init__(self, layer: Any, owner: Any, server: Server) -> None:
        self.weights = PackedWeights(layer, owner, server) if is_four_bit(layer) else PlainWeights(layer)
        config = layer.moe_runner_config
        self.options = formula_of(config)
        if not layer.runner_backend.is_triton():
            unclear = self.options.keys() & {"interleaved", "limit_after", "weights_on_input", "combine"}
            if layer.runner_backend.is_triton_kernels():
                unclear.discard("interleaved")
            require(not unclear, f"SGLang's runners differ on {', '.join(sorted(unclear))}")
        if getattr(layer.quant_method, "w13_swiglu_interleaved", False):
            self.options["interleaved"] = True
        if layer.should_fuse_routed_scaling_factor_in_topk:
            self.options.pop("factor", None)
        self.options["batch_invariant"] = server.batch_invariant
        # SGLang weighs the first product with its bias.
        has_bias = hasattr(layer, "w13_weight_bias")
        require(not (has_bias and config.apply_router_weight_on_input), "the input is weighted and has a bias")
        require(config.top_k, "top_k is not known")
        self.dtype, self.top_k = layer.params_dtype, config.top_k

    def operands(self, layer: Any) -> dict[str, Any]:
        return {**self.weights.operands(layer), **self.options}

    def to_plan_with(self, layer: Any) -> tuple[partial[Tensor], partial[Tensor]]:
        """What makes a tensor beside the weights, and the layer's call."""
        call = partial(warpmill.moe, **self.weights.to_plan_with(layer), **self.options)
        return partial(torch.empty, device=self.weights.device), call


class Standard(_Experts):
    """Every rank has every token, with ids that count its own experts and are -1 for the others."""

    def __init__(self, layer: Any, owner: Any, server: Server) -> None:
        super().__init__(layer, owner, server)
        config = layer.moe_runner_config
        self.choices = (self.top_k,) if config.no_combine else ()
        self.weighs = (
            not config.no_combine or config.no_combine_keep_router_weight or config.apply_router_weight_on_input
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
        ids, weights = routing.topk_ids, routing.topk_weights if self.weighs else None
        # `inplace` only allows us to overwrite x. The result goes where the all-reduce after it is fastest.
        with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
            out = x.new_empty((*ids.shape, x.shape[1]) if self.choices else x.shape)
        return StandardCombineInput(
            warpmill.moe(x, topk_ids=ids, topk_weights=weights, out=out, **self.operands(layer))
        )

    def calls(self, layer: Any, most: int) -> Iterator[partial[Tensor]]:
        new, call = self.to_plan_with(layer)
        x, out = (new(most, *choices, layer.hidden_size, dtype=self.dtype) for choices in ((), self.choices))
        ids, weights = new(most, self.top_k, dtype=torch.int32), new(most, self.top_k, dtype=torch.float32)
        for m in range(1, most + 1):
            yield partial(call, x[:m], topk_ids=ids[:m], topk_weights=weights[:m] if self.weighs else None, out=out[:m])
        if self.weighs:  # Some routers, such as Llama 4's, keep their weights in 16 bits.
            yield partial(call, x, topk_ids=ids, topk_weights=new(most, self.top_k, dtype=self.dtype), out=out)


class DeepEP(_Experts):
    """Tokens arrive as a list with local ids, or at low latency as [E, M, H] with counts."""

    def __init__(self, layer: Any, owner: Any, server: Server) -> None:
        super().__init__(layer, owner, server)
        is_served = layer.runner_backend.is_deep_gemm() and getattr(layer, "deprecate_flag", True)
        require(is_served, "SGLang does not send DeepEP's tokens to this method")
        self.options.pop("factor", None)  # The model applies it, once the ranks' results are added.

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, scales, ids, weights = dispatch_output[:4]
        out = x.new_empty(x.shape, dtype=self.dtype)
        x = x if scales is None else (x, scales)
        if isinstance(dispatch_output, DeepEPLLDispatchOutput):
            counts, expected_m = dispatch_output.masked_m, dispatch_output.expected_m
            warpmill.moe(x, counts=counts, expected_m=expected_m, out=out, **self.operands(layer))
            return DeepEPLLCombineInput(out, ids, weights)
        warpmill.moe(x, topk_ids=ids, topk_weights=weights, out=out, **self.operands(layer))
        return DeepEPNormalCombineInput(out, ids, weights)

    def calls(self, layer: Any, most: int) -> Iterator[partial[Tensor]]:
        new, call = self.to_plan_with(layer)
        width, dispatcher = layer.hidden_size, layer.dispatcher._inners[0]
        if sender := getattr(dispatcher, "_normal_dispatcher", None):
            data, out = new(most, width, dtype=self.sent_type(sender)), new(most, width, dtype=self.dtype)
            scales = new(most, width // _DEEPEP_BLOCK, dtype=torch.float32)
            ids, weights = new(most, self.top_k, dtype=torch.int64), new(most, self.top_k, dtype=torch.float32)
            for m in range(1, most + 1):
                x = (data[:m], scales[:m]) if sender.use_fp8 else data[:m]
                yield partial(call, x, topk_ids=ids[:m], topk_weights=weights[:m], out=out[:m])
        if sender := getattr(dispatcher, "_low_latency_dispatcher", None):
            experts, rows = layer.num_local_experts, sender.num_max_dispatch_tokens_per_rank * sender.group.size()
            data, out = (new(experts, rows, width, dtype=dtype) for dtype in (self.sent_type(sender), self.dtype))
            x = (data, new(experts, width // _DEEPEP_BLOCK, rows, dtype=torch.float32).mT) if sender.use_fp8 else data
            counts = new(experts, dtype=torch.int32)
            for expected_m in range(1, rows * self.top_k // layer.num_experts + 2):
                yield partial(call, x, counts=counts, expected_m=expected_m, out=out)

    def sent_type(self, sender: Any) -> Any:
        name = sender.deepep_output_dtype.value
        require(name in ("fp8", "bf16"), f"DeepEP sends {name}")
        return torch.float8_e4m3fn if name == "fp8" else self.dtype


def experts(layer: Any, owner: Any, server: Server) -> Standard | DeepEP:
    require(server.why_no_experts is None, str(server.why_no_experts))
    exchange = get_moe_a2a_backend().value
    require(exchange in ("none", "deepep"), f"the all-to-all back end is {exchange}")
    return (Standard if exchange == "none" else DeepEP)(layer, owner, server)
