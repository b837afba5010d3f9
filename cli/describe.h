/* From a command line to the arguments of a call. */
#pragma once
#include "request.h"

/* Tensors with no data yet, laid out as an engine would: rows start on 16 bytes, and a's scales are column-major. */
wm_fp8_gemm_args describe_call(const request *r, int64_t m, int32_t device, int32_t device_index);

size_t tensor_bytes(const wm_tensor *tensor);

/* Such as "fp8-masked M=64 N=4096 K=7168 G=8", with no newline. */
void print_problem(const request *r, int64_t m);

/* All plans for a call, the chosen one first. The caller frees *plans. */
wm_status list_plans(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch, wm_plan_info **plans,
                     size_t *count);
