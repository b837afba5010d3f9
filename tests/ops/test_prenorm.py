"""The prenorm GEMM, by both oracles."""

import pytest
import torch
from gemm_oracle import nearest_tf32
from oracle import BF16, FP32, same_bits
from prenorm_oracle import SHAPES, Prenorm

import warpmill


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_candidate_plan(device, shape):
    for exact in (True, False):
        problem = Prenorm(device, exact, *shape)
        for plan in [None, *(problem.plans() if device == "cuda" else [])]:
            problem.run(plan=plan)


@pytest.mark.parametrize("n", [1, 4, 8, 9, 24, 33, 48, 64, 65, 200])
def test_any_n(device, n):
    Prenorm(device, n % 2 == 0, 33, n, 520).run(sm_budget=n % 3 * 5)


@pytest.mark.parametrize(
    "shape",
    [(0, 24, 64), (5, 24, 0), (1, 1, 1), (5, 24, 130, 16), (5, 24, 256, 1), (19, 8, 77, None, "transposed")],
    ids=str,
)
def test_edges(device, shape):
    Prenorm(device, True, *shape).run()


def test_b_is_rounded_to_nearest_even(device):
    b = (torch.arange(2**14, dtype=torch.int32) + 0x3F800000).view(FP32).view(64, 256).to(device)
    d, squares = warpmill.prenorm_gemm(torch.eye(256, dtype=BF16, device=device), b)
    assert torch.equal(d.double(), nearest_tf32(b).T)
    assert (squares == 1).all()


def test_batch_invariance(device):
    problem = Prenorm(device, False, 700, 24, 4104)
    whole = warpmill.prenorm_gemm(problem.a, problem.b, batch_invariant=True)
    for rows, budget in (slice(0, 1), None), (slice(45, 58), 3), (slice(300, 437), None):
        part = warpmill.prenorm_gemm(problem.a[rows], problem.b, batch_invariant=True, sm_budget=budget)
        assert all(same_bits(ours, theirs[rows]) for ours, theirs in zip(part, whole, strict=True))


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("shape", [(5, 24, 136, 16), (70, 21, 4104, 3), (137, 50, 2056), (16, 1, 8)], ids=str)
def test_share_kernel_has_the_shrink_kernels_invariant_bits(shape):
    problem = Prenorm("cuda", False, *shape)

    def results(plan):
        problem.run(plan=plan, batch_invariant=True)
        return warpmill.prenorm_gemm(problem.a, problem.b, num_splits=problem.splits, plan=plan, batch_invariant=True)

    expected = results("shrink:32x24")
    for plan in "share:16x8,stages=0", "share:16x24,stages=4", "share:48x24,stages=2", "share:64x32,stages=3":
        assert all(map(same_bits, results(plan), expected)), plan
