"""Goes through a model, and takes the layers that we can run."""

from __future__ import annotations

import hashlib
import os
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.platforms import current_platform

import warpmill
from warpmill.engines import _policy
from warpmill.engines._policy import Left, leave_if
from warpmill.engines.vllm import _experts, _linear
from warpmill.engines.vllm._layouts import layout_of
from warpmill.engines.vllm._offer import Offer, require_known

_EXPERTS, _LINEAR = "layers of experts", "linear layers"
# Whoever sets one of these is choosing among vLLM's kernels.
_VARIABLES = {
    _EXPERTS: ("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM", "VLLM_HUMMING_MOE_GEMM_TYPE"),
    _LINEAR: ("VLLM_USE_DEEP_GEMM", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER", "VLLM_DISABLED_KERNELS"),
}
_FOUR_BIT_VARIABLES = """VLLM_MARLIN_INPUT_DTYPE VLLM_MARLIN_USE_ATOMIC_ADD VLLM_HUMMING_INPUT_QUANT_CONFIG
    VLLM_USE_TRITON_AWQ"""
_KERNEL_FIELDS = """ir_op_priority enable_flashinfer_autotune enable_rocm_segmented_attn_autotune enable_cutedsl_warmup
    enable_jit_warmup sparse_indexer_topk_backend moe_backend linear_backend linear_backend_per_quant"""
_CACHE_FACTOR = "WARPMILL_LAYERS"


def _require_free_choice(kind: str, config: Any) -> None:
    leave_if(not current_platform.is_cuda(), "the platform is not CUDA")
    if why := _policy.why_not_card(torch.cuda.get_device_name()):
        raise Left(why)
    leave_if(config.lora_config is not None, "LoRA is on")
    offload = config.offload_config
    leave_if(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size, "weights are offloaded")
    for name in _VARIABLES[kind]:
        leave_if(name in os.environ, f"{name} is set")
    kernels, extra = config.kernel_config, config.additional_config
    require_known(kernels, _KERNEL_FIELDS)
    leave_if(isinstance(extra, dict) and "decode_backend" in extra, "a decode_backend was named")
    # A mega kernel also reads the weights of the shared experts, which are linear layers.
    if kind == _EXPERTS or "mega" in kernels.moe_backend:
        leave_if(kernels.moe_backend != "auto", f"the back end {kernels.moe_backend} was named")
    if kind == _LINEAR:
        leave_if(kernels.linear_backend != "auto" or kernels.linear_backend_per_quant, "a linear back end was named")


def _offer(kind: str, layer: Any, owner: Any, config: Any) -> Offer:
    _require_free_choice(kind, config)
    if layout := layout_of(layer):
        for name in _FOUR_BIT_VARIABLES.split():
            leave_if(name in os.environ, f"{name} is set")
        asked = getattr(config.model_config.quantization_config, "moe" if kind == _EXPERTS else "linear", None)
        leave_if(asked and asked.activation, "a format was named for the activations")
    return _experts.offer(layer, config, owner, layout) if kind == _EXPERTS else _linear.offer(layer, config, layout)


def _kind_of(layer: Any) -> str | None:
    if isinstance(layer, RoutedExperts):
        return _EXPERTS
    is_quantized = isinstance(layer, LinearBase) and not isinstance(layer.quant_method, UnquantizedLinearMethod)
    return _LINEAR if is_quantized else None


def _part_compile_caches(config: Any, taken: list[str]) -> None:
    """vLLM files a graph under its configuration and its variables, and neither tells whose layers it calls."""
    earlier = envs.environment_variables.get(_CACHE_FACTOR, str)()  # A draft model comes second.
    digest = hashlib.sha256(repr((earlier, warpmill.__version__, taken)).encode()).hexdigest()[:16]
    envs.environment_variables[_CACHE_FACTOR] = lambda: digest
    if folder := config.compilation_config.cache_dir:  # One that the user names is used whatever the factors are.
        config.compilation_config.cache_dir = os.path.join(folder, f"warpmill-{digest}")


def take_layers(model: Any) -> str:
    """Returns the line for the log. No layer is changed until all their kernels are ready."""
    config, report = get_current_vllm_config(), _policy.Report()
    offers: dict[str, Offer] = {}
    for name, layer in model.named_modules():
        if kind := _kind_of(layer):
            try:
                offers[name] = _offer(kind, layer, model.get_submodule(name.rpartition(".")[0]), config)
                report.note(kind, None)
            except Exception as why:  # The library's refusals, and a layer of a make that we have not met, too.
                report.note(kind, str(why) if isinstance(why, Left) else repr(why))
    if offers:
        distinct = {offer.key: offer for offer in offers.values()}
        _policy.prepare(call for offer in distinct.values() for call in offer.calls())
        _part_compile_caches(config, list(offers))
        for offer in offers.values():
            offer.take()
    return report.line()
