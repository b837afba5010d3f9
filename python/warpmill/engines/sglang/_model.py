"""Takes the layers of a loaded model. Nothing changes until every kernel is ready."""

from __future__ import annotations

import itertools
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

import warpmill
from warpmill.engines import _policy
from warpmill.engines.sglang._experts import experts
from warpmill.engines.sglang._linear import Linear

if TYPE_CHECKING:
    from collections.abc import Iterator

    from warpmill.engines.sglang._server import Server


def _layers(model: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, FusedMoE):
            yield layer, "layers of experts", partial(experts, layer, model.get_submodule(name.rpartition(".")[0]))
        elif isinstance(layer, LinearBase) and method is not None and not isinstance(method, UnquantizedLinearMethod):
            yield layer, "linear layers", partial(Linear, layer)


def _likeness(layer: Any, ours: Any) -> str:
    """Layers that are alike need the same kernels."""
    tensors = [(name, t.shape, t.stride(), t.dtype, t.device) for name, t in layer.named_parameters(recurse=False)]
    return repr((tensors, {name: value for name, value in vars(ours).items() if not callable(value)}))


def survey(model: torch.nn.Module, server: Server) -> tuple[list[tuple[Any, Any]], str]:
    """Prepares the kernels. Returns each layer that we can take with what would run it, and the line for the log."""
    report, offers, distinct = _policy.Report(), [], {}
    for layer, kind, make in _layers(model):
        try:
            ours = make(server)
            if (likeness := _likeness(layer, ours)) not in distinct:
                for call in ours.calls(layer, 1):  # The library refuses what it cannot run.
                    warpmill.workspace_bytes(call.func, *call.args, **call.keywords)
                distinct[likeness] = layer, ours
        except (_policy.Left, NotImplementedError, ValueError, TypeError, AttributeError) as fault:
            report.note(kind, str(fault))
        else:
            report.note(kind, None)
            offers.append((layer, ours))
    if offers:
        calls = (ours.calls(layer, server.most_tokens) for layer, ours in distinct.values())
        _policy.prepare(itertools.chain.from_iterable(calls))
    return offers, report.line()


def take(offers: list[tuple[Any, Any]]) -> None:
    for layer, ours in offers:
        ours.weights.take(layer)
        layer.quant_method.apply = ours.apply  # Models ask for the class of a layer's method, so that stays.
