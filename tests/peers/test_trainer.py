"""Training with transformers' `Trainer` and PEFT, against the gradients of transformers' own experts in FP32."""

import copy
import functools

import pytest
import torch
import transformers
from architectures import VOCABULARY
from oracle import BF16, FP32
from test_transformers_experts import (  # noqa: F401
    Counter,
    _inference_with_no_download,
    experts_of,
    in_fp8,
    lively,
    load,
)
from test_transformers_four_bit import made  # noqa: F401

import warpmill

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:Warpmill")
TOKENS = torch.randint(2, VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(autouse=True)
def _no_hub_kernels(monkeypatch):
    """On a GPU, a loaded model that starts to train downloads a kernel for its rotary embedding."""
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")


def adapted(model, **targets):
    """Neither factor is zero, so that both have gradients."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], **targets))
    random = torch.Generator().manual_seed(0)
    for weight in (p for p in model.parameters() if p.requires_grad):
        weight.copy_((torch.randn(weight.shape, generator=random) / 64).to(BF16))
    return model


def follow_the_routing(plain, model):
    """Rounding may send a token to another expert. So the reference gets the choices that `model` makes."""
    choices = {}

    def note(path, router, inputs, results):
        choices.setdefault(path, results[2].cpu())

    def follow(path, router, inputs, results):
        scores = results[0].softmax(-1).gather(1, choices[path])
        return results[0], scores / scores.sum(1, keepdim=True) if router.norm_topk_prob else scores, choices[path]

    for path in (path for path, _ in plain.named_modules() if path.endswith("mlp.gate")):
        model.get_submodule(path).register_forward_hook(functools.partial(note, path))
        plain.get_submodule(path).register_forward_hook(functools.partial(follow, path))


class FirstGradients(transformers.TrainerCallback):
    found = None

    def on_pre_optimizer_step(self, *args, model, **kwargs):
        if self.found is None:
            self.found = {name: p.grad.float().cpu() for name, p in model.named_parameters() if p.grad is not None}


def assert_trains(model, plain, device, folder, bound, **arguments):
    follow_the_routing(plain, model)
    arguments |= {
        "max_steps": 3,
        "learning_rate": 1e-3,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "use_cpu": device == "cpu",
    }
    settings = transformers.TrainingArguments(
        folder, save_strategy="no", report_to="none", disable_tqdm=True, **arguments
    )
    data, first = [{"input_ids": row, "labels": row} for row in TOKENS], FirstGradients()
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[first])
    trainer._get_train_sampler = lambda *args: torch.utils.data.SequentialSampler(data)
    with torch.enable_grad():
        with Counter() as counter:
            trainer.train()
        plain(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert counter.layers >= 3 * len(experts_of(model)) > 0
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[2] < losses[1] < losses[0]
    wanted = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
    assert first.found.keys() == wanted.keys()
    for name, gradient in wanted.items():  # Each expert's by its own size
        ours, theirs = (t.flatten(int(t.dim() == 3)) for t in (first.found[name], gradient))
        assert ((ours - theirs).norm(dim=-1) <= bound * theirs.norm(dim=-1)).all(), name


def calmed(model):
    """Large gates and further layers would multiply the rounding of FP8 activations, and so hide a wrong gradient."""
    (layer,) = model.model.layers
    layer.post_attention_layernorm.weight.fill_(1 / 8)
    return model


def on_us(plain, dtype):
    model = copy.deepcopy(plain).to(dtype)
    model.set_experts_implementation("warpmill")
    return model


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_in_full(device, dtype, tmp_path):
    """FP32 weights are masters, under autocast."""
    plain = lively("qwen3_moe")
    arguments = {"bf16": True, "gradient_checkpointing": True} if dtype == FP32 else {}
    assert_trains(on_us(plain, dtype), plain, device, tmp_path, 0.05, **arguments)


def test_adapters_on_the_experts(device, tmp_path):
    plain = lively("qwen3_moe")
    models = (adapted(each, target_parameters=EXPERTS) for each in (on_us(plain, BF16), plain))
    assert_trains(*models, device, tmp_path, 0.05)


@pytest.mark.parametrize("adapters", [None, [], EXPERTS], ids=["none", "attention", "experts"])
def test_a_converted_model(device, adapters, tmp_path):
    """With no adapters, all that was not converted learns."""
    plain = calmed(lively("qwen3_moe", num_hidden_layers=1))
    model = warpmill.nn.convert(on_us(plain, BF16))
    for name, weight in model.named_parameters():
        plain.get_parameter(name).copy_(weight.to(FP32)).requires_grad_(weight.requires_grad)
    if adapters is not None:
        model, plain = (adapted(each, target_parameters=adapters or None) for each in (model, plain))
    assert_trains(model, plain, device, tmp_path, 0.12)


def test_an_fp8_checkpoint(device, tmp_path):
    pytest.importorskip("transformers", "5.27")  # The Trainer of 5.17 refuses FP8.
    model, plain = map(calmed, in_fp8("qwen3_moe", tmp_path, device, num_hidden_layers=1))
    assert_trains(adapted(model), adapted(plain), device, tmp_path, 0.12, bf16=True)


def test_fp8_weights_are_frozen_and_take_no_adapter(tmp_path):
    model, _ = in_fp8("qwen3_moe", tmp_path, "cpu")
    with torch.enable_grad():
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        assert all((p.grad is None) == ("_proj" in name) for name, p in model.named_parameters())
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=EXPERTS))
        with pytest.raises(NotImplementedError, match="has no gradient"):
            model(input_ids=TOKENS, labels=TOKENS).loss.backward()


@pytest.mark.parametrize("case", ["nvfp4", "awq"])
def test_a_four_bit_checkpoint(device, case, made, tmp_path):  # noqa: F811
    folder, _, _, plain, _ = made(case)
    model = adapted(load(plain, folder, device))
    assert_trains(model, adapted(copy.deepcopy(plain)), device, tmp_path, 0.05, bf16=case == "awq")
