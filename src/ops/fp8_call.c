#include "ops/fp8_call.h"

#include <inttypes.h>

/* Keeps every tile number below 2^31. An output this large would not fit in any memory. */
static const int64_t LARGEST_OUTPUT = (int64_t)1 << 38;

static wm_status check_ranks(const wm_fp8_gemm_args *x) {
    const int a_rank = x->layout == WM_MASKED ? 3 : 2, b_rank = x->layout == WM_DENSE ? 2 : 3;
    if (x->a.rank != a_rank)
        return WM_INVALID("a has shape %s: it must be %s", wm_list(x->a.shape, x->a.rank).text,
                          a_rank == 3 ? "[G, M, K]" : "[M, K]");
    if (x->b.rank != b_rank)
        return WM_INVALID("b has shape %s: it must be %s", wm_list(x->b.shape, x->b.rank).text,
                          b_rank == 3 ? "[G, N, K]" : "[N, K]");
    return WM_OK;
}

/* Checks a shape that starts with G if `is_grouped`. `rules` has the shape in symbols without G and with it. */
static wm_status check_matrix(const char *name, const wm_tensor *t, bool is_grouped, const int64_t shape[3],
                              const char *const rules[2]) {
    return wm_check_shape(name, t, 2 + is_grouped, shape + !is_grouped, rules[is_grouped]);
}

#define RULES(shape) ((const char *const[]){"[" shape "]", "[G, " shape "]"})

static wm_status check_scales(const wm_fp8_gemm_args *x, wm_problem *p) {
    const bool a_is_packed = x->a_scale.type == WM_INT32, b_is_packed = x->b_scale.type == WM_INT32;
    const int64_t blocks = wm_ceil_div(p->k, SCALE_BLOCK), words = wm_ceil_div(p->k, 4 * SCALE_BLOCK);
    WM_TRY(check_matrix("a_scale", &x->a_scale, x->layout == WM_MASKED,
                        (int64_t[]){p->groups, p->m, a_is_packed ? words : blocks},
                        a_is_packed ? RULES("M, ceil(K / 512)") : RULES("M, ceil(K / 128)")));

    if (x->b_scale_rows != 0 && x->b_scale_rows != 1 && x->b_scale_rows != SCALE_BLOCK)
        return WM_FAIL(x->b_scale_rows < 0 ? WM_INVALID_ARGUMENT : WM_UNSUPPORTED,
                       "b_scale_rows is %" PRId64 ": it must be 128 or 1, or 0 to take it from b_scale",
                       x->b_scale_rows);
    p->b_scale_per_row =
        p->n > 1 && (x->b_scale_rows ? x->b_scale_rows == 1 : wm_size_from_end(&x->b_scale, 2) == p->n);
    const int64_t shape[] = {p->groups, p->b_scale_per_row ? p->n : wm_ceil_div(p->n, SCALE_BLOCK),
                             b_is_packed ? words : blocks};
    const char *const *const rules[2][2] = {
        {RULES("ceil(N / 128), ceil(K / 128)"), RULES("ceil(N / 128), ceil(K / 512)")},
        {RULES("N, ceil(K / 128)"), RULES("N, ceil(K / 512)")}};
    const wm_status status =
        check_matrix("b_scale", &x->b_scale, x->layout != WM_DENSE, shape, rules[p->b_scale_per_row][b_is_packed]);
    if (status != WM_OK && !x->b_scale_rows && !p->b_scale_per_row)
        wm_set_error("%s, or have N = %d rows", wm_last_error(), p->n);
    return status;
}

static wm_status check_shapes(const wm_fp8_gemm_args *x, wm_problem *p) {
    const bool is_masked = x->layout == WM_MASKED, is_grouped = x->layout != WM_DENSE;
    const int64_t d_shape[] = {p->groups, p->m, p->n};
    WM_TRY(check_matrix("a", &x->a, is_masked, (int64_t[]){p->groups, p->m, p->k}, RULES("M, b's K")));
    WM_TRY(check_scales(x, p));
    WM_TRY(check_matrix("d", &x->d, is_masked, d_shape, RULES("M, N")));
    WM_TRY(check_matrix("c", &x->c, is_masked, d_shape, RULES("M, N")));
    WM_TRY(wm_check_shape("bias", &x->bias, 1 + is_grouped, (int64_t[]){p->groups, p->n} + !is_grouped,
                          is_grouped ? "[G, N]" : "[N]"));
    const int64_t entries[] = {0, p->m, (int64_t)p->groups + 1, p->groups};
    const char *const rules[] = {"", "one id for each row", "G + 1 offsets", "one count for each group"};
    WM_TRY(wm_check_shape("index", &x->index, 1, &entries[x->layout], rules[x->layout]));
    WM_TRY(wm_check_status_word(&x->status));
    if (x->expected_m < 0)
        return WM_INVALID("expected_m is %" PRId64 ": it must be positive, or 0 if unknown", x->expected_m);
    if ((int64_t)p->m * p->n > LARGEST_OUTPUT)
        return WM_FAIL(WM_UNSUPPORTED, "d has shape %s: M * N may not pass 2^38", wm_list(x->d.shape, x->d.rank).text);
    return WM_OK;
}

