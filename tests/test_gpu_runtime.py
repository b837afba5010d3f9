"""How calls behave among other GPU work: graphs, streams, threads, dependent launches and very large tensors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gemm_oracle
import pytest
import torch
from oracle import BF16, E4M3, Case, Problem, bits, same_bits

import warpmill

pytestmark = pytest.mark.gpu

FIRST_CALL_IS_CAPTURED = """
import torch, warpmill
from oracle import Case, Problem
problem = Problem(Case("counts", (16, 0, 70), 136, 256), "cuda", exact=True)
counts, (band, out) = problem.arguments["counts"], problem.new_output()
real_counts, graph = counts.clone(), torch.cuda.CUDAGraph()
counts.zero_()
with torch.cuda.graph(graph):
    warpmill.fp8_gemm(problem.a, problem.b, out=out, counts=counts)
counts.copy_(real_counts)
graph.replay()
problem.check(band, out)
"""


def test_first_call_of_a_process_can_be_captured_and_replays_with_new_counts():
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{FIRST_CALL_IS_CAPTURED}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_threads_with_their_own_streams():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            problem = Problem(Case("dense", (40,), 264, 512), "cuda", exact=True, seed=seed)
            torch.cuda._sleep(10_000_000)  # so that a call on another stream would run too early
            return len(problem.run())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [40] * 8


@pytest.mark.parametrize("constant_weights", [False, True])
@pytest.mark.parametrize("m", [4, 100, 700])
def test_a_chain_of_dependent_launches(m, constant_weights):
    """Each kernel reads what the one before wrote, and unless they are constant, that includes the weights."""
    random = torch.Generator().manual_seed(m)
    start = torch.randn(m, 1024, generator=random).to("cuda", BF16)
    layers = (torch.randn(3, 1024, 1024, generator=random) / 32).to("cuda", BF16)
    ready = [warpmill.quantize(layer, (128, 128)) for layer in layers]

    def run(pdl):
        x, weights = start, warpmill.quantize(layers[0], (128, 128))
        for step in range(24):
            if not constant_weights:
                warpmill.quantize(layers[step % 3], (128, 128), out=weights, pdl=pdl)
            b = ready[step % 3] if constant_weights else weights
            x = warpmill.fp8_gemm(x, b, pdl=pdl, constant_weights=constant_weights and pdl)
        return x

    expected, graph = run(pdl=False), torch.cuda.CUDAGraph()
    assert expected.isfinite().all()
    with torch.cuda.graph(graph):
        result = run(pdl=True)
    for _ in range(20):
        graph.replay()
        assert same_bits(result, expected)


@pytest.mark.parametrize(
    "case",
    [Case("dense", (16,), 2112, 2048), Case("dense", (1100,), 2112, 1024), Case("ids", (300, 5, 0, 130), 1024, 512)],
    ids=lambda case: f"{case.layout}{case.rows[0]}",
)
def test_bits_repeat_while_another_stream_takes_sms(case):
    problem = Problem(case, "cuda", exact=False)
    expected, valid = problem.run(), (problem.row_groups >= 0).nonzero()[:, 0]
    noise, other = torch.randn(2048, 2048, device="cuda", dtype=BF16), torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    differences = torch.zeros((), dtype=torch.long, device="cuda")
    for _ in range(300):
        with torch.cuda.stream(other):
            torch.mm(noise, noise)
        differences += (
            bits(warpmill.fp8_gemm(problem.a, problem.b, **problem.arguments)[valid]) != bits(expected)
        ).sum()
    torch.cuda.synchronize()
    assert differences.item() == 0


@pytest.mark.parametrize("plan", [None, "general"])
def test_offsets_past_2_to_the_32(plan):
    """Groups lie so far apart that the last is more than 2^32 elements from the first, in a, b and d."""
    problem = Problem(Case("counts", (70, 9, 130), 136, 256), "cuda", exact=True)

    def far_apart(tensor, dtype):
        store = torch.empty(2**32 + 2**20, dtype=dtype, device="cuda")
        return store.as_strided(tensor.shape, (2**31 + 2**10, tensor.shape[-1], 1))

    a, b = (far_apart(data, E4M3).copy_(data) for data, _ in (problem.a, problem.b))
    out, valid = far_apart(problem.reference, BF16), problem.row_groups >= 0
    warpmill.fp8_gemm((a, problem.a[1]), (b, problem.b[1]), out=out, plan=plan, **problem.arguments)
    assert torch.equal(out.contiguous()[valid], problem.reference.to(BF16)[valid])


@pytest.mark.parametrize("schedule", ["data_parallel", "split_k", "stream_k"])
def test_each_schedule_ends_while_another_stream_holds_most_sms(schedule):
    problem = gemm_oracle.Problem(gemm_oracle.Case("dense", (640,), 1280, 4096), "cuda", exact=False)
    expected, x = problem.run(schedule=schedule), torch.zeros(4096, 8192, dtype=BF16, device="cuda")
    long_result, other = x.new_empty(48, 4096, 4096), torch.cuda.Stream()
    most_sms = torch.cuda.get_device_properties().multi_processor_count * 3 // 4
    for _ in range(2):  # The first round compiles.
        ours_ended, theirs_ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            warpmill.gemm(x.expand(48, -1, -1), x.T, out=long_result, sm_budget=most_sms)
            theirs_ended.record()
        torch.cuda._sleep(1_000_000)
        results = [warpmill.gemm(problem.a, problem.b, schedule=schedule) for _ in range(10)]
        ours_ended.record()
        torch.cuda.synchronize()
    assert all(same_bits(result, expected) for result in results)
    assert ours_ended.elapsed_time(theirs_ended) > 0


def test_a_chain_of_every_gemm_in_a_graph():
    """Each kernel reads what the one before wrote, and workspaces are handed on at once."""
    random = torch.Generator().manual_seed(0)
    start, square, thin, mix = (
        (torch.randn(shape, generator=random) / 32).cuda()
        for shape in ((200, 1024), (1024, 1024), (3, 16, 1024), (24, 1024))
    )
    square, thin, offsets = square.to(BF16), thin.to(BF16), torch.tensor([0, 7, 150, 200], device="cuda")

    def run(pdl):
        x, seen = start.to(BF16), []
        for schedule in ("stream_k", "split_k", None) * 3:
            x = warpmill.gemm(x, square.T, schedule=schedule, pdl=pdl)
            warpmill.segment_gemm(
                warpmill.segment_gemm(x, thin.mT, offsets, pdl=pdl), thin, offsets, out=x, accumulate=True, pdl=pdl
            )
            (x,) = warpmill.grouped_gemm([x], [square], pdl=pdl)
            seen += [*warpmill.prenorm_gemm(x, mix, pdl=pdl), warpmill.k_grouped_gemm(x.T, x, offsets, pdl=pdl)]
        return seen

    expected, graph = run(pdl=False), torch.cuda.CUDAGraph()
    assert all(result.isfinite().all() and result.any() for result in expected)
    with torch.cuda.graph(graph):
        results = run(pdl=True)
    for _ in range(20):
        graph.replay()
        assert all(map(same_bits, results, expected))
