"""Tuning files. tests/data has a stored one of each format, which every later version must read."""

import hashlib
import itertools
import re
import subprocess
import sys

import pytest
from programs import BUILD, MOCK_COMPILER, ROOT, cli, run

STORED = ROOT / "tests/data/format_1.tuning"
TEXT = STORED.read_text()
TOOL = BUILD / "tests/c/tuning_tool"
MOCK_GPUS = MOCK_COMPILER | {"LD_LIBRARY_PATH": BUILD / "tests/c/mock", "WARPMILL_STAND_IN": None}
FP8, GEMM = "fp8-gemm --m 16 --n 4096 --k 7168", "gemm --m 16 --n 4096 --k 7168"
CONV = "conv2d-fprop --batch 8 --channels 64 --k 64 --filter 3 --padding 1"


def read(path, *shape, **arguments):
    return run(TOOL, path, *shape, **arguments)


def save(path, shape, plan, **arguments):
    return run(TOOL, path, shape, plan, **arguments)


def resealed(text):
    body = text[: text.index("sha256 ")]
    return f"{body}sha256 {hashlib.sha256(body.encode()).hexdigest()}\n"


MIGRATED = resealed(TEXT.replace("tuning 1", "tuning 2"))


def test_a_stored_file_is_read_whole():
    assert read(STORED) == MIGRATED


