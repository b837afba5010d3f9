"""What several of DeepGEMM's calls do alike with their arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _core
from warpmill._attributes import require_tensor
from warpmill._settings import formula_of

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from warpmill._types import Operand, Options

_PRODUCT, _PRODUCT_PLUS_C = (formula_of(1, beta, None, 0, tf32=False) for beta in (0, 1))


def run(
    layout: int,
    a: Operand | Tensor,
    b: Operand | Tensor,
    d: Tensor,
    c: Tensor | None,
    index: Tensor | None,
    expected_m: int | None,
    options: Options,
) -> None:
    """d = a @ b + c."""
    _core.gemm(
        layout, a, b, d, c, None, index, None, None, _PRODUCT if c is None else _PRODUCT_PLUS_C, 0, expected_m, options
    )


def transposed(matrix: Tensor, name: str) -> Tensor:
    if require_tensor(matrix, name).dim() < 2:
        raise ValueError(f"{name} has shape {list(matrix.shape)}: it must be a matrix")
    return matrix.mT


def refuse_psum_layout(use_psum_layout: bool) -> None:
    if use_psum_layout:
        raise NotImplementedError(
            "use_psum_layout is True: pass ids or sizes, or give offsets to one of Warpmill's own calls"
        )


def check_host_sizes(ks_cpu: Sequence[int] | None, d: Tensor, k: int, multiple: int = 1) -> None:
    """The kernel reads the sizes on the device. Where the host has them too, a bad one can be refused."""
    if not ks_cpu:
        return
    if [len(ks_cpu)] != [*require_tensor(d, "d").shape[:1]] or min(ks_cpu) < 0 or sum(ks_cpu) != k:
        raise ValueError(
            f"ks_cpu is {ks_cpu}: it must have a size for each matrix of d, and they must add up to K = {k}"
        )
    if any(size % multiple for size in ks_cpu):
        raise ValueError(f"ks_cpu is {ks_cpu}: each size must be a multiple of {multiple}")
