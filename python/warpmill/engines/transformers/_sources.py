"""Finds which tensors of a checkpoint make each 4-bit or INT8 weight of a model."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import safe_open
from torch import nn
from transformers import core_model_loading as loading

from warpmill.engines.transformers._survey import keywords_for, names_of

if TYPE_CHECKING:
    from warpmill.nn._packed import Layout

_MERGES = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]


class Source(NamedTuple):
    stems: list[list[str]]  # As PackedWeight takes them.
    stacks: bool
    keys: dict[str, str]  # The checkpoint's, by their keys within the module.


def refusal(what: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"Warpmill cannot keep {what} quantised, since {reason}. Load it with another experts_implementation"
    )


def _matrices_in(files: list[str] | None, layout: Layout) -> dict[str, list[str]]:
    """The names of each quantised matrix's tensors, by the stem of their keys."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        raise refusal("this checkpoint", "it is not in safetensors files")
    separator = "_" if layout.marker == "blocks" else "."
    types: dict[str, str] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            types |= {key: opened.get_slice(key).get_dtype() for key in opened.keys()}  # noqa: SIM118
    named = defaultdict(list)
    for key in types:
        stem, _, name = key.rpartition(separator)
        if name != "bias":
            named[stem + separator].append(name)
    if layout.marker == "scale":  # FP8 matrices have one too.
        return {stem: names for stem, names in named.items() if types.get(stem + "weight") in ("I8", "U8")}
    for stem, names in named.items():
        if layout.marker not in names and (strays := {*names} & {*layout.large} - {"weight"}):
            raise refusal("this checkpoint", f"it has {stem}{min(strays)} with no {layout.marker}")
        if layout.marker not in names and types.get(stem + "weight") == "I8":
            raise refusal("this checkpoint", f"it has {stem}weight in INT8 with no {layout.marker}")
        if layout.marker in names and re.search(r"\.experts\.\d+\.\w+\.$", stem) and stem + "bias" in types:
            raise refusal(stem[:-1], "it has a bias")
    return {stem: names for stem, names in named.items() if layout.marker in names}


def _check_module(model: Any, target: str, are_experts: bool) -> None:
    path, _, name = target.rpartition(".")
    module = model.get_submodule(path)
    if not are_experts:
        if type(module) is not nn.Linear or target in model.all_tied_weights_keys:
            raise refusal(target, f"it is tied, or its {type(module).__name__} is no plain linear layer")
    elif not hasattr(module, "has_gate") or name not in names_of(module):
        raise refusal(target, "its module takes no experts_implementation")
    elif isinstance(reason := keywords_for(module), str):
        raise refusal(path, reason)


def sources_of(model: Any, files: list[str] | None, layout: Layout, conversions: list[Any]) -> dict[str, Source]:
    """By the name of the parameter. Transformers is asked where each matrix would go if it were not quantised."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, Source] = {}
    for stem, names in _matrices_in(files, layout).items():
        is_whole = stem.endswith("_")
        key, base = stem[:-1] if is_whole else stem + "weight", model.base_model_prefix
        target, pattern = loading.rename_source_key(key, renamings, converters, base, parameters)
        if target not in parameters and key in parameters:
            target, pattern = key, None
        if target not in parameters:
            if any(re.search(each, target) for each in model._keys_to_ignore_on_load_unexpected or ()):
                continue
            raise refusal(stem[:-1], "the model has no such weight")
        if unknown := {*names} - {*layout.large, *layout.small, *layout.unread}:
            raise refusal(stem[:-1], f"it also has {', '.join(sorted(unknown))}")
        if target not in sources:
            _check_module(model, target, is_whole or pattern is not None)
        own, expert, place, count, parts = target.rpartition(".")[2] + "_" if is_whole else "", 0, 0, 1, 1
        if pattern is not None:
            converter, found = by_pattern[pattern], re.search(r"\.((\d+)\.\w+\.)$", stem)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            if steps not in _MERGES or not found or int(found[2]) >= len(parameters[target]):
                raise refusal(stem[:-1], "transformers does more than stack it among the experts")
            own, expert, place = found[1], int(found[2]), converter.source_patterns.index(pattern)
            count, parts = len(parameters[target]), len(converter.source_patterns)
        if target not in sources:
            sources[target] = Source([[""] * parts for _ in range(count)], pattern is not None, {})
        sources[target].stems[expert][place] = own
        sources[target].keys.update({own + name: stem + name for name in names})
    for target, source in sources.items():
        path = target.rpartition(".")[0]
        others = names_of(model.get_submodule(path)) if parameters[target].dim() > 2 else ()
        if any(f"{path}.{name}" not in sources for name in others) or (
            source.stacks and not all(map(all, source.stems))
        ):
            raise refusal(path, "some of its matrices are missing, or not quantised")
    return sources
