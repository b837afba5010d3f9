"""vLLM's layers of experts, on `warpmill.moe`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

import warpmill
from warpmill.engines._policy import leave_if
from warpmill.engines.vllm._expert_settings import gate_of, require_understood
from warpmill.engines.vllm._kernel import WarpmillBatchedExperts, WarpmillExperts, hint_for
from warpmill.engines.vllm._offer import Offer, key_of
from warpmill.engines.vllm._packed_experts import PackedExperts
from warpmill.engines.vllm._plain_experts import PlainExperts
from warpmill.engines.vllm._routing import FusedRouting, settings_of

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterator

    from torch import Tensor

    from warpmill.engines._layouts import Layout

_SENT_BLOCK = 128  # The only one in which DeepEP quantises.
_SCRATCH: dict[Hashable, dict[int, int]] = {}


class _Experts:
    """The layer keeps vLLM's method, whose class its loader asks for, but has its kernel and its layout from here."""

    def __init__(self, layer: Any, runner: Any, weights: PlainExperts | PackedExperts) -> None:
        self.layer, self.method, self.moe = layer, layer.quant_method, layer.moe_config
        self.ranks, self.weights = self.moe.moe_parallel_config, weights
        self.settings: dict[str, Any] = gate_of(layer) | {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)}
        self.is_batched = self.ranks.use_batched_activation_format
        is_sent = self.ranks.use_all2all_kernels or self.ranks.dp_size > 1
        self.is_sent_in_fp8 = is_sent and list(weights.block or ()) == [_SENT_BLOCK] * 2
        self.top_k = self.moe.experts_per_token + layer.expert_map_manager.num_fused_shared_experts
        senders = self.ranks.ep_size if self.is_batched else self.ranks.dp_size * self.ranks.pcp_size
        multiple = 1 if self.is_batched else self.ranks.sp_size
        self.most_rows = -(-self.moe.max_num_tokens // multiple) * multiple * senders
        self.scratch: dict[int, int] = {}
        is_alone = not is_sent and self.ranks.pcp_size == 1 and not self.ranks.use_passthrough_all2all
        routing = settings_of(runner) if is_alone and not envs.VLLM_BATCH_INVARIANT else None
        self.routing = None if routing is None else FusedRouting(runner, routing)

    def operands(self) -> dict[str, Any]:
        """Read for each call, as reloading and balancing may put other tensors in the layer."""
        return self.weights.operands() | self.settings

    def calls(self) -> Iterator[functools.partial[Tensor]]:
        """Every call that the layer can make, in the order of their rows."""
        experts, hidden, most = self.moe.num_local_experts, self.weights.hidden, self.most_rows
        empty = functools.partial(torch.empty, device=self.weights.device)
        call = functools.partial(functools.partial, warpmill.moe, **self.weights.loaded_operands(), **self.settings)
        out = empty((experts, most, hidden) if self.is_batched else (most, hidden), dtype=self.moe.in_dtype)
        x = torch.empty_like(out, dtype=torch.float8_e4m3fn if self.is_sent_in_fp8 else None)
        blocks = -(-hidden // _SENT_BLOCK)
        if self.is_batched:
            sent = (x, empty(experts, blocks, most, dtype=torch.float32).mT) if self.is_sent_in_fp8 else x
            for hint in {hint_for(rows, most) for rows in range(most + 1)}:
                yield call(sent, counts=empty(experts, dtype=torch.int32), expected_m=hint, out=out)
            return
        x_scale, weights = empty(most, blocks, dtype=torch.float32), empty(most, self.top_k, dtype=torch.float32)
        each_ids = [empty(most, self.top_k, dtype=dtype) for dtype in (torch.int32, torch.int64)]
        routing, each_logits = (self.routing.arguments(), self.routing.each_logits(x)) if self.routing else ({}, [])
        for rows in range(1, most + 1):
            sent = (x[:rows], x_scale[:rows]) if self.is_sent_in_fp8 else x[:rows]
            given = {"topk_weights": weights[:rows], "expert_map": self.layer.expert_map, "out": out[:rows]}
            yield from (call(sent, topk_ids=ids[:rows], **given) for ids in each_ids)
            if self.routing and self.routing.routes(rows):
                yield from (call(sent, logits=logits[:rows], **routing) for logits in each_logits)

    def scratch_by_rows(self) -> dict[int, int]:
        """It never shrinks, as vLLM sizes its workspace with the most rows. What the library refuses raises here."""
        sizes, most = {}, 0
        for call in self.calls():
            most = max(most, warpmill.workspace_bytes(call.func, *call.args, **call.keywords))
            sizes[call.keywords.get("out", call.args[0]).shape[-2]] = most
        return sizes

    def take(self) -> None:
        method = self.method
        self.weights.take()
        _count_each_write(self.layer)
        method.experts_cls = WarpmillBatchedExperts if self.is_batched else WarpmillExperts
        method.process_weights_after_loading = self.finish_loading
        if self.routing:
            self.routing.take()

    def finish_loading(self, _: object) -> None:
        """Also runs after each reload."""
        self.weights.finish_loading()
        if self.method.moe_kernel is None:
            self._make_kernel()

    def _make_kernel(self) -> None:
        in_fp8 = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [_SENT_BLOCK] * 2}
        sent = FusedMoEQuantConfig.make(**(in_fp8 if self.is_sent_in_fp8 else {}))
        dispatcher = all2all_utils.maybe_make_prepare_finalize(
            self.moe, sent, routing_tables=self.layer._expert_routing_tables(), allow_new_interface=True
        )
        sizes = (dispatcher.max_num_tokens_per_rank(), dispatcher.num_dispatchers()) if self.is_batched else ()
        experts = self.method.experts_cls(self.moe, sent, *sizes, operands=self.operands, scratch=self.scratch)
        self.method.moe_quant_config, self.method.moe_kernel = sent, FusedMoEKernel(dispatcher, experts)


def _count_each_write(layer: Any) -> None:
    """A reload ends a layer once as many elements have come as it has, but gates and ups both write these."""
    recorded, _ = get_layerwise_info(layer).restore_metadata
    for name, rank in ("w13_input_scale", 1), ("w13_weight_shape", 2):
        if name in recorded and recorded[name].ndim == rank:
            recorded[name].weight_loader_numel = recorded[name].numel() * layer.moe_config.w13_num_shards


def offer(layer: Any, config: Any, runner: Any, layout: Layout | None) -> Offer:
    require_understood(layer, layout is not None)
    leave_if(config.parallel_config.enable_elastic_ep, "elastic expert parallelism")
    ours = _Experts(layer, runner, PackedExperts(layer, layout) if layout else PlainExperts(layer))
    key = key_of(
        ours.weights.key(), layer.expert_map, *ours.settings.items(), ours.moe.in_dtype, ours.moe.has_bias,
        ours.is_batched, ours.is_sent_in_fp8, ours.top_k, ours.most_rows,
        *(ours.routing.arguments().values() if ours.routing else ()),
    )  # fmt: skip
    if key not in _SCRATCH:
        _SCRATCH[key] = ours.scratch_by_rows()
    ours.scratch = _SCRATCH[key]
    return Offer(key, ours.calls, ours.take)
