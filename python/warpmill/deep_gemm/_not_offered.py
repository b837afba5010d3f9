"""The names that engines look up, and whose work Warpmill does not do."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from collections.abc import Callable

FP4 = "FP4 is not offered: convert the operands to FP8"
_MEGA_MOE = "Mega MoE is not offered: use warpmill.moe, or warpmill.distributed.moe"


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(reason)

    return refuse


per_token_cast_to_fp4 = transpose_packed_fp4 = cast_back_from_fp4 = _refusing(FP4)
get_symm_buffer_for_mega_moe = transform_weights_for_mega_moe = fp8_fp4_mega_moe = bf16_mega_moe = _refusing(_MEGA_MOE)
