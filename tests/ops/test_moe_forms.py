"""The forms of expert that models have beside plain SwiGLU, in each format, against FP64.

The first GEMM's sums are exact. Each element's bound allows for values of h on the edge of their rounding.
"""

import random as plain_random
from dataclasses import dataclass

import pytest
import torch
from formats import FORMATS, WHOLE, activations, integers, scaled
from four_bit import FOUR_BIT, decoded, drawn
from moe_oracle import second_plan
from oracle import BF16, E4M3, FP32, same_bits
from torch.nn import functional

import warpmill

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda g: functional.gelu(g, approximate="tanh"),
    "relu2": lambda g: g.relu().square(),
}
EXPERTS, TOP_K, STATIC_H_SCALE = 4, 2, 2**-5


@dataclass(frozen=True)
class Form:
    weights: str = "128x128"  # or one of FOUR_BIT, "bf16" or "transposed"
    activation: str = "silu"
    pairs: str = "halves"  # or "none", "interleaved", "apart" or "given"
    has_bias: bool = False
    limit_after: bool = False
    is_static: bool = False
    routing: str = "usual"  # or "on_input", "uncombined", "unweighted" or "counts"
    tokens: int = 21
    hidden: int = 256
    inner: int = 128


class Layer:
    def __init__(self, form, device):
        self.form, self.device, self.random = form, device, torch.Generator().manual_seed(form.tokens)
        rows, is_masked = form.inner * (1 if form.pairs == "none" else 2), form.routing == "counts"
        self.x = activations(self.random, *[EXPERTS] * is_masked, form.tokens, form.hidden)
        first = integers(self.random, 1, EXPERTS, rows, form.hidden)
        if form.pairs in ("apart", "given"):
            w1, wide = zip(*(self.weights(half, 2**-6) for half in first.chunk(2, 1)), strict=True)
            self.w1 = torch.cat(wide, 1)
            if form.pairs == "apart":
                w1 = tuple(torch.cat(parts, 1) for parts in zip(*w1, strict=True))
        else:
            w1, self.w1 = self.weights(first, 2**-6)
        w2, self.w2 = self.weights(integers(self.random, 2, EXPERTS, form.hidden, form.inner), 2**-2)
        self.bias1, self.bias2 = (integers(self.random, 4, EXPERTS, n) / 4 * form.has_bias for n in (rows, form.hidden))
        self.ids = torch.randint(-1, EXPERTS, (form.tokens, TOP_K), generator=self.random)
        self.mix = integers(self.random, 1, form.tokens, TOP_K).exp2() ** (form.routing != "unweighted")
        self.arguments = {"x": self.x.to(device, BF16), "w1": w1, "w2": w2, "activation": form.activation, "limit": 2.0}
        self.arguments |= {"limit_after": form.limit_after, "interleaved": form.pairs == "interleaved"}
        if form.pairs == "apart" or (form.pairs == "halves" and form.weights in FORMATS):
            self.arguments["halves"] = "apart" if form.pairs == "apart" else "together"
        if form.has_bias:
            self.arguments |= {"bias1": self.bias1.to(device, BF16), "bias2": self.bias2.to(device, FP32)}
        if form.is_static:
            self.arguments["activation_scales"] = torch.tensor([2**-3, STATIC_H_SCALE], device=device).unbind()
        if is_masked:
            self.arguments["counts"] = torch.full((EXPERTS,), form.tokens, device=device)
        else:
            self.arguments |= {
                "topk_ids": self.ids.to(device),
                "topk_weights": None if form.routing == "unweighted" else self.mix.to(device, FP32),
                "weights_on_input": form.routing == "on_input",
                "combine": not form.routing.startswith("un"),
            }

    def weights(self, values, size):
        if self.form.weights in FORMATS:
            return scaled(self.random, values, FORMATS[self.form.weights], self.device, size)
        if self.form.weights in FOUR_BIT:
            w = drawn(self.random, self.form.weights, *values.shape, size=size / 4, device=self.device)
            return w.pack(), decoded(w)
        plain = (values * size).to(self.device, BF16)
        return plain.mT.contiguous().mT if self.form.weights == "transposed" else plain, values * size

    def rounded(self, h):
        """As it is multiplied, and how far from that it may be."""
        form, scale, kind = self.form, 1, BF16
        if form.weights in FORMATS and not self.is_routed:
            depth, kind = min(128, FORMATS[form.weights][1]), E4M3
            peaks = functional.pad(h.abs(), (0, -form.inner % depth)).unflatten(-1, (-1, depth)).amax(-1)
            scale = (peaks.clamp(min=1e-30) / 448).repeat_interleave(depth, -1)[..., : form.inner]
            scale = STATIC_H_SCALE if form.is_static else scale
        sides = (((h + side * (h.abs() * 2**-15 + 1e-6)) / scale).clamp(-448, 448) for side in (-1, 0, 1))
        low, h, high = (value.to(kind).double() * scale for value in sides)
        return h, 2**-9 * h.abs() + (high - low).abs() + 1e-6

    def expert(self, number, x):
        form, act = self.form, ACTIVATIONS[self.form.activation]
        sums = x @ self.w1[number].T + self.bias1[number]
        sums = sums if self.is_routed else sums.to(BF16).double()
        g, u = (
            (sums[:, 0::2], sums[:, 1::2])
            if form.pairs == "interleaved"
            else (sums[:, : form.inner], sums[:, form.inner :])
        )
        h = act(g).clamp(max=2) if form.limit_after else act(g.clamp(max=2))
        h, doubt = self.rounded(h if form.pairs == "none" else h * u.clamp(-2, 2))
        y = h @ self.w2[number].T + self.bias2[number]
        return torch.stack([y, doubt @ self.w2[number].abs().T + 2**-7 * y.abs()])

    def reference(self):
        form = self.form
        if form.routing == "counts":
            return torch.stack([self.expert(e, self.x[e]) for e in range(EXPERTS)], 1)
        before, after = (self.mix, self.mix**0) if form.routing == "on_input" else (self.mix**0, self.mix)
        slots = torch.zeros(2, form.tokens, TOP_K, form.hidden, dtype=torch.float64)
        for e in range(EXPERTS):
            slots[:, self.ids == e] = self.expert(e, (self.x[:, None] * before[..., None])[self.ids == e])
        slots *= after[..., None]
        return slots if form.routing.startswith("un") else slots.sum(2)

    def run(self, **settings):
        result = warpmill.moe(**self.arguments, **settings, out_dtype=FP32)
        self.is_routed = self.device == "cuda" and "routed" in second_plan(**self.arguments, **settings)
        if self.form.weights in FOUR_BIT:  # Its first GEMM gates if it can, and then rounds as little.
            is_whole = self.form.pairs != "given" and (self.form.pairs != "halves" or self.form.inner % 8 == 0)
            self.is_routed = self.device == "cuda" and (
                is_whole or "direct" in second_plan(**self.arguments, **settings)
            )
        expected, bound = self.reference()
        assert result.shape == expected.shape
        assert ((result.cpu() - expected).abs() <= bound).all(), (self.form, settings)
        return result


