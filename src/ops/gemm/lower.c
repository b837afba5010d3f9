/* wm_gemm: dense and batched, segments of rows, and groups of K. */
#include "families/table.h"
#include "ops/common/gemm_step.h"

static wm_status check_ranks(const wm_gemm_args *x) {
    if (x->layout == WM_DENSE) {
        WM_TRY(wm_check_matrices("a", &x->a));
        return wm_check_matrices("b", &x->b);
    }
    const bool a_is_grouped = x->layout == WM_MASKED, b_is_grouped = !wm_groups_k(x->layout);
    WM_TRY(wm_check_rank("a", &x->a, 2 + a_is_grouped, WM_RULES("M, K")[a_is_grouped]));
    WM_TRY(wm_check_rank("b", &x->b, 2 + b_is_grouped, WM_RULES("K, N")[b_is_grouped]));
    if (x->weight_index.type)
        WM_TRY(wm_check_rank("weight_index", &x->weight_index, 1, "one index for each segment"));
    return b_is_grouped ? WM_OK : wm_check_rank("d", &x->d, 3, "[G, M, N]");
}

/* The matrices of d, or for segments, of b. */
static i32 count_matrices(const wm_gemm_args *x) {
    if (wm_groups_k(x->layout))
        return wm_size_from_end(&x->d, 3);
    return wm_size_from_end(x->layout == WM_DENSE && wm_size_from_end(&x->b, 3) == 1 ? &x->a : &x->b, 3);
}

static wm_status check_shapes(const wm_gemm_args *x, wm_step *step) {
    WM_TRY(check_ranks(x));
    const i32 matrices = count_matrices(x), m = wm_size_from_end(&x->a, 2), n = wm_size_from_end(&x->b, 1),
              k = wm_size_from_end(&x->b, 2);
    const bool is_batch = x->layout == WM_DENSE && (x->a.rank == 3 || x->b.rank == 3);
    const bool is_stacked = is_batch || wm_stacks_outputs(x->layout), a_is_stacked = x->a.rank == 3;
    const int64_t a_shape[] = {matrices, m, k}, d_shape[] = {matrices, m, n};
    WM_TRY(wm_check_broadcast("a", &x->a, 2 + a_is_stacked, a_shape + !a_is_stacked, is_batch && a_is_stacked,
                              WM_RULES("M, b's K")[a_is_stacked]));
    WM_TRY(wm_check_matrix("d", &x->d, is_stacked, d_shape, WM_RULES("M, N")));
    WM_TRY(wm_check_broadcast("c", &x->c, 2 + is_stacked, d_shape + !is_stacked, 2 + is_stacked,
                              "able to broadcast to d's shape"));
    WM_TRY(wm_check_broadcast("bias", &x->bias, 2, (int64_t[]){matrices, n}, 1, "[N] or [G, N]"));
    step->problem = (wm_problem){.layout = is_batch ? LAYOUT_BATCH : x->layout,
                                 .m = m,
                                 .n = n,
                                 .k = k,
                                 .groups = x->weight_index.type ? wm_size_from_end(&x->weight_index, 1) : matrices,
                                 .weight_index_type = x->weight_index.type};
    step->params.gemm.schedule.weights = matrices;
    step->params.gemm.schedule.weight_index = x->weight_index.data;
    return wm_read_index_stride("weight_index", &x->weight_index, &step->params.gemm.schedule.weight_index_stride);
}

static bool is_one_value(const wm_tensor *t) {
    for (int i = 0; i < t->rank; i++)
        if (t->shape[i] != 1)
            return false;
    return true;
}

static wm_status read_int8_format(const char *name, const wm_tensor *data, const wm_tensor *scale, bool is_transposed,
                                  wm_format *format) {
    *format = wm_formats[FORMAT_INT8_CHANNEL];
    format->scale_type = scale->type;
    return is_one_value(scale) ? WM_OK
                               : wm_read_format(name, data, scale, is_transposed, wm_block_formats(0, WHOLE), format);
}

static wm_status read_scales(const wm_gemm_args *x, wm_step *step) {
    wm_problem *p = &step->problem;
    if (x->a_scale.type && x->a.type == WM_INT8) {
        WM_TRY(read_int8_format("b_scale", &x->b, &x->b_scale, true, &p->b));
        WM_TRY(read_int8_format("a_scale", &x->a, &x->a_scale, false, &p->a));
        if (wm_groups_k(x->layout))
            return WM_FAIL(WM_UNSUPPORTED, "a_scale is given: in groups of K, INT8 has no scales");
    } else if (x->a_scale.type && is_one_value(&x->a_scale) && is_one_value(&x->b_scale)) {
        p->a = wm_formats[x->a.type == WM_E4M3 ? FORMAT_E4M3_TENSOR : FORMAT_E5M2_TENSOR];
        p->b = wm_formats[x->b.type == WM_E4M3 ? FORMAT_E4M3_TENSOR : FORMAT_E5M2_TENSOR];
    } else {
        WM_TRY(wm_read_format("b_scale", &x->b, &x->b_scale, true, wm_block_formats(0, SCALE_BLOCK), &p->b));
        WM_TRY(wm_read_format("a_scale", &x->a, &x->a_scale, false, wm_block_formats(1, SCALE_BLOCK), &p->a));
    }
    step->params.gemm.a_scale = wm_view_of(&x->a_scale);
    step->params.gemm.b_scale = wm_transposed(wm_view_of(&x->b_scale), wm_size_from_end(&x->b_scale, 2));
    /* Only the tall and skinny kernels have a form for a single matrix, and they need block scales. */
    if (p->layout == LAYOUT_DENSE && !wm_has_blocks(p->b))
        p->layout = LAYOUT_BATCH;
    return WM_OK;
}

