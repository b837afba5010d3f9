"""`linear` and `moe` on 4-bit weights. test_moe_forms.py has the layer's options."""

import dataclasses
import functools
import random as plain_random
import re

import pytest
import torch
from formats import integers
from four_bit import FOUR_BIT, decoded, drawn
from oracle import BF16, FP16, FP32, guarded, relaid, same_bits
from torch.nn import functional

import warpmill


class Linear:
    """Its sums are exact in any order."""

    def __init__(self, name, m, n, k, device, kind=BF16, has_bias=True):
        random = torch.Generator().manual_seed(m + n + k)
        w, x, bias = (
            drawn(random, name, n, k, device=device),
            integers(random, 3, m, k),
            integers(random, 9, n) * has_bias,
        )
        self.arguments = {"x": x.to(device, kind), "w": w.pack(), "bias": bias.to(device, kind) if has_bias else None}
        self.expected, self.device = x @ decoded(w, kind).T + bias, device

    def plans(self):
        return (
            [plan.name for plan in warpmill.plans(warpmill.linear, **self.arguments)]
            if self.device == "cuda"
            else [None]
        )

    def run(self, kind=FP32, form="aligned", **settings):
        band, out = guarded(self.expected.shape, kind, self.device, form)
        warpmill.linear(**self.arguments, out=out, **settings)
        wrong = out.cpu() != self.expected.to(kind)
        assert not wrong.any(), (settings, wrong.sum(), wrong.nonzero()[:4])
        out.fill_(torch.nan)
        assert band.isnan().all()


@pytest.mark.parametrize("kind", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", FOUR_BIT)
def test_each_format(device, name, kind):
    for m, n, k in (1, 200, 2880), (70, 328, 736):
        Linear(name, m, n, k, device, kind).run(kind)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [5, 30, 300])
def test_every_plan(m):
    layer = Linear("mxfp4", m, 840, 2336, "cuda", has_bias=m == 30)
    for plan in layer.plans():
        layer.run(BF16, plan=plan)


@pytest.mark.parametrize("seed", range(8))
def test_any_size_and_strides(device, seed):
    draw = plain_random.Random(seed)
    layer = Linear(
        draw.choice([*FOUR_BIT]), draw.randint(1, 40), draw.randint(1, 300), 2 * draw.randint(1, 300), device
    )
    if seed % 2:
        layer.arguments["x"] = layer.arguments["x"].T.contiguous().T
    layer.run(form=draw.choice(["aligned", "misaligned", "transposed"]))


@pytest.mark.parametrize("shape", [(0, 8, 32), (3, 0, 32), (3, 8, 0)], ids=str)
def test_empty_sizes(device, shape):
    Linear("mxfp4", *shape, device).run()


def test_rows_whose_scales_the_fast_decoder_cannot_hold(device):
    """A weight of 2^120 meets zeros, so the results are those of the row's ordinary weights."""
    random = torch.Generator().manual_seed(0)
    w, x = drawn(random, "mxfp4", 150, 1024, size=2**-10), integers(random, 3, 29, 1024)
    w.scales[::7, 5], x[:, 160:192] = 247, 0
    x_there, packed = x.to(device, BF16), w.pack().to(device)
    for plan in (
        ["packed:16x64,teams=4", "packed:48x256,stream=1", "direct:16x32,warps=3"] if device == "cuda" else [None]
    ):
        assert torch.equal(warpmill.linear(x_there, packed, out_dtype=FP32, plan=plan).cpu().double(), x @ decoded(w).T)


