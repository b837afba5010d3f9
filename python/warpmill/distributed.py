"""Expert parallelism over `torch.distributed`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.utils._pytree import tree_leaves

from warpmill import _moe
from warpmill._attributes import require_tensor
from warpmill._exchange import Collect, Spread, Trips, exchange
from warpmill._pack import with_packing
from warpmill._scales import quantize
from warpmill._settings import data_of, given_output, result_type
from warpmill._torch import no_gradient
from warpmill._types import BAD_COUNT, BAD_ID, Operand

if TYPE_CHECKING:
    from collections.abc import Callable

__all__ = ["moe"]


def _gather(row: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    ones = [1] * dist.get_world_size(group)
    return exchange(row.repeat(len(ones), 1), ones, ones, group)


def _check_range(name: str, values: Tensor, last: int) -> None:
    if values.numel() and not -1 <= values.min() <= values.max() <= last:
        raise ValueError(f"{name} run from {values.min()} to {values.max()}: they must be from -1 to {last}")


class _Experts:
    """The rank that runs each expert, and the places of those that this one runs."""

    def __init__(self, own: int, expert_map: Tensor | None, device: torch.device, group: dist.ProcessGroup | None):
        self.own, self.group, self.has_map = own, group, expert_map is not None
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        everyone = torch.arange(self.ranks * own, device=device)
        self.owners = everyone // max(1, own)
        shares = (everyone - self.rank * own).where(self.owners == self.rank, -1)
        self.places = shares if expert_map is None else expert_map

    def compare_maps(self) -> None:
        is_held, first = _gather((self.places != -1).byte(), self.group).max(0)
        self.owners = first.where(is_held.bool(), -1)
        self.places = self.places.where(self.owners == self.rank, -1)

    def tokens_of_each_rank(self, ids: Tensor) -> Tensor:
        """[ranks, T]: whether the token has an expert there. An id of -1 or E meets the padding."""
        owners = torch.nn.functional.pad(self.owners, (0, 1), value=-1)[ids]
        return (owners == torch.arange(self.ranks, device=ids.device)[:, None, None]).any(-1)


def _agreed_trips(
    experts: _Experts, ids: Tensor, check: Callable[[], list[bool]], rehearse: Callable[[], object]
) -> tuple[Trips, list[bool]]:
    """Also what needs a gradient on any rank. One whose call is wrong tells the others, which would wait for it."""
    ranks, group = experts.ranks, experts.group
    try:
        flags = [experts.has_map, torch.is_grad_enabled(), *check()]
        rehearse()
        _check_range("topk_ids", ids, len(experts.places))
        if experts.has_map:
            _check_range("the places in expert_map", experts.places, experts.own - 1)
        goes = experts.tokens_of_each_rank(ids[:0] if experts.has_map else ids)
        report, refusal = torch.cat([experts.owners.new_tensor([len(experts.places), *flags]), goes.sum(1)]), None
    except (ValueError, TypeError, NotImplementedError) as error:
        report, refusal = experts.owners.new_full((6 + ranks,), -1), error
    sizes, with_maps, recording, *rest = _gather(report, group).T.tolist()
    needs, counts = [any(each) for each in rest[:-ranks]], rest[-ranks:]  # counts[to][from]
    if refusal or -1 in sizes:
        raise refusal or ValueError(f"rank {sizes.index(-1)} refused its arguments")
    if len({*zip(sizes, with_maps, strict=True)}) > 1:
        raise ValueError(f"the ranks count {sizes} experts, and {sum(with_maps)} give expert_map: all must agree")
    if experts.has_map:
        experts.compare_maps()
        goes = experts.tokens_of_each_rank(ids)
        counts = _gather(goes.sum(1), group).T.tolist()
    sent = [column[experts.rank] for column in counts]
    return Trips(goes.nonzero()[:, 1], sent, counts[experts.rank], group, None), needs if all(recording) else []


def _fixed_trips(experts: _Experts, ids: Tensor, capacity: int, status: Tensor | None) -> Trips:
    """Each rank's rows go to its first tokens."""
    if not isinstance(capacity, int) or capacity < 0:
        raise ValueError(f"capacity is {capacity!r}: it must be an integer, zero or more")
    if status is not None and (status.dtype, status.numel(), status.device) != (torch.int32, 1, ids.device):
        raise ValueError(f"status is {status.type()} {list(status.shape)}: it must be one int32, on {ids.device}")
    if experts.has_map:
        experts.compare_maps()
    is_bad = ((ids < -1) | (ids > len(experts.places))).any(1)
    goes = experts.tokens_of_each_rank(ids.masked_fill(is_bad[:, None], -1))
    so_far = goes.cumsum(1)
    overflows = (goes & (so_far > capacity)).any(0)
    if status is not None:
        status |= is_bad.any() * BAD_ID + overflows.any() * BAD_COUNT
    tokens = torch.searchsorted(so_far, torch.arange(1, capacity + 1, device=ids.device).repeat(experts.ranks, 1))
    sizes = [capacity] * experts.ranks
    return Trips(tokens.flatten(), sizes, sizes, experts.group, is_bad | overflows)


