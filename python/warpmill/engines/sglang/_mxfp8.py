"""Lets SGLang load an MXFP8 checkpoint on a card where it has no kernels for one, and would refuse to start."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod, Fp8MoEMethod
from sglang.srt.runtime_context import get_context, get_platform, get_spec

from warpmill.engines.sglang._patches import keep, replaced

if TYPE_CHECKING:
    from collections.abc import Iterator

    from warpmill.engines.sglang._server import Server

# These rearrange the checkpoint's scales for Blackwell.
_REARRANGERS = {Fp8MoEMethod: "_process_mxfp8_moe_weights", Fp8LinearMethod: "_process_mxfp8_linear_weight_scale"}


@contextlib.contextmanager
def _allowed() -> Iterator[bool]:
    # SGLang's default for MXFP8 is one of FlashInfer's runners, which would swap gates and ups.
    get_context().override("warpmill", moe_runner_backend="auto")
    initialize_moe_config()
    least = Fp8Config.get_min_capability
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            replaced(Fp8Config, "get_min_capability", lambda c: 90 if c.is_checkpoint_fp8_serialized else least(c))
        )
        for owner, name in _REARRANGERS.items():
            stack.enter_context(replaced(owner, name, keep))
        yield True


def loading(server: Server, model_config: Any) -> contextlib.AbstractContextManager[bool]:
    """A context to load in, which says whether the model can then run only on us."""
    is_open = server.why_no_experts is None and server.why_no_linear is None and not get_spec().speculative_algorithm
    if is_open and model_config.quantization == "mxfp8" and get_platform().is_sm90:
        return _allowed()
    return contextlib.nullcontext(False)


def finish(model: Any, line: str) -> None:
    """SGLang's own kernels would misread a layer that we left."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        for owner, name in _REARRANGERS.items():
            if isinstance(method, owner) and method.use_mxfp8:
                if not getattr(method.apply, "__module__", "").startswith("warpmill."):
                    raise NotImplementedError(f"SGLang has no MXFP8 kernels for this card. {line}")
                setattr(method, name, keep)  # It runs again after each update of the weights.
