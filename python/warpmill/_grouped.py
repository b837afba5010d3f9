"""Problems of any sizes in one launch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _route
from warpmill._attributes import require_tensor, type_number
from warpmill._settings import (
    Settings,
    formula_of,
    given_output,
    options_of,
    result_type,
)
from warpmill._types import (
    A_IS_COLUMN_MAJOR,
    B_IS_COLUMN_MAJOR,
)

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch import Tensor
    from typing_extensions import Unpack


def _listed(matrices: Sequence[Tensor], name: str) -> list[Tensor]:
    try:
        return list(matrices)
    except TypeError:
        raise TypeError(f"{name} is a {type(matrices).__name__}: it must be a list of matrices") from None


def grouped_gemm(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    *,
    c: Sequence[Tensor] | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    **settings: Unpack[Settings],
) -> list[Tensor]:
    """`activation(alpha * a[i] @ b[i] + beta * c[i])` for each i. Sizes and strides may differ, but types may not."""
    a, b, c = _listed(a, "a"), _listed(b, "b"), None if c is None else _listed(c, "c")
    if out is None:
        out = []
        for i, (left, right) in enumerate(zip(a, b, strict=False)):
            shape = (*require_tensor(left, f"a[{i}]").shape[:1], *require_tensor(right, f"b[{i}]").shape[-1:])
            out.append(left.new_empty(shape, dtype=result_type(left, out_dtype)))
    d = [given_output(matrix, out_dtype) for matrix in _listed(out, "out")]
    _route.grouped_gemm(
        a, b, c, d, None, formula_of(alpha, beta, activation, negative_slope, tf32), options_of(**settings)
    )
    return d


def grouped_gemm_table(
    table: Tensor,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    activation: str | None = None,
    negative_slope: float = 0.01,
    tf32: bool = False,
    column_major: tuple[bool, bool] = (False, False),
    expected_size: tuple[int, int, int] = (0, 0, 0),
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> None:
    """`grouped_gemm` for problems that only the device knows, so that a captured graph can run new ones.

    A row of the int64 `table` [G, 15] has M, N and K, and then the address, row stride and column stride of a, b, c and
    d. Nothing checks that those lie in memory that is yours. a and b have `dtype`, and c and d have `out_dtype`.
    `column_major` says how most of the a and b lie, and `expected_size` their usual M, N and K; both affect speed only.
    """
    operands, results = type_number(dtype, "a"), type_number(out_dtype, "d")
    *numbers, flags = formula_of(alpha, beta, activation, negative_slope, tf32)
    flags += A_IS_COLUMN_MAJOR * bool(column_major[0]) + B_IS_COLUMN_MAJOR * bool(column_major[1])
    types = operands, operands, results, results
    _route.grouped_gemm_table(table, types, tuple(expected_size), status, (*numbers, flags), options_of(**settings))
