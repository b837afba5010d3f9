"""Layers with few tokens, whose GEMMs find their own rows; and layers that are given logits."""

import dataclasses
import functools
import itertools
import random
import re

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, FP16, FP32, same_bits
from programs import cli

import warpmill

CASES = {
    "one_token": Case(1, 8, 64, 1024, 896),
    "bf16": Case(5, 4, 9, 576, 448, w_type=BF16, beta=1.0, limit=7.0, factor=2.5),
    "a_full_tile": Case(8, 3, 3, 384, 512, out_type=FP32, index_type=torch.int64, weights_type=BF16),
    "crowded_experts": Case(130, 8, 140, 256, 128, w_type=BF16),
    "sixteen_tokens": Case(16, 3, 12, 512, 512),
    "expert_map": Case(7, 8, 6, all_experts=24, limit=10.0, out_form="transposed"),
    "many_experts": Case(450, 9, 1024, 64, 64, w_type=BF16),
    "many_choices": Case(2, 35, 40, 128, 128),
    "fp16": Case(4, x_type=FP16, out_type=FP16, limit=7.0, scale_rows=1, scale_type=BF16),
    "all_fp16": Case(9, x_type=FP16, w_type=FP16, out_type=FP16, limit=7.0, out_form="misaligned"),
    "packed": Case(3, packed=True, hidden=640),
    "halves_given": Case(3, halves="given"),
}
LONE = "routed:1x16,strips=3;routed:1x16,strips=2"
PAIRED = "routed:2x16,warps=1;routed:2x16", "routed:2x16;routed:2x16,warps=3"
on_hopper = pytest.mark.usefixtures("hopper")


@pytest.mark.parametrize("name", CASES)
def test_only_hopper_has_routed_gemms_and_only_if_rows_may_depend_on_the_batch(name):
    case = CASES[name]
    layer = Layer(dataclasses.replace(case, experts=8) if name == "one_token" else case, "cpu", True)  # Quicker to draw
    assert all("routed" in plan for plan in layer.plans(arch="sm_90a"))
    for options in (
        {"arch": "sm_80"},
        {"arch": "sm_90a", "batch_invariant": True},
        {"arch": "sm_90a", "plan": "general;"},
    ):
        assert not any("routed" in plan for plan in layer.plans(**options))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "general"])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name, exact):
    layer = Layer(CASES[name], "cuda", exact)
    assert same_bits(layer.run(), layer.run(pdl=False))
    assert layer.is_routed


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", ["one_token", "bf16", "a_full_tile", "crowded_experts", "sixteen_tokens"])
def test_every_tile_of_both_gemms(name):
    layer = Layer(CASES[name], "cuda", True)
    for plan in layer.plans():
        layer.run(plan=plan)
        layer.run(plan=re.sub(r"(stages|warps)=\d+", r"\1=2", plan), sm_budget=None if "warps" in plan else 3)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", [name for name in CASES if name != "many_experts"])
def test_lone_slots(name):
    case = dataclasses.replace(CASES[name], tokens=min(CASES[name].tokens, 3))
    for exact in True, False:
        Layer(case, "cuda", exact).run(plan=LONE)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", ["a_full_tile", "bf16", "expert_map"])
def test_slots_that_share_an_expert_pair_up(name):
    for tokens, exact in (2, True), (2, False), (3, True):
        layer = Layer(dataclasses.replace(CASES[name], tokens=tokens), "cuda", exact, tokens + exact)
        for plan in PAIRED:
            layer.run(plan=plan)


@pytest.mark.gpu
@on_hopper
def test_the_second_gemm_follows_the_routing_that_the_first_has_just_left():
    """It reads that before its wait, on SMs where no block of the first has run, and where the last call's lay."""
    layer = Layer(Case(1, 2, 32, 8192, 128), "cuda", True)
    logits = torch.randn(200, 1, 32, device="cuda")
    call = functools.partial(warpmill.moe, layer.x, layer.w1, layer.w2, top_k=2, renormalize=True)
    expected = torch.stack([call(logits=each, pdl=False) for each in logits])
    results, graph = torch.empty_like(expected), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each, out in zip(logits, results, strict=True):
            call(logits=each, out=out)
    for _ in range(5):
        results.zero_()
        graph.replay()
        assert same_bits(results, expected)


@pytest.mark.gpu
@on_hopper
def test_a_stage_is_not_filled_while_its_loads_wait_behind_those_of_another_kernel():
    """The second GEMM floods the SMs with loads while the first still runs."""
    torch.manual_seed(0)
    x, w1, w2 = (
        torch.randn(shape, dtype=BF16, device="cuda") for shape in [(4, 7168), (32, 512, 7168), (32, 7168, 256)]
    )
    call = x, w1, w2, torch.arange(32, device="cuda").view(4, 8), torch.ones(4, 8, device="cuda")
    plan = "routed:8x128;routed:1x16"
    alone = warpmill.moe(*call, plan=plan, pdl=False)
    assert all(same_bits(warpmill.moe(*call, plan=plan), alone) for _ in range(200))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_any_sizes(seed):
    draw = random.Random(seed)
    sizes = draw.choice([1, 2, 7, 16, 33]), draw.randint(1, 9), draw.choice([1, 3, 33, 300])
    widths = 128 * draw.randint(1, 9), 128 * draw.randint(1, 3)
    case = Case(*sizes, *widths, w_type=draw.choice([BF16, E4M3]), all_experts=draw.choice([0, 400]))
    Layer(case, "cuda", True, seed).run(sm_budget=draw.choice([None, 1, 5]))


