"""Warpmill and whichever peers can be imported, each as a function that runs a problem."""

import functools
import importlib

import torch
from problems import ceil_div

import warpmill


def _optional(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


DEEP_GEMM = _optional("deep_gemm")


def with_and_without_pdl(name, call):
    """For a call into DeepGEMM."""

    def run(pdl, copy):
        DEEP_GEMM.set_pdl(pdl)
        return call(copy)

    return {name: functools.partial(run, False), f"{name}, PDL": functools.partial(run, True)}


def deep_gemm_call(library, problem):
    shape, a, d, index = problem.shape, problem.a, problem.d, problem.index

    def call(copy):
        if shape.layout == "dense":
            library.fp8_gemm_nt(a, problem.b[copy], d)
        elif shape.layout == "ids":
            library.m_grouped_fp8_gemm_nt_contiguous(a, problem.b[copy], d, index)
        else:
            library.m_grouped_fp8_gemm_nt_masked(a, problem.b[copy], d, index, shape.expected_m)

    return call


def cublas_call(problem):
    """cuBLASLt's block scaling needs M in multiples of 4, so it gets padded copies."""
    m, padded = problem.shape.m, ceil_div(problem.shape.m, 4) * 4
    data, scale = problem.a
    rows = torch.arange(padded, device="cuda").clamp(max=m - 1)
    data, scale = data.view(torch.uint8)[rows].view(data.dtype), scale[rows].T.contiguous().T
    d = problem.d if padded == m else problem.d.new_empty(padded, problem.shape.n)

    def call(copy):
        weights, weight_scale = problem.b[copy]
        return torch._scaled_mm(data, weights.T, scale, weight_scale.T, out_dtype=d.dtype, out=d)[:m]

    return call


def peers(problem):
    found = {}
    if DEEP_GEMM:
        found |= with_and_without_pdl("DeepGEMM", deep_gemm_call(DEEP_GEMM, problem))
    if problem.shape.layout == "dense":
        found["cuBLASLt"] = cublas_call(problem)
    return found


def ours(problem):
    return {"Warpmill": problem.warpmill(), "Warpmill, drop-in": deep_gemm_call(warpmill.deep_gemm, problem)}


def check_agreement(problem, calls):
    """A time means nothing unless every contender computes the same thing."""
    unwritten = float("nan") if problem.d.is_floating_point() else -1
    problem.d.fill_(unwritten)
    expected = problem.warpmill()(0).float()
    valid = ~expected[..., 0].isnan()
    if valid.sum() != problem.shape.result_rows:
        raise RuntimeError(f"Warpmill wrote {valid.sum()} rows of {problem.shape}")
    expected = expected[valid]
    for name, call in calls.items():
        problem.d.fill_(unwritten)
        result = call(0)
        result = result if isinstance(result, torch.Tensor) else problem.d
        result = result.sum(0) if result.dim() > problem.d.dim() else result
        if not ((result[valid].float() - expected).abs() <= 0.02 * (expected.abs() + expected.std())).all():
            raise RuntimeError(f"{name} disagrees with Warpmill on {problem.shape}")
