#include "ops/common/gemm_step.h"

#include <inttypes.h>

#include "ops/common/copies.h"
#include "plan/cost/copying.h"

/* These keep every tile number below 2^31. An output this large would not fit in any memory. */
static const int64_t LARGEST_OUTPUT = (int64_t)1 << 38, MOST_TILES = (int64_t)1 << 28;

wm_step *wm_add_gemm(wm_call *call, i32 place) {
    static const wm_gemm_params START = {.alpha = 1, .beta = 1};
    wm_step *step = wm_add_step(call, NULL, &START, sizeof START);
    step->place = place;
    call->places = wm_max(call->places, place + 1);
    return step;
}

unsigned wm_b_types_for(int32_t a_type) { return wm_is_fp8(a_type) ? FP8_TYPES : WM_TYPE_BIT(a_type & 15); }

unsigned wm_result_types_for(int32_t a_type) {
    return a_type == WM_FP64 ? WM_TYPE_BIT(WM_FP64) : a_type == WM_INT8 ? WM_TYPE_BIT(WM_INT32) : WIDE_TYPES;
}

wm_status wm_read_formula(const double *alpha, const double *beta, double slope, int64_t activation, bool has_c,
                          wm_gemm_params *g) {
    if (activation < WM_IDENTITY || activation > WM_HARDSWISH)
        return WM_INVALID("activation is %" PRId64 ": it must be from WM_IDENTITY to WM_HARDSWISH", activation);
    g->alpha = alpha ? *alpha : 1;
    g->beta = beta ? *beta : has_c;
    g->slope = slope;
    g->activation = (i32)activation;
    if (!isfinite(g->alpha) || !isfinite(g->beta) || !isfinite(slope))
        return WM_INVALID("alpha is %g, beta %g and slope %g: each must be finite", g->alpha, g->beta, slope);
    return g->beta != 0 && !has_c ? WM_INVALID("beta is %g: it must be 0, as c is left out", g->beta) : WM_OK;
}

wm_status wm_read_index_and_status(const wm_tensor *index, const wm_tensor *status, int64_t start_alignment,
                                   wm_step *step) {
    wm_problem *p = &step->problem;
    wm_schedule *s = &step->params.gemm.schedule;
    const bool has_ids = p->layout == LAYOUT_CONTIGUOUS, has_offsets = wm_has_offsets(p->layout) && !start_alignment;
    if (start_alignment < 0 || start_alignment > (wm_has_offsets(p->layout) ? 1 << 16 : 0))
        return WM_INVALID("start_alignment is %" PRId64 ": it must be 0, or with offsets up to 65536", start_alignment);
    s->start_alignment = (i32)start_alignment;
    WM_TRY(wm_check_shape("index", index, 1, (int64_t[]){has_ids ? p->m : (int64_t)p->groups + has_offsets},
                          has_ids           ? "one id for each row"
                          : has_offsets     ? "G + 1 offsets"
                          : start_alignment ? "one end for each group"
                                            : "one count for each group"));
    WM_TRY(wm_check_status_word(status));
    p->index_type = index->type;
    s->index = index->data;
    s->status = status->type ? status->data : NULL;
    return wm_read_index_stride("index", index, &s->index_stride);
}

void wm_offer_workspace(const wm_call *call, bool is_forced, wm_step *step) {
    const bool has_one = call->workspace_bytes || call->purpose == TO_SIZE || call->options.plan || is_forced;
    step->problem.terms.workspace_bytes = has_one && wm_is_dense(step->problem.layout) ? INT64_MAX : 0;
}

bool wm_fits_tma(const wm_view *view, i32 groups, i32 rows) {
    const bool repeats = (rows > 1 && !view->row_stride) || (groups > 1 && !view->group_stride);
    return view->is_vector && !repeats &&
           ((view->row_stride | view->group_stride) * wm_type_bytes(view->type)) >> 40 == 0;
}

static i32 order_of(const wm_view *view, i32 groups, i32 rows, i32 k) {
    if (wm_fits_tma(view, groups, rows))
        return ORDER_ALONG_K;
    const wm_view across = wm_transposed(*view, rows);
    return wm_fits_tma(&across, groups, k)                 ? ORDER_ACROSS_K
           : view->row_stride == 1 && view->col_stride > 1 ? ORDER_ODD_ACROSS_K
                                                           : ORDER_ODD_ALONG_K;
}

static bool is_aligned_or_absent(const wm_view *view) { return !view->type || wm_is_vector(view, view->type); }

