"""Layers whose second GEMM has the combine inside it."""

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, FP16, same_bits

import warpmill

CASES = {
    "long_segments": Case(701, 3, 5, 1280, 256, factor=2.5, weights_type=BF16),
    "bf16": Case(333, 8, 9, 768, 256, w_type=BF16, weights_type=FP16),
    "expert_map": Case(150, 7, 6, 512, 512, all_experts=24, index_type=torch.int64),
    "one_sheet": Case(1, 1, 5, 256, 256),
    "one_choice": Case(401, 1, 2, 512, 256),
    "many_ranges": Case(90, 35, 900, 256, 128, w_type=BF16),
}
PLANS = ";combining:176x128", ";combining:176x256"
on_hopper = pytest.mark.usefixtures("hopper")


def second_plan(tokens, hidden=2048, inner=256, arch="sm_90a", **options):
    """For 128 experts, whose weights take no memory as they are never touched."""
    w1, w2 = (
        (torch.empty(128, n, k, dtype=E4M3), torch.empty(128, n // 128, k // 128))
        for n, k in ((2 * inner, hidden), (hidden, inner))
    )
    routing = torch.empty(tokens, 8, dtype=torch.int32), torch.empty(tokens, 8)
    plans = warpmill.plans(
        warpmill.moe, torch.empty(tokens, hidden, dtype=BF16), w1, w2, *routing, arch=arch, **options
    )
    return next(plan for plan in plans if plan.name.startswith(";"))


def test_where_it_is_chosen():
    chosen = second_plan(2048).name
    assert chosen.startswith(";combining")
    assert second_plan(2048, plan=chosen).name == chosen
    others = [second_plan(200), second_plan(4096), second_plan(1024, inner=1024)]
    others += [second_plan(2048, arch="sm_80"), second_plan(2048, plan=";tall:128x128")]
    others += [second_plan(2048, expert_map=torch.empty(256, dtype=torch.int32))]
    assert not any("combining" in plan.name for plan in others)


@pytest.mark.parametrize("options", [{"out_dtype": FP16}, {"bias2": torch.empty(128, 2048)}, {"combine": False}])
def test_a_form_that_it_lacks_goes_the_other_way_or_is_refused(options):
    assert "combining" not in second_plan(2048, **options).name
    with pytest.raises(NotImplementedError, match="only for a layer's second GEMM"):
        second_plan(2048, plan=PLANS[0], **options)


@pytest.mark.parametrize(("hidden", "first"), [(2048, 768), (1536, 1024), (4096, 384)])
def test_the_workspace_does_not_fall_at_either_end_of_its_use(hidden, first):
    plans = [second_plan(tokens, hidden) for tokens in (first - 1, first, 2560, 2561)]
    assert ["combining" in plan.name for plan in plans] == [False, True, True, False]
    sizes = [plan.workspace_bytes for plan in plans]
    assert sizes == sorted(sizes)
    assert sizes[2] < 90 << 20


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name):
    layer = Layer(CASES[name], "cuda", True)
    checked = layer.run(plan=PLANS[0])
    for plan in PLANS:
        for options in {"plan": plan}, {"plan": plan + ",lag=0", "sm_budget": 1}:
            assert same_bits(layer.call(out=torch.full_like(checked, torch.nan), **options), checked)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize("name", ["long_segments", "bf16"])
def test_it_has_the_bits_of_a_separate_combine(name, weights_on_input):
    layer = Layer(CASES[name], "cuda", False)
    layer.arguments["topk_weights"].mul_(torch.rand(layer.local.shape, device="cuda"))
    options = {"batch_invariant": True, "weights_on_input": weights_on_input}
    apart = layer.call(plan=";broad:128x128" if name == "bf16" else ";tall:128x128", **options)
    assert all(same_bits(layer.call(plan=plan, **options), apart) for plan in PLANS)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("plan", PLANS)
def test_sheets_that_take_turns_in_a_workspace_of_nan(plan):
    layer = Layer(CASES["long_segments"], "cuda", True)
    expected = layer.run(plan=plan).repeat(30, 1)
    many = {name: layer.arguments[name].repeat(30, 1) for name in ("topk_ids", "topk_weights")}
    layer.x = layer.x.repeat(30, 1)
    pool = torch.full((160 << 20,), 255, dtype=torch.uint8, device="cuda")
    for budget, lag in (None, 0), (None, 4096), (3, 400):
        assert same_bits(layer.call(**many, plan=f"{plan},lag={lag}", sm_budget=budget, workspace=pool[16:]), expected)
