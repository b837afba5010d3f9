"""Results of gemm, segment_gemm and k_grouped_gemm, on the CPU and on the GPU, by both oracles."""

import itertools

import gemm_cases
import pytest
import torch
from cases import random_budget
from gemm_oracle import ACTIVATIONS, FP64, INT8, INT32, K_LAYOUTS, ROW_LAYOUTS, Case, Problem, nearest_tf32
from oracle import BF16, E4M3, E5M2, FP16, FP32, bits, relaid, same_bits, take_nans

import warpmill

SCHEDULES = ("data_parallel", "split_k", "stream_k")


@pytest.mark.parametrize("name", gemm_cases.ALL)
def test_every_candidate_plan(device, name):
    for exact in (True, False):
        problem = Problem(gemm_cases.ALL[name], device, exact)
        problem.run()
        for plan in problem.plans() if device == "cuda" else []:
            problem.run(plan=plan)


@pytest.mark.parametrize("seed", range(gemm_cases.RANDOM_CASES))
def test_any_sizes_types_and_strides(device, seed):
    Problem(gemm_cases.random_case(seed), device, exact=seed % 3 > 0).run(sm_budget=random_budget(seed))


@pytest.mark.parametrize("layout", ["dense", "batch", *ROW_LAYOUTS, *K_LAYOUTS])
@pytest.mark.parametrize(("size", "n", "other"), [(0, 64, 128), (5, 0, 128), (5, 64, 0), (0, 0, 0)])
def test_sizes_of_zero(device, layout, size, n, other):
    Problem(Case(layout, (size,), n, other, beta=1, a_form="plain", b_form="plain"), device, exact=True).run()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(device, activation):
    x = torch.cat([torch.linspace(-12, 12, 1016), torch.tensor([-3e38, -200, -88, 88, 200, 1e30, 0, float("nan")])])
    a = x.to(device, BF16)[:, None] * torch.eye(128, dtype=BF16, device=device)[0]
    b = torch.eye(128, dtype=BF16, device=device)[0, :, None].expand(-1, 128).contiguous()
    slope = {"negative_slope": 0.25} if activation == "leaky_relu" else {}
    result = warpmill.gemm(a, b, activation=activation, out_dtype=FP32, **slope)
    expected = ACTIVATIONS[activation](a[:, :1].double()).expand(-1, 128)
    torch.testing.assert_close(result.double(), expected, rtol=2e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "name", ["dense_200x400x2304", "tn", "batch", "fp8", "tf32", "fp32", "fp64", "int8", "fp16_everything"]
)
def test_forced_schedules_repeat_their_bits_under_any_budget(device, name, schedule):
    problem = Problem(gemm_cases.ALL[name], device, exact=False)
    for budget in None, 1, 7, 50:
        assert same_bits(*(problem.run(schedule=schedule, sm_budget=budget) for _ in range(2)))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_forced_schedule_is_the_one_planned(schedule):
    a, b = torch.empty(1152, 8192, dtype=BF16), torch.empty(8192, 2304, dtype=BF16)
    plans = warpmill.plans(warpmill.gemm, a, b, arch="sm_90a", schedule=schedule, sm_budget=100)
    for plan in plans:
        is_split = "stream=2" in plan.name or ("split=" in plan.name and "split=1" not in plan.name)
        assert ("stream=1" in plan.name, is_split) == (schedule == "stream_k", schedule == "split_k")
        assert plan.blocks <= 100
    assert plans[0].name.startswith("broad")
    assert (plans[0].workspace_bytes > 0) == ("stream=0" not in plans[0].name)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_fp8_value(device, dtype):
    """Cards with no FP8 instruction widen them by hand, subnormals and NaN included."""
    values = torch.arange(256, dtype=torch.uint8).view(dtype).to(device)
    all_values, ones = (torch.zeros(256, 128, device=device).to(dtype) for _ in range(2))
    all_values[:, 5], ones[:, 5] = values, 1
    expected = values.float()[:, None].expand(-1, 256)
    for result in (
        warpmill.gemm(all_values, ones.T, out_dtype=FP32),
        warpmill.gemm(ones, all_values.T, out_dtype=FP32).T,
    ):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_batch_dimensions_broadcast(device):
    def integers(*shape):
        return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(len(shape))).to(device, BF16)

    for lead_a, lead_b in [
        ((2, 3), (2, 3)),
        ((2, 1), (3,)),
        ((), (2, 3)),
        ((1, 1), ()),
        ((2, 0), (1,)),
        ((2, 1, 2), (3, 1)),
    ]:
        a, b, c, bias = integers(*lead_a, 20, 64), integers(*lead_b, 64, 24), integers(20, 1), integers(24)
        result = warpmill.gemm(a, b, c=c, beta=2, bias=bias, out_dtype=FP32)
        assert torch.equal(result.double(), a.double() @ b.double() + 2 * c + bias)


