"""Autograd for the expert layer. Between the passes it keeps the layer's inputs, and the first GEMM's results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from warpmill._route import route
from warpmill._torch import library
from warpmill._types import (
    ADD_TO_D_W1,
    ADD_TO_D_W2,
    RENORMALIZE,
    SIGMOID_SCORES,
    UNCOMBINED,
    WEIGHTS_ON_INPUT,
    ZERO_PADDING,
    Options,
)

_DIFFERENTIABLE = ("x", "w1", "up", "w2", "bias1", "bias2", "topk_weights")
_ROUTING = ("logits", "top_k", "ranking_bias", "groups", "top_groups", "route_flags")
_FORWARD_GEMMS, _BACKWARD_GEMMS = 2, 4


def _is_exporting() -> bool:
    """An exported program would lose the backward pass anyway. Under Dynamo, some versions always answer yes."""
    return not torch.compiler.is_dynamo_compiling() and bool(getattr(torch.compiler, "is_exporting", bool)())


def _with_plans(options: Options) -> tuple[Options, Options]:
    """Those of each pass. A plan may go on to name the backward pass's GEMMs."""
    flags, budget, plan, inquiry = options
    names = [] if plan is None else plan.split(";")
    if len(names) != _FORWARD_GEMMS + _BACKWARD_GEMMS:
        return options, (flags, budget, None, inquiry)
    forward, backward = ";".join(names[:_FORWARD_GEMMS]), ";".join(names[_FORWARD_GEMMS:])
    return (flags, budget, forward, inquiry), (flags, budget, backward, inquiry)


def _forward(options: Options, fields: dict[str, Any], result: Any, kept_cols: int) -> tuple[Tensor, Tensor]:
    x, w2 = fields["x"], fields["w2"]
    is_fp16 = x.dtype == torch.float16 and w2.dtype in (torch.float16, torch.uint8)
    out = x.new_empty(result[0], dtype=result[1])
    kept = x.new_empty(fields["topk_ids"].numel(), kept_cols, dtype=torch.float32 if is_fp16 else torch.bfloat16)
    library().moe(options, **fields, out=out, kept=kept)
    return out, kept


