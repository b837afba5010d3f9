#include "launcher.h"

#include <stdio.h>
#include <stdlib.h>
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

/* Makes the lists of wm_operands from a table on the host. They are the caller's to free. */
static wm_status list_problems(const wm_operands *x, wm_tensor **lists) {
    const wm_tensor *table = &x->at[TABLE];
    const int64_t count = table->shape[0];
    if (count < 0 || count > 1 << 24 || table->shape[1] != TABLE_WORDS ||
        (count &&
         (!table->data || (uintptr_t)table->data % 8 || table->strides[0] != TABLE_WORDS || table->strides[1] != 1)))
        return WM_INVALID("table is on the host: it must be an array of up to 2^24 wm_gemm_problem, of shape [G, 15]");
    if (!*lists && !(*lists = malloc((size_t)(4 * count + 1) * sizeof **lists)))
        return WM_NO_MEMORY();
    for (int64_t i = 0; i < count; i++) {
        const wm_gemm_problem *p = (const wm_gemm_problem *)table->data + i;
#define MATRIX(slot, name, rows, cols)                                                                                 \
    (wm_tensor){p->name.data,                                                                                          \
                x->at[slot].type,                                                                                      \
                table->device,                                                                                         \
                table->device_index,                                                                                   \
                2,                                                                                                     \
                {rows, cols},                                                                                          \
                {p->name.row_stride, p->name.col_stride}}
        (*lists)[i] = MATRIX(A, a, p->m, p->k);
        (*lists)[count + i] = MATRIX(B, b, p->k, p->n);
        (*lists)[2 * count + i] = MATRIX(C, c, p->m, p->n);
        (*lists)[3 * count + i] = MATRIX(D, d, p->m, p->n);
#undef MATRIX
    }
    return WM_OK;
}

static wm_status lower_as(const wm_emitted_call *given, wm_aim aim, wm_tensor **lists, wm_call *call) {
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
    if (given->table_is_on_host)
        WM_TRY(list_problems(&x, lists));
    x.lists = *lists;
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
static wm_status lower(const wm_emitted_call *given, wm_purpose purpose, wm_tensor **lists, wm_call *call) {
    static const wm_copying WAYS[] = {COPY_IF_IT_PAYS, COPY_ALWAYS};
    wm_aim aim = {purpose, wm_aim_to_plan(wm_emitted.arch).arch, COPY_NEVER};
    for (size_t i = 0; i < WM_COUNT(WAYS) && (given->device >= 0 || purpose != TO_RUN); i++) {
        wm_plan plan;
        WM_TRY(lower_as(given, (wm_aim){purpose, aim.arch, WAYS[i]}, lists, call));
        if (wm_step_in_place(call, 0)->is_idle ||
            (plan_gemm(call, &plan) == WM_OK && !plan.config.family->is_last_resort && !wm_is_crowded_by_copies(call)))
            return WM_OK;
    }
    return lower_as(given, aim, lists, call);
}

wm_status wm_emitted_run(const wm_emitted_call *given, void *stream) {
    wm_call call;
    wm_tensor *lists = NULL;
    wm_status status = lower(given, TO_RUN, &lists, &call);
    if (status == WM_OK)
        status = wm_run_call(&call, stream);
    free(lists);
    return status;
}

static wm_status name_plan(const wm_call *call, char *name) {
    wm_plan plan;
    snprintf(name, WM_PLAN_NAME_BYTES, "none");
    if (wm_step_in_place(call, 0)->is_idle)
        return WM_OK;
    WM_TRY(plan_gemm(call, &plan));
    wm_name_config(&plan.config, name, WM_PLAN_NAME_BYTES);
    return WM_OK;
}

wm_status wm_emitted_plan(const wm_emitted_call *given, int64_t *bytes, char *name) {
    wm_call call;
    wm_tensor *lists = NULL;
    wm_status status = lower(given, TO_PLAN, &lists, &call);
    if (status == WM_OK)
        status = bytes ? wm_workspace_of_call(&call, bytes) : name_plan(&call, name);
    free(lists);
    return status;
}
