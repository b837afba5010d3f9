"""Takes the place of transformers' quantiser for 4-bit or INT8 weights. Transformers still loads every other tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import FineGrainedFP8Config, QuantizationConfigMixin

from warpmill.engines.transformers._sources import Source, refusal, sources_of
from warpmill.engines.transformers._survey import NAME
from warpmill.nn._int8 import COMPRESSED_INT8, Int8Weight
from warpmill.nn._packed import Layout, PackedLinear, PackedWeight, attach

if TYPE_CHECKING:
    from collections.abc import Callable

_MOST_BYTES_A_WEIGHT = 0.625  # INT4 with a scale and a zero point for each 32.


class Description(QuantizationConfigMixin):
    """As the checkpoint has it. Transformers' own classes need other packages."""

    def __init__(self, **described: Any) -> None:
        vars(self).update(described)


def _require_us(module: Any, inputs: object) -> None:
    if (name := module.config._experts_implementation) != NAME:
        raise NotImplementedError(f"the experts are in Warpmill's form: {name!r} cannot run them, only {NAME!r}")


class Quantizer(HfQuantizer):
    is_trainable = True  # through adapters
    is_compileable = True

    def __init__(self, described: Any, layout: Layout) -> None:
        super().__init__(described, pre_quantized=True)
        self.layout, self.is_int8 = layout, layout is COMPRESSED_INT8
        self.sources: dict[str, Source] = {}
        self.weights: dict[str, PackedWeight] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """The FP8 quantiser's own would decode the weights where there is no GPU."""
        places = {str(place) for place in (kwargs.get("device_map") or {}).values()}
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise refusal("this model", "device_map offloads a part of it")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"dtype is {dtype}: beside these weights it must be torch.bfloat16 or torch.float16")
        return dtype

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        experts = {path: module for path, module in model.named_modules() if hasattr(module, "has_gate")}
        super().preprocess_model(model, dtype, **kwargs)
        for path, module in experts.items():  # The FP8 quantiser puts its own there.
            model.set_submodule(path, module)
        model.quantization_method = NAME  # Other code looks for the modules of the method's own package.
        self.unsurveyed = model, kwargs.get("checkpoint_files")

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        if unsurveyed := vars(self).pop("unsurveyed", None):  # It is called again for an adapter.
            model, files = unsurveyed
            self.sources = sources_of(model, files, self.layout, weight_conversions)
        return super().update_weight_conversions(weight_conversions, *args, **kwargs)  # type: ignore[no-untyped-call]

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if param_name in self.sources:
            return 1 if self.is_int8 else _MOST_BYTES_A_WEIGHT
        return super().param_element_size(model, param_name, param)

    def _pack(self, model: Any, target: str, state: dict[str, Any], device: Any) -> None:
        path, _, name = target.rpartition(".")
        module, source = model.get_submodule(path), self.sources[target]
        old, tensors = getattr(module, name), {own: state[key] for own, key in source.keys.items()}
        like = torch.empty(0, dtype=old.dtype, device=device)
        try:
            weight = (Int8Weight if self.is_int8 else PackedWeight)(
                self.layout, source.stems, source.stacks, tensors, like
            )
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(f"{target}: {error}") from error
        shape = old.mT.shape if getattr(module, "is_transposed", False) else old.shape
        if weight.shape != shape:
            raise ValueError(f"{target} has shape {list(weight.shape)} in the checkpoint: the model's is {list(shape)}")
        # The rest of loading wants a parameter, and would wipe the buffers of a PackedWeight.
        self.weights[target], blank = weight, nn.Parameter(like, requires_grad=False)
        vars(blank)["_is_hf_initialized"] = True
        setattr(module, name, blank)
        if isinstance(module, nn.Linear):
            module.__class__ = PackedLinear

    def load(self, model: Any, state: dict[str, Any], device_map: Any, load_rest: Callable[[Any], Any]) -> Any:
        places = device_map or {"": "cpu"}
        self.validate_environment(device_map=places)
        taken = {key for source in self.sources.values() for key in source.keys.values()}
        loaded = load_rest({key: value for key, value in state.items() if key not in taken})
        for target in self.sources:
            owner = max((path for path in places if not path or f"{target}.".startswith(f"{path}.")), key=len)
            self._pack(model, target, state, places[owner])
            loaded[0].missing_keys.discard(target)
        self.sources = {}
        return loaded

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        for target in list(self.weights):
            path, _, name = target.rpartition(".")
            attach(module := model.get_submodule(path), name, self.weights.pop(target))
            if name == "down_proj":
                module.is_transposed = False
                module.register_forward_pre_hook(_require_us)
        return super().postprocess_model(model, **kwargs)


class BesideFP8(Quantizer, FineGrainedFP8HfQuantizer):
    """For DeepSeek-V4, whose linear layers are FP8."""


def quantizer_for(described: dict[str, Any], layout: Layout) -> Quantizer:
    if described["quant_method"] == "fp8":
        return BesideFP8(FineGrainedFP8Config(**described), layout)
    return Quantizer(Description(**described), layout)
