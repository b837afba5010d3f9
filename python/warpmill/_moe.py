"""A whole mixture-of-experts layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _route
from warpmill._settings import Settings, data_of, given_output, options_of, result_type

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

    from warpmill._types import Operand


def moe(
    x: Operand | Tensor,
    w1: Operand | Tensor,
    w2: Operand | Tensor,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    *,
    expert_map: Tensor | None = None,
    counts: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    factor: float = 1.0,
    power_of_two: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    status: Tensor | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """Sends each token of `x` [T, H] through its experts, and adds their results by `topk_weights` [T, top_k].

    `w1` is [E, 2I, H] with the gates' rows first, and `w2` is [E, H, I]. Both are `(data, scale)` pairs of FP8, or
    plain BF16 or FP16. An id of -1 or E is skipped. With `counts` in place of the routing, `x` is [E, M, H] and nothing
    is added. docs/moe.md describes the rest.
    """
    if limit == 0:
        raise ValueError("limit is 0: it must be positive, or None")
    if out is None:
        data = data_of(x, "x")
        out = data.new_empty(data.shape, dtype=result_type(data, out_dtype))
    routing, gate = (topk_ids, topk_weights, expert_map, counts), (alpha, beta, limit or 0.0)
    d, options = given_output(out, out_dtype), options_of(**settings)
    _route.moe(x, w1, w2, *routing, d, status, *gate, factor, bool(power_of_two), expected_m, options)
    return out
