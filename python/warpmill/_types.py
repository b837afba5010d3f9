"""Constants of warpmill.h, and the type names that the package shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Operand: TypeAlias = "tuple[Tensor, Tensor]"
"""An FP8 matrix: its data and its scales."""

Options: TypeAlias = "tuple[int, int | None, str | None, object]"
"""wm_options' flags, SM budget and plan; and None, or an inquiry to answer in place of running the call."""

Formula: TypeAlias = "tuple[float, float, float, int, int]"
"""alpha, beta, the leaky ReLU's slope, the activation and the call's flags."""

Recipe: TypeAlias = "tuple[int, int, int]"
"""The rows of a, the rows of b and the depth that share a scale."""

DENSE, CONTIGUOUS, OFFSETS, MASKED, LENGTHS, K_OFFSETS, K_LENGTHS, K_PACKED = range(8)
FPROP, DGRAD, WGRAD = 1, 2, 3
TF32, A_IS_COLUMN_MAJOR, B_IS_COLUMN_MAJOR = 1, 2, 4
NO_PDL, CONSTANT_WEIGHTS, BATCH_INVARIANT, SCALES_ARE_POWERS_OF_TWO = 1, 2, 4, 8
BAD_ID, BAD_OFFSET, BAD_COUNT, BAD_SCALE, BAD_PROBLEM = 1, 2, 4, 8, 16
EVERY_CANDIDATE, FP8_WEIGHTS = 1, 2
SCALE_BLOCK = 128
LARGEST_DIMENSION = 2**31 - 2**16
