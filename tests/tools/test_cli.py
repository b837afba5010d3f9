"""The command line."""

import re

import pytest
from programs import MOCK_COMPILER, cli

import warpmill

DECODE = "fp8-gemm --m 16 --n 4096 --k 7168"


def test_info():
    text = cli("info")
    assert f"warpmill  {warpmill.__version__}" in text
    assert re.search(r"^gpu .*^compiler  NVRTC \d+\.\d+.*^cache +\d+ kernels", text, re.MULTILINE | re.DOTALL)
    assert 'compiler  none: WARPMILL_NVRTC is "/no/such.so"' in cli("info", WARPMILL_NVRTC="/no/such.so")
    assert cli("--version") == f"warpmill {warpmill.__version__}\n"
    assert cli("plan --help").startswith("usage: warpmill info")


def test_plan():
    text = cli(f"plan {DECODE} --arch sm_90a")
    assert re.search(r"^plan +slim:16x.*^why +the least estimate\nrunners-up, 5 of \d+", text, re.MULTILINE | re.DOTALL)
    assert re.search(r"split=[2-8]", text)
    assert not re.search(r"split=[2-8]", cli(f"plan {DECODE} --arch=sm_90a --batch-invariant --all"))
    assert int(re.search(r"launch +(\d+) blocks", cli(f"plan {DECODE} --arch sm_90a --sms 20"))[1]) <= 20
    assert "plan      tall:64x64,split=2," in cli(f"plan {DECODE} --arch sm_90a --plan tall:64x64,split=2")
    assert "plan      portable:16x" in cli(f"plan {DECODE} --arch sm_80")
    assert cli("plan fp8-masked --m 0,64,1024 --n 512 --k 512 --groups 8 --arch sm_90a").count("\nplan ") == 3


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        ("gemm --m 4096 --n 4096 --k 4096", r"plan +broad:128x256.*stream=0\nlaunch.*\nestimate"),
        ("gemm --m 256 --n 256 --k 65536", r"plan +broad:.*stream=[12]\nlaunch.*\nworkspace [1-9]"),
        ("gemm --m 256 --n 256 --k 256 --a-type fp32", r"plan +portable:\S*fma=0"),
        ("gemm --m 256 --n 256 --k 256 --a-type int8 --activation gelu", "plan +general\n.*\n.*no activation but ReLU"),
        ("segment-gemm --m 128 --groups 64 --n 16 --k 4096", "plan +shrink:"),
        ("segment-gemm --m 128 --groups 64 --n 4096 --k 16", "plan +expand:"),
        ("hc-prenorm --m 13 --n 24 --k 28672", r"plan +shrink:\S*split=[2-8]"),
    ],
)
def test_plans_of_the_other_operations(problem, words):
    assert re.search(words, cli(f"plan {problem} --arch sm_90a"))


@pytest.mark.parametrize(
    "problem",
    [
        "fp8-gemm --m 3 --a-type bf16 --d-type fp32 --bias",
        "fp8-gemm --m 0",
        "fp8-gemm --m 40 --a-type fp16 --b-format e4m3/channel/bf16",
        "fp8-gemm --m 70 --b-format e4m3/1x32/uint8",
        "fp8-offsets --m 77 --groups 5 --b-format e4m3/64x64/fp16 --power-of-two-scales",
        "fp8-masked --m 40 --groups 4 --b-format e5m2/tensor",
        "fp8-contiguous --m 700 --groups 3 --b-scale-rows 1",
        "fp8-offsets --m 77 --groups 5 --accumulate --b-type e5m2",
        "fp8-masked --m 40 --groups 4 --expected-m 9 --d-type fp16",
        "gemm --m 130 --groups 3 --order tn --activation gelu --bias --accumulate --schedule stream-k",
        "gemm --m 70 --a-type tf32 --order nn",
        "gemm --m 70 --a-type e4m3",
        "gemm --m 70 --a-type fp64",
        "gemm --m 70 --a-type int8 --bias",
        "masked-gemm --m 40 --groups 2 --b-format int8/tensor --bias",
        "linear --m 70 --b-format int8/channel/bf16 --a-type fp16",
        "segment-gemm --m 77 --groups 5 --a-type fp16 --accumulate",
        "contiguous-gemm --m 700 --groups 3 --index-type int64",
        "masked-gemm --m 40 --groups 4 --expected-m 9",
        "grouped-gemm --m 300 --groups 5 --order nn --activation relu",
        "k-grouped-gemm --m 72 --groups 3 --d-type fp32 --index-type int64",
        "linear --m 3 --b-format mxfp4",
        "linear --m 70 --b-format nvfp4 --a-type fp16 --bias --bias-type fp32",
        "linear --m 17 --b-format uint4/1x64/fp16 --d-type fp32 --bias",
        "hc-prenorm --m 13",
        "hc-prenorm --m 70 --groups 4",
    ],
)
def test_bench(device, problem):
    text = cli(f"bench {problem} --n 200 --k 328 --device {device}")
    assert ("device   CPU" in text) == (device == "cpu")
    assert float(re.search(r"error +(\S+)", text)[1]) < 3e-3
    assert float(re.search(r"speed +(\S+) us", text)[1]) >= 0
    assert ("all 4096 sampled" in text) != ("--m 0" in problem)


