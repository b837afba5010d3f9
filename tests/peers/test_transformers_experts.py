"""`experts_implementation="warpmill"`, on checkpoints that transformers saves and loads, against FP32."""

import copy
import inspect
import json
import sys
import warnings

import pytest
import torch
import transformers
from architectures import FOLDERS, build, run
from oracle import BF16, E4M3, FP16
from programs import run as run_program
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import warpmill
from warpmill.engines.transformers import _experts, _fp8, _model

LEFT = {"ergo": "has_post_expert_norm", "muse_spark": "has_post_expert_norm"}
LEFT |= dict.fromkeys(["inkling2", "inkling2_loop"], "soft cap")
pytestmark = pytest.mark.filterwarnings("error:Warpmill")


@pytest.fixture(autouse=True)
def _inference_with_no_download(monkeypatch):
    """The first keeps FP8 where there is no GPU."""

    def refuse(*args, **kwargs):
        raise ImportError("a kernel would be downloaded")

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(finegrained_fp8, "load_finegrained_fp8_kernel", refuse)
    monkeypatch.setattr(finegrained_fp8, "is_deepgemm_loadable", lambda *args, **kwargs: False)
    with torch.no_grad():
        yield


class Counter(TorchFunctionMode):
    layers = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.layers += str(function) == "warpmill.moe.default"
        return function(*args, **kwargs or {})


def experts_of(model):
    return {path: module for path, module in model.named_modules() if hasattr(module, "is_concatenated")}


def lively(folder, **changes):
    """With biases that are not zero, and gates that reach their limits."""
    model = build(folder, **changes)
    model.set_experts_implementation("eager")
    for module in experts_of(model).values():
        for name, weight in module.named_parameters(recurse=False):
            weight.copy_(weight.normal_(std=0.02 if "down" in name else 0.4).to(BF16))
    return model


def inputs_for(module, device="cpu", dtype=BF16):
    random, weight = torch.Generator().manual_seed(0), module.down_proj
    x = torch.randn(19, weight.shape[2 if module.is_transposed else 1], generator=random).to(BF16)
    shares, ids = torch.rand(19, len(weight), generator=random).to(BF16).topk(2)
    return x.to(device, dtype), ids.to(device), shares.to(device, dtype)


def assert_near(result, wanted, bound):
    assert result.shape == wanted.shape
    assert ((result.float().cpu() - wanted).norm(dim=-1) <= bound * wanted.norm(dim=-1)).all()


def assert_experts_near(ours, plain, bound, device="cpu", dtype=BF16):
    """Returns how often `moe` ran."""
    with Counter() as counter:
        result = ours(*inputs_for(plain, device, dtype))
    assert result.dtype == dtype
    assert_near(result, plain(*inputs_for(plain, dtype=torch.float32)), bound)
    return counter.layers


def on_us(plain, dtype=BF16):
    ours = copy.deepcopy(plain).to(dtype)
    ours.config._experts_implementation = "warpmill"
    return ours


def one_layer(folder="qwen3_moe", **changes):
    return next(iter(experts_of(lively(folder, **changes)).values()))


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_architecture_is_run_or_named(folder):
    modules = experts_of(lively(folder))
    if not modules:
        pytest.skip("its experts take no implementation")
    for plain in modules.values():
        if folder in LEFT:
            with pytest.warns(UserWarning, match=LEFT[folder]):
                assert not assert_experts_near(on_us(plain), plain, 0.03)
        else:
            assert assert_experts_near(on_us(plain), plain, 0.02) == 1


def load(plain, folder, device, dtype=BF16):
    model, report = type(plain).from_pretrained(
        folder, dtype=dtype, experts_implementation="warpmill", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.to(device)


def assert_model_near(model, plain, device, bound, dtype=BF16):
    """Returns how often `moe` ran for each module of experts."""
    runs = {assert_experts_near(model.get_submodule(p), m, bound, device, dtype) for p, m in experts_of(plain).items()}
    # A token that rounding sends to another expert changes much, so this is the middle token's.
    assert torch.cosine_similarity(run(model).cpu(), run(plain), -1).median() > 1 - 4 * bound**2
    return runs


@pytest.mark.parametrize(
    ("folder", "dtype"),
    [*((name, BF16) for name in ("qwen3_moe", "deepseek_v3", "gpt_oss", "nemotron_h", "gemma4")), ("mixtral", FP16)],
    ids=str,
)
def test_a_wide_checkpoint(device, folder, dtype, tmp_path):
    plain = lively(folder)
    plain.save_pretrained(tmp_path)
    model = load(plain, tmp_path, device, dtype)
    assert assert_model_near(model, plain, device, 0.02, dtype) == {1}
    assert model.generate(torch.full((2, 5), 7, device=device), max_new_tokens=3, min_new_tokens=3).shape == (2, 8)


def encoded(weight, block):
    """Codes, their scales, and the values that those stand for. Neighbouring scales differ, so a wrong one shows."""
    rows, cols = block or weight.shape
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % cols, 0, -len(weight) % rows))
    peaks = padded.unflatten(1, (-1, cols)).unflatten(0, (-1, rows)).abs().amax((1, 3))
    scale = (peaks / 448).log2().ceil().add(torch.randint(3, peaks.shape)).exp2()
    each = scale.repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(E4M3)
    return codes, scale if block else scale.reshape(()), codes.float() * each


