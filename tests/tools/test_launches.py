"""The kernels that a layer launches, at every size."""

import re

import pytest
from programs import BUILD, run

TOKENS = sorted({*range(1, 10), *(base << shift for base in (8, 11, 13) for shift in range(10)), 8192})
LAYERS = [  # experts, top_k, hidden, inner
    (128, 8, 2048, 768),
    (256, 8, 7168, 256),
    (8, 8, 7168, 2048),
    (8, 2, 4096, 7168),
    (896, 16, 3584, 384),
    (4, 2, 2048, 128),
]


@pytest.mark.parametrize(
    ("operation", "flags"),
    [
        ("moe", ""),
        ("moe", "--batch-invariant"),
        ("moe", "--b-format e4m3/tensor --a-type e4m3"),
        ("moe", "--b-format e4m3/channel/fp32"),
        ("moe", "--batch-invariant --sms 3"),
        ("moe-masked", "--a-type e4m3"),
    ],
)
def test_fp8_has_no_launch_for_the_gate(operation, flags):
    for experts, top_k, hidden, inner in LAYERS:
        shape = f"--m {','.join(map(str, TOKENS))} --n {inner} --k {hidden} --groups {experts} {flags}"
        routing = f"--top-k {top_k}" * (operation == "moe")
        text = run(BUILD / "warpmill", "plan", operation, *f"{shape} {routing} --arch sm_90a".split())
        launches = dict(zip(TOKENS, re.findall(r"^kernels +(.*)", text, re.MULTILINE), strict=True))
        assert not {tokens: names for tokens, names in launches.items() if "gate" in names.split()}, shape
