"""What is listed for a model's configuration, against the model that transformers builds from it."""

import collections
import inspect
import json
import os
import re
import sys

import architectures
import pytest
import torch
import transformers
from programs import BUILD, MOCK_COMPILER, run

DENSE = ["llama", "mistral", "granite", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_5_text", "gemma", "gemma2"]
DENSE += ["gemma3_text"]
REFUSED = ["nllb_moe", "switch_transformers", "vitpose_backbone"]
EXPERTS = {"num_experts": 12, "top_k_experts": 2, "moe_intermediate_size": 704}
# What the defaults lack to be a model, or to have each kind of layer.
CHANGES = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 7},
    "diffusion_gemma": EXPERTS,
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "gemma4": EXPERTS | {"enable_moe_block": True},
    "granitemoehybrid": {"layer_types": ["attention", "mamba"] * 4},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 12},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 4},
    "llama4": {"interleave_moe_layer_step": 2},
    "minimax_m3_vl": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 4, "index_head_dim": 96},
    "qwen4_exp": {"layer_types": ["linear_attention", "full_attention"] * 4, "indexer_budget": 2048}
    | {"indexer_compress_ratio": 4, "indexer_head_dim": 256, "indexer_kv_heads": 1, "indexer_n_heads": 4},
}
# Their layers' kinds follow from lists of numbers, which fit only the whole depth.
DEEP = ["inkling2_loop", "kolibri1_1"]
# Parts of a matrix that transformers has fused, or in a stack.
APART = {
    "dbrx": {(256, 2048)},
    "ergo": {(1024, 8192)},
    "granitemoehybrid": {(1024, 4096)},
    "inkling": {(6144, 3072)},
    "minimax_m3_vl": {(3072, 6144)},
    "phi3": {(8192, 3072)},
    "qwen3_next": {(4096, 2048), (32, 2048)},
}
BIASES = ["attention_bias", "mlp_bias", "use_bias", "qkv_bias", "lm_head_bias"]


def on_meta(name, with_biases):
    if name in DENSE:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[name]]
    else:
        kind = architectures.class_in(name)
    fields = inspect.signature(kind.config_class.__init__).parameters
    changes = dict.fromkeys(BIASES if with_biases else [], True) | ({} if name in DEEP else {"num_hidden_layers": 8})
    config = kind.config_class(**{key: changes[key] for key in changes if key in fields} | CHANGES.get(name, {}))
    with torch.device("meta"):
        return kind(config)


