"""Problems of any sizes in one launch, from lists and from a table."""

import dataclasses

import pytest
import torch
from gemm_oracle import FP64, INT8, SLOPE, Case, Problem
from oracle import BF16, E4M3, FP16, FP32, bits, relaid, take_nans

import warpmill

SIZES = [(200, 264, 328), (0, 64, 64), (1, 1, 1), (65, 0, 8), (7, 520, 0), (513, 136, 1031), (64, 333, 72)] * 5 + [
    (130, 64, 64)
]
FORMS = [("padded", "padded"), ("padded", "padded"), ("column_major", "column_major"), ("misaligned", "stepped")]
KINDS = {
    "bf16": {},
    "bf16_tt": {"a_form": "column_major", "b_form": "column_major"},
    "fp16_formula": {"a_type": FP16, "alpha": 0.5, "beta": 2, "activation": "leaky_relu"},
    "tf32": {"a_type": FP32, "tf32": True},
    "fp8": {"a_type": E4M3, "d_type": FP32, "beta": 1, "c_type": BF16},
    "fp64": {"a_type": FP64},
    "int8": {"a_type": INT8},
}


class Group:
    def __init__(self, kind, device, exact, order=None):
        """With an order, such as "nt", every problem is aligned and lies that way."""
        self.case = case = Case("dense", (), 0, 0, **KINDS[kind])
        self.problems = []
        for i, (m, n, k) in enumerate(SIZES):
            forms = {} if "a_form" in KINDS[kind] else dict(zip(("a_form", "b_form"), FORMS[i % 4], strict=True))
            d_form = ("aligned", "misaligned", "transposed")[i % 3]
            if order:
                a_form, b_form = ("padded" if letter == "n" else "column_major" for letter in order)
                n, forms, d_form = -(-n // 8) * 8, {"a_form": a_form, "b_form": b_form}, "aligned"
            self.problems.append(
                Problem(
                    dataclasses.replace(case, sizes=(m,), n=n, other=k, d_form=d_form, **forms), device, exact, seed=i
                )
            )
        self.a, self.b = [p.a for p in self.problems], [p.b for p in self.problems]
        self.formula = {
            "alpha": case.alpha,
            "beta": case.beta,
            "activation": case.activation,
            "negative_slope": SLOPE if case.activation == "leaky_relu" else 0.01,
            "tf32": case.tf32,
        }
        self.reset()

    def reset(self):
        self.bands, calls = zip(*(problem.new_call() for problem in self.problems), strict=True)
        self.out, self.c = [call["out"] for call in calls], [call["c"] for call in calls] if self.case.beta else None

    def table(self):
        rows = [
            [len(a), b.shape[1], len(b), *(x for t in (a, b, c, d) for x in (t.data_ptr(), *t.stride()))]
            for a, b, c, d in zip(self.a, self.b, self.c or self.out, self.out, strict=True)
        ]
        return torch.tensor(rows, device=self.a[0].device)

    def check(self, label=""):
        for i, (problem, band, out) in enumerate(zip(self.problems, self.bands, self.out, strict=True)):
            problem.check(band, out, f"problem {i}, {label}")
        self.reset()


@pytest.mark.parametrize("kind", KINDS)
def test_every_candidate_plan(device, kind):
    for exact in (True, False):
        group = Group(kind, device, exact)
        plans = (
            warpmill.plans(warpmill.grouped_gemm, group.a, group.b, c=group.c, out=group.out, **group.formula)
            if device == "cuda"
            else []
        )
        for plan in [None, *(plan.name for plan in plans)]:
            result = warpmill.grouped_gemm(group.a, group.b, c=group.c, out=group.out, plan=plan, **group.formula)
            assert all(given is returned for given, returned in zip(group.out, result, strict=True))
            group.check(plan)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("kind", "order", "plan"),
    [
        ("bf16", "nt", "broad:128x256,pair=1"),
        ("bf16", "tn", "broad:128x128,pair=2"),
        ("fp16_formula", "nn", "broad:192x128"),
        ("fp16_formula", "tt", "broad:128x192,pair=1"),
        ("tf32", "nt", "broad:16x64"),
        ("bf16", "nt", "broad:32x128"),
        ("int8", "nt", "broad:192x128"),
        ("fp8", "nt", "broad:128x128,pair=2"),
    ],
)
def test_aligned_lists_go_by_tensor_maps(kind, order, plan):
    """Threads could load for few of these plans. The second call's maps take the first one's places."""
    groups = [Group(kind, "cuda", exact, order) for exact in (True, False)]
    for group, budget in zip(groups, (None, 6), strict=True):
        warpmill.grouped_gemm(group.a, group.b, c=group.c, out=group.out, plan=plan, sm_budget=budget, **group.formula)
    for group in groups:
        group.check()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("kind", "tile"), [("fp16_formula", "64x64"), ("tf32", "32x64"), ("fp64", "32x32")])