static void describe_memory(const wm_gemm_params *g, wm_problem *p) {
    const bool b_is_grouped = !wm_is_dense(p->layout) && !wm_groups_k(p->layout);
    p->a_order = order_of(&g->a, p->layout == LAYOUT_MASKED ? p->groups : 1, p->m, p->k);
    p->b_order = order_of(&g->b, b_is_grouped ? g->schedule.weights : 1, p->n, p->k);
    p->groups_share_b = p->weight_index_type || (p->layout == LAYOUT_BATCH && p->groups > 1 && !g->b.group_stride);
    p->d_fits_tma = wm_fits_tma(&g->d, 1, p->m) && p->n % 8 == 0;
    p->aligned_results = p->n % 8 == 0 && is_aligned_or_absent(&g->d) && is_aligned_or_absent(&g->c) &&
                         is_aligned_or_absent(&g->bias) && (!g->scales_columns || is_aligned_or_absent(&g->b_scale));
}

static void read_terms(const wm_options *options, wm_terms *terms) {
    terms->sm_budget = (i32)options->sm_budget;
    terms->batch_invariant = (options->flags & WM_BATCH_INVARIANT) != 0;
    terms->constant_weights = (options->flags & WM_CONSTANT_WEIGHTS) != 0;
    terms->power_of_two_scales = (options->flags & WM_SCALES_ARE_POWERS_OF_TWO) != 0;
    terms->without_pdl = (options->flags & WM_NO_PDL) != 0;
}

static void settle_format(wm_view *view, bool rounds_to_tf32, wm_format *format) {
    if (rounds_to_tf32 && view->type == TYPE_FP32)
        view->type = TYPE_TF32;
    if (!format->block_rows)
        *format = wm_plain_format(view->type);
}

/* The kernels copy words far faster than bytes. */
static void pack_exponents(wm_view *scale, i32 k, wm_format *format) {
    if (scale->type != TYPE_UINT8 || scale->col_stride != 1 ||
        ((uintptr_t)scale->data | (u64)(scale->group_stride | scale->row_stride | wm_scale_cols(*format, k))) % 4)
        return;
    scale->type = format->scale_type = TYPE_INT32;
    scale->group_stride /= 4;
    scale->row_stride /= 4;
}

wm_status wm_close_gemm(const wm_call *call, int64_t expected_m, bool rounds_to_tf32, wm_step *step) {
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    WM_TRY(wm_check_hint("expected_m", expected_m));
    const int64_t tiles = (int64_t)wm_ceil_div(p->m, GENERAL_TILE) * wm_ceil_div(p->n, GENERAL_TILE);
    if ((int64_t)p->m * p->n > LARGEST_OUTPUT || (wm_is_dense(p->layout) && tiles * p->groups > MOST_TILES))
        return WM_FAIL(WM_UNSUPPORTED, "d is %d of %d x %d: M * N may not pass 2^38, nor a batch 2^28 tiles of 64 x 64",
                       p->groups, p->m, p->n);
    if (!p->k && wm_scaling_of(p) == SCALING_ROWS) { /* No step has written the scales of rows that are empty. */
        g->a_scale = g->b_scale = (wm_view){0};
        p->a = p->b = wm_plain_format(g->a.type = g->b.type = TYPE_BF16);
    }
    settle_format(&g->a, rounds_to_tf32, &p->a);
    settle_format(&g->b, rounds_to_tf32, &p->b);
    pack_exponents(&g->a_scale, p->k, &p->a);
    pack_exponents(&g->b_scale, p->k, &p->b);
    g->scales_columns = wm_scales_columns(p->b);
    if (g->scales_columns)
        g->b_scale = wm_transposed(g->b_scale, p->n);
    if (g->beta == 0)
        g->c = (wm_view){0};

    g->schedule.m = p->m;
    g->schedule.n = p->n;
    g->schedule.k = p->k;
    g->schedule.groups = p->groups;
    g->schedule.weights = p->weight_index_type ? g->schedule.weights : p->groups;
    g->scaling = wm_scaling_of(p);
    g->b_scale_shift = wm_has_blocks(p->b) ? __builtin_ctz((u32)p->b.block_rows) : 0;
    g->scale_depth = wm_scale_depth(p->b);
    if (wm_is_packed(p->b.type)) {
        g->packed_scale_type = (u16)p->b.scale_type;
        g->packed_depth = (u16)p->b.block_depth;
    }
    g->schedule.k_alignment = wm_has_blocks(p->b) ? g->scale_depth : 1;
    const bool zeroes_gaps =
        call->options.flags & WM_ZERO_GAPS && g->schedule.start_alignment && !wm_groups_k(p->layout);
    g->gaps = call->options.flags & WM_ZERO_PADDING ? GAPS_ZEROED : zeroes_gaps ? GAPS_ZEROED_BUT_TAIL : GAPS_KEPT;
    g->tiling = wm_tiling_of(p->layout, 0, 0, p->index_type, p->weight_index_type, PAIR_NONE, false);

    p->group_rows = wm_guess_group_rows(p, expected_m);
    p->may_be_padding = p->layout == LAYOUT_CONTIGUOUS && !expected_m;
    p->d_type = g->d.type;
    p->c_type = g->c.type;
    p->bias_type = g->bias.type;
    p->has_alpha = g->alpha != 1 || g->scaling == SCALING_TENSORS;
    p->activation = g->activation;
    if (p->layout != LAYOUT_TABLE && !p->conv)
        describe_memory(g, p);
    read_terms(&call->options, &p->terms);
    /* With no groups, rows that are not stacked are all gaps, and may have to be filled. */
    step->is_idle = !p->m || !p->n || (!p->groups && wm_stacks_outputs(p->layout));
    return WM_OK;
}