FORMS = [
    *(Form(name) for name in FORMATS),
    *(Form(name, tokens=300, inner=256) for name in ("tensor", "channel", "64x64", "32x32", "mxfp8")),
    *(Form(weights, activation) for weights in ("bf16", "128x128") for activation in list(ACTIVATIONS)[1:]),
    *(Form(weights, "relu2", "none", True, inner=200) for weights in ("bf16", "channel")),
    *(Form(weights, pairs="interleaved", has_bias=True, inner=72) for weights in ("transposed", "mxfp8")),
    *(
        Form(weights, pairs="apart", has_bias=True, inner=inner)
        for weights, inner in [("tensor", 192), ("64x64", 112), ("32x32", 40)]
    ),
    Form("bf16", pairs="given", has_bias=True),
    *(
        Form(weights, routing=routing)
        for weights in ("bf16", "64x64")
        for routing in ("on_input", "uncombined", "unweighted", "counts")
    ),
    *(Form("tensor", is_static=True, routing=routing) for routing in ("usual", "on_input", "counts")),
    Form(limit_after=True),
    *(Form(name, has_bias=True, hidden=320, inner=96) for name in FOUR_BIT),
    *(Form("mxfp4", activation, limit_after=True) for activation in list(ACTIVATIONS)[1:]),
    *(
        Form("mxfp4", pairs=pairs, has_bias=True, inner=inner)
        for pairs in ("none", "interleaved", "given", "halves")
        for inner in (160, 38)
    ),
    *(Form("int4_32", routing=routing) for routing in ("on_input", "uncombined", "unweighted", "counts")),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, vars(form).values())))
def test_each_form(device, form):
    Layer(form, device).run()


FEW = [
    *(Form(name, hidden=384, inner=256) for name in FORMATS),
    *(Form("bf16", activation, inner=192) for activation in ACTIVATIONS),
    *(Form(weights, "relu2", "none", True) for weights in ("bf16", "channel")),
    *(Form(weights, pairs="interleaved", has_bias=True) for weights in ("bf16", "mxfp8", "32x32")),
    *(Form(weights, pairs=pairs, has_bias=True) for weights, pairs in [("tensor", "apart"), ("64x64", "given")]),
    *(Form(weights, routing=way) for weights in ("bf16", "64x64") for way in ("on_input", "uncombined", "unweighted")),
    Form(limit_after=True),
]


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("form", FEW, ids=lambda form: "-".join(map(str, vars(form).values())))
def test_each_form_with_few_tokens(form):
    for tokens, plan in (1, None), (3, None), (40, "routed:16x64;routed:8x128"):
        layer = Layer(Form(**vars(form) | {"tokens": tokens}), "cuda")
        layer.run(plan=plan)
        assert layer.is_routed


