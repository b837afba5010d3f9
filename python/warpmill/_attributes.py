"""What the extension asks of torch: to read a tensor before 2.10, to word a refusal, and to allocate."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_TYPES = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "int32", "int64", "float64", "int8")
_MAX_RANK = 4


def require_tensor(value: object, name: str) -> Tensor:
    import torch

    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: it must be a torch.Tensor")
    return value


def type_number(dtype: object, name: str) -> int:
    text = str(dtype).removeprefix("torch.")
    if text not in _TYPES:
        raise ValueError(f"{name} has type {text}: it must be one of {', '.join(_TYPES)}")
    return _TYPES.index(text) + 1


def describe(value: object, name: str) -> tuple[int, int, int, int, int, tuple[int, ...], tuple[int, ...]]:
    """The fields of a wm_tensor."""
    tensor = require_tensor(value, name)
    number = type_number(tensor.dtype, name)
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}: it must be on the CPU or a CUDA device")
    if str(tensor.layout) != "torch.strided":
        raise ValueError(f"{name} has layout {tensor.layout}: it must be strided")
    if tensor.dim() > _MAX_RANK:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it may have at most {_MAX_RANK} dimensions")
    padding = (0,) * (_MAX_RANK - tensor.dim())
    place = (tensor.is_cuda, tensor.device.index or 0)
    shape, strides = (*tensor.shape, *padding), (*tensor.stride(), *padding)
    return tensor.data_ptr(), number, *place, tensor.dim(), shape, strides


def current_stream(tensor: Tensor, _name: str) -> int:
    import torch

    return int(torch.cuda.current_stream(tensor.device).cuda_stream)


def new_workspace(like: Tensor, size: int) -> Tensor:
    import torch

    return like.new_empty(size, dtype=torch.int8)
