"""vLLM's layers of experts, on `warpmill.moe`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.quantization.utils.fp8_utils import process_fp8_input_tensor_strategy_moe
from vllm.model_executor.utils import replace_parameter

import warpmill
from warpmill.engines.vllm._expert_settings import METHODS, gate_of, require_understood
from warpmill.engines.vllm._kernel import WarpmillBatchedExperts, WarpmillExperts, hint_for
from warpmill.engines.vllm._offer import Offer, key_of, leave_if, plain, replace_scales, scales_of
from warpmill.engines.vllm._routing import FusedRouting, settings_of

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterator

    from torch import Tensor

_MATRICES = ("w13", "w2")
_SENT_BLOCK = 128  # The only one in which DeepEP quantises.
_SCRATCH: dict[Hashable, dict[int, int]] = {}


class _Experts:
    """The layer keeps vLLM's method, whose class its loader asks for, but has its kernel and its layout from here."""

    def __init__(self, layer: Any, runner: Any) -> None:
        self.layer, self.method, self.moe = layer, layer.quant_method, layer.moe_config
        self.ranks = self.moe.moe_parallel_config
        self.backend_field, block_field = METHODS[type(self.method).__name__]
        self.block = getattr(self.method, block_field, None)
        ends = [end for end in ("weight_scale", "weight_scale_inv") if hasattr(layer, f"w2_{end}")]
        self.scale_names = [f"{matrix}_{end}" for end in ends for matrix in _MATRICES]
        self.is_static = getattr(layer, "w2_input_scale", None) is not None
        self.settings = gate_of(layer) | {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)}
        self.is_batched = self.ranks.use_batched_activation_format
        is_sent = self.ranks.use_all2all_kernels or self.ranks.dp_size > 1
        self.is_sent_in_fp8 = is_sent and list(self.block or ()) == [_SENT_BLOCK] * 2
        self.top_k = self.moe.experts_per_token + layer.expert_map_manager.num_fused_shared_experts
        senders = self.ranks.ep_size if self.is_batched else self.ranks.dp_size * self.ranks.pcp_size
        multiple = 1 if self.is_batched else self.ranks.sp_size
        self.most_rows = -(-self.moe.max_num_tokens // multiple) * multiple * senders
        self.scratch: dict[int, int] = {}
        is_alone = not is_sent and self.ranks.pcp_size == 1 and not self.ranks.use_passthrough_all2all
        routing = settings_of(runner) if is_alone and not envs.VLLM_BATCH_INVARIANT else None
        self.routing = None if routing is None else FusedRouting(runner, routing)

    def scales(self) -> list[Tensor]:
        """From the checkpoint's, without changing the layer."""
        _, hidden, inner = self.layer.w2_weight.shape
        leave_if(self.block and inner % self.block[0], "a block of scales that spans gates and ups")
        widths = [inner] * self.moe.w13_num_shards, [hidden]
        return [
            scales_of(getattr(self.layer, f"{matrix}_weight"), getattr(self.layer, name), self.block, rows)
            for matrix, name, rows in zip(_MATRICES, self.scale_names, widths, strict=False)
        ]

    def operands(self, scales: list[Tensor] | None = None) -> dict[str, Any]:
        """Read for each call, as reloading and balancing may put other tensors in the layer."""
        layer = self.layer
        operands = {"w1": plain(layer.w13_weight), "w2": plain(layer.w2_weight), **self.settings}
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
        operands = self.operands(self.scales())
        if self.is_static:
            operands["activation_scales"] = [scale.max() for scale in operands["activation_scales"]]
        return operands

    def calls(self) -> Iterator[functools.partial[Tensor]]:
        """Every call that the layer can make, in the order of their rows."""
        experts, hidden, _ = self.layer.w2_weight.shape
        empty, most = plain(self.layer.w2_weight).new_empty, self.most_rows
        call = functools.partial(functools.partial, warpmill.moe, **self.loaded_operands())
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
        # Other parts of vLLM tell the layout from the back end, and Triton's is the checkpoint's.
        setattr(method, self.backend_field, type(getattr(method, self.backend_field)).TRITON)
        method.experts_cls = WarpmillBatchedExperts if self.is_batched else WarpmillExperts
        method.process_weights_after_loading = self.finish_loading
        if self.routing:
            self.routing.take()

    def finish_loading(self, layer: Any) -> None:
        """Also runs after each reload."""
        for name, scales in zip(self.scale_names, self.scales(), strict=True):
            replace_scales(layer, name, scales)
        if self.is_static:
            each = plain(layer.w13_input_scale).view(-1), plain(layer.w2_input_scale).view(-1)
            largest = process_fp8_input_tensor_strategy_moe(*each, self.ranks.enable_eplb)
            for matrix, scale in zip(_MATRICES, largest, strict=True):
                replace_parameter(layer, f"{matrix}_input_scale", scale)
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


def offer(layer: Any, config: Any, runner: Any) -> Offer:
    require_understood(layer)
    leave_if(config.parallel_config.enable_elastic_ep, "elastic expert parallelism")
    ours = _Experts(layer, runner)
    leave_if(ours.is_static and ours.block, "static scales with blocks")
    key = key_of(
        layer.w13_weight, layer.w2_weight, *ours.scales(), layer.expert_map, *ours.settings.items(), ours.moe.in_dtype,
        ours.moe.has_bias, ours.is_static, ours.is_batched, ours.is_sent_in_fp8, ours.top_k, ours.most_rows,
        *(ours.routing.arguments().values() if ours.routing else ()),
    )  # fmt: skip
    if key not in _SCRATCH:
        _SCRATCH[key] = ours.scratch_by_rows()
    ours.scratch = _SCRATCH[key]
    return Offer(key, ours.calls, ours.take)
