"""Races 4-bit layers against the kernels that vLLM has for them. docs/performance.md describes it."""

import argparse
import copy
import functools
import json
import os
import traceback
from unittest import mock

import torch
from engine_race import MOST_TOKENS, raced, vllm_as_a_library
from four_bit import decoded, drawn
from four_bit_forms import FOUR_BIT_FORMS
from moe_problems import MoeShape
from vllm_oracle import experts, gpt_oss_gate, swiglu

import warpmill

KIMI = MoeShape("Kimi-K2 TP8", 384, 7168, 256, 0, False, 8)
# Each layer's shape, its checkpoint's form, and vLLM's name for triton_kernels, if that takes it.
LAYERS = {
    "gpt-oss": (MoeShape("gpt-oss-120b", 128, 2880, 2880, 0, False, 4), "gpt-oss", "triton"),
    "deepseek-v4": (MoeShape("V4-Flash TP4", 256, 4096, 512, 0, False, 6), "deepseek-v4", "triton_unfused"),
    "kimi-int4": (KIMI, "compressed-int4", None),
    "kimi-nvfp4": (KIMI, "modelopt-nvfp4", None),
}
TOKENS = (MOST_TOKENS, 1024, 256, 64, 16, 4, 1)  # The most come first, as they grow vLLM's workspace.
LINEAR_SIZES, LINEAR_GROUPS, LINEAR_ROWS = (
    ((4096, 4096), (28672, 4096), (4096, 14336)),
    (32, 128),
    (1, 16, 64, 128, 4096),
)
GPT_OSS_GATE = {"interleaved": True, "alpha": 1.702, "beta": 1.0, "limit": 7.0}
COLD_BYTES = 160 << 20


def draw_weights(kind, *shape, device):
    with device:
        return drawn(torch.Generator(device).manual_seed(0), kind, *shape, size=0.2 * shape[-1] ** -0.5, device=device)


def part_of(w, index):
    return w._replace(**{name: t[index] for name, t in w._asdict().items() if isinstance(t, torch.Tensor)})


def quant_config(form, group=None):
    from vllm.model_executor.layers.quantization import get_quantization_config, mxfp4

    if FOUR_BIT_FORMS[form][1] == "mxfp4":
        return mxfp4.GptOssMxfp4Config() if form == "gpt-oss" else mxfp4.Mxfp4Config()
    described = copy.deepcopy(FOUR_BIT_FORMS[form][0])
    if group:
        described["config_groups"]["group_0"]["weights"]["group_size"] = group
    return get_quantization_config("modelopt_fp4" if "modelopt" in form else "compressed-tensors").from_config(
        described
    )


def finish_loading(layer, config):
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    process_weights_after_loading(layer, config.model_config, config.device_config.device)


def load_experts(layer, form, w1, w2):
    if w1.format == "mxfp4":  # Models have loaders of their own for these.
        for matrix, w in ("w13", w1), ("w2", w2):
            for name, tensor in ("weight", w.codes), ("weight_scale", w.scales):
                getattr(layer, f"{matrix}_{name}")[:, : tensor.shape[1], : tensor.shape[2]] = tensor
        return
    encode, inner = FOUR_BIT_FORMS[form][2], w1.codes.shape[1] // 2
    for expert in range(len(w1.codes)):
        parts = {"gate": (w1, slice(inner)), "up": (w1, slice(inner, None)), "down": (w2, slice(None))}
        for name, (w, rows) in parts.items():
            one = part_of(w, expert)
            tensors = encode(one._replace(codes=one.codes[rows], scales=one.scales[rows]))
            list(layer.load_weights((f"{expert}.{name}_proj.{part}", tensor) for part, tensor in tensors.items()))


