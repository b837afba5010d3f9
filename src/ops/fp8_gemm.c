/* wm_fp8_gemm. */
#include <inttypes.h>

#include "ops/call.h"

static wm_status check_scales(const wm_fp8_gemm_args *x, wm_problem *p) {
    const bool a_is_packed = x->a_scale.type == WM_INT32, b_is_packed = x->b_scale.type == WM_INT32;
    const int64_t blocks = wm_ceil_div(p->k, SCALE_BLOCK), words = wm_ceil_div(p->k, 4 * SCALE_BLOCK);
    WM_TRY(wm_check_matrix("a_scale", &x->a_scale, x->layout == WM_MASKED,
                           (int64_t[]){p->groups, p->m, a_is_packed ? words : blocks},
                           a_is_packed ? WM_RULES("M, ceil(K / 512)") : WM_RULES("M, ceil(K / 128)")));

    if (x->b_scale_rows != 0 && x->b_scale_rows != 1 && x->b_scale_rows != SCALE_BLOCK)
        return WM_FAIL(x->b_scale_rows < 0 ? WM_INVALID_ARGUMENT : WM_UNSUPPORTED,
                       "b_scale_rows is %" PRId64 ": it must be 128 or 1, or 0 to take it from b_scale",
                       x->b_scale_rows);
    p->b_scale_per_row =
        p->n > 1 && (x->b_scale_rows ? x->b_scale_rows == 1 : wm_size_from_end(&x->b_scale, 2) == p->n);
    const int64_t shape[] = {p->groups, p->b_scale_per_row ? p->n : wm_ceil_div(p->n, SCALE_BLOCK),
                             b_is_packed ? words : blocks};
    const char *const *const rules[2][2] = {
        {WM_RULES("ceil(N / 128), ceil(K / 128)"), WM_RULES("ceil(N / 128), ceil(K / 512)")},
        {WM_RULES("N, ceil(K / 128)"), WM_RULES("N, ceil(K / 512)")}};
    const wm_status status =
        wm_check_matrix("b_scale", &x->b_scale, x->layout != WM_DENSE, shape, rules[p->b_scale_per_row][b_is_packed]);
    if (status != WM_OK && !x->b_scale_rows && !p->b_scale_per_row)
        wm_set_error("%s, or have N = %d rows", wm_last_error(), p->n);
    return status;
}

static wm_status check_shapes(const wm_fp8_gemm_args *x, wm_problem *p) {
    const bool is_masked = x->layout == WM_MASKED, is_grouped = x->layout != WM_DENSE;
    WM_TRY(wm_check_rank("a", &x->a, 2 + is_masked, WM_RULES("M, K")[is_masked]));
    WM_TRY(wm_check_rank("b", &x->b, 2 + is_grouped, WM_RULES("N, K")[is_grouped]));
    *p = (wm_problem){.layout = x->layout,
                      .m = wm_size_from_end(&x->a, 2),
                      .n = wm_size_from_end(&x->b, 2),
                      .k = wm_size_from_end(&x->b, 1),
                      .groups = wm_size_from_end(&x->b, 3)};
    const int64_t d_shape[] = {p->groups, p->m, p->n};
    WM_TRY(wm_check_matrix("a", &x->a, is_masked, (int64_t[]){p->groups, p->m, p->k}, WM_RULES("M, b's K")));
    WM_TRY(check_scales(x, p));
    WM_TRY(wm_check_matrix("d", &x->d, is_masked, d_shape, WM_RULES("M, N")));
    WM_TRY(wm_check_matrix("c", &x->c, is_masked, d_shape, WM_RULES("M, N")));
    return wm_check_shape("bias", &x->bias, 1 + is_grouped, (int64_t[]){p->groups, p->n} + !is_grouped,
                          WM_RULES("N")[is_grouped]);
}

wm_status wm_lower_fp8_gemm(const wm_fp8_gemm_args *args, const wm_options *options, bool will_run, wm_call *call) {
    wm_fp8_gemm_args ours, *x = &ours;
    WM_TRY(wm_read_struct("args", args, WM_SIZE_THROUGH(wm_fp8_gemm_args, start_alignment), x, sizeof *x));
    WM_TRY(wm_open_call(options, call));
    if (x->layout < WM_DENSE || x->layout > WM_MASKED)
        return WM_INVALID("layout is %d: it must be WM_DENSE, WM_CONTIGUOUS, WM_OFFSETS or WM_MASKED", x->layout);
    const wm_argument tensors[] = {
        {"a", &x->a, FP8_TYPES | (x->a_scale.type ? 0 : WM_TYPE_BIT(WM_BF16)), false, NULL},
        {"a_scale", &x->a_scale, x->a.type == WM_BF16 ? OPTIONAL : SCALE_TYPES, false, NULL},
        {"b", &x->b, FP8_TYPES, false, NULL},
        {"b_scale", &x->b_scale, SCALE_TYPES, false, NULL},
        {"d", &x->d, WIDE_TYPES, true, &x->c},
        {"c", &x->c, WIDE_TYPES | OPTIONAL, false, NULL},
        {"bias", &x->bias, WIDE_TYPES | OPTIONAL, false, NULL},
        {"index", &x->index, x->layout == WM_DENSE ? OPTIONAL : INDEX_TYPES, false, NULL},
        {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL},
    };
    WM_TRY(wm_check_tensors(tensors, WM_COUNT(tensors)));
    WM_TRY(check_shapes(x, &call->problem));
    WM_TRY(wm_read_index_and_status(&x->index, &x->status, x->start_alignment, call));
    if (will_run)
        WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors)));
    wm_gemm_params *g = &call->params;
    g->a = wm_view_of(&x->a);
    g->a_scale = wm_view_of(&x->a_scale);
    g->b = wm_view_of(&x->b);
    g->b_scale = wm_view_of(&x->b_scale);
    g->d = wm_view_of(&x->d);
    g->c = wm_view_of(&x->c);
    g->bias = wm_view_of(&x->bias);
    g->bias.group_stride = g->bias.row_stride;
    g->scaling = SCALING_BLOCKS;
    return wm_close_call(&x->a, x->expected_m, false, call);
}

wm_status wm_fp8_gemm(const wm_fp8_gemm_args *args, const wm_options *options, void *stream) {
    wm_call call;
    WM_TRY(wm_lower_fp8_gemm(args, options, true, &call));
    return wm_run_call(&call, stream);
}