def _quantizes_as_usual(w1: Any, w2: _moe.Weights, options: dict[str, Any]) -> bool:
    if not isinstance(w2, (tuple, list)) or options.get("activation_scales") or options.get("weights_on_input"):
        return False
    data, scale = tree_leaves(w1)[:2]
    return bool(data.is_floating_point() and scale.is_floating_point() and scale.shape[-1] == -(-data.shape[-1] // 128))


def _check_form(x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None, options: dict[str, Any]) -> None:
    if options.get("counts") is not None:
        raise ValueError("counts is given: tokens travel by topk_ids, so it must be left out")
    if options.get("logits") is not None:
        raise ValueError("logits is given: tokens travel by topk_ids, so call route first")
    if not options.get("combine", True):
        raise ValueError("combine is False: each rank sends back one sum for a token, so it must be left out")
    if x.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"x has shape {list(x.shape)} and topk_ids type {ids.dtype}: they must be [T, H] and integers")
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:1]:
        raise ValueError(f"topk_ids and topk_weights must both be [{len(x)}, top_k]")
    if out is not None and ((out.shape, out.device) != (x.shape, x.device) or not out.is_floating_point()):
        raise ValueError(f"out is {out.type()} {list(out.shape)}: it must be floats in x's shape and place")


def _tensors_in(*values: Any) -> list[Tensor]:
    return [t for t in tree_leaves(values) if isinstance(t, Tensor)]


def moe(
    x: Operand | Tensor,
    w1: _moe.FirstWeights,
    w2: _moe.Weights,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    expert_map: Tensor | None = None,
    capacity: int | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """`warpmill.moe` for this rank's tokens, where rank r holds the r-th equal share of the experts.

    Or each rank gives its own `expert_map`. An expert that several hold then runs on the first of them.

    A token goes once to each rank that has any of its experts, and their FP32 sums are added in the order of the ranks.
    Every rank must make the call and any backward pass, even with no tokens. It waits for the GPU, to learn how many
    rows travel. With a `capacity` it does not: that many go from each rank to each. A token that finds no room becomes
    NaN, and sets BAD_COUNT in `status`. docs/moe.md describes the rest.
    """
    data, is_pair = data_of(x, "x"), isinstance(x, (tuple, list))
    experts = _Experts(len(data_of(with_packing(w2)[0], "w2")), expert_map, data.device, group)
    options["out_dtype"] = torch.float32
    inputs = _tensors_in(x), _tensors_in(topk_weights), _tensors_in(w1, w2, options)
    followed: list[Tensor] = []

    def check() -> list[bool]:
        """Gives which of `inputs` need a gradient."""
        written = [] if out is None else [given_output(require_tensor(out, "out"), out_dtype)]
        _check_form(
            data, require_tensor(topk_ids, "topk_ids"), require_tensor(topk_weights, "topk_weights"), out, options
        )
        if not torch.compiler.is_compiling():
            followed.extend(no_gradient.tracked("distributed.moe", _tensors_in(inputs, written), written))
        return [torch.is_grad_enabled() and any(t.requires_grad for t in each) for each in inputs]

    def rehearse() -> None:
        none = (data[:0], x[1][:0]) if is_pair else data[:0]
        _moe.moe(none, w1, w2, topk_ids[:0], topk_weights[:0], expert_map=experts.places, **options)

    if capacity is None:
        trips, needs = _agreed_trips(experts, topk_ids, check, rehearse)
    else:
        needs, trips = check(), _fixed_trips(experts, topk_ids, capacity, options.get("status"))

    # `needs` is empty if some rank records no gradients, as the others would wait for it in the backward pass.
    is_differentiable = any(needs) and not (is_pair and needs[0])
    anchor = torch.empty(0, requires_grad=True) if is_differentiable and capacity is None else None
    with torch.set_grad_enabled(is_differentiable):
        if not any(needs) and data.dtype == torch.bfloat16 and _quantizes_as_usual(w1, w2, options):  # Half the bytes
            x = quantize(data, power_of_two=options.get("power_of_two", False))
        first, *scales = x if isinstance(x, (tuple, list)) else [x]
        travel = needs[:2] if is_differentiable else [False, False]
        theirs, weights = Spread.apply(first, topk_weights, anchor, trips, travel)  # type: ignore[no-untyped-call]
        theirs = (theirs, trips.spread(scales[0])) if scales else theirs
        ids = trips.spread(topk_ids, padding=0xFF)
        sums = _moe.moe(theirs, w1, w2, ids, weights, expert_map=experts.places, **options)
        dtype = result_type(data, out_dtype) if out is None else out.dtype
        result: Tensor = Collect.apply(sums, anchor, trips, len(data), dtype)  # type: ignore[no-untyped-call]
        result = result if out is None else out.copy_(result)
    if not is_differentiable:
        no_gradient.bar_backward("distributed.moe", followed, [result])
    return result
