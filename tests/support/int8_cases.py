"""INT8 operands with scales, and references in FP64 that share no code with the library."""

from dataclasses import dataclass, field

import torch
from oracle import BF16, FP32, assert_right, guarded, relaid

import warpmill

INT8 = torch.int8


def weights(random, *shape, scale_type=FP32, by_tensor=False, size=1.0):
    """Every code occurs, -128 too."""
    data = torch.randint(-128, 128, shape, generator=random, dtype=INT8)
    scale = 1 + torch.rand(*shape[:-2], 1 if by_tensor else shape[-2], 1, generator=random)
    return data, (scale * size / 100).to(scale_type)


def values_of(operand):
    return operand[0].double() * operand[1].double()


def quantized(x, static=None):
    """The quantiser's definition, for a row at a time."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=127 * 2.0**-126) / 127
    scale = scale if static is None else static.expand_as(scale)
    return (x.float() * (1 / scale)).round().clamp(-128, 127).to(INT8), scale


def on(device, value, form="plain"):
    if isinstance(value, tuple):
        return tuple(on(device, part, form) for part in value)
    return relaid(value.to(device), form) if isinstance(value, torch.Tensor) and value.dim() else value


def assert_close(band, out, expected, bound, label, valid=None):
    valid = torch.ones(out.shape[:-1], dtype=torch.bool) if valid is None else valid
    rounding = torch.finfo(out.dtype).eps * (expected.abs() + torch.finfo(out.dtype).tiny)
    assert_right(~((out.cpu().double() - expected).abs() <= bound + rounding)[valid], band, out, valid, label)


@dataclass(frozen=True)
class Case:
    tokens: int = 70
    top_k: int = 2
    experts: int = 3
    hidden: int = 256
    inner: int = 128
    x_type: torch.dtype = BF16
    scale_type: torch.dtype = FP32
    by_tensor: bool = False
    has_gate: bool = True
    has_bias: bool = False
    is_static: bool = False
    counts: tuple | None = None
    form: str = "plain"
    options: dict = field(default_factory=dict)


class Layer:
    """The reference quantises x as the layer does. Its bound allows for any value of h to round the other way."""

    def __init__(self, case, device):
        self.case, self.device, random = case, device, torch.Generator().manual_seed(0)
        rows, kind = case.inner * (1 + case.has_gate), {"scale_type": case.scale_type, "by_tensor": case.by_tensor}
        x = torch.randn(*(case.experts,) * bool(case.counts), case.tokens, case.hidden, generator=random)
        x *= 1 + 3 * torch.rand(*x.shape[:-1], 1, generator=random)
        self.x = quantized(x) if case.x_type == INT8 else x.to(case.x_type)
        self.w1 = weights(random, case.experts, rows, case.hidden, size=case.hidden**-0.5, **kind)
        self.w2 = weights(random, case.experts, case.hidden, case.inner, size=case.inner**-0.5, **kind)
        self.options = dict(case.options)
        if case.has_bias:
            sizes = {"bias1": rows, "bias2": case.hidden}
            self.options |= {name: torch.randn(case.experts, n, generator=random) for name, n in sizes.items()}
        if case.is_static:
            self.options["activation_scales"] = torch.tensor([0.06]), torch.tensor([0.2])
        if case.counts:
            self.options["counts"] = torch.tensor(case.counts)
        else:
            shape = case.tokens, case.top_k
            self.options["topk_ids"] = torch.randint(-1, case.experts, shape, generator=random)
            self.options["topk_ids"][0, 0] = 0
            self.options["topk_weights"] = 0.2 + torch.rand(shape, generator=random)
        self.references = {}

    def hidden_rows(self, sums):
        given = self.options.get
        if not self.case.has_gate:
            return sums.relu() ** 2
        g, u = (sums[..., ::2], sums[..., 1::2]) if given("interleaved") else sums.chunk(2, -1)
        limit = given("limit", torch.inf)
        return torch.nn.functional.silu(g.clamp(max=limit)) * (u.clamp(-limit, limit) + given("beta", 0))

    def expert(self, number, x, is_routed):
        """Its results, and their bounds."""
        given, w2 = self.options.get, values_of(self.w2)[number].T
        sums = x @ values_of(self.w1)[number].T + (given("bias1")[number] if self.case.has_bias else 0)
        h = self.hidden_rows(sums if is_routed else sums.to(BF16).double()).to(BF16)
        data, step = (h, h.new_ones(())) if is_routed else quantized(h, given("activation_scales", (None, None))[1])
        y = values_of((data, step)) @ w2 + (given("bias2")[number] if self.case.has_bias else 0)
        # A few values of a row may lie on an edge, where FP32 and FP64 round apart.
        slip = h.double().abs().amax(-1, keepdim=True) * 2**-7 if is_routed else step.double()
        return y, 3 * slip * w2.abs().amax(0) + 2**-8 * y.abs()

    def reference(self, is_routed):
        case, static = self.case, self.options.get("activation_scales", (None, None))[0]
        x = self.x if case.x_type == INT8 else (self.x, torch.ones(())) if is_routed else quantized(self.x, static)
        x = values_of(x)
        if case.counts:
            return [torch.stack(p) for p in zip(*(self.expert(*p, False) for p in enumerate(x)), strict=True)]
        total, bound = torch.zeros(2, *x.shape, dtype=torch.float64)
        for number in range(case.experts):
            tokens, choices = (self.options["topk_ids"] == number).nonzero().T
            weight = self.options["topk_weights"][tokens, choices, None].double()
            before, after = (weight, 1) if self.options.get("weights_on_input") else (1, weight)
            y, error = self.expert(number, x[tokens] * before, is_routed)
            total.index_add_(0, tokens, y * after)
            bound.index_add_(0, tokens, error * after)
        return total, bound

    def call(self, function, *first, **options):
        operands = on(self.device, (self.x, self.w1, self.w2), self.case.form)
        return function(*first, *operands, **{n: on(self.device, v) for n, v in self.options.items()}, **options)

    def plans(self, **options):
        return [plan.name for plan in self.call(warpmill.plans, warpmill.moe, **options)]

    def run(self, **options):
        case = self.case
        is_routed = self.device == "cuda" and "routed" in self.plans(**options)[0]
        if is_routed not in self.references:
            self.references[is_routed] = self.reference(is_routed)
        expected, bound = self.references[is_routed]
        band, out = guarded(expected.shape, BF16 if case.x_type == INT8 else case.x_type, self.device)
        result = self.call(warpmill.moe, out=out, **options).clone()
        valid = torch.arange(case.tokens) < torch.tensor(case.counts)[:, None] if case.counts else None
        assert_close(band, out, expected, bound, f"{case} {options}", valid)
        return result
