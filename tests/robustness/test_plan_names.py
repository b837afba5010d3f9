"""A plan's name, and a flag of the command line, either holds in full or is refused."""

import gzip
import json
import re

import pytest
import torch
from programs import BUILD, ROOT, run

import warpmill

PIPELINE = "split pair room resident stages staging box band tail prefetch evict ahead pace"
TAKEN = {
    "general": "stream",
    "stem": "stream warps rows",
    "compact:32x32": "warps",
    "tall:128x64": PIPELINE,
    "skinny:16x64": PIPELINE,
    "tmem:128x64": PIPELINE,
    "broad:128x64": f"{PIPELINE} stream",
    "shrink:16x16": "split warps rows depth",
    "expand:16x256": "split warps depth",
    "portable:64x64": "split stages stream warps rows fma",
}
VALUES = dict.fromkeys(f"{PIPELINE} stream fma".split(), 1) | {
    "stages": 4,
    "box": 8,
    "warps": 4,
    "rows": 16,
    "depth": 32,
}
FP8, GEMM = "fp8-gemm --m 256 --n 512 --k 1024", "gemm --m 256 --n 512 --k 1024"
STEM = "--batch 2 --channels 3 --size 32 --k 64 --filter 3"
A = torch.ones(8, 8)


def plan(problem, name=None, status=0):
    named = ("--plan", name) if name else ()
    return run(BUILD / "warpmill", "plan", *problem.split(), "--arch", "sm_90a", *named, status=status)


def refusal(name):
    """A well-formed name is refused last of all, as the CPU has no plans."""
    with pytest.raises(ValueError, match="plan is") as raised:
        warpmill.gemm(A, A, plan=name)
    return str(raised.value)


@pytest.mark.parametrize("start", TAKEN)
def test_a_family_takes_only_its_own_settings(start):
    for setting, value in VALUES.items():
        expected = "on the CPU" if setting in TAKEN[start].split() else f'"{setting}" does not apply to {start[:4]}'
        assert expected in refusal(f"{start},{setting}={value}")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tallest:128x64", '"tallest" is no family'),
        ("generally", '"generally" is no family'),
        ("", '"" is no family'),
        ("general:64x64", "general takes no tile"),
        ("stem:64x64,warps=4", "stem takes no tile"),
        ("tall,split=2", "it must start with a tile"),
        ("tall:128x64,split=2,room=1,split=2", "split is given twice"),
        ("tall:128x64,splits=2", '"splits" does not apply to tall, which takes split, pair'),
        ("tall:128x64,", "is not a list of settings"),
        ("general;general", "is no family"),
    ],
)
def test_a_malformed_name(name, words):
    assert words in refusal(name)


@pytest.mark.parametrize(
    ("problem", "start", "setting", "kept"),
    [
        (FP8, "skinny:16x64", "staging=1", 0),
        (FP8, "skinny:16x64", "box=8", 16),
        (FP8, "skinny:16x64", "tail=2", 1),
        (FP8, "tall:128x64,split=2", "staging=1", 0),
        (FP8, "tall:128x64,split=2", "tail=2", 1),
        (f"{FP8} --d-type fp32", "tall:128x64", "staging=1", 0),
        (f"{FP8} --constant-weights", "tall:128x64,stages=3", "prefetch=8", 3),
        ("fp8-masked --groups 2 --m 256 --n 512 --k 1024", "tall:128x64", "tail=2", 1),
        ("fp8-masked --groups 2 --m 256 --n 512 --k 1024", "tall:128x64", "prefetch=2", 0),
        (GEMM, "broad:128x128,stream=1", "tail=2", 1),
        (f"conv2d-fprop {STEM}", "stem", "stream=1", 0),
        (f"conv2d-wgrad {STEM}", "stem", "stream=0", 2),
    ],
)
def test_a_value_that_the_call_would_override(problem, start, setting, kept):
    assert f"{setting} does not apply to this call: it must be {kept}," in plan(problem, f"{start},{setting}", 1)
    assert f"plan      {start.split(',')[0]}" in plan(problem, f"{start},{setting.split('=')[0]}={kept}")


def test_the_stored_timings_names_are_well_formed():
    """The first release printed them."""
    lines = (
        line for path in ROOT.glob("bench/sweeps/*/*.gz") for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    names = {name for line in lines for name in json.loads(line)["us"]}
    forms = {re.sub(r"\d+", "", name): name for name in sorted(names)}
    assert len(forms) > 4
    assert all("on the CPU" in refusal(name) for name in forms.values())


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        (f"{FP8} --expected-m 8", "--expected-m does not apply to fp8-gemm"),
        (f"k-grouped-{GEMM} --groups 2 --expected-m 8", "--expected-m does not apply to k-grouped-gemm"),
        (f"{GEMM} --power-of-two-scales", "--power-of-two-scales does not apply to gemm"),
        (f"{GEMM} --a-type fp32 --b-type tf32", "only one of --a-type and --b-type is tf32"),
    ],
)
def test_a_flag_that_would_be_ignored(problem, words):
    assert words in plan(problem, status=2)