@pytest.mark.parametrize(
    ("sizes", "plan"),
    [
        ((100, 4096, 7168), "tuned tall:128x96,split=2,pair=0,room=1,resident=1,stages=5,"),
        ((97, 4096, 7168), "tuned tall:128x96,"),
        ((101, 4096, 7168), "tuned tall:64x48,"),
        ((121, 4096, 7168), "planned"),
        ((70, 4096, 7168), "planned"),
        ((100, 4104, 7168), "planned"),
        ((100, 4096, 128), "planned"),  # its plan cannot split one block of K
    ],
)
def test_the_planner_uses_the_nearest_entry_that_fits(sizes, plan):
    assert read(STORED, "fp8-gemm --m {} --n {} --k {}".format(*sizes)).startswith(plan)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT.rstrip(),
        "\n# tuned in March\n" + TEXT.replace("\n", " \t\n\n"),
        TEXT.replace(" ", "\u00a0 "),
    ],
    ids=["crlf", "cr", "byte_order_mark", "no_last_newline", "comments_and_blank_lines", "odd_spaces"],
)
def test_saving_it_another_way_changes_nothing(tmp_path, saved):
    (tmp_path / "file").write_bytes(saved.encode())
    assert read(tmp_path / "file") == MIGRATED


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ("", 'does not start with "warpmill-tuning"'),
        (TEXT[:200], "the checksum on its last line is missing"),
        (TEXT.replace("stages=5", "stages=4"), "its checksum does not match"),
        (TEXT + TEXT.splitlines()[2], "its checksum does not match"),
        (TEXT.replace("rows", "\0", 1), "it is not UTF-8 text"),
        (TEXT.replace("tuning 1", "tuning 3"), "it has format 3, and this version reads format 1 to 2"),
        (resealed(TEXT.replace("H100 SXM", "H200")), 'it is for another card: it says "card sm_90 sms=132 H200"'),
        (resealed(TEXT.replace("n=7168", "n=")), "it is not an operation, its sizes and a plan"),
        (resealed(TEXT.replace("room=2", "room=9")), "room must be from 1 to 4"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_a_bad_file_is_ignored_with_a_reason(tmp_path, saved, reason):
    (tmp_path / "file").write_text(saved)
    assert reason in read(tmp_path / "file", status=1)
    assert "is left as it is" in save(tmp_path / "file", FP8, "skinny:16x64", status=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == [saved]
    warning = run(BUILD / "warpmill", "plan", *FP8.split(), **MOCK_GPUS, WARPMILL_TUNING_FILE=tmp_path / "file")
    assert warning.count(f"warpmill: warning: the tuning file {tmp_path / 'file'} is ignored: ") == 1


@pytest.mark.parametrize(
    ("shape", "kind", "plan"),
    [
        ("gemm --a-type fp16 --order nn", "gemm:16kn rows=64 n=512 k=512 groups=1", "broad:64x64"),
        ("masked-gemm --groups 2", "segment-gemm:16kk rows=64 n=512 k=512 groups=2", "broad:64x64"),
        ("k-grouped-gemm --groups 2", "k-grouped-gemm:16mn rows=64 n=512 k=512 groups=2", "broad:64x64"),
        ("fp8-offsets --groups 2 --bias", "fp8-offsets rows=32 n=512 k=512 groups=2", "tall:64x64"),
        ("hc-prenorm", "hc-prenorm:32kk rows=64 n=512 k=512 groups=1", "shrink:16x16"),
    ],
)
def test_an_entry_of_format_1_serves_until_its_call_is_tuned_again(tmp_path, shape, kind, plan):
    path, shape = tmp_path / "file", f"{shape} --m 64 --n 512 --k 512"
    path.write_text(resealed(TEXT.replace("sha256 ", f"{kind} sms=132 {plan}\nsha256 ")))
    entries = path.read_text().splitlines()[2:-1]
    assert read(path, shape).startswith(f"tuned {plan},")
    save(path, FP8, "skinny:16x64")
    assert read(path, shape).startswith(f"tuned {plan},")
    newer = plan.replace("x64", "x128").replace("x16", "x32")
    save(path, shape, newer)
    assert read(path, shape).startswith(f"tuned {newer},")
    assert path.read_text().splitlines()[2:-3] == entries


def test_a_stored_file_of_format_2():
    """Its last entry stands for a number format that a later version knows."""
    stored = STORED.with_name("format_2.tuning")
    assert read(stored) == stored.read_text()
    assert read(stored, FP8).startswith("tuned skinny:16x64,split=3,")
    assert read(stored, f"{FP8} --batch-invariant --bias").startswith("tuned skinny:16x128,split=1,")
    assert read(stored, f"{CONV} --size 56 --activation relu --accumulate").startswith("tuned broad:128x64,")
    assert read(stored, "fp8-offsets --m 8 --n 512 --k 512 --groups 128").startswith("tuned skinny:8x128,")
    assert read(stored, f"{FP8} --a-type bf16").startswith("planned")


CONDITIONS = ["--batch-invariant", "--constant-weights", "--no-pdl", "--bias"]
KINDS = ["--sms 64", "--accumulate", "--d-type fp32"]


@pytest.mark.parametrize(
    ("usual", "flags", "plan"),
    [
        *((FP8, flags, "skinny:16x") for flags in [*CONDITIONS, *KINDS, "--a-type bf16", "--b-type e5m2"]),
        (FP8, "--b-scale-rows 1", "skinny:16x"),
        *((GEMM, flags, "broad:64x") for flags in ["--alpha", "--activation gelu", "--a-type fp16", "--order nn"]),
        (f"{CONV} --size 28", "--size 56 --stride 2", "broad:64x"),
        (f"{CONV} --size 28", "--dilation 2 --padding 2", "broad:64x"),
        ("fp8-offsets --n 512 --k 512 --groups 128 --m 128", "--m 8", "skinny:16x"),
    ],
)
def test_an_entry_serves_only_the_calls_that_it_suits(tmp_path, usual, flags, plan):
    special = f"{usual} {flags}"
    save(tmp_path / "special", special, f"{plan}128")
    assert read(tmp_path / "special", special).startswith(f"tuned {plan}128,")
    assert read(tmp_path / "special", usual).startswith("planned")

    save(tmp_path / "both", usual, f"{plan}64")
    assert read(tmp_path / "both", special).startswith("tuned") == (flags in [*CONDITIONS, "--alpha"])
    save(tmp_path / "both", special, f"{plan}128")
    assert read(tmp_path / "both", usual).startswith(f"tuned {plan}64,")
    assert read(tmp_path / "both", special).startswith(f"tuned {plan}128,")


def test_an_entry_for_fp32_scales_serves_others_that_have_none(tmp_path):
    path = tmp_path / "file"
    save(path, FP8, "skinny:16x128", BF16_SCALES=1)
    assert " a=e4m3/1x128/fp32 b=e4m3/128x128/bf16 " in path.read_text()
    assert read(path, FP8).startswith("planned")
    save(path, FP8, "skinny:16x64")
    assert read(path, FP8, BF16_SCALES=1).startswith("tuned skinny:16x128,")
    assert read(STORED.with_name("format_2.tuning"), FP8, BF16_SCALES=1).startswith("tuned skinny:16x64,split=3,")


@pytest.mark.parametrize(
    ("layer", "plan"), [("linear", "packed:16x128"), ("moe --groups 4", "packed:16x128;packed:16x128")]
)
def test_formats_of_4_bits_have_their_own_entries(tmp_path, layer, plan):
    formats = ["mxfp4", "nvfp4", "int4/1x32/bf16", "int4/1x32/fp16", "int4/1x128/bf16", "uint4/1x32/bf16"]
    for name in [*formats, "mxfp4 --a-type fp16"]:
        shape = f"{layer} --m 17 --n 512 --k 512 --b-format {name}"
        assert "tuned" not in read(tmp_path / "file", shape, status=None)
        save(tmp_path / "file", shape, plan)
        assert read(tmp_path / "file", shape).count("tuned packed:16x128") == plan.count("packed")


def test_layouts_have_their_own_entries(tmp_path):
    sizes = "--m 512 --n 512 --k 512 --groups 4 --expected-m 100"
    for tuned, other in itertools.permutations(["segment-gemm", "contiguous-gemm", "masked-gemm"], 2):
        save(tmp_path / tuned, f"{tuned} {sizes}", "broad:64x64")
        assert read(tmp_path / tuned, f"{tuned} {sizes}").startswith("tuned")
        assert read(tmp_path / tuned, f"{other} {sizes}").startswith("planned")


def test_an_entry_does_not_opt_in_to_sm100s_own_kernels(tmp_path):
    path, shape = tmp_path / "file", f"{FP8} --power-of-two-scales"
    plain, native = ({"ARCH": "sm_100a", "WARPMILL_NATIVE_SM100": value} for value in (0, 1))
    save(path, shape, "tmem:128x48", **native)
    assert read(path, shape, **plain).startswith("planned portable")
    save(path, shape, "portable:16x64", **plain)
    assert read(path, shape, **native).startswith("tuned tmem:128x48")


def test_tuners_at_once_keep_each_others_entries(tmp_path):
    """Half of them reach the file through a link, and one is killed."""
    path, link, sizes = tmp_path / "file", tmp_path / "link", ",".join(map(str, range(1, 41)))
    path.write_text(TEXT)
    link.symlink_to(path)
    tuners = [
        subprocess.Popen([TOOL, (path, link)[i % 2], f"fp8-gemm --m {sizes} --n 64 --k {128 * i}", "skinny:8x64"])
        for i in range(1, 8)
    ]
    while " k=896 " not in path.read_text() and tuners[-1].poll() is None:
        pass
    tuners[-1].kill()
    assert [tuner.wait(60) for tuner in tuners][:-1] == [0] * 6
    found = {(int(m), int(k)) for m, k in re.findall(r"rows=(\d+) n=64 k=(\d+)", read(path))}
    assert found >= {(1, 896), *itertools.product(range(1, 41), range(128, 896, 128))}
    assert path.read_text().splitlines()[2:6] == TEXT.splitlines()[2:6]
    assert link.is_symlink()


def test_only_a_file_that_cannot_be_used_is_warned_of(tmp_path):
    def plan(**environment):
        return run(BUILD / "warpmill", "plan", *FP8.split(), **MOCK_GPUS, WARPMILL_CACHE_DIR=tmp_path, **environment)

    assert "warning" not in plan()
    assert "it cannot be read: No such file" in plan(WARPMILL_TUNING_FILE=tmp_path / "mistyped")
    assert "it cannot be read: Is a directory" in plan(WARPMILL_TUNING_FILE=tmp_path)
    own = tmp_path / "Mock-90-114.tuning"
    own.write_text(TEXT)
    assert f"warning: the tuning file {own} is ignored: it is for another card" in plan()
    own.write_text(resealed(TEXT.replace("sms=132 H100 SXM", "sms=114 Mock 90")))
    assert "warning" not in plan()


def test_python_passes_on_the_warning_of_emit(tmp_path):
    script = f"import warpmill; warpmill.emit('gemm', m=8, n=8, k=8, name='x', out={str(tmp_path)!r})"
    text = run(sys.executable, "-c", script, **MOCK_GPUS, WARPMILL_TUNING_FILE=STORED)
    assert text.count("RuntimeWarning: the tuning file") == 1


@pytest.mark.gpu
def test_python_warns_once(tmp_path):
    (tmp_path / "file").write_text(TEXT[:200])
    script = "import torch, warpmill\nfor m in 8, 16: x = torch.ones(m, m).cuda(); warpmill.gemm(x, x)"
    text = run(sys.executable, "-W", "always", "-c", script, WARPMILL_TUNING_FILE=tmp_path / "file")
    assert text.count("RuntimeWarning: the tuning file") == 1


@pytest.mark.gpu
def test_tuning_for_batch_invariance_leaves_other_calls_alone(tmp_path):
    path, problem = tmp_path / "card.tuning", "fp8-gemm --n 512 --k 1024 --m 16"
    assert "warning" not in cli(f"tune {problem} --batch-invariant", WARPMILL_TUNING_FILE=path)
    assert "measured fastest" in cli(f"plan {problem} --batch-invariant", WARPMILL_TUNING_FILE=path)
    assert "measured fastest" not in cli(f"plan {problem}", WARPMILL_TUNING_FILE=path)


@pytest.mark.gpu
def test_tune_saves_what_plan_and_info_then_show(tmp_path):
    path, problem = tmp_path / "card.tuning", "fp8-gemm --n 512 --k 1024 --m"
    text = cli(f"tune {problem} 5,16", WARPMILL_TUNING_FILE=path)
    assert "timing     [####" in text
    winner = re.findall(r"with (\S+)", text)[1]
    assert f"plan      {winner}\n" in cli(f"plan {problem} 16", WARPMILL_TUNING_FILE=path)
    assert "(tuned)" in cli(f"bench {problem} 15", WARPMILL_TUNING_FILE=path)
    assert f"tuning: 2 plans in {path}" in cli("info", WARPMILL_TUNING_FILE=path)

    path.write_text(TEXT)
    assert "is ignored: it is for another card" in cli("info", WARPMILL_TUNING_FILE=path)
    assert "(tuned)" not in cli(f"bench {problem} 16", WARPMILL_TUNING_FILE=path)
    assert "is left as it is" in cli(f"tune {problem} 16", WARPMILL_TUNING_FILE=path, status=1)
    assert path.read_text() == TEXT


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "entry"),
    [
        ("gemm --order nn --n 256", "gemm a=bf16 b=bf16 d=bf16 order=kn"),
        ("hc-prenorm --n 24", "hc-prenorm a=bf16 b=tf32 d=fp32 order=kk"),
        ("segment-gemm --groups 4 --n 16", "segment-gemm a=bf16 b=bf16 d=bf16 order=kk"),
    ],
)
def test_the_other_operations_are_tuned_too(tmp_path, problem, entry):
    path, problem = tmp_path / "card.tuning", f"{problem} --m 16 --k 1024"
    winner = re.search(r"with (\S+)", cli(f"tune {problem}", WARPMILL_TUNING_FILE=path))[1]
    assert f"\n{entry} rows=" in path.read_text()
    assert f"plan     {winner} (tuned)" in cli(f"bench {problem}", WARPMILL_TUNING_FILE=path)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_call_with_copies_is_tuned_as_it_runs(tmp_path):
    path, problem = tmp_path / "card.tuning", "gemm --a-type tf32 --order nn --m 8192 --n 64 --k 1024"
    winner = re.search(r"with (broad\S+)", cli(f"tune {problem}", WARPMILL_TUNING_FILE=path))[1]
    assert " order=kk " in path.read_text()  # that of the copies
    assert f"plan     {winner} (tuned)" in cli(f"bench {problem}", WARPMILL_TUNING_FILE=path)


@pytest.mark.parametrize("layer", ["moe --m 64 --top-k 2", "moe-masked --m 64 --expected-m 16"])
def test_both_gemms_of_a_layer_obey_the_file(tmp_path, layer):
    shape = f"{layer} --n 256 --k 1024 --groups 8"
    save(tmp_path / "file", shape, "tall:64x48;tall:128x96")
    assert re.fullmatch(r"tuned tall:64x48,\S+\ntuned tall:128x96,\S+\n", read(tmp_path / "file", shape))
