"""Builds MoE layers, and judges results by a reference that shares no code with the library.

The first GEMM's sums are always exact. With `exact`, alpha is 0, which makes the sigmoid one half, and w2 has one value
in each block, so the bits must match. Otherwise w2 is dense, and each element has a bound that allows for a value of h
on the edge of its rounding.

Routed GEMMs round less, and the plan that a call runs says whether it has those.
"""

from dataclasses import dataclass

import torch
from oracle import BF16, E4M3, FP16, FP32, assert_right, bits, ceil_div, dequantize, guarded, pack, relaid

import warpmill


@dataclass(frozen=True)
class Case:
    tokens: int = 37
    top_k: int = 3
    experts: int = 5
    hidden: int = 384
    inner: int = 256
    x_type: torch.dtype = BF16
    w_type: torch.dtype = E4M3
    out_type: torch.dtype = BF16
    index_type: torch.dtype = torch.int32
    weights_type: torch.dtype = FP32
    all_experts: int = 0  # of which `experts` are local; 0 for no map
    counts: tuple | None = None  # for the masked form, where `tokens` is the capacity
    scale_rows: int = 128
    packed: bool = False
    scale_type: torch.dtype = FP32
    halves: str = ""  # "given" as two, or "joined" after each was quantised; else w1 is one matrix
    form: str = "plain"
    out_form: str = "aligned"
    beta: float = 0.0
    limit: float | None = None
    factor: float = 1.0


def block_scales(h, power_of_two):
    blocks = torch.nn.functional.pad(h.float().abs(), (0, -h.shape[-1] % 128)).unflatten(-1, (-1, 128))
    scale = (blocks.amax(-1).clamp(min=448 * 2.0**-126) / 448).double()
    return (scale.log2().ceil().exp2() if power_of_two else scale).repeat_interleave(128, -1)[..., : h.shape[-1]]


def second_plan(*arguments, **options):
    """The name of the plan that this call's second GEMM runs on the GPU."""
    return next(p.name for p in warpmill.plans(warpmill.moe, *arguments, **options) if p.name.startswith(";"))


