"""Reads the settings of one of vLLM's layers of experts, and leaves the layer at the first that is not understood."""

from __future__ import annotations

from typing import Any

import torch

from warpmill.engines._policy import leave_if
from warpmill.engines.vllm._offer import require_known

# These subclasses change only how weights are loaded.
_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
# Each method's field for its back end, and for its block of weights.
METHODS = {
    "UnquantizedFusedMoEMethod": ("unquantized_backend", ""),
    "Fp8MoEMethod": ("fp8_backend", "moe_block_shape"),
    "CompressedTensorsW8A8Fp8MoEMethod": ("fp8_backend", "weight_block_size"),
    "CompressedTensorsW8A8Mxfp8MoEMethod": ("fp8_backend", "weight_block_size"),
    "CompressedTensorsW8A8Int8MoEMethod": ("int8_backend", ""),
    "ModelOptFp8MoEMethod": ("fp8_backend", ""),
    "ModelOptMxFp8FusedMoE": ("mxfp8_backend", "weight_block_size"),
}
# We honour these, or they concern only the router, the loader or the sum over ranks.
_FIELDS = """num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation
    device routing_method moe_parallel_config in_dtype router_logits_dtype hidden_dim_unpadded intermediate_pad
    intermediate_size_per_partition intermediate_size_per_partition_unpadded max_num_tokens elastic_ep_max_dp_size
    has_bias has_hash_routing require_decomposed_backend shared_expert_prefix skip_final_all_reduce swiglu_limit
    swiglu_alpha swiglu_beta max_capture_size"""
_PARALLEL_FIELDS = """tp_size pcp_size dp_size ep_size tp_rank pcp_rank dp_rank ep_rank sp_size use_ep all2all_backend
    enable_eplb"""
_DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency")

_PLAIN = {f"{name}{end}": name for name in ("silu", "gelu", "gelu_tanh") for end in ("", "_no_mul")}
_PLAIN["relu2_no_mul"] = "relu2"
# vLLM's kernels have these numbers built in.
_FIXED: dict[str, dict[str, Any]] = {
    "swigluoai": {"alpha": 1.702, "beta": 1.0, "limit": 7.0, "interleaved": True},
    "swiglustep": {"limit": 7.0, "limit_after": True},
}


def require_understood(layer: Any, is_four_bit: bool) -> None:
    method, moe = layer.quant_method, layer.moe_config
    ranks = moe.moe_parallel_config
    leave_if(type(layer).__name__ not in _LAYERS, type(layer).__name__)
    leave_if(not is_four_bit and type(method).__name__ not in METHODS, type(method).__name__)
    # vLLM's own choice for gpt-oss is a kernel that also routes.
    is_chosen = method.moe_kernel is not None or (method.is_monolithic and not is_four_bit)
    leave_if(is_chosen, "the model has chosen a kernel")
    leave_if(moe.moe_backend != "auto", f"the back end {moe.moe_backend} was named")
    require_known(moe, _FIELDS)
    require_known(ranks, _PARALLEL_FIELDS)
    has_dispatcher = ranks.use_all2all_kernels or ranks.use_passthrough_all2all
    leave_if(has_dispatcher and ranks.all2all_backend not in _DISPATCHERS, f"the dispatcher {ranks.all2all_backend}")
    leave_if(moe.in_dtype not in (torch.bfloat16, torch.float16), f"activations in {moe.in_dtype}")
    every_expert = moe.num_experts + layer.expert_map_manager.num_fused_shared_experts
    mapped = moe.num_local_experts if layer.expert_map is None else len(layer.expert_map)
    leave_if(mapped != every_expert, f"a map of {mapped} experts, of {every_expert}")


def gate_of(layer: Any) -> dict[str, Any]:
    """The arguments of `moe` for the layer's activation. vLLM's kernels disagree on the mixtures that are left."""
    name, given = layer.activation.value, {}
    for word in "alpha", "beta", "limit":
        value = getattr(layer.moe_config, f"swiglu_{word}")
        leave_if(value != getattr(layer, f"swiglu_{word}"), f"two values of swiglu_{word}")
        if value is not None:
            given[word] = value
    if name in _FIXED and given.items() <= _FIXED[name].items():
        return _FIXED[name]
    if (name == "swigluoai_uninterleave" and "limit" in given) or (name == "silu" and given.keys() <= {"limit"}):
        return given
    leave_if(name not in _PLAIN or given, f"the activation {name}" + (f" with {', '.join(given)}" if given else ""))
    return {"activation": _PLAIN[name]}