def test_a_cluster_splits_each_problem(kind, tile):
    """Some have fewer strips than it has blocks."""
    for exact, split, budget in (True, 8, None), (False, 3, 7):
        group, plan = Group(kind, "cuda", exact), f"portable:{tile},split={split}"
        warpmill.grouped_gemm(group.a, group.b, c=group.c, out=group.out, plan=plan, sm_budget=budget, **group.formula)
        group.check(plan)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_few_long_problems_are_split_unless_that_is_forbidden(dtype):
    def blocks_of_a_tile(count, **settings):
        a, b = [torch.empty(16, 5001, dtype=dtype)] * count, [torch.empty(5001, 200, dtype=dtype)] * count
        return warpmill.plans(warpmill.grouped_gemm, a, b, arch="sm_90a", **settings)[0].cluster_blocks

    assert (blocks_of_a_tile(3), blocks_of_a_tile(3, batch_invariant=True), blocks_of_a_tile(200)) == (8, 1, 1)


@pytest.mark.parametrize(("place", "form"), [("a", "misaligned"), ("b", "column_major"), ("out", "transposed")])
def test_one_odd_matrix_leaves_a_list_without_maps(place, form):
    lists = {name: [torch.empty(256, 256, dtype=BF16) for _ in range(3)] for name in ("a", "b", "out")}
    paired = {"plan": "broad:128x128,pair=1", "arch": "sm_90a"}
    assert warpmill.plans(warpmill.grouped_gemm, **lists, **paired)[0].cluster_blocks == 2
    lists[place][2] = relaid(lists[place][2], form)
    with pytest.raises(NotImplementedError, match="TMA cannot load"):
        warpmill.plans(warpmill.grouped_gemm, **lists, **paired)


def test_a_prepared_shape_serves_lists_with_maps(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPMILL_CACHE_DIR", str(tmp_path))
    count = warpmill.prepare("grouped-gemm --groups 2 --m 64 --n 64 --k 64", arch="sm_90a")
    a = torch.empty(32, 64, dtype=BF16)
    warpmill.precompile(warpmill.grouped_gemm, [a, a], [torch.empty(64, 64, dtype=BF16).T] * 2, arch="sm_90a")
    assert len(list(tmp_path.iterdir())) == count


def test_results_are_allocated_and_the_lists_may_be_empty_or_long(device):
    assert warpmill.grouped_gemm([], []) == []
    a, b = torch.arange(1000.0, device=device).view(-1, 1, 1).expand(-1, 2, 8), torch.ones(8, 3, device=device)
    assert torch.equal(torch.stack(warpmill.grouped_gemm(a, (b,) * 1000)), 8 * a[..., :3])


@pytest.mark.parametrize("budget", [None, 3])
def test_a_table(device, budget):
    group = Group("fp16_formula", device, exact=True)
    warpmill.grouped_gemm_table(group.table(), FP16, FP16, sm_budget=budget, **group.formula)
    group.check()


@pytest.mark.parametrize(("column", "value"), [(0, -1), (1, 2**31), (2, 2**40), (3, 0), (6, 1), (7, -8), (12, 0)])
def test_a_bad_entry_is_reported_and_gives_nan_if_it_has_a_result(device, column, value):
    group, status = Group("bf16", device, exact=True), torch.zeros(1, dtype=torch.int32, device=device)
    table = group.table()
    table[35, column] = value
    if device == "cpu":
        with pytest.raises(ValueError, match=r"table\[35\] is"):
            warpmill.grouped_gemm_table(table, BF16, BF16)
        assert (bits(group.bands[0]) == -1).all()
    warpmill.grouped_gemm_table(table, BF16, BF16, status=status)
    if column not in (0, 1, 12):
        take_nans(group.out[35])
    group.problems[35].valid[:] = False
    group.check()
    assert status.item() == warpmill.BAD_PROBLEM


@pytest.mark.gpu
def test_graphs_keep_their_lists_and_read_their_tables_anew():
    first, second = Group("bf16", "cuda", exact=True), Group("bf16", "cuda", exact=False)
    table, graph = torch.zeros_like(second.table()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        warpmill.grouped_gemm(first.a, first.b, out=first.out)
        warpmill.grouped_gemm_table(table, BF16, BF16)
    warpmill.grouped_gemm(second.a, second.b)
    table.copy_(second.table())
    graph.replay()
    first.check()
    second.check()
