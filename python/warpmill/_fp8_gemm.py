"""FP8 block-scaled GEMM: dense, and grouped in three layouts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._settings import Settings, data_of, given_output, options_of
from warpmill._torch import library
from warpmill._types import (
    CONTIGUOUS,
    DENSE,
    MASKED,
    OFFSETS,
    SCALE_BLOCK,
    Operand,
    Recipe,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack


def block_of(recipe: Recipe | None) -> tuple[int, int]:
    """The rows and the depth of b that share a scale, or zeros to take those from the scales' shape."""
    if recipe is None:
        return 0, 0
    if not isinstance(recipe, (tuple, list)) or len(recipe) != 3:
        raise ValueError(f"recipe is {recipe!r}: it must be three integers")
    if recipe[0] != 1 or recipe[1] not in (1, recipe[2]) or recipe[2] not in (32, 64, SCALE_BLOCK):
        raise NotImplementedError(f"recipe is {recipe!r}: it must be (1, B, B) or (1, 1, B), for a B of 128, 64 or 32")
    return recipe[1], recipe[2]


def _new_output(a: Operand | Tensor, b: Operand, out_dtype: torch.dtype | None) -> Tensor:
    try:  # Checking first would cost a microsecond.
        data = a[0] if isinstance(a, (tuple, list)) else a
        shape = [*data.shape]
        shape[-1] = b[0].shape[-2]
        return data.new_empty(shape, dtype=out_dtype or _torch.torch.bfloat16)
    except (AttributeError, IndexError, TypeError, RuntimeError):
        data = data_of(a, "a")
    shape = [*data.shape[:-1], *data_of(b, "b").shape[-2:-1]]
    return data.new_empty(shape, dtype=out_dtype or _torch.torch.bfloat16)


def fp8_gemm(
    a: Operand | Tensor,
    b: Operand,
    *,
    ids: Tensor | None = None,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    start_alignment: int = 0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    recipe: Recipe | None = None,
    expected_m: int | None = None,
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """`a @ b.mT + bias + c` for block-scaled FP8 operands, each a `(data, scale)` pair. `a` may also be plain.

    At most one of these groups the rows of `a`, and then `b` is [G, N, K]:

    - `ids` [M]: each row's group, or -1 for padding;
    - `offsets` [G + 1]: group g owns rows `offsets[g]:offsets[g + 1]`. With `start_alignment` it has only the G
      ends, and each group starts on the next multiple of that;
    - `counts` [G]: `a` is [G, M, K], and the first `counts[g]` rows of group g are valid.

    Only valid rows of `out` are written. The others are left as they were, and are zero in a new tensor.
    docs/eight-bit.md describes the rest.
    """
    layout, index = _layout(ids, offsets, counts)
    if out is None:
        out = _new_output(a, b, out_dtype)
        if index is not None:
            settings["zero_padding"] = True
    elif out_dtype is not None:
        given_output(out, out_dtype)
    rows, depth = (0, 0) if recipe is None else block_of(recipe)
    library().fp8_gemm(
        options_of(settings), layout=layout, a=a, b=b, d=out, c=c, bias=bias, index=index, status=status,
        b_scale_rows=rows, b_scale_depth=depth, expected_m=expected_m, start_alignment=start_alignment,
    )  # fmt: skip
    return out


def _layout(ids: Tensor | None, offsets: Tensor | None, counts: Tensor | None) -> tuple[int, Tensor | None]:
    if offsets is None and counts is None:
        return (DENSE if ids is None else CONTIGUOUS), ids
    if ids is None and (offsets is None or counts is None):
        return (MASKED, counts) if offsets is None else (OFFSETS, offsets)
    raise ValueError("more than one of ids, offsets and counts is given: a call has one layout")
