"""The keyword arguments that every GEMM shares, and the parts of a call that several build alike."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._types import (
    BATCH_INVARIANT,
    CONSTANT_WEIGHTS,
    NO_OPTIONS,
    NO_PDL,
    SCALES_ARE_POWERS_OF_TWO,
    ZERO_GAPS,
    ZERO_PADDING,
    Options,
)

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import torch
    from torch import Tensor

    from warpmill._types import Operand

_ACTIVATIONS = (None, "relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardswish")


class Settings(TypedDict, total=False):
    """docs/api.md describes them."""

    plan: str | None
    sm_budget: int | None
    pdl: bool
    constant_weights: bool
    batch_invariant: bool
    power_of_two_scales: bool
    zero_padding: bool | Literal["gaps"]


def options_of(settings: Mapping[str, Any]) -> Options:
    return _options(**settings) if settings else NO_OPTIONS


def _options(
    plan: str | None = None,
    sm_budget: int | None = None,
    pdl: bool = True,
    constant_weights: bool = False,
    batch_invariant: bool = False,
    power_of_two_scales: bool = False,
    zero_padding: bool | Literal["gaps"] = False,
    _inquiry: object = None,
) -> Options:
    flags = (
        (0 if pdl else NO_PDL)
        | (CONSTANT_WEIGHTS if constant_weights else 0)
        | (BATCH_INVARIANT if batch_invariant else 0)
        | (SCALES_ARE_POWERS_OF_TWO if power_of_two_scales else 0)
        | (ZERO_GAPS if zero_padding == "gaps" else ZERO_PADDING if zero_padding else 0)
    )
    return flags, sm_budget, plan, _inquiry


def choice_of(name: str, value: str | None, choices: Sequence[str | None]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}: it must be one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def precision_of(precision: str | None) -> int:
    return choice_of("precision", precision, (None, "fp8"))


def activation_of(activation: str | None, negative_slope: float) -> int:
    if negative_slope != 0.01 and activation != "leaky_relu" and not _torch.in_dynamo():
        warnings.warn(f"negative_slope is for 'leaky_relu', and activation is {activation!r}", stacklevel=3)
    return 0 if activation in (None, "identity") else choice_of("activation", activation, _ACTIVATIONS)


def data_of(operand: Operand | Tensor, name: str) -> Tensor:
    if not isinstance(operand, (tuple, list)):
        return require_tensor(operand, name)
    if len(operand) != 2:
        raise ValueError(f"{name} has {len(operand)} items: it must be a (data, scale) pair")
    return require_tensor(operand[0], name)


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and _torch.torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def as_autocast(value: Any) -> Any:
    """Under autocast, an FP32 tensor takes autocast's own type, as in a linear layer."""
    if isinstance(value, _torch.tensor_type) and value.dtype == _torch.torch.float32 and is_autocast(value):
        return value.to(_torch.torch.get_autocast_dtype(value.device.type))
    return value


def autocast(a: Any, b: Any) -> tuple[Any, Any]:
    """Under autocast, an FP32 operand takes the type of a 16-bit one, as master weights must."""
    if not all(isinstance(t, _torch.tensor_type) for t in (a, b)) or not is_autocast(a):
        return a, b
    if a.dtype == _torch.torch.float32 and b.itemsize == 2:
        return a.to(b.dtype), b
    return (a, b.to(a.dtype)) if b.dtype == _torch.torch.float32 and a.itemsize == 2 else (a, b)


def given_output(out: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    if out_dtype is not None and out_dtype != require_tensor(out, "out").dtype:
        raise ValueError(f"out_dtype is {out_dtype}: it must be left out or be that of out, {out.dtype}")
    return out


def result_type(a: Tensor, out_dtype: torch.dtype | None, has_scales: bool = True) -> torch.dtype:
    """That of `a`, but BF16 for 8 bits, or INT32 for INT8 with no scales."""
    if out_dtype is not None or a.element_size() > 1:
        return out_dtype or a.dtype
    import torch

    return torch.bfloat16 if has_scales or a.is_floating_point() else torch.int32


def layout_of(layouts: Sequence[int], **indices: Tensor | None) -> tuple[int, Tensor]:
    """The layout of the one index argument that is given, and that argument."""
    given = [(layouts[i], index) for i, index in enumerate(indices.values()) if index is not None]
    if len(given) != 1:
        raise ValueError(f"{len(given)} of {', '.join(indices)} are given: a call needs exactly one")
    return given[0]
