"""Layers whose first GEMM, gate and second GEMM are one kernel."""

import pytest
import torch
from moe_oracle import Case, Layer
from oracle import BF16, E4M3, FP16, same_bits

import warpmill

CASES = {
    "long_segments": Case(701, 3, 5, 768, 256, factor=2.5, limit=3.0, beta=1.0),
    "bf16": Case(333, 8, 9, 512, 384, w_type=BF16, weights_type=FP16),
    "expert_map": Case(150, 7, 6, 512, 128, x_type=E4M3, all_experts=24, index_type=torch.int64),
    "one_token": Case(1, 1, 5, 256, 256),
    "many_segments": Case(90, 35, 512, 256, 128, w_type=BF16),
    "first_alone": Case(200, 3, 5, 384, 256),
}
PLANS = "chained:64x256;", "chained:96x256,stages=2;", "chained:160x256;"
on_hopper = pytest.mark.usefixtures("hopper")


def plans_of(tokens, w_type=E4M3, inner=256, experts=128, arch="sm_90a", **options):
    """The weights take no memory, as they are never touched."""
    w1, w2 = (
        (torch.empty(experts, n, k, dtype=E4M3), torch.empty(experts, n // 128, k // 128))
        if w_type == E4M3
        else torch.empty(experts, n, k, dtype=w_type)
        for n, k in ((2 * inner, 2048), (2048, inner))
    )
    x, routing = (
        torch.empty(tokens, 2048, dtype=BF16),
        (torch.empty(tokens, 8, dtype=torch.int32), torch.empty(tokens, 8)),
    )
    return warpmill.plans(warpmill.moe, x, w1, w2, *routing, arch=arch, **options)


def families(tokens, **options):
    """Of the plans that run."""
    plans = plans_of(tokens, **options)
    chosen = plans[0], next(plan for plan in plans if plan.name.startswith(";"))
    return [plan.name.strip(";").split(":")[0] for plan in chosen if "only if it is named" not in plan.reason]


def test_where_it_is_chosen():
    assert families(256) == families(256, batch_invariant=True) == families(8192, w_type=BF16) == ["chained"]
    assert families(2048) == ["chained", "combining"]
    assert families(512, inner=768) == ["chained"]
    assert families(16, inner=768)[0] == families(256, inner=768)[0] == "skinny"
    assert families(15, inner=768) == ["routed", "routed"]
    assert families(256, plan=";tall:64x64") == ["chained", "tall"]
    assert len(families(256, bias2=torch.empty(128, 2048))) == 2
    others = [families(8), families(1024), families(8192), families(32, experts=8), families(256, arch="sm_80")]
    assert not any("chained" in names for names in [*others, families(256, plan="tall:128x256;")])


@pytest.mark.parametrize(
    "options", [{"bias1": torch.empty(128, 512)}, {"interleaved": True}, {"weights_on_input": True}, {"w_type": FP16}]
)
def test_a_form_that_it_lacks_goes_the_other_way_or_is_refused(options):
    assert "chained" not in families(256, **options)
    with pytest.raises(NotImplementedError, match="only for a layer's first GEMM"):
        plans_of(256, plan=PLANS[0], **options)


@pytest.mark.parametrize(("w_type", "inner"), [(E4M3, 256), (E4M3, 2048), (BF16, 256), (BF16, 2048)], ids=str)
def test_the_workspace_does_not_fall_at_either_end_of_its_use(w_type, inner):
    edges = [tokens + step for tokens in (8, 16, 32, 48, 64, 320, 512, 768, 1920, 2560, 65536) for step in (-1, 0, 1)]
    plans = [plans_of(tokens, w_type, inner)[0] for tokens in edges]
    assert ["chained" in plans[i].name for i in (0, 18, -1)] == [False, True, False]
    sizes = [plan.workspace_bytes for plan in plans]
    assert sizes == sorted(sizes)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(name):
    layer = Layer(CASES[name], "cuda", True)
    checked = layer.run(plan=PLANS[0])
    pool = torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
    for plan in PLANS:
        for budget in None, 1:
            out = torch.full_like(checked, torch.nan)
            assert same_bits(layer.call(out=out, plan=plan, sm_budget=budget, workspace=pool.fill_(255)), checked)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("name", ["long_segments", "bf16"])
def test_it_has_the_bits_of_separate_gemms(name):
    layer = Layer(CASES[name], "cuda", False)
    layer.x = torch.randn_like(layer.x)
    family = "broad:128x128" if name == "bf16" else "tall:64x96"
    apart = layer.call(plan=f"{family};{family}", batch_invariant=True)
    assert all(same_bits(layer.call(plan=plan, batch_invariant=True), apart) for plan in PLANS)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("plan", [PLANS[2], PLANS[2] + "combining:176x128"])
def test_a_token_keeps_its_bits_among_so_many_that_the_results_take_turns(plan):
    layer = Layer(Case(300, 8, 4, 1280, 256), "cuda", False)
    expected = layer.run(plan=PLANS[0], batch_invariant=True).repeat(13, 1)
    many = {name: layer.arguments[name].repeat(13, 1) for name in ("topk_ids", "topk_weights")}
    layer.x = layer.x.repeat(13, 1)
    assert same_bits(layer.call(**many, plan=plan, batch_invariant=True), expected)
