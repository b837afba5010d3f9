import copy

import pytest
import torch
import transformers
from oracle import BF16, E4M3, FP16, FP32, dequantize

import warpmill
from warpmill.nn import FP8Experts, FP8Linear, convert

SMALL = {
    "vocab_size": 99,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
CONFIGS = {
    "qwen3_moe": {"num_experts": 4},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "q_lora_rank": 128,
    },
}


def small_model(kind, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | CONFIGS[kind] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).to(device).eval()


def kinds_in(model):
    return {type(module) for module in model.modules()}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_linear(device, dtype):
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(200, 70, device=device, dtype=dtype), torch.randn(2, 9, 200, device=device, dtype=dtype)
    layer = FP8Linear(plain.weight, plain.bias)
    a, b = dequantize(*warpmill.quantize(x)), dequantize(layer.weight, layer.weight_scale_inv, 128)
    torch.testing.assert_close(layer(x), (a @ b.T + plain.bias).to(dtype), rtol=0.01, atol=2e-3)
    assert list(layer.state_dict()) == ["weight", "weight_scale_inv", "bias"]


def test_a_backward_pass_is_refused():
    y = FP8Linear(torch.ones(4, 8))(torch.ones(2, 8, requires_grad=True))
    with pytest.raises(NotImplementedError, match="no gradient"):
        y.sum().backward()


@torch.no_grad()
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_keeps_its_logits_and_generates(device, kind):
    model, tokens = small_model(kind, device), torch.arange(40, device=device).view(2, 20)
    before = model(tokens).logits.float()
    assert {FP8Experts, FP8Linear} <= kinds_in(convert(model))
    assert type(model.lm_head) is torch.nn.Linear
    assert torch.cosine_similarity(model(tokens).logits.float(), before, -1).mean() > 0.99
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3).shape == (2, 23)


@torch.no_grad()
def test_a_converted_block_compiles_whole(device):
    block = convert(small_model("qwen3_moe", device)).model.layers[0].mlp.experts
    x, ids = torch.randn(7, 256, device=device, dtype=BF16), torch.arange(14, device=device).view(7, 2) % 4
    linear = FP8Linear(torch.randn(8, 256, device=device))

    def both(rows):
        return linear(block(rows, ids, rows[:, :2]))

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(x), both(x))


def test_the_fp8_modules_of_transformers_keep_their_weights():
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    ours, theirs = (
        convert(small_model("qwen3_moe", swiglu_limit=7.0)),
        small_model("qwen3_moe", swiglu_limit=7.0, swiglu_alpha=1.702),
    )
    replace_with_fp8_linear(theirs, ["lm_head"], transformers.FineGrainedFP8Config(), pre_quantized=True)
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()), assign=True)
    address = theirs.model.layers[0].mlp.experts.down_proj.data_ptr()
    experts = convert(theirs).model.layers[0].mlp.experts
    assert (experts.down_proj.data_ptr(), experts.down_proj.dtype) == (address, E4M3)
    assert experts.gate == {"alpha": 1.702, "beta": 1.0, "limit": 7.0}
    assert ours.model.layers[0].mlp.experts.gate == {"alpha": 1.0, "beta": 0.0, "limit": None}
    assert type(theirs.model.layers[1].self_attn.q_proj) is FP8Linear


def test_an_unknown_gate_converts_nothing():
    model = small_model("qwen3_moe", hidden_act="gelu")
    with pytest.raises(NotImplementedError, match=r"layers\.0\.mlp\.experts has a gate"):
        convert(model)
    assert FP8Linear not in kinds_in(model)
    assert kinds_in(convert(model, skip="experts")) & {FP8Linear, FP8Experts} == {FP8Linear}
