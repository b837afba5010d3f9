"""Chooses each token's experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._settings import Settings, choice_of, options_of
from warpmill._types import RENORMALIZE, SIGMOID_SCORES

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Unpack


def route_flags(top_k: object, groups: int, top_groups: int, score: str, renormalize: bool) -> int:
    """Also refuses a count of 0, which C would read as 1."""
    for name, count in ("top_k", top_k), ("groups", groups), ("top_groups", top_groups):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}: it must be a positive integer")
    return SIGMOID_SCORES * choice_of("score", score, ("softmax", "sigmoid")) | (RENORMALIZE if renormalize else 0)


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = False,
    factor: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
    **settings: Unpack[Settings],
) -> tuple[Tensor, Tensor]:
    """The FP32 weights and int32 ids of the `top_k` best experts for each row of `logits` [T, E], best first.

    `score` is "softmax" or "sigmoid". `bias` [E] is added to the scores only to rank them. Only the best `top_groups`
    of `groups` are chosen from. docs/moe.md describes the rest.
    """
    flags = route_flags(top_k, groups, top_groups, score, renormalize)
    if require_tensor(logits, "logits").dim() != 2 or top_k > logits.shape[1]:
        raise ValueError(f"logits has shape {list(logits.shape)}: it must be [T, E], with E at least top_k, {top_k}")
    if out is None:
        shape, torch = (logits.shape[0], top_k), _torch.torch
        out = logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
    elif not isinstance(out, (tuple, list)) or len(out) != 2:
        raise ValueError(f"out is a {type(out).__name__}: it must be a (weights, ids) pair")
    elif require_tensor(out[0], "weights").shape[-1:] != (top_k,):
        raise ValueError(f"weights has shape {list(out[0].shape)}: it must be [T, top_k], and top_k is {top_k}")
    _torch.library().route(
        options_of(settings), logits=logits, bias=bias, weights=out[0], ids=out[1], groups=groups,
        top_groups=top_groups, factor=factor, flags=flags,
    )  # fmt: skip
    return out
