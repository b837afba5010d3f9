"""Expert parallelism over `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils._pytree import tree_leaves

from warpmill import _moe
from warpmill._attributes import require_tensor
from warpmill._pack import with_packing
from warpmill._scales import quantize
from warpmill._settings import data_of, given_output, result_type
from warpmill._torch import no_gradient
from warpmill._types import Operand

__all__ = ["moe"]


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> Tensor:
    """As bytes, since not every back end knows every type."""
    result = rows.new_empty((sum(received), *rows.shape[1:]))
    dist.all_to_all_single(result.view(torch.uint8), rows.view(torch.uint8), received, sent, group)
    return result


def _gather(row: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    ones = [1] * dist.get_world_size(group)
    return _exchange(row.repeat(len(ones), 1), ones, ones, group)


def _check_range(name: str, values: Tensor, last: int) -> None:
    if values.numel() and not -1 <= values.min() <= values.max() <= last:
        raise ValueError(f"{name} run from {values.min()} to {values.max()}: they must be from -1 to {last}")


def _tokens_of_each_rank(ids: Tensor, owners: Tensor, ranks: int) -> Tensor:
    """[ranks, T]: whether the token has an expert there. An id of -1 or E meets the padding."""
    places = torch.nn.functional.pad(owners, (0, 1), value=-1)[ids]
    return (places == torch.arange(ranks, device=ids.device)[:, None, None]).any(-1)


def _quantizes_as_usual(w1: Any, w2: _moe.Weights, options: dict[str, Any]) -> bool:
    if not isinstance(w2, (tuple, list)) or options.get("activation_scales") or options.get("weights_on_input"):
        return False
    data, scale = tree_leaves(w1)[:2]
    return bool(scale.is_floating_point() and scale.shape[-1] == -(-data.shape[-1] // 128))


def moe(
    x: Operand | Tensor,
    w1: _moe.FirstWeights,
    w2: _moe.Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """`warpmill.moe` for this rank's tokens, where rank r holds the r-th equal share of the experts.

    Or each rank gives its own `expert_map`. An expert that several hold then runs on the first of them.

    A token goes once to each rank that has any of its experts, and their FP32 sums are added in the order of the ranks.
    Every rank must call it, even with no tokens. It waits for the GPU, to learn how many rows travel.
    """
    data, experts = data_of(x, "x"), len(data_of(with_packing(w2)[0], "w2"))
    rank, ranks, has_map = dist.get_rank(group), dist.get_world_size(group), expert_map is not None
    everyone = torch.arange(ranks * experts, device=data.device)
    owners = everyone // max(1, experts)
    places = (everyone - rank * experts).where(owners == rank, -1) if expert_map is None else expert_map
    options["out_dtype"] = torch.float32
    try:  # A rank whose call is wrong tells the others, which would otherwise wait for it.
        if options.get("counts") is not None:
            raise ValueError("counts is given: tokens travel by topk_ids, so it must be left out")
        if options.get("logits") is not None:
            raise ValueError("logits is given: tokens travel by topk_ids, so call route first")
        if not options.get("combine", True):
            raise ValueError("combine is False: each rank sends back one sum for a token, so it must be left out")
        if topk_ids.shape != topk_weights.shape or topk_ids.shape[:-1] != data.shape[:1]:
            raise ValueError(f"topk_ids and topk_weights must both be [{len(data)}, top_k]")
        result = data.new_empty(data.shape, dtype=result_type(data, out_dtype)) if out is None else out
        given_output(require_tensor(result, "out"), out_dtype)
        if (result.shape, result.device) != (data.shape, data.device) or not result.is_floating_point():
            raise ValueError(f"out is {result.type()} {list(result.shape)}: it must be floats in x's shape and place")
        tensors = [t for t in tree_leaves((x, w1, w2, topk_weights, result)) if isinstance(t, Tensor)]
        followed = no_gradient.tracked("distributed.moe", tensors, [result])
        none = (x[0][:0], x[1][:0]) if isinstance(x, (tuple, list)) else x[:0]
        _moe.moe(none, w1, w2, topk_ids[:0], topk_weights[:0], expert_map=places, **options)
        _check_range("topk_ids", topk_ids, len(places))
        if has_map:
            _check_range("the places in expert_map", places, experts - 1)
        goes = _tokens_of_each_rank(topk_ids[:0] if has_map else topk_ids, owners, ranks)
        report, refusal = torch.cat([everyone.new_tensor([len(places), has_map]), goes.sum(1)]), None
    except (ValueError, TypeError, NotImplementedError) as error:
        report, refusal = everyone.new_full((2 + ranks,), -1), error
    sizes, with_maps, *counts = _gather(report, group).T.tolist()  # counts[to][from]
    if refusal or -1 in sizes:
        raise refusal or ValueError(f"rank {sizes.index(-1)} refused its arguments")
    if len({*zip(sizes, with_maps, strict=True)}) > 1:
        raise ValueError(f"the ranks count {sizes} experts, and {sum(with_maps)} give expert_map: all must agree")
    if has_map:
        is_held, first = _gather((places >= 0).byte(), group).max(0)
        owners = first.where(is_held.bool(), -1)
        places, goes = places.where(owners == rank, -1), _tokens_of_each_rank(topk_ids, owners, ranks)
        counts = _gather(goes.sum(1), group).T.tolist()
    sent, received = [column[rank] for column in counts], counts[rank]

    with torch.no_grad():
        if data.dtype == torch.bfloat16 and _quantizes_as_usual(w1, w2, options):  # Half the bytes
            x = quantize(data, power_of_two=options.get("power_of_two", False))
        tokens = goes.nonzero()[:, 1]
        *operand, ids, weights = (
            _exchange(rows.resolve_neg().contiguous().view(torch.uint8)[tokens].view(rows.dtype), sent, received, group)
            for rows in (*(x if isinstance(x, (tuple, list)) else [x]), topk_ids, topk_weights)
        )
        theirs = (operand[0], operand[1]) if operand[1:] else operand[0]
        sums = _moe.moe(theirs, w1, w2, ids, weights, expert_map=places, **options)
        total = sums.new_zeros(data.shape)
        for own, rows in zip(tokens.split(sent), _exchange(sums, received, sent, group).split(sent), strict=True):
            total.index_add_(0, own, rows)
        result.copy_(total)
    no_gradient.bar_backward("distributed.moe", followed, [result])
    return result
