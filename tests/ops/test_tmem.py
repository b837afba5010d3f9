"""SM100's own kernels. On Hopper they run under tests/support/emulation, if WARPMILL_STAND_IN is sm_100a."""

import dataclasses
import os
import re

import cases
import pytest
import torch
from oracle import FP32, Case, Problem, same_bits
from prenorm_oracle import Prenorm
from programs import EMULATION, ROOT, cli

import warpmill

NARROW_SCALES = r"(bf|fp)16_scales"
LEFT_OUT = rf"dense_(1100|4200|24)x|{NARROW_SCALES}"
PACKED = {"packed": "ab", "b_scale_rows": 1}


@pytest.fixture
def sm100(monkeypatch):
    if os.environ.get("WARPMILL_STAND_IN") in ("sm_100a", "sm_103a"):
        monkeypatch.chdir(ROOT)
        monkeypatch.setenv("WARPMILL_NVRTC_OPTIONS", EMULATION)
    elif torch.cuda.get_device_capability() not in ((10, 0), (10, 3)):
        pytest.skip("needs sm_100, or WARPMILL_STAND_IN=sm_100a; test_stand_ins.py runs it that way")


def on_sm100(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("sm100")(test))


def run_both_oracles(case, plan, **settings):
    Problem(case, "cuda", exact=True).run(plan=plan, power_of_two_scales=True, **settings)
    Problem(dataclasses.replace(case, packed="ab"), "cuda", exact=False).run(plan=plan, **settings)


@on_sm100
@pytest.mark.parametrize("width", range(16, 257, 16))
def test_every_width(width):
    """With few SMs, each block takes many tiles, and both accumulators are used again."""
    for pair in range(3) if width in (16, 144, 256) else [width // 16 % 3]:
        run_both_oracles(Case("dense", (400,), 520, 700, **PACKED), f"tmem:128x{width},pair={pair}", sm_budget=6)


@on_sm100
@pytest.mark.parametrize(("width", "pair"), [(32, 0), (64, 1), (96, 2), (128, 0), (192, 2), (256, 1)])
@pytest.mark.parametrize("layout", ["dense", "ids"])
def test_weights_that_lie_across_k(width, pair, layout):
    rows = (270,) if layout == "dense" else (130, 0, 9)
    run_both_oracles(Case(layout, rows, 328, 700, b_form="column_major"), f"tmem:128x{width},pair={pair}", sm_budget=8)


@on_sm100
@pytest.mark.parametrize("name", [name for name in cases.ALL if re.match(NARROW_SCALES, name)])
def test_16_bit_scales_are_left_to_another_family(name):
    run_both_oracles(cases.ALL[name], None)
    with pytest.raises(NotImplementedError, match="it reads no 16-bit scales"):
        run_both_oracles(cases.ALL[name], "tmem:128x48")


@on_sm100
@pytest.mark.parametrize("name", [name for name in cases.ALL if not re.match(LEFT_OUT, name)])
def test_the_shapes_and_features_of_the_fp8_gemm(name):
    for plan in "tmem:128x48", "tmem:128x128,pair=1", "tmem:128x128,pair=2":
        run_both_oracles(cases.ALL[name], plan)


@on_sm100
@pytest.mark.parametrize("shape", [(300, 24, 1032), (13, 4, 64), (700, 70, 200, 5), (137, 48, 2056, 7)], ids=str)
def test_prenorm(shape):
    for exact in True, False:
        Prenorm("cuda", exact, *shape).run(plan=f"tmem:128x{min(64, -(-shape[1] // 16) * 16)}", sm_budget=2)


@on_sm100
def test_a_rows_bits_depend_on_no_plan():
    problem = Problem(Case("dense", (270,), 264, 1152, d_type=FP32, **PACKED), "cuda", exact=False)
    assert same_bits(*(problem.run(plan=plan, batch_invariant=True) for plan in ("tmem:128x16", "tmem:128x256,pair=2")))


@on_sm100
def test_a_broken_promise_gives_nan_and_is_reported():
    problem = Problem(Case("dense", (40,), 64, 640), "cuda", exact=True)
    problem.a[1][7, 4] = 1.5
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    result = warpmill.fp8_gemm(problem.a, problem.b, plan="tmem:128x48", power_of_two_scales=True, status=status)
    assert result.isnan().all(1).tolist() == result.isnan().any(1).tolist() == [row == 7 for row in range(40)]
    assert status.item() == warpmill.BAD_SCALE


@on_sm100
@pytest.mark.parametrize("fault", [0, 1, 2], ids=["none", "scale slot", "swizzle"])
def test_planted_faults_are_caught(fault):
    if "WARPMILL_STAND_IN" not in os.environ:
        pytest.skip("only the emulation can plant a fault")
    line = "bench fp8-gemm --m 128 --n 64 --k 512 --power-of-two-scales --plan tmem:128x64"
    text = cli(line, status=bool(fault), WARPMILL_NVRTC_OPTIONS=f"{EMULATION} -DWM_PLANTED_FAULT={fault}")
    assert ("WRONG RESULT" if fault else "within their bounds") in text


@pytest.mark.parametrize("opts_in", [False, True])
@pytest.mark.parametrize(
    ("packed", "promises", "may_run"), [("ab", False, True), ("", True, True), ("", False, False), ("a", False, False)]
)
def test_they_are_chosen_only_by_opting_in_and_for_powers_of_two(monkeypatch, opts_in, packed, promises, may_run):
    monkeypatch.setenv("WARPMILL_NATIVE_SM100", str(int(opts_in)))
    problem = Problem(Case("dense", (300,), 392, 512, packed=packed), "cpu", True)

    def family(**settings):
        plans = warpmill.plans(
            warpmill.fp8_gemm, problem.a, problem.b, arch="sm_100a", power_of_two_scales=promises, **settings
        )
        return plans[0].name.split(":")[0]

    assert family() == ("tmem" if opts_in and may_run else "portable")
    if may_run:
        assert family(plan="tmem:128x128") == "tmem"
    else:
        with pytest.raises(NotImplementedError, match="take only powers of two"):
            family(plan="tmem:128x128")
