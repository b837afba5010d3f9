"""Races `warpmill.moe` against vLLM's own kernels for experts. docs/engines.md describes it."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import torch
import vllm_site
from four_bit import decoded, drawn
from moe_problems import SHAPES, MoeProblem, MoeShape
from timing import race_in_a_model
from vllm_checkpoints import write
from vllm_oracle import experts, gpt_oss_gate, swiglu

CHECKED_TOKENS = 4
MXFP4_LAYERS = [
    MoeShape("gpt-oss-120b", 128, 2880, 2880, 0, False, 4),
    MoeShape("V4-Flash TP4", 256, 4096, 512, 0, False, 6),
]
MXFP4_TOKENS = (4096, 1024, 256, 64, 16, 1)  # The most come first, as they grow vLLM's workspace.


def widened(operand, expert):
    if not isinstance(operand, tuple):
        return operand[expert].float()
    data, scale = operand
    return data[expert].float() * scale[expert].repeat_interleave(128, 0).repeat_interleave(128, 1)


def first_rows_in_fp32(problem):
    rows = torch.zeros_like(problem.x[:CHECKED_TOKENS], dtype=torch.float32)
    for token, row in enumerate(rows):
        for expert, weight in zip(problem.ids[0][token].tolist(), problem.weights[token], strict=True):
            gate, up = (widened(problem.w1, expert) @ problem.x[token].float()).chunk(2)
            row += weight * (widened(problem.w2, expert) @ (torch.nn.functional.silu(gate) * up))
    return rows


def engine_calls(problem, is_fp8):
    """Each as vLLM runs it on one rank: quantising, both products and the sum."""
    from vllm.model_executor.layers.fused_moe import config as settings
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

    shape, (w1, s1), (w2, s2) = problem.shape, *(w if is_fp8 else (w, None) for w in (problem.w1, problem.w2))
    layer = settings.FusedMoEConfig(
        num_experts=shape.experts, num_local_experts=shape.experts, num_logical_experts=shape.experts,
        experts_per_token=shape.top_k, hidden_dim=shape.hidden, intermediate_size=shape.inner, device="cuda",
        activation=MoEActivation.SILU, routing_method=settings.RoutingMethodType.Renormalize, in_dtype=torch.bfloat16,
        moe_parallel_config=settings.FusedMoEParallelConfig.make_no_parallel(),
    )  # fmt: skip
    scales = settings.FusedMoEQuantConfig.make()
    if is_fp8:
        scales = settings.fp8_w8a8_moe_quant_config(s1, s2, block_shape=[128, 128])

    def call_of(kind):
        kernel = FusedMoEKernel(
            maybe_make_prepare_finalize(layer, scales, allow_new_interface=True), kind(layer, scales)
        )
        return lambda copy: kernel.apply(
            problem.x, w1, w2, problem.weights, problem.ids[copy], MoEActivation.SILU, shape.experts, None, False
        )

    return {"Triton": call_of(TritonExperts)} | ({"DeepGEMM": call_of(DeepGemmExperts)} if is_fp8 else {})


def measure(shape, is_fp8):
    problem = MoeProblem(shape)
    if not is_fp8:
        problem.w1, problem.w2 = (
            torch.stack([widened(w, e).bfloat16() for e in range(shape.experts)]) for w in (problem.w1, problem.w2)
        )
    calls, expected = {"Warpmill": problem.warpmill(), **engine_calls(problem, is_fp8)}, first_rows_in_fp32(problem)
    for name, call in calls.items():  # This also grows vLLM's workspace, before any graph has its address.
        if not ((call(0)[:CHECKED_TOKENS] - expected).norm(dim=1) <= 0.1 * expected.norm(dim=1)).all():
            raise RuntimeError(f"{name} disagrees with FP32 on {shape}")
    return raced(str(shape), calls, problem.copies, fp8=is_fp8)


def raced(layer, calls, copies, **facts):
    us = race_in_a_model(calls, copies)
    peers = [time for name, time in us.items() if name != "Warpmill"]
    ratio = round(min(peers) / us["Warpmill"], 3) if peers else None
    return {"card": torch.cuda.get_device_name(), "layer": layer, **facts, "us": us, "ratio": ratio}


def mxfp4_layer(config, shape, backend, weights):
    """A function of tokens and logits, from the layer that a model would make. "auto" is ours."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    from warpmill.engines.vllm._model import take_layers

    kind = {"quant_config": Mxfp4Config()}
    if "gpt-oss" in shape.name:
        kind = {"quant_config": GptOssMxfp4Config(), "activation": "swigluoai", "has_bias": True}
    config.kernel_config.moe_backend, device = backend, config.device_config.device
    sizes, alone = (shape.experts, shape.top_k, shape.hidden, shape.inner), {"tp_size": 1, "dp_size": 1, "pcp_size": 1}
    with device:
        runner = FusedMoEFactory(*sizes, params_dtype=torch.bfloat16, prefix=f"{shape.name}.{backend}", **kind, **alone)
    for matrix, w in zip(("w13", "w2"), weights, strict=True):
        for name, tensor in ("weight", w.codes), ("weight_scale", w.scales):
            getattr(runner.routed_experts, f"{matrix}_{name}")[:, : tensor.shape[1], : tensor.shape[2]] = tensor
    if backend == "auto" and not (line := take_layers(runner)).endswith("left nothing"):
        raise RuntimeError(line)
    process_weights_after_loading(runner, config.model_config, device)

    def call(x, logits):
        padded = runner._maybe_pad_hidden_states(None, x)[0]
        unshared = {"shared_experts_input": None, "shared_experts_overlapping": False}
        return runner._apply_quant_method(hidden_states=padded, router_logits=logits, **unshared)[1]

    return call


