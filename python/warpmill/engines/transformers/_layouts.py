"""From a model's `quantization_config` to the layout of its 4-bit or INT8 weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from warpmill import checkpoints
from warpmill.nn._experts import UnfitError
from warpmill.nn._int8 import COMPRESSED_INT8
from warpmill.nn._packed import Layout

_COMPRESSED_FORMATS = ("pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
_COLUMNS = ("qweight", "qzeros", "scales")


def _require(name: str, value: Any, *known: Any) -> None:
    if (value.lower() if isinstance(value, str) else value) not in known:
        raise UnfitError(f"{name} is {value!r}")


def _checked_group(described: dict[str, Any]) -> int | None:
    size: int | None = described.get("group_size")
    if size is not None and size > 0 and size % 32:
        raise UnfitError(f"group_size is {size}")
    return size


def _compressed_int8(described: dict[str, Any], groups: list[dict[str, Any]]) -> Layout:
    for group in groups:
        _require("format", group.get("format") or described.get("format"), "int-quantized")
        _require("output_activations", group.get("output_activations"), None)
        for name, strategy in ("weights", "channel"), ("input_activations", "token"):
            values = group.get(name) or {}
            _require(f"num_bits of {name}", values.get("num_bits"), 8)
            _require(f"type of {name}", values.get("type"), "int")
            _require(f"symmetric of {name}", values.get("symmetric", True), True)
            _require(f"strategy of {name}", values.get("strategy"), strategy, "tensor")
    return COMPRESSED_INT8


def _compressed(described: dict[str, Any]) -> Layout | None:
    groups = [group for group in (described.get("config_groups") or {}).values() if isinstance(group, dict)]
    weights = [group.get("weights") or {} for group in groups]
    has_4_bits = any(each.get("num_bits") == 4 for each in weights)
    if not has_4_bits and not any((each.get("num_bits"), each.get("type")) == (8, "int") for each in weights):
        return None
    # Early INT8 checkpoints say "frozen", and their format that they are compressed.
    _require("quantization_status", described.get("quantization_status"), "compressed", *["frozen"] * (not has_4_bits))
    for name in "transform_config", "kv_cache_scheme":
        if described.get(name):
            raise UnfitError(f"{name} is set")
    _require("the format of sparsity_config", (described.get("sparsity_config") or {}).get("format"), None, "dense")
    if not has_4_bits:
        return _compressed_int8(described, groups)
    for group, each in zip(groups, weights, strict=True):
        _require("num_bits", each.get("num_bits"), 4)
        _require("format", group.get("format") or described.get("format"), *_COMPRESSED_FORMATS)
        _require("strategy", each.get("strategy"), None, "group", "channel", "tensor_group")
        _require("output_activations", group.get("output_activations"), None)
        if each.get("type") != "float":
            _require("input_activations", group.get("input_activations"), None)
            _checked_group(each)
    sizes = {each.get("group_size") for each in weights}
    return Layout(
        partial(checkpoints.from_compressed_tensors, group_size=sizes.pop() if len(sizes) == 1 else None),
        checkpoints.to_compressed_tensors,
        "weight_packed" if any(each.get("symmetric", True) for each in weights) else "weight_zero_point",
        ("weight_packed", "weight_scale", "weight_zero_point"),
        ("weight_shape", "weight_global_scale", "weight_g_idx"),
        ("input_global_scale",),
    )


def _group_size(described: dict[str, Any]) -> int | None:
    _require("bits", described.get("bits", 4), 4)
    return _checked_group(described)


def _awq(described: dict[str, Any]) -> Layout:
    for name in "version", "format", "checkpoint_format":
        _require(name, described.get(name), None, "gemm")
    _require("zero_point", described.get("zero_point", True), True)
    _require("backend", described.get("backend"), None, "auto", "autoawq")
    read = partial(checkpoints.from_awq, group_size=_group_size(described))
    return Layout(read, checkpoints.to_awq, "qweight", _COLUMNS)


def _gptq(described: dict[str, Any]) -> Layout:
    form = described.get("checkpoint_format") or described.get("format") or "gptq"
    _require("checkpoint_format", form, "gptq", "gptq_v2")
    _require("format", described.get("format"), None, form.lower())
    for name in "is_marlin_format", "dynamic", "rotation", "adapter":
        if described.get(name):
            raise UnfitError(f"{name} is set")
    if not described.get("static_groups") and described.get("group_size") != -1:
        _require("desc_act, for act-order,", bool(described.get("desc_act")), False)
    version = 1 if form.lower() == "gptq" else 2
    read = partial(checkpoints.from_gptq, version=version, group_size=_group_size(described))
    return Layout(read, partial(checkpoints.to_gptq, version=version), "qweight", _COLUMNS, ("g_idx",))


def _modelopt(described: dict[str, Any]) -> Layout | None:
    if "4" not in str(algorithm := described.get("quant_algo")):
        return None
    _require("quant_algo", algorithm, "nvfp4", "w4a16_nvfp4")
    names = ("weight", "weight_scale"), ("weight_scale_2",), ("input_scale", "k_scale", "v_scale")
    return Layout(checkpoints.from_modelopt, checkpoints.to_modelopt, "weight_scale_2", *names)


def layout_of(described: dict[str, Any]) -> Layout | None:
    """None if the checkpoint is of another kind altogether. Raises UnfitError for a setting that is not understood."""
    method = described.get("quant_method")
    if method == "mxfp4":
        return Layout(checkpoints.from_gpt_oss, checkpoints.to_gpt_oss, "blocks", ("blocks", "scales"))
    if method == "fp8" and described.get("expert_dtype") == "fp4":
        return Layout(checkpoints.from_deepseek_v4, checkpoints.to_deepseek_v4, "scale", ("weight", "scale"))
    readers = {"compressed-tensors": _compressed, "awq": _awq, "gptq": _gptq, "modelopt": _modelopt}
    return readers[method](described) if method in readers else None
