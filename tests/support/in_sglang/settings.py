"""Checks that each of SGLang's settings is followed, or else leaves the layer to SGLang."""

import dataclasses
import os
from unittest import mock

import pytest
import torch

from in_sglang import engine, reference
from in_sglang.checkpoints import (
    EXPERTS,
    FORMS,
    HIDDEN,
    QWEN,
    TOP_K,
    WIDTH,
    int8_form,
    save,
    write,
)
from in_sglang.engine import DEVICE
from in_sglang.models import TOOK_EXPERTS, replayable
from in_sglang.reference import ALPHA, FORMULAS, assert_near

# isort: split
import sglang
from sglang.srt import plugins
from sglang.srt.layers.moe import MoeRunnerConfig
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.fp8 import Fp8Config

import warpmill
from warpmill.engines import _policy
from warpmill.engines.sglang import _model, _server


def _layer_with(settings):
    with torch.device(DEVICE):
        given = {name: value for name, value in settings.items() if name != "no_combine_keep_router_weight"}
        layer = FusedMoE(EXPERTS, HIDDEN, WIDTH, 0, TOP_K, params_dtype=torch.bfloat16, **given)
    layer.moe_runner_config.no_combine_keep_router_weight = settings.get("no_combine_keep_router_weight", False)
    for tensor in layer.parameters():
        tensor.normal_(std=1 / 16 if tensor.ndim == 3 else 0.5)
    return layer


def _take(layer):
    arguments = {"model_config": None, "device": DEVICE, "gpu_id": 0, "is_draft_worker": False}
    offers, line = _model.survey(layer, _server.describe(load_config=engine.LoadConfig(), **arguments))
    _model.take(offers)
    return line


def follows(folder, name):
    (settings, activation), form = FORMULAS[name], FORMS["bf16"]
    write(folder, form)
    with engine.running(folder):
        layer = _layer_with(settings)
        w = {name: tensor.float().cpu() for name, tensor in layer.named_parameters()}
        with mock.patch.dict(os.environ, SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED=str(int(name == "rearranged by SGLang"))):
            layer.quant_method.process_weights_after_loading(layer)
        assert layer.quant_method.w13_swiglu_interleaved == (name == "rearranged by SGLang")
        assert (line := _take(layer)).endswith(TOOK_EXPERTS), line
        x, weights, ids = reference.tokens(13, torch.bfloat16, DEVICE)
        result = replayable(layer, x, StandardTopKOutput(weights, ids, None))()
    config, ids, weights = layer.moe_runner_config, ids.cpu(), weights.cpu()[..., None]
    h = torch.einsum("th,tkih->tki", x.float().cpu(), w["w13_weight"][ids])
    h = h + w["w13_weight_bias"][ids] if layer.with_bias else h
    h = activation(h * weights if config.apply_router_weight_on_input else h)
    y = torch.einsum("tki,tkhi->tkh", h, w["w2_weight"][ids])
    y = (y + w["w2_weight_bias"][ids] if layer.with_bias else y) * (ids >= 0)[..., None]
    if not config.apply_router_weight_on_input and (config.no_combine_keep_router_weight or not config.no_combine):
        y = y * weights
    assert_near(result, y if config.no_combine else y.sum(1) * (config.routed_scaling_factor or 1), form)


