#include "ops/moe/combining.h"

#include "families/table.h"

enum { WIDEST_SHEET = 256, MOST_ROWS = 1 << 17, USUAL_ROOM = 64 << 20 };

static bool can_combine(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    const wm_format f = c->w2_format;
    const bool is_plain_fp8 = f.type == TYPE_E4M3 && f.block_rows == SCALE_BLOCK && f.scale_type == TYPE_FP32;
    return l->is_on_hopper && !c->is_masked && c->rows && c->rows <= MOST_ROWS && c->experts &&
           c->top_k <= wm_stage_slots(WIDEST_SHEET) && c->hidden && c->hidden % SCALE_BLOCK == 0 &&
           c->hidden <= 1 << 16 && (is_plain_fp8 || f.type == TYPE_BF16) && wm_has_whole_strips(&x->w2) &&
           (c->experts == 1 || wm_view_of(&x->w2).group_stride) && !x->bias2.type && !(x->flags & WM_UNCOMBINED) &&
           x->out.type == WM_BF16 && wm_view_of(&x->out).is_vector;
}

static i64 result_bytes(const wm_layer *c) { return (i64)c->rows * c->hidden * 2; }

static bool has_many_results(const wm_layer *c) { return result_bytes(c) >= 24 << 20; }

/* These bound the layers that it sped up on an H200. The gated rows and a few sheets must stay in L2, and most experts
 * must have one range. It would read the slots of absent experts too. */
static bool gains_by_combining(const wm_layer *c) {
    return has_many_results(c) && c->inner <= 768 && c->experts >= wm_max(128, c->all_experts) &&
           c->rows <= wm_min(40 << 10, 160 * c->experts) && (i64)c->rows * c->inner * c->w2_format.bits / 8 <= 16 << 20;
}

i64 wm_room_to_combine(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_family *named = l->call->named[1].family;
    if (!(named ? named->finds_rows == ROWS_BY_RANGES : gains_by_combining(c)) || !can_combine(l))
        return 0;
    const i64 least_bytes = (i64)c->rows * WIDEST_SHEET * 2 * 2,
              enough = least_bytes > USUAL_ROOM ? least_bytes : USUAL_ROOM;
    return (result_bytes(c) < enough ? result_bytes(c) : enough) + LINE_BYTES;
}

static u32 *take_words(const wm_layer_steps *l, i32 count) {
    return wm_take_scratch(l->call, (i64)wm_round_up(count, 4) * 4);
}

static i32 counters_of(const wm_layer *c) { return c->hidden / SCALE_BLOCK * 2; }

static wm_job_lists take_lists(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const i32 rows = wm_min(c->rows, MOST_ROWS);
    wm_job_lists lists;
    lists.claims = take_words(l, 1);
    lists.range_count = take_words(l, 1);
    lists.finished = take_words(l, counters_of(c));
    lists.ranges = take_words(l, wm_most_ranges(rows, wm_min(c->experts, rows)));
    lists.slot_of_row = take_words(l, rows);
    lists.weights = take_words(l, rows);
    return lists;
}

void wm_keep_room_for_lists(const wm_layer_steps *l) {
    if (l->is_on_hopper && !l->layer.is_masked && has_many_results(&l->layer)) {
        wm_take_scratch(l->call, LINE_BYTES);
        take_lists(l);
    }
}

wm_status wm_add_combining_gemm(const wm_layer_steps *l, const wm_dispatch_params *dispatch, const wm_row_copy *hidden,
                                wm_format format, void *results) {
    const wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    const wm_job_lists lists = take_lists(l);
    const wm_list_jobs_params p = {lists,
                                   x->flags & WM_WEIGHTS_ON_INPUT ? (wm_view){0} : l->slots.weights,
                                   l->slots.row_of_slot,
                                   dispatch->offsets,
                                   dispatch->expert_of_segment,
                                   c->rows,
                                   c->top_k,
                                   dispatch->segments,
                                   counters_of(c)};
    wm_add_step(l->call, &wm_list_jobs_family, &p, sizeof p);

    wm_step *step = wm_add_layer_gemm(l, 1, &x->w2, &x->w2_scale, c->w2_format, (wm_view){0});
    step->problem.a = format;
    step->params.gemm.a = hidden->to;
    step->params.gemm.a_scale = hidden->to_scale;
    step->params.gemm.d = wm_view_of(&x->out);
    WM_TRY(wm_close_gemm(l->call, wm_expected_rows(c), false, step));
    step->problem.finds_rows = ROWS_BY_RANGES;
    const wm_view lines = wm_moved((wm_view){results, .type = TYPE_UINT8}, (i64)(-(uintptr_t)results % LINE_BYTES));
    step->combining = (wm_combining){lists,           lines.data, wm_room_to_combine(l) - LINE_BYTES,
                                     l->slots.tokens, c->top_k,   x->factor ? (float)*x->factor : 1};
    return WM_OK;
}
