"""Chooses the modules of a model that can run in FP8, and converts them."""

from __future__ import annotations

import collections
import re
import types
import warnings
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from warpmill.nn._blocks import CODE_TYPES, SCALE_SUFFIX, were_apart
from warpmill.nn._experts import WEIGHTS, Gate, UnfitError, gate_of
from warpmill.nn._modules import Converted, FP8Experts, FP8Linear, experts_class
from warpmill.nn._packed import PackedWeight
from warpmill.nn._state import load_either_form
from warpmill.nn._weight import FP8Weight, frozen, has_narrow_halves, quantized, wrap

_SKIP = ("lm_head", "gate", "router")
_STOCK_FP8_LINEAR = "transformers.integrations.finegrained_fp8.FP8Linear"
# Their weights are matrices too, but no linear layer's.
_OTHER_LAYERS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.modules.conv._ConvNd)


class _Job(NamedTuple):
    weights: dict[str, bool]  # For each, whether it is in FP8 with its halves quantised apart.
    gate: Gate | None  # None for a linear layer.


def _holds(path: str, names: str) -> bool:
    return f".{names}." in f".{path}."


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _matrices(module: nn.Module) -> list[nn.Parameter]:
    """Those of its own parameters that are still to be converted, or told of."""
    if isinstance(module, _OTHER_LAYERS):
        return []
    own = module.parameters(recurse=False)
    return [p for p in own if not isinstance(p, FP8Weight) and (nn.parameter.is_lazy(p) or p.dim() >= 2)]