def in_fp8(folder, path, device, block=(128, 128), described=(), **changes):
    """A checkpoint with each matrix quantised alone, as loaded by us; and its very values in FP32."""
    plain, described = lively(folder, hidden_size=256, **changes), dict(described)
    plain.save_pretrained(path)
    wide, narrow = load_file(path / "model.safetensors"), {}
    for key in [key for key in wide if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        narrow[key], narrow[key + "_scale_inv"], wide[key] = encoded(wide[key], block)
        if described.get("scale_fmt") == "ue8m0":
            narrow[key + "_scale_inv"] = narrow[key + "_scale_inv"].to(torch.float8_e8m0fnu)
    save_file(wide, path / "model.safetensors")
    plain = type(plain).from_pretrained(path, dtype=torch.float32, experts_implementation="eager")
    save_file({key: value.to(BF16) for key, value in wide.items()} | narrow, path / "model.safetensors")
    linears = [name for name, module in plain.named_modules() if type(module) is torch.nn.Linear]
    kept = [name for name in linears if not name.endswith("_proj")]
    described |= {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": kept}
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": described}
    (path / "config.json").write_text(json.dumps(config))
    model = load(plain, path, device)
    assert all(module.down_proj.dtype == E4M3 for module in experts_of(model).values())
    return model, plain


FP8_CASES = {
    "qwen3": ("qwen3_moe", {"attention_bias": True}),
    "deepseek": ("deepseek_v3", {}),
    "mixtral": ("mixtral", {}),
    "halves_apart": ("qwen3_moe", {"moe_intermediate_size": 224}),
    "blocks_of_32": ("qwen3_moe", {"block": (32, 32)}),
    "mxfp8": ("qwen3_moe", {"block": (1, 32), "described": {"scale_fmt": "ue8m0"}}),
}


@pytest.mark.parametrize("case", FP8_CASES)
def test_an_fp8_checkpoint(device, case, tmp_path):
    model, plain = in_fp8(FP8_CASES[case][0], tmp_path, device, **FP8_CASES[case][1])
    assert assert_model_near(model, plain, device, 0.1) == {1}
    path, x = "model.layers.0.self_attn.o_proj", torch.randn(2, 3, plain.model.layers[0].self_attn.o_proj.in_features)
    assert model.get_submodule(path).weight.dtype == E4M3
    assert_near(model.get_submodule(path)(x.to(device, BF16)), plain.get_submodule(path)(x), 0.05)


def likeness(function, *args, **kwargs):
    """All that a call's kernels depend on."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    x, ids, _ = given.pop("x"), given.pop("topk_ids", None), given.pop("out", None)
    rows, shares = x[..., 0].numel() if ids is None else ids.numel(), given.pop("topk_weights", x)
    rest = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), given)
    return repr((rows, x.dtype, shares.dtype, sorted(item for item in rest.items() if item[1] is not None)))


@pytest.mark.parametrize("case", ["qwen3", "deepseek", "halves_apart", "mxfp8"])
def test_loading_prepares_every_call(case, monkeypatch, tmp_path):
    prepared, made = set(), set()

    def prepare(calls, progress):
        for call in calls:
            assert warpmill.workspace_bytes(call.func, *call.args, **call.keywords) >= 0
            prepared.add(likeness(call.func, *call.args, **call.keywords))

    def noting(function):
        return lambda *args, **kwargs: made.add(likeness(function, *args, **kwargs)) or function(*args, **kwargs)

    for name, value in {"_DEVICES_WITH_KERNELS": ("cpu",), "_TOKENS": range(1, 17), "_CHOICES": range(1, 33)}.items():
        monkeypatch.setattr(_model, name, value)
    monkeypatch.setattr(warpmill, "prepare_calls", prepare)
    monkeypatch.setattr(_experts, "moe", noting(warpmill.moe))
    monkeypatch.setattr(_fp8, "linear", noting(warpmill.linear))
    model, _ = in_fp8(FP8_CASES[case][0], tmp_path, "cpu", **FP8_CASES[case][1])
    model.generate(torch.full((2, 5), 7), max_new_tokens=2, min_new_tokens=2)
    # Only the last kernel depends on the type of the routing weights, and not on the size.
    assert len(made) >= 4
    assert {
        call.replace("torch.bfloat16, torch.float32", "torch.bfloat16, torch.bfloat16") for call in made
    } <= prepared


SERVE = """
import os, pathlib, sys, torch, warpmill
from transformers import AutoModelForCausalLM
how = {"dtype": torch.bfloat16, "device_map": "cuda", "experts_implementation": "warpmill"}
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], **how)
kernels = lambda: sorted(pathlib.Path(os.environ["WARPMILL_CACHE_DIR"]).rglob("*"))
before = kernels()
with torch.no_grad():
    for count in 1, 3, 17, 100, 333, 1500, 5000:
        assert model(torch.full((count, 2), 7, device="cuda"), use_cache=False).logits.isfinite().all()
