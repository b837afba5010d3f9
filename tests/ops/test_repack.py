"""Calls that work on copies in the workspace."""

import random

import pytest
from conv_oracle import PASSES
from conv_oracle import Case as ConvCase
from conv_oracle import Problem as ConvProblem
from gemm_oracle import FP64, INT8, INT32, Case, Problem
from oracle import BF16, E4M3, FP16, FP32

import warpmill

TF32 = {"a_type": FP32, "tf32": True}
ODD = {"a_form": "misaligned", "b_form": "plain"}
FORMULA = {"alpha": 0.5, "beta": -2, "activation": "relu"}
GEMMS = {
    "odd": Case("dense", (1001,), 1203, 777, d_form="misaligned", **ODD),
    "odd_batch": Case("batch", (700,) * 3, 1001, 301, c_type=FP32, bias_type=BF16, shared="a", **FORMULA, **ODD),
    "in_place": Case("dense", (1500,), 1499, 72, beta=1, bias_type=FP32, d_form="misaligned"),
    "transposed_d": Case("dense", (2001,), 1999, 72, beta=1, c_type=BF16, d_form="transposed"),
    "stepped": Case("dense", (1001,), 1208, 777, a_form="stepped", b_form="transposed"),
    "tf32": Case("dense", (1001,), 1208, 1777, **TF32, a_form="transposed", b_form="padded"),
    "fp8": Case("dense", (1001,), 1208, 777, E4M3, scales="tensor", a_form="column_major", b_form="plain"),
    "fp8_blocks": Case("dense", (1001,), 1203, 777, E4M3, scales="block", **ODD),
    "int8": Case("dense", (1001,), 1208, 777, INT8, b_form="plain"),
    "segments": Case("offsets", (300, 0, 701), 1208, 777, a_form="transposed", b_form="plain"),
    "masked": Case("counts", (300, 0, 701), 1208, 777, **TF32, **ODD),
    "k_groups": Case("k_offsets", (301, 0, 701), 1001, 777, **ODD),
}
CONVOLUTIONS = {
    "channels_45": ConvCase((8, 45, 60, 61), (45, 3, 3), 1, 1, c="out", bias=True, **FORMULA),
    "nchw": ConvCase((8, 64, 59, 61), (72, 3, 2), (2, 1), 1, form="nchw", d_form="nchw"),
    "channels_40": ConvCase((16, 40, 60, 61), (136, 3, 3), 1, 1),
    "pointwise": ConvCase((8, 45, 60, 61), (99, 1, 1), c="channels", bias=True, **FORMULA),
    "channels_13": ConvCase((8, 13, 60, 61), (21, 3, 3), 1, 1, dtype=BF16),
    "tf32": ConvCase((20, 45, 30, 25), (137, 3, 3), (3, 2), 1, (1, 2), FP32, tf32=True, c="own", beta=1),
}


def unstreamed_bytes(problem, *operands, **arguments):
    arch = "sm_90a" if problem.device == "cpu" else None
    call = problem.new_call(plan="general", **arguments)[1]
    return warpmill.plans(problem.function, *operands, arch=arch, **call)[0].workspace_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEMMS)
def test_gemms(name):
    problem = Problem(GEMMS[name], "cuda", exact=True)
    assert unstreamed_bytes(problem, problem.a, problem.b) > 0
    problem.run()
    problem.run(constant_weights=True)


@pytest.mark.gpu
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, which):
    problem = ConvProblem(CONVOLUTIONS[name], which, "cuda", exact=True)
    assert (unstreamed_bytes(problem, *problem.operands) > 0) == ((name, which) != ("channels_40", "wgrad"))
    problem.run()


@pytest.mark.parametrize("which", PASSES)
def test_single_pixels_of_a_few_channels_are_a_gemm(device, which):
    problem = ConvProblem(ConvCase((4, 13, 30, 31), (16, 1, 1), c="out", bias=True, **FORMULA), which, device, True)
    assert not problem.plans("sm_90a")[0].startswith("portable")
    unchanged = problem.plans("sm_90a", batch_invariant=True)[0]
    assert unchanged.startswith("portable") if which == "wgrad" else unchanged.endswith("idle=3")
    problem.run()


def test_only_sm100_takes_transposed_fp8_weights_as_they_lie():
    problem = Problem(Case("dense", (40,), 512, 1024, E4M3, scales="block", b_form="padded"), "cpu", exact=True)
    for arch, size in {"sm_89": 512 * 1024, "sm_90a": 512 * 1024, "sm_100a": 0}.items():
        assert warpmill.plans(warpmill.gemm, problem.a, problem.b, arch=arch, plan="general")[0].workspace_bytes == size


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [INT8, FP16, FP32, FP64], ids=str)
def test_any_layout_is_copied_right(dtype):
    """A batch-invariant convolution copies whatever its size, and one general kernel serves them all."""
    draw = random.Random(0).choice
    for _ in range(40):
        sizes = draw([1, 2, 3]), draw([9, 17, 45, 64, 131]), draw([3, 8, 13]), draw([3, 16, 23])
        form, d_type = draw(["nchw", "misaligned"]), INT32 if dtype == INT8 else None
        case = ConvCase(sizes, (draw([1, 9, 40]), 2, draw([1, 3])), dtype=dtype, d_type=d_type, form=form)
        problem = ConvProblem(case, draw(PASSES), "cuda", exact=True)
        assert unstreamed_bytes(problem, *problem.operands, batch_invariant=True) > 0
        problem.run(plan="general", batch_invariant=True, sm_budget=draw([None, 2]))
