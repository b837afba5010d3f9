"""What the two kinds of layer share: how one is taken or left, and how its scales are read."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm.model_executor.utils import replace_parameter
from vllm.utils import import_utils

from warpmill.engines._policy import BLOCKS, leave_if

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

    from torch import Tensor

_NEVER_LOADED = torch.finfo(torch.float32).min


class Offer(NamedTuple):
    """A layer that we can run, and have not yet changed. Layers with one `key` need the same kernels."""

    key: Hashable
    calls: Callable[[], Iterable[Callable[..., object]]]
    take: Callable[[], None]


def require_known(config: Any, known: str) -> None:
    """Any field of a dataclass must be among the words of `known`, or at its default."""
    defaults = {f.name: getattr(f.default, "default", f.default) for f in dataclasses.fields(config)}
    for name in sorted(vars(config).keys() - known.split()):
        value, default = getattr(config, name), defaults.get(name, dataclasses.MISSING)
        is_default = value == default or (value is None and default is False)
        leave_if(not is_default, f"{type(config).__name__}.{name} is set")


def require_parameters(layer: Any, known: Collection[str]) -> None:
    for name, _ in layer.named_parameters(recurse=False):
        leave_if(name not in known, f"unknown parameter {name}")


def key_of(*values: object) -> Hashable:
    return tuple((v.shape, v.stride(), v.dtype) if isinstance(v, torch.Tensor) else v for v in values)


def plain(parameter: Any) -> Any:
    """vLLM's own classes of parameter would send each call the slow way, through an operator."""
    return None if parameter is None else parameter.as_subclass(torch.Tensor)


def scales_of(weight: Tensor, scale: Tensor, block: Sequence[int] | None, widths: Sequence[int]) -> Tensor:
    """A checkpoint's scales in the library's shape. `widths` are the rows of the matrices that `weight` joins.

    Where each has one scale, vLLM would round them all again to the largest. A scale for each row loses nothing.
    """
    leave_if(weight.dtype not in (torch.float8_e4m3fn, torch.int8), f"weights in {weight.dtype}")
    leave_if(block and tuple(block) not in BLOCKS, f"blocks of {block}")
    leave_if(block and tuple(block) == (1, 32) and import_utils.has_humming(), "MXFP8, for which humming is faster")
    *experts, n, k = weight.shape
    scale = scale.as_subclass(torch.Tensor)

    def has_shape(*shape: int) -> bool:
        return [size for size in scale.shape if size != 1] == [size for size in (*experts, *shape) if size != 1]

    shape = (-(-n // block[0]), -(-k // block[1])) if block else (n, 1)
    if has_shape(*shape):
        return scale.view(*experts, *shape)
    leave_if(block or not has_shape(len(widths)), f"scales of shape {list(scale.shape)}")
    each = scale.view(*experts, len(widths), 1)
    each = torch.where(each == _NEVER_LOADED, each.amax(-2, keepdim=True), each)  # They were joined on disk.
    return torch.cat([part.expand(*experts, rows, 1) for part, rows in zip(each.split(1, -2), widths, strict=True)], -2)


def replace_scales(layer: Any, name: str, scales: Tensor) -> None:
    is_spread = getattr(layer, name).numel() != scales.numel()
    replace_parameter(layer, name, scales)
    if is_spread:
        getattr(layer, name).weight_loader = _refuse_to_load


def _refuse_to_load(*_: object, **__: object) -> None:
    """vLLM's loader would write a matrix's scale to its first row alone."""
    raise RuntimeError("a scale by tensor came for a layer that is already loaded: it needs a layerwise reload")
