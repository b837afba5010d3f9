"""Compiles kernels with no GPU, and fails on what would make them slow: spills, and wgmma that ptxas has serialised.

The covering set has every tile in its plain, paired and split forms, and each other feature on the tile with the most
registers that the planner allows it. WARPMILL_TEST_ALL_KERNELS=1 compiles every candidate of every case instead.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import cases
import pytest
import torch
from oracle import BF16, Case, Problem
from programs import BUILD, run

import warpmill


def faults(log):
    assert "Used" in log, log
    return re.findall(
        r"[1-9]\d* bytes (?:spill stores|stack frame)|C75\d\d.*|Potential Performance Loss.*|warning.*", log
    )


def compile_plan(problem, plan, arch="sm_90a"):
    out = problem.new_output()[1]
    return warpmill.fp8_gemm_compile(problem.a, problem.b, arch=arch, plan=plan, out=out, **problem.arguments)


def assert_clean(jobs):
    """Each job is a problem and a plan."""
    assert jobs
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        logs = list(pool.map(lambda job: compile_plan(*job).log, jobs))
    assert not {plan: faults(log) for (_, plan), log in zip(jobs, logs, strict=True) if faults(log)}


def form_of(plan):
    """The family, tile rows, tile columns, whether it splits K, its pairing and its staging."""
    family, rows, cols, split, pair, staging = re.match(
        r"(\w+):(\d+)x(\d+),split=(\d),pair=(\d).*staging=(\d)", plan
    ).groups()
    return family, int(rows), int(cols), split != "1", int(pair), int(staging)


def distinct(problems, key):
    jobs = [(problem, plan) for problem in problems for plan in sorted(problem.plans()) if plan != "general"]
    return list({key(form_of(plan)): (problem, plan) for problem, plan in jobs}.values())


def test_every_tile():
    problems = [Problem(Case("dense", (m,), 392, 1024), "cpu", True) for m in (8, 16, 32, 300)]
    assert_clean(distinct(problems, lambda form: form[:4] if form[1:3] < (256, 128) else form))


@pytest.mark.parametrize("name", [*cases.FEATURES, "ids_small", "offsets_small", "counts_capacity_16"])
def test_each_feature_on_the_largest_tiles(name):
    jobs = distinct([Problem(cases.ALL[name], "cpu", True)], lambda form: form[:4])
    jobs.sort(key=lambda job: form_of(job[1])[1] * form_of(job[1])[2])
    assert_clean(list({form_of(plan)[0:4:3]: (problem, plan) for problem, plan in jobs}.values()))


@pytest.mark.parametrize("layout", ["dense", "ids"])
def test_quantising_inside(layout):
    problem = Problem(Case(layout, (20,), 392, 1024), "cpu", True)
    problem.a = torch.empty(20, 1024, dtype=BF16)
    assert_clean(distinct([problem], lambda form: form))


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"])
def test_general_kernel(arch):
    assert not faults(compile_plan(Problem(Case("dense", (1,), 8, 128), "cpu", True), "general", arch).log)


def test_quantisers_and_scale_converter():
    log = run(BUILD / "tests/c/helper_kernels")
    assert log.count("Used") == 10
    assert not faults(log)


def test_the_check_notices_a_slow_kernel():
    """In a process of its own: after one debug build, NVRTC makes worse code for the rest of the process."""
    assert faults(run(BUILD / "tests/c/helper_kernels", "3", WARPMILL_NVRTC_OPTIONS="-G"))


@pytest.mark.skipif(not os.environ.get("WARPMILL_TEST_ALL_KERNELS"), reason="set WARPMILL_TEST_ALL_KERNELS=1")
@pytest.mark.parametrize("name", cases.ALL)
def test_every_candidate(name):
    assert_clean(distinct([Problem(cases.ALL[name], "cpu", True)], lambda form: form))
