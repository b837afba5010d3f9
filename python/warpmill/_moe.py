"""A whole mixture-of-experts layer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from warpmill import _torch
from warpmill._attributes import require_tensor
from warpmill._pack import Packed, with_packing
from warpmill._route import route_flags
from warpmill._scales import is_quantized_whole
from warpmill._settings import (
    Settings,
    choice_of,
    data_of,
    given_output,
    options_of,
    precision_of,
    result_type,
)
from warpmill._torch import library
from warpmill._types import (
    HALVES_APART,
    HALVES_TOGETHER,
    INTERLEAVED,
    LIMIT_AFTER,
    POWER_OF_TWO_SCALES,
    UNCOMBINED,
    WEIGHTS_ON_INPUT,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

    from warpmill._types import Operand

    Weights = Operand | Tensor | Packed
    FirstWeights = Weights | tuple[Weights, Weights]


_NAMES, _ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2"), (4, 3, 8, 9)
_NO_ROUTING = None, "softmax", 1, 1, False, True


def _halves_of(w1: Any, w2: Weights) -> tuple[Any, Any]:
    """(gates, ups), or (w1, None) if it is one matrix. Two tensors are halves unless the weights are FP8."""
    if (
        isinstance(w1, (tuple, list))
        and len(w1) == 2
        and (
            isinstance(w1[0], (tuple, list, Packed))
            or (not isinstance(w2, (tuple, list)) and data_of(w1[0], "w1").element_size() > 1)
        )
    ):
        return w1[0], w1[1]
    return w1, None


def _autocast(w2: Tensor, *others: Any) -> list[Any]:
    """FP32 weights are taken only under autocast, and then the tokens are cast with them."""
    torch, kind = _torch.torch, w2.device.type
    if w2.dtype != torch.float32 or kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return [w2, *others]
    wide, dtype = (torch.float32, torch.bfloat16, torch.float16), torch.get_autocast_dtype(kind)
    return [t.to(dtype) if isinstance(t, torch.Tensor) and t.dtype in wide else t for t in (w2, *others)]


def _needs_gradient(*operands: Any) -> bool:
    for operand in operands:
        data = operand[0] if isinstance(operand, (tuple, list)) and operand else operand
        if isinstance(data, _torch.tensor_type) and data.requires_grad:
            return True
    return False


def _unpaired(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if value is not None}
    for name in "x", "w1", "up", "w2":
        if name in given or name != "up":
            given[name] = data_of(fields[name], name)
        if isinstance(fields[name], (tuple, list)) and fields[name][1] is not None:
            given[f"{name}_scale"] = fields[name][1]
    return given


def _first_rows(*halves: Any) -> int:
    shapes = [(half if isinstance(half, Packed) else data_of(half, "w1")).shape for half in halves if half is not None]
    return sum([shape[1] if len(shape) == 3 else 0 for shape in shapes])


def moe(
    x: Operand | Tensor,
    w1: FirstWeights,
    w2: Weights,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    *,
    logits: Tensor | None = None,
    top_k: int | None = None,
    score: str = "softmax",
    ranking_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = False,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    counts: Tensor | None = None,
    halves: str | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float | None = None,
    limit_after: bool = False,
    factor: float = 1.0,
    weights_on_input: bool = False,
    combine: bool = True,
    activation_scales: tuple[Tensor | None, Tensor | None] | None = None,
    power_of_two: bool = False,
    precision: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    expected_m: int | None = None,
    status: Tensor | None = None,
    workspace: Tensor | None = None,
    accumulate_into: tuple[Tensor | tuple[Tensor, Tensor] | None, Tensor | None] | None = None,
    **settings: Unpack[Settings],
) -> Tensor:
    """Sends each token of `x` [T, H] through its experts, and adds their results by `topk_weights` [T, top_k].

    `w1` is [E, 2I, H] with the gates' rows first, or [E, I, H] with no gate, and `w2` is [E, H, I]. Both are
    `(data, scale)` pairs of FP8 or INT8, plain BF16 or FP16, or from `pack`. An id of -1 or E is skipped. With
    `counts` in place of the routing, `x` is [E, M, H] and nothing is added. With `logits` and `top_k` there, it
    also routes.

    `w1` may also be `(gate, up)`, each [E, I, H]. For a joined FP8 `w1` whose scales' shape does not tell, `halves`
    says whether those were quantised "apart" or "together". docs/moe.md describes the rest, and
    docs/training.md the gradients.
    """
    if _torch.has_default_device():
        given = dict(locals())
        return _torch.without_default_device(moe, **given.pop("settings"), **given)  # type: ignore[no-any-return]
    if limit == 0:
        raise ValueError("limit is 0: it must be positive, or None")
    gate, up = _halves_of(w1, w2)
    if isinstance(w2, _torch.tensor_type) and w2.element_size() == 4:
        w2, gate, up, x = _autocast(w2, gate, up, x)
    if halves is None and up is None and is_quantized_whole(gate):
        halves = "together"
    flags = POWER_OF_TWO_SCALES if power_of_two else 0
    if interleaved or limit_after or weights_on_input or not combine:
        flags |= (
            INTERLEAVED * bool(interleaved)
            | LIMIT_AFTER * bool(limit_after)
            | WEIGHTS_ON_INPUT * bool(weights_on_input)
            | UNCOMBINED * (not combine)
        )
    scales = (None, None) if activation_scales is None else activation_scales
    if not isinstance(scales, (tuple, list)) or len(scales) != 2:
        raise ValueError(f"activation_scales is a {type(scales).__name__}: it must be a pair, for x and for h")
    if halves is not None:
        flags |= (HALVES_APART, HALVES_TOGETHER)[choice_of("halves", halves, ("apart", "together"))]
    routing: dict[str, Any] = {}
    if logits is not None or (top_k, score, groups, top_groups, renormalize, ranking_bias is None) != _NO_ROUTING:
        routing = {"logits": logits, "ranking_bias": ranking_bias, "top_k": top_k, "groups": groups}
        routing |= {"top_groups": top_groups, "route_flags": route_flags(top_k, groups, top_groups, score, renormalize)}
    if out is None:
        data = data_of(x, "x")
        if counts is not None:
            settings["zero_padding"] = True
        shape: Any = data.shape
        if not combine and (routing or topk_ids is not None):
            slots = (*data.shape[:1], top_k) if routing else require_tensor(topk_ids, "topk_ids").shape
            shape = (*slots, *data.shape[-1:])
        dtype = result_type(data, out_dtype)
    else:
        shape, dtype = given_output(require_tensor(out, "out"), out_dtype).shape, out.dtype
    fields: dict[str, Any] = {
        "x": x, "w1": gate, "up": up, "w2": w2, "topk_ids": topk_ids, "topk_weights": topk_weights,
        "expert_map": expert_map, "counts": counts, "status": status, "alpha": alpha, "beta": beta,
        "limit": limit or 0.0, "factor": factor, "expected_m": expected_m, "flags": flags, "bias1": bias1,
        "bias2": bias2, "static_x_scale": scales[0], "static_h_scale": scales[1], **routing,
        "activation": 0 if activation == "silu" else _ACTIVATIONS[choice_of("activation", activation, _NAMES)],
        "precision": precision_of(precision),
    }  # fmt: skip
    if isinstance(gate, Packed) or isinstance(w2, Packed) or isinstance(up, Packed):
        for name in "w1", "up", "w2":
            fields[name], fields[f"{name}_packing"] = with_packing(fields[name])
    options = options_of(settings)
    if _torch.torch.is_grad_enabled() and _needs_gradient(x, gate, up, w2, topk_weights, logits, bias1, bias2):
        from warpmill._torch.moe_gradients import differentiably

        result = differentiably(options, _unpaired(fields), (shape, dtype), _first_rows(gate, up), accumulate_into, out)
        if result is not None:
            return result
    if out is None:
        out = data.new_empty(shape, dtype=dtype)
    library().moe(options, **fields, out=out, workspace=workspace)
    return out
