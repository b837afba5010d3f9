"""Tiny checkpoints go through vLLM's own loader and layers, onto the CPU back end."""

import os

import pytest
import torch
from torch.nn.functional import gelu, silu
from vllm_checkpoints import FORMS, ONLY_LINEAR, write
from vllm_host import in_vllm
from vllm_oracle import (
    LAYER,
    assert_near,
    capped,
    check_attention,
    check_block,
    experts,
    gpt_oss_gate,
    routing,
    swiglu,
    tokens,
    weights_of,
)


def took(form):
    return f"took {'' if form == 'plain' else '2 linear layers, '}1 layers of experts; left nothing"


def check_layer(engine, model, config, values, form):
    layer = model.model.layers[0]
    with engine.serving(config):
        check_block(layer.mlp, values, form not in ("plain", *ONLY_LINEAR))
        if form != "plain":
            check_attention(layer.self_attn, values)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        *((form, "bfloat16") for form in FORMS if form not in ("fp8-256", "int8-zeros")),
        ("plain", "float16"),
        ("fp8-128", "float16"),
    ],
)
@in_vllm
def test_each_form(engine, tmp_path, form, dtype):
    _, values = write(tmp_path, form, dtype=dtype, attention_bias=True)
    model, config = engine.load(tmp_path)
    (line,) = engine.LOG
    assert line.endswith(took(form)), line
    layers, products = engine.watch("moe"), engine.watch("linear")
    check_layer(engine, model, config, values, form)
    assert (len(layers), len(products)) == (1, 0 if form == "plain" else 2)
    is_static, given = FORMS[form][2], layers[0][1]
    assert ("activation_scales" in given) == (is_static and form not in ONLY_LINEAR)
    assert all((kwargs["activation_scale"] is not None) == is_static for _, kwargs in products)
    if form not in ("plain", *ONLY_LINEAR):  # Not one weight was rounded again.
        (data, scale), expected = given["w1"], weights_of(values)[0]
        scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale
        for axis in 1, 2:
            scale = scale.repeat_interleave(data.shape[axis] // scale.shape[axis], axis)
        assert torch.equal(data.float() * scale, expected)


@pytest.mark.parametrize(
    "form", ["plain", "fp8-128", "fp8-tensor", "modelopt-mx", "fp8-static", "modelopt-static", "int8"]
)
@in_vllm
def test_weights_are_reloaded_in_place(engine, tmp_path, form):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    write(tmp_path, form)
    model, config = engine.load(tmp_path)
    places = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    for seed in 1, 2:
        _, values = write(tmp_path / str(seed), form, seed=seed)
        reload_weights(config, model, None, str(tmp_path / str(seed)), True)
        check_layer(engine, model, config, values, form)
    assert places == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    # A graph reads those places, so an eager call must too.
    block = model.model.layers[0].mlp
    block.experts.routed_experts.w2_weight.data.view(torch.uint8).zero_()
    with engine.serving(config):
        assert not block(tokens(3)).any()
    if form == "fp8-tensor":
        with pytest.raises(RuntimeError, match="already loaded"):
            model.load_weights([(f"{LAYER}.self_attn.q_proj.weight_scale", torch.tensor(1.0))])


@in_vllm
def test_int8_with_zero_points_is_left(engine, tmp_path):
    write(tmp_path, "int8-zeros")
    engine.load(tmp_path)
    assert "took nothing" in engine.LOG[0]
    assert engine.LOG[0].count("(activations with zero points)") == 2


VARIANTS = {
    "gelu": ({"activation": "gelu"}, lambda h: gelu(h.chunk(2, 1)[0]) * h.chunk(2, 1)[1]),
    "gelu_tanh": ({"activation": "gelu_tanh_no_mul"}, lambda h: gelu(h, approximate="tanh")),
    "relu2": ({"activation": "relu2_no_mul"}, lambda h: h.relu() ** 2),
    "limit": ({"swiglu_limit": 2.0}, lambda h: capped(*h.chunk(2, 1), 2)),
    "gpt-oss": ({"activation": "swigluoai", "has_bias": True}, gpt_oss_gate),
    "apart": (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 3.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
        lambda h: capped(*h.chunk(2, 1), 3, 1.5, 0.5),
    ),
    "step": (
        {"activation": "swiglustep"},
        lambda h: silu(h.chunk(2, 1)[0]).clamp(max=7) * h.chunk(2, 1)[1].clamp(-7, 7),
    ),
    "input": ({"apply_router_weight_on_input": True, "top_k": 1}, swiglu),
    "shared": ({"n_shared_experts": 1, "fuse_shared_experts": True}, swiglu),
}


@in_vllm
def test_each_kind_of_expert(engine, tmp_path):
    write(tmp_path, "plain")
    config = engine.configure(tmp_path)
    for name, (settings, activation) in VARIANTS.items():
        layer = engine.experts(config, name, **settings)
        assert engine.LOG.pop().endswith(took("plain")), name
        x, (weights, ids) = tokens(9), routing(9, top_k=settings.get("top_k", 2))
        if name == "shared":
            weights, ids = torch.cat([weights, torch.ones(9, 1)], 1), torch.cat([ids, torch.full((9, 1), 4).int()], 1)
        ids[-1] = -1  # vLLM's padding
        with engine.serving(config):
            got = layer.forward_modular(x, weights, ids)
        if name == "input":
            x, weights = x * weights, torch.ones(9, 1)
        biases = (layer.w13_bias.float(), layer.w2_bias.float()) if name == "gpt-oss" else ()
        expected = experts(x, weights, ids, layer.w13_weight.float(), layer.w2_weight.float(), activation, *biases)
        assert_near(got, expected, False)


@pytest.mark.parametrize("count", [4, 16])
@in_vllm
def test_few_or_many_tokens_are_routed_within_the_layer_unless_the_ids_are_watched(engine, tmp_path, count):
    from vllm.v1.worker.workspace import current_workspace_manager

    write(tmp_path, "plain")
    config, bias, calls = engine.configure(tmp_path), torch.linspace(-0.3, 0.3, 8), engine.watch("moe")
    biased = {"scoring_func": "sigmoid", "e_score_correction_bias": bias, "routed_scaling_factor": 2.5}
    routers = {"softmax": {}, "biased": biased}
    routers["grouped"] = biased | {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    for name, settings in routers.items():
        runner = engine.runner_of(config, name, num_experts=8, renormalize=True, **settings)
        layer, x, logits = runner.routed_experts, tokens(count), torch.randn(count, 8)
        scores = logits.sigmoid() if settings else logits.softmax(1)
        ranks = scores + settings.get("e_score_correction_bias", 0)
        if name == "grouped":
            totals = ranks.view(count, 4, 2).sum(2)
            ranks -= 9 * (totals < totals.topk(2).values[:, 1:]).repeat_interleave(2, 1)
        ids = ranks.topk(2).indices
        weights = scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True) * (2.5 if settings else 1)
        with engine.serving(config):
            got = runner(x.clone(), logits)
        assert calls[-1][1]["logits"] is logits
        assert engine.signature(*calls[-1]) in engine.PREPARED
        (pool,) = current_workspace_manager().get_simultaneous(((1,), torch.uint8))
        assert calls[-1][1]["workspace"].untyped_storage().data_ptr() == pool.untyped_storage().data_ptr()
        assert_near(got, experts(x, weights, ids, layer.w13_weight.float(), layer.w2_weight.float()), False)
    runner, seen = engine.runner_of(config, "watched"), []
    with engine.serving(config):
        runner(tokens(7), torch.randn(7, 4))
    assert "logits" not in calls[-1][1]
    runner.router.set_capture_fn(seen.append)
    with engine.serving(config):
        runner(tokens(2), torch.randn(2, 4))
    assert len(seen) == 1


@pytest.mark.parametrize("form", ["fp8-128", "compressed-static"])
@in_vllm
def test_every_call_was_prepared_and_has_the_engines_scratch(engine, tmp_path, form):
    from vllm.v1.worker.workspace import current_workspace_manager, lock_workspace

    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    _, values = write(tmp_path, form, attention_bias=True)
    model, config = engine.load(tmp_path)
    del os.environ["VLLM_BATCH_INVARIANT"]  # vLLM's router would need a card for it.
    layer, layers, products = model.model.layers[0], engine.watch("moe"), engine.watch("linear")
    with engine.serving(config):
        for count in engine.MOST_TOKENS, 1, 7:
            check_block(layer.mlp, values, True, count)
            check_attention(layer.self_attn, values, count)
            lock_workspace()
        assert {engine.signature(*call) for call in layers + products} <= engine.PREPARED
        assert all(kwargs["batch_invariant"] for _, kwargs in layers + products)
        pool = current_workspace_manager().get_simultaneous(((1,), torch.uint8))[0].untyped_storage().data_ptr()
        assert {kwargs["workspace"].untyped_storage().data_ptr() for _, kwargs in layers} == {pool}
        check_block(layer.mlp, values, True, engine.MOST_TOKENS + 1)
        assert layers[-1][1]["workspace"] is None


@in_vllm
def test_a_linear_layer_is_one_graph_for_every_size(engine, tmp_path):
    write(tmp_path, "fp8-128")
    layer, graphs = engine.load(tmp_path)[0].model.layers[0].self_attn.qkv_proj, []
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.inference_mode():
        for count in 2, 5, 16:
            assert torch.equal(compiled(tokens(count))[0], layer(tokens(count))[0])
    assert len(graphs) == 1
    assert "warpmill_vllm.linear" in graphs[0].code
