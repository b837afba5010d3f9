"""A whole vLLM generates with tiny models. Each engine is a process with its own caches, and a little of the GPU."""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import vllm_site
from programs import ROOT, run
from vllm_checkpoints import VOCABULARY, in_transformers, write

from warpmill.engines import _policy

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not vllm_site.IS_PRESENT, reason="needs vLLM: tools/fetch_engines")]
PROMPTS = [random.Random(size).choices(range(VOCABULARY), k=size) for size in (2, 7, 33, 90, 201)]
NEW = 48
ARGUMENTS = {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 8, "gpu_memory_utilization": 0.02}
ARGUMENTS |= {"kv_cache_memory_bytes": 64 << 20}
MODES = {"eager": {"enforce_eager": True}, "compiled": {"compilation_config": {"cudagraph_capture_sizes": [1, 8]}}}
GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}}
# Without FlashAttention, prefill takes the sparse kernel too.
SPARSE = {"attention_backend": "FLASHMLA_SPARSE", "attention_config": {"sparse_mla_force_mqa": True}}
SPARSE["max_model_len"] = 4096  # More than the indexer chooses.
# The median error of a log-probability, where unrelated models differ by about 1.
MOST_ERROR = 0.15
MOST_ERROR_IN_16_BITS = 0.05
# gpt-oss's width, and a quarter of its experts' as tensor parallelism cuts them, which vLLM pads.
FOUR_BIT = {
    "gpt-oss": ("gpt_oss", {"hidden_size": 2880, "intermediate_size": 736}, GRAPHS),
    "compressed-int4": ("deepseek_v32", {}, MODES["compiled"] | SPARSE),
}


@pytest.fixture(autouse=True)
def _can_serve(card_as_itself):
    pytest.importorskip("torchvision")
    if why := _policy.why_not_card(torch.cuda.get_device_name()):
        pytest.skip(why)


def generate(folder, name, arguments, job=(), **variables):
    (place := folder / name).mkdir()
    job = {
        "model": str(folder / "model"),
        "arguments": ARGUMENTS | arguments,
        "prompts": PROMPTS,
        "new": NEW,
        **dict(job),
    }
    (place / "job.json").write_text(json.dumps(job))
    paths = [os.environ.get("PYTHONPATH", ""), *vllm_site.paths(place / "site")]
    usual = {"PYTHONPATH": ":".join(filter(None, paths)), "WARPMILL_CACHE_DIR": place / "kernels"}
    usual |= {"VLLM_CACHE_ROOT": place / "vllm", "VLLM_DISABLE_COMPILE_CACHE": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    usual |= {"WARPMILL_DISABLE": 1 if name == "stock" else None}
    log = run(sys.executable, ROOT / "tests/support/vllm_generate.py", place, status=None, **usual | variables)
    (place / "engine.log").write_text(log)
    assert (place / "result.json").exists(), f"{name}: {log[-8000:]}"
    return json.loads((place / "result.json").read_text())


def both(folder, arguments, **variables):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: generate(folder, name, arguments, **variables), ("ours", "stock")))


def errors(reference, result):
    """The median and the mean, in prefill and in decoding. A near tie in a router makes a few large in any engine."""
    found = {"prefill": [], "decode": []}
    for tokens, places in result["together"] + result["alone"][:1]:
        with torch.no_grad():
            expected = reference(torch.tensor([tokens], device=reference.device)).logits[0].log_softmax(-1).tolist()
        assert len(places) == len(tokens) - 1
        for place, likeliest in enumerate(places):
            stage = "prefill" if place < len(tokens) - NEW else "decode"
            found[stage] += [abs(value - expected[place][token]) for token, value in likeliest]
    return {stage: (float(torch.tensor(each).median()), sum(each) / len(each)) for stage, each in found.items()}


def assert_served_by_us(result, form):
    (line,) = result["log"]
    assert line.endswith("left nothing"), line
    assert set(result["calls"]) == ({"moe"} if form in ("plain", "gpt-oss") else {"moe", "linear"})
    assert result["kernels_at_load"]
    assert result["kernels"] == result["kernels_at_load"]


