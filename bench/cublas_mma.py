"""cuBLASLt's BF16 kernels that use mma.sync. On Hopper it never picks them itself."""

import ctypes
import functools
import itertools
import re
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import torch
from timing import race
from torch.profiler import ProfilerActivity, profile

# The values of cublasLt.h's enums. The tiles are 128 x 128, 128 x 256 and 256 x 128.
BF16, FP32, COMPUTE_FP32, TRANSPOSE_A = 14, 0, 68, 3
TYPES = COMPUTE_FP32, FP32, BF16, BF16, BF16, BF16
TILE, SWIZZLE, STAGES = 1, 4, 6
SETTINGS = {TILE: (20, 23, 24), SWIZZLE: (0, 1), STAGES: (0, 9, 10, 11, 12, 15, 16)}


def _done(status):
    if status:
        raise RuntimeError(f"cuBLASLt returned {status}")


def _created(create, *arguments):
    handle = c_void_p()
    _done(create(byref(handle), *arguments))
    return handle


def _accepted_calls(problem):
    """cuBLASLt's matrices are column-major, so its first operand is b."""
    lt = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.split('.')[0]}")
    m, n, k = problem.shape.m, problem.shape.n, problem.shape.k
    handle, product = _created(lt.cublasLtCreate), _created(lt.cublasLtMatmulDescCreate, COMPUTE_FP32, FP32)
    _done(lt.cublasLtMatmulDescSetAttribute(product, TRANSPOSE_A, byref(c_int(1)), c_size_t(4)))
    of_b, of_a, of_d = (
        _created(lt.cublasLtMatrixLayoutCreate, BF16, *map(c_int64, (rows, cols, rows)))
        for rows, cols in ((k, n), (k, m), (n, m))
    )

    def call(algorithm, copy):
        b, a, d = (c_void_p(tensor.data_ptr()) for tensor in (problem.b[copy], problem.a, problem.d))
        formula = byref(c_float(1)), b, of_b, a, of_a, byref(c_float(0)), d, of_d, d, of_d
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _done(lt.cublasLtMatmul(handle, product, *formula, algorithm, None, c_size_t(0), stream))

    ids, count = (c_int * 256)(), c_int()
    _done(lt.cublasLtMatmulAlgoGetIds(handle, *TYPES, len(ids), ids, byref(count)))
    for number, *values in itertools.product(ids[: count.value], *SETTINGS.values()):
        algorithm, findings = (c_int64 * 8)(), (c_int64 * 16)()
        if lt.cublasLtMatmulAlgoInit(handle, *TYPES, number, algorithm):
            continue
        for setting, value in zip(SETTINGS, values, strict=True):
            lt.cublasLtMatmulAlgoConfigSetAttribute(algorithm, setting, byref(c_int(value)), c_size_t(4))
        if not lt.cublasLtMatmulAlgoCheck(handle, product, of_b, of_a, of_d, of_d, algorithm, findings):
            yield functools.partial(call, algorithm)


def _kernel_of(call):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        call(0)
        torch.cuda.synchronize()
    return " ".join(event.name for event in trace.events() if event.device_type.name == "CUDA")


def fastest(problem):
    """Its name and its call, for a dense problem in the order `nt`. A kernel's name has its instruction's shape."""
    named = {(_kernel_of(call), i): call for i, call in enumerate(_accepted_calls(problem))}
    calls = {key: call for key, call in named.items() if re.search("16816|16x8x16", key[0])}
    us = race(calls, problem.copies, burst_us=1000, rounds=3)
    best = min(us, key=us.get)
    return best[0], calls[best]
