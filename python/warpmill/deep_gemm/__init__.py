"""DeepGEMM's calls, under its names and signatures. Each writes `d` and returns None.

`compiled_dims` and `disable_ue8m0_cast` are accepted and change nothing: sizes are never compiled in, and scales are
never rounded.
"""

from warpmill.deep_gemm._bf16 import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    k_grouped_bf16_gemm_tn_contiguous,
    m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    tf32_hc_prenorm_gemm,
)
from warpmill.deep_gemm._fp8 import (
    fp8_gemm_nt,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from warpmill.deep_gemm._switches import (
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    set_num_sms,
    set_pdl,
    use_deterministic_algorithms,
)

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "fp8_gemm_nt",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
    "set_pdl",
    "tf32_hc_prenorm_gemm",
    "use_deterministic_algorithms",
]
