"""Autograd for convolutions. The gradients of each pass are the two other passes, so any order can be taken."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from warpmill._conv_pass import Geometry, run_pass
from warpmill._settings import activation_of
from warpmill._types import DGRAD, FPROP, WGRAD

_ROLES = {FPROP: "xwy", DGRAD: "wyx", WGRAD: "xyw"}
"""The tensors that each pass reads, and the one that it writes."""

_INHERITED = ("alpha", "tf32", "sm_budget", "pdl", "batch_invariant")


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, c: Tensor | None, bias: Tensor | None, call: dict[str, Any]) -> Tensor:
        result = run_pass(a=a, b=b, c=c, bias=bias, **call)
        ctx.save_for_backward(a, b)
        ctx.call, ctx.c_shape = call, None if c is None else c.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, (a, b) = ctx.call, ctx.saved_tensors
        roles = _ROLES[call["which"]]
        tensors = dict(zip(roles, (a, b, gradient.to(a.dtype)), strict=True))
        options = {name: call[name] for name in _INHERITED if name in call}

        def of(name: str) -> Tensor:
            which = {"y": FPROP, "x": DGRAD, "w": WGRAD}[name]
            left, right = (tensors[read] for read in _ROLES[which][:2])
            run = differentiably if torch.is_grad_enabled() else run_pass
            return run(which, left, right, tensors[name].shape, call["geometry"], **options)

        needs_a, needs_b, needs_c, needs_bias, _ = ctx.needs_input_grad
        return (
            of(roles[0]) if needs_a else None,
            of(roles[1]) if needs_b else None,
            (gradient * call["beta"]).sum_to_size(ctx.c_shape) if needs_c else None,
            gradient.sum((0, 2, 3), dtype=torch.promote_types(gradient.dtype, torch.float32)) if needs_bias else None,
            None,
        )


def differentiably(
    which: int,
    a: Tensor,
    b: Tensor,
    shape: Sequence[int],
    geometry: Geometry,
    *,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    **options: Any,
) -> Tensor:
    """The activation is left to torch, since most of their gradients need what went in."""
    if options.get("out") is not None:
        raise ValueError("out is given, and an input requires a gradient: leave it out, or use torch.no_grad()")
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("warpmill's convolutions have gradients under torch.autograd, but not torch.func")
    activation_of(activation, negative_slope)
    if options.get("beta") is None:
        options["beta"] = float(c is not None)
    call = {"which": which, "shape": shape, "geometry": geometry, **options}
    result: Tensor = _Convolution.apply(a, b, c if options["beta"] else None, bias, call)  # type: ignore[no-untyped-call]
    if activation in (None, "identity"):
        return result
    leaky = functools.partial(functional.leaky_relu, negative_slope=negative_slope)
    return (leaky if activation == "leaky_relu" else getattr(functional, str(activation)))(result)
