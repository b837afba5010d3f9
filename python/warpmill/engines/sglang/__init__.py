"""SGLang's plug-in. It sets one hook, around the loading of a model, so it is never half installed."""

from __future__ import annotations

import logging
import multiprocessing
from typing import TYPE_CHECKING, Any

from warpmill.engines import _policy

if TYPE_CHECKING:
    from collections.abc import Callable

_TESTED = "0.5.23"
_LOADER = "sglang.srt.model_executor.model_runner_components.load_model_utils.load_model_with_memory_saver"
_log = logging.getLogger("warpmill")


def register() -> None:
    """The entry point. Each of SGLang's processes calls it once, and only logs what it raises."""
    if _policy.is_off():
        return
    try:
        import sglang
    except ImportError as fault:
        _log.warning("Warpmill took nothing: it could not register (%r)", fault)
        return
    if why := _policy.why_not_version("SGLang", sglang.__version__, _TESTED):
        if multiprocessing.parent_process() is None:
            _log.warning("Warpmill took nothing: %s", why)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(_LOADER, _around_loading, HookType.AROUND)


def _around_loading(load: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
    try:
        from warpmill.engines.sglang import _int8, _model, _mxfp8, _packing, _server

        server = _server.describe(**arguments)
        loading = _mxfp8.loading(server, arguments["model_config"])
    except Exception as fault:
        _log.warning("Warpmill took nothing: %r", fault)
        return load(*args, **arguments)
    with loading as needs_us, _int8.loading(server), _packing.holding(server) as held:
        loaded = load(*args, **arguments)
    try:
        offers, line = _model.survey(loaded.model, server)
        level = logging.INFO if server.is_first_rank else logging.DEBUG
    except Exception as fault:
        offers, line, level = [], f"Warpmill took nothing: {fault!r}", logging.WARNING
    _model.take(offers)
    _packing.release(held)
    _log.log(level, line)
    if needs_us:
        _mxfp8.finish(loaded.model, line)
    return loaded
