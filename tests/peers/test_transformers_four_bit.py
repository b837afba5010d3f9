"""4-bit checkpoints in transformers, against FP32 on their decoded weights."""

import copy
import functools
import json
import pickle
import re

import pytest
import torch
import transformers
from architectures import run
from four_bit import decoded, drawn
from oracle import BF16, FP16
from safetensors.torch import load_file, save_file
from test_transformers_experts import assert_model_near, assert_near, encoded, likeness, lively, load
from transformers.integrations import finegrained_fp8

import warpmill
from warpmill import checkpoints
from warpmill.engines.transformers import _experts, _model
from warpmill.nn import _packed

pytestmark = pytest.mark.filterwarnings("error:Warpmill")
MATRICES = r"(_proj|\.w[123])\.weight$"


def compressed(form, group_size, kind="int", **more):
    weights = {"num_bits": 4, "type": kind, "group_size": group_size, "strategy": "group" if group_size else "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    described = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
    return described | {"format": form + "pack-quantized", "config_groups": groups} | more


def divided(w):
    divisor = 1 / w.global_scale[:1] * 1.0000001
    return checkpoints.to_compressed_tensors(w._replace(global_scale=1 / divisor), weight_global_scale=divisor) | {
        "input_global_scale": torch.rand(1)
    }


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
INT4, WRITE = compressed("", 32), checkpoints.to_compressed_tensors
# The architecture, the weights, their writer and the quantization_config.
CASES = {
    "gpt_oss": ("gpt_oss", "mxfp4", checkpoints.to_gpt_oss, {"quant_method": "mxfp4"}),
    "deepseek_v4": (
        "deepseek_v4",
        "mxfp4",
        checkpoints.to_deepseek_v4,
        {"quant_method": "fp8", "scale_fmt": "ue8m0"},
    ),
    "int4": ("deepseek_v3", "int4_32", WRITE, INT4),
    "int4_zeros": ("mixtral", "int4_64_zeros", WRITE, compressed("", 64)),
    "mxfp4": ("nemotron_h", "mxfp4", WRITE, compressed("mxfp4-", 32, "float")),
    "nvfp4": ("qwen3_moe", "nvfp4", divided, compressed("nvfp4-", 16, "float")),
    "modelopt": ("mixtral", "nvfp4", checkpoints.to_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "awq": ("qwen3_moe", "int4_128_zeros_fp16", checkpoints.to_awq, AWQ),
    "gptq": ("qwen2_moe", "int4_32_zeros_fp16", checkpoints.to_gptq, GPTQ),
}


@pytest.fixture(autouse=True)
def _inference_with_no_download(monkeypatch):
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", None)
    with torch.no_grad():
        yield


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A checkpoint's folder, configuration and tensors, and a model with its very values in FP32."""

    @functools.cache
    def make(case):
        architecture, name, writer, described = CASES[case]
        folder, random, narrow = tmp_path_factory.mktemp(case), torch.Generator().manual_seed(0), {}
        plain = lively(architecture, **{"qwen3_moe": {"moe_intermediate_size": 160}}.get(architecture, {}))
        plain.save_pretrained(folder)
        wide = load_file(folder / "model.safetensors")
        four = {"gpt_oss": "_proj$", "deepseek_v4": r"\.experts.*weight$"}.get(case, MATRICES)
        for key in [key for key in wide if re.search(four, key)]:
            turned = torch.Tensor.mT.__get__ if case == "gpt_oss" else torch.detach
            w = drawn(random, name, *turned(wide[key]).shape, size=2.0 ** (-3 if "experts" in key else -8) / 4)
            if w.format == "nvfp4":
                w = w._replace(global_scale=w.global_scale[:1] * (0.5 + torch.rand(1, generator=random)))
            if w.zeros is not None:
                w = w._replace(zeros=w.zeros.clamp(min=1))
            stem = key + "_" if case == "gpt_oss" else key.removesuffix("weight")
            narrow |= {key: None} | {stem + part: tensor for part, tensor in writer(w).items()}
            wide[key] = turned(decoded(w).float()).contiguous()
        if case == "deepseek_v4":
            for key in [key for key in wide if re.search(r"attn\.wo_b\.weight|shared_experts", key)]:
                narrow[key], scale, wide[key] = encoded(wide[key], (128, 128))
                narrow[key.removesuffix("weight") + "scale"] = scale.to(torch.float8_e8m0fnu)
            linears = [path for path, module in plain.named_modules() if isinstance(module, torch.nn.Linear)]
            described = described | {"modules_to_not_convert": [p for p in linears if not re.search("o_b|shared", p)]}
        save_file(wide, folder / "model.safetensors")
        plain = type(plain).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        wide = {key: value.to(BF16) if value.is_floating_point() else value for key, value in wide.items()}
        tensors = {key: value for key, value in (wide | narrow).items() if value is not None}
        config = json.loads((folder / "config.json").read_text()) | {"quantization_config": described}
        config |= {"expert_dtype": "fp4"} if case == "deepseek_v4" else {}
        return write(folder, config, tensors), config, tensors, plain, [key for key in narrow if key in tensors]

    return make


def is_same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b)))


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_runs_and_is_saved_as_it_came(device, case, made, tmp_path):
    if case == "deepseek_v4":
        pytest.importorskip(
            "transformers", "5.27"
        )  # In 5.17 its norms give FP32 to layers in BF16, with or without us.
    folder, config, tensors, plain, narrow = made(case)
    dtype = FP16 if case in ("awq", "gptq") else BF16
    model = load(plain, folder, device, dtype)
    assert assert_model_near(model, plain, device, 0.05 if case == "deepseek_v4" else 0.02, dtype) == {1}
    linears = {path: each for path, each in model.named_modules() if isinstance(each, _packed.PackedLinear)}
    assert bool(linears) == (case not in ("gpt_oss", "deepseek_v4"))
    for path, layer in linears.items():
        x = torch.randn(3, layer.in_features).to(dtype)
        assert_near(layer(x.to(device)), plain.get_submodule(path)(x.float()), 0.005)
    assert not any(p.dim() == 3 and "experts" in path for path, p in model.named_parameters())
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == tensors.keys()
    assert all(is_same(saved[key], tensors[key]) for key in narrow)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert case == "deepseek_v4" or described == config["quantization_config"]
    assert torch.equal(run(load(plain, tmp_path, device, dtype)), run(model))