/* TMA takes strides that are multiples of 16 bytes, below 2^40. */
static bool fits_tma(const wm_tensor *tensor, const wm_view *view) {
    const bool repeats = (wm_size_from_end(tensor, 2) > 1 && !view->row_stride) ||
                         (wm_size_from_end(tensor, 3) > 1 && !view->group_stride);
    return view->is_vector && !repeats &&
           ((view->row_stride | view->group_stride) * wm_type_bytes(view->type)) >> 40 == 0;
}

static void describe(wm_fp8_call *call) {
    const wm_fp8_gemm_args *x = &call->args;
    wm_problem *p = &call->problem;
    wm_gemm_params *g = &call->params;
    *g = (wm_gemm_params){
        .a = wm_view_of(&x->a),
        .a_scale = wm_view_of(&x->a_scale),
        .b = wm_view_of(&x->b),
        .b_scale = wm_view_of(&x->b_scale),
        .d = wm_view_of(&x->d),
        .c = wm_view_of(&x->c),
        .bias = wm_view_of(&x->bias),
        .schedule = {.index = x->index.data,
                     .index_stride = wm_view_of(&x->index).col_stride,
                     .status = x->status.type ? x->status.data : NULL,
                     .m = p->m,
                     .n = p->n,
                     .groups = p->groups},
        .layout = x->layout,
        .index_is_64_bit = x->index.type == WM_INT64,
        .k = p->k,
        .b_scale_shift = p->b_scale_per_row ? 0 : 7,
    };
    g->bias.group_stride = g->bias.row_stride;

    p->group_rows = wm_guess_group_rows(p, x->expected_m);
    p->may_be_padding = x->layout == WM_CONTIGUOUS && !x->expected_m;
    p->a_type = x->a.type;
    p->b_type = x->b.type;
    p->d_type = x->d.type;
    p->c_type = x->c.type;
    p->bias_type = x->bias.type;
    p->a_scale_type = x->a_scale.type;
    p->b_scale_type = x->b_scale.type;
    p->index_type = x->index.type;
    p->operands = !fits_tma(&x->a, &g->a)   ? A_UNFIT_FOR_TMA
                  : !fits_tma(&x->b, &g->b) ? B_UNFIT_FOR_TMA
                                            : OPERANDS_FIT_TMA;
    p->d_fits_tma = fits_tma(&x->d, &g->d) && p->n % 8 == 0;
    p->sm_budget = (i32)call->options.sm_budget;
    p->batch_invariant = (call->options.flags & WM_BATCH_INVARIANT) != 0;
    p->constant_weights = (call->options.flags & WM_CONSTANT_WEIGHTS) != 0;
}

wm_status wm_lower_fp8_call(const wm_fp8_gemm_args *args, const wm_options *options, bool will_run, wm_fp8_call *call) {
    wm_fp8_gemm_args *x = &call->args;
    WM_TRY(wm_read_struct("args", args, WM_SIZE_THROUGH(wm_fp8_gemm_args, expected_m), x, sizeof *x));
    WM_TRY(wm_read_options(options, &call->options));
    if (x->layout < WM_DENSE || x->layout > WM_MASKED)
        return WM_INVALID("layout is %d: it must be WM_DENSE, WM_CONTIGUOUS, WM_OFFSETS or WM_MASKED", x->layout);
    const wm_argument tensors[] = {
        {"a", &x->a, FP8_TYPES | (x->a_scale.type ? 0 : WM_TYPE_BIT(WM_BF16)), false},
        {"a_scale", &x->a_scale, x->a.type == WM_BF16 ? OPTIONAL : SCALE_TYPES, false},
        {"b", &x->b, FP8_TYPES, false},
        {"b_scale", &x->b_scale, SCALE_TYPES, false},
        {"d", &x->d, WIDE_TYPES, true},
        {"c", &x->c, WIDE_TYPES | OPTIONAL, false},
        {"bias", &x->bias, WIDE_TYPES | OPTIONAL, false},
        {"index", &x->index, x->layout == WM_DENSE ? OPTIONAL : INDEX_TYPES, false},
        {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true},
    };
    WM_TRY(wm_check_tensors(tensors, WM_COUNT(tensors)));
    WM_TRY(check_ranks(x));
    call->problem = (wm_problem){.layout = x->layout,
                                 .m = wm_size_from_end(&x->a, 2),
                                 .n = wm_size_from_end(&x->b, 2),
                                 .k = wm_size_from_end(&x->b, 1),
                                 .groups = wm_size_from_end(&x->b, 3)};
    WM_TRY(check_shapes(x, &call->problem));
    if (will_run)
        WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), &x->c));
    describe(call);
    call->forced = wm_open_config(CHOOSE, 0, 0);
    return call->options.plan ? wm_parse_config(call->options.plan, &call->forced) : WM_OK;
}
