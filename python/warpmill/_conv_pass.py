"""One pass of a 2-D convolution, with no autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill._attributes import require_tensor
from warpmill._settings import Settings, activation_of, choice_of, given_output, options_of, result_type
from warpmill._torch import library
from warpmill._types import DGRAD, FPROP, TF32

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor
    from typing_extensions import Unpack

_SPLIT_K_MODES = (None, "serial", "parallel")

Geometry = tuple[tuple[int, ...], ...]
"""The stride, padding and dilation, each down and across."""


def run_pass(
    which: int,
    a: Tensor,
    b: Tensor,
    shape: Sequence[int],
    geometry: Geometry,
    *,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    split_k_mode: str | None = None,
    split_k_slices: int | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`a` and `b` are the two of x, w and y that the pass reads, in that order."""
    import torch

    if out is None:
        dtype = result_type(a, out_dtype, False)
        out = torch.empty(shape, dtype=dtype, device=a.device, memory_format=torch.channels_last)
    elif which != FPROP and require_tensor(out, "out").shape != tuple(shape):
        raise ValueError(f"out has shape {list(out.shape)}: it must be {list(shape)}")
    d = given_output(out, out_dtype)
    x, w, y = (a, b, d) if which == FPROP else (d, a, b) if which == DGRAD else (a, d, b)
    calls, (stride, padding, dilation) = library(), geometry
    (calls.conv2d_fprop if which == FPROP else calls.conv2d_dgrad if which == DGRAD else calls.conv2d_wgrad)(
        options_of(settings), pass_=which, x=x, w=w, y=y, c=c, bias=bias, stride=stride, padding=padding,
        dilation=dilation, alpha=alpha, beta=beta, slope=negative_slope, flags=TF32 if tf32 else 0,
        activation=activation_of(activation, negative_slope), split_k_slices=split_k_slices,
        split_k_mode=choice_of("split_k_mode", split_k_mode, _SPLIT_K_MODES),
    )  # fmt: skip
    return out