FEW_PACKED = [
    *(Form(name, has_bias=True, hidden=1304, inner=296) for name in ("nvfp4", "int4_64_zeros", "int4_96_fp32")),
    *(Form("mxfp4", pairs=pairs, has_bias=True, hidden=648, inner=168) for pairs in ("none", "interleaved", "given")),
    Form("int4_32", "gelu", limit_after=True),
]


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("form", FEW_PACKED, ids=lambda form: "-".join(map(str, vars(form).values())))
def test_packed_weights_with_few_tokens(form):
    for tokens, plan in (1, None), (5, "direct:1x32,warps=2;direct:1x32,warps=2"), (16, None):
        layer = Layer(Form(**vars(form) | {"tokens": tokens}), "cuda")
        assert "direct" in second_plan(**layer.arguments, plan=plan)
        layer.run(plan=plan)


@pytest.mark.parametrize("seed", range(12))
def test_forms_at_random(device, seed):
    draw = plain_random.Random(seed)
    weights = draw.choice([*FORMATS, "bf16", "transposed"])
    flags = [draw.random() < 0.5, draw.random() < 0.3, draw.random() < 0.3 and weights in FORMATS]
    kinds = draw.choice([*ACTIVATIONS]), draw.choice(["halves", "none", "interleaved", "given"])
    routing = draw.choice(["usual", "on_input", "uncombined", "counts"])
    sizes = draw.randint(1, 90), draw.choice([160, 256, 328]), draw.choice([136, 192, 256])
    Layer(Form(weights, *kinds, *flags, routing, *sizes), device).run()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "form",
    [Form("channel", "gelu"), Form("tensor", "gelu_tanh", is_static=True), Form(activation="relu2", limit_after=True)],
    ids=str,
)
def test_a_gemm_that_gates_gives_the_same_bits(form):
    layer = Layer(Form(**vars(form) | {"tokens": 300}), "cuda")
    apart = layer.run(plan="tall:64x96;tall:64x64")
    assert all(same_bits(layer.run(plan=f"{tile};tall:64x64"), apart) for tile in ("tall:128x256", "skinny:16x128"))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "form",
    [Form("tensor", "gelu_tanh", is_static=True), Form(pairs="apart", limit_after=True, routing="uncombined")],
    ids=str,
)
def test_chained_gemms_give_the_same_bits(form):
    layer = Layer(Form(**vars(form) | {"tokens": 300}), "cuda")
    assert same_bits(layer.run(plan="chained:64x256;"), layer.run(plan="tall:64x96;tall:64x64"))


@pytest.mark.parametrize("block", [(1, WHOLE), (WHOLE, WHOLE), (1, 32)])
@pytest.mark.parametrize("routing", ["on_input", "counts"])
def test_activations_that_come_quantised(device, block, routing):
    layer = Layer(Form("32x32", routing=routing), device)
    layer.arguments["x"], layer.x = scaled(
        layer.random, integers(layer.random, 3, *layer.x.shape), (*block, FP32), device
    )
    layer.run()


def test_the_callers_workspace(device):
    layer = Layer(Form(), device)
    needed = warpmill.workspace_bytes(warpmill.moe, **layer.arguments)
    pool = torch.full((needed // 2 + 129,), torch.nan, dtype=BF16, device=device)
    assert same_bits(layer.run(workspace=pool[:-128]), layer.run())
    assert pool[-128:].isnan().all()


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        (Form(), {"activation": "relu"}, "activation is 'relu': it must be one of 'silu'"),
        (Form(), {"activation": "gelu", "alpha": 2.0}, "alpha is 2: it must be 1"),
        (Form(), {"bias1": torch.zeros(EXPERTS, 128)}, r"bias1 has shape \[4, 128\]"),
        (Form(), {"bias2": torch.zeros(256)}, r"bias2 has shape \[256\]"),
        (Form(), {"topk_weights": None}, "topk_weights is left out"),
        (Form(), {"activation_scales": torch.ones(2)}, "it must be a pair"),
        (Form(), {"activation_scales": (None, torch.ones(EXPERTS))}, "static_h_scale .* must hold one value"),
        (Form(), {"combine": False, "out": torch.empty(21, 256)}, r"it must be \[T, top_k, H\]"),
        (Form("bf16"), {"activation_scales": (torch.ones(1), None)}, "does not quantise that"),
        (Form(pairs="none"), {"beta": 1.0}, "no gate"),
        (Form(pairs="none"), {"interleaved": True}, "no gate"),
        (Form(pairs="given"), {"interleaved": True}, "may not also be apart"),
        (Form("64x64", pairs="apart", inner=112), {"halves": None}, "does not tell whether"),
        (Form(routing="counts"), {"weights_on_input": True}, "counts is given"),
        (Form(routing="unweighted"), {"weights_on_input": True}, "topk_weights is left out"),
    ],
)
def test_bad_input(form, change, words):
    with pytest.raises(ValueError, match=words):
        warpmill.moe(**Layer(form, "cpu").arguments | change)
