/* wm_linear: whichever dense GEMM suits the weights. */
#include "ops/common/dequantize.h"
#include "ops/common/gemm_step.h"
#include "ops/common/int8.h"
#include "ops/common/packed.h"

/* `b` has the shape of the weights' values. */
static wm_status check_shapes(const wm_linear_args *x, const wm_tensor *b, wm_call *call) {
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    WM_TRY(wm_check_rank("a", &x->a, 2, "[M, K]"));
    const int64_t n = wm_size_from_end(b, 2);
    WM_TRY(wm_check_shape("b", b, 2, (int64_t[]){n, x->a.shape[1]}, "[N, a's K]"));
    WM_TRY(wm_check_shape("bias", &x->bias, 1, &n, "[N]"));
    return wm_check_shape("d", &x->d, 2, (int64_t[]){x->a.shape[0], n}, "[M, N]");
}

/* `operands` are a, its scales, b and its scales. The caller closes it. */
static wm_step *add_gemm(const wm_linear_args *x, const wm_problem *problem, const wm_view operands[4], wm_call *call) {
    wm_step *step = wm_add_gemm(call, 0);
    wm_gemm_params *g = &step->params.gemm;
    step->problem = *problem;
    g->a = operands[0];
    g->a_scale = operands[1];
    g->b = operands[2];
    g->b_scale = operands[3];
    g->d = wm_view_of(&x->d);
    g->bias = wm_view_of(&x->bias);
    wm_offer_workspace(call, false, step);
    return step;
}

static wm_status lower_packed(const wm_linear_args *x, wm_call *call) {
    const wm_argument tensors[] = {{"a", &x->a, HALF_TYPES, false, NULL},
                                   {"a_scale", &x->a_scale, OPTIONAL, false, NULL},
                                   {"b", &x->b, WM_TYPE_BIT(WM_UINT8), false, NULL},
                                   {"b_scale", &x->b_scale, OPTIONAL, false, NULL},
                                   {"bias", &x->bias, WIDE_TYPES | OPTIONAL, false, NULL},
                                   {"d", &x->d, WIDE_TYPES, true, NULL},
                                   {"static_scale", &x->static_scale, OPTIONAL, false, NULL}};
    wm_packed b;
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_read_packed("b", &x->b, x->b_packing, &b));
    WM_TRY(check_shapes(x, &b.strips, call));
    const int64_t m = x->a.shape[0], n = wm_size_from_end(&b.strips, 2), k = x->a.shape[1];
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_precision(x->precision, wm_is_among(b.format, WM_MXFP4_FORMATS), "b"));
    bool is_in_fp8 = false;
    wm_problem problem = {LAYOUT_DENSE, (i32)m, (i32)n, (i32)k, 1, (i32)m, .b = b.format};
    if (x->precision)
        WM_TRY(wm_gains_by_fp8(call, &problem, &is_in_fp8));
    wm_row_copy a = {.to = wm_view_of(&x->a)};
    if (is_in_fp8)
        a = wm_add_fp8_rows(call, (wm_gate_params){{a.to, .cols = problem.k}, .groups = 1, problem.m}, &problem.a);
    problem.terms.index_is_settled = is_in_fp8 && m;
    const wm_view operands[] = {a.to, a.to_scale, wm_view_of(&b.strips), wm_view_of(&b.headings)};
    return wm_close_gemm(call, 0, false, add_gemm(x, &problem, operands, call));
}