@pytest.mark.parametrize("form", ["padded", "column_major", "misaligned"])
def test_tf32_rounds_to_nearest_even_and_only_if_asked(device, form):
    """Every pattern of the 13 bits that go, beside both values of the last that stays."""
    x = (torch.arange(2**14, dtype=INT32) + 0x3F800000).view(FP32).view(128, 128).to(device)
    identity = torch.eye(128, device=device)
    for a, b in (relaid(x, form), identity), (identity, relaid(x, form)):
        assert torch.equal(warpmill.gemm(a, b, tf32=True).double(), nearest_tf32(x))
        assert torch.equal(warpmill.gemm(a, b), x)


@pytest.mark.gpu
@pytest.mark.parametrize(("tile", "order"), [("128x128", "nn"), ("32x32", "tt"), ("64x64", "tn")])
def test_fp32_with_no_tensor_cores(tile, order):
    """As most cards multiply it."""
    for exact in (True, False):
        problem = Problem(Case("dense", (150,), 138, 333, FP32, **gemm_cases.ORDERS[order]), "cuda", exact)
        problem.run(plan=f"portable:{tile},fma=1")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_thin_operands_that_start_anywhere(dtype):
    """Rows with an odd pitch start at every place in a vector. What lies between them is NaN."""
    for k in 32, 39, 40, 1003:
        case = Case("dense", (21,), 30, k, dtype, tf32=dtype == FP32, a_form="misaligned", b_form="transposed")
        for exact in (True, False):
            Problem(case, "cuda", exact).run(plan="shrink:16x16,warps=4,depth=32")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_fp32_segments_whose_k_is_split():
    case = Case("lengths", (20, 0, 150), 137, 1200, FP32, weight_indices=(1, 0, -1))
    Problem(case, "cuda", exact=True).run(plan="portable:32x32,split=8")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
@pytest.mark.parametrize("formula", [{}, {"alpha": 0.5, "beta": 2}], ids=["plain", "formula"])
@pytest.mark.parametrize("form", ["misaligned", "odd_pitch"])
def test_results_whose_rows_are_not_vectors(dtype, formula, form):
    case = Case("batch", (70,) * 2, 137, 47, dtype, a_form="plain", b_form="plain", d_form=form, **formula)
    Problem(case, "cuda", exact=True).run(plan="portable:64x64")


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("dtype", "plan"),
    [
        (BF16, "broad:128x256"),
        (FP16, "broad:64x96"),
        (BF16, "broad:16x64"),
        (BF16, "broad:64x32"),
        (FP32, "broad:128x176"),
        (FP32, "broad:8x128"),
        (BF16, "expand:32x128,warps=4"),
        (FP16, "expand:16x256,warps=4"),
    ],
    ids=str,
)
def test_lines_of_results_that_start_anywhere(dtype, plan):
    """They end at each place around a word, a line and a tile."""
    for n, form in itertools.product((1, 2, 3, 62, 63, 64, 65, 66, 97, 258, 321), ("odd_pitch", "transposed")):
        Problem(Case("dense", (77,), n, 64, dtype, tf32=dtype == FP32, d_form=form), "cuda", exact=True).run(plan=plan)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [(FP32, 1, 139, 654), (BF16, 20, 200, 6871), (BF16, 28, 512, 80)],
    ids=str,
)
def test_thin_odd_and_tiny_calls_are_one_launch(dtype, m, n, k):
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype).T
    plan = warpmill.plans(warpmill.gemm, a, b, tf32=dtype == FP32, arch="sm_90a")[0]
    assert (plan.name.split(":")[0], plan.workspace_bytes) == ("shrink", 0)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"), [(BF16, 2048, 50257, 768), (BF16, 685, 994, 24), (FP32, 1967, 893, 55)], ids=str
)
def test_odd_results_and_short_tf32_are_not_copied(dtype, m, n, k):
    a, b = torch.empty(m, k, dtype=dtype), torch.empty(n, k, dtype=dtype).T
    assert warpmill.plans(warpmill.gemm, a, b, tf32=dtype == FP32, arch="sm_90a")[0].workspace_bytes == 0


