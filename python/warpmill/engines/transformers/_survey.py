"""Finds out what `warpmill.moe` needs in order to do the work of a module of experts.

Transformers describes experts to an implementation by a few flags and by `_apply_gate`, which is tried on numbers.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

from warpmill._types import SCALE_BLOCK
from warpmill.engines._policy import BLOCKS
from warpmill.nn._blocks import SCALE_SUFFIX, were_apart
from warpmill.nn._experts import MOST_EXPERTS, UnfitError, gate_like
from warpmill.nn._packed import PackedWeight

NAME = "warpmill"
_COMPUTED = "parametrizations"
_KNOWN_FLAGS = ("experts_class", "experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def tell(what: str, reason: str) -> None:
    warnings.warn(f"Warpmill leaves {what} to transformers, since {reason}", stacklevel=1)


def names_of(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def why_not_weight(module: Any, weight: Tensor | PackedWeight) -> str | None:
    if isinstance(weight, PackedWeight):
        return None
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.device.type not in ("cpu", "cuda"):
        return "the weights are sharded, of a tensor subclass, or not on the CPU or a CUDA device"
    if weight.dtype == torch.float8_e4m3fn and hasattr(module, "block_size"):
        is_known = module.block_size is None or tuple(module.block_size) in BLOCKS
        return None if is_known else f"the weights are in blocks of {module.block_size}"
    return None if weight.dtype in (torch.bfloat16, torch.float16) else f"the weights are {weight.dtype}"


def _check_parts(module: Any) -> None:
    """A flag or a tensor that a later transformers adds keeps the experts with it."""
    flags = inspect.signature(sys.modules["transformers.integrations.moe"].use_experts_implementation).parameters
    for name, flag in flags.items():
        if name not in _KNOWN_FLAGS and getattr(module, name, flag.default) != flag.default:
            raise UnfitError(f"{name} is set")
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        raise UnfitError("each expert has its own static activation scales")
    ends = "", SCALE_SUFFIX, "_bias" * module.has_bias, ".bytes", ".scales", ".like"
    known = {name + end for name in names_of(module) for end in ends}
    tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    # A weight that is computed, as by an adapter, is read like any other.
    if others := {name.split(".")[1] if name.startswith(f"{_COMPUTED}.") else name for name in tensors} - known:
        raise UnfitError(f"they also have {', '.join(sorted(others))}")
    if any(part._forward_hooks or part._forward_pre_hooks for part in module.modules() if part is not module):
        raise UnfitError("a part of them has a hook")


def _halves_of(module: Any, width: int) -> str | None:
    """How the gates and ups were quantised, where that matters."""
    w1, scale, block = module.gate_up_proj, module.gate_up_proj_scale_inv, module.block_size
    if block is None or width % block[0] == 0:
        return None
    if block[0] != SCALE_BLOCK:
        raise UnfitError(f"their width, {width}, is no multiple of their block, {block[0]}")
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return "apart" if were_apart("gate_up_proj", w1.detach(), scale.detach(), likely=True) else "together"


def _arguments_for(module: Any) -> dict[str, Any]:
    _check_parts(module)
    w1, w2 = (getattr(module, name) for name in names_of(module))
    count, width = w2.shape[0], w2.shape[1 if module.is_transposed else 2]
    if count > MOST_EXPERTS:
        raise UnfitError(f"there are more than {MOST_EXPERTS}")
    found = gate_like(module, module._apply_gate if module.has_gate else module.act_fn, width, module.has_gate)
    if found is None:
        raise UnfitError("warpmill.moe lacks their activation, such as one with a soft cap")
    halves = _halves_of(module, width) if module.has_gate and w1.dtype.itemsize == 1 else None
    return {**found, "halves": halves}


def _survey(module: Any) -> None:
    """It looks again after a change."""
    own, parts = vars(module), [part for name, part in module._modules.items() if name != _COMPUTED]
    state = (
        [value for value in own.values() if value is None or type(value) in (int, float)],
        [(id(part), len(part._forward_hooks), len(part._forward_pre_hooks)) for part in parts],
        [id(type(module)._apply_gate), id(own.get("_apply_gate")), id(own.get("act_fn"))],
        {*module._parameters, *module._modules.get(_COMPUTED, ())},
    )
    if own.get("_warpmill_state") != state:
        try:
            module._warpmill = _arguments_for(module)
        except UnfitError as reason:
            module._warpmill = str(reason)
        module._warpmill_state = state


def _survey_traced(context: Any) -> None:
    """Dynamo has no public way to run code on the module that it is tracing."""
    with contextlib.suppress(AttributeError):
        _survey(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


def keywords_for(module: Any) -> dict[str, Any] | str:
    """Those for `moe`, or why there are none. They are kept on the module, where compiled code checks them."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_survey_traced)
    else:
        _survey(module)
    return getattr(module, "_warpmill", "they were compiled before their first call")
