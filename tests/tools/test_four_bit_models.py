"""What is listed for a model with 4-bit or INT8 weights, and that its bundle has the kernels of the real calls."""

import json
import os
import re
import sys

import pytest
from programs import BUILD, MOCK_COMPILER, run

# No two parts have the same first matrix.
MODEL = {"hidden_size": 512, "num_attention_heads": 4, "vocab_size": 1000, "intermediate_size": 640}
MODEL |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "n_shared_experts": 3}
PARTS = {"attention": "1536 --k 512", "dense": "1280 --k 512", "shared": "2304 --k 512", "head": "1000 --k 512"}
PARTS["experts"] = "384 --k 512 --groups 8"
BLOCKS = "attention dense shared experts"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ, NVFP4 = {"quant_method": "gptq", "bits": 4, "group_size": 128}, {"quant_algo": "NVFP4", "ignore": ["lm_head"]}
ONLY_EXPERTS = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]


def compressed(ignore=("lm_head",), targets=("Linear",), **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True} | weights
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


def w8a8(**inputs):
    scheme = compressed(num_bits=8, strategy="channel")
    scheme["config_groups"]["group_0"]["input_activations"] = {
        "num_bits": 8,
        "type": "int",
        "strategy": "token",
    } | inputs
    return scheme


def listing(config, folder, status=0, *tp_and_ep):
    (folder / "config.json").write_text(json.dumps(config))
    return run(BUILD / "tests/c/list_layers", folder / "config.json", *tp_and_ep, status=status)


def test_a_precision_reaches_the_layers_in_mxfp4(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL | {"quantization_config": {"quant_method": "mxfp4"}}))
    plain, listed = (
        run(BUILD / "warpmill", "bundle", tmp_path, "--dry-run", *more) for more in ((), ["--precision=fp8"])
    )
    assert "--b-format mxfp4 " in plain
    assert listed.split("#")[0] == plain.split("#")[0].replace("mxfp4 ", "mxfp4-fp8 --precision fp8 ")


@pytest.mark.parametrize(
    ("scheme", "formats", "packed", "half"),
    [
        ({"quant_method": "mxfp4"}, "mxfp4", "experts", "attention dense shared"),
        (FP8 | {"expert_dtype": "fp4"}, "mxfp4", "experts", ""),
        (compressed(), "int4/1x32/bf16", BLOCKS, ""),
        (compressed(()), "int4/1x32/bf16", f"{BLOCKS} head", ""),
        (compressed(ONLY_EXPERTS), "int4/1x32/bf16", "experts", "attention dense shared"),
        (compressed(["lm_head", "model.layers.0.self_attn"]), "int4/1x32/bf16", BLOCKS, "attention dense shared"),
        (compressed(targets=[r"re:.*mlp\.experts\..*"]), "int4/1x32/bf16", "experts", BLOCKS),
        (compressed(group_size=192, symmetric=False, actorder="weight"), "uint4/1x64/bf16", BLOCKS, ""),
        (compressed(strategy="channel", scale_dtype="torch.float32"), "int4/1x128/bf16 int4/1x128/fp32", BLOCKS, ""),
        (compressed(type="float"), "mxfp4", BLOCKS, ""),
        (compressed(type="float", strategy="tensor_group", group_size=16), "nvfp4", BLOCKS, ""),
        (w8a8(), "int8/channel/fp32", BLOCKS, ""),
        (NVFP4, "nvfp4", BLOCKS, ""),
        (NVFP4 | {"ignore": ["*.self_attn*", "lm_head"]}, "nvfp4", "dense shared experts", "attention dense shared"),
        (
            {"quant_method": "awq", "modules_to_not_convert": ["mlp.gate"]},
            "uint4/1x128/bf16 uint4/1x128/fp16",
            BLOCKS,
            "",
        ),
        (GPTQ | {"lm_head": True}, "int4/1x128/bf16 int4/1x128/fp16", f"{BLOCKS} head", ""),
        (GPTQ | {"sym": False, "group_size": -1, "desc_act": True}, "uint4/1x128/bf16 uint4/1x128/fp16", BLOCKS, ""),
        (
            GPTQ | {"dynamic": {"-:.*self_attn.*": {}, "+:.*down_proj": {"group_size": 32}}},
            "int4/1x32/bf16 int4/1x32/fp16 int4/1x128/bf16 int4/1x128/fp16",
            "dense shared experts",
            "attention dense shared",
        ),
    ],
)
def test_formats_and_the_parts_that_have_them(scheme, formats, packed, half, tmp_path):
    text = listing(MODEL | {"quantization_config": scheme}, tmp_path)
    assert "#" not in text
    for part, sizes in PARTS.items():
        found = re.findall(rf"^(?:linear|moe) --b-format (\S+) --n {sizes}", text, re.M)
        assert set(found) == set(formats.split() if part in packed else ()), part
        assert bool(re.search(rf"^(gemm|moe --b-type bf16) --n {sizes}$", text, re.M)) == (part in f"{half} head"), part
    assert "moe --b-type e4m3" not in text


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        (GPTQ | {"desc_act": True}, "desc_act is true"),
        (GPTQ | {"dynamic": {".*": {"desc_act": True}}}, "desc_act is true"),
        (compressed(actorder="group"), 'actorder is "group"'),
    ],
)
def test_act_order_is_refused(scheme, words, tmp_path):
    assert f"{words}: no kernel reads act-order" in listing(MODEL | {"quantization_config": scheme}, tmp_path, 1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "--groups 8 --top-k 2 --activation gelu-tanh\n"),
        ({"hidden_act": "situ"}, 'it leaves out the quantised experts, as moe lacks the activation "situ"'),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "relu2"}, "--top-k 2 --activation relu2 --gate none\n"),
        ({"attention_bias": True}, "linear --b-format nvfp4 --n 1536 --k 512 --bias\n"),
        ({"model_type": "deepseek_v4", "quantization_config": FP8}, "moe --b-format mxfp4 --n 384"),
        ({"expert_dtype": "fp4", "quantization_config": FP8 | {"moe_quant_algo": "NVFP4"}}, "moe --b-format nvfp4"),
        ({"quantization_config": w8a8(symmetric=False)}, "so they are listed in 16 bits"),
        ({"quantization_config": GPTQ | {"dynamic": {"x": {"bits": 8}}}}, 'no kernel reads the weights of "x"'),
    ],
)
def test_other_keys(keys, words, tmp_path):
    assert words in listing(MODEL | {"quantization_config": NVFP4} | keys, tmp_path)