/* The order in which the card loads an operand fastest, of those that are as like its own as can be. */
static i32 best_order(const wm_problem *p, int32_t arch, bool of_a) {
    const i32 order = of_a ? p->a_order : p->b_order, bytes = wm_type_bytes(p->b.type);
    /* A group of K, or a segment of rows, may start anywhere in a line. */
    if (wm_groups_k(p->layout) && !wm_has_blocks(p->b))
        return bytes == 1 || order < ORDER_ODD_ALONG_K ? order : ORDER_ACROSS_K;
    /* SM100's own kernel, which the planner may be allowed, transposes such weights. */
    if (wm_has_tensor_memory(arch) && !of_a && order == ORDER_ACROSS_K && wm_has_blocks(p->b))
        return order;
    const bool may_cross = (bytes == 2 || (bytes == 4 && arch != 90)) && (!of_a || wm_rows_are_aligned(p->layout));
    return may_cross ? order % ORDER_ODD_ALONG_K : ORDER_ALONG_K;
}

static wm_array operand_of(const wm_view *view, i32 groups, i32 rows, i32 k, i32 order) {
    groups = view->group_stride ? groups : 1;
    return order == ORDER_ALONG_K ? (wm_array){*view, {groups, 1, rows, k}}
                                  : (wm_array){wm_transposed(*view, rows), {groups, 1, k, rows}};
}

static wm_view copy_operand(wm_copies *copies, const wm_array *operand, i32 order) {
    const wm_view copy = wm_copy_of(copies, operand);
    return order == ORDER_ALONG_K ? copy : wm_transposed(copy, operand->sizes[2]);
}

/* Hopper multiplies FP8 and TF32 by other instructions where it cannot load them by TMA, so there a batch-invariant
 * call may not choose by its size. */
static void copy_operands(wm_copies *copies, wm_step *step) {
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    if ((p->a_order == ORDER_ALONG_K && p->b_order == ORDER_ALONG_K) || p->layout == LAYOUT_K_PACKED ||
        !wm_may_be_copied(p->a.type) || wm_quantizes(p) ||
        (p->terms.batch_invariant && (p->a.type == TYPE_TF32 || wm_is_fp8(p->a.type))))
        return;
    const int32_t arch = wm_arch_of_copies(copies->call, step);
    const i32 a_order = best_order(p, arch, true), b_order = best_order(p, arch, false);
    const bool of_a = a_order != p->a_order, of_b = b_order != p->b_order, is_tf32 = p->a.type == TYPE_TF32;
    if (!arch || !(of_a || of_b))
        return;
    const wm_array a = operand_of(&g->a, p->groups, p->m, p->k, a_order),
                   b = operand_of(&g->b, g->schedule.weights, p->n, p->k, b_order);
    const double bytes = of_a * wm_bytes_of_copy(&a) + of_b * wm_bytes_of_copy(&b);
    const bool it_pays = wm_pays_to_copy_operands(p, of_a && !(is_tf32 && p->a_order == ORDER_ACROSS_K),
                                                  of_b && !(is_tf32 && p->b_order == ORDER_ACROSS_K),
                                                  is_tf32 && arch == 90 && !wm_groups_k(p->layout), bytes);
    if (bytes > 2 * LARGEST_COPY || !wm_takes_copies(copies->call, bytes, it_pays))
        return;
    g->a = of_a ? copy_operand(copies, &a, a_order) : g->a;
    g->b = of_b ? copy_operand(copies, &b, b_order) : g->b;
    p->terms.constant_weights &= !of_b;
    describe_memory(g, p);
}

void wm_repack_gemm(wm_call *call) {
    wm_step *step = &call->steps[call->count - 1];
    const wm_problem *p = &step->problem;
    const wm_gemm_params *g = &step->params.gemm;
    wm_copies copies;
    wm_start_copies(call, &copies);
    copy_operands(&copies, step);
    if (wm_is_dense(p->layout))
        wm_copy_results(&copies, (i32[]){p->groups, 1, p->m, p->n}, g->d.col_stride == 1 && !g->c.type, step);
    wm_add_copies(&copies);
}
