"""The Python layer: other libraries' calls, tensors without DLPack's table, and what importing does."""

import os
import subprocess
import sys

import pytest
import torch
from oracle import FP32, Case, Problem, take_zeros

import warpmill
from warpmill import deep_gemm, flashinfer


@pytest.mark.parametrize("module", [deep_gemm, flashinfer])
@pytest.mark.parametrize("layout", ["ids", "counts"])
def test_grouped_calls(device, module, layout):
    problem = Problem(Case(layout, (16, 9, 0, 130), 136, 256), device, exact=True)
    band, d = problem.new_output()
    if layout == "ids":
        result = module.m_grouped_fp8_gemm_nt_contiguous(problem.a, problem.b, d, problem.arguments["ids"])
    else:
        result = module.m_grouped_fp8_gemm_nt_masked(
            problem.a, problem.b, d, problem.arguments["counts"], 16, (1, 128, 128)
        )
    assert result is None
    if (module, layout) == (deep_gemm, "ids"):
        take_zeros(d, problem.arguments["ids"] < 0)
    problem.check(band, d)


@pytest.mark.parametrize("recipe", [{}, {"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": (1, 128)}])
def test_dense_call_accumulates(device, recipe):
    problem = Problem(Case("dense", (33,), 136, 256, d_type=FP32, c_type=FP32, b_scale_rows=1), device, exact=True)
    band, d = problem.new_output()
    deep_gemm.fp8_gemm_nt(list(problem.a), problem.b, d, problem.c, **recipe)
    problem.check(band, d)


def test_switches_do_not_change_results(device):
    problem = Problem(Case("dense", (300,), 392, 256), device, exact=True)
    band, d = problem.new_output()
    try:
        deep_gemm.set_pdl(False)
        deep_gemm.set_num_sms(2)
        assert (deep_gemm.get_pdl(), deep_gemm.get_num_sms()) == (False, 2)
        deep_gemm.fp8_gemm_nt(problem.a, problem.b, d)
    finally:
        deep_gemm.set_pdl(True)
        deep_gemm.set_num_sms(0)
    problem.check(band, d)


def test_what_is_not_offered_says_so():
    problem = Problem(Case("ids", (3,), 8, 128), "cpu", exact=True)
    call = problem.a, problem.b, problem.new_output()[1], problem.arguments["ids"]
    with pytest.raises(NotImplementedError, match="use_psum_layout is given"):
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*call[:3], None, call[3], use_psum_layout=True)
    with pytest.raises(NotImplementedError, match=r"recipe_a is \(1, 32\)"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*call, recipe_a=(1, 32), recipe_b=(1, 128))
    with pytest.raises(ValueError, match="give the first or both of the others"):
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*call, recipe_a=(1, 128))


class OldTensor(torch.Tensor):
    """Like a tensor of torch before 2.10."""

    __dlpack_c_exchange_api__ = None


def test_tensors_without_the_exchange_table(device):
    problem = Problem(Case("counts", (5, 9), 136, 256), device, exact=True)
    problem.a = tuple(tensor.as_subclass(OldTensor) for tensor in problem.a)
    problem.run()


def test_importing_loads_neither_torch_nor_cuda():
    script = "import sys, warpmill; warpmill.deep_gemm.set_pdl(True)\n"
    script += "print('torch' in sys.modules, open('/proc/self/maps').read())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert output.startswith("False")
    assert "_core.abi3.so" in output
    assert "libcuda" not in output
    assert "libnvrtc" not in output


def test_plans_come_best_first_and_can_be_forced():
    problem = Problem(Case("dense", (40,), 512, 1024), "cpu", exact=True)
    plans = warpmill.plans(warpmill.fp8_gemm, problem.a, problem.b, arch="sm_90a")
    assert [plan.estimated_us for plan in plans] == sorted(plan.estimated_us for plan in plans)
    assert warpmill.plans(warpmill.fp8_gemm, problem.a, problem.b, arch="sm_90a", plan=plans[5].name)[0] == plans[5]
    unaligned = Problem(Case("dense", (40,), 512, 1024, b_form="transposed"), "cpu", exact=True)
    in_place, copied = (
        warpmill.plans(warpmill.fp8_gemm, unaligned.a, unaligned.b, arch="sm_90a", batch_invariant=is_invariant)[0]
        for is_invariant in (True, False)
    )
    assert in_place.name.startswith("broad:")
    assert (copied.name, copied.workspace_bytes) == (plans[0].name, 512 * 1024)
    assert (
        warpmill.plans(warpmill.fp8_gemm, unaligned.a, unaligned.b, arch="sm_90a", plan="broad:64x64")[
            0
        ].workspace_bytes
        == 0
    )
    deep = torch.empty(1, 2**17, dtype=torch.int8)
    (only,) = warpmill.plans(warpmill.gemm, deep, deep.T, arch="sm_90a", batch_invariant=True)
    assert only.name == "general"
    assert "K below 2^17" in only.reason


@pytest.mark.parametrize(
    "a", [torch.empty(17, 1024), torch.empty(300, 1024), torch.empty(1024, 8).T], ids=["17", "300", "odd"]
)
def test_bf16_activations_are_planned_and_compiled_as_they_run(a, tmp_path, monkeypatch):
    """Unless the GEMM's own kernel quantises them, it gets what `quantize` gives."""
    monkeypatch.setenv("WARPMILL_CACHE_DIR", str(tmp_path))
    a, b = a.zero_().bfloat16(), warpmill.quantize(torch.ones(512, 1024), (128, 128))
    kernel = warpmill.precompile(warpmill.fp8_gemm, a, b, arch="sm_90a")
    assert len(list(tmp_path.iterdir())) == 2
    quantized = warpmill.quantize(a.contiguous(), column_major_scales=True)
    assert kernel.key == warpmill.precompile(warpmill.fp8_gemm, quantized, b, arch="sm_90a").key
