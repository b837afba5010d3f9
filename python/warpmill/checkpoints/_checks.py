"""Refuses a checkpoint's tensor by its own name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill._attributes import require_tensor

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from warpmill._pack import Unpacked


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def checked(name: str, tensor: Tensor, *types: torch.dtype, shape: tuple[int, ...] | None = None) -> Tensor:
    """With no `shape`, it must be a matrix or a stack of them."""
    if require_tensor(tensor, name).dtype not in types:
        raise TypeError(f"{name} is {tensor.dtype}: it must be {' or '.join(map(str, types))}")
    if tensor.dim() < 2 if shape is None else tensor.shape != shape:
        wanted = "a matrix, or a stack of them" if shape is None else list(shape)
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it must be {wanted}")
    return tensor.detach()


def require_format(weights: Unpacked, format: str) -> None:
    if weights.format != format:
        raise ValueError(f"the weights are {weights.format!r}: this layout holds only {format!r}")
