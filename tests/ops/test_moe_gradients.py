"""The layer's gradients against FP64, row by row."""

import sys

import pytest
import torch
from programs import run
from training_oracle import (
    assert_rows_are_right,
    check_gradients,
    formula,
    gradients_of,
    leaves_of,
    make_layer,
    widened,
    with_exact_gates,
)

import warpmill
from warpmill._torch import library
from warpmill._types import NO_OPTIONS

TINY = 2.0**-30
WHOLE_BLOCKS = {"tokens": 150, "hidden": 256, "inner": 128}


def assert_same(got, wanted):
    assert [name for name in wanted if not torch.equal(got[name], wanted[name])] == []


def with_halves(layer):
    return layer | {"w1": tuple(half.detach().clone().requires_grad_() for half in layer["w1"].chunk(2, 1))}


def with_transposed_weights(layer):
    return layer | {name: layer[name].detach().mT.contiguous().mT.requires_grad_() for name in ("w1", "w2")}


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("size", [1.0, TINY])
@pytest.mark.parametrize("sizes", [{}, WHOLE_BLOCKS], ids=["ragged", "whole"])
def test_gradients(device, sizes, size, precision):
    got = check_gradients(make_layer(device, **sizes) | {"precision": precision}, size)
    assert not got["w1"][-1].any()
    assert not got["w2"][-1].any()


OPTIONS = {
    "gelu": ({}, {"activation": "gelu", "factor": 2.5}),
    "gelu_tanh": (WHOLE_BLOCKS, {"activation": "gelu_tanh"}),
    "relu2": ({"gate": False, "bias": True}, {"activation": "relu2"}),
    "gpt-oss": ({"bias": True}, {"interleaved": True, "alpha": 1.702, "beta": 1.0, "limit": 1.5, "factor": 0.5}),
    "limit_after": ({}, {"limit": 1.0, "limit_after": True}),
    "on_input": ({"bias": True}, {"weights_on_input": True, "factor": 2.0}),
    "uncombined": ({"bias": True}, {"combine": False}),
    "no_weights": ({}, {"combine": False, "topk_weights": None}),
    "odd": ({"hidden": 77, "inner": 35, "top_k": 34, "tokens": 9}, {"out_dtype": torch.float32}),
    "fp16": ({"dtype": torch.float16}, {}),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name):
    sizes, options = OPTIONS[name]
    check_gradients(make_layer(device, **sizes) | options)


@pytest.mark.parametrize("name", ["gelu_tanh", "relu2", "gpt-oss", "on_input", "uncombined", "odd"])
def test_options_in_fp8(device, name):
    sizes, options = OPTIONS[name]
    layer = make_layer(device, **sizes)
    layer = with_exact_gates(layer) if name in ("relu2", "gpt-oss") else layer
    check_gradients(layer | options | {"precision": "fp8"}, TINY, tolerance=0.3)


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("form", [with_halves, with_transposed_weights])
@pytest.mark.parametrize("sizes", [{}, WHOLE_BLOCKS], ids=["ragged", "whole"])
def test_forms_of_weights(device, sizes, form, precision):
    check_gradients(form(make_layer(device, **sizes)) | {"precision": precision})


def test_expert_map(device):
    layer = make_layer(device, experts=7)
    layer |= {name: layer[name].detach()[:3].requires_grad_() for name in ("w1", "w2")}
    check_gradients(layer | {"expert_map": torch.tensor([2, -1, 0, -1, -1, -1, 1], device=device)})


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_each_gradient_alone_has_the_same_bits(device, precision):
    layer = make_layer(device, **WHOLE_BLOCKS) | {"precision": precision}
    together = gradients_of(warpmill.moe, layer)
    frozen = layer | {name: leaf.detach() for name, leaf in leaves_of(layer).items()}
    for name in leaves_of(layer):
        assert_same(together, gradients_of(warpmill.moe, frozen | {name: layer[name]}))