LAYERS = {
    "moe --m 9 --n 256 --k 384 --groups 6 --top-k 2": "routed routed combine",
    "moe --m 4096 --n 256 --k 384 --groups 6 --top-k 2 --b-type bf16": "dispatch broad broad combine",
    "moe --m 300 --n 72 --k 200 --groups 3 --top-k 2 --b-type bf16": "dispatch broad gate broad combine",
    "moe --m 9 --n 96 --k 384 --groups 6 --b-format e4m3/1x32/uint8": "dispatch skinny gate skinny combine",
    "moe --m 300 --n 128 --k 256 --groups 3 --b-format int8/tensor": "quantize dispatch broad quantize broad combine",
    "moe-masked --m 40 --n 128 --k 256 --groups 4 --expected-m 9": "gate skinny skinny",
    "mqa-logits --m 5 --n 32 --k 128 --keys 300": "mqa",
    "mqa-logits --m 2 --n 64 --k 64 --keys 200 --paged --groups 3": "mqa",
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_is_planned_and_compiled(layer, tmp_path):
    assert f"\nkernels   {LAYERS[layer]}\n" in cli(f"plan {layer} --arch sm_90a")
    assert "compiled in" in cli(f"compile {layer} --arch sm_90a", WARPMILL_CACHE_DIR=tmp_path, **MOCK_COMPILER)
    assert len(set(LAYERS[layer].split())) <= len(list(tmp_path.iterdir())) <= len(LAYERS[layer].split())


@pytest.mark.parametrize("layer", LAYERS)
def test_bench_of_a_layer(device, layer):
    text = cli(f"bench {layer} --device {device}")
    assert float(re.search(r"error +(\S+)", text)[1]) < (0.06 if "moe" in layer and "bf16" not in layer else 0.01)
    assert float(re.search(r"speed +(\S+) us", text)[1]) > 0


PACKED_LAYERS = [
    "moe --m 19 --n 96 --k 352 --groups 4 --top-k 2 --b-format mxfp4 --bias --bias-type fp32 --gate interleaved",
    "moe --m 70 --n 64 --k 256 --groups 3 --all-experts 6 --top-k 4 --b-format int4/1x64/bf16 --activation gelu-tanh",
    "moe --m 30 --n 72 --k 200 --groups 3 --b-format nvfp4 --gate none --activation relu2 --bias",
    "moe-masked --m 20 --n 160 --k 256 --groups 3 --b-format uint4/1x128/fp16 --a-type fp16",
]


@pytest.mark.parametrize("layer", ["linear --b-format mxfp4-fp8", "moe --groups 2 --top-k 2 --b-format mxfp4"])
def test_mxfp4_in_fp8(device, layer):
    line = f"{layer} --m 300 --n 96 --k 352 --precision fp8"
    assert "shuffle packed" in cli(f"plan {line} --arch sm_90a")
    assert 0 < float(re.search(r"error +(\S+)", cli(f"bench {line} --device {device}"))[1]) < 0.07


@pytest.mark.parametrize("layer", PACKED_LAYERS)
def test_a_layer_of_4_bits(device, layer):
    assert len(re.findall("plan +;?packed:", cli(f"plan {layer} --arch sm_90a"))) == 2
    assert 0 < float(re.search(r"error +(\S+)", cli(f"bench {layer} --device {device}"))[1]) < 0.01


@pytest.mark.gpu
def test_tune_of_4_bits(tmp_path):
    layer, file = "linear --m 8 --n 512 --k 1024 --b-format", {"WARPMILL_TUNING_FILE": tmp_path / "file"}
    assert "saved in" in cli(f"tune {layer} mxfp4", **file)
    assert "measured fastest" in cli(f"plan {layer} mxfp4", **file)
    assert "measured fastest" not in cli(f"plan {layer} nvfp4", **file)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_tune_of_a_layer(tmp_path):
    layer, *_, logits = LAYERS
    assert "saved in" in cli(f"tune {layer}", WARPMILL_TUNING_FILE=tmp_path / "file")
    assert cli(f"plan {layer}", WARPMILL_TUNING_FILE=tmp_path / "file").count("measured fastest") == 2
    assert "its only plan" in cli(f"tune {logits}", WARPMILL_TUNING_FILE=tmp_path / "file")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", 'the command is ""'),
        ("plan fp4-gemm --m 1 --n 1 --k 1", 'the operation is "fp4-gemm"'),
        ("plan fp8-gemm --m 1 --n 1", "--k is missing"),
        ("plan fp8-gemm --m 1 --n 1 --k", "--k needs a value"),
        ("plan fp8-gemm --m 1, --n 1 --k 1", '--m is "1,"'),
        ("plan fp8-gemm --m 1 --n -5 --k 1", '--n is "-5"'),
        ("plan fp8-gemm --m 1 --n 1e3 --k 1", '--n is "1e3"'),
        ("plan fp8-gemm --m 1 --n 1 --k 99999999999999999999", "--k is"),
        ("plan fp8-masked --m 1 --n 1 --k 1", "--groups is missing"),
        (f"plan {DECODE} --groups 2", "fp8-gemm has no groups"),
        (f"plan {DECODE} --b-format e4m3/48x48/fp32", '--b-format is "e4m3/48x48/fp32"'),
        (f"plan {DECODE} --b-format e4m3", "a format with scales"),
        (f"plan {DECODE} --b-format e4m3/tensor --b-type e5m2", "--b-type and --b-scale-rows must be left out"),
        ("plan gemm --m 1 --n 1 --k 1 --b-format e4m3/tensor", "--b-format does not apply to gemm"),
        (f"plan {DECODE} --b-format int8/tensor", "--b-format does not apply to fp8-gemm if it is INT8"),
        (f"emit {DECODE} --b-format e4m3/tensor --name a --out a", "does not take --b-format"),
        ("emit linear --m 1 --n 8 --k 32 --b-format mxfp4 --name a --out a", "not take --b-format mxfp4: 4-bit"),
        (f"plan {DECODE} --b-format nvfp4", "only linear, moe and moe-masked take 4-bit weights"),
        ("plan linear --m 1 --n 8 --k 32", "linear needs a --b-format of 4 bits"),
        ("plan linear --m 1 --n 8 --k 32 --b-format e2m1/1x32/bf16", '--b-format is "e2m1/1x32/bf16"'),
        (f"plan {DECODE} --precision fp8", "--precision does not apply"),
        ("plan linear --m 1 --n 8 --k 33 --b-format mxfp4", "--k is odd"),
        ("plan linear --m 1 --n 8 --k 32 --b-format mxfp4 --a-type e4m3", "a has type E4M3"),
        ("plan moe --m 1 --n 8388608 --k 32 --groups 1 --b-format mxfp4", "--n or --k is too large"),
        ("plan moe --m 1 --n 8 --k 8 --groups 2 --bias-type fp32", "it needs --bias"),
        ("plan moe --m 1 --n 8 --k 8 --groups 2 --sigmoid", "--sigmoid is given: it needs --logits"),
        ("plan moe --m 1 --n 8 --k 8 --groups 2 --activation none", "--activation is none"),
        ("plan moe --m 1 --n 8 --k 8 --groups 2 --all-experts 1", "may not be less than --groups"),
        ("bench moe --m 1 --n 8 --k 8 --groups 2 --logits bf16", "--logits is only for plan"),
        (f"emit {DECODE} --a-type fp16 --name a --out a", "--a-type is fp16"),
        (f"plan {DECODE} --order nn", "--order does not apply to fp8-gemm"),
        ("plan gemm --m 1 --n 1 --k 1 --activation swish", '--activation is "swish": it must be none, relu'),
        ("plan gemm --m 1 --n 1 --k 1 --b-type fp16", "b has type FP16: it must be BF16"),
        ("plan segment-gemm --m 1 --n 1 --k 1 --groups 2 --schedule split-k", "only a dense call"),
        (f"plan {DECODE} --arch sm_70", 'arch is "sm_70"'),
        (f"plan {DECODE} --d-type e4m3", "d has type E4M3"),
        (f"plan {DECODE} --device cpu", "`warpmill plan` has no option --device"),
        (f"bench {DECODE} --device tpu", '--device is "tpu"'),
        (f"tune {DECODE} --device cpu", "only a GPU has plans to tune"),
        ("cache empty", 'the action is "empty"'),
        ("info all", 'did not expect "all"'),
    ],
)
def test_a_wrong_command_line(line, words):
    assert words in cli(line, status=2)


def test_a_missing_gpu_is_not_replaced_by_the_cpu():
    assert "warpmill: " in cli(f"bench {DECODE} --device cuda:63", status=1)
