"""Constants of warpmill.h, and the type names that the package shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

Operand: TypeAlias = "tuple[Tensor, Tensor]"
"""An FP8 or INT8 matrix: its data and its scales."""

Options: TypeAlias = "tuple[int, int | None, str | None, object]"
"""wm_options' flags, SM budget and plan; and None, or an inquiry to answer in place of running the call."""

Recipe: TypeAlias = "tuple[int, int, int]"
"""The rows of a, the rows of b and the depth that share a scale."""

DENSE, CONTIGUOUS, OFFSETS, MASKED, LENGTHS, K_OFFSETS, K_LENGTHS, K_PACKED = range(8)
FPROP, DGRAD, WGRAD = 1, 2, 3
TF32, A_IS_COLUMN_MAJOR, B_IS_COLUMN_MAJOR = 1, 2, 4
NO_PDL, CONSTANT_WEIGHTS, BATCH_INVARIANT, SCALES_ARE_POWERS_OF_TWO, ZERO_PADDING = 1, 2, 4, 8, 16
ZERO_GAPS = 32
POWER_OF_TWO_SCALES, HALVES_APART, HALVES_TOGETHER = 1, 2, 4
INTERLEAVED, LIMIT_AFTER, WEIGHTS_ON_INPUT, UNCOMBINED = 8, 16, 32, 64
ADD_TO_D_W1, ADD_TO_D_W2 = 1, 2
SIGMOID_SCORES, RENORMALIZE = 1, 2
UNPACK = 1
FILL_LOGITS, COMPRESS_LOGITS = 1, 2
BAD_ID, BAD_OFFSET, BAD_COUNT, BAD_SCALE, BAD_PROBLEM = 1, 2, 4, 8, 16
EVERY_CANDIDATE, FP8_WEIGHTS, MXFP4_IN_FP8 = 1, 2, 4
NO_OPTIONS: Options = (0, None, None, None)
SCALE_BLOCK = 128
