/* Runs checked, non-empty calls on a GPU: finds the kernel, binds the pointers and launches it. */
#pragma once
#include "driver/driver.h"
#include "plan/config.h"
#include "plan/problem.h"
#include "shared/params.h"
#include "shared/spec.h"

typedef struct {
    int device_index;
    void *stream;
    bool uses_pdl;
    i32 sm_budget; /* 0 for all */
} wm_queue;

/* Refuses a plan that needs more than `workspace_bytes`. */
wm_status wm_launch_gemm(const wm_queue *queue, const wm_problem *problem, const wm_config *forced,
                         const wm_gemm_params *params, i64 workspace_bytes);
/* For a kernel whose blocks stride over the work. The queue caps their number, and decides on PDL. */
wm_status wm_launch_kernel(const wm_queue *queue, const wm_spec *spec, wm_launch launch, void *params);
wm_status wm_launch_pad_offsets(const wm_queue *queue, wm_pad_params *params);
wm_status wm_launch_upload(const wm_queue *queue, i64 *to, const i64 *words, i64 count);
wm_status wm_launch_quantize(const wm_queue *queue, wm_quantize_params *params);
wm_status wm_launch_convert_scales(const wm_queue *queue, wm_convert_params *params);

/* The kernel that wm_launch_quantize runs for a block of that size. */
wm_spec wm_quantize_spec(i32 rows, i32 cols, i32 x_type, i32 data_type);
