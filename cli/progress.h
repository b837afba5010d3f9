/* A progress bar on standard error, and compiling many plans behind one. */
#pragma once
#include "request.h"

/* Redraws in place on a terminal. Elsewhere it prints only the finished bar. */
void show_progress(const char *label, size_t done, size_t total);

/* Compiles the plans' kernels on all CPUs. */
wm_status compile_plans(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch,
                        const wm_plan_info *plans, size_t count);