static wm_status check_packed(const char *name, const wm_tensor *t, int along_k) {
    const int64_t rows = t->shape[1 - along_k], k = t->shape[along_k];
    if (!rows || !k || ((k == 1 || t->strides[along_k] == 1) && (rows == 1 || t->strides[1 - along_k] == k)))
        return WM_OK;
    return WM_INVALID("%s has shape %s and strides %s: for packed groups it must have stride 1 along K, and no gaps",
                      name, wm_list(t->shape, 2).text, wm_list(t->strides, 2).text);
}

static wm_status read_schedule(const wm_gemm_args *x, const wm_call *call, wm_step *step) {
    const bool cuts_k = x->schedule == WM_SPLIT_K || x->schedule == WM_STREAM_K;
    if (x->schedule < WM_ANY_SCHEDULE || x->schedule > WM_STREAM_K)
        return WM_INVALID("schedule is %d: it must be from WM_ANY_SCHEDULE to WM_STREAM_K", x->schedule);
    if (x->schedule && (x->layout != WM_DENSE || call->options.plan))
        return WM_INVALID("schedule is %d: only a dense call that names no plan can force one", x->schedule);
    if (cuts_k && call->options.flags & WM_BATCH_INVARIANT)
        return WM_INVALID("schedule is %d: a batch-invariant call cannot cut K", x->schedule);
    step->problem.terms.schedule = x->schedule;
    wm_offer_workspace(call, cuts_k, step);
    return WM_OK;
}

/* Groups of K that may share a matrix of d leave their sums in the workspace. A second step does the rest of the
 * formula. */
static wm_status add_groups_apart(const wm_gemm_args *x, wm_call *call, wm_step *step) {
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm, adding = *g;
    const i32 type = x->a.type == WM_FP64 ? TYPE_FP64 : TYPE_FP32;
    const i64 pitch = wm_round_up(p->n, 4), each = p->m * pitch;
    if (x->a.type == WM_INT8 || (double)p->groups * (double)each > 0x1p38)
        return WM_FAIL(WM_UNSUPPORTED,
                       "weight_index is given for groups of K: a may not be INT8, nor their sums pass 2^38");
    g->d = (wm_view){wm_take_scratch(call, p->groups * each * wm_type_bytes(type)), each, pitch, 1, type, true, 0};
    g->c = g->bias = (wm_view){0};
    g->activation = ACT_NONE;
    p->weight_index_type = TYPE_NONE;
    adding.a = g->d;
    adding.alpha = 1;
    adding.scaling = SCALING_NONE;
    wm_add_step(call, &wm_add_groups_family, &adding, sizeof adding)->is_idle = !each || !adding.schedule.weights;
    return wm_close_gemm(call, x->expected_m, x->flags & WM_TF32, step);
}

wm_status wm_lower_gemm(const void *args, wm_call *call) {
    wm_gemm_args ours, *x = &ours;
    WM_TRY(WM_READ_ARGS(wm_gemm_args, args, start_alignment, x));
    WM_TRY(wm_check_flags("args", x->flags, WM_TF32));
    if (x->layout < WM_DENSE || x->layout > WM_K_PACKED)
        return WM_INVALID("layout is %d: it must be from WM_DENSE to WM_K_PACKED", x->layout);
    const unsigned results = x->a_scale.type ? WIDE_TYPES : wm_result_types_for(x->a.type), scales = WIDE_TYPES;
    const unsigned a_scales = wm_scale_types_for(x->a.type, true) & scales;
    const wm_argument tensors[] = {
        {"a", &x->a, OPERAND_TYPES, false, NULL},
        {"b", &x->b, wm_b_types_for(x->a.type), false, NULL},
        {"a_scale", &x->a_scale, a_scales && x->b_scale.type ? a_scales : a_scales | OPTIONAL, false, NULL},
        {"b_scale", &x->b_scale, x->a_scale.type ? scales : OPTIONAL, false, NULL},
        {"d", &x->d, results, true, &x->c},
        {"c", &x->c, results | OPTIONAL, false, NULL},
        {"bias", &x->bias, results | OPTIONAL, false, NULL},
        {"index", &x->index, x->layout == WM_DENSE ? OPTIONAL : INDEX_TYPES, false, NULL},
        {"weight_index", &x->weight_index,
         wm_has_segments(x->layout) || wm_groups_k(x->layout) ? INDEX_TYPES | OPTIONAL : OPTIONAL, false, NULL},
        {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL},
    };
    wm_step *step = wm_add_gemm(call, 0);
    wm_gemm_params *g = &step->params.gemm;
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(check_shapes(x, step));
    WM_TRY(read_scales(x, step));
    if (x->layout == WM_K_PACKED) {
        WM_TRY(check_packed("a", &x->a, 1));
        WM_TRY(check_packed("b", &x->b, 0));
    }
    WM_TRY(wm_read_formula(x->alpha, x->beta, x->slope, x->activation, x->c.type, g));
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    WM_TRY(wm_read_index_and_status(&x->index, &x->status, x->start_alignment, step));
    WM_TRY(read_schedule(x, call, step));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    g->a = wm_view_of(&x->a);
    g->b = wm_transposed(wm_view_of(&x->b), step->problem.k);
    g->d = wm_view_of(&x->d);
    g->c = wm_view_of(&x->c);
    g->bias = wm_view_of(&x->bias);
    g->bias.group_stride = g->bias.row_stride;
    WM_TRY(wm_close_gemm(call, x->expected_m, x->flags & WM_TF32, step));
    if (x->weight_index.type && wm_groups_k(x->layout))
        return add_groups_apart(x, call, step);
    wm_repack_gemm(call);
    return WM_OK;
}
