"""The slim FP8 kernel, in the forms that small problems never get as candidates."""

import pytest
import torch
from oracle import BF16, FP32, Case, Problem, same_bits

import warpmill

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

WHOLE = [
    "slim:8x56,strips=2,teams=4,stages=4",
    "slim:16x24,strips=4,teams=2,stages=2",
    "slim:16x64,strips=1,teams=3,stages=4",
    "slim:64x8,strips=8,teams=2",
    "slim:64x40,strips=2,box=24,stages=3",
    "slim:64x112,strips=2,stages=1",
]
SPLIT = [
    "slim:16x64,split=7,strips=1",
    "slim:64x24,split=3,strips=2,stages=2",
    "slim:8x40,split=2,strips=4",
    "slim:64x32,split=7,strips=1",
]
CASES = [
    Case("dense", (1,), 328, 2688),
    Case("dense", (77,), 264, 2688),
    Case("dense", (37,), 136, 1664, scale_form="plain"),
    Case("dense", (90,), 136, 2688, scale_form="padded"),
    Case("dense", (66,), 131, 1664, a_type=torch.float8_e5m2, d_form="misaligned", bias_type=FP32),
    Case("dense", (19,), 200, 1664, d_type=FP32, c_type=FP32, c_is_d=True),
    Case("dense", (70,), 144, 1664, d_type=torch.float16, c_type=BF16, bias_type=BF16, scale_form="stepped"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_right_and_with_the_tall_kernels_bits(case):
    exact, general = (Problem(case, "cuda", is_exact) for is_exact in (True, False))
    tall = general.run(plan="tall:64x64,split=1")
    for plan in WHOLE + SPLIT:
        exact.run(plan=plan)
        result = general.run(plan=plan)
        assert plan in SPLIT or same_bits(result, tall), plan


@pytest.mark.parametrize("k", [128, 384, 128 * 259])
def test_fewer_stages_than_teams_and_more_scales_than_a_box_holds(k):
    problem = Problem(Case("dense", (21,), 72, k), "cuda", exact=True)
    for plan in WHOLE:
        problem.run(plan=plan)


@pytest.mark.parametrize("m", [1, 3, 16, 21])
def test_it_quantises_as_the_skinny_kernel_does(m):
    problem = Problem(Case("dense", (m,), 200, 1664), "cuda", exact=False)
    x = torch.randn(m, 1664, generator=torch.Generator().manual_seed(m)).to("cuda", BF16)
    expected = warpmill.fp8_gemm(x, problem.b, plan="skinny:16x64,split=1")
    for plan in WHOLE[:5]:
        assert same_bits(warpmill.fp8_gemm(x, problem.b, plan=plan), expected), plan
    for plan in SPLIT[::2]:
        assert same_bits(*(warpmill.fp8_gemm(a, problem.b, plan=plan) for a in (x, warpmill.quantize(x)))), plan
