/* From a command line to a call. */
#pragma once
#include "ops/call.h"
#include "request.h"

enum { A, A_SCALE, B, B_SCALE, D, C, BIAS, SQUARES, INDEX, TABLE, TENSORS };

/* The tensors of any operation. Those that it lacks are left out. */
typedef struct {
    wm_tensor at[TENSORS];
    void *workspace;
    int64_t workspace_bytes;
} operands;

/* Tensors with no data yet, laid out as an engine would: rows start on 16 bytes, and a's scales are column-major. */
operands describe_operands(const request *r, int64_t m, int32_t device, int32_t device_index);

wm_status lower_request(const request *r, const operands *x, const wm_options *options, bool will_run, wm_call *call);

size_t tensor_bytes(const wm_tensor *tensor);

/* Such as "fp8-masked M=64 N=4096 K=7168 G=8", with no newline. */
void print_problem(const request *r, int64_t m);

/* All plans for a call, the chosen one first. The caller frees *plans. */
wm_status list_plans(const wm_call *call, const char *arch, wm_plan_info **plans, size_t *count);
