"""Tuning files. tests/data/format_1.tuning is a stored file of format 1, which every later version must read."""

import hashlib
import re
from pathlib import Path

import pytest
from programs import BUILD, cli, run

STORED = Path(__file__).parent / "data/format_1.tuning"
TEXT = STORED.read_text()


def read(path, *sizes, status=0):
    return run(BUILD / "tests/c/tuning_tool", path, *sizes, status=status)


def resealed(text):
    body = text[: text.index("sha256 ")]
    return f"{body}sha256 {hashlib.sha256(body.encode()).hexdigest()}\n"


def test_a_stored_file_is_read_whole():
    assert read(STORED) == TEXT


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
    assert read(STORED, *sizes).startswith(plan)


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
    assert read(tmp_path / "file") == TEXT


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        ("", 'does not start with "warpmill-tuning"'),
        (TEXT[:200], "the checksum on its last line is missing"),
        (TEXT.replace("stages=5", "stages=4"), "its checksum does not match"),
        (TEXT + TEXT.splitlines()[2], "its checksum does not match"),
        (TEXT.replace("rows", "\0", 1), "it is not UTF-8 text"),
        (TEXT.replace("tuning 1", "tuning 2"), "it has format 2, and this version reads format 1"),
        (resealed(TEXT.replace("H100 SXM", "H200")), 'it is for another card: it says "card sm_90 sms=132 H200"'),
        (resealed(TEXT.replace("n=7168", "n=")), "it is not an operation, its sizes and a plan"),
        (resealed(TEXT.replace("room=2", "room=9")), "room must be from 1 to 4"),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_a_bad_file_is_ignored_with_a_reason(tmp_path, saved, reason):
    (tmp_path / "file").write_text(saved)
    assert reason in read(tmp_path / "file", status=1)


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
        ("gemm --order nn --n 256", "gemm:16kn"),
        ("hc-prenorm --n 24", "hc-prenorm:32kk"),
        ("segment-gemm --groups 4 --n 16", "segment-gemm:16kk"),
    ],
)
def test_the_other_operations_are_tuned_too(tmp_path, problem, entry):
    path, problem = tmp_path / "card.tuning", f"{problem} --m 16 --k 1024"
    winner = re.search(r"with (\S+)", cli(f"tune {problem}", WARPMILL_TUNING_FILE=path))[1]
    assert f"\n{entry} rows=" in path.read_text()
    assert f"plan     {winner} (tuned)" in cli(f"bench {problem}", WARPMILL_TUNING_FILE=path)