assert 5 < warpmill.engines.transformers.prepare(model) <= len(before) and kernels() == before
"""


@pytest.mark.gpu
def test_nothing_is_compiled_after_loading(tmp_path):
    pytest.importorskip("accelerate")
    in_fp8("qwen3_moe", tmp_path, "cpu")
    # Otherwise transformers downloads a kernel of its own, for the rotary embedding.
    run_program(sys.executable, "-c", SERVE, tmp_path, WARPMILL_CACHE_DIR=tmp_path / "kernels", USE_HUB_KERNELS="NO")


def as_fp8(plain, **described):
    """The same model with the modules of an FP8 one, and nothing in them."""
    model = copy.deepcopy(plain).to(BF16)
    model.set_experts_implementation("warpmill")
    config = transformers.FineGrainedFP8Config(**described)
    return finegrained_fp8.replace_with_fp8_linear(model, ["lm_head"], config, pre_quantized=True)


def fill(module, plain, name, block, halves=1):
    """Both get the same values."""
    weight = plain.get_parameter(name)
    parts = [encoded(part, block) for part in weight.view(-1, weight.shape[-2] // halves, weight.shape[-1])]
    for key, found in zip((name, name + "_scale_inv"), zip(*parts, strict=True), strict=False):
        setattr(module, key, torch.nn.Parameter(torch.stack(found).view(getattr(module, key).shape)))
    weight.copy_(torch.stack([part[2] for part in parts]).view_as(weight))


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_scales_by_tensor(device, scheme):
    plain = lively("qwen3_moe", moe_intermediate_size=96)
    layer = as_fp8(plain, weight_block_size=None, activation_scheme=scheme).to_empty(device="cpu").model.layers[0]
    experts, wide = layer.mlp.experts, plain.model.layers[0].mlp.experts
    fill(experts, wide, "gate_up_proj", None, halves=2)
    fill(experts, wide, "down_proj", None)
    fill(layer.self_attn.q_proj, plain.model.layers[0].self_attn.q_proj, "weight", None)
    x = torch.randn(5, 128).to(BF16)
    if scheme == "static":
        experts.gate_up_proj_activation_scale.fill_(1 / 64)
        experts.down_proj_activation_scale.fill_(1)
        layer.self_attn.q_proj.activation_scale.fill_(1 / 448)  # It clips at 1.
    layer.to(device)
    wanted = plain.model.layers[0].self_attn.q_proj(x.float().clamp(-1, 1) if scheme == "static" else x.float())
    assert_near(layer.self_attn.q_proj(x.to(device)), wanted, 0.05)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_experts_near(experts, wide, 0.12, device) == (scheme == "dynamic")
    assert any("static activation scales" in str(warning.message) for warning in caught) == (scheme == "static")


def test_a_grouped_linear_layer(device):
    plain = lively("deepseek_v4", o_groups=2)
    model = as_fp8(plain)
    path, ours = next(item for item in model.named_modules() if isinstance(item[1], finegrained_fp8.FP8GroupedLinear))
    fill(ours, plain.get_submodule(path), "weight", (128, 128))
    x = torch.randn(2, 3, 2, ours.in_features).to(BF16)
    assert_near(ours.to(device)(x.to(device)), plain.get_submodule(path)(x.float()), 0.05)


def test_only_a_model_that_names_us_is_touched(tmp_path):
    model, _ = in_fp8("qwen3_moe", tmp_path, "cpu", moe_intermediate_size=256)
    before = run(model)
    model.save_pretrained(tmp_path / "again")
    assert "warpmill" not in (tmp_path / "again/config.json").read_text()
    assert torch.equal(run(load(model, tmp_path / "again", "cpu")), before)
    twin = copy.deepcopy(model)
    model.set_experts_implementation("eager")
    assert torch.equal(run(twin), before)
    with pytest.raises(ImportError, match="would be downloaded"):
        model.model.layers[0].self_attn.q_proj(torch.ones(1, 256, dtype=BF16))


@pytest.mark.parametrize("folder", ["gpt_oss", "nemotron_h", "gemma4"])
def test_gradients_of_other_forms_of_experts(device, folder):
    """test_trainer.py has the usual one. The weights are small, as rounding could take a gate across its limit."""
    plain = one_layer(folder)
    for weight in plain.parameters():
        weight.div_(16)
    ours, found = on_us(plain).to(device), []
    for module, place in (ours, (device, BF16)), (plain, ("cpu", torch.float32)):
        x, ids, shares = inputs_for(plain, *place)
        with torch.enable_grad():
            y = module(x.requires_grad_(), ids, shares.requires_grad_())
            found.append(torch.autograd.grad(y, (x, shares, *module.parameters()), x.detach().flip(0)))
    for result, wanted in zip(*found, strict=True):
        assert_near(*(t.flatten(int(t.shape[1] > 2)) for t in (result, wanted)), 0.02)


def test_fp32_stays_with_transformers():
    plain = one_layer()
    with pytest.warns(UserWarning, match="weights are torch.float32"):
        assert not assert_experts_near(on_us(plain, torch.float32), plain, 1e-5, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("silu", None),
        ("gelu", "gelu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("relu2", "relu2"),
    ],
)
def test_activations(device, name, activation):
    plain = one_layer(hidden_act=name)
    ours = on_us(plain).to(device)
    assert assert_experts_near(ours, plain, 0.02, device) == 1
    assert ours._warpmill.get("activation") == activation  # The GELUs differ by less than BF16's rounding.


CHANGES = {
    "lacks their activation": lambda m: setattr(m, "act_fn", torch.nn.Mish()),
    "also have act_fn.weight": lambda m: setattr(m, "act_fn", torch.nn.PReLU(dtype=m.down_proj.dtype)),
    "has a hook": lambda m: m.act_fn.register_forward_hook(lambda _, args, result: -result),
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_after_the_first_call_is_seen(words):
    plain = one_layer()
    ours = on_us(plain)
    assert assert_experts_near(ours, plain, 0.02) == 1
    CHANGES[words](ours), CHANGES[words](plain)
    with pytest.warns(UserWarning, match=words):
        assert not assert_experts_near(ours, plain, 0.03)


def test_a_limit_that_changes_and_experts_of_other_ranks():
    plain = one_layer("gpt_oss")
    ours = on_us(plain)
    for ours.limit in 7.0, 0.5:
        plain.limit = ours.limit
        assert assert_experts_near(ours, plain, 0.02) == 1
    ours._is_expert_parallel, (x, ids, shares) = True, inputs_for(plain)
    wanted = plain(x.float(), ids[:, :1], shares[:, :1].float())
    ids[:, 1] += 4
    assert_near(ours(x, ids, shares), wanted, 0.02)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_compiled_from_the_first_call(device, is_fp8, tmp_path):
    torch.compiler.reset()
    model = in_fp8("deepseek_v3", tmp_path, device)[0] if is_fp8 else on_us(lively("deepseek_v3")).to(device)
    block, x = model.model.layers[1].mlp, torch.randn(1, 7, model.config.hidden_size).to(device, BF16)
    result = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    assert block.experts._warpmill["alpha"] == 1
    assert torch.equal(result, block(x))


def test_compiled_code_is_not_shared_by_experts_that_differ():
    torch.compiler.reset()
    call = torch.compile(lambda module, *inputs: module(*inputs), fullgraph=True, backend="eager")
    for plain in one_layer("gpt_oss", swiglu_limit=7.0), one_layer("gpt_oss", swiglu_limit=0.5):
        assert_near(call(on_us(plain), *inputs_for(plain)), plain(*inputs_for(plain, dtype=torch.float32)), 0.02)


IMPORTS = """
import sys, warpmill
assert not {"torch", "transformers"} & set(sys.modules)
from transformers.integrations import finegrained_fp8, moe
print(["warpmill" in table for table in (moe.ALL_EXPERTS_FUNCTIONS, finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS)])
"""


def test_importing_us_first_is_enough():
    """This file imports us last."""
    assert "[True, True]" in run_program(sys.executable, "-c", IMPORTS)


@pytest.mark.parametrize("is_off", [False, True])
def test_a_transformers_that_we_do_not_understand_still_imports(is_off, tmp_path):
    (tmp_path / "transformers/integrations").mkdir(parents=True)
    for name in "__init__", "integrations/__init__", "integrations/moe":
        (tmp_path / f"transformers/{name}.py").touch()
    script = "import sys; sys.path.insert(0, sys.argv[1]); import warpmill, transformers.integrations.moe; print('in')"
    output = run_program(sys.executable, "-W", "error:Warpmill", "-c", script, tmp_path, WARPMILL_DISABLE=int(is_off))
    assert "in" in output.split()
    assert ("Warpmill stays out of" in output) != is_off