@pytest.mark.parametrize("case", ["gpt_oss", "nvfp4"])
def test_it_is_still_a_module(device, case, made):
    folder, _, _, plain, _ = made(case)
    model = load(plain, folder, device)
    before, state = run(model), model.state_dict()
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model).model.layers[0].mlp)).to(FP16)
    assert twin.experts.down_proj.dtype == FP16
    ours = {key: value for key, value in twin.state_dict().items() if "experts" in key and "bias" not in key}
    assert all(is_same(value, state["model.layers.0.mlp." + key]) for key, value in ours.items())

    weight, key = (
        model.model.layers[0].mlp.experts.down_proj,
        "model.layers.0.mlp." + next(k for k in ours if "down" in k),
    )
    address, report = weight.bytes.data_ptr(), model.load_state_dict({key: state[key] ^ 0x88}, strict=False)
    assert {*report.missing_keys} == state.keys() - {key}
    assert not torch.equal(run(model), before)
    model.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"experts\.down_proj: .* has shape"):
        model.load_state_dict(state | {key: state[key][1:]})
    assert torch.equal(run(model), before)
    assert weight.bytes.data_ptr() == address

    assert model.generate(torch.full((2, 5), 7, device=device), max_new_tokens=2, min_new_tokens=2).shape == (2, 7)
    with pytest.raises(NotImplementedError, match="or 4-bit weights"):
        warpmill.nn.convert(model)
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="'eager' cannot run them"):
        run(model)


def test_compiled_from_the_first_call(made):
    torch.compiler.reset()
    folder, _, _, plain, _ = made("int4")
    block, x = load(plain, folder, "cpu").model.layers[1].mlp, torch.randn(1, 7, 128).to(BF16)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


def test_loading_prepares_every_call(made, monkeypatch):
    (folder, _, _, plain, _), prepared, called = made("gptq"), set(), set()

    def noting(function):
        return lambda *args, **kwargs: called.add(likeness(function, *args, **kwargs)) or function(*args, **kwargs)

    def prepare(calls, progress):
        prepared.update(likeness(call.func, *call.args, **call.keywords) for call in calls)

    for name, value in {"_DEVICES_WITH_KERNELS": ("cpu",), "_TOKENS": (24,), "_CHOICES": (48,)}.items():
        monkeypatch.setattr(_model, name, value)
    monkeypatch.setattr(warpmill, "prepare_calls", prepare)
    monkeypatch.setattr(_experts, "moe", noting(warpmill.moe))
    monkeypatch.setattr(_packed, "linear", noting(warpmill.linear))
    run(load(plain, folder, "cpu"))
    assert len(called) >= 3
    assert called <= prepared