@pytest.mark.gpu
@on_hopper
def test_what_is_bad_or_missing_reaches_only_its_token():
    layer = Layer(Case(6, 3, 5, limit=7.0), "cuda", False)
    ids, status = layer.arguments["topk_ids"], torch.zeros(1, dtype=torch.int32, device="cuda")
    ids.copy_(torch.tensor([[0, 1, 2], [0, 1, 2], [0, 77, 1], [4, 0, 1], [-1, 5, -1], [3, 3, 0]]))
    layer.arguments["topk_weights"].fill_(0.5)
    layer.x[1, 5] = torch.nan
    layer.w2[0].view(torch.uint8)[4, 9, 0] = 0x7F
    result = layer.call(status=status)
    assert result.isnan().sum(1).tolist() == [0, 384, 384, 1, 0, 0]
    assert status.item() == warpmill.BAD_ID
    assert not result[4].any()
    for part, plan in itertools.product((slice(0, 3), slice(3, 6)), (LONE, *PAIRED)):
        few = {name: layer.arguments[name][part] for name in ("topk_ids", "topk_weights")}
        lone = warpmill.moe(layer.x[part], layer.w1, layer.w2, **few, **layer.gate, status=status.zero_(), plan=plan)
        torch.testing.assert_close(lone, result[part], rtol=0, atol=0.02 * result[0].abs().max(), equal_nan=True)
        assert status.item() == (0 if part.start else warpmill.BAD_ID)
    ids.fill_(-1)
    assert not layer.call(out=torch.ones_like(result)).any()


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("size", [2.0**-50, 2.0**40])
def test_tokens_far_outside_the_range_of_fp16(size):
    layer = Layer(Case(3), "cuda", True)
    expected = layer.run()
    layer.x, layer.w1 = layer.x * size, (layer.w1[0], layer.w1[1] / size)
    assert same_bits(layer.call(), expected)


@pytest.mark.gpu
def test_the_workspace_never_shrinks_as_tokens_are_added():
    layer = Layer(Case(200, 4, 16, 128, 1024), "cuda", True)
    ids, weights = layer.arguments["topk_ids"], layer.arguments["topk_weights"]
    operands = [(layer.x[:rows], layer.w1, layer.w2, ids[:rows], weights[:rows]) for rows in range(200)]
    sizes = [warpmill.workspace_bytes(warpmill.moe, *each) for each in operands]
    assert sizes == sorted(sizes)


ROUTERS = {
    "softmax": {"renormalize": True},
    "grouped": {"score": "sigmoid", "groups": 4, "top_groups": 2, "renormalize": True},
}


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize(
    "case",
    [Case(1, 4, 32), Case(2, 4, 32), Case(16, 4, 8, all_experts=24, w_type=BF16), Case(20, 4, 32), Case(90, 2, 8)],
    ids=lambda case: str(case.tokens),
)
@pytest.mark.parametrize("form", [{}, {"weights_on_input": True}, {"combine": False}], ids=str)
def test_logits_give_the_bits_of_routing_first(device, router, case, form):
    layer, experts = Layer(dataclasses.replace(case, inner=128), device, False), case.all_experts or case.experts
    logits, bias = (torch.randn(*lead, experts, generator=layer.random).to(device) for lead in ([case.tokens], []))
    bias = bias / 10 if router == "grouped" else None
    weights, ids = warpmill.route(logits, case.top_k, bias=bias, **ROUTERS[router])
    expected = layer.call(topk_ids=ids, topk_weights=weights, **form)
    routing = {"logits": logits, "top_k": case.top_k, "ranking_bias": bias, **ROUTERS[router]}
    assert same_bits(layer.call(topk_ids=None, topk_weights=None, **routing, **form), expected)
    assert expected.isfinite().all()
    assert expected.any()


@pytest.mark.parametrize(
    ("tokens", "flags", "kernels"),
    [
        (1, "", "routed routed"),
        (2, "--b-format e4m3/1x32/uint8", "routed routed"),
        (1, "--b-format e4m3/64x64/bf16", "routed routed"),
        (2, "--b-format e4m3/tensor", "routed routed"),
        (1, "--b-format int8/channel/fp32", "routed routed"),
        (4, "--b-format nvfp4", "direct direct"),
        (16, "--b-format mxfp4", "route direct direct"),
    ],
)
def test_the_fewest_tokens_take_two_launches_even_with_logits(tokens, flags, kernels):
    plan = cli(f"plan moe --m {tokens} --n 768 --k 2048 --groups 128 --top-k 8 --logits bf16 {flags} --arch sm_90a")
    assert re.findall(r"^kernels +(.*)", plan, re.MULTILINE) == [kernels]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"logits": torch.zeros(3, 6)}, r"logits has shape \[3, 6\]: it must be \[T, E\]"),
        ({"top_k": None}, "top_k is None"),
        ({"top_k": 6}, "top_k is 6: it must be from 1 to the 5"),
        ({"groups": 2}, "groups is 2: it must divide"),
        ({"ranking_bias": torch.zeros(4)}, r"ranking_bias has shape \[4\]"),
        ({"topk_ids": torch.zeros(3, 2, dtype=torch.int32)}, "topk_ids has type INT32: it must be left out"),
        ({"logits": None}, "logits is left out"),
    ],
)
def test_bad_routing_is_refused(change, words):
    routing = {"topk_ids": None, "topk_weights": None, "logits": torch.zeros(3, 5), "top_k": 2}
    with pytest.raises(ValueError, match=words):
        Layer(Case(3), "cpu", True).call(**routing | change)


def test_a_routed_plan_is_refused_where_it_cannot_run():
    for case, plan in (Case(3, hidden=200), "routed:8x16;"), (Case(3), "routed:8x16;skinny:8x64"):
        with pytest.raises(NotImplementedError, match=r"routed|few tokens"):
            Layer(case, "cpu", True).plans(arch="sm_90a", plan=plan)
