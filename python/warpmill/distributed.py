"""Expert parallelism over `torch.distributed`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import distributed as dist

from warpmill import _moe
from warpmill._scales import quantize
from warpmill._settings import data_of, result_type

if TYPE_CHECKING:
    from warpmill._types import Operand

__all__ = ["moe"]


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> Tensor:
    """As bytes, since not every back end knows every type."""
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result.view(torch.uint8), rows.view(torch.uint8), received, sent, group)
    return result


def _tokens_of_each_rank(ids: Tensor, ranks: int, experts: int) -> Tensor:
    """[ranks, T]: whether the token has an expert there."""
    if ids.numel() and not -1 <= ids.min() <= ids.max() <= ranks * experts:
        raise ValueError(f"topk_ids run from {ids.min()} to {ids.max()}: they must be from -1 to {ranks * experts}")
    return (ids // max(1, experts) == torch.arange(ranks, device=ids.device)[:, None, None]).any(-1)


def moe(
    x: Operand | Tensor,
    w1: Operand | Tensor,
    w2: Operand | Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """`warpmill.moe` for this rank's tokens, where rank r holds the r-th equal share of the experts.

    A token goes once to each rank that has any of its experts, and their FP32 sums are added in the order of the ranks.
    Every rank must call it, even with no tokens. It waits for the GPU, to learn how many rows travel.
    """
    data, experts = data_of(x, "x"), len(data_of(w1, "w1"))
    rank, ranks, dtype = dist.get_rank(group), dist.get_world_size(group), result_type(data, out_dtype)
    local = torch.arange(ranks * experts, device=data.device) - rank * experts
    options |= {"expert_map": local.where((local >= 0) & (local < experts), -1), "out_dtype": torch.float32}
    try:  # A rank whose call is wrong tells the others, which would otherwise wait for it.
        if topk_ids.shape != topk_weights.shape or topk_ids.shape[:-1] != data.shape[:1]:
            raise ValueError(f"topk_ids and topk_weights must both be [{len(data)}, top_k]")
        none = (x[0][:0], x[1][:0]) if isinstance(x, (tuple, list)) else x[:0]
        _moe.moe(none, w1, w2, topk_ids[:0], topk_weights[:0], **options)
        goes, refusal = _tokens_of_each_rank(topk_ids, ranks, experts), None
        counts = goes.sum(1)
    except (ValueError, TypeError, NotImplementedError) as error:
        counts, refusal = local.new_full((ranks,), -1), error
    sent, received = counts.tolist(), _exchange(counts[:, None], [1] * ranks, [1] * ranks, group)[:, 0].tolist()
    if refusal or min(received) < 0:
        raise refusal or ValueError(f"rank {received.index(-1)} refused its arguments")

    if data.dtype == torch.bfloat16 and isinstance(w1, (tuple, list)):  # Half as many bytes, and the same result.
        x = quantize(data, power_of_two=options.get("power_of_two", False))
    tokens = goes.nonzero()[:, 1]
    *operand, ids, weights = (
        _exchange(rows.contiguous().view(torch.uint8)[tokens].view(rows.dtype), sent, received, group)
        for rows in (*(x if isinstance(x, (tuple, list)) else [x]), topk_ids, topk_weights)
    )
    sums = _moe.moe((operand[0], operand[1]) if operand[1:] else operand[0], w1, w2, ids, weights, **options)
    total = sums.new_zeros(data.shape)
    for theirs, rows in zip(tokens.split(sent), _exchange(sums, received, sent, group).split(sent), strict=True):
        total.index_add_(0, theirs, rows)
    return total.to(dtype)