static wm_status lower_int8(const wm_linear_args *x, wm_call *call) {
    const wm_argument tensors[] = {{"a", &x->a, WIDE_TYPES | WM_TYPE_BIT(WM_INT8), false, NULL},
                                   {"a_scale", &x->a_scale, wm_scale_types_for(x->a.type, true), false, NULL},
                                   {"b", &x->b, WM_TYPE_BIT(WM_INT8), false, NULL},
                                   {"b_scale", &x->b_scale, WIDE_TYPES, false, NULL},
                                   {"bias", &x->bias, WIDE_TYPES | OPTIONAL, false, NULL},
                                   {"d", &x->d, WIDE_TYPES, true, NULL},
                                   {"static_scale", &x->static_scale, WM_TYPE_BIT(WM_FP32) | OPTIONAL, false, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(check_shapes(x, &x->b, call));
    const i32 m = (i32)x->a.shape[0], n = (i32)x->b.shape[0], k = (i32)x->a.shape[1];
    wm_problem problem = {LAYOUT_BATCH, m, n, k, .groups = 1};
    wm_quantize_params a = {wm_view_of(&x->a), .data = wm_view_of(&x->a), wm_view_of(&x->a_scale), 1, m, k};
    WM_TRY(wm_read_weight_format("b_scale", &x->b, &x->b_scale, wm_block_formats(0, WHOLE), &problem.b));
    WM_TRY(wm_read_activation_format("a_scale", &x->a, &x->a_scale, problem.b, &problem.a));
    WM_TRY(wm_read_static_scale("static_scale", &x->static_scale, !x->a_scale.type, &a.static_scale));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    if (!x->a_scale.type)
        a = wm_add_int8_rows(call, a, &problem.a);
    wm_step *step =
        add_gemm(x, &problem, (wm_view[]){a.data, a.scale, wm_view_of(&x->b), wm_view_of(&x->b_scale)}, call);
    WM_TRY(wm_close_gemm(call, 0, false, step));
    wm_repack_gemm(call);
    return WM_OK;
}

/* Scaling each 32 of K takes longer than a product in BF16, which holds MXFP8's values exactly. On an H200, decoding
 * 4096 x 7168 first is as fast with 256 rows, and 1.9 times with 4096. */
static bool decodes_first(const wm_linear_args *x, const wm_call *call) {
    enum { LEAST_SIDE = 512 };
    const wm_problem *p = &wm_step_in_place(call, 0)->problem;
    const bool has_scratch = call->workspace_bytes || call->purpose == TO_SIZE || call->device == WM_CPU;
    return has_scratch && p->b.block_rows == 1 && p->b.block_depth == 32 && x->b_scale.type == WM_UINT8 &&
           x->a.type == WM_BF16 && wm_min(p->m, p->n) >= LEAST_SIDE && p->k && p->k % 8 == 0 && !x->static_scale.type &&
           !x->precision && !(call->options.flags & WM_BATCH_INVARIANT);
}

/* Replaces the steps of an FP8 GEMM whose arguments have been checked. */
static wm_status lower_decoded(const wm_linear_args *x, wm_call *call) {
    const wm_problem scaled = wm_step_in_place(call, 0)->problem;
    call->count = 0;
    call->scratch_bytes = 0;
    const wm_view b = {wm_take_scratch(call, 2 * (i64)scaled.n * scaled.k), 0, scaled.k, 1, TYPE_BF16, true, 0};
    wm_format format = scaled.b;
    format.scale_type = x->b_scale.type;
    wm_add_dequantizer(call, &x->b, &x->b_scale, format, 0, 1, b);
    const wm_problem problem = {LAYOUT_BATCH, scaled.m, scaled.n, scaled.k, .groups = 1};
    wm_step *step = add_gemm(x, &problem, (wm_view[]){wm_view_of(&x->a), {0}, b, {0}}, call);
    WM_TRY(wm_close_gemm(call, 0, false, step));
    step->problem.terms.constant_weights = false; /* The step before writes them. */
    return WM_OK;
}

wm_status wm_lower_linear(const void *args, wm_call *call) {
    wm_linear_args x;
    WM_TRY(WM_READ_ARGS(wm_linear_args, args, workspace_bytes, &x));
    WM_TRY(wm_check_flags("args", x.flags, 0));
    if (x.b_packing)
        return lower_packed(&x, call);
    WM_TRY(wm_check_precision(x.precision, wm_is_fp8(x.b.type), "b"));
    if (x.b.type == WM_INT8)
        return lower_int8(&x, call);
    if (wm_is_fp8(x.b.type)) {
        const wm_fp8_gemm_args scaled = {sizeof scaled,
                                         WM_DENSE,
                                         x.a,
                                         x.a_scale,
                                         x.b,
                                         x.b_scale,
                                         x.d,
                                         .bias = x.bias,
                                         .workspace = x.workspace,
                                         x.workspace_bytes,
                                         .static_scale = x.static_scale};
        WM_TRY(wm_lower_fp8_gemm(&scaled, call));
        return decodes_first(&x, call) ? lower_decoded(&x, call) : WM_OK;
    }
    const wm_argument tensors[] = {{"b", &x.b, WIDE_TYPES, false, NULL},
                                   {"a_scale", &x.a_scale, OPTIONAL, false, NULL},
                                   {"b_scale", &x.b_scale, OPTIONAL, false, NULL},
                                   {"static_scale", &x.static_scale, OPTIONAL, false, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_rank("a", &x.a, 2, "[M, K]"));
    WM_TRY(wm_check_shape("b", &x.b, 2, (int64_t[]){x.b.shape[0], x.a.shape[1]}, "[N, a's K]"));
    WM_TRY(wm_check_shape("bias", &x.bias, 1, x.b.shape, "[N]"));
    const wm_tensor transposed = {x.b.data,
                                  x.b.type,
                                  x.b.device,
                                  x.b.device_index,
                                  2,
                                  {x.b.shape[1], x.b.shape[0]},
                                  {x.b.strides[1], x.b.strides[0]}};
    const wm_gemm_args plain = {
        sizeof plain, WM_DENSE, x.a, transposed, x.d, .bias = x.bias, .workspace = x.workspace, x.workspace_bytes};
    return wm_lower_gemm(&plain, call);
}
