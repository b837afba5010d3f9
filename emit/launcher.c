#include "launcher.h"

#include <stdio.h>
#include <string.h>

#include "exec/gpu.h"

/* Gives a described tensor the caller's memory and sizes. With no strides, it has no gaps and keeps its order. */
static void take_tensor(const void *data, const int64_t *shape, const int64_t *strides, wm_tensor *t) {
    static const int CHANNELS_LAST[] = {0, 2, 3, 1};
    const int last = t->rank - 1;
    const bool is_column_major = t->strides[last] != 1,
               has_strides = strides[0] || strides[1] || strides[2] || strides[3];
    int64_t step = 1;
    t->data = (void *)data;
    for (int i = last; i >= 0; i--) {
        const int at = t->rank == 4 ? CHANNELS_LAST[i] : is_column_major && i >= last - 1 ? 2 * last - 1 - i : i;
        t->shape[at] = shape[at];
        t->strides[at] = has_strides ? strides[at] : step;
        if (__builtin_mul_overflow(step, shape[at], &step))
            step = INT64_MAX; /* which the checks refuse */
    }
}

static wm_status lower_as(const wm_emitted_call *given, wm_aim aim, wm_call *call) {
    if (given->device < -1)
        return WM_INVALID("device is %d: it must be a CUDA ordinal, or -1 for the host", given->device);
    wm_shape shape = wm_emitted.shape;
    const bool is_on_host = given->device < 0;
    shape.expected_m = given->expected_m ? given->expected_m : shape.expected_m;
    shape.accumulates = shape.kind == FP8_GEMM ? shape.accumulates : given->beta != 0;
    wm_operands x =
        wm_describe_operands(&shape, shape.ms[0], is_on_host ? WM_CPU : WM_CUDA, is_on_host ? 0 : given->device);
    if (shape.kind == CONV2D) {
        memcpy(shape.conv.stride, given->stride, sizeof shape.conv.stride);
        memcpy(shape.conv.padding, given->padding, sizeof shape.conv.padding);
        memcpy(shape.conv.dilation, given->dilation, sizeof shape.conv.dilation);
        shape.conv.split_k_mode =
            given->split_k_mode == (int32_t)given->split_k_mode ? (int32_t)given->split_k_mode : -1;
        shape.conv.split_k_slices = given->split_k_slices;
    }
    if (given->at[STATUS].data)
        x.at[STATUS] = wm_describe_status(&x);
    for (int i = 0; i < GEMM_TENSORS; i++)
        if (x.at[i].type && given->at[i].shape)
            take_tensor(given->at[i].data, given->at[i].shape, given->at[i].strides, &x.at[i]);
    x.alpha = given->alpha;
    x.beta = given->beta;
    x.workspace = aim.purpose == TO_RUN ? given->workspace : NULL;
    x.workspace_bytes = wm_quantizes_in_kernel(&shape) ? 0 : aim.purpose == TO_RUN ? given->workspace_bytes : INT64_MAX;
    WM_TRY(wm_lower_shape(&shape, &x, &shape.options, aim, call));
    /* There may be no other plan than one that streams, so a missing workspace is refused, not worked round. */
    wm_problem *problem = &call->steps[wm_step_in_place(call, 0) - call->steps].problem;
    problem->terms.workspace_bytes =
        (shape.kind == GEMM || shape.kind == CONV2D) && shape.layout == WM_DENSE ? INT64_MAX : 0;
    problem->has_alpha = shape.kind != FP8_GEMM && shape.kind != PRENORM_GEMM;
    return WM_OK;
}

static wm_status plan_gemm(const wm_call *call, wm_plan *plan) {
    wm_target target;
    WM_TRY(wm_find_target(call->device == WM_CUDA ? NULL : wm_emitted.arch, call->device_index, &target));
    return wm_plan_step(call, wm_step_in_place(call, 0), &target, plan);
}

/* Copies also pay wherever the call would otherwise have no kernel but the general one. */
static wm_status lower(const wm_emitted_call *given, wm_purpose purpose, wm_call *call) {
    static const wm_copying WAYS[] = {COPY_IF_IT_PAYS, COPY_ALWAYS};
    wm_aim aim = {purpose, wm_aim_to_plan(wm_emitted.arch).arch, COPY_NEVER};
    for (size_t i = 0; i < WM_COUNT(WAYS) && (given->device >= 0 || purpose != TO_RUN); i++) {
        wm_plan plan;
        WM_TRY(lower_as(given, (wm_aim){purpose, aim.arch, WAYS[i]}, call));
        if (wm_step_in_place(call, 0)->is_idle ||
            (plan_gemm(call, &plan) == WM_OK && !plan.config.family->is_last_resort && !wm_is_crowded_by_copies(call)))
            return WM_OK;
    }
    return lower_as(given, aim, call);
}

wm_status wm_emitted_run(const wm_emitted_call *given, void *stream) {
    wm_call call;
    WM_TRY(lower(given, TO_RUN, &call));
    return wm_run_call(&call, stream);
}

wm_status wm_emitted_plan(const wm_emitted_call *given, int64_t *bytes, char *name) {
    wm_call call;
    wm_plan plan;
    WM_TRY(lower(given, TO_PLAN, &call));
    if (bytes)
        return wm_workspace_of_call(&call, bytes);
    snprintf(name, WM_PLAN_NAME_BYTES, "none");
    if (wm_step_in_place(&call, 0)->is_idle)
        return WM_OK;
    WM_TRY(plan_gemm(&call, &plan));
    wm_name_config(&plan.config, name, WM_PLAN_NAME_BYTES);
    return WM_OK;
}
