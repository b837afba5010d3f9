"""The three passes of a 2-D convolution."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any, TypeAlias

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._conv_pass import Geometry, run_pass
from warpmill._settings import Settings
from warpmill._types import DGRAD, FPROP, WGRAD

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor
    from typing_extensions import Unpack

Pair: TypeAlias = "int | Sequence[int]"


class ConvOptions(Settings, total=False):
    """docs/convolution.md describes them."""

    c: Tensor | None
    alpha: float
    beta: float | None
    bias: Tensor | None
    activation: str | None
    negative_slope: float
    out: Tensor | None
    out_dtype: torch.dtype | None
    tf32: bool
    split_k_mode: str | None
    split_k_slices: int | None


def _integers(name: str, value: Any, count: int) -> tuple[Any, ...]:
    if type(value) is int and value >= 0 and count == 2:
        return value, value
    kept = int, _torch.torch.SymInt  # Asking a traced size for its index would fix it.
    try:
        numbers = tuple(
            n if isinstance(n, kept) else operator.index(n) for n in (value if hasattr(value, "__len__") else [value])
        )
    except TypeError:
        numbers = ()
    if (len(numbers), count) == (1, 2):
        numbers = numbers[0], numbers[0]
    if len(numbers) != count or any(n < 0 for n in numbers):
        rule = "one or two integers" if count == 2 else f"{count} integers"
        raise ValueError(f"{name} is {value!r}: it must be {rule}, and not negative")
    return numbers


def _images(tensor: Tensor, name: str) -> Tensor:
    if require_tensor(tensor, name).dim() != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}: it must have 4 dimensions")
    return tensor


def _geometry_of(stride: Pair, padding: Pair, dilation: Pair) -> Geometry:
    return _integers("stride", stride, 2), _integers("padding", padding, 2), _integers("dilation", dilation, 2)


def _convolve(which: int, a: Tensor, b: Tensor, shape: Sequence[int], geometry: Geometry, **options: Any) -> Tensor:
    import torch

    inputs = [t for t in (a, b, options.get("c"), options.get("bias")) if isinstance(t, torch.Tensor)]
    if "_inquiry" in options or not torch.is_grad_enabled() or not any(t.requires_grad for t in inputs):
        return run_pass(which, a, b, shape, geometry, **options)
    from warpmill._torch.conv_gradients import differentiably

    return differentiably(which, a, b, shape, geometry, **options)


def conv2d(
    x: Tensor, weight: Tensor, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1, **options: Unpack[ConvOptions]
) -> Tensor:
    """`activation(alpha * conv(x, weight) + bias + beta * c)`, for `x` [N, C, H, W] and `weight` [K, C, R, S].

    The result is channels-last, and has a gradient. FP32 is exact unless `tf32` is set. docs/convolution.md describes
    the rest.
    """
    x, weight, geometry = _images(x, "x"), _images(weight, "weight"), _geometry_of(stride, padding, dilation)
    # The library refuses a stride of 0, and a filter that does not fit.
    sizes = [
        max(0, (size + 2 * pad - (taps - 1) * spread - 1) // max(1, stride) + 1)
        for size, taps, stride, pad, spread in zip(x.shape[2:], weight.shape[2:], *geometry, strict=True)
    ]
    return _convolve(FPROP, x, weight, (x.shape[0], weight.shape[0], *sizes), geometry, **options)


def conv2d_dgrad(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    **options: Unpack[ConvOptions],
) -> Tensor:
    """The gradient of `conv2d`'s `x`, as from `torch.nn.grad.conv2d_input`, under the same formula."""
    operands = _images(weight, "weight"), _images(grad_output, "grad_output")
    shape = _integers("input_size", input_size, 4)
    return _convolve(DGRAD, *operands, shape, _geometry_of(stride, padding, dilation), **options)


def conv2d_wgrad(
    x: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    **options: Unpack[ConvOptions],
) -> Tensor:
    """The gradient of `conv2d`'s `weight`, as from `torch.nn.grad.conv2d_weight`, under the same formula."""
    operands = _images(x, "x"), _images(grad_output, "grad_output")
    shape = _integers("weight_size", weight_size, 4)
    return _convolve(WGRAD, *operands, shape, _geometry_of(stride, padding, dilation), **options)
