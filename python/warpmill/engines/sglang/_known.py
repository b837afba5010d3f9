"""Every class and field of SGLang's that we have read. A layer with any other is left to SGLang."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from warpmill.engines import _policy

if TYPE_CHECKING:
    from collections.abc import Collection

_CONFIG = "packed_modules_mapping is_checkpoint_fp8_serialized kv_cache_quant_algo"
_MODELOPT = f"{_CONFIG} exclude_modules"
_EXPERTS = "quant_config runner moe_runner_config"
_LINEAR = "quant_config cutlass_fp8_supported"
_INT4 = "packed_modules_mapping weight_bits pack_factor group_size lm_head_quantized full_config quant_type"
_BLOCKS = "block_quant use_mxfp8 weight_block_size"
# A field that is not listed, such as `use_marlin` or `is_fp4_expert`, must be at its default.
_FIELDS = {
    "MoeRunnerConfig": """num_experts num_local_experts hidden_size intermediate_size_per_partition layer_id top_k
        num_fused_shared_experts params_dtype routing_method_type runner_backend activation is_gated inplace no_combine
        apply_router_weight_on_input no_combine_keep_router_weight routed_scaling_factor gemm1_alpha gemm1_beta
        gemm1_clamp_limit swiglu_limit gate_up_interleaved layer""",
    "Fp8Config": f"""{_CONFIG} activation_scheme ignored_layers use_mxfp8 scale_fmt weight_block_size is_fp4_experts
        is_dsv4_fp4_experts dequant_fp4_to_fp8""",
    "W8A8Fp8Config": _CONFIG,
    "W8A8Int8Config": "packed_modules_mapping quant_description is_dynamic ignore",
    "ModelOptFp8Config": _MODELOPT,
    "CompressedTensorsConfig": f"""{_CONFIG} ignore quant_format target_scheme_map kv_cache_scheme sparsity_ignore_list
        config linear_fp8_config""",
    "UnquantizedFusedMoEMethod": f"{_EXPERTS} with_bias use_deep_gemm w13_swiglu_interleaved",
    "Fp8MoEMethod": f"{_EXPERTS} {_BLOCKS} with_bias _owns_moe_runner",
    **dict.fromkeys(("W8A8FP8MoEMethod", "W8A8Int8MoEMethod"), _EXPERTS),
    "ModelOptFp8MoEMethod": f"{_EXPERTS} cutlass_fp8_supported _moe_runner_backend",
    "CompressedTensorsFusedMoEMethod": "quant_config quantization_config",
    "CompressedTensorsW8A8Fp8MoE": f"{_EXPERTS} {_BLOCKS} weight_quant input_quant static_input_scales",
    "Fp8LinearMethod": f"""{_LINEAR} {_BLOCKS} is_checkpoint_fp8_serialized w8a8_block_fp8_linear w8a8_mxfp8_linear
        mxfp8_dense_backend""",
    "W8A8Fp8LinearMethod": f"{_LINEAR} quantization_config logical_widths",
    "W8A8Int8LinearMethod": "quantization_config logical_widths",
    "CompressedTensorsW8A8Int8": "strategy is_static_input_scheme input_symmetric",
    "ModelOptFp8LinearMethod": f"{_LINEAR} enable_flashinfer_bmm",
    "CompressedTensorsLinearMethod": "quant_config quantization_config",
    "CompressedTensorsW8A8Fp8": "weight_quant strategy is_static_input_scheme weight_block_size w8a8_block_fp8_linear",
    "Mxfp4Config": "packed_modules_mapping is_checkpoint_mxfp4_serialized ignored_layers",
    "Mxfp4MoEMethod": f"""{_EXPERTS} prefix use_triton_kernels with_bias flashinfer_mxfp4_moe_precision num_experts
        intermediate_size_per_partition hidden_size""",
    "Mxfp4FlashinferCutlassMoEMethod": f"{_EXPERTS} prefix _fp8 _swiglu_limit_tensor",
    "CompressedTensorsWNA16": "pack_factor strategy symmetric group_size quant_type kernel_config",
    "CompressedTensorsWNA16MoE": f"""{_EXPERTS} num_bits packed_factor strategy group_size actorder sym num_gpu_experts
        is_k_full""",
    "CompressedTensorsW4A16Fp4": "has_input_global_scale group_size",
    "CompressedTensorsW4A16Nvfp4MoE": f"{_EXPERTS} has_input_global_scale group_size",
    "ModelOptFp4Config": f"{_MODELOPT} is_checkpoint_nvfp4_serialized is_w4a16 group_size",
    "ModelOptFp4LinearMethod": "quant_config quant_mode",
    "ModelOptNvFp4A16LinearMethod": "quant_config",
    "ModelOptNvFp4FusedMoEMethod": f"{_EXPERTS} _moe_runner_backend",
    **dict.fromkeys(("AWQConfig", "AWQMarlinConfig"), f"{_INT4} zero_point modules_to_not_convert"),
    "GPTQMarlinConfig": f"{_INT4} is_sym dynamic",
    **dict.fromkeys(
        ("AWQLinearMethod", "AWQMoEMethod", "GPTQMarlinLinearMethod", "GPTQMarlinMoEMethod"), "quant_config quant_type"
    ),
    **dict.fromkeys(
        ("AWQLinearScheme", "AWQMarlinLinearScheme", "AWQMoEScheme", "GPTQMarlinLinearScheme", "GPTQMarlinMoEScheme"),
        "quant_config kernel moe_runner_config",
    ),
}
# The last is ours, on the method of a layer that is held.
_COMMON_FIELDS = {*vars(torch.nn.Module()), "process_weights_after_loading"}


def require(condition: object, why_not: str) -> None:
    _policy.leave_if(not condition, why_not)


def _is_default(owner: Any, name: str, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return False
    if hasattr(type(owner), name):
        return bool(value == getattr(type(owner), name))
    return value is None or value is False or (isinstance(value, (list, tuple, dict)) and not value)


def require_known(thing: Any) -> None:
    """A subclass is unknown too, as it may compute anything."""
    kind = type(thing)
    require(kind.__module__.startswith("sglang.") and kind.__name__ in _FIELDS, f"{kind.__name__} is not supported")
    known = _COMMON_FIELDS.union(_FIELDS[kind.__name__].split())
    for name, value in vars(thing).items():
        require(name in known or _is_default(thing, name, value), f"{kind.__name__}.{name} is set")


def maker_of(layer: Any) -> Any:
    """The object that made its weights."""
    return getattr(layer, "scheme", None) or layer.quant_method


def require_known_layer(layer: Any, tensors: Collection[str]) -> None:
    method, scheme = layer.quant_method, getattr(layer, "scheme", None)
    for thing in method, scheme, getattr(method, "quant_config", None), getattr(method, "quantization_config", None):
        if thing is not None:
            require_known(thing)
    for name, _ in layer.named_parameters(recurse=False):
        require(name in tensors, f"the parameter {name} is unknown")


def block_size_of(layer: Any, tensors: Collection[str]) -> tuple[int, ...] | None:
    """The weights' block, if they have one, once the layer's method, configuration and `tensors` prove to be known."""
    require_known_layer(layer, tensors)
    block = getattr(maker_of(layer), "weight_block_size", None)
    require(block is None or tuple(block) in _policy.BLOCKS, f"blocks of {block} are not supported")
    return block and tuple(block)
