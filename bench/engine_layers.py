"""Races `warpmill.moe` against vLLM's own kernels for experts. docs/performance.md describes it."""

import argparse
import json

import torch
from engine_race import raced, vllm_as_a_library
from moe_problems import SHAPES, MoeProblem

CHECKED_TOKENS = 4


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bf16", action="store_true", help="in place of FP8 in blocks of 128")
    parser.add_argument("--only", default="", help="the layers whose name has this text")
    options = parser.parse_args()
    with vllm_as_a_library():
        for shape in SHAPES:
            if options.only in str(shape):
                print(json.dumps(measure(shape, not options.bf16)), flush=True)


if __name__ == "__main__":
    main()
