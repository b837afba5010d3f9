"""Has a model's kernels ready once it is loaded."""

from __future__ import annotations

import functools
import logging
import warnings
from typing import TYPE_CHECKING, Any

import torch

from warpmill._linear import linear
from warpmill._moe import moe
from warpmill.engines import _policy
from warpmill.engines._blanks import result_and_input
from warpmill.engines.transformers._experts import biases_of, operand_of
from warpmill.engines.transformers._fp8 import products_of
from warpmill.engines.transformers._survey import NAME, keywords_for, names_of, why_not_weight
from warpmill.nn._packed import PackedLinear, PackedWeight

if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch import Tensor

# Transformers has no limit on tokens. These meet each class of sizes, and past them the same large tiles are chosen.
_TOKENS = (*range(1, 1024), *range(1024, 16384 + 1, 64))
_CHOICES = (*range(1, 4096), *range(4096, 16384, 8), *range(16384, 131072 + 1, 64))
_DEVICES_WITH_KERNELS = ("cuda",)


def _layer_calls(module: Any, dtype: torch.dtype, keywords: dict[str, Any]) -> Iterator[functools.partial[Tensor]]:
    """Kernels depend on the number of all choices, so each token makes one here. They all share one row of memory."""
    w1, w2 = (operand_of(module, name, getattr(module, name)) for name in names_of(module))
    down, biases = module.down_proj, biases_of(module)
    hidden = down.shape[2 if module.is_transposed else 1]
    x = torch.empty(hidden, dtype=dtype, device=down.device).expand(_CHOICES[-1], -1)
    ids, exact, rounded = (x.new_empty(len(x), 1, dtype=each) for each in (torch.int64, torch.float32, dtype))
    for rows, weights in [(1, exact), *((rows, rounded) for rows in _CHOICES)]:
        yield functools.partial(moe, x[:rows], w1, w2, ids[:rows], weights[:rows], out=x[:rows], **biases, **keywords)


def _linear_calls(product: dict[str, Any], dtype: torch.dtype) -> Iterator[functools.partial[Tensor]]:
    out, x = result_and_input(product["w"], _TOKENS[-1], dtype)
    return (functools.partial(linear, x[:rows], out=out[:rows], **product) for rows in _TOKENS)


def _calls_of(model: Any, report: _policy.Report) -> Iterator[functools.partial[Tensor]]:
    seen, dtype = set(), model.dtype
    for module in model.modules():
        config = getattr(module, "_warpmill_config", getattr(module, "config", None))
        is_linear = isinstance(module, torch.nn.Linear)
        is_ours = isinstance(module, PackedLinear) or getattr(config, "_experts_implementation", None) == NAME
        if not is_ours or not (is_linear or hasattr(module, "has_gate")):
            continue
        weight = module.weight if is_linear else getattr(module, names_of(module)[0])
        found = why_not_weight(module, weight) or ({} if is_linear else keywords_for(module))
        report.note("linear layers" if is_linear else "layers of experts", found if isinstance(found, str) else None)
        held = [each for each in module.children() if isinstance(each, PackedWeight)]
        packed = [(getattr(each.packed(), "packing", None), each.shape, each.device) for each in held]
        likeness = repr((found, packed, [(each.shape, each.dtype, each.device) for each in module.parameters()]))
        if likeness in seen or weight.device.type not in _DEVICES_WITH_KERNELS:
            continue
        seen.add(likeness)
        if not is_linear and not isinstance(found, str):
            yield from _layer_calls(module, dtype, found)
        elif isinstance(module, PackedLinear):
            yield from _linear_calls({"w": held[0].packed(), "bias": module.bias}, dtype)
        elif weight.dtype.itemsize == 1 and not why_not_weight(module, weight):
            for product in products_of(module):
                yield from _linear_calls(product, dtype)


@torch.no_grad()
def prepare(model: Any) -> int:
    report = _policy.Report()
    count = _policy.prepare(_calls_of(model, report))
    logging.getLogger("transformers").info(report.line())
    return count


def install(modeling: Any) -> None:
    own = modeling.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(own)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        loaded = own(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if any(getattr(vars(part).get("config"), "_experts_implementation", None) == NAME for part in model.modules()):
            try:
                prepare(model)
            except Exception as fault:  # A call that needs what failed will say so again.
                warnings.warn(f"Warpmill's kernels are not ready: {fault!r}", RuntimeWarning, stacklevel=2)
        return loaded

    modeling.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
