"""compressed-tensors' W8A8 checkpoints in transformers, against FP32 on their decoded weights."""

import copy
import json
import re

import pytest
import torch
from architectures import run
from int8_cases import quantized
from oracle import BF16, FP16
from safetensors.torch import load_file, save_file
from test_transformers_experts import assert_model_near, assert_near, lively, load
from test_transformers_four_bit import MATRICES, is_same, write

from warpmill.engines.transformers import _model
from warpmill.nn import _packed

pytestmark = pytest.mark.filterwarnings("error:Warpmill")
Q = "model.layers.0.self_attn.q_proj."


def described(weights=None, inputs=None, **more):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": int8 | {"strategy": "channel"} | (weights or {})}
    group["input_activations"] = int8 | {"strategy": "token", "dynamic": True} | (inputs or {})
    scheme = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": "int-quantized"}
    return {"quantization_config": scheme | {"config_groups": {"group_0": group}} | more}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
@torch.no_grad()
def made(tmp_path_factory):
    """The folder, configuration and tensors, and a model with their values in FP32. The ups have one scale each."""
    folder, plain, narrow = tmp_path_factory.mktemp("int8"), lively("qwen3_moe"), {}
    plain.save_pretrained(folder)
    wide = load_file(folder / "model.safetensors")
    for key in [key for key in wide if re.search(MATRICES, key)]:
        data, scale = quantized(wide[key].view(1, -1) if "up_proj" in key else wide[key])
        narrow |= {key: data.view_as(wide[key]), key + "_scale": scale.to(BF16).squeeze(0)}
        wide[key] = narrow[key] * narrow[key + "_scale"].float()
    save_file(wide, folder / "model.safetensors")
    plain = type(plain).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    tensors = {key: value.to(BF16) for key, value in wide.items()} | narrow | {Q + "input_scale": torch.ones(1)}
    config = json.loads((folder / "config.json").read_text()) | described()
    return write(folder, config, tensors), config, tensors, plain


def test_it_runs_and_is_saved_as_it_came(device, made, tmp_path, monkeypatch):
    monkeypatch.setattr(_model, "_TOKENS", (3,))
    monkeypatch.setattr(_model, "_CHOICES", (48,))
    monkeypatch.setattr(_model, "_DEVICES_WITH_KERNELS", (device,))
    folder, _, tensors, plain = made
    model = load(plain, folder, device)
    assert assert_model_near(model, plain, device, 0.05) == {1}
    layer, x = model.get_submodule(Q[:-1]), torch.randn(3, model.config.hidden_size).to(BF16)
    assert isinstance(layer, _packed.PackedLinear)
    assert_near(layer(x.to(device)), plain.get_submodule(Q[:-1])(x.float()), 0.02)
    assert is_same(copy.deepcopy(layer).to(FP16).weight.packed()[1], layer.weight.packed()[1])
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == tensors.keys()
    assert all(is_same(saved[key], tensors[key]) for key in saved)

    before, address = run(model), layer.weight.bytes.data_ptr()
    model.load_state_dict({Q + "weight_scale": 3 * tensors[Q + "weight_scale"]}, strict=False)
    assert not torch.equal(run(model), before)
    model.load_state_dict(saved)
    assert torch.equal(run(model), before)
    assert layer.weight.bytes.data_ptr() == address


def test_tensors_that_are_not_understood(made, tmp_path):
    _, config, tensors, plain = made
    for words, changed in {
        "also has weight_zero_point": tensors | {Q + "weight_zero_point": torch.ones(1)},
        "q_proj.weight: weight_scale is .* of shape": tensors | {Q + "weight_scale": torch.ones(128, 2)},
        "must be a matrix of torch.int8": tensors | {Q + "weight": tensors[Q + "weight"].to(BF16)},
        "in INT8 with no weight_scale": {k: v for k, v in tensors.items() if k != Q + "weight_scale"},
    }.items():
        with pytest.raises((NotImplementedError, ValueError), match=words):
            load(plain, write(tmp_path, config, changed), "cpu")


def test_settings_that_are_not_understood(made, tmp_path):
    """Here the warning is an error."""
    _, config, _, plain = made
    for words, changes in {
        "symmetric of input_activations is False": described(inputs={"symmetric": False}),
        "strategy of weights is 'group'": described({"strategy": "group"}),
        "format is 'pack-quantized'": described(format="pack-quantized"),
    }.items():
        with pytest.raises(UserWarning, match=f"leaves the quantised weights to transformers, since {words}"):
            load(plain, write(tmp_path, config | changes, {}), "cpu")
