"""INT8 with scales: the quantiser, GEMMs, linear layers and expert layers."""

import pytest
import torch
from int8_cases import INT8, Case, Layer, assert_close, on, quantized, values_of, weights
from oracle import BF16, FP16, FP32, guarded, relaid, same_bits

import warpmill

on_hopper = pytest.mark.usefixtures("hopper")


@pytest.fixture
def random():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    ("shape", "dtype", "form"),
    [
        ((2, 19, 776), BF16, "plain"),
        ((11, 1001), BF16, "misaligned"),
        ((7, 2056), FP32, "plain"),
        ((3, 28672), FP16, "plain"),
        ((2, 33000), BF16, "plain"),
    ],
)
def test_quantizing_rows(device, random, shape, dtype, form):
    x = torch.randn(shape, generator=random).to(dtype)
    x[..., 0, :] = 0
    x[..., 1, :8] = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -1.5, -127, 126.5])
    data, scale = warpmill.quantize(relaid(x.to(device), form), (1, shape[-1]), dtype=INT8)
    assert data[..., 1, :8].flatten()[:8].tolist() == [127, 0, 2, 2, 0, -2, -127, 126]
    assert all(map(same_bits, (data.cpu(), scale.cpu()), quantized(x)))
    assert same_bits(warpmill.dequantize((data, scale)), (data * scale).to(BF16))


@pytest.mark.parametrize("static", [None, torch.tensor([0.01])], ids=["dynamic", "static"])
def test_a_nan_spoils_its_row_and_no_other(device, random, static):
    x, w = torch.randn(5, 264, generator=random).to(BF16), weights(random, 24, 264)
    x[2, 200] = torch.nan
    y = warpmill.linear(*on(device, (x, w)), activation_scale=on(device, static))
    assert y.isnan().all(1).tolist() == (~y.isfinite()).any(1).tolist() == [False, False, True, False, False]


LINEARS = {
    "one_row": (1, 520, 2064, {}),
    "many_rows": (300, 520, 528, {}),
    "bias_and_bf16_scales": (140, 264, 1040, {"bias": FP32, "scale_type": BF16, "x": FP16}),
    "static_by_tensor": (33, 121, 520, {"static": 0.02, "by_tensor": True, "x": FP32}),
    "given_odd": (70, 136, 523, {"x": INT8, "form": "misaligned"}),
    "no_k": (5, 8, 0, {"bias": BF16}),
}


class Linear:
    def __init__(self, name, device):
        (m, n, k, kind), random = LINEARS[name], torch.Generator().manual_seed(0)
        x = (torch.randn(m, k, generator=random) * (1 + torch.rand(m, 1, generator=random))).to(BF16)
        w = weights(random, n, k, scale_type=kind.get("scale_type", FP32), by_tensor="by_tensor" in kind)
        bias = torch.randn(n, generator=random).to(kind["bias"]) if "bias" in kind else None
        static = torch.tensor([kind["static"]]) if "static" in kind else None
        x = quantized(x) if kind.get("x") == INT8 else x.to(kind.get("x", BF16))
        rows = values_of(x if isinstance(x, tuple) else quantized(x, static)) if k else x.double()
        self.expected = rows @ values_of(w).T + (0 if bias is None else bias)
        self.dtype, self.device = BF16 if isinstance(x, tuple) else x.dtype, device
        self.arguments = *on(device, (x, w), kind.get("form", "plain")), on(device, bias)
        self.static = on(device, static)

    def plans(self):
        return [plan.name for plan in warpmill.plans(warpmill.linear, *self.arguments, activation_scale=self.static)]

    def run(self, **options):
        band, out = guarded(self.expected.shape, self.dtype, self.device)
        result = warpmill.linear(*self.arguments, activation_scale=self.static, out=out, **options).clone()
        assert_close(band, out, self.expected, 2**-21 * (self.expected.abs() + 4), options)
        return result


@pytest.mark.parametrize("name", LINEARS)
def test_linear(device, name):
    Linear(name, device).run()


@pytest.mark.gpu
@on_hopper
def test_every_kind_of_plan_gives_the_same_bits():
    linear = Linear("many_rows", "cuda")
    first = linear.run()
    for plan in (
        "broad:128x256,pair=2",
        "broad:128x112,pair=1",
        "broad:192x128",
        "broad:16x64,split=3",
        "broad:128x128,split=2",
        "portable:64x64",
        "portable:32x64,split=2",
    ):
        assert same_bits(linear.run(plan=plan), first)
    assert same_bits(linear.run(plan="broad:64x64", sm_budget=2), first)
    for plan in "broad:128x128,stream=1", "portable:64x64,stream=1", "general":
        linear.run(plan=plan)


@pytest.mark.gpu
@on_hopper
def test_the_widest_tile_keeps_every_bit_of_large_sums(random):
    a, b = (torch.randint(100, 128, (rows, 4112), generator=random, dtype=INT8) for rows in (300, 520))
    d = warpmill.gemm(a.cuda(), b.cuda().T, plan="broad:128x256,pair=2")
    assert torch.equal(d.cpu().double(), a.double() @ b.double().T)


