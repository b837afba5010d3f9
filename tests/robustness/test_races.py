"""Results do not depend on timing. Faults planted in the kernels show that the suite would notice."""

import os
import sys

import pytest
import torch
from late_writer import copy_late
from operations import OPERATIONS, Call
from oracle import BF16, same_bits
from programs import ROOT, included_first, run

import warpmill

pytestmark = pytest.mark.gpu
each_operation = pytest.mark.parametrize("name", OPERATIONS)
REPEATS, IN_A_GRAPH = int(os.environ.get("WARPMILL_TEST_REPEATS", "2000")), 50


@each_operation
def test_bits_repeat_while_another_stream_takes_sms_and_bandwidth(name):
    """Two sets of data take turns, so that nothing stale is right. The repeats are shared among the plans."""
    call, other = Call(name, "cuda", exact=False, size=3), Call(name, "cuda", exact=False, size=3, seed=1)
    noise, busy = torch.ones(2, 1024, 4096, dtype=BF16, device="cuda"), torch.cuda.Stream()
    plans = call.plans(with_clusters=True)
    for plan in plans:
        turns = [(source.before, source.run(plan).view(torch.int64)) for source in (call, other)]
        has_differed, graph = torch.zeros_like(turns[0][1], dtype=torch.bool), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for before, after in turns * (IN_A_GRAPH // 2):
                call.memory.copy_(before)
                call.launch(plan)
                has_differed |= call.memory.view(torch.int64) != after
        for _ in range(-(-REPEATS // (IN_A_GRAPH * len(plans)))):
            with torch.cuda.stream(busy):
                for _ in range(IN_A_GRAPH // 2):
                    torch.mm(noise[0], noise[1].T)
                    noise[0].copy_(noise[1])
            graph.replay()
        torch.cuda.synchronize()
        assert not has_differed.any(), f"bits differ with plan {plan}"


@each_operation
def test_behind_a_producer_that_writes_late(name):
    """It writes the inputs and blanks the outputs, so an early read and an early write both show."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs programmatic dependent launch")
    call, stale = Call(name, "cuda"), Call(name, "cuda", seed=1).before
    for plan in call.plans(with_clusters=True):
        expected = call.run(plan)
        call.memory.copy_(stale)
        copy_late(call.memory, call.before)
        call.launch(plan)
        assert same_bits(call.memory, expected), f"bits differ with plan {plan}"


def pytest_with(fault, test, **arguments):
    options = f"{included_first('tests/support/faults.h')} -DFAULT={fault}"
    return run(sys.executable, "-m", "pytest", "-q", ROOT / "tests" / test, WARPMILL_NVRTC_OPTIONS=options, **arguments)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("fault", "test", "words"),
    [
        ("DROPPED_TILE", "ops/test_gemm.py::test_every_candidate_plan[cuda-dense_1100x4360x328]", "are wrong"),
        ("WRONG_SCALE", "ops/test_fp8_gemm.py::test_every_candidate_plan[cuda-dense_1100x4360x384]", "are wrong"),
        (
            "MISSING_WAIT",
            "robustness/test_races.py::test_behind_a_producer_that_writes_late[fp8_counts]",
            "bits differ",
        ),
    ],
)
def test_a_planted_fault_is_noticed(fault, test, words):
    assert words in pytest_with(fault, test, status=1)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    "name",
    ["fp8_dense", "fp8_decode", "fp8_ids", "gemm", "lists", "prenorm", "moe", "moe_few", "packed_moe", "logits_paged"],
)
def test_random_delays_in_each_role_change_nothing(name):
    test = f"robustness/test_races.py::test_bits_repeat_while_another_stream_takes_sms_and_bandwidth[{name}]"
    assert "1 passed" in pytest_with("DELAYS", test, WARPMILL_TEST_REPEATS=1)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("plan", ["broad:128x128", "broad:128x256,pair=2", "broad:64x128,pair=1,room=2"])
def test_tiles_are_each_done_once_whoever_claims_them(plan):
    """Six kernels hold SMs, so some blocks start late. The result is added to c, so a tile done twice would show."""
    a, b = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in ((4096, 2048), (2048, 3000)))
    expected, streams = a.double() @ b.double(), [torch.cuda.Stream() for _ in range(6)]
    total, graph = torch.zeros(4096, 3000, device="cuda"), torch.cuda.CUDAGraph()
    assert warpmill.workspace_bytes(warpmill.gemm, a, b, c=total, out=total, plan=plan) > 0
    with torch.cuda.graph(graph):
        for _ in range(3):
            warpmill.gemm(a, b, c=total, out=total, plan=plan)
    for turn in range(4):
        for stream in streams[: 2 * turn]:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(4_000_000)
        graph.replay()
        torch.cuda.synchronize()
    assert torch.equal(total.double(), 12 * expected)
