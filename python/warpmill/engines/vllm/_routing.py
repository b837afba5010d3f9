"""Gives `warpmill.moe` the logits, as it routes in less time than vLLM, and for a few tokens in no launch at all."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from warpmill.engines.vllm._offer import plain

if TYPE_CHECKING:
    from torch import Tensor

# Only vLLM's router knows to skip a batch's padding, which could call for more experts. So ours takes batches that have
# little of it, and those that call for nearly all experts anyway.
_FEW_TOKENS, _ROWS_FOR_EACH_EXPERT = 4, 4
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def settings_of(runner: Any) -> dict[str, Any] | None:
    """What `moe` needs to route as the runner does, apart from the bias; or None if it cannot."""
    if type(runner) is not MoERunner or type(runner.router).__name__ not in _ROUTERS:
        return None
    router, layer = runner.router, runner.routed_experts
    fields, experts = vars(router), router.global_num_experts
    groups = fields.get("num_expert_group", 1)
    extras = router.eplb_state, router.bias_vl, fields.get("_hash_indices_table")
    if (
        any(extra is not None for extra in extras)
        or router.scoring_func not in ("softmax", "sigmoid")
        or layer.expert_map_manager.num_fused_shared_experts
        or layer.apply_router_weight_on_input
        or experts != layer.moe_config.num_experts
        or not (groups <= 32 and experts > groups and experts % groups == 0)  # Else vLLM routes in another way.
    ):
        return None
    return {
        "top_k": router.top_k, "score": router.scoring_func, "renormalize": router.renormalize, "groups": groups,
        "top_groups": fields.get("topk_group", 1), "factor": fields.get("routed_scaling_factor", 1.0),
    }  # fmt: skip


class FusedRouting:
    """Stands in for the method of one runner that routes and then calls its experts."""

    def __init__(self, runner: Any, settings: dict[str, Any]) -> None:
        self.runner, self.settings, self.stock = runner, settings, runner._apply_quant_method
        self.types = {runner.routed_experts.moe_config.in_dtype, torch.float32}

    def arguments(self) -> dict[str, Any]:
        bias = plain(getattr(self.runner.router, "e_score_correction_bias", None))
        return {"ranking_bias": bias, "expert_map": self.runner.routed_experts.expert_map, **self.settings}

    def routes(self, rows: int) -> bool:
        experts = self.runner.router.global_num_experts
        return bool(rows <= _FEW_TOKENS or rows * self.settings["top_k"] >= _ROWS_FOR_EACH_EXPERT * experts)

    def each_logits(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty(len(x), self.runner.router.global_num_experts, dtype=dtype) for dtype in self.types]

    def take(self) -> None:
        self.runner._apply_quant_method = self._apply

    def _apply(self, *, hidden_states: Tensor, router_logits: Tensor, **rest: Any) -> Any:
        runner, router = self.runner, self.runner.router
        is_watched = router.capture_fn is not None or router._routing_replay_out is not None
        if not self.routes(len(hidden_states)) or is_watched or router_logits.dtype not in self.types:
            return self.stock(hidden_states=hidden_states, router_logits=router_logits, **rest)
        runner._maybe_apply_shared_experts(rest["shared_experts_input"], SharedExpertsOrder.NO_OVERLAP)
        experts = runner.routed_experts.quant_method.moe_kernel.fused_experts
        result = experts.route_and_apply(hidden_states, logits=router_logits, **self.arguments())
        shared = runner._shared_experts
        if rest["shared_experts_overlapping"]:
            shared.wait()
        return None if shared is None else shared.output, result