@pytest.mark.parametrize(("m", "n", "k"), [(34, 3584, 10112), (33, 4472, 13322), (34, 2256, 13088)])
def test_a_few_dozen_rows_of_fp64_read_large_weights_once(m, n, k):
    a, b = torch.empty(m, k, dtype=FP64), torch.empty(n, k, dtype=FP64).T
    assert warpmill.plans(warpmill.gemm, a, b, arch="sm_90a")[0].name.startswith("portable:64x64")


def test_odd_tf32_with_a_long_k_is_copied():
    a, b = torch.empty(4702, 4313, dtype=FP32).T, torch.empty(147, 4702, dtype=FP32).T
    plan = warpmill.plans(warpmill.gemm, a, b, tf32=True, arch="sm_90a")[0]
    assert plan.name.startswith("broad")
    assert plan.workspace_bytes > a.nbytes


@pytest.mark.parametrize(("k", "blocks"), [(32, {1}), (33, {1, 2, 4, 8})])
def test_a_single_strip_is_not_split(k, blocks):
    a, b = torch.empty(40, k, dtype=FP32), torch.empty(k, 40, dtype=FP32)
    assert {plan.cluster_blocks for plan in warpmill.plans(warpmill.gemm, a, b, arch="sm_90a")} == blocks


def test_int8_is_exact_and_saturates(device):
    a, b = (
        torch.full((3, 140_000), -128, dtype=INT8, device=device),
        torch.full((140_000, 2), -128, dtype=INT8, device=device),
    )
    a[1, 1:], a[2] = 1, 127
    assert warpmill.gemm(a, b)[:, 0].tolist() == [2**31 - 1, 128 * 128 - 128 * 139_999, -(2**31)]


def test_fp8_keeps_its_precision_over_a_long_k(device):
    a, b = torch.ones(70, 65536, device=device).to(E4M3), torch.full((72, 65536), 1.125, device=device).to(E4M3)
    assert (warpmill.gemm(a, b.T, out_dtype=FP32, schedule="data_parallel") == 73728).all()


def test_results_are_allocated_with_the_usual_types(device):
    for dtype, result in {BF16: BF16, FP16: FP16, FP32: FP32, FP64: FP64, E4M3: BF16, INT8: INT32}.items():
        x = torch.ones(2, 16, 16, device=device).to(dtype)
        offsets = torch.tensor([0, 16], device=device)
        for d in (
            warpmill.gemm(x, x),
            warpmill.segment_gemm(x[0], x[:1], offsets),
            warpmill.k_grouped_gemm(x[0], x[1], offsets),
        ):
            assert d.dtype == result
            assert (d == 16).all()


def test_skipped_segments_are_zero_in_a_new_result(device):
    x, weights = torch.ones(6, 16, dtype=BF16, device=device), torch.ones(1, 16, 8, dtype=BF16, device=device)
    index = {"lengths": torch.tensor([2, 3], device=device), "weight_indices": torch.tensor([-1, 0], device=device)}
    assert warpmill.segment_gemm(x, weights, **index)[:, 0].tolist() == [0, 0, 16, 16, 16, 0]


