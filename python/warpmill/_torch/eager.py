"""What the extension asks of torch. binding/tensors.c looks these up by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad as forward_ad
from torch.nn import Parameter
from torch.utils._device import DeviceContext

WATCHERS = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled, torch._C._is_tracing
"""If any of these answers yes, something on this thread wants to see every operator."""

TensorBase, is_grad_enabled, storage_offset = torch._C.TensorBase, torch.is_grad_enabled, Tensor.storage_offset

_NAMES = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "int32", "int64", "float64", "int8")
_TYPES = {name: number for number, name in enumerate(_NAMES, 1)} | {"uint8": 11, "float8_e8m0fnu": 11}
_MAX_RANK = 4


def _increment_each(tensors: tuple[Tensor, ...]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


increment_version = torch._C._increment_version if torch.__version__ >= "2.5" else _increment_each


def is_watched() -> bool:
    return any(watcher() for watcher in WATCHERS) or torch._C._are_functorch_transforms_active()


def has_default_device() -> bool:
    """Whether that is all that watches torch's functions. It concerns only new tensors, but slows every attribute."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and torch._C._len_torch_function_stack() == 1
        and type(torch._C._get_function_stack_at(0)) is DeviceContext
    )


def without_default_device(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode = torch._C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


@functools.lru_cache
def is_plain_type(kind: type[Tensor]) -> bool:
    """Whether a subclass leaves the meaning of every operator alone."""
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return owner in (Tensor, Parameter) and not has_own_dispatch(kind)


def type_number(dtype: object, name: str) -> int:
    text = str(dtype).removeprefix("torch.")
    if text not in _TYPES:
        raise ValueError(f"{name} has type {text}: it must be one of {', '.join(_TYPES)}")
    return _TYPES[text]


def check_kind(tensor: object, name: str, devices: tuple[str, ...] = ("cpu", "cuda")) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: it must be a torch.Tensor")
    type_number(tensor.dtype, name)
    if tensor.device.type not in devices:
        raise ValueError(f"{name} is on {tensor.device}: it must be on the CPU or a CUDA device")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise ValueError(f"{name} {kind}: it must be strided")
    return tensor


def describe(value: object, name: str) -> tuple[int, int, int, int, int, tuple[int, ...], tuple[int, ...]]:
    """The fields of a wm_tensor."""
    tensor = check_kind(value, name)
    if tensor.dim() > _MAX_RANK:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it may have at most {_MAX_RANK} dimensions")
    padding = (0,) * (_MAX_RANK - tensor.dim())
    place = (tensor.is_cuda, tensor.device.index or 0)
    shape, strides = (*tensor.shape, *padding), (*tensor.stride(), *padding)
    return tensor.data_ptr(), type_number(tensor.dtype, name), *place, tensor.dim(), shape, strides


def current_stream(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def new_workspace(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int8)
