"""DeepGEMM's FP8 calls, under its names and signatures. Each writes `d` and returns None.

`compiled_dims` and `disable_ue8m0_cast` are accepted and change nothing: sizes are never compiled in, and scales are
never rounded.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _core
from warpmill._gemm import b_scale_rows
from warpmill._types import CONTIGUOUS, DENSE, MASKED, NO_PDL, Operand, Options, Recipe

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "fp8_gemm_nt",
    "get_num_sms",
    "get_pdl",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
    "set_pdl",
]


class _Settings:
    """DeepGEMM's switches hold for the whole process. Here they reach only this module's calls."""

    options: Options = (0, None, None)


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns programmatic dependent launch on or off. It starts on, and never changes a result."""
    _Settings.options = (0 if new_enable_pdl else NO_PDL, _Settings.options[1], None)


def get_pdl() -> bool:
    return not _Settings.options[0] & NO_PDL


def set_num_sms(new_num_sms: int) -> None:
    """Limits later calls to this many SMs; 0 lifts the limit."""
    if not isinstance(new_num_sms, int) or new_num_sms < 0:
        raise ValueError(f"new_num_sms is {new_num_sms!r}: it must be a positive integer, or 0 for all")
    _Settings.options = (_Settings.options[0], new_num_sms, None)


def get_num_sms() -> int:
    """The limit, or the current device's SM count if there is none."""
    import torch

    return _Settings.options[1] or torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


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
    _core.fp8_gemm(DENSE, a, b, d, c, None, None, None, _scale_rows(recipe, recipe_a, recipe_b), 0, _Settings.options)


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
    if use_psum_layout:
        raise NotImplementedError(
            "use_psum_layout is True: pass an id for each row, or use warpmill.fp8_gemm(offsets=...)"
        )
    rows = _scale_rows(recipe, recipe_a, recipe_b)
    _core.fp8_gemm(CONTIGUOUS, a, b, d, None, None, grouped_layout, None, rows, 0, _Settings.options)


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
    _core.fp8_gemm(MASKED, a, b, d, None, None, masked_m, None, rows, expected_m, _Settings.options)