def test_gemm_takes_pairs(device, random):
    a, b = weights(random, 2, 70, 272), weights(random, 2, 136, 272, scale_type=FP16)
    c, bias = torch.randn(2, 70, 136, generator=random), torch.randn(136, generator=random)
    expected = torch.nn.functional.gelu(0.5 * values_of(a) @ values_of(b).mT + bias + 2 * c)
    a, b, c, bias = on(device, (a, b, c, bias))
    band, out = guarded(expected.shape, FP32, device)
    warpmill.gemm(a, (b[0].mT, b[1].mT), c=c, alpha=0.5, beta=2, bias=bias, activation="gelu", out=out)
    assert_close(band, out, expected, 2**-20 * (expected.abs() + 10), "")


def test_segments_with_one_scale_for_all_weights(device, random):
    x, (data, _) = weights(random, 90, 144), weights(random, 3, 72, 144)
    owners = torch.tensor([2] * 5 + [0] * 80 + [2] * 5)
    expected = torch.einsum("mk,mnk->mn", values_of(x), data[owners].double() / 64)
    x, data, offsets, indices = on(device, (x, data, torch.tensor([0, 5, 85, 90]), torch.tensor([2, 0, 2])))
    y = warpmill.segment_gemm(x, (data.mT, torch.tensor(1 / 64, device=device)), offsets, weight_indices=indices)
    assert y.dtype == BF16
    assert torch.allclose(y.cpu().double(), expected, rtol=2**-7, atol=0)


LAYERS = {
    "usual": Case(),
    "one_token": Case(1, 4, 6, 384, 256),
    "few_tokens": Case(7, 3, 5, 384, 256, FP16, BF16, has_bias=True, options={"limit": 3.0, "beta": 1.0}),
    "given_in_int8": Case(x_type=INT8, by_tensor=True, options={"interleaved": True}),
    "static_without_gate": Case(5, has_gate=False, is_static=True, options={"activation": "relu2"}),
    "odd_weighed_first": Case(hidden=200, inner=72, form="misaligned", options={"weights_on_input": True}),
    "masked": Case(40, counts=(40, 0, 17), x_type=FP32),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(device, name):
    Layer(LAYERS[name], device).run()


@pytest.mark.gpu
@on_hopper
def test_gathered_and_gated_tiles_give_the_same_bits():
    layer = Layer(Case(300, inner=256), "cuda")
    first = layer.run()
    for plan in "broad:128x256;", "broad:16x64;", "broad:192x128;", "broad:64x64,split=2;", "portable:64x64;":
        assert same_bits(layer.run(plan=plan), first)


def test_the_planner_keeps_int8_on_tensor_cores(random):
    x, w = torch.empty(64, 512, dtype=BF16), weights(random, 256, 512)
    for arch, family in ("sm_90a", "broad"), ("sm_80", "portable"), ("sm_120", "portable"):
        assert warpmill.plans(warpmill.linear, x, w, arch=arch)[0].name.startswith(family)
        assert Layer(LAYERS["usual"], "cpu").plans(arch=arch)[0].startswith(family)
    for name, tile in ("one_token", "routed:1x16"), ("few_tokens", "routed:8x"):
        assert Layer(LAYERS[name], "cpu").plans(arch="sm_90a")[0].startswith(tile)


def test_frozen_weights_pass_gradients_on(device):
    layer = Layer(Case(20), device)
    x, w1, w2 = on(device, (layer.x.requires_grad_(), layer.w1, layer.w2))
    ids, factors = layer.options["topk_ids"], layer.options["topk_weights"]
    wide = layer.x.detach().double().requires_grad_()
    sums = torch.einsum("th,tcnh->tcn", wide, values_of(layer.w1)[ids])
    y = torch.einsum(
        "tci,tchi,tc->th", layer.hidden_rows(sums), values_of(layer.w2)[ids], factors.double() * (ids >= 0)
    )
    first = w1[0][0], w1[1][0]
    for ours, theirs in (
        (warpmill.moe(x, w1, w2, *on(device, (ids, factors))), y),
        (warpmill.linear(x, first), wide @ values_of(layer.w1)[0].T),
    ):
        got, expected = torch.autograd.grad(ours.sum(), layer.x)[0], torch.autograd.grad(theirs.sum(), wide)[0]
        assert ((got - expected).norm(dim=1) <= 0.04 * expected.norm(dim=1)).all()


def test_what_is_refused(random):
    x, w = torch.zeros(4, 256), weights(random, 8, 256)
    a, b, fp8 = quantized(x), (w[0].T, w[1].T), warpmill.quantize(x)
    for call, message in (
        (lambda: warpmill.linear(x, w[0]), "b_scale is"),
        (lambda: warpmill.linear(a[0], w), "a_scale is"),
        (lambda: warpmill.linear(fp8, w), "a has type E4M3"),
        (lambda: warpmill.linear((a[0], a[1].half()), w), "a_scale has type FP16: it must be FP32"),
        (lambda: warpmill.linear(x, (w[0], torch.ones(8, 2))), r"must be \[8, 1\] by row or \[1, 1\] by tensor"),
        (lambda: warpmill.linear(x, w, precision="fp8"), "precision"),
        (lambda: warpmill.linear(a, w, activation_scale=torch.ones(1)), "static_scale is given"),
        (lambda: warpmill.gemm(a, b[0]), "b_scale is"),
        (lambda: warpmill.gemm(a, b, out_dtype=torch.int32), "d has type INT32"),
        (lambda: warpmill.fp8_gemm(a, w), "a has type INT8"),
        (lambda: warpmill.k_grouped_gemm(a, b, torch.tensor([0, 256])), "in groups of K, INT8 has no scales"),
    ):
        with pytest.raises((ValueError, NotImplementedError), match=message):
            call()
