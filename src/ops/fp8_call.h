/* An FP8 GEMM call, checked and lowered to what the planner and the kernels take. */
#pragma once
#include "ops/check.h"

typedef struct {
    wm_fp8_gemm_args args;
    wm_options options;
    wm_problem problem;
    wm_config forced;
    wm_gemm_params params;
} wm_fp8_call;

/* `will_run` adds the checks of memory, which planning and compiling do not need. */
wm_status wm_lower_fp8_call(const wm_fp8_gemm_args *args, const wm_options *options, bool will_run, wm_fp8_call *call);
