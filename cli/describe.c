#include "describe.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "shared/numbers.h"

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* `groups` of 0 gives a plain matrix. A size that overflows gives a stride that the library refuses. */
static wm_tensor matrix(wm_tensor t, int32_t type, int64_t groups, int64_t rows, int64_t cols, bool is_column_major) {
    const int64_t unit = 16 / wm_type_bytes(type), pitch = divide_up(is_column_major ? rows : cols, unit) * unit;
    const int64_t shape[] = {groups, rows, cols};
    const int64_t strides[] = {pitch * (is_column_major ? cols : rows), is_column_major ? 1 : pitch,
                               is_column_major ? pitch : 1};
    t.type = type;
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

wm_fp8_gemm_args describe_call(const request *r, int64_t m, int32_t device, int32_t device_index) {
    const wm_tensor place = {.device = device, .device_index = device_index};
    const int64_t b_groups = r->layout == WM_DENSE ? 0 : r->groups, a_groups = r->layout == WM_MASKED ? r->groups : 0;
    const int64_t blocks = divide_up(r->k, SCALE_BLOCK);
    wm_fp8_gemm_args args = WM_INIT(wm_fp8_gemm_args);
    args.layout = r->layout;
    args.expected_m = r->expected_m;
    args.b_scale_rows = r->b_scale_rows;
    args.a = matrix(place, r->a_type, a_groups, m, r->k, false);
    if (r->a_type != WM_BF16)
        args.a_scale = matrix(place, WM_FP32, a_groups, m, blocks, true);
    args.b = matrix(place, r->b_type, b_groups, r->n, r->k, false);
    args.b_scale = matrix(place, WM_FP32, b_groups, divide_up(r->n, r->b_scale_rows), blocks, r->b_scale_rows == 1);
    args.d = matrix(place, r->d_type, a_groups, m, r->n, false);
    if (r->accumulates)
        args.c = args.d;
    if (r->has_bias)
        args.bias = b_groups ? matrix(place, r->d_type, 0, b_groups, r->n, false) : vector(place, r->d_type, r->n);
    if (b_groups)
        args.index = vector(place, WM_INT32, r->layout == WM_CONTIGUOUS ? m : r->groups + (r->layout == WM_OFFSETS));
    return args;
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
    if (r->layout != WM_DENSE)
        printf(" G=%" PRId64, r->groups);
}

wm_status list_plans(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch, wm_plan_info **plans,
                     size_t *count) {
    WM_TRY(wm_fp8_gemm_plans(args, options, arch, NULL, 0, count));
    if (!(*plans = calloc(*count, sizeof **plans)))
        return WM_NO_MEMORY();
    (*plans)->struct_size = sizeof **plans;
    const wm_status status = wm_fp8_gemm_plans(args, options, arch, *plans, *count, count);
    if (status != WM_OK)
        free(*plans);
    return status;
}
