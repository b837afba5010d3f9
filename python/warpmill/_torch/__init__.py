"""The one boundary with PyTorch. Every call is `library().OPERATION(options, FIELD=value, ...)`, in warpmill.h's names.

The extension runs a call on plain eager tensors at once. It hands any other to `operators`, so that torch sees it.
This module does not import torch, but has those registered as soon as anything does.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from warpmill import _core
from warpmill._after_import import after_import

if TYPE_CHECKING:
    from collections.abc import Callable

# attach() sets these. An import in each call would cost as much as the rest of the boundary.
tensor_type: Any = ()
torch: Any = None
in_dynamo: Callable[[], bool] = bool
autocasts: Callable[[], bool] = bool
has_default_device: Callable[[], bool] = bool
without_default_device: Any = None
_operators: Any = None


def library() -> Any:
    """Dynamo cannot look into the extension, so it gets the operators under the same names."""
    return _operators if in_dynamo() else _core


def attach() -> None:
    global torch, tensor_type, in_dynamo, autocasts, has_default_device, without_default_device, _operators
    from warpmill._torch.eager import has_default_device, without_default_device
    from warpmill._torch.operators import AS_EXTENSION

    torch = sys.modules["torch"]
    tensor_type, in_dynamo, _operators = torch.Tensor, torch.compiler.is_dynamo_compiling, AS_EXTENSION
    autocasts = torch._C._is_any_autocast_enabled


# A saved program names the operators, and may be loaded before any call is made.
after_import("torch", attach)