Q, EXPERT = "model.layers.0.self_attn.q_proj.", "model.layers.0.mlp.experts.1.up_proj."
FAULTS = {
    r"q_proj.weight: g_idx .* act-order": lambda t: t | {Q + "g_idx": t[Q + "g_idx"].flip(0)},
    "also has pre_quant_scale": lambda t: t | {Q + "pre_quant_scale": torch.ones(128)},
    "act.scales with no qweight": lambda t: t | {"model.layers.0.mlp.act.scales": torch.ones(128)},
    "it has a bias": lambda t: t | {EXPERT + "bias": torch.ones(128)},
    "missing, or not quantised": lambda t: {key: value for key, value in t.items() if EXPERT not in key},
    "no such weight": lambda t: t | {"other.qweight": t[Q + "qweight"].clone()},
    "no plain linear layer": lambda t: {"model.embed_tokens.qweight": t[Q + "qweight"]},
    "the model's is": lambda t: (
        t | {Q + n: t[Q + n][:, : 8 if n == "qzeros" else 64] for n in ("qweight", "qzeros", "scales")}
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_tensors_that_are_not_understood(words, made, tmp_path):
    _, config, tensors, plain, _ = made("gptq")
    with pytest.raises((NotImplementedError, ValueError), match=words):
        load(plain, write(tmp_path, config, FAULTS[words](tensors)), "cpu")


def test_a_gate_or_a_type_that_we_lack(made, tmp_path):
    folder, config, tensors, plain, _ = made("gptq")
    with pytest.raises(ValueError, match=r"dtype is torch\.float32"):
        load(plain, folder, "cpu", torch.float32)
    with pytest.raises(NotImplementedError, match="lacks their activation"):
        load(plain, write(tmp_path, config | {"hidden_act": "mish"}, tensors), "cpu")


def test_device_maps(made):
    """Transformers shows a map to the quantiser. It needs accelerate to load with one."""
    folder, _, _, plain, _ = made("deepseek_v4")
    quantizer = load(plain, folder, "cpu").hf_quantizer
    quantizer.validate_environment(device_map={"model": 0, "lm_head": 1})
    assert not quantizer.quantization_config.dequantize
    with pytest.raises(NotImplementedError, match="offloads"):
        quantizer.validate_environment(device_map={"model": 0, "lm_head": "cpu"})


def test_zero_points_that_are_missing(made, tmp_path):
    _, config, tensors, plain, _ = made("int4")
    config = copy.deepcopy(config)
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["symmetric"] = False
    with pytest.raises(NotImplementedError, match="with no weight_zero_point"):
        load(plain, write(tmp_path, config, tensors), "cpu")


LEFT = {
    "act-order": GPTQ | {"desc_act": True},
    "bits is 8": GPTQ | {"bits": 8},
    "checkpoint_format is 'marlin'": GPTQ | {"checkpoint_format": "marlin"},
    "version is 'gemv'": AWQ | {"version": "gemv"},
    "group_size is 16": compressed("", 16),
    "transform_config is set": INT4 | {"transform_config": {"config_groups": {}}},
    "quant_algo is 'NVFP4_AWQ'": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"},
}


@pytest.mark.parametrize("words", LEFT)
def test_settings_that_are_not_understood(words, made, tmp_path):
    """Here the warning is an error."""
    _, config, _, plain, _ = made("gptq")
    with pytest.raises(UserWarning, match=f"leaves the quantised weights to transformers, since .*{words}"):
        load(plain, write(tmp_path, config | {"quantization_config": LEFT[words]}, {}), "cpu")


def test_transformers_decodes_it_when_asked(made):
    folder, _, _, plain, _ = made("gpt_oss")
    how = {"dtype": BF16, "quantization_config": transformers.Mxfp4Config(dequantize=True)}
    with pytest.warns(UserWarning, match="a quantization_config was passed"):
        model = type(plain).from_pretrained(folder, experts_implementation="warpmill", **how)
    assert torch.equal(*(each.model.layers[0].mlp.experts.down_proj.float() for each in (model, plain)))