def matrices_of(model):
    """(N, K, has a bias) for linear layers, and (experts, the two sizes of one) for experts."""
    linear, experts = set(), set()
    for path, module in model.named_modules():
        if isinstance(module, (torch.nn.Embedding, torch.nn.Conv1d)):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() == 2 and not re.search(r"bias|norm|scale|_ape", name):
                linear.add((*weight.shape, getattr(module, "bias", None) is not None))
            elif weight.dim() == 3 and re.search(r"\.experts$|mlp\.\w+put_linear", path) and "attention" not in path:
                experts.add((len(weight), *sorted(weight.shape[1:])))
    if model.config.model_type == "dbrx":  # It has all experts in one matrix, and gate and up apart.
        count, rows, hidden = model.config.ffn_config.moe_num_experts, *max(linear - {(32000, 2048, False)})[:2]
        linear.remove((rows, hidden, False))
        experts = {(count, *sorted((parts * rows // count, hidden))) for parts in (1, 2)}
    return linear, experts


def listing(config, folder, status=0):
    (folder / "config.json").write_text(json.dumps(config))
    return run(BUILD / "tests/c/list_layers", folder / "config.json", status=status)


def lines_of(text):
    """For each operation, its (N, K, groups, has a bias)."""
    found = collections.defaultdict(set)
    for operation, n, k, groups, rest in re.findall(
        r"^(\S+).* --n (\d+) --k (\d+)(?: --groups (\d+))?(.*)", text, re.M
    ):
        found[operation].add((int(n), int(k), int(groups or 1), "--bias" in rest))
    return found


def check(model, folder):
    config = json.loads(model.config.to_json_string())
    text, (linear, experts) = listing(config, folder), matrices_of(model)
    lines = lines_of(text)
    for operation in "segment-gemm", "contiguous-gemm", "masked-gemm":
        assert {(groups, *sorted((n, k))) for n, k, groups, _ in lines[operation]} == experts
    listed = {(n * groups, k, bias) for n, k, groups, bias in lines["gemm"]}
    listed |= {(n, k, False) for n, k, *_ in lines["hc-prenorm"]}
    assert "is not known" not in text
    assert text.startswith("# ") == bool(linear - listed), (text.splitlines()[0], linear - listed)
    return config, text, linear, listed


@pytest.mark.parametrize("name", sorted({*architectures.FOLDERS, *DENSE} - {*REFUSED}))
def test_every_architecture(name, tmp_path):
    config, text, linear, listed = check(on_meta(name, with_biases=False), tmp_path)
    hidden, real = config.get("hidden_size") or config["d_model"], {(n, k) for n, k, _ in linear}
    parts = {0} | {n for n, k in real if k == hidden}
    fused = {(a + b + c, hidden) for a in parts for b in parts for c in parts}
    others = {(config["vocab_size"], hidden), (hidden, 2 * hidden)}  # The model may lack its head, or its draft layer.
    assert {(n, k) for n, k, _ in listed} <= real | fused | others | APART.get(name, set())

    # Files from older releases, and nested configurations, leave out keys that have their usual values.
    for key in filter(re.compile("size|dim|head|expert|rank|bias").search, config):
        less = listing({name: value for name, value in config.items() if name != key}, tmp_path, None)
        is_refused, has_new_note = not less.endswith("\n"), less.startswith("# ") and less.split("\n")[0] not in text
        is_whole = {line for line in text.splitlines() if line[0] != "#"} <= set(less.splitlines())
        assert is_whole or is_refused or has_new_note, key


@pytest.mark.parametrize("name", ["llama", "deepseek_v2", "ernie4_5_moe", "glm4_moe", "phimoe", "qwen3_next"])
def test_biases(name, tmp_path):
    _, _, linear, listed = check(on_meta(name, with_biases=True), tmp_path)
    assert {(n, k) for n, k, bias in listed if bias and (n, k, False) in linear} <= {(n, k) for n, k, b in linear if b}
    assert any(bias for *_, bias in linear)


@pytest.mark.parametrize("name", REFUSED)
def test_other_kinds_of_model_are_refused(name, tmp_path):
    config = architectures.class_in(name).config_class().to_dict()
    assert "whose layers are not understood" in listing(config, tmp_path, status=1)


@pytest.mark.parametrize("name", ["llama4", "qwen3_omni_moe", "qwen3_vl_moe", "kimi_k25"])
def test_a_language_model_inside_another(name, tmp_path):
    config = transformers.CONFIG_MAPPING[name]()
    note, *lines = listing(json.loads(config.to_json_string()), tmp_path).splitlines()
    assert 'it leaves out "vision_config"' in note
    assert lines == listing(json.loads(config.get_text_config().to_json_string()), tmp_path).splitlines()


SMALL = {"hidden_size": 512, "num_attention_heads": 4, "num_experts": 6, "moe_intermediate_size": 384}
HALF = {"gemm", "segment-gemm", "moe --b-type bf16"}
BLOCKS = {"fp8-gemm", "fp8-offsets", "moe --b-type e4m3"}
ROWS = {f"{operation} --b-scale-rows 1" for operation in BLOCKS}


def in_format(name):
    return {f"fp8-gemm --b-format e4m3/{name} --a-type bf16", f"moe --b-format e4m3/{name}"}


CHANNELS = ROWS | in_format("channel/fp32")
TENSORS = CHANNELS | in_format("tensor") | {"gemm --a-type e4m3"}
BY_64, BY_32, MXFP8 = map(in_format, ("64x64/fp32", "32x32/fp32", "1x32/uint8"))
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(*groups, targets=("Linear",), **more):
    weights = [{"targets": targets, "weights": {"num_bits": 8, "type": "float"} | group} for group in groups]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(weights)), **more}


@pytest.mark.parametrize(
    ("scheme", "forms", "is_noted"),
    [
        (None, HALF, False),
        (FP8, BLOCKS, False),
        (FP8 | {"modules_to_not_convert": ["lm_head", "model.layers.3.mlp.gate"]}, BLOCKS, False),
        (FP8 | {"modules_to_not_convert": ["model.layers.0.self_attn.o_proj"]}, BLOCKS | {"gemm"}, False),
        (FP8 | {"ignored_layers": ["model.layers.0"]}, BLOCKS | HALF, False),
        (FP8 | {"weight_block_size": [64, 64]}, BY_64, False),
        (FP8 | {"weight_block_size": [32, 32]}, BY_32, False),
        (FP8 | {"weight_block_size": [64, 128]}, HALF, True),
        ({"quant_method": "mxfp8"}, MXFP8, False),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, MXFP8, False),
        (compressed({"strategy": "group", "group_size": 32}), MXFP8, False),
        ({"quant_method": "fp8"}, BLOCKS | TENSORS, False),
        (compressed({"strategy": "block", "block_structure": [128, 128]}, ignore=["re:.*gate$"]), BLOCKS, False),
        (compressed({"strategy": "channel"}), CHANNELS, False),
        (compressed({"strategy": "group", "group_size": 128}), ROWS, False),
        (compressed({"strategy": "tensor"}), TENSORS, False),
        (compressed({"strategy": "channel"}, targets=["re:.*experts.*"]), CHANNELS | HALF, False),
        (compressed({"strategy": "channel"}, {"num_bits": 4}), CHANNELS | HALF, True),
        (compressed({"strategy": "channel", "type": "int"}), HALF, True),
        ({"quant_method": "fbgemm_fp8"}, CHANNELS, False),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, TENSORS, False),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, HALF, True),
        ({"global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}}, CHANNELS, False),
        ({"quant_method": "gptq", "bits": 8}, HALF, True),
        ({"quant_method": "awq", "group_size": 16}, HALF, True),
        ("awq", HALF, True),
    ],
)
def test_forms_of_weights(scheme, forms, is_noted, tmp_path):
    text = listing({"quantization_config": scheme, "text_config": SMALL}, tmp_path)
    layers = r"^(.*) --n (?:1536 --k 512|768 --k 512 --groups 6|384 --k 512 --groups 6)$"
    assert set(re.findall(layers, text, re.M)) & (HALF | BLOCKS | TENSORS | BY_64 | BY_32 | MXFP8) == forms
    assert ("no kernel reads" in text) == is_noted
    assert "\ngemm --n 6 --k 512\n" in text


SERVE = """
import functools, sys, torch, warpmill
rows, depth, half, kind = int(sys.argv[1]), int(sys.argv[2]), getattr(torch, sys.argv[3]), getattr(torch, sys.argv[4])
def weights(*shape):
    scales = torch.empty(*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // depth), dtype=kind)
    return torch.empty(shape, dtype=torch.float8_e4m3fn), scales
w, w1, w2, calls = weights(1536, 512), weights(6, 768, 512), weights(6, 512, 384), []
for m in 1, 16, 17, 300, 5000:
    x, ids = torch.empty(m, 512, dtype=half), torch.empty(m, 2, dtype=torch.int32)
    calls += functools.partial(warpmill.linear, x, w), functools.partial(warpmill.moe, x, w1, w2, ids, ids.float())
assert warpmill.prepare_calls(calls, arch="sm_90a") > 8
"""


@pytest.mark.parametrize(
    ("scheme", "served"),
    [
        (compressed({"strategy": "channel"}), "1 4096 bfloat16 float32"),
        (FP8 | {"weight_block_size": [32, 32]}, "32 32 float16 float32"),
        ({"quant_method": "mxfp8"}, "1 32 bfloat16 uint8"),
    ],
)
def test_a_models_bundle_has_the_kernels_of_its_checkpoints_format(scheme, served, tmp_path):
    config = SMALL | {"quantization_config": scheme, "dtype": served.split()[2]}
    cache = {"WARPMILL_CACHE_DIR": tmp_path / "cache"}
    (tmp_path / "shapes").write_text("\n".join(re.findall(".*--b-format.*", listing(config, tmp_path))))
    run(
        BUILD / "warpmill",
        "bundle",
        tmp_path / "shapes",
        "--arch=sm_90a",
        "--out",
        tmp_path / "bundle",
        **cache,
        **MOCK_COMPILER,
    )
    without_compiler = {"WARPMILL_BUNDLES": tmp_path / "bundle", "WARPMILL_NVRTC": os.devnull}
    run(sys.executable, "-c", SERVE, *served.split(), WARPMILL_CACHE_DIR=tmp_path / "empty", **without_compiler)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "segment-gemm --n 768 --k 512 --groups 6 --index-type int64\n"),
        ({"quantization_config": FP8}, "fp8-offsets --n 512 --k 384 --groups 6 --index-type int64\n"),
        ({"quantization_config": FP8, "attention_bias": True}, "fp8-gemm --a-type bf16 --n 1536 --k 512 --bias\n"),
        ({"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}, "fp8-gemm --power-of-two-scales --n 512"),
        ({"num_experts": [6, 6], "num_shared_expert": [3, 3]}, "gemm --n 512 --k 1152\n"),
        ({"global_head_dim": 256, "num_global_key_value_heads": 1}, "gemm --n 256 --k 512\n"),
        ({"attention_other_setting": {"num_attention_heads": 6, "head_dim": 32}}, "gemm --n 512 --k 192\n"),
        ({"linear_attn_config": {"num_heads": 5, "head_dim": 32}}, "gemm --n 160 --k 32\n"),
        ({"model_type": "new"}, 'model_type "new" is not known'),
        ({"num_local_experts": 8}, '"num_local_experts" was not understood'),
        ({"gate_lora_rank": 8}, '"gate_lora_rank" was not understood'),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, '"intermediate_size" was not understood'),
        ({"layer_types": ["mamba"]}, "it leaves out linear attention"),
        ({"torch_dtype": "float32"}, 'dtype is "float32"'),
        ({"expert_dtype": "fp6"}, 'expert_dtype is "fp6"'),
    ],
)
def test_other_keys(keys, words, tmp_path):
    assert words in listing(SMALL | keys, tmp_path)
