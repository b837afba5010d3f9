"""`warpmill.moe` as the experts of one of vLLM's modular kernels, which has a dispatcher around them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)
from vllm.v1.worker.workspace import current_workspace_manager

import warpmill

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch import Tensor


def hint_for(rows: int, capacity: int) -> int:
    """`expected_m` takes few values, so that all can be prepared."""
    return min(capacity, 1 << max(rows - 1, 0).bit_length())


class WarpmillExperts(FusedMoEExpertsModular):  # type: ignore[misc]
    """Tokens with their routing: on one rank, gathered from all, or from DeepEP's high-throughput mode.

    `quant_config` describes only what the dispatcher sends. `operands()` gives the rest of a call, from the layer as it
    is now, and `scratch` the bytes that each number of rows needs.
    """

    def __init__(
        self, *args: Any, operands: Callable[[], dict[str, Any]], scratch: Mapping[int, int], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._operands, self._scratch, self._most_rows = operands, scratch, 0

    # vLLM asks these only of the kernels in its own list.
    _supports_current_device = _supports_no_act_and_mul = _supports_batch_invariance = staticmethod(lambda: True)
    _supports_quant_scheme = _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        return not self.quant_config.is_quantized

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def _scratch_shape(self, rows: int) -> tuple[int]:
        """A workspace that is locked cannot grow, so more rows than it has seen take torch's memory."""
        if not current_workspace_manager().is_locked():
            self._most_rows = max(self._most_rows, rows)
        size = self._scratch.get(rows, 0) if rows <= self._most_rows else 0
        return (-(-size // self.moe_config.in_dtype.itemsize),)

    def workspace_shapes(self, rows: int, _: int, hidden: int, *__: object) -> tuple[tuple[int, ...], ...]:
        return (0,), self._scratch_shape(rows), (rows, hidden)  # The first shares its memory with the result.

    def _routing(
        self, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, is_weighted: bool, **_: Any
    ) -> dict[str, Any]:
        weights = torch.ones_like(topk_weights) if is_weighted else topk_weights
        return {"topk_ids": topk_ids, "topk_weights": weights, "expert_map": expert_map}

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        a1q_scale: Tensor | None,
        workspace2: Tensor,
        apply_router_weight_on_input: bool,
        **rest: Any,
    ) -> None:
        x = hidden_states if a1q_scale is None else (hidden_states, a1q_scale)
        routing = self._routing(is_weighted=apply_router_weight_on_input, **rest)
        warpmill.moe(x, out=output, workspace=workspace2 if workspace2.numel() else None, **routing, **self._operands())

    def route_and_apply(self, x: Tensor, **routing: Any) -> Tensor:
        """Takes as much of vLLM's workspace as `apply` is given, so that it suits either once it is locked."""
        shape, scratch = self._scratch_shape(len(x)), None
        if shape[0]:
            _, scratch = current_workspace_manager().get_simultaneous((tuple(x.shape), x.dtype), (shape, x.dtype))
        return warpmill.moe(x, workspace=scratch, **routing, **self._operands())


class WarpmillBatchedExperts(WarpmillExperts):
    """Each expert's own rows, from DeepEP's low-latency mode, which also weights and adds the results."""

    expects_unquantized_inputs = False  # Its dispatcher refuses that, and follows `quant_config` anyway.

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, rows: int, _: int, hidden: int, *__: object) -> tuple[tuple[int, ...], ...]:
        return (0,), self._scratch_shape(rows), (self.moe_config.num_local_experts, rows, hidden)

    def _routing(self, topk_ids: Tensor, *_: Any, **rest: Any) -> dict[str, Any]:
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        tokens = len(topk_ids) * self.num_dispatchers if ranks is None else int(ranks.num_tokens_across_dp_cpu.sum())
        rows = tokens * topk_ids.shape[1] // self.moe_config.num_experts
        hint = hint_for(rows, self.max_num_tokens * self.num_dispatchers)
        return {"counts": rest["expert_tokens_meta"].expert_num_tokens, "expected_m": hint}
