#include "describe.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* `groups` of 0 gives a plain matrix. A size that overflows gives a stride that the library refuses. */
static wm_tensor matrix(wm_tensor t, int32_t type, int64_t groups, int64_t rows, int64_t cols, bool is_column_major) {
    const int64_t unit = 16 / wm_type_bytes(type), pitch = divide_up(is_column_major ? rows : cols, unit) * unit;
    const int64_t shape[] = {groups, rows, cols};
    const int64_t strides[] = {pitch * (is_column_major ? cols : rows), is_column_major ? 1 : pitch,
                               is_column_major ? pitch : 1};
    t.type = type == TYPE_TF32 ? WM_FP32 : type;
    t.rank = groups ? 3 : 2;
    for (int i = 0; i < t.rank; i++) {
        t.shape[i] = shape[3 - t.rank + i];
        t.strides[i] = strides[3 - t.rank + i];
    }
    return t;
}

static wm_tensor vector(wm_tensor t, int32_t type, int64_t size) {
    t.type = type;
    t.rank = 1;
    t.shape[0] = size;
    t.strides[0] = 1;
    return t;
}

operands describe_operands(const request *r, int64_t m, int32_t device, int32_t device_index) {
    const wm_tensor place = {.device = device, .device_index = device_index};
    const bool is_batch = r->layout == WM_DENSE && r->groups > 1, groups_k = r->layout == WM_K_OFFSETS;
    const bool is_whole_batch = is_batch && r->kind == GEMM;
    const int64_t a_groups = r->layout == WM_MASKED || is_whole_batch ? r->groups : 0;
    const int64_t b_groups = (r->layout != WM_DENSE && !groups_k) || is_whole_batch ? r->groups : 0;
    const int64_t d_groups = is_batch || wm_stacks_outputs(r->layout) ? r->groups : 0,
                  blocks = divide_up(r->k, SCALE_BLOCK);
    operands x = {.workspace_bytes = INT64_MAX};
    x.at[A] = matrix(place, r->a_type, a_groups, m, r->k, r->order & 2);
    x.at[B] = r->kind == FP8_GEMM || r->kind == PRENORM_GEMM
                  ? matrix(place, r->b_type, b_groups, r->n, r->k, false)
                  : matrix(place, r->b_type, b_groups, r->k, r->n, r->order & 1);
    x.at[D] = matrix(place, r->d_type, d_groups, m, r->n, false);
    if (r->kind == FP8_GEMM) {
        if (r->a_type != WM_BF16)
            x.at[A_SCALE] = matrix(place, WM_FP32, a_groups, m, blocks, true);
        x.at[B_SCALE] =
            matrix(place, WM_FP32, b_groups, divide_up(r->n, r->b_scale_rows), blocks, r->b_scale_rows == 1);
    } else if (r->kind == GEMM && wm_is_fp8(r->a_type)) {
        x.at[A_SCALE] = x.at[B_SCALE] = vector(place, WM_FP32, 1);
    }
    if (r->accumulates)
        x.at[C] = x.at[D];
    if (r->has_bias)
        x.at[BIAS] = b_groups ? matrix(place, r->d_type, 0, b_groups, r->n, false) : vector(place, x.at[D].type, r->n);
    if (r->kind == PRENORM_GEMM)
        x.at[SQUARES] = d_groups ? matrix(place, WM_FP32, 0, d_groups, m, false) : vector(place, WM_FP32, m);
    if (r->layout != WM_DENSE)
        x.at[INDEX] = vector(place, WM_INT32, r->layout == WM_CONTIGUOUS ? m : r->groups + wm_has_offsets(r->layout));
    if (r->kind == GROUPED_GEMM)
        x.at[TABLE] = matrix(place, WM_INT64, 0, r->groups, TABLE_WORDS, false);
    return x;
}

wm_status lower_request(const request *r, const operands *x, const wm_options *options, bool will_run, wm_call *call) {
    static const double USUAL_SLOPE = 0.01;
    const wm_tensor *t = x->at;
    const double beta = r->accumulates;
    const uint32_t rounds = r->a_type == TYPE_TF32 ? WM_TF32 : 0;
    if (r->kind == FP8_GEMM) {
        const wm_fp8_gemm_args args = {sizeof args,
                                       r->layout,
                                       t[A],
                                       t[A_SCALE],
                                       t[B],
                                       t[B_SCALE],
                                       t[D],
                                       t[C],
                                       t[BIAS],
                                       t[INDEX],
                                       .b_scale_rows = r->b_scale_rows,
                                       .expected_m = r->expected_m};
        return wm_lower_fp8_gemm(&args, options, will_run, call);
    }
    if (r->kind == PRENORM_GEMM) {
        const wm_prenorm_gemm_args args = {sizeof args, 0, t[A], t[B], t[D], t[SQUARES]};
        return wm_lower_prenorm_gemm(&args, options, will_run, call);
    }
    if (r->kind == GROUPED_GEMM) {
        const uint32_t flags =
            rounds | (r->order & 2 ? WM_A_IS_COLUMN_MAJOR : 0) | (r->order & 1 ? WM_B_IS_COLUMN_MAJOR : 0);
        const int64_t rows = r->expected_m ? r->expected_m : divide_up(t[A].shape[0], r->groups);
        const wm_grouped_gemm_args args = {sizeof args,
                                           flags,
                                           t[TABLE],
                                           t[A].type,
                                           t[B].type,
                                           t[C].type,
                                           t[D].type,
                                           rows,
                                           r->n,
                                           r->k,
                                           .beta = &beta,
                                           .slope = USUAL_SLOPE,
                                           .activation = r->activation};
        return wm_lower_grouped_gemm(&args, options, will_run, call);
    }
    const wm_gemm_args args = {sizeof args,
                               r->layout,
                               t[A],
                               t[B],
                               t[D],
                               t[C],
                               t[BIAS],
                               t[A_SCALE],
                               t[B_SCALE],
                               t[INDEX],
                               .beta = &beta,
                               USUAL_SLOPE,
                               r->activation,
                               r->schedule,
                               r->expected_m,
                               x->workspace,
                               x->workspace_bytes,
                               rounds};
    return wm_lower_gemm(&args, options, will_run, call);
}

size_t tensor_bytes(const wm_tensor *tensor) {
    int64_t elements = 0;
    for (int i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] * tensor->strides[i] > elements)
            elements = tensor->shape[i] * tensor->strides[i];
    return (size_t)(elements * wm_type_bytes(tensor->type));
}

void print_problem(const request *r, int64_t m) {
    printf("%s M=%" PRId64 " N=%" PRId64 " K=%" PRId64, r->operand, m, r->n, r->k);
    if (r->layout != WM_DENSE || r->groups > 1)
        printf(" G=%" PRId64, r->groups);
}

wm_status list_plans(const wm_call *call, const char *arch, wm_plan_info **plans, size_t *count) {
    WM_TRY(wm_plans_of_call(call, arch, NULL, 0, count));
    if (!(*plans = calloc(*count, sizeof **plans)))
        return WM_NO_MEMORY();
    (*plans)->struct_size = sizeof **plans;
    const wm_status status = wm_plans_of_call(call, arch, *plans, *count, count);
    if (status != WM_OK)
        free(*plans);
    return status;
}
