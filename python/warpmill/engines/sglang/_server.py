"""The server's settings, as far as they concern us."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt import runtime_context as context

from warpmill.engines import _policy

# Preparing needs a result of each size in memory.
_MOST_PREPARED_TOKENS = 32768
# The others expect 4-bit weights in the form of SGLang's own kernels, or rearrange them while they load.
_PLAIN_LOADERS = ("auto", "safetensors", "pt", "fastsafetensors", "instanttensor", "mistral", "runai_streamer", "dummy")


@dataclass(frozen=True)
class Server:
    why_no_experts: str | None
    why_no_linear: str | None
    why_no_packed_experts: str | None
    why_no_packed_linear: str | None
    batch_invariant: bool
    most_tokens: int
    is_first_rank: bool


def _why_not_device(device: str, index: int) -> str | None:
    return _policy.why_not_card(torch.cuda.get_device_name(index) if device == "cuda" else device)


def _first_of(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _most_tokens(model_config: Any) -> int:
    schedule, parallel = context.get_schedule(), context.get_parallel()
    prefill = context.max_prefill_buffer_tokens() or max(schedule.max_prefill_tokens, model_config.context_len)
    decode = (schedule.max_running_requests or 0) * (context.max_speculative_num_draft_tokens() or 1)
    # The experts see the tokens of every attention replica.
    return int(min(max(prefill * parallel.attn_dp_size, decode), _MOST_PREPARED_TOKENS))


def _why_not_packing(load_config: Any) -> str | None:
    model, form = context.get_model(), getattr(load_config.load_format, "value", load_config.load_format)
    is_shared = model.weight_cache_mode != "off" or context.remote_instance_transfer_engine_enabled()
    return _first_of(
        {
            f"the load format is {form}": form not in _PLAIN_LOADERS,
            "weights are loaded while the server starts": model.is_startup_weight_load_overlap,
            "weights are shared with another process": is_shared,
            # Its pool would keep the room of the loaded form beside the packed one.
            "the memory saver is on": context.get_exec().features.enable_memory_saver,
        }
    )


def describe(
    *, model_config: Any, load_config: Any, device: str, gpu_id: int, is_draft_worker: bool, **_: object
) -> Server:
    # Only the record of arguments tells the user's choice from SGLang's own.
    given, run, lora = context.get_server_args(), context.get_exec(), context.get_lora()
    why = _why_not_device(device, gpu_id) or _first_of(
        {
            "LoRA is on": lora.enable_lora or lora.lora_paths,
            "--rl-on-policy-target needs a trainer's bits": run.deterministic.rl_on_policy_target,
            "weights are offloaded": run.offload.cpu_offload_gb > 0 or run.offload.offload_group_size > 0,
            "SGLang shares out the SMs": context.get_disagg().enable_pdmux or run.overlap.enable_two_batch_overlap,
        }
    )
    named = (is_draft_worker and given.speculative_moe_runner_backend) or given.moe_runner_backend
    why_no_experts = _first_of(
        {
            f"the back end {named} was named": named != "auto",
            "single-batch overlap is on": run.overlap.enable_single_batch_overlap,
            "the set of experts can change": run.moe.elastic_ep_backend or context.get_parallel().dwdp_size > 1,
        }
    )
    named, chosen = given.fp8_gemm_runner_backend, run.kernel.fp8_gemm_runner_backend
    why_no_linear = _first_of(
        {
            f"the back end {named} was named": named != "auto",
            f"SGLang chose the back end {chosen}": chosen not in ("auto", "deep_gemm"),  # It may rearrange weights.
        }
    )
    why_no_packing, exchange = _why_not_packing(load_config), run.moe.moe_a2a_backend
    why_no_exchange = _first_of({f"the all-to-all back end is {exchange}": exchange != "none"})
    named = given.fp4_gemm_runner_backend
    return Server(
        why or why_no_experts,
        why or why_no_linear,
        why or why_no_experts or why_no_packing or why_no_exchange,
        why or why_no_packing or _first_of({f"the back end {named} was named": named != "auto"}),
        bool(run.deterministic.enable_deterministic_inference),
        _most_tokens(model_config),
        context.get_parallel().tp_rank == 0,
    )
