"""Hopper in the place of other cards. This is a sample: docs/building.md says how to run the whole suite that way."""

import re
import sys

import pytest
from programs import BUILD, EMULATION, ROOT, cli, run

ARCHITECTURES = ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_103a", "sm_120", "sm_121"]


def families_that_passed(report):
    assert " 0 failed" in report
    return set(re.findall(r"^([a-z]+)\S* +\S+ +ok, ", report, re.MULTILINE))


def test_selftest_with_no_gpu():
    assert families_that_passed(cli("selftest --device cpu")) == {"cpu"}


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("arch", [None, *ARCHITECTURES])
def test_selftest_runs_each_cards_families(arch):
    hoppers = {"tall", "skinny", "slim", "broad", "share"}
    own = {None: hoppers, "sm_100a": {"tmem"}, "sm_103a": {"tmem"}}.get(arch, set())
    report = cli("selftest", WARPMILL_STAND_IN=arch, WARPMILL_NVRTC_OPTIONS=EMULATION if "tmem" in own else None)
    everywhere = {"helper", "mqa", "general", "portable", "packed", "shrink", "expand", "compact", "stem"}
    assert families_that_passed(report) == everywhere | own


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_selftest_reports_a_wrong_kernel():
    options = f"{EMULATION} -DWM_PLANTED_FAULT=1"
    report = cli("selftest", status=1, WARPMILL_STAND_IN="sm_100a", WARPMILL_NVRTC_OPTIONS=options)
    assert re.search(
        r"^tmem:128x128 +fp8-gemm +FAILED: WRONG RESULT.*\n +again with: warpmill bench", report, re.MULTILINE
    )


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_sm100s_own_kernels_under_emulation():
    text = run(sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/ops/test_tmem.py", WARPMILL_STAND_IN="sm_100a")
    assert "skipped" not in text


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_operation_gets_tensor_cores(arch):
    images = "--batch 8 --channels 64 --size 28 --k 64 --filter 3"
    for problem in [
        "fp8-gemm --m 512 --n 512 --k 512",
        *(
            f"{name} --m 512 --n 512 --k 512 --groups 4"
            for name in (
                "fp8-contiguous",
                "fp8-offsets",
                "fp8-masked",
                "gemm",
                "segment-gemm",
                "contiguous-gemm",
                "masked-gemm",
                "k-grouped-gemm",
                "grouped-gemm",
            )
        ),
        *(f"conv2d-{which} {images}" for which in ("fprop", "dgrad", "wgrad")),
    ]:
        assert "plan      portable:" in cli(f"plan {problem} --arch {arch}")
    for layer, gemms in ("linear", 1), ("moe --groups 4", 2):
        text = run(
            BUILD / "warpmill", *f"plan {layer} --m 1,512 --n 512 --k 512 --b-format mxfp4 --arch {arch}".split()
        )
        assert len(re.findall("plan +;?(?:packed|direct):", text)) == 2 * gemms


def test_info_and_the_docs_say_the_same_of_each_card():
    rows = re.findall(r"^ +(sm_\d+.*?)  +(\S.*?)  +(\S.*)$", cli("info"), re.MULTILINE)
    assert len(rows) >= 4
    assert all(f"| {' | '.join(row)} |" in (ROOT / "docs/cards.md").read_text() for row in rows)
