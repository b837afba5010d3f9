"""Steps into `from_pretrained` for 4-bit or INT8 weights. Transformers lets nobody register a method it knows."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from warpmill.engines.transformers._layouts import layout_of
from warpmill.engines.transformers._survey import NAME, tell
from warpmill.nn._experts import UnfitError

_QUANTIZER = f"{__package__}._quantizer"  # It imports parts of transformers that may still be loading now.


def _quantizer_for(config: Any, is_overridden: bool) -> Any:
    text = config.get_text_config(decoder=True)
    given = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
    if not given or NAME not in (config._experts_implementation, text._experts_implementation):
        return None
    described = given if isinstance(given, dict) else given.to_dict()
    if described.get("quant_method") == "fp8":  # DeepSeek-V4 has this outside its quantization_config.
        described = {"expert_dtype": getattr(text, "expert_dtype", "fp8")} | described
    try:
        if (layout := layout_of(described)) is None:
            return None
        if is_overridden or described.get("dequantize"):
            raise UnfitError("a quantization_config was passed, or asks to dequantise")
        if getattr(config, "distributed_config", None) is not None:
            raise UnfitError("the model is distributed")
    except UnfitError as reason:
        tell("the quantised weights", str(reason))
        return None
    return importlib.import_module(_QUANTIZER).quantizer_for(described, layout)


def install(modeling: Any) -> None:
    if not hasattr(modeling, "convert_and_load_state_dict_in_model"):  # Before version 5, a model cannot name us.
        return
    own_choice, own_load = modeling.get_hf_quantizer, modeling.convert_and_load_state_dict_in_model

    @functools.wraps(own_choice)
    def choose(config: Any, quantization_config: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        if (quantizer := _quantizer_for(config, quantization_config is not None)) is None:
            return own_choice(config, quantization_config, device_map, *args, **kwargs)
        config.quantization_config = quantizer.quantization_config
        return quantizer, config, device_map

    @functools.wraps(own_load)
    def load(model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any) -> Any:
        def load_rest(rest: Any) -> Any:
            return own_load(model, rest, load_config, *args, **kwargs)

        if type(quantizer := load_config.hf_quantizer).__module__ != _QUANTIZER:
            return load_rest(state_dict)
        return quantizer.load(model, state_dict, load_config.device_map, load_rest)

    modeling.get_hf_quantizer, modeling.convert_and_load_state_dict_in_model = choose, load
