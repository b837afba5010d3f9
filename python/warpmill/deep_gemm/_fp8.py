"""DeepGEMM's FP8 calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _core
from warpmill._attributes import require_tensor
from warpmill._fp8_gemm import b_scale_rows
from warpmill._types import CONTIGUOUS, DENSE, K_LENGTHS, K_PACKED, MASKED, SCALE_BLOCK, Operand, Recipe
from warpmill.deep_gemm._arguments import check_host_sizes, refuse_psum_layout, run, transposed
from warpmill.deep_gemm._switches import Switches

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor


def _scale_rows(recipe: Recipe | None, recipe_a: tuple[int, int] | None, recipe_b: tuple[int, int] | None) -> int:
    if recipe_a is None and recipe_b is None:
        return b_scale_rows(recipe)
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError(
            f"recipe is {recipe}, recipe_a {recipe_a} and recipe_b {recipe_b}: give the first or both of the others"
        )
    if tuple(recipe_a) != (1, 128) or tuple(recipe_b) not in ((1, 128), (128, 128)):
        raise NotImplementedError(
            f"recipe_a is {recipe_a} and recipe_b {recipe_b}: they must be (1, 128), and (128, 128) or (1, 128)"
        )
    return recipe_b[0]


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d = a @ b.T + c."""
    _core.fp8_gemm(DENSE, a, b, d, c, None, None, None, _scale_rows(recipe, recipe_a, recipe_b), 0, Switches.options)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    """d[i] = a[i] @ b[grouped_layout[i]].T. Rows whose id is -1 are left as they were."""
    refuse_psum_layout(use_psum_layout)
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    _core.fp8_gemm(CONTIGUOUS, a, b, d, None, None, grouped_layout, None, rows, 0, Switches.options)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe | None = None,
    recipe_a: tuple[int, int] | None = None,
    recipe_b: tuple[int, int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T. Other rows are left as they were."""
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    _core.fp8_gemm(MASKED, a, b, d, None, None, masked_m, None, rows, expected_m, Switches.options)


def _check_k_grouped(a: Operand, b: Operand, recipe: Recipe, use_psum_layout: bool) -> None:
    refuse_psum_layout(use_psum_layout)
    if b_scale_rows(recipe) != 1:
        raise NotImplementedError(f"recipe is {recipe!r}: it must be (1, 1, 128)")
    for name, operand in ("a", a), ("b", b):
        if not isinstance(operand, (tuple, list)) or len(operand) != 2:
            raise ValueError(f"{name} is a {type(operand).__name__}: it must be a (data, scale) pair")


def _packed(data: Tensor, name: str, rows: int) -> Tensor:
    if not require_tensor(data, name).is_contiguous() or data.numel() % rows:
        raise ValueError(
            f"{name} has {data.numel()} elements: they must be contiguous, and a multiple of its {rows} rows"
        )
    return data.view(rows, data.numel() // rows)


def k_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """d[g] = a_g @ b_g.T + c[g]. The data holds each a_g [M, k_g] in turn, with scales [M, K / 128]; b likewise."""
    _check_k_grouped(a, b, recipe, use_psum_layout)
    if require_tensor(d, "d").dim() != 3:
        raise ValueError(f"d has shape {list(d.shape)}: it must be [G, M, N]")
    if d.numel():
        left, right = _packed(a[0], "a", d.shape[1]), _packed(b[0], "b", d.shape[2])
        check_host_sizes(ks_cpu, d, left.shape[1], SCALE_BLOCK)
        run(
            K_PACKED, (left, a[1]), (right.T, transposed(b[1], "b_scale")), d, c, grouped_layout, None, Switches.options
        )


def k_grouped_fp8_gemm_tn_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """d[g] = a[ks].T @ b[ks] + c[g], for a [K, M] with scales [K / 128, M], and b likewise."""
    _check_k_grouped(a, b, recipe, use_psum_layout)
    left = transposed(a[0], "a"), transposed(a[1], "a_scale")
    check_host_sizes(ks_cpu, d, left[0].shape[1], SCALE_BLOCK)
    run(K_LENGTHS, left, b, d, c, grouped_layout, None, Switches.options)
