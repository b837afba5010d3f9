"""Constants of warpmill.h, and the type names that the package shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Operand: TypeAlias = "tuple[Tensor, Tensor]"
"""An FP8 matrix: its data and its scales."""

Options: TypeAlias = "tuple[int, int | None, str | None]"
"""wm_options: flags, SM budget and plan."""

Recipe: TypeAlias = "tuple[int, int, int]"
"""The rows of a, the rows of b and the depth that share a scale."""

DENSE, CONTIGUOUS, OFFSETS, MASKED = range(4)
NO_PDL, CONSTANT_WEIGHTS, BATCH_INVARIANT = 1, 2, 4
BAD_ID, BAD_OFFSET, BAD_COUNT, BAD_SCALE = 1, 2, 4, 8
SCALE_BLOCK = 128