@pytest.mark.parametrize(
    ("architecture", "form", "mode"),
    [
        *(("deepseek_v32", "fp8-128", mode) for mode in MODES),
        *(("qwen3_moe", "fp8-128", mode) for mode in MODES),
        *(("mixtral", "plain", mode) for mode in MODES),
        ("mixtral", "compressed-channel", "compiled"),
        ("qwen3_moe", "fp8-static", "eager"),
    ],
)
def test_log_probabilities(tmp_path, architecture, form, mode):
    written = write(tmp_path / "model", form, architecture, num_hidden_layers=2)
    ours, stock = both(tmp_path, MODES[mode] | (SPARSE if architecture == "deepseek_v32" else {}))
    reference = in_transformers(tmp_path / "reference", *written).cuda()
    our_errors, their_errors = errors(reference, ours), errors(reference, stock)
    print(f"{architecture}, {form}, {mode}: {our_errors} against {their_errors}, {len(ours['kernels'])} files")
    for stage, (median, mean) in our_errors.items():
        assert median <= min(MOST_ERROR, 1.25 * their_errors[stage][0]), stage
        assert mean <= 1.25 * their_errors[stage][1] + 0.02, stage
    assert not stock["calls"]
    assert_served_by_us(ours, form)


@pytest.mark.parametrize("form", FOUR_BIT)
def test_four_bit_weights(tmp_path, form):
    architecture, sizes, arguments = FOUR_BIT[form]
    written = write(tmp_path / "model", form, architecture, num_hidden_layers=2, **sizes)
    ours = generate(tmp_path, "ours", arguments)
    found = errors(in_transformers(tmp_path / "reference", *written).cuda(), ours)
    print(f"{architecture}, {form}: {found}, {len(ours['kernels'])} files")
    assert all(median <= MOST_ERROR_IN_16_BITS and mean <= MOST_ERROR for median, mean in found.values()), found
    assert_served_by_us(ours, form)


def test_int8_weights(tmp_path):
    written = write(tmp_path / "model", "int8", num_hidden_layers=2)
    ours = generate(tmp_path, "ours", MODES["compiled"])
    found = errors(in_transformers(tmp_path / "reference", *written).cuda(), ours)
    assert all(median <= MOST_ERROR for median, _ in found.values()), found
    assert_served_by_us(ours, "int8")


def test_graphs_follow_reloaded_weights(tmp_path):
    write(tmp_path / "model", "fp8-tensor")
    written = write(tmp_path / "later", "fp8-tensor", seed=1)
    ours = generate(tmp_path, "ours", GRAPHS, {"reload": str(tmp_path / "later")})
    found = errors(in_transformers(tmp_path / "reference", *written).cuda(), ours)
    assert all(median <= MOST_ERROR for median, _ in found.values()), found
    assert_served_by_us(ours, "fp8-tensor")


def test_batch_invariance(tmp_path):
    write(tmp_path / "model", "fp8-128", num_hidden_layers=2)
    ours = generate(tmp_path, "ours", MODES["eager"], VLLM_BATCH_INVARIANT=1)
    assert ours["together"] == ours["alone"]
    assert_served_by_us(ours, "fp8-128")


def test_one_compile_cache_serves_us_on_and_off(tmp_path):
    written = write(tmp_path / "model", "fp8-128")
    shared = {"VLLM_CACHE_ROOT": tmp_path / "vllm", "VLLM_DISABLE_COMPILE_CACHE": None}
    ours, stock = both(tmp_path, MODES["compiled"], **shared)
    graphs = sorted(tmp_path.glob("vllm/torch_compile_cache/**/computation_graph.py"))
    assert sorted("ops.warpmill_vllm" in path.read_text() for path in graphs) == [False, True]
    again = generate(tmp_path, "again", MODES["compiled"], WARPMILL_CACHE_DIR=tmp_path / "ours/kernels", **shared)
    assert sorted(tmp_path.glob("vllm/torch_compile_cache/**/computation_graph.py")) == graphs
    reference = in_transformers(tmp_path / "reference", *written).cuda()
    assert all(median <= MOST_ERROR for each in (ours, stock, again) for median, _ in errors(reference, each).values())
    assert not stock["calls"]
    assert_served_by_us(again, "fp8-128")
