import random

import pytest
import torch
from mqa_oracle import CASES, Case, Logits
from oracle import bits, guarded, relaid, same_bits

import warpmill


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "general"])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference(device, name, exact):
    Logits(CASES[name], device, exact).run()


@pytest.mark.parametrize("seed", range(16))
def test_any_sizes_and_any_share_of_the_work(device, seed):
    draw = random.Random(seed)
    sequences = draw.choice([0, 0, 1, 6])
    queries, keys = draw.choice([1, 2, 13]), draw.choice([63, 128, 129, 1100])
    case = Case(queries, keys, 32, 32, sequences, fill=draw.random() < 0.5)
    Logits(case, device, True, seed).run(sm_budget=draw.choice([None, 1, 2, 7]))


def test_new_logits_have_a_column_for_each_key(device):
    for name, cols in ("plain", 700), ("paged_fours", 704):
        problem = Logits(CASES[name], device, True)
        expected, _, within = problem.reference()
        assert torch.equal(
            problem.call().cpu(),
            torch.nn.functional.pad(expected.where(within, -torch.inf), (0, cols - 700), value=-torch.inf).float(),
        )


@pytest.mark.parametrize("name", ["plain", "compressed_and_filled", "paged_long"])
def test_a_few_long_rows_are_filled_to_their_ends(device, name):
    problem, cols = Logits(CASES[name], device, True), 70001
    band, out = guarded((len(problem.q), cols), torch.float32, device, "misaligned")
    problem.call(out=out)
    rest = out[:, problem.case.keys :]
    assert (rest == -torch.inf).all()
    bits(rest).fill_(-1)
    problem.check(out[:, : problem.case.keys], band)


def test_ranges_past_32_bits_are_clamped(device):
    problem = Logits(Case(6, index_type=torch.int64), device, True)
    problem.starts = torch.tensor([-(2**32) + 5, -(2**31) - 1, 2**32 + 5, 2**31, 3, 3])
    problem.ends = torch.tensor([2**32 + 9, 2**31, 2**33, 2**62, -(2**32) + 9, 2**32 - 1])
    problem.arguments |= {"starts": problem.starts.to(device), "ends": problem.ends.to(device)}
    problem.run()


def test_keys_that_repeat(device):
    """No tensor map can hold those, so Hopper loads them as the other cards do."""
    problem = Logits(Case(heads=32, depth=32), device, True)
    problem.data = problem.data[:, :1].expand_as(problem.data)
    problem.keys = problem.keys[0][:1].expand_as(problem.keys[0]), problem.keys[1]
    problem.run()


def test_a_nan_reaches_only_its_key_and_its_query(device):
    problem = Logits(Case(), device, True)
    bits(problem.keys[0])[300, 7] = bits(problem.q)[4, 9, 1] = 0x7F
    within = problem.reference()[2]
    assert torch.equal(
        problem.call().isnan().cpu(), within & ((torch.arange(700) == 300) | (torch.arange(23) == 4)[:, None])
    )


@pytest.mark.parametrize("bad", [-1, 33, 2**31 - 1])
def test_a_bad_page_gives_nan_and_is_reported(device, bad):
    problem, status = Logits(Case(1, sequences=3), device, True), torch.zeros(1, dtype=torch.int32, device=device)
    problem.arguments["ends"][:] = 640
    expected = problem.call()
    problem.arguments["pages"][:, 10] = bad  # which no query reaches
    assert same_bits(problem.call(status=status), expected)
    assert status.item() == 0
    problem.arguments["pages"][1, 3], expected[1, 192:256] = bad, torch.nan
    torch.testing.assert_close(problem.call(status=status), expected, rtol=0, atol=0, equal_nan=True)
    assert status.item() == warpmill.BAD_ID


@pytest.mark.parametrize("sequences", [0, 3])
def test_a_range_past_the_columns_gives_nan_and_is_reported(device, sequences):
    problem, status = (
        Logits(Case(5, sequences=sequences), device, True),
        torch.zeros(1, dtype=torch.int32, device=device),
    )
    expected = problem.call()[:, :100]
    band, out = guarded(expected.shape, expected.dtype, device)
    is_cut = problem.call()[:, 100:].isfinite().any(1)
    assert is_cut.any()
    expected[is_cut] = torch.nan
    torch.testing.assert_close(problem.call(out=out, status=status), expected, rtol=0, atol=0, equal_nan=True)
    assert status.item() == warpmill.BAD_COUNT
    bits(out).fill_(-1)
    assert (bits(band) == -1).all()


@pytest.mark.gpu
def test_graphs_follow_new_lengths():
    problem, graph = Logits(CASES["paged"], "cuda", True), torch.cuda.CUDAGraph()
    q, weights = problem.q.cuda(), problem.weights.cuda()
    band, out = guarded((19, 700), torch.float32, "cuda")
    with torch.cuda.graph(graph):
        warpmill.mqa_logits(q, problem.keys, weights, **problem.arguments, out=out)
    for _ in range(3):
        problem.ends = problem.ends.roll(1)
        problem.arguments["ends"].copy_(problem.ends)
        graph.replay()
        problem.check(out, band)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": torch.full((19,), 705)}, r"ends\[0\] is too large"),
        ({"ends": torch.zeros(18, dtype=torch.int32)}, r"ends has shape \[18\]"),
        ({"pages": torch.full((19, 11), 209)}, r"pages\[\d+, 0\] is out of range"),
        ({"pages": torch.zeros(4, 11, dtype=torch.int32)}, "share the 19 queries equally"),
        ({"pages": None}, "keys has shape"),
        ({"starts": torch.zeros(19, dtype=torch.int32)}, "starts has type INT32: it must be left out"),
        ({"plan": "general"}, "one kernel"),
    ],
)
def test_a_refusal_writes_nothing(change, message):
    band, out = guarded((19, 700), torch.float32, "cpu")
    with pytest.raises(ValueError, match=message):
        Logits(CASES["paged"], "cpu", True).call(out=out, **change)
    assert (bits(band) == -1).all()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(heads=129), "129 heads"),
        (Case(depth=24), "of 24"),
        (Case(1, sequences=2, page=8), "pages of 8"),
        (Case(), "keys has odd strides"),
    ],
)
def test_what_a_gpu_cannot_do_is_named(case, message):
    problem = Logits(case, "cpu", True)
    problem.keys = relaid(problem.keys[0], "misaligned"), problem.keys[1]
    with pytest.raises(NotImplementedError, match=message):
        problem.call(warpmill.precompile, warpmill.mqa_logits, arch="sm_90a")
