import dataclasses
import random
import re

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, E5M2, FP16, FP32, bits, guarded, same_bits

import warpmill

GATED, UNGATED = "tall:128x256", "tall:64x96"
CASES = {
    "plain": Case(),
    "one_token": Case(1, 8, 64, 256, 128),
    "many_rows": Case(700, 4, 4, 520, 384, beta=1.0, limit=7.0, factor=2.5),
    "many_aligned_rows": Case(700, 4, 4, 528, 384, beta=1.0, limit=7.0, factor=2.5),
    "gathered": Case(700, 4, 4, 640, 384, beta=1.0, limit=7.0, factor=2.5),
    "gathered_bf16": Case(700, 4, 4, 576, 384, w_type=BF16, beta=1.0, limit=7.0),
    "gathered_from_fp8": Case(300, 11, 12, 640, 128, x_type=E4M3, all_experts=16),
    "too_wide_to_gather": Case(300, 2, 2, 256, 1152),
    "many_choices": Case(9, 35, 40, 144, 128),
    "many_experts": Case(600, 9, 4096, 16, 16),
    "fp8_in": Case(x_type=E4M3, index_type=torch.int64, weights_type=BF16, out_type=FP32),
    "packed": Case(x_type=E5M2, packed=True, hidden=640),
    "scale_for_each_row": Case(scale_rows=1, inner=192),
    "expert_map": Case(150, 8, 6, all_experts=24, index_type=torch.int64, limit=10.0),
    "fp16": Case(x_type=FP16, out_type=FP16, limit=7.0),
    "all_fp16": Case(90, 9, x_type=FP16, w_type=FP16, out_type=FP16, limit=7.0),
    "bf16_scales": Case(700, 4, 4, 528, 384, x_type=E4M3, scale_type=BF16),
    "fp16_scales": Case(scale_type=FP16, scale_rows=1),
    "halves_given": Case(inner=96, halves="given"),
    "halves_given_in_bf16": Case(w_type=BF16, inner=45, halves="given"),
    "halves_given_masked": Case(40, counts=(3, 0, 40, 9, 1), halves="given"),
    "halves_joined": Case(inner=192, halves="joined"),
    "halves_joined_narrow": Case(inner=40, halves="joined", packed=True),
    "bf16_weights": Case(w_type=BF16, inner=72),
    "fp16_weights": Case(x_type=FP32, w_type=FP16, limit=7.0),
    "odd_sizes": Case(hidden=131, inner=45, out_form="misaligned"),
    "odd_strides": Case(form="stepped", out_form="transposed"),
    "masked": Case(200, counts=(3, 0, 200, 65, 129), x_type=E4M3, beta=1.0),
    "masked_bf16_in": Case(40, counts=(3, 0, 40, 9, 1), index_type=torch.int64, inner=136),
    "masked_bf16": Case(70, counts=(70, 2, 0, 9, 1), w_type=BF16),
    "no_tokens": Case(tokens=0),
    "no_choices": Case(top_k=0),
    "no_local_experts": Case(experts=0, all_experts=3),
    "no_width": Case(inner=0),
}


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "general"])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(device, name, exact):
    Layer(CASES[name], device, exact).run()


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes(device, seed):
    draw = random.Random(seed)
    sizes = draw.choice([1, 2, 17, 133, 300]), draw.randint(1, 9), draw.choice([1, 3, 33]), draw.choice([16, 120, 528])
    case = Case(*sizes, draw.choice([8, 128, 264]), draw.choice([BF16, E4M3]), all_experts=draw.choice([0, 40]))
    Layer(case, device, True, seed).run(sm_budget=draw.choice([None, 1, 5]), pdl=draw.random() < 0.8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["plain", "many_rows", "masked", "bf16_weights", "halves_joined", "gathered", "gathered_bf16"]
)
def test_every_tile_of_both_gemms(name):
    layer = Layer(CASES[name], "cuda", True)
    for plan in {re.sub(r",(room|resident|stages|staging)=\d+", "", p): p for p in layer.plans()}.values():
        layer.run(plan=plan)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["many_aligned_rows", "masked", "expert_map", "bf16_scales", "gathered"])
