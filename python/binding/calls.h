/* A GEMM call that has been read from Python. It is run, or else answers an inquiry: see warpmill/_inspect.py. */
#pragma once
#include "arguments.h"

typedef struct {
    wm_status (*run)(const void *args, const wm_options *options, void *stream);
    wm_status (*plans)(const void *args, const wm_options *options, const char *arch, wm_plan_info *plans,
                       size_t capacity, size_t *count);
    wm_status (*compile)(const void *args, const wm_options *options, const char *arch, wm_kernel_info *info);
} operation;

extern const operation fp8_gemm_operation, gemm_operation, grouped_gemm_operation, prenorm_gemm_operation,
    conv2d_operation, moe_operation, mqa_logits_operation;

typedef struct {
    const operation *operation;
    const void *args;
    wm_options options;
    PyObject *inquiry;      /* NULL to run it */
    PyObject *first_object; /* a tensor of the call, which gives the device and the stream */
    const wm_tensor *first;
} call;

/* Returns None, or NULL with an exception set. */
PyObject *finish_call(const call *c);

/* The same, with `bytes` from the framework's allocator put in `*workspace` meanwhile. */
PyObject *finish_call_with_workspace(const call *c, int64_t bytes, void **workspace);