def leaves_unknown_settings(folder):
    grown = dataclasses.make_dataclass("MoeRunnerConfig", [("soft_cap", float, 30.0)], bases=(MoeRunnerConfig,))
    grown.__module__ = MoeRunnerConfig.__module__
    changes = {
        "gated situ is not": {"activation": "situ"},
        "gated relu2 is not": {"activation": "relu2"},
        "gemm1_beta is set": {**ALPHA, "gemm1_beta": 0.5},
        "without a limit": {"gemm1_alpha": 1.7},
        "beside gemm1's own": {**ALPHA, "swiglu_limit": 10.0},
        "only a SiLU gate": {"activation": "gelu", "swiglu_limit": 10.0},
        "silu_mul_keep_fp32 is set": {"silu_mul_keep_fp32": True},
        "use_tp_all_gather_activation is set": {"use_tp_all_gather_activation": True},
        "soft_cap is set": {"__class__": grown, "soft_cap": 0.0},
        "do not match is_gated": {"is_gated": False},
        "limit is 0": {"swiglu_limit": 0.0},
        TOOK_EXPERTS: {"__class__": grown, "soft_cap": 30.0},
    }
    write(folder, FORMS["bf16"])
    with engine.running(folder):
        for reason, change in changes.items():
            layer = _layer_with({})
            for name, value in change.items():
                setattr(layer.moe_runner_config, name, value)
            assert reason in (line := _take(layer)), line
            assert ("apply" in vars(layer.quant_method)) == (reason == TOOK_EXPERTS)
        layer = _layer_with({})
        layer.w2_zero = torch.nn.Parameter(torch.zeros(1))
        assert "the parameter w2_zero is unknown" in _take(layer)
        layer.quant_method.__class__ = type("Subclass", (type(layer.quant_method),), {})
        assert "Subclass is not supported" in _take(layer)


def _taken(model):
    methods = {name: layer.quant_method for name, layer in model.named_modules() if hasattr(layer, "quant_method")}
    return [name.rpartition(".")[2] for name, method in methods.items() if method and "apply" in vars(method)]


def leaves(folder, arguments, reason, taken):
    write(folder, FORMS["fp8-128"])
    with engine.running(folder, **arguments):
        model, line = engine.load()
    assert reason in line, line
    assert _taken(model) == taken


def leaves_int8(folder):
    """SGLang itself refuses experts in these forms, so the checkpoint spares them."""
    for reason, form in {"have zero points": int8_form(symmetric=False), "INT8 by tensor": int8_form("tensor")}.items():
        spared = form._replace(config=form.config | {"ignore": ["lm_head", "re:.*experts.*"]})
        save(folder / reason, {"lm_head.weight": torch.zeros(128, HIDDEN)}, spared, QWEN)
        with engine.running(folder / reason):
            model, line = engine.load()
        assert reason in line, line
        assert _taken(model) == ["experts"]


def survives(folder):
    def with_new_field(text, stock=Fp8Config.from_config):
        config = stock(text)
        config.rotates = True
        return config

    write(folder, FORMS["fp8-128"])
    faults = {
        "has not been measured": mock.patch.object(_policy, "_MEASURED_CARDS", ()),
        "Fp8Config.rotates is set": mock.patch.object(Fp8Config, "from_config", with_new_field),
        "no compiler": mock.patch.object(warpmill, "prepare_calls", side_effect=RuntimeError("no compiler")),
        "moved": mock.patch.object(_server, "describe", side_effect=ImportError("moved")),
    }
    for reason, fault in faults.items():
        with engine.running(folder), fault:
            model, line = engine.load()
        assert "took nothing" in line, line
        assert reason in line, line
        assert not _taken(model)


def refuses_mxfp8_that_nobody_can_run(folder):
    write(folder, FORMS["mxfp8"])
    fault = mock.patch.object(warpmill, "prepare_calls", side_effect=RuntimeError("no compiler"))
    with engine.running(folder), fault, pytest.raises(NotImplementedError, match=r"no MXFP8 kernels.*no compiler"):
        engine.load()
    assert Fp8Config(True, use_mxfp8=True).get_min_capability() == 100


def registers(version, disable):
    """The number of hooks that loading the plug-ins again would set."""
    with (
        mock.patch.object(sglang, "__version__", version),
        mock.patch.dict(os.environ, WARPMILL_DISABLE=disable),
        mock.patch.object(plugins, "_plugins_loaded", False),
        mock.patch.object(plugins.HookRegistry, "register") as register,
    ):
        plugins.load_plugins()
    return register.call_count