def test_the_gate_gives_the_same_bits_inside_the_first_gemm(name):
    layer = Layer(CASES[name], "cuda", False)
    apart = layer.run(plan=f"{UNGATED};")
    assert all(same_bits(layer.run(plan=f"{GATED},pair={pair};", sm_budget=4), apart) for pair in range(3))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("gathered", "skinny:8x64"),
        ("gathered", "tall:128x128"),
        ("masked", "skinny:32x128"),
        ("masked", "tall:64x64"),
        ("bf16_scales", "tall:256x128,pair=1"),
    ],
)
def test_the_gate_gives_the_same_bits_in_a_cluster_of_narrow_tiles(name, tile):
    layer = Layer(CASES[name], "cuda", False)
    apart = layer.run(plan=f"{UNGATED};")
    assert layer.call(warpmill.plans, warpmill.moe, plan=f"{tile};")[0].cluster_blocks > 1
    assert all(same_bits(layer.run(plan=f"{tile};", sm_budget=sms), apart) for sms in (4, None))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("plan", [f"{GATED};{GATED},pair=1", "skinny:8x64;skinny:16x128"])
def test_few_blocks_claim_every_tile_of_many_groups(plan):
    layer = Layer(Case(700, 4, 40, 768, 768), "cuda", True)
    pool = torch.full((32 << 20,), 255, dtype=torch.uint8, device="cuda")
    checked = layer.run(plan=plan, sm_budget=8, workspace=pool)
    for budget in 4, None:
        assert same_bits(layer.call(plan=plan, sm_budget=budget, workspace=pool.fill_(255)), checked)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["gathered_bf16", "masked_bf16"])
def test_the_gate_gives_the_same_bits_inside_a_gemm_of_bf16(name):
    layer = Layer(CASES[name], "cuda", False)
    apart = layer.run(plan="broad:64x80;")[layer.valid]
    for tile in "16x64", "128x128,pair=1", "128x256,pair=2", "192x128":
        assert same_bits(layer.run(plan=f"broad:{tile};", sm_budget=4)[layer.valid], apart)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["gathered", "gathered_from_fp8"])
def test_gathering_gives_the_bits_of_copying_on_any_number_of_sms(name):
    layer = Layer(CASES[name], "cuda", False)
    copied = layer.run(plan="tall:256x128;")  # It is too high to gather.
    assert all(same_bits(layer.run(sm_budget=sms), copied) for sms in (1, 2, 9, None))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["many_rows", "gathered", "gathered_bf16"])
def test_a_token_does_not_depend_on_the_others(name):
    layer = Layer(CASES[name], "cuda", False)
    whole = layer.run(batch_invariant=True)
    few = {name: layer.arguments[name][5:8] for name in ("topk_ids", "topk_weights")}
    layer.x = layer.x[5:8]
    assert same_bits(layer.call(**few, batch_invariant=True), whole[5:8])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kernels"), [("one_token", (2, 3)), ("many_rows", (4, 5))])
def test_graphs_follow_new_routing_in_few_kernels(name, kernels):
    layer, graph = Layer(CASES[name], "cuda", True), torch.cuda.CUDAGraph()
    captured = layer.arguments
    band, out = guarded(layer.x.shape, BF16, "cuda")
    with torch.cuda.graph(graph):
        layer.call(out=out)
        layer.call(out=out)  # in the same workspace
    for _ in range(5):
        layer.route()
        for key in "topk_ids", "topk_weights":
            captured[key].copy_(layer.arguments[key])
        graph.replay()
        layer.check(out, band, "replay")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer.call(out=out)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) in kernels


