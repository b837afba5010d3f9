"""Replays the stored timings through the shipped cost model, so that a change to either cannot quietly spoil it."""

import functools
import re
import sys

import numpy as np
import pytest
import torch
from programs import ROOT, cli

import warpmill

sys.path.insert(0, str(ROOT / "bench"))


def replay(operations):
    from stored_sweeps import Sweeps

    sweeps = Sweeps(operations)
    assert len(sweeps.names) == sum(len(shape["us"]) for shape in sweeps.shapes)
    return sweeps, sweeps.shipped_estimates()


@pytest.mark.parametrize(("operations", "shapes"), [("fp8", 600), ("gemm", 700), ("conv", 200)])
def test_choices_stay_near_the_fastest_measured_plan(operations, shapes):
    sweeps, estimates = replay(operations)
    counted = ~sweeps.is_short | [shape.get("order") == "nn" for shape in sweeps.shapes]
    regrets = sweeps.regrets(estimates, sweeps.timed)[counted]
    assert len(regrets) > shapes
    assert regrets.mean() < 0.015
    assert regrets.max() < 0.2


@pytest.mark.parametrize(("operations", "shapes"), [("short_fp8", 1500), ("short_gemm", 1900), ("unseen", 150)])
def test_short_calls_stay_near_it_in_a_model(operations, shapes):
    sweeps, estimates = replay(operations)
    counted = sweeps.is_short & sweeps.is_in_a_model
    regrets = sweeps.regrets(estimates, sweeps.timed)[counted]
    assert len(regrets) > shapes
    assert regrets.mean() < 0.015
    assert regrets.max() < 0.25
    # A family with a formula of its own can only be weighed against these if they are true times.
    assert np.median(abs(estimates - sweeps.timed)[counted[sweeps.shape_of]]) < 0.04


@pytest.mark.parametrize("operations", ["short_fp8", "short_gemm", "unseen"])
def test_short_calls_lose_little_back_to_back(operations):
    sweeps, estimates = replay(operations)
    regrets = sweeps.regrets(estimates, sweeps.chained)
    for card in {shape["card"] for shape in sweeps.shapes}:
        assert regrets[sweeps.is_short & [shape["card"] == card for shape in sweeps.shapes]].mean() < 0.03


def test_the_unseen_layers_are_in_no_fit_of_short_calls():
    from stored_sweeps import Sweeps, layer_of

    fitted = {layer_of(shape) for name in ("short_fp8", "short_gemm") for shape in Sweeps(name).shapes}
    assert not fitted & {layer_of(shape) for shape in Sweeps("unseen").shapes}


@pytest.mark.parametrize(("m", "n", "k"), [(112, 1280, 20480), (104, 640, 12288), (56, 512, 10240), (128, 640, 10240)])
def test_slim_is_not_chosen_with_more_clusters_than_fit_at_once(m, n, k):
    """Such plans took up to 1.55 times as long as the best on an H100."""
    text = cli(f"plan fp8-gemm --m {m} --n {n} --k {k}")
    family, room, blocks = re.search(r"plan +(\w+):\S*room=(\d)\S*\nlaunch +(\d+) blocks", text).groups()
    split = int(re.search(r"split=(\d)", text)[1])
    assert family != "slim" or int(blocks) <= int(room) * {3: 117, 6: 102, 7: 105}.get(split, 132)


@pytest.mark.parametrize("order", ["nt", "nn"])
@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 65536), (48, 56, 27392), (24, 32, 35712)])
def test_a_small_result_with_a_long_k_is_streamed(m, n, k, order):
    """The shrink kernel took up to 2.5 times as long on an H200."""
    assert re.search(
        r"^plan +broad.*stream=[12]", cli(f"plan gemm --m {m} --n {n} --k {k} --order {order}"), re.MULTILINE
    )


@pytest.mark.parametrize(("m", "n", "k"), [(1, 14872, 443), (1, 14648, 503), (20316, 6, 110), (10427, 24, 118)])
def test_odd_rows_are_read_in_shallow_strips_with_no_split(m, n, k):
    """A deeper strip or a split took about 1.5 times as long on an H200."""
    a, b = (torch.empty(rows, k, dtype=torch.bfloat16) for rows in (m, n))
    best = warpmill.plans(functools.partial(warpmill.gemm, a, b.T), arch="sm_90a")[0]
    assert re.fullmatch(r"shrink:\S*split=1,\S*depth=32", best.name)