def their_experts(config, shape, form, weights, backend, activations=None):
    """A function of tokens and their routing. The one kernel that routes for itself takes the logits."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    kind = {"quant_config": quant_config(form), "prefix": f"{form}.{backend}{hash(activations)}.experts"}
    kind |= {"activation": "swigluoai", "has_bias": True} if form == "gpt-oss" else {}
    config.kernel_config.moe_backend = backend
    with mock.patch.dict(os.environ, {"VLLM_HUMMING_INPUT_QUANT_CONFIG": activations} if activations else {}):
        with config.device_config.device:
            runner = FusedMoEFactory(
                shape.experts, shape.top_k, shape.hidden, shape.inner, params_dtype=torch.bfloat16, **kind
            )
        load_experts(layer := runner.routed_experts, form, *weights)
        finish_loading(runner, config)

    def call(x, logits, mix, ids):
        x = runner._maybe_pad_hidden_states(None, x)[0]
        if layer.quant_method.is_monolithic:
            return layer.forward_monolithic(x, logits)
        return layer.forward_modular(x, mix, ids)

    return call


def our_experts(shape, form, weights, packed_for=None, **options):
    w1, w2 = (warpmill.pack(*w[:3], global_scale=w.global_scale, precision=packed_for) for w in weights)
    if form == "gpt-oss":
        biases = (w.codes.new_zeros(shape.experts, w.codes.shape[1], dtype=torch.bfloat16) for w in weights)
        options |= GPT_OSS_GATE | dict(zip(("bias1", "bias2"), biases, strict=True))
    return lambda x, _, mix, ids: warpmill.moe(x, w1, w2, ids, mix, **options)


def those_that_run(makers, first_row, expected, most_error):
    """A peer that fails here, or is wrong, is left out with the reason."""
    made, skipped = {}, {}
    for name, make in makers.items():
        try:
            contender = make()
            error = (first_row(contender)[: len(expected)].cpu() - expected).norm() / expected.norm()
            if not error <= most_error:
                raise RuntimeError(f"it is off by {error:.3g}")
            made[name] = contender
        except Exception as fault:
            if name.startswith("Warpmill"):
                raise
            traceback.print_exc()
            skipped[name] = repr(fault)[:200]
    return made, skipped


def layer_races(config, shape, form, triton, is_fp8):
    device, kind = config.device_config.device, FOUR_BIT_FORMS[form][1]
    sizes = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    weights = [draw_weights(kind, shape.experts, n, k, device=device) for n, k in sizes]
    if kind == "nvfp4":  # A checkpoint has one for each matrix.
        weights = [w._replace(global_scale=w.global_scale[:, 0].clone()) for w in weights]
    torch.manual_seed(0)
    x = torch.randn(MOST_TOKENS, shape.hidden, dtype=torch.bfloat16, device=device)
    # Each call has its own routing, so that it does not find its weights in L2.
    best, ids = torch.rand(64, MOST_TOKENS, shape.experts, device=device).topk(shape.top_k)
    logits = x.new_zeros(*ids.shape[:2], shape.experts).scatter(2, ids, 1 + best.bfloat16())
    mix, ids = logits.gather(2, ids).float().softmax(2), ids.int()

    def run(contender, tokens, number):
        return contender(x[:tokens], *(each[number, :tokens] for each in (logits, mix, ids)))

    theirs = functools.partial(their_experts, config, shape, form, weights)
    makers = {"Warpmill": lambda: our_experts(shape, form, weights, **({"precision": "fp8"} if is_fp8 else {}))}
    if is_fp8:
        makers["Warpmill, packed for FP8"] = lambda: our_experts(shape, form, weights, "fp8", precision="fp8")
        for name, group in ("humming by token", 0), ("humming by 128", 128):
            makers[name] = functools.partial(
                theirs, "humming", json.dumps({"dtype": "float8e4m3", "group_size": group})
            )
    else:
        backends = {"humming": "humming", "Marlin": "marlin", "triton_kernels": triton}
        makers |= {name: functools.partial(theirs, backend) for name, backend in backends.items() if backend}
    chosen = (decoded(part_of(w, ids[0, 0].long())).float() for w in weights)
    gate = gpt_oss_gate if form == "gpt-oss" else swiglu
    (expected,) = experts(x[:1].cpu(), mix[0, :1].cpu(), torch.arange(shape.top_k)[None], *chosen, gate)
    made, skipped = those_that_run(makers, lambda f: run(f, MOST_TOKENS, 0)[0], expected, 0.1 if is_fp8 else 0.02)
    for tokens in TOKENS:
        calls = {name: functools.partial(run, contender, tokens) for name, contender in made.items()}
        name = f"{shape.name}, {weights[0].format}, {tokens} tokens"
        yield name, calls, max(2, 64 // tokens), {"fp8": is_fp8, "skipped": skipped}


def their_linear(config, w, group, backend):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    form, (n, half) = "compressed-int4", w.codes.shape
    config.kernel_config.linear_backend = backend
    how = {"params_dtype": torch.bfloat16, "quant_config": quant_config(form, group), "return_bias": False}
    with config.device_config.device:
        layer = ReplicatedLinear(2 * half, n, bias=False, prefix=backend, **how)
    for name, tensor in FOUR_BIT_FORMS[form][2](w).items():
        getattr(layer, name).copy_(tensor)
    finish_loading(layer, config)
    return layer


def linear_races(config, n, k, group):
    device, copies = config.device_config.device, -(-2 * COLD_BYTES // (n * k))
    w = draw_weights("int4_32", n, k, device=device)
    w = w._replace(scales=w.scales[:, :: group // 32].contiguous())
    x = torch.randn(MOST_TOKENS, k, dtype=torch.bfloat16, device=device)
    one_of = {"Warpmill": lambda: functools.partial(warpmill.linear, w=warpmill.pack(*w[:3]))}
    for name in "humming", "Marlin", *["Machete"] * (group > 32):
        one_of[name] = functools.partial(their_linear, config, w, group, name.lower())
    makers = {name: lambda make=make: [make() for _ in range(copies)] for name, make in one_of.items()}
    expected = decoded(part_of(w, slice(256))) @ x[0].cpu().double()
    made, skipped = those_that_run(makers, lambda layers: layers[0](x[:16])[0], expected, 0.02)
    made["BF16 cuBLAS"] = [functools.partial(torch.mm, mat2=x.new_empty(n, k).normal_().T) for _ in range(copies)]
    for rows in LINEAR_ROWS:
        calls = {name: lambda number, f=layers, x=x[:rows]: f[number](x) for name, layers in made.items()}
        yield f"linear, int4 in groups of {group}, {rows} x {n} x {k}", calls, copies, {"skipped": skipped}


def races(config, name, is_fp8):
    if name in LAYERS:
        yield from layer_races(config, *LAYERS[name], is_fp8)
    else:
        for n, k in LINEAR_SIZES:
            for group in LINEAR_GROUPS:
                yield from linear_races(config, n, k, group)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layer", choices=[*LAYERS, "linear"])
    parser.add_argument("--fp8", action="store_true", help="FP8 activations, for a layer in MXFP4")
    options = parser.parse_args()
    with vllm_as_a_library() as config:
        for layer, calls, copies, facts in races(config, options.layer, options.fp8):
            for call in calls.values():  # Peers compile outside the graphs.
                call(0)
            print(json.dumps(raced(layer, calls, copies, **facts)), flush=True)


if __name__ == "__main__":
    main()
