"""Each function of the extension as an operator in `torch.ops.warpmill`, made from its list of fields.

An operator writes tensors that it is given and returns nothing, so its fake needs no knowledge of shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from warpmill import _core
from warpmill._torch import backward, eager, gemm_gradients, no_gradient, route_gradients
from warpmill._types import Options

_LIBRARY = torch.library.Library("warpmill", "FRAGMENT")
_ZEROS = {"float": 0.0, "int": 0, "SymInt": 0, "Tensor[]": ()}
# Any other class with its own dispatch may stand for values that are not in memory, or have the result put in a copy.
_KNOWN_WRAPPERS = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")
_RULES: dict[str, backward.Rule] = {
    "gemm": gemm_gradients.of_gemm,
    "fp8_gemm": gemm_gradients.of_linear,
    "linear": gemm_gradients.of_linear,
    "grouped_gemm": gemm_gradients.of_grouped_gemm,
    "route": route_gradients.of_route,
}


def _unpaired(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    flat = dict(fields)
    for keyword, _, _, scale in _core.FIELDS[name]:
        if scale is not None and isinstance(flat.get(keyword), (tuple, list)):
            flat[keyword], flat[scale] = flat[keyword]
    return flat


_TENSOR_FIELDS = {
    (name, only_written): [
        (keyword, kind == "Tensor[]")
        for keyword, kind, is_written, _ in fields
        if kind.startswith("Tensor") and (is_written or not only_written)
    ]
    for name, fields in _core.FIELDS.items()
    for only_written in (False, True)
}


def _tensors(name: str, fields: dict[str, Any], only_written: bool = False) -> backward.Tensors:
    found: backward.Tensors = {}
    for keyword, is_list in _TENSOR_FIELDS[name, only_written]:
        if (value := fields.get(keyword)) is not None:
            found |= {f"{keyword}[{i}]": t for i, t in enumerate(value)} if is_list else {keyword: value}
    return found


def _written(name: str, fields: dict[str, Any]) -> tuple[Tensor, ...]:
    return tuple(_tensors(name, fields, only_written=True).values())


# ---- Into torch ----


def _tell_dynamo(written: tuple[Tensor, ...]) -> None:
    """Dynamo does not see that an operator has made these require a gradient, and an autograd.Function that took one
    would drop it. It looks again at a view, and after a write in place."""
    for tensor in written:
        if tensor.is_floating_point() and tensor.view_as(tensor).requires_grad:
            tensor.copy_(tensor)


def _call(name: str, options: Options, **given: Any) -> None:
    fields, values = _unpaired(name, given), []
    for keyword, kind, _, _ in _core.FIELDS[name]:
        value = fields.get(keyword)
        if isinstance(value, Tensor) and kind.startswith("float"):
            raise TypeError(f"{keyword} is a tensor: it must be a number")
        values.append(_ZEROS.get(kind) if value is None else float(value) if kind.startswith("float") else value)
    getattr(torch.ops.warpmill, name).default(options[0], options[1] or 0, options[2], *values)
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        _tell_dynamo(_written(name, fields))


AS_EXTENSION = SimpleNamespace(**{name: functools.partial(_call, name) for name in _core.FIELDS})


def divert(name: str, options: Options, given: dict[str, Any]) -> None:
    """The extension calls this with what is not plain and eager."""
    if eager.has_default_device():
        return eager.without_default_device(getattr(_core, name), options, **given)  # type: ignore[no-any-return]
    if torch._C._is_tracing():
        raise NotImplementedError(f"torch.jit.trace cannot record warpmill.{name}: use torch.export")
    fields = _unpaired(name, given)
    written, is_plain = _written(name, fields), name in _RULES and not eager.is_watched()
    for label, tensor in _tensors(name, fields).items():
        kind = type(tensor)
        if eager.has_own_dispatch(kind) and kind.__name__ not in _KNOWN_WRAPPERS:
            raise TypeError(f"{label} is a {kind.__name__}: warpmill.{name} needs the plain tensor that it holds")
        if kind is FakeTensor and any(type(t) in (Tensor, torch.nn.Parameter) for t in written):
            raise TypeError(f"{label} is a FakeTensor: so must the result of warpmill.{name} be")
        eager.check_kind(tensor, label, ("cpu", "cuda", "meta"))
        is_plain = is_plain and kind in (Tensor, torch.nn.Parameter) and not tensor.is_meta
    if is_plain:  # Only autograd wants to see it, and an operator would double the call's time on the host.
        return _follow(name, options, fields, functools.partial(_launch, name, options, fields))
    _call(name, options, **fields)
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in written)):  # Else autograd has done this.
        eager.increment_version(written)  # A wrapper has its own.
    return None


# ---- Out of torch ----


def _fields_of(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Torch leaves out the last arguments where they have their defaults."""
    return {field[0]: value for field, value in zip(_core.FIELDS[name], arguments[3:], strict=False)}