class Experts:
    """With general values, and routing that is skewed."""

    bound = 0.01

    def __init__(self, name, tokens, device, kind=BF16, experts=6, hidden=352, inner=224, top_k=3, precision=None):
        random = torch.Generator().manual_seed(tokens)
        first, second = (
            drawn(random, name, experts, n, k, size=2**-7, exact=False)._replace(precision=precision)
            for n, k in ((2 * inner, hidden), (hidden, inner))
        )
        x = torch.randn(tokens, hidden, generator=random).to(kind)
        ids = (torch.rand(tokens, top_k, generator=random) ** 2 * experts).long()
        mix = torch.rand(tokens, top_k, generator=random)
        self.arguments = [t.to(device) for t in (x, first.pack(), second.pack(), ids, mix)]
        self.expected = torch.zeros(tokens, hidden, dtype=torch.float64)
        for e, (w1, w2) in enumerate(zip(decoded(first, kind), decoded(second, kind), strict=True)):
            g, u = (x.double() @ w1.T).chunk(2, 1)
            self.expected += (mix * (ids == e)).sum(1, keepdim=True) * ((functional.silu(g) * u) @ w2.T)

    def run(self, **settings):
        y = warpmill.moe(*self.arguments, **settings)
        assert ((y.cpu() - self.expected).norm(dim=1) <= self.bound * self.expected.norm(dim=1)).all(), settings
        return y


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, BF16) for name in FOUR_BIT), ("mxfp4", FP16), ("int4_128_zeros_fp16", FP16)], ids=str
)
def test_a_layer_is_near_fp64(device, name, kind):
    for tokens in 1, 90:
        Experts(name, tokens, device, kind).run()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [17, 70, 400])
def test_every_plan_of_a_layer(tokens):
    layer = Experts("int4_32", tokens, "cuda")
    names = [plan.name.strip(";") for plan in warpmill.plans(warpmill.moe, *layer.arguments) if plan.name[-1] == ";"]
    assert len(names) > 3
    for name in names:
        layer.run(plan=name + ";" + re.sub(r",stages=\d+", "", name))  # The second stages wider results.


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(2, 3, 6), (5, 7, 100), (12, 3, 6), (16, 10, 24), (16, 10, 600)]
)
def test_every_plan_for_tokens_that_share_experts(tokens, top_k, experts):
    """From a segment for most slots to many for each expert, with tokens that choose one several times."""
    sizes = {"hidden": 1120, "inner": 544} if experts < 9 else {"hidden": 96, "inner": 32}
    layer = Experts("int4_32", tokens, "cuda", experts=experts, top_k=top_k, **sizes)
    plans = [plan.name for plan in warpmill.plans(warpmill.moe, *layer.arguments)]
    assert all("direct" in plan for plan in plans)
    assert not any("direct:1x" in plan for plan in plans)
    for plan in [*plans, "direct:8x32,warps=1;direct:8x32,warps=1,split=3", "direct:1x32;direct:8x32"]:
        assert same_bits(layer.run(plan=plan), layer.run(plan=plan, pdl=False))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("tokens", [1, 2, 4, 16])
def test_logits_give_the_bits_of_routing_first(tokens):
    """Each call finds the routing of the one before it in the workspace."""
    x, w1, w2, *_ = Experts("int4_32", tokens, "cuda").arguments
    places = torch.arange(48, device="cuda") % 7 - 1
    logits, bias = torch.randn(50, tokens, 48, device="cuda"), torch.randn(48, device="cuda") / 10
    router = {"score": "sigmoid", "groups": 4, "top_groups": 3, "renormalize": True}
    call = functools.partial(warpmill.moe, x, w1, w2, expert_map=places)
    results = [call(logits=each, top_k=5, ranking_bias=bias, **router) for each in logits]
    for each, result in zip(logits, results, strict=True):
        weights, ids = warpmill.route(each, 5, bias=bias, **router)
        assert same_bits(result, call(ids, weights))
    assert all(result.isfinite().all() for result in results)
    assert results[0].any() or results[1].any()


def test_a_layer_with_rows_that_the_fast_decoder_cannot_hold(device):
    """One group of each such row is 2^-90 of the others."""
    for tokens in 1, 7, 400:
        layer = Experts("mxfp4", tokens, device)
        x, *packed, ids, mix = layer.arguments
        hard, cleared = ([w.unpack() for w in packed] for _ in range(2))
        for w, other in zip(hard, cleared, strict=True):
            w.scales[:, ::5, 2], other.codes[:, ::5, 32:48] = 30, 0
        got, expected = (warpmill.moe(x, *(w.pack() for w in both), ids, mix).float() for both in (hard, cleared))
        assert ((got - expected).norm(dim=1) <= 0.005 * expected.norm(dim=1)).all()


