import dataclasses
import random
import re

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, E5M2, FP16, FP32, bits, guarded, same_bits

import warpmill

GATED = "tall:128x256"
CASES = {
    "plain": Case(),
    "one_token": Case(1, 8, 64, 256, 128),
    "many_rows": Case(700, 4, 4, 520, 384, beta=1.0, limit=7.0, factor=2.5),
    "many_aligned_rows": Case(700, 4, 4, 528, 384, beta=1.0, limit=7.0, factor=2.5),
    "many_choices": Case(9, 35, 40, 144, 128),
    "many_experts": Case(600, 9, 4096, 16, 16),
    "fp8_in": Case(x_type=E4M3, index_type=torch.int64, weights_type=BF16, out_type=FP32),
    "packed": Case(x_type=E5M2, packed=True, hidden=640),
    "scale_for_each_row": Case(scale_rows=1, inner=192),
    "expert_map": Case(150, 8, 6, all_experts=24, index_type=torch.int64, limit=10.0),
    "fp16": Case(x_type=FP16, out_type=FP16, limit=7.0),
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
@pytest.mark.parametrize("name", ["plain", "many_rows", "masked", "bf16_weights"])
def test_every_tile_of_both_gemms(name):
    layer = Layer(CASES[name], "cuda", True)
    for plan in {re.sub(r",(room|resident|stages|staging)=\d+", "", p): p for p in layer.plans()}.values():
        layer.run(plan=plan)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["many_aligned_rows", "masked", "expert_map"])
def test_the_gate_gives_the_same_bits_inside_the_first_gemm(name):
    layer = Layer(CASES[name], "cuda", False)
    apart = layer.run(plan="skinny:16x64;")
    assert all(same_bits(layer.run(plan=f"{GATED},pair={pair};", sm_budget=4), apart) for pair in range(3))


@pytest.mark.gpu
def test_a_token_does_not_depend_on_the_others():
    layer = Layer(CASES["many_rows"], "cuda", False)
    whole = layer.run(batch_invariant=True)
    few = {name: layer.arguments[name][5:8] for name in ("topk_ids", "topk_weights")}
    layer.x = layer.x[5:8]
    assert same_bits(layer.call(**few, batch_invariant=True), whole[5:8])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["one_token", "many_rows"])
def test_graphs_follow_new_routing_in_at_most_five_kernels(name):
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
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) in (4, 5)


@pytest.mark.gpu
def test_the_workspace_follows_the_slots_and_not_the_experts():
    def peak_bytes(tokens, experts):
        layer = Layer(Case(tokens, 8, experts, 128, 128), "cuda", True)
        torch.cuda.reset_peak_memory_stats()
        layer.call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert peak_bytes(32, 256) < 1.05 * peak_bytes(32, 4) < 0.15 * peak_bytes(320, 4)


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


@pytest.mark.parametrize("bad", [-2, 6, 2**32 + 1])
def test_a_bad_id_is_skipped_and_reported(device, bad):
    layer = Layer(Case(index_type=torch.int64), device, True)
    layer.arguments["topk_ids"][3, 1], layer.local[3, 1] = bad, -1
    status = torch.zeros(1, dtype=torch.int32, device=device)
    layer.run(status=status)
    assert status.item() == warpmill.BAD_ID


def test_a_bad_count_is_skipped_and_reported(device):
    layer = Layer(CASES["masked_bf16_in"], device, True)
    layer.arguments["counts"][2], layer.valid[2] = 41, False
    status = torch.zeros(1, dtype=torch.int32, device=device)
    layer.run(status=status)
    assert status.item() == warpmill.BAD_COUNT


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
    assert first_plan(1).startswith("skinny")
