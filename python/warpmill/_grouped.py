"""Problems of any sizes in one launch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._settings import Settings, activation_of, autocast, given_output, options_of, result_type
from warpmill._torch import library
from warpmill._types import A_IS_COLUMN_MAJOR, B_IS_COLUMN_MAJOR, TF32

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
    beta: float | None = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Sequence[Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    tf32: bool = False,
    **settings: Unpack[Settings],
) -> list[Tensor]:
    """`activation(alpha * a[i] @ b[i] + beta * c[i])` for each i. Sizes and strides may differ, but types may not."""
    a, b, c = _listed(a, "a"), _listed(b, "b"), None if c is None else _listed(c, "c")
    if _torch.autocasts() and len(a) == len(b):
        pairs = [autocast(left, right) for left, right in zip(a, b, strict=True)]
        a, b = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if out is None:
        out = []
        for i, (left, right) in enumerate(zip(a, b, strict=False)):
            shape = (*require_tensor(left, f"a[{i}]").shape[:1], *require_tensor(right, f"b[{i}]").shape[-1:])
            out.append(left.new_empty(shape, dtype=result_type(left, out_dtype, False)))
    d = _listed(out, "out")
    for matrix in () if out_dtype is None else d:
        given_output(matrix, out_dtype)
    library().grouped_gemm(
        options_of(settings), a=a, b=b, c=c, d=d, alpha=alpha, beta=beta, slope=negative_slope,
        activation=activation_of(activation, negative_slope), flags=TF32 if tf32 else 0,
    )  # fmt: skip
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
    Every row has columns for c, so it is `beta` that says whether they are used.
    `column_major` says how most of the a and b lie, and `expected_size` their usual M, N and K; both affect speed only.
    """
    from warpmill._torch.eager import type_number

    if len(expected_size) != 3:
        raise TypeError(f"expected_size is {expected_size!r}: it must be three integers")
    operands, results, (m, n, k) = type_number(dtype, "a"), type_number(out_dtype, "d"), expected_size
    flags = TF32 * bool(tf32) + A_IS_COLUMN_MAJOR * bool(column_major[0]) + B_IS_COLUMN_MAJOR * bool(column_major[1])
    library().grouped_gemm(
        options_of(settings), table=table, a_type=operands, b_type=operands, c_type=results, d_type=results,
        expected_m=m, expected_n=n, expected_k=k, status=status, alpha=alpha, beta=beta, slope=negative_slope,
        activation=activation_of(activation, negative_slope), flags=flags,
    )  # fmt: skip
