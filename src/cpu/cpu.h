/* Every operation on host memory. Calls are checked and not empty. `thread_budget` is 0 for all of the CPUs. */
#pragma once
#include "shared/mqa.h"
#include "warpmill.h"

/* The CPUs that this thread may run on. */
int wm_cpu_count(void);

wm_status wm_cpu_gemm(const wm_gemm_params *params, int thread_budget);
void wm_cpu_mqa_logits(const wm_mqa_params *params, int thread_budget);
void wm_cpu_quantize(wm_quantize_params *params, int thread_budget);
void wm_cpu_convert_scales(const wm_convert_params *params);
