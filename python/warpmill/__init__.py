"""Tensor-core matrix kernels for mixture-of-experts models. Importing it loads neither torch nor CUDA."""

from warpmill import _core, deep_gemm, flashinfer
from warpmill._gemm import Kernel, Plan, fp8_gemm, fp8_gemm_compile, fp8_gemm_plans
from warpmill._scales import column_major_scales, pack_ue8m0, quantize, unpack_ue8m0
from warpmill._types import BAD_COUNT, BAD_ID, BAD_OFFSET, BAD_SCALE

__version__ = _core.version()
__all__ = [
    "BAD_COUNT",
    "BAD_ID",
    "BAD_OFFSET",
    "BAD_SCALE",
    "Kernel",
    "Plan",
    "column_major_scales",
    "deep_gemm",
    "flashinfer",
    "fp8_gemm",
    "fp8_gemm_compile",
    "fp8_gemm_plans",
    "pack_ue8m0",
    "quantize",
    "unpack_ue8m0",
]