@pytest.mark.gpu
def test_the_workspace_follows_the_slots_and_not_the_experts():
    def peak_bytes(tokens, experts):
        layer = Layer(Case(tokens, 8, experts, 128, 128), "cuda", True)
        torch.cuda.reset_peak_memory_stats()
        layer.call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert peak_bytes(32, 256) < 1.05 * peak_bytes(32, 4) < 0.15 * peak_bytes(320, 4)


@pytest.mark.parametrize(
    ("hidden", "inner", "experts"), [(2048, 768, 128), (7168, 256, 256)], ids=["qwen3", "deepseek"]
)
def test_many_tokens_need_under_half_of_a_copy_and_a_result_for_each_slot(hidden, inner, experts):
    w1, w2 = (
        (torch.empty(2, n, k, dtype=E4M3), torch.empty(2, n // 128, k // 128))
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    ids, places = torch.empty(4096, 8, dtype=torch.int32), torch.empty(experts, dtype=torch.int32)
    call = torch.empty(4096, hidden, dtype=BF16), w1, w2, ids, torch.empty(4096, 8)
    plan = warpmill.plans(warpmill.moe, *call, expert_map=places, arch="sm_90a")[0]
    assert plan.workspace_bytes < ids.numel() * (3 * hidden + inner) / 2


@pytest.mark.gpu
@pytest.mark.parametrize("w_type", [E4M3, BF16], ids=str)
def test_a_layer_whose_second_gemm_takes_two_turns(w_type):
    """Its rows have the bits of smaller batches, which take one."""
    layer = Layer(Case(300, 8, 4, 1152, 640, w_type=w_type), "cuda", False)
    bias = torch.randn(4, 1152, device="cuda")
    expected = layer.call(bias2=bias, batch_invariant=True)
    many = {name: layer.arguments[name].repeat(13, 1) for name in ("topk_ids", "topk_weights")}
    layer.x = layer.x.repeat(13, 1)
    assert same_bits(layer.call(**many, bias2=bias, batch_invariant=True), expected.repeat(13, 1))


def test_out_may_be_x(device):
    layer = Layer(Case(), device, True)
    expected = layer.run()
    assert same_bits(layer.call(out=layer.x), expected)


def test_a_nan_reaches_only_its_token(device):
    layer = Layer(Case(limit=7.0), device, False)
    token = int((layer.local >= 0).any(1).nonzero()[0])
    layer.x[token, 5] = torch.nan
    for plan in [None, *(p for p in (layer.plans() if device == "cuda" else []) if p.startswith(GATED))]:
        assert layer.call(plan=plan).isnan().sum(1).tolist() == [384 * (i == token) for i in range(37)]


@pytest.mark.parametrize("bad", [-2, 6, 77, 2**32 + 1])
@pytest.mark.parametrize("argument", ["topk_ids", "expert_map"])
def test_a_bad_id_spoils_its_token_and_is_reported(device, argument, bad):
    layer = Layer(Case(index_type=torch.int64, all_experts=5), device, True)
    expected, status = layer.run(), torch.zeros(1, dtype=torch.int32, device=device)
    layer.arguments[argument][(3, 1) if argument == "topk_ids" else 3] = bad
    expected[3 if argument == "topk_ids" else (layer.arguments["topk_ids"] == 3).any(1)] = torch.nan
    for word in [status, None] if device == "cuda" else [status]:
        torch.testing.assert_close(layer.call(status=word), expected, rtol=0, atol=0, equal_nan=True)
    assert status.item() == warpmill.BAD_ID


@pytest.mark.parametrize("name", ["masked", "masked_bf16_in", "masked_bf16"])
def test_a_bad_count_spoils_its_expert_and_padding_is_zero(device, name):
    layer = Layer(CASES[name], device, True)
    expected = layer.run().masked_fill(~layer.valid[..., None].to(device), 0)
    layer.arguments["counts"][2], expected[2] = 201, torch.nan
    status = torch.zeros(1, dtype=torch.int32, device=device)
    torch.testing.assert_close(layer.call(status=status), expected, rtol=0, atol=0, equal_nan=True)
    assert status.item() == warpmill.BAD_COUNT


@pytest.mark.parametrize("w_type", [FP16, BF16, E4M3], ids=str)
@pytest.mark.parametrize("gate", [16, 2**17, -(2**17)])
def test_only_an_fp16_result_has_to_fit_fp16(device, w_type, gate):
    """An expert's result passes 65504, and so may its gate."""
    x, w1 = torch.full((3, 128), 16, dtype=FP16, device=device), torch.full((1, 256, 128), 2.0**-7, device=device)
    w1[:, :128] = gate / 2048
    w = [torch.full((1, 128, 128), 4.0, device=device), w1]
    w2, w1 = (warpmill.quantize(t, (128, 128)) if w_type == E4M3 else t.to(w_type) for t in w)
    ids, weights = torch.zeros(3, 1, dtype=torch.int32, device=device), torch.full((3, 1), 1 / 16, device=device)
    assert (warpmill.moe(x, w1, w2, ids, weights, limit=16) == (8192 if gate > 0 else 0)).all()


def test_joined_halves_whose_scales_do_not_tell_need_a_word(device):
    for halves, word in ("joined", "apart"), ("", "together"):
        layer = Layer(Case(inner=96, halves=halves), device, True)
        with pytest.raises(ValueError, match="does not tell whether they were quantised apart"):
            layer.call()
        layer.run(halves=word)
    for halves, word in ("joined", "together"), ("", "apart"):
        with pytest.raises(ValueError, match="w1_scale has shape"):
            Layer(Case(inner=192, halves=halves), device, True).call(halves=word)


def test_the_oracle_notices_a_wrong_gate_and_a_wrong_weight():
    for exact, change in (False, {"alpha": 1.0}), (True, {"beta": 0.5}), (False, {"factor": 1.2}):
        with pytest.raises(AssertionError, match="are wrong"):
            Layer(Case(), "cpu", exact).run(**change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"topk_ids": torch.full((37, 3), 6)}, r"topk_ids\[0, 0\] is out of range: it must be from -1 to 5"),
        ({"expert_map": torch.full((5,), 5)}, r"expert_map\[\d\] is out of range"),
        ({"topk_ids": None}, "topk_ids is left out"),
        ({"topk_ids": torch.zeros(36, 3, dtype=torch.int32)}, r"topk_ids has shape \[36, 3\]"),
        ({"topk_weights": torch.ones(37, 2)}, r"topk_weights has shape \[37, 2\]"),
        ({"counts": torch.zeros(5, dtype=torch.int32)}, "topk_ids has type INT32: it must be left out"),
        ({"limit": -1}, "limit is -1"),
        ({"limit": 0}, "limit is 0"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"plan": "tall:128x128"}, "FIRST;SECOND"),
        ({"plan": ";"}, "the tensors are on the CPU"),
    ],
)
def test_a_refusal_writes_nothing(change, message):
    band, out = guarded((37, 384), BF16, "cpu")
    with pytest.raises(ValueError, match=message):
        Layer(Case(), "cpu", True).call(out=out, **change)
    assert (bits(band) == -1).all()


@pytest.mark.parametrize("name", ["x", "w1", "w2"])
@pytest.mark.parametrize("part", [0, 1])
def test_an_operand_of_the_wrong_shape_is_named(name, part):
    layer = Layer(Case(x_type=E4M3), "cpu", True)
    setattr(layer, name, tuple(t[..., :-1, :] if i == part else t for i, t in enumerate(getattr(layer, name))))
    with pytest.raises(ValueError, match=f"^{name}(_scale)? has shape"):
        layer.call()


def test_the_planner_gates_inside_the_first_gemm_if_there_are_many_rows():
    def first_plan(tokens):
        layer = Layer(dataclasses.replace(Case(), tokens=tokens, top_k=8, hidden=2048, inner=768), "cpu", True)
        return layer.plans(arch="sm_90a")[0]

    assert first_plan(2048).startswith(GATED)
    assert first_plan(1).startswith("routed")
