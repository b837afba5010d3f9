"""Lets Hugging Face transformers take `experts_implementation="warpmill"`, without importing it or torch."""

from __future__ import annotations

import functools
import importlib
import sys

from warpmill._after_import import after_import


def prepare(model: object) -> int:
    """Readies the kernels of a model that has moved to a GPU, as `from_pretrained` does for one loaded there."""
    return int(importlib.import_module(f"{__name__}._model").prepare(model))


def _join(theirs: str, ours: str) -> None:
    try:
        if not importlib.import_module("warpmill.engines._policy").is_off():
            importlib.import_module(f"{__name__}.{ours}").install(sys.modules[theirs])
    except Exception as error:  # It is their import that would fail. A filter could make a warning do the same.
        print(f"Warpmill stays out of {theirs}: {error!r}", file=sys.stderr)


for _theirs, _ours in (
    ("transformers.integrations.moe", "_experts"),
    ("transformers.integrations.finegrained_fp8", "_fp8"),
    ("transformers.modeling_utils", "_model"),
    ("transformers.modeling_utils", "_four_bit"),
):
    after_import(_theirs, functools.partial(_join, _theirs, _ours))
