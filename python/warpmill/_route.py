"""Sends a call to the extension, or while torch traces it, to the operator that stands for that call."""

from __future__ import annotations

from typing import TYPE_CHECKING, ParamSpec

from warpmill import _core

if TYPE_CHECKING:
    from collections.abc import Callable

_Arguments = ParamSpec("_Arguments")


def _routed(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    name = function.__name__

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        import torch

        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        from warpmill._operators import call_operator

        return call_operator(name, args)

    return call


fp8_gemm = _routed(_core.fp8_gemm)
gemm = _routed(_core.gemm)
grouped_gemm = _routed(_core.grouped_gemm)
grouped_gemm_table = _routed(_core.grouped_gemm_table)
prenorm_gemm = _routed(_core.prenorm_gemm)
conv2d = _routed(_core.conv2d)
moe = _routed(_core.moe)
mqa_logits = _routed(_core.mqa_logits)
pad_offsets = _routed(_core.pad_offsets)
quantize = _routed(_core.quantize)
convert_scales = _routed(_core.convert_scales)
