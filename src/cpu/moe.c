/* The steps around a layer's GEMMs, on the CPU. */
#include "shared/moe.h"
#include "base/error.h"
#include "cpu/cpu.h"

/* `gating` may be NULL. */
static float value_at(const wm_row_copy *c, const wm_gate_params *gating, wm_place at, i32 col) {
    const bool is_interleaved = gating && gating->pairs == PAIRS_INTERLEAVED;
    const float g = wm_get(&c->from, at.group, at.row, col << is_interleaved);
    if (!gating || !gating->pairs)
        return gating ? wm_activate_gate(gating->activation, gating->gate, g) : g;
    const float u = wm_get(&c->from, at.group, at.row, is_interleaved ? 2 * col + 1 : c->cols + col);
    return wm_apply_gate(gating->activation, gating->gate, g, u);
}

static void copy_block(const wm_row_copy *c, const wm_gate_params *gating, wm_place from, i32 to_row, float weight) {
    const i32 count = wm_min(c->scale_depth, c->cols - from.col), block = from.col / c->scale_depth;
    if (wm_type_bytes(c->from.type) == 1) {
        for (i32 col = from.col; col < from.col + count; col++)
            ((u8 *)c->to.data)[wm_offset(&c->to, 0, to_row, col)] =
                ((u8 *)c->from.data)[wm_offset(&c->from, 0, from.row, col)];
        wm_set(&c->to_scale, 0, to_row, block, weight * wm_get_scale(&c->from_scale, 0, from.row, block));
        return;
    }
    float values[SCALE_BLOCK], peak = 0, factor = 1;
    for (i32 i = 0; i < count; i++) {
        values[i] = weight * value_at(c, gating, from, from.col + i);
        peak = fmaxf(peak, fabsf(values[i]));
    }
    if (wm_is_fp8(c->to.type)) {
        const float scale = wm_scale_for(c->static_scale, peak, c->to.type, c->power_of_two);
        wm_set(&c->to_scale, from.group, to_row, block, scale);
        factor = 1.0F / scale;
    }
    for (i32 i = 0; i < count; i++)
        wm_set(&c->to, from.group, to_row, from.col + i, values[i] * factor);
}

static void copy_row(const wm_row_copy *c, const wm_gate_params *gating, wm_place from, i32 to_row, float weight) {
    for (; from.col < c->cols; from.col += c->scale_depth)
        copy_block(c, gating, from, to_row, weight);
}

static float weight_of(const wm_view *weights, i32 token, i32 choice) {
    return weights->type ? wm_get(weights, 0, token, choice) : 1;
}

static wm_status check_ids(const wm_slots *d) {
    for (i32 slot = 0; !d->status && slot < d->tokens * d->top_k; slot++) {
        const i32 token = slot / d->top_k, choice = slot % d->top_k, id = wm_get_index(&d->ids, token, choice);
        if (wm_local_expert(d, id) != BAD_EXPERT)
            continue;
        if (id >= 0 && id < d->all_experts)
            return WM_INVALID("expert_map[%d] is out of range: it must be from -1 to %d", id, d->experts - 1);
        return WM_INVALID("topk_ids[%d, %d] is out of range: it must be from -1 to %d", token, choice, d->all_experts);
    }
    return WM_OK;
}

wm_status wm_cpu_dispatch(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_dispatch_params *p = params;
    const wm_slots *c = &p->slots;
    WM_TRY(check_ids(c));
    i32 next_row[MOST_EXPERTS] = {0}, rows = 0, segment = 0;
    const i32 slots = c->tokens * c->top_k;
    for (i32 slot = 0; slot < slots; slot++) {
        const i32 expert = wm_local_expert(c, wm_get_index(&c->ids, slot / c->top_k, slot % c->top_k));
        c->row_of_slot[slot] = expert;
        if (expert >= 0)
            next_row[expert]++;
        if (expert == BAD_EXPERT)
            wm_report(c->status, BAD_ID);
    }
    for (i32 expert = 0; expert < c->experts || segment <= p->segments; expert++) {
        if (expert < c->experts && !next_row[expert] && p->expert_of_segment)
            continue;
        p->offsets[segment] = rows;
        if (p->expert_of_segment)
            p->expert_of_segment[segment] = expert < c->experts ? expert : SKIPPED;
        if (expert < c->experts) {
            rows += next_row[expert];
            next_row[expert] = p->offsets[segment];
        }
        segment++;
    }
    for (i32 slot = 0; slot < slots; slot++)
        if (c->row_of_slot[slot] >= 0) {
            c->row_of_slot[slot] = next_row[c->row_of_slot[slot]]++;
            if (p->copies != COPIES_TO_SLOTS)
                p->token_of_row[c->row_of_slot[slot]] = slot / c->top_k;
            copy_row(&p->rows, NULL, (wm_place){.row = slot / c->top_k}, c->row_of_slot[slot],
                     weight_of(&c->weights, slot / c->top_k, slot % c->top_k));
        }
    return WM_OK;
}

wm_status wm_cpu_gate(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_gate_params *p = params;
    for (i32 group = 0; group < p->groups; group++)
        for (i32 row = wm_valid_rows(p, group) - 1; row >= 0; row--)
            copy_row(&p->rows, p->activation ? p : NULL, (wm_place){group, .row = row}, row, 1);
    return WM_OK;
}

static float sum_of_choices(const wm_combine_params *p, i32 token, i32 col, i32 first, i32 end) {
    float sum = 0;
    for (i32 choice = first; choice < end; choice++) {
        const i32 row = p->row_of_slot[token * p->top_k + choice];
        if (row >= 0)
            sum = fmaf(weight_of(&p->weights, token, choice), wm_get(&p->rows, 0, row, col), sum);
        if (row == BAD_EXPERT)
            sum = NAN;
    }
    return sum * p->factor;
}

wm_status wm_cpu_combine(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_combine_params *p = params;
    for (i32 token = 0; token < p->tokens; token++)
        for (i32 col = 0; col < p->cols; col++) {
            for (i32 choice = 0; p->keeps_apart && choice < p->top_k; choice++)
                wm_set(&p->out, token, choice, col, sum_of_choices(p, token, col, choice, choice + 1));
            if (!p->keeps_apart)
                wm_set(&p->out, 0, token, col, sum_of_choices(p, token, col, 0, p->top_k));
        }
    return WM_OK;
}