def test_frozen_weights_have_no_gemm():
    layer = make_layer("cpu")

    def places(**changes):
        names = [plan.name.split(";") for plan in warpmill.plans(warpmill.moe, arch="sm_90a", **layer | changes)]
        return {next(i for i, name in enumerate(parts) if name) for parts in names}

    assert places() == {0, 1, 2, 3, 4, 5}
    assert places(w1=layer["w1"].detach(), w2=layer["w2"].detach()) == {0, 1, 2, 5}


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_adding_into_fp32(device, precision):
    layer = make_layer(device, **WHOLE_BLOCKS) | {"precision": precision}
    sums = {name: torch.ones(layer[name].shape, device=device) for name in ("w1", "w2")}
    once = gradients_of(warpmill.moe, layer)
    for _ in range(2):
        got = gradients_of(warpmill.moe, layer | {"accumulate_into": tuple(sums.values())})
    assert got["w1"] is got["w2"] is None
    assert torch.equal(got["x"], once["x"])
    for name, total in sums.items():
        torch.testing.assert_close(total - 1, 2 * once[name].float(), rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("weights", ["fp8", "fp8 halves", "mxfp4"])
def test_gradients_pass_frozen_weights(device, weights):
    layer, values = make_layer(device, tokens=40, hidden=256, inner=128), {}
    for name in "w1", "w2":
        if weights == "mxfp4":
            *lead, depth = layer[name].shape
            codes = torch.randint(256, (*lead, depth // 2), generator=torch.Generator().manual_seed(2)).byte()
            table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
            values[name] = torch.cat([table, -table])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()] / 32
            scales = torch.full((*lead, depth // 32), 122, dtype=torch.uint8)
            layer[name], values[name] = (
                warpmill.pack(codes.to(device), scales.to(device), "mxfp4"),
                values[name].to(device),
            )
        else:
            data, scale = layer[name] = warpmill.quantize(layer[name].detach(), (128, 128))
            values[name] = data.double() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2)
    if weights == "fp8 halves":
        layer["w1"] = tuple(zip(*(part.chunk(2, 1) for part in layer["w1"]), strict=True))
    got = check_gradients(layer, TINY, values, tolerance=0.02 if weights == "mxfp4" else 0.1)
    assert got.keys() == {"out", "x", "topk_weights"}


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "renormalize": True}], ids=["softmax", "sigmoid"])
def test_logits(device, options):
    layer = make_layer(device)
    del layer["topk_ids"], layer["topk_weights"]
    layer["logits"] = torch.randn(45, 5, generator=torch.Generator().manual_seed(3)).to(device).requires_grad_()

    def routed(logits, **rest):
        weights, ids = (logits.sigmoid() if options else logits.softmax(1)).topk(2)
        return formula(topk_ids=ids, topk_weights=weights / (weights.sum(1, keepdim=True) if options else 1), **rest)

    wanted = gradients_of(routed, {name: widened(value) for name, value in layer.items()})
    assert_rows_are_right(gradients_of(warpmill.moe, layer | options | {"top_k": 2}), wanted, 0.02)


def test_counts(device):
    layer = make_layer(device, tokens=5 * 9, top_k=1)
    counts = torch.tensor([9, 0, 4, 1, 0], device=device)
    ids = torch.arange(5, device=device)[:, None].where(torch.arange(9, device=device) < counts[:, None], -1)

    def masked(x, w1, w2, **_):
        padded = x.view(5, 9, -1).where(ids[..., None] >= 0, torch.nan)
        out = warpmill.moe(padded, w1, w2, counts=counts, out=torch.ones_like(padded))
        assert (out[ids < 0] == 1).all()
        y = warpmill.moe(padded, w1, w2, counts=counts)
        assert torch.equal(out[ids >= 0], y[ids >= 0])
        return y.flatten(0, 1)

    check_gradients(layer | {"topk_ids": ids.view(-1, 1), "topk_weights": None}, function=masked)


@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("empty", ["tokens", "top_k", "hidden", "inner"])
def test_empty_layers(device, empty, precision):
    check_gradients(make_layer(device, bias=True, **{empty: 0}) | {"precision": precision})


def test_a_bad_id_spoils_its_token(device):
    layer = make_layer(device) | {"status": torch.zeros(1, dtype=torch.int32, device=device)}
    layer["topk_ids"][7, 1] = 99
    got = gradients_of(warpmill.moe, layer)
    assert layer["status"].item() == 1
    assert got["x"].isnan().all(1).nonzero().tolist() == [[7]]
    assert got["topk_weights"].isnan().nonzero().tolist() == [[7, 1]]


def test_out_may_be_x(device):
    def in_place(x, **layer):
        x = x * 1
        return warpmill.moe(x, out=x, **layer)

    check_gradients(make_layer(device), function=in_place)


def test_the_gradient_of_a_sum(device):
    layer = make_layer(device)
    exact = {name: widened(value) for name, value in layer.items()}
    for function, arguments in (warpmill.moe, layer), (formula, exact):
        function(**arguments).sum().backward()
    assert_rows_are_right(*({name: t.grad for name, t in leaves_of(each).items()} for each in (layer, exact)), 0.02)


