/* wm_fp8_gemm. */
#include <inttypes.h>

#include "families/table.h"
#include "ops/common/gemm_step.h"
#include "shared/quantize.h"

static wm_status read_formats(const wm_fp8_gemm_args *x, wm_problem *p) {
    const i32 rows = (i32)x->b_scale_rows, depth = (i32)x->b_scale_depth;
    const u64 formats = rows == x->b_scale_rows && depth == x->b_scale_depth ? wm_block_formats(rows, depth) : 0;
    if (!formats)
        return WM_FAIL(x->b_scale_rows < 0 || x->b_scale_depth < 0 ? WM_INVALID_ARGUMENT : WM_UNSUPPORTED,
                       "b_scale_rows is %" PRId64 " and b_scale_depth %" PRId64
                       ": the depth must be 128, 64 or 32, and the rows 1 or as many; "
                       "or 0 to take either from b_scale",
                       x->b_scale_rows, x->b_scale_depth);
    WM_TRY(wm_read_weight_format("b_scale", &x->b, &x->b_scale, formats, &p->b));
    return wm_read_activation_format("a_scale", &x->a, &x->a_scale, p->b, &p->a);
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
    WM_TRY(read_formats(x, p));
    WM_TRY(wm_check_matrix("d", &x->d, is_masked, d_shape, WM_RULES("M, N")));
    WM_TRY(wm_check_matrix("c", &x->c, is_masked, d_shape, WM_RULES("M, N")));
    return wm_check_shape("bias", &x->bias, 1 + is_grouped, (int64_t[]){p->groups, p->n} + !is_grouped,
                          WM_RULES("N")[is_grouped]);
}

/* Every block of the GEMM would quantise its rows for itself, so with more than a few, one pass beforehand is faster.
 */
static bool quantizes_first(const wm_fp8_gemm_args *x, wm_format b, const wm_call *call) {
    const i32 few_rows = wm_scale_depth(b) > 32 ? 16 : 8;
    if (x->a_scale.type || (call->purpose == TO_RUN && call->device == WM_CPU))
        return !x->a_scale.type;
    const int64_t rows = x->layout == WM_MASKED && x->expected_m ? x->expected_m : wm_size_from_end(&x->a, 2);
    return (call->workspace_bytes || call->purpose == TO_SIZE) &&
           (rows > few_rows || x->a.type != WM_BF16 || wm_size_from_end(&x->a, 1) % 16 || !wm_view_of(&x->a).is_vector);
}

/* Returns the parameters, whose data and scale the GEMM is to read. */
static wm_quantize_params add_quantizer(const wm_tensor *a, const float *static_scale, wm_problem *p, wm_call *call) {
    p->a = wm_quantized_for(p->b);
    wm_quantize_params q = {wm_view_of(a),    .groups = wm_size_from_end(a, 3), p->m, p->k, 1,
                            p->a.block_depth, .static_scale = static_scale};
    q.data = wm_take_values(call, p->a, q.groups, q.rows, q.cols);
    q.scale = wm_take_scales(call, p->a, q.groups, q.rows, q.cols);
    wm_add_step(call, &wm_quantize_family, &q, sizeof q)->is_idle = wm_is_empty(p) || !p->k;
    return q;
}

wm_status wm_lower_fp8_gemm(const void *args, wm_call *call) {
    wm_fp8_gemm_args ours, *x = &ours;
    WM_TRY(WM_READ_ARGS(wm_fp8_gemm_args, args, start_alignment, x));
    if (x->layout < WM_DENSE || x->layout > WM_MASKED)
        return WM_INVALID("layout is %d: it must be WM_DENSE, WM_CONTIGUOUS, WM_OFFSETS or WM_MASKED", x->layout);
    const wm_argument tensors[] = {
        {"a", &x->a, FP8_TYPES | (x->a_scale.type ? 0 : WIDE_TYPES), false, NULL},
        {"a_scale", &x->a_scale, wm_is_fp8(x->a.type) ? SCALE_TYPES : OPTIONAL, false, NULL},
        {"b", &x->b, FP8_TYPES, false, NULL},
        {"b_scale", &x->b_scale, SCALE_TYPES, false, NULL},
        {"d", &x->d, WIDE_TYPES, true, &x->c},
        {"c", &x->c, WIDE_TYPES | OPTIONAL, false, NULL},
        {"bias", &x->bias, WIDE_TYPES | OPTIONAL, false, NULL},
        {"index", &x->index, x->layout == WM_DENSE ? OPTIONAL : INDEX_TYPES, false, NULL},
        {"static_scale", &x->static_scale, WM_TYPE_BIT(WM_FP32) | OPTIONAL, false, NULL},
        {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL},
    };
    wm_problem problem;
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    WM_TRY(check_shapes(x, &problem));
    const float *static_scale;
    WM_TRY(wm_read_static_scale("static_scale", &x->static_scale, !x->a_scale.type, &static_scale));
    wm_quantize_params a = {.data = wm_view_of(&x->a), wm_view_of(&x->a_scale)};
    if (quantizes_first(x, problem.b, call))
        a = add_quantizer(&x->a, static_scale, &problem, call);
    wm_step *step = wm_add_gemm(call, 0);
    wm_gemm_params *g = &step->params.gemm;
    step->problem = problem;
    WM_TRY(wm_read_index_and_status(&x->index, &x->status, x->start_alignment, step));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    g->a = a.data;
    g->a_scale = a.scale;
    g->static_a_scale = static_scale;
    g->b = wm_view_of(&x->b);
    g->b_scale = wm_view_of(&x->b_scale);
    g->d = wm_view_of(&x->d);
    g->c = wm_view_of(&x->c);
    g->bias = wm_view_of(&x->bias);
    g->bias.group_stride = g->bias.row_stride;
    WM_TRY(wm_close_gemm(call, x->expected_m, false, step));
    step->problem.terms.power_of_two_scales &= x->a_scale.type != WM_NONE; /* The caller's word covers what it gave. */
    wm_repack_gemm(call);
    return WM_OK;
}