def check_mxfp4(call, shape, weights, x, logits):
    best, ids = logits[0].float().cpu().topk(shape.top_k)
    chosen = (decoded(w._replace(codes=w.codes[ids], scales=w.scales[ids])).float() for w in weights)
    gate = gpt_oss_gate if "gpt-oss" in shape.name else swiglu
    expected = experts(x[:1].cpu(), best.softmax(0)[None], torch.arange(shape.top_k)[None], *chosen, gate)[0]
    if not (call(x, logits)[0, : shape.hidden].cpu() - expected).norm() <= 0.03 * expected.norm():
        raise RuntimeError("it disagrees with FP32")


def measure_mxfp4(config, shape):
    """With routing, which triton_kernels does itself. A peer that does not run here is skipped, with the reason."""
    draw, device = torch.Generator().manual_seed(0), config.device_config.device
    sizes = (2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)
    weights = [drawn(draw, "mxfp4", shape.experts, n, k, size=0.2 * k**-0.5) for n, k in sizes]
    x = torch.randn(MXFP4_TOKENS[0], shape.hidden, generator=draw).to(device, torch.bfloat16)
    # Each call has its own routing, so that it does not find its weights in L2. No two logits of a token tie.
    logits = (torch.rand(32, len(x), shape.experts, generator=draw).argsort() / 64).to(device, torch.bfloat16)
    backends = {"Warpmill": "auto", "humming": "humming", "Marlin": "marlin"}
    backends["triton_kernels"] = "triton" if "gpt-oss" in shape.name else "triton_unfused"
    layers, skipped = {}, {}
    for name, backend in backends.items():
        try:
            call = mxfp4_layer(config, shape, backend, weights)
            check_mxfp4(call, shape, weights, x, logits[0])
            layers[name] = call
        except Exception as fault:
            if name == "Warpmill":
                raise
            skipped[name] = repr(fault)[:200]
    for tokens in MXFP4_TOKENS:
        calls = {name: lambda copy, f=f, t=tokens: f(x[:t], logits[copy, :t]) for name, f in layers.items()}
        for call in calls.values():  # Peers compile outside the graphs.
            call(0)
        yield raced(f"{shape.name}, {tokens} even", calls, 32 if tokens <= 16 else 2, mxfp4=True, skipped=skipped)


def mxfp4_config(folder):
    """vLLM's 4-bit methods ask for a model's configuration, and any will do."""
    from vllm.engine.arg_utils import EngineArgs

    write(folder, "plain")
    how = {"skip_tokenizer_init": True, "enforce_eager": True, "max_num_batched_tokens": MXFP4_TOKENS[0]}
    return EngineArgs(str(folder), **how).create_engine_config()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    formats = parser.add_mutually_exclusive_group()
    for name in "--bf16", "--mxfp4":
        formats.add_argument(name, action="store_true", help="in place of FP8 in blocks of 128")
    parser.add_argument("--only", default="", help="the layers whose name has this text")
    options = parser.parse_args()
    sys.path.append(str(vllm_site.FETCHED))
    # Without powers of two, vLLM reads the same weights as we do, and fuses its gate with its quantiser.
    os.environ.update(vllm_site.OFFLINE, VLLM_USE_DEEP_GEMM_E8M0="0", VLLM_LOGGING_STREAM="ext://sys.stderr")
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda"))
    with tempfile.TemporaryDirectory() as folder:
        config = mxfp4_config(Path(folder)) if options.mxfp4 else VllmConfig()
    with set_current_vllm_config(config), torch.inference_mode():
        for shape in MXFP4_LAYERS if options.mxfp4 else SHAPES:
            if options.only in str(shape):
                for result in measure_mxfp4(config, shape) if options.mxfp4 else [measure(shape, not options.bf16)]:
                    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
