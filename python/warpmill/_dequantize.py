"""From 8-bit or 4-bit weights back to 16 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._pack import Packed, with_packing
from warpmill._settings import Settings, data_of, given_output, options_of
from warpmill._torch import library

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

    from warpmill._types import Operand


def dequantize(
    w: Operand | Packed,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """The values of `w` [(G,) N, K], which is from `pack` or a `(data, scale)` pair, in BF16 or else FP16."""
    data, packing = with_packing(w)
    if out is None:
        like = data_of(data, "w")
        out = like.new_empty((w if isinstance(w, Packed) else like).shape, dtype=out_dtype or _torch.torch.bfloat16)
    library().dequantize(options_of(settings), w=data, w_packing=packing, out=given_output(out, out_dtype))
    return out
