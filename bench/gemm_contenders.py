"""The contenders for a problem of gemm_problems.py."""

import itertools

import torch
from contenders import DEEP_GEMM, with_and_without_pdl
from problems import ceil_div

import warpmill


def _cublas(problem):
    shape, a, b, d, one = problem.shape, problem.a, problem.b, problem.d, torch.ones((), device="cuda")

    def call(copy):
        torch.backends.cuda.matmul.allow_tf32 = shape.dtype == "tf32"
        if shape.dtype == "e4m3":
            return torch._scaled_mm(a, b[copy], one, one, out_dtype=d.dtype, out=d)
        if shape.dtype == "int8":
            return torch._int_mm(a, b[copy], out=d)
        return torch.matmul(a, b[copy], out=d)

    return call


def _cublas_for_each(problem):
    def call(copy):
        for group, (start, end) in enumerate(itertools.pairwise(problem.edges)):
            torch.mm(problem.a[start:end], problem.b[copy][group], out=problem.d[start:end])

    return call


def _dense_call(library, problem):
    return lambda copy: library.bf16_gemm_nt(problem.a, problem.b[copy].T, problem.d)


def _prenorm_calls(library, problem):
    """Unsplit, and with the splits that engines ask for. A split call leaves its sum to the caller."""
    m, n, k = problem.shape.m, problem.shape.n, problem.shape.k
    filling = max(1, min(torch.cuda.get_device_properties().multi_processor_count // ceil_div(m, 64), k // 256))
    for name, splits in ("unsplit", None), ("16 splits", 16), ("filling splits", filling):
        d, squares = (problem.d.new_empty((splits,) * bool(splits) + shape) for shape in ((m, n), (m,)))

        def call(copy, d=d, squares=squares, splits=splits):
            library.tf32_hc_prenorm_gemm(*problem.inputs[copy], d, squares, splits)
            return d

        yield name, call


def peers(problem):
    shape, found, ends = problem.shape, {}, problem.offsets[1:]
    if shape.op == "gemm":
        found["cuBLAS"] = _cublas(problem)
        if DEEP_GEMM and (shape.dtype, shape.order, shape.groups, shape.k % 8) == ("bf16", "nt", 1, 0):
            found |= with_and_without_pdl("DeepGEMM", _dense_call(DEEP_GEMM, problem))
    elif shape.op == "prenorm":
        for name, call in _prenorm_calls(DEEP_GEMM, problem) if DEEP_GEMM else ():
            found |= with_and_without_pdl(f"DeepGEMM, {name}", call)
    else:
        found["torch._grouped_mm"] = lambda copy: torch._grouped_mm(problem.a, problem.b[copy], offs=ends)
        if shape.op == "grouped":
            found["cuBLAS"] = _cublas_for_each(problem)
    return found


def ours(problem):
    if problem.shape.op == "prenorm":
        return {f"Warpmill, {name}": call for name, call in _prenorm_calls(warpmill.deep_gemm, problem)}
    return {"Warpmill": problem.warpmill()}