def _own_forward_name(module: nn.Module) -> str:
    """accelerate's hooks take the place of `forward`, and call it under another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def _check_linear(module: nn.Module) -> None:
    kind = type(module)
    if kind not in (nn.Linear, FP8Linear) and f"{kind.__module__}.{kind.__name__}" != _STOCK_FP8_LINEAR:
        raise UnfitError("the class is derived from nn.Linear, and may use the weight in its own way")


def _check_experts(module: nn.Module) -> None:
    known = {*WEIGHTS, *(name + SCALE_SUFFIX for name in WEIGHTS)}
    if {name for name, _ in (*module.named_parameters(), *module.named_buffers())} - known:
        raise UnfitError("the experts have more than two matrices, such as a bias or a norm")
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules() if part is not module):
        raise UnfitError("a part of the experts has a hook, which warpmill.moe would not call")


def _check_weight(module: nn.Module, path: str, name: str) -> bool:
    weight, scale = module._parameters.get(name), getattr(module, name + SCALE_SUFFIX, None)
    if type(weight) is not nn.Parameter or not weight.numel():
        raise UnfitError("the weight is computed, sharded, empty or of a tensor subclass")
    if weight.device.type not in ("cpu", "cuda") or weight.dtype == torch.float64:
        raise ValueError(
            f"{_joined(path, name)} is {weight.dtype} on {weight.device}: it must be loaded, in at most 32 bits"
        )
    if weight.dtype in (torch.bfloat16, torch.float16, torch.float32):
        return False
    if weight.dtype in CODE_TYPES and scale is not None and getattr(module, "activation_scheme", None) != "static":
        try:
            return were_apart(name, weight, scale, likely=True)
        except ValueError:
            pass
    raise UnfitError("the weight is quantised, but not as FP8 in blocks of 128 x 128 with dynamic activation scales")


def _job_for(module: nn.Module, path: str) -> _Job:
    """Checks a module without changing it."""
    is_linear = isinstance(module, nn.Linear)
    if is_linear:
        _check_linear(module)
    elif all(module._parameters.get(name) is not None for name in WEIGHTS):
        _check_experts(module)
    else:
        raise UnfitError("the weights are not those of an nn.Linear, or of experts with gate_up_proj and down_proj")
    if getattr(getattr(module, _own_forward_name(module)), "__func__", None) is not type(module).forward:
        raise UnfitError("the forward pass has been replaced")
    weights = {name: _check_weight(module, path, name) for name in (["weight"] if is_linear else WEIGHTS)}
    return _Job(weights, None if is_linear else gate_of(module))


class _Survey:
    """What will become of each module of a model. It holds no weights, so each is freed as it is converted."""

    def __init__(self, model: nn.Module, skip: Iterable[str]) -> None:
        self.paths: dict[nn.Module, list[str]] = collections.defaultdict(list)
        adapters, in_fp32 = [], []
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)
            adapters += [_joined(path, name) for name in getattr(module, "adapter_layer_names", ())]
            for attribute in "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict":
                in_fp32 += [name.replace("*", ".*") for name in getattr(module, attribute, None) or ()]
        self.skip, self.adapters, self.in_fp32 = [names.strip(".") for names in skip], set(adapters), set(in_fp32)
        self.jobs: dict[nn.Module, _Job] = {}
        self.left: dict[nn.Module, str] = {}
        for module, paths in self.paths.items():
            if _matrices(module) and not self._is_exempt(module):
                try:
                    if any(re.search(pattern, key) for pattern in self.in_fp32 for key in self._keys(module)):
                        raise UnfitError("the model lists them as needing FP32")
                    self.jobs[module] = _job_for(module, paths[0])
                except UnfitError as reason:
                    self.left[module] = str(reason)
        self._keep_ties()

    def _keys(self, module: nn.Module) -> list[str]:
        own = (name for name, _ in module.named_parameters(recurse=False))
        names = [name for name in own if name != "bias" and not name.endswith(SCALE_SUFFIX)]
        return [_joined(path, name) for path in self.paths[module] for name in names] or self.paths[module]

    def _is_exempt(self, module: nn.Module) -> bool:
        for key in self._keys(module):
            parts = key.split(".")
            if any(_holds(key, names) for names in self.skip) or any(part.startswith("lora_") for part in parts):
                return True
            if any(".".join(parts[:end]) in self.adapters for end in range(1, len(parts))):
                return True
        return False

    def _keep_ties(self) -> None:
        """A weight is converted for all the modules that share it, or for none."""
        while True:
            kept = {id(p) for module in self.paths if module not in self.jobs for p in module._parameters.values()}
            tied = [m for m, job in self.jobs.items() if any(id(m._parameters[name]) in kept for name in job.weights)]
            if not tied:
                return
            for module in tied:
                del self.jobs[module]
                self.left[module] = "the weight is tied to that of a module which is not converted"

    def unmatched(self) -> list[str]:
        keys = [key for module in self.paths for key in self._keys(module)]
        return [names for names in self.skip if not any(_holds(key, names) for key in keys)]

    def account(self) -> str:
        by_reason = collections.defaultdict(list)
        for module, reason in self.left.items():
            by_reason[reason].append(self.paths[module][0] or type(module).__name__)
        return "".join(f"\n- {reason}: {', '.join(paths)}" for reason, paths in by_reason.items())


def _shown_type(model: nn.Module) -> torch.dtype:
    """For weights that come in FP8."""
    wide = (p.dtype for name, p in model.named_parameters() if p.element_size() > 1 and "scale" not in name)
    return next((dtype for dtype in wide if dtype.is_floating_point), torch.bfloat16)


def _carry_out(module: nn.Module, job: _Job, weights: dict[str, nn.Parameter]) -> None:
    for name, weight in weights.items():
        setattr(module, name, weight)
        if hasattr(module, name + SCALE_SUFFIX):
            delattr(module, name + SCALE_SUFFIX)
    module.requires_grad_(False)
    module.__class__ = FP8Linear if job.gate is None else experts_class(cast(Any, type(module)))
    assert isinstance(module, Converted)
    if isinstance(module, FP8Experts) and job.gate is not None:
        module.gate = job.gate
    if (name := _own_forward_name(module)) in vars(module):
        setattr(module, name, types.MethodType(type(module).forward, module))
    module._begin()


def _in_fp8(module: nn.Module, name: str, apart: bool, dtype: torch.dtype) -> nn.Parameter:
    weight = module.get_parameter(name).detach()
    if weight.element_size() > 1:
        return frozen(quantized(weight, has_narrow_halves(name, weight)))
    return frozen(wrap(weight, getattr(module, name + SCALE_SUFFIX).detach().float(), apart, dtype))


def convert(model: nn.Module, skip: Collection[str] = _SKIP) -> nn.Module:
    """Puts a model's linear layers and experts in FP8, in place, and returns the model.

    Weights that are already in FP8 blocks are kept as they are. `skip` has the names or dotted paths of modules to
    leave alone, with all that they hold. A warning names whatever else is left. docs/models.md describes the rest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}: it must be a torch.nn.Module")
    if any(isinstance(module, PackedWeight) for module in model.modules()):
        raise NotImplementedError(
            "model has INT8 or 4-bit weights: no checkpoint could describe them beside converted ones"
        )
    skipped = [skip] if isinstance(skip, str) or not hasattr(skip, "__iter__") else list(skip)
    for entry in skipped:
        if not isinstance(entry, str):
            raise TypeError(f"skip has a {type(entry).__name__}: it must have the names or dotted paths of modules")
    # Weights made in inference mode could not be loaded into afterwards.
    with torch.inference_mode(False), torch.no_grad():
        survey = _Survey(model, skipped)  # type: ignore[arg-type]
        # Before any change, as a filter may turn a warning into an error.
        if skip is not _SKIP and (unmatched := survey.unmatched()):
            warnings.warn(f"skip has {', '.join(map(repr, unmatched))}, which the model has not", stacklevel=2)
        if survey.left:
            warnings.warn(f"convert left these modules as they were, since{survey.account()}", stacklevel=2)
        dtype = _shown_type(model)
        olds = {
            module: {name: id(getattr(module, name)) for name in job.weights} for module, job in survey.jobs.items()
        }
        made: dict[int, nn.Parameter] = {}
        for module, job in survey.jobs.items():
            for name, apart in job.weights.items():
                if olds[module][name] not in made:
                    made[olds[module][name]] = _in_fp8(module, name, apart, dtype)
            _carry_out(module, job, {name: made[old] for name, old in olds[module].items()})
        for module in survey.paths:
            if _matrices(module):  # The state dict of another conversion may have them in FP8.
                load_either_form(module)
    return model