def _in_memory(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return [_in_memory(item) for item in value] or None
    return value.new_zeros(value.shape) if value._is_zerotensor() else value.resolve_neg()


def _options_of(arguments: tuple[Any, ...]) -> Options:
    return cast("Options", (*arguments[:3], None))


def _run(name: str, *arguments: Any) -> None:
    _launch(name, _options_of(arguments), _fields_of(name, arguments))


def _launch(name: str, options: Options, fields: dict[str, Any]) -> None:
    for label, tensor in _tensors(name, fields, only_written=True).items():
        if tensor.is_neg() or tensor._is_zerotensor():
            raise ValueError(f"{label} is a lazy negative or zero view: it cannot be written")
    fields = fields | {
        key: _in_memory(fields[key]) for key, _ in _TENSOR_FIELDS[name, False] if fields.get(key) is not None
    }
    getattr(_core, name)(options, True, **fields)


def _pretend(name: str, *arguments: Any) -> None:
    """One meta tensor brings the whole call here, and a real result would be left unwritten."""
    (first_label, first), *others = _tensors(name, _fields_of(name, arguments)).items()
    for label, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{label} is on {tensor.device}: it must be on {first.device}, as {first_label} is")


def _follow(name: str, options: Options, fields: dict[str, Any], run: Callable[[], None]) -> None:
    """Runs a call for autograd, which gets its backward pass or else one that raises."""
    tensors, written = _tensors(name, fields), _written(name, fields)
    inputs = no_gradient.tracked(name, tensors.values(), written)
    needed = {label for label, tensor in tensors.items() if tensor.requires_grad} if inputs else set()
    found = _RULES[name](options, fields, needed) if needed and name in _RULES else None
    run()
    if found:
        backward.tie(found, tensors, needed)
    else:
        no_gradient.bar_backward(name, inputs, written)


def _track(name: str, keys: Any, *arguments: Any) -> None:
    def run() -> None:
        with torch._C._AutoDispatchBelowAutograd():
            getattr(torch.ops.warpmill, name).default.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    _follow(name, _options_of(arguments), _fields_of(name, arguments), run)


def _schema_of(name: str) -> str:
    """Structs grow at their end, so with these defaults a saved program outlives that. A list cannot have one."""
    arguments, has_default = [], True
    for keyword, kind, is_written, _ in reversed(_core.FIELDS[name]):
        has_default &= kind != "Tensor[]"
        declared = kind.replace("Tensor", f"Tensor({keyword}!)") if is_written else kind
        arguments.append(f"{declared} {keyword}" + f"={_ZEROS.get(kind)}" * has_default)
    return f"{name}(int option_flags, int sm_budget, str? plan, {', '.join(reversed(arguments))}) -> ()"


for _name in _core.FIELDS:
    _LIBRARY.define(_schema_of(_name))
    _LIBRARY.impl(_name, functools.partial(_track, _name), "Autograd", with_keyset=True)
    torch.library.register_fake(f"warpmill::{_name}", functools.partial(_pretend, _name), lib=_LIBRARY)
    for _key in "CPU", "CUDA":
        _LIBRARY.impl(_name, functools.partial(_run, _name), _key)
    for _key in "Negative", "ZeroTensor":  # Torch's own handling expects an operator to return what it writes.
        _LIBRARY.impl(_name, torch.library.fallthrough_kernel, _key)
