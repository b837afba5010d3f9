"""A linear layer, for weights in any format."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._pack import Packed, with_packing
from warpmill._settings import (
    Settings,
    as_autocast,
    autocast,
    data_of,
    given_output,
    options_of,
    precision_of,
    result_type,
)
from warpmill._torch import library

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

    from warpmill._types import Operand


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1]) if tensor.dim() else tensor


def _autocast(x: Any, w: Any) -> tuple[Any, Any]:
    """Packed weights have no type to give an FP32 `x`, so it takes autocast's own."""
    return (as_autocast(x), w) if isinstance(w, Packed) else autocast(x, w)


def linear(
    x: Operand | Tensor,
    w: Operand | Tensor | Packed,
    bias: Tensor | None = None,
    *,
    activation_scale: Tensor | None = None,
    precision: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    workspace: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`x @ w.mT + bias`, for `x` [..., K] and `w` [N, K], which is plain, from `pack`, or a `(data, scale)` pair.

    Beside a pair, a plain `x` is quantised, with `activation_scale` if that is given. docs/eight-bit.md
    describes the rest.
    """
    if _torch.autocasts():
        x, w = _autocast(x, w)
    data = data_of(x, "x")
    is_matrix = data.dim() == 2
    if not is_matrix:
        x = (_as_matrix(data), _as_matrix(require_tensor(x[1], "x[1]"))) if data is not x else _as_matrix(data)
    if out is None:  # If the call wrote a view, autograd would copy its gradient.
        rows = (w if isinstance(w, Packed) else data_of(w, "w")).shape[:1]
        d = data.new_empty((math.prod(data.shape[:-1]), *rows), dtype=result_type(data, out_dtype))
    else:
        d = given_output(out, out_dtype)
        if not is_matrix:
            if require_tensor(out, "out").shape[:-1] != data.shape[:-1] or not out.is_contiguous():
                raise ValueError(
                    f"out has shape {list(out.shape)}: it must be contiguous, with x's but for the last size"
                )
            d = _as_matrix(out)
    b, packing = with_packing(w)
    library().linear(
        options_of(settings),
        a=x,
        b=b,
        b_packing=packing,
        bias=bias,
        d=d,
        static_scale=activation_scale,
        precision=precision_of(precision),
        workspace=workspace,
    )
    return out if out is not None else d if is_matrix else d.view(*data.shape[:-1], d.shape[1])
