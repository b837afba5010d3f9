/* From a convolution's tensors to its GEMM: how they are loaded, and which are copied first. */
#pragma once
#include "ops/common/copies.h"

/* As wm_close_gemm, for the call's last step, which has its wm_conv and all its views but a, b and d. Those are given,
 * as NHWC or KRSC. */
wm_status wm_close_conv(wm_call *call, const wm_array tensors[3], bool rounds_to_tf32, wm_step *step);