class Layer:
    def __init__(self, case, device, exact, seed=0):
        self.case, self.device, self.exact = case, device, exact
        self.is_routed = False
        self.random = torch.Generator().manual_seed(seed)
        lead = (case.experts,) * bool(case.counts is not None) + (case.tokens,)
        values = self.integers(3, *lead, case.hidden)
        values[..., ::128] = 7  # which makes the quantiser's scale a power of two
        scale = self.powers(*lead, ceil_div(case.hidden, 128))
        self.x_values = dequantize(values, scale)
        is_fp8 = case.x_type.itemsize == 1
        self.x = self.pair(values.to(case.x_type), scale) if is_fp8 else self.place(self.x_values.to(case.x_type))
        self.w1, self.w1_values = self.first_weights(self.integers(2, case.experts, 2 * case.inner, case.hidden))
        second = self.integers(3, case.experts, case.hidden, case.inner)
        if exact:
            kept = torch.randint(128, (case.experts, case.hidden, 1), generator=self.random)
            second = second.sign() * (torch.arange(case.inner) % 128 == kept % max(1, min(128, case.inner)))
        self.w2, self.w2_values = self.weights(second, 1 / 4)
        self.gate = {"alpha": 0.0 if exact else 1.702, "beta": case.beta, "limit": case.limit, "power_of_two": exact}
        if case.counts is None:
            self.route()
        else:
            self.arguments = {"counts": torch.tensor(case.counts, dtype=case.index_type, device=device)}
            self.valid = torch.arange(case.tokens) < torch.tensor(case.counts).view(-1, 1)
            bits(self.x[0] if is_fp8 else self.x)[~self.valid] = -1

    def integers(self, largest, *shape):
        return torch.randint(-largest, largest + 1, shape, generator=self.random).float()

    def powers(self, *shape):
        return self.integers(1, *shape).exp2()

    def place(self, tensor):
        return relaid(tensor.to(self.device), self.case.form)

    def pair(self, data, scale):
        return self.place(data), self.place(pack(scale) if self.case.packed else scale.to(self.case.scale_type))

    def weights(self, values, size):
        case, (groups, rows, cols) = self.case, values.shape
        scale = size * self.powers(groups, ceil_div(rows, case.scale_rows), ceil_div(cols, 128))
        wide = dequantize(values, scale, case.scale_rows)
        is_fp8 = case.w_type.itemsize == 1
        return self.pair(values.to(case.w_type), scale) if is_fp8 else self.place(wide.to(case.w_type)), wide

    def first_weights(self, values):
        if not self.case.halves:
            return self.weights(values, 1 / 64)
        halves, wide = zip(*(self.weights(half, 1 / 64) for half in values.chunk(2, 1)), strict=True)
        if self.case.halves == "joined":
            halves = tuple(torch.cat(parts, 1) for parts in zip(*halves, strict=True))
        return halves, torch.cat(wide, 1)

    def route(self):
        """Skewed, with repeats and with both kinds of skipped slot, whose weights are NaN."""
        case, everyone = self.case, self.case.all_experts or self.case.experts
        shape = case.tokens, case.top_k
        ids = (torch.rand(shape, generator=self.random) ** 2 * everyone).long()
        dice = torch.randint(16, shape, generator=self.random)
        ids = ids.where(dice > 1, torch.where(dice == 0, -1, everyone))
        places = torch.randperm(everyone, generator=self.random) if case.all_experts else torch.arange(everyone)
        expert_map = places.where(places < case.experts, -1)
        self.local = torch.cat([expert_map, torch.tensor([-1])])[ids]
        self.route_weights = self.powers(*shape).where(self.local >= 0, torch.nan)
        self.valid = torch.ones(case.tokens, dtype=torch.bool)
        self.arguments = {
            "topk_ids": self.place(ids.to(case.index_type)),
            "topk_weights": self.place(self.route_weights.to(case.weights_type)),
            "expert_map": expert_map.to(self.device, case.index_type) if case.all_experts else None,
            "factor": case.factor,
        }

    def expert(self, number, x):
        """Its result before rounding, and the bound on that."""
        case = self.case
        sums = x @ self.w1_values[number].T
        g, u = (sums if self.is_routed else sums.to(self.sum_type)).double().split([case.inner] * 2, -1)
        if case.limit:
            g, u = g.clamp(max=case.limit), u.clamp(-case.limit, case.limit)
        h = (g * torch.sigmoid(self.gate["alpha"] * g) * (u + case.beta)).float().double()
        scale, kind = (block_scales(h, self.exact), E4M3) if case.w_type.itemsize == 1 else (1, case.w_type)
        if self.is_routed and kind == E4M3:
            scale, kind = 1, BF16
        low, h, high = ((h / scale * (1 + side * 2**-15)).to(kind).double() * scale for side in (-1, 0, 1))
        w2 = self.w2_values[number].T
        return h @ w2, (2**-9 * h.abs() + (high - low).abs()) @ w2.abs()

    @property
    def sum_type(self):
        return FP32 if self.case.x_type == self.case.w_type == FP16 else BF16

    def reference(self):
        case = self.case
        if case.counts is not None:
            return [torch.stack(p) for p in zip(*map(self.expert, range(case.experts), self.x_values), strict=True)]
        rows, bounds = torch.zeros(2, case.tokens, case.top_k, case.hidden, dtype=torch.float64)
        for number in self.local[self.local >= 0].unique():
            slots = self.local == number
            rows[slots], bounds[slots] = self.expert(number, self.x_values[slots.nonzero()[:, 0]])
        weights = self.route_weights.nan_to_num()[..., None]
        total = sum((rows.to(self.sum_type).float() * weights).unbind(1), torch.zeros(case.tokens, case.hidden))
        return total * case.factor, ((bounds + 2**-7 * rows.abs()) * weights).sum(1) * abs(case.factor)

    def call(self, function=warpmill.moe, *first, **options):
        arguments = self.gate | self.arguments | options
        if function is warpmill.moe and self.device == "cuda":
            self.is_routed = "routed" in second_plan(self.x, self.w1, self.w2, **arguments)
        return function(*first, self.x, self.w1, self.w2, **arguments)

    def plans(self, **options):
        return [plan.name for plan in self.call(warpmill.plans, warpmill.moe, **options)]

    def check(self, out, band, label):
        expected, bound = (tensor[self.valid] for tensor in self.reference())
        got = out.cpu()[self.valid]
        if self.exact:
            wrong = got != expected.to(out.dtype)
        else:
            wrong = ~((got.double() - expected).abs() <= bound + 2**-8 * expected.abs() + 1e-6)
        assert_right(wrong, band, out, self.valid, f"{self.case} {label}")

    def run(self, **options):
        band, out = guarded(self.x_values.shape, self.case.out_type, self.device, self.case.out_form)
        result = self.call(out=out, **options).clone()
        self.check(out, band, options)
        return result