GROUPED = {"n_group": 4, "topk_group": 2, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
SERVED = [
    (
        MODEL | {"model_type": "gpt_oss", "intermediate_size": 352, "quantization_config": {"quant_method": "mxfp4"}},
        2,
        1,
    ),
    (MODEL | GROUPED | {"quantization_config": compressed(ONLY_EXPERTS)}, 1, 2),
    (MODEL | {"dtype": "float16", "attention_bias": True, "quantization_config": {"quant_method": "awq"}}, 2, 1),
]
SERVE = """
import functools, pytest, torch, four_bit, warpmill
def weights(name, *shape):
    return four_bit.drawn(torch.Generator(), name, *shape).pack()
def serve(kind, w1, w2, dense=None, routing={}, **form):
    calls = []
    for m in 1, 2, 16, 17, 300, 5000:
        x, ids = torch.empty(m, 512, dtype=kind), torch.empty(m, 2, dtype=torch.int64)
        layer = functools.partial(functools.partial, warpmill.moe, x, w1, w2, **form)
        calls += layer(ids, ids.float()), layer(ids, ids.to(kind))
        calls.append(layer(logits=x.new_empty(m, 8), top_k=2, renormalize=True, **routing))
        calls += [functools.partial(warpmill.linear, x, dense, bias) for bias in (None, x.new_empty(768)) if dense]
    assert warpmill.prepare_calls(calls, arch="sm_90a") > 6
for kind in torch.bfloat16, torch.float32:
    biases = {"bias1": torch.empty(8, 384, dtype=kind), "bias2": torch.empty(8, 512, dtype=kind)}
    serve(torch.bfloat16, weights("mxfp4", 8, 384, 512), weights("mxfp4", 8, 512, 192), interleaved=True, **biases)
routing = {"score": "sigmoid", "ranking_bias": torch.empty(8), "groups": 4, "top_groups": 2}
w1, w2 = weights("int4_32", 4, 768, 512), weights("int4_32", 4, 512, 384)
serve(torch.bfloat16, w1, w2, routing=routing, expert_map=torch.empty(8, dtype=torch.int32))
four_bit.FOUR_BIT["cut"] = "int4", 64, torch.float16, True
awq = functools.partial(weights, "int4_128_zeros_fp16")
serve(torch.float16, awq(8, 384, 512), weights("cut", 8, 512, 192), awq(768, 512))
with pytest.raises(RuntimeError, match="NVRTC"):
    serve(torch.bfloat16, w1, w2, routing=routing, expert_map=torch.empty(8, dtype=torch.int32), activation="gelu")
"""


def test_a_models_bundle_serves_with_no_compiler(tmp_path):
    """The first and the last are cut through a group."""
    listed = "".join(listing(config, tmp_path, 0, tp, ep) for config, tp, ep in SERVED)
    (tmp_path / "shapes").write_text(
        "\n".join(re.findall("^(?!.*logits fp32)(?:moe|linear) --b-format.*", listed, re.M))
    )
    bundle, environment = tmp_path / "bundle", {"WARPMILL_CACHE_DIR": tmp_path / "cache", **MOCK_COMPILER}
    run(BUILD / "warpmill", "bundle", tmp_path / "shapes", "--arch=sm_90a", "--out", bundle, **environment)
    assert re.search(r"^kernel pack[-_]", (bundle / "manifest.txt").read_text(), re.M)
    assert "moe-masked --b-format int4/1x32/bf16 --n 384 --k 512 --groups 4\n" in listed
    assert "moe --b-format mxfp4 --n 160 --k 512" in listed
    without_compiler = {"WARPMILL_BUNDLES": bundle, "WARPMILL_NVRTC": os.devnull}
    run(
        sys.executable,
        "-c",
        SERVE,
        PYTHONPATH=":".join(sys.path),
        WARPMILL_CACHE_DIR=tmp_path / "empty",
        **without_compiler,
    )