def run_spoiled(problem, spoiled, **arguments):
    problem.valid[spoiled] = False
    band, call = problem.new_call(**arguments)
    problem.function(problem.a, problem.b, **call)
    take_nans(call["out"][spoiled])
    problem.check(band, call["out"])


@pytest.mark.parametrize(
    ("layout", "argument", "position", "value", "spoiled", "flag"),
    [
        ("lengths", "lengths", 2, 10**6, slice(160, None), warpmill.BAD_COUNT),
        ("lengths", "lengths", 1, 2**31 - 1, slice(20, None), warpmill.BAD_COUNT),
        ("lengths", "lengths", 2, -1, slice(160, None), warpmill.BAD_COUNT),
        ("offsets", "weight_indices", 1, 3, slice(23, 163), warpmill.BAD_ID),
        ("offsets", "weight_indices", 0, 2**32, slice(3, 23), warpmill.BAD_ID),
        ("k_offsets", "offsets", 3, 10**6, 2, warpmill.BAD_OFFSET),
        ("k_lengths", "lengths", 2, -5, 2, warpmill.BAD_COUNT),
    ],
)
def test_a_bad_index_gives_nan_and_is_reported(device, layout, argument, position, value, spoiled, flag):
    indices = (0, 1, 2) if argument == "weight_indices" else None
    problem = Problem(
        Case(layout, (20, 140, 9), 64, 64, weight_indices=indices, index_type=torch.int64), device, exact=True
    )
    status = torch.zeros(1, dtype=INT32, device=device)
    problem.run(status=status)
    assert status.item() == 0
    problem.arguments[argument][position] = value
    for plan in {plan.split(":")[0]: plan for plan in problem.plans()}.values() if device == "cuda" else [None]:
        run_spoiled(problem, spoiled, status=status.zero_(), plan=plan)
        assert status.item() == flag


def test_a_group_of_k_within_a_block_of_scales_is_bad(device):
    problem = Problem(Case("k_offsets", (128, 128, 128), 64, 64, E4M3, scales="row"), device, exact=True)
    status = torch.zeros(1, dtype=INT32, device=device)
    problem.arguments["offsets"][2] += 16
    run_spoiled(problem, slice(1, None), status=status)
    assert status.item() == warpmill.BAD_OFFSET


def test_batch_invariance(device):
    """One row has the same bits whatever M, its position, the layout, the order of b or the SM budget."""
    pool = Problem(Case("dense", (1200,), 264, 2304), device, exact=False)
    settings = {"out_dtype": FP32, "batch_invariant": True}
    whole, experts = warpmill.gemm(pool.a, pool.b, **settings), torch.stack([pool.b] * 3)

    def index(*values):
        return torch.tensor(values, dtype=INT32, device=device)

    for start, m in [(0, 1), (7, 8), (100, 17), (333, 64), (1, 129), (500, 700)]:
        rows, expected = pool.a[start : start + m], whole[start : start + m]
        for settings["sm_budget"] in (None, 7):
            assert same_bits(warpmill.gemm(rows, pool.b, **settings), expected)
            assert same_bits(warpmill.gemm(relaid(rows, "misaligned"), experts, **settings)[2], expected)
            assert same_bits(warpmill.segment_gemm(rows, experts, ids=index(*[2] * m), **settings), expected)
            assert same_bits(warpmill.segment_gemm(rows, experts, index(0, m // 3, m // 2, m), **settings), expected)
            stacked = torch.stack([rows] * 3)
            assert same_bits(warpmill.segment_gemm(stacked, experts, counts=index(0, m, 1), **settings)[1], expected)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("fault", ["dropped_tile", "dropped_step", "stray_write"])
def test_the_oracles_notice_planted_faults(device, exact, fault):
    problem = Problem(Case("dense", (130,), 264, 2048), device, exact)
    band, call = problem.new_call()
    if fault == "dropped_step":
        problem.a[77, 1024:1040] = 0
    warpmill.gemm(problem.a, problem.b, **call)
    if fault == "dropped_tile":
        call["out"][16:32, 8:16] = 0
    if fault == "stray_write":
        bits(band)[3, 3] = 0
    with pytest.raises(AssertionError):
        problem.check(band, call["out"])