@pytest.mark.parametrize("tokens", [1, 13, 90])
def test_ids_that_are_skipped_or_bad(device, tokens):
    x, w1, w2, ids, mix = Experts("int4_32", tokens, device).arguments
    status = torch.zeros((), dtype=torch.int32, device=device)
    expected = warpmill.moe(x, w1, w2, ids, mix * (torch.arange(3, device=device) > 0))
    ids[:, 0], mix[:, 0] = -1, torch.nan
    assert same_bits(warpmill.moe(x, w1, w2, ids, mix, status=status), expected)
    assert not warpmill.moe(x, w1, w2, torch.full_like(ids, 6), mix, status=status).any()
    assert status == 0
    ids[0, 1] = 7
    assert warpmill.moe(x, w1, w2, ids, mix, status=status).isnan().all(1).tolist() == [True] + [False] * (tokens - 1)
    assert status == warpmill.BAD_ID


@pytest.mark.parametrize("form", ["misaligned", "stepped", "transposed"])
def test_tokens_that_cannot_be_gathered_are_copied(device, form):
    layer = Experts("mxfp4", 90, device)
    x, *others = layer.arguments
    layer.arguments[0] = view = relaid(x, form)
    layer.run()
    plain, odd = (warpmill.plans(warpmill.moe, t, *others, arch="sm_90a")[0] for t in (x, view))
    assert odd.workspace_bytes - plain.workspace_bytes > 2 * x.nbytes


def test_batch_invariance(device):
    layer = Experts("mxfp4", 300, device)
    x, w1, w2, ids, mix = layer.arguments
    whole, dense = layer.run(batch_invariant=True), warpmill.linear(x, w1[0], batch_invariant=True)
    for rows in slice(7, 8), slice(100, 140):
        assert same_bits(warpmill.moe(x[rows], w1, w2, ids[rows], mix[rows], batch_invariant=True), whole[rows])
        assert same_bits(warpmill.linear(x[rows], w1[0], batch_invariant=True, sm_budget=3), dense[rows])


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
def test_65536_tokens():
    layer = Experts("mxfp4", 65536, "cuda", hidden=544, inner=96)
    assert same_bits(layer.run(), layer.run())


def test_a_bad_count_spoils_its_group(device):
    x, w1, w2, *_ = Experts("mxfp4", 6 * 20, device).arguments
    status, counts = (torch.tensor(v, dtype=torch.int32, device=device) for v in (0, [3, 21, 0, 20, 1, 9]))
    y = warpmill.moe(x.view(6, 20, -1), w1, w2, counts=counts, status=status)
    assert status == warpmill.BAD_COUNT
    assert y.isnan().all(2).tolist() == [[group == 1] * 20 for group in range(6)]
    assert (y[5] != 0).any(1).tolist() == [True] * 9 + [False] * 11


def test_it_compiles_in_one_graph(device):
    x, w1, w2, ids, mix = Experts("nvfp4", 5, device).arguments
    dense = w1[0]

    def model(x):
        return warpmill.linear(warpmill.moe(x, w1, w2, ids, mix), dense)

    assert same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_bad_input():
    x, w1, w2, ids, mix = Experts("mxfp4", 4, "cpu").arguments
    shifted = dataclasses.replace(w2, data=functional.pad(w2.data, (1, 15))[:, 1:-15])
    for arguments, words in [
        ((x.float(), w1, w2), "x has type FP32: it must be BF16 or FP16"),
        ((x[:, :320], w1, w2), r"w2 has shape \[6, 352, 224\]"),
        ((x, w2, w2), r"w1 has shape \[6, 352, 224\]"),
        ((x, w1[:5], w2), r"w1 has shape \[5, 448, 352\]"),
        ((x, w1, torch.zeros(6, 352, 224, dtype=BF16)), "all of them must be, or none"),
        ((x, (w1, torch.zeros(6, 224, 352, dtype=BF16)), w2), "all of them must be, or none"),
        ((x, w1, shifted), "start on 16 bytes"),
        ((x, w1, dataclasses.replace(w2, data=w1.data)), "the bytes of its packing"),
        ((x, w1, dataclasses.replace(w2, packing=w2.packing + (1 << 58))), "Pack the weights again"),
    ]:
        with pytest.raises(ValueError, match=words):
            warpmill.moe(*arguments, ids, mix)
    for arguments, words in [((x, w1), r"it must be \[N, a's K\]"), ((x, w2[0]), r"b has shape \[352, 224\]")]:
        with pytest.raises(ValueError, match=words):
            warpmill.linear(*arguments)