def test_what_has_no_gradient_is_refused_by_name():
    layer = make_layer("cpu", hidden=128, inner=128)
    w1, w2 = (warpmill.quantize(layer[name].detach(), (128, 128)) for name in ("w1", "w2"))
    out = warpmill.moe(**layer | {"w1": (w1[0], w1[1].requires_grad_()), "w2": w2})
    with pytest.raises(NotImplementedError, match="moe's w1_scale has no gradient"):
        out.sum().backward()
    (first,) = torch.autograd.grad(warpmill.moe(**layer).sum(), layer["x"], create_graph=True)
    with pytest.raises(NotImplementedError, match="moe_backward has no gradient"):
        first.sum().backward()
    with pytest.raises(ValueError, match="accumulate_into does not fit w2"):
        warpmill.moe(**layer, accumulate_into=(None, torch.zeros_like(layer["w2"])))
    with pytest.raises(NotImplementedError, match="precision is FP8"):
        warpmill.moe(**make_layer("cpu", dtype=torch.float16), precision="fp8")


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("kept is left out", lambda call: {"kept": None}),
        ("kept has type FP32: it must be BF16", lambda call: {"kept": call["kept"].float()}),
        (r"kept has shape \[134, 144\]", lambda call: {"kept": call["kept"][1:]}),
        ("d_out has shape", lambda call: {"d_out": call["d_out"][1:]}),
        ("d_w2 has shape", lambda call: {"d_w2": torch.zeros_like(call["w1"])}),
        ("d_bias1 is given: it must be left out, as bias1 is left out", lambda call: {"d_bias1": torch.zeros(5, 144)}),
        ("d_x at .* overlaps d_out", lambda call: {"d_out": call["d_x"]}),
        (r"topk_ids\[0, 0\] is out of range", lambda call: {"topk_ids": call["topk_ids"] * 0 + 9}),
    ],
)
def test_a_refused_backward_call_writes_nothing(words, change):
    call = {name: tensor.detach() for name, tensor in make_layer("cpu").items()}
    call |= {"kept": torch.ones(45 * 3, 144).bfloat16(), "d_out": call["x"] + 1, "d_x": torch.ones_like(call["x"])}
    with pytest.raises(ValueError, match=words):
        library().moe_backward(NO_OPTIONS, **call | change(call))
    assert (call["d_x"] == 1).all()