def _backward(
    options: Options, fields: dict[str, Any], d_out: Tensor, wanted: list[str], sums: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Leaves out the gradients that are added to `sums`."""
    fresh = {name: torch.empty_like(fields[name]) for name in wanted if name not in sums}
    targets = {f"d_{name}": fresh[name] if name in fresh else sums[name] for name in wanted}
    flags = ADD_TO_D_W1 * ("w1" in sums) | ADD_TO_D_W2 * ("w2" in sums)
    library().moe_backward(options, **fields, d_out=d_out, own_flags=flags, **targets)
    return fresh


def _has_gradient(name: str, fields: dict[str, Any]) -> bool:
    return name in _DIFFERENTIABLE and fields[name].element_size() > 1


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: dict[str, Any], *tensors: Tensor) -> Tensor:
        fields = call["numbers"] | dict(zip(call["names"], tensors, strict=True))
        out, kept = (
            call["launched"].pop()
            if call["launched"]
            else _forward(call["options"][0], fields | call["status"], call["result"], call["kept_cols"])
        )
        ctx.save_for_backward(kept, *tensors)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        fields = call["numbers"] | dict(zip(("kept", *call["names"]), ctx.saved_tensors, strict=True))
        if call["status"]:  # The forward pass has reported any bad id. Without a word, the CPU would refuse it.
            fields["status"] = torch.zeros_like(call["status"]["status"])
        needed = [name for i, name in enumerate(call["names"]) if ctx.needs_input_grad[i + 1]]
        wanted = [name for name in needed if _has_gradient(name, fields)]
        # An error waits in the graph, as the program may never ask for that gradient.
        gradients = {
            name: torch.ops.warpmill.no_gradient(d_out, fields[name].shape, fields[name].dtype, f"moe's {name}")
            for name in needed
            if name not in wanted
        }
        gradients |= _backward(call["options"][1], fields, d_out, wanted, call["sums"])
        return None, *[gradients.get(name) for name in call["names"]]


def _sums_of(accumulate_into: Any, fields: dict[str, Any]) -> dict[str, Tensor]:
    if accumulate_into is None:
        return {}
    if not isinstance(accumulate_into, (tuple, list)) or len(accumulate_into) != 2:
        raise ValueError(f"accumulate_into is a {type(accumulate_into).__name__}: it must be a pair, for w1 and w2")
    first, second = accumulate_into
    halves = first if isinstance(first, (tuple, list)) else (first,)
    if first is not None and (len(halves) != 1 + ("up" in fields) or any(half is None for half in halves)):
        raise ValueError("accumulate_into[0] is not like w1: it must be a pair of tensors just if that is (gate, up)")
    sums = {name: t for name, t in (*zip(("w1", "up"), halves, strict=False), ("w2", second)) if t is not None}
    for name, total in sums.items():
        weights = fields[name]
        if not isinstance(total, Tensor) or total.requires_grad or not weights.requires_grad:
            raise ValueError(
                f"accumulate_into is given for {name}: it must be a tensor, and only {name} need a gradient"
            )
        if (total.dtype, total.shape, total.device) != (torch.float32, weights.shape, weights.device):
            raise ValueError(f"accumulate_into does not fit {name}: it must be FP32, with its shape and on its device")
    return sums


def _choose_own_experts(fields: dict[str, Any]) -> None:
    """Makes each valid row of [E, M, H] a token with one choice."""
    x, counts = fields["x"], fields.pop("counts")[:, None]
    experts, rows = (torch.arange(size, device=x.device) for size in x.shape[:2])
    ids = torch.where(rows < counts, experts[:, None], -1).where((counts >= 0) & (counts <= x.shape[1]), -2)
    if "x_scale" in fields:
        fields["x_scale"] = fields["x_scale"].expand(*x.shape[:2], -1).flatten(0, 1)
    fields |= {"x": x.flatten(0, 1), "topk_ids": ids.reshape(-1, 1), "flags": fields["flags"] | UNCOMBINED}


def _route(options: Options, fields: dict[str, Any]) -> None:
    logits, top_k, bias, groups, top_groups, flags = [fields.pop(name, None) for name in _ROUTING]
    inquiry: dict[str, Any] = {} if options[3] is None else {"_inquiry": (*options[3][:2], None)}  # type: ignore[index]
    if inquiry and inquiry["_inquiry"][0] is False:
        weights = logits.new_empty(len(logits), top_k, dtype=torch.float32)
        fields["topk_weights"], fields["topk_ids"] = weights, weights.view(torch.int32)
        return
    fields["topk_weights"], fields["topk_ids"] = route(
        logits, top_k, score="sigmoid" if flags & SIGMOID_SCORES else "softmax", bias=bias, groups=groups,
        top_groups=top_groups, renormalize=bool(flags & RENORMALIZE), sm_budget=options[1], **inquiry,
    )  # fmt: skip


def _inquire(call: dict[str, Any], fields: dict[str, Any]) -> Tensor:
    """A list of plans has those of both passes, under names that have a place for each GEMM."""
    forward, backward = call["options"]
    out, kept = _forward(forward, fields, call["result"], call["kept_cols"])
    wanted = [name for name in call["names"] if fields[name].requires_grad and _has_gradient(name, fields)]
    _backward(backward, fields | {"kept": kept}, out, wanted, call["sums"])
    question, _, answers = forward[3]
    if question is False:
        answers[0] += [(";" * _FORWARD_GEMMS + name, *rest) for name, *rest in answers[1]]
    return out


def _is_understood(fields: dict[str, Any]) -> bool:
    """Whether the call has one way of routing, whole. If not, the plain call says what is wrong with it."""
    x, counts = fields["x"], fields.get("counts")
    ways = [fields.get(name) for name in ("topk_ids", "logits", "counts") if name in fields]
    if len(ways) != 1 or not isinstance(ways[0], Tensor) or ("top_k" in fields) != ("logits" in fields):
        return False
    if counts is None:
        return "topk_ids" in fields or "topk_weights" not in fields
    is_bare = "topk_weights" not in fields and "expert_map" not in fields and fields["factor"] == 1
    fits = x.dim() == 3 and counts.shape == x.shape[:1] == fields["w2"].shape[:1]
    return (
        is_bare
        and fits
        and counts.dtype in (torch.int32, torch.int64)
        and not fields["flags"] & (WEIGHTS_ON_INPUT | UNCOMBINED)
    )


def differentiably(
    options: Options, fields: dict[str, Any], result: Any, kept_cols: int, accumulate_into: Any, out: Tensor | None
) -> Tensor | None:
    """`fields` has no None and no pairs. `result` is the shape and the type of the layer's.

    Returns None if the plain call is still to be made: to refuse, to size a workspace, or to be compiled as well.
    """
    inquiry: Any = options[3]
    is_traced_plainly = torch._C._are_functorch_transforms_active() or _is_exporting()
    if is_traced_plainly or not _is_understood(fields) or (inquiry and inquiry[0] is None):
        return None
    if out is not None and out is fields["x"]:
        fields["x"] = out.clone()
    (shape, dtype), is_masked = result, "counts" in fields
    if is_masked:
        _choose_own_experts(fields)
        result = (fields["x"].shape[0], 1, shape[-1]), dtype
    if "logits" in fields:
        _route(options, fields)
    passes, sums, launched = _with_plans(options), _sums_of(accumulate_into, fields), []
    if not inquiry and not torch.compiler.is_dynamo_compiling():
        # An idle GPU should not wait while autograd takes its notes.
        torch._C._set_grad_enabled(False)
        try:
            launched.append(_forward(passes[0], fields, result, kept_cols))
        finally:
            torch._C._set_grad_enabled(True)
    status = {"status": fields.pop("status")} if "status" in fields else {}
    names = tuple(
        [
            name
            for name, value in fields.items()
            if isinstance(value, Tensor) and name not in ("alpha", "beta", "limit", "factor")
        ]
    )
    call = {
        "options": passes,
        "names": names,
        "numbers": {name: value for name, value in fields.items() if name not in names},
        "status": status,
        "result": result,
        "kept_cols": kept_cols,
        "sums": sums,
        "launched": launched,
    }
    if inquiry:
        unwritten = _inquire(call, fields)
        return unwritten if inquiry[0] is False or (options[2] or "").count(";") >= _FORWARD_GEMMS else None
    tensors = [fields[name] for name in names]
    if torch.compiler.is_dynamo_compiling():  # Only of a new tensor does every version know if it needs a gradient.
        tensors = [tensor.view_as(tensor) for tensor in tensors]
    y: Tensor = _Layer.apply(call, *tensors)  # type: ignore[no-untyped-call]
    if is_masked:
        y = y.view(shape)
        if out is not None and not options[0] & ZERO_PADDING:
            y = y.where(fields["topk_ids"].view(*shape[:2], 1) != -1, out)
    return y if out is None else out.copy_(y)