def backward_workspace(tokens, experts=128, precision=None, frozen=False):
    def weights(*shape):
        if frozen:
            scale = torch.empty(1).expand(experts, *(size // 128 for size in shape))
            return torch.empty(shape, dtype=torch.float8_e4m3fn).expand(experts, -1, -1), scale
        return torch.empty(shape, dtype=torch.bfloat16).expand(experts, -1, -1)

    x, ids = torch.empty(tokens, 2048, dtype=torch.bfloat16, requires_grad=True), torch.empty(tokens, 8).int()
    layer = x, weights(2 * 768, 2048), weights(2048, 768), ids, ids.float()
    return warpmill.plans(warpmill.moe, *layer, precision=precision, arch="sm_90a")[-1].workspace_bytes


def test_the_workspace_is_bounded():
    for precision in None, "fp8":
        assert backward_workspace(10240, precision=precision) <= 10.01 * backward_workspace(1024, precision=precision)
    assert backward_workspace(16, frozen=True) < 513 << 20  # The weights would take 1152 MiB.


def test_scratch_may_lie_in_the_gradients():
    """Nor are the tokens copied on Hopper. So of all the rows, only the gradients of the gates and ups need room."""
    shapes = (16384, 2048), (128, 2 * 768, 2048), (128, 2048, 768), (16384, 8)
    *layer, weights = (torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    plans = warpmill.plans(warpmill.moe, *layer, torch.empty(16384, 8).int(), weights, arch="sm_90a")
    assert plans[-1].workspace_bytes < 1.01 * 16384 * 8 * (2 * 768) * 2


def test_a_default_device_and_the_grad_mode_outlast_a_call():
    layer = make_layer("cpu")
    with torch.device("meta"):
        out = warpmill.moe(**layer, sm_budget=1)
        with pytest.raises(ValueError, match="topk_ids"):
            warpmill.moe(**layer | {"topk_ids": layer["topk_ids"] + 9})
        assert torch.empty(1).is_meta
    assert torch.is_grad_enabled()
    assert out.requires_grad
    assert torch.equal(out, warpmill.moe(**layer))


def test_autocast(device):
    layer = make_layer(device)
    wide = layer | {name: layer[name].detach().float().requires_grad_() for name in ("x", "w1", "w2")}
    with torch.autocast(device, torch.bfloat16):
        got = gradients_of(warpmill.moe, wide)
    assert (got["out"].dtype, got["w1"].dtype) == (torch.bfloat16, torch.float32)
    assert_same(got, gradients_of(warpmill.moe, layer))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(device, is_reentrant):
    layer = make_layer(device)
    wanted = gradients_of(warpmill.moe, layer)
    out = torch.utils.checkpoint.checkpoint(warpmill.moe, *layer.values(), use_reentrant=is_reentrant)
    out.backward(torch.randint(-64, 65, out.shape, generator=torch.Generator().manual_seed(1)).to(out) / 32)
    assert_same(wanted, {name: leaf.grad for name, leaf in leaves_of(layer).items()})


def test_compiled(device):
    """The tokens and the routing weights are results of other calls, which Dynamo may take for constants."""

    def model(x, mixer, **layer):
        x = warpmill.linear(x, mixer)
        assert x.requires_grad
        return warpmill.moe(x, logits=x[:, :5], top_k=2, **layer)

    layer = {name: value for name, value in make_layer(device).items() if not name.startswith("topk")}
    layer["mixer"] = layer["w1"].detach()[0, :136].clone().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    wanted, total = gradients_of(model, layer), torch.zeros(layer["w2"].shape, device=device)
    got = gradients_of(compiled, layer | {"accumulate_into": (None, total)})
    assert torch.equal(total.bfloat16(), wanted["w2"])
    assert_rows_are_right(got | {"w2": total}, {name: t.double() for name, t in wanted.items()}, 0.01)


def test_only_the_first_results_are_kept(device):
    layer, kept = make_layer(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        warpmill.moe(**layer)
    given = {t.data_ptr() for t in layer.values()}
    assert [(t.shape, t.dtype) for t in kept if t.data_ptr() not in given] == [((45 * 3, 2 * 72), torch.bfloat16)]


LARGE = {"tokens": 6001, "top_k": 4, "experts": 37, "hidden": 1536, "inner": 768}
"""Its GEMMs are long enough to have other steps run beside them."""


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_the_same_bits_every_time_and_in_a_graph(precision):
    layer = make_layer("cuda", **LARGE) | {"precision": precision}
    wanted = check_gradients(layer, TINY)
    for _ in range(5):
        assert_same(gradients_of(warpmill.moe, layer, TINY), wanted)
    leaves, d_out, graph = leaves_of(layer), torch.randn_like(wanted["out"]), torch.cuda.CUDAGraph()

    def step():
        return torch.autograd.grad(warpmill.moe(**layer), list(leaves.values()), d_out)

    with torch.cuda.graph(graph):
        replayed = step()
    layer["topk_ids"].copy_(layer["topk_ids"].flip(0))
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("precision", "plan"),
    [
        (None, "broad:128x256;;broad:128x256,pair=2;;;"),
        (None, "broad:64x128;;broad:64x128;;;"),
        (None, "broad:128x192;;broad:128x192;;;"),
        ("fp8", "tall:128x256;;;tall:192x128,pair=1;tall:192x128,pair=0;"),
        ("fp8", "tall:128x128;;tall:192x128;tall:128x128;broad:128x128;"),
    ],
)
def test_plans(precision, plan):
    check_gradients(make_layer("cuda", **LARGE) | {"precision": precision, "plan": plan})


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("tile", ["128x256,pair=1", "128x256,pair=2", "64x64"])
def test_gathered_rows_give_the_bits_of_copied_ones(tile):
    """A tile of 192 rows cannot gather. Transposed weights swap the operands, and the last tiles are not whole."""
    layer = make_layer("cuda", tokens=700, experts=9, hidden=448, inner=200)
    for form in layer, with_transposed_weights(layer):
        gathered = check_gradients(form | {"plan": f";;;broad:{tile};broad:{tile};"})
        assert_same(gathered, gradients_of(warpmill.moe, form | {"plan": ";;;broad:192x128;broad:192x128;"}))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("options", [{"limit": 1.5, "beta": 1.0}, {"sm_budget": 7}], ids=["limit", "budget"])
def test_options_in_a_large_layer(options, precision):
    layer = make_layer("cuda", **LARGE)
    layer = with_exact_gates(layer) if "limit" in options and precision else layer
    check_gradients(layer | options | {"precision": precision}, tolerance=0.35 if precision else 0.03)


@pytest.mark.gpu
def test_frozen_weights_are_decoded_in_turns():
    layer = make_layer("cuda", tokens=700, experts=70, hidden=2048, inner=1024)
    frozen = {name: warpmill.quantize(layer[name].detach(), (128, 128)) for name in ("w1", "w2")}
    check_gradients(layer | frozen, values={name: warpmill.dequantize(w) for name, w in frozen.items()}, tolerance=0.1)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_other_cards(arch):
    chosen = "(test_gradients and not 1.0 and not frozen) or gpt-oss or adding or every_time"
    text = run(sys.executable, "-m", "pytest", "-q", "-m", "gpu", __file__, "-k", chosen, WARPMILL_STAND_IN=arch)
    assert "skipped" not in text
