/* Any layer: dispatch, the first GEMM, the gate, the second GEMM and the combine, with what they hand on in scratch. */
#include "families/table.h"
#include "ops/common/int8.h"
#include "ops/common/packed.h"
#include "ops/moe/chained.h"
#include "ops/moe/combining.h"
#include "ops/moe/in_fp8.h"
#include "plan/plan.h"
#include "shared/sm90_frame.h"

typedef struct {
    const wm_layer_steps *steps;
    const wm_layer *layer;
    wm_call *call;
    i32 matrices;
    const wm_layer_rules *rules; /* optional */
    bool is_chained;
    bool has_fp8_rows;           /* beside packed weights */
    wm_dispatch_params dispatch; /* all zero if the layer is masked */
} lowering;

/* The a of a GEMM. */
typedef struct {
    wm_row_copy copy;
    wm_format format;
} operand;

/* For a GEMM whose weights have the format `b`. */
static operand copy_to_scratch(const lowering *l, wm_view from, i32 rows, i32 cols, wm_format b,
                               const float *static_scale) {
    operand a = {{from, .static_scale = static_scale, cols, (l->layer->x.flags & WM_POWER_OF_TWO_SCALES) != 0,
                  wm_scale_depth(b)},
                 !wm_has_blocks(b)      ? wm_plain_format(wm_product_type(l->layer))
                 : wm_is_fp8(from.type) ? l->layer->x_format
                                        : wm_quantized_for(b)};
    a.format.scale_type = wm_has_blocks(b) ? TYPE_FP32 : TYPE_NONE;
    a.copy.to = wm_take_values(l->call, a.format, l->matrices, rows, cols);
    a.copy.to_scale = wm_take_scales(l->call, a.format, l->matrices, rows, cols);
    return a;
}

static bool can_be_gathered_for(const wm_tensor *w, wm_format f) {
    const bool has_plain_scales = f.block_rows == SCALE_BLOCK && f.scale_type == TYPE_FP32;
    return !w->type || (wm_has_whole_strips(w) && (!wm_has_blocks(f) || has_plain_scales));
}

/* Gathering saves a copy of a token for each of its choices, but slows FP8 by 4% if the tensor cores bound it. */
static bool gains_by_gathering(const wm_layer *c) {
    return wm_first_cols(c) <= 2048 || !wm_has_blocks(c->w1_format) || c->rows <= 64 * (i64)c->all_experts;
}

static i32 copies_of(const lowering *l) {
    const wm_layer *c = l->layer;
    const wm_moe_args *x = &c->x;
    const wm_family *named = l->call->named[0].family;
    const wm_view tokens = wm_view_of(&x->x);
    if (l->rules)
        return l->steps->is_on_gpu && (!named || named->finds_rows) && !(x->flags & WM_WEIGHTS_ON_INPUT) &&
                       l->rules->gathers(&tokens)
                   ? COPIES_NOTHING
                   : COPIES_TO_SLOTS;
    if (!l->steps->is_on_hopper || x->flags & WM_WEIGHTS_ON_INPUT || !can_be_gathered_for(&x->w1, c->w1_format) ||
        !can_be_gathered_for(&x->up, c->up_format) ||
        !(l->is_chained || (wm_allows_gathering(&l->call->named[0]) && gains_by_gathering(c))))
        return COPIES_TO_SLOTS;
    if (wm_is_in_int8(c))
        return c->hidden <= DEEPEST_INT8 && (!x->x_scale.type || wm_has_whole_strips(&x->x)) ? COPIES_NOTHING
                                                                                             : COPIES_TO_SLOTS;
    const bool is_ready = !wm_has_blocks(c->w1_format) && x->x.type == x->w1.type && wm_has_whole_strips(&x->x);
    return is_ready ? COPIES_NOTHING : COPIES_TO_TOKENS;
}

/* Returns the first GEMM's a. */
static operand add_dispatch(lowering *l, operand input) {
    const wm_layer *c = l->layer;
    const wm_slots *slots = &l->steps->slots;
    const i32 copies = copies_of(l), segments = wm_min(c->experts, c->rows);
    wm_dispatch_params *d = &l->dispatch;
    *d = wm_start_dispatch(l->steps, segments, copies);
    if (wm_is_in_int8(c)) { /* Each slot gets its token's scale, even if its row is gathered. */
        const wm_view tokens = input.copy.to;
        d->rows = input.copy = (wm_row_copy){
            tokens,
            input.copy.to_scale,
            copies == COPIES_NOTHING ? tokens : wm_take_values(l->call, input.format, 1, c->rows, c->hidden),
            wm_take_row_scales(l->call, 1, c->rows),
            .cols = c->hidden,
            .scale_depth = SCALE_BLOCK};
    } else if (copies != COPIES_NOTHING) {
        input = copy_to_scratch(l, input.copy.to, copies == COPIES_TO_SLOTS ? c->rows : slots->tokens, c->hidden,
                                c->w1_format, c->static_x_scale);
        input.copy.from_scale = wm_view_of(&c->x.x_scale);
        if (copies == COPIES_TO_TOKENS) { /* One sector then serves a gatherer for eight strips. */
            input.copy.to_scale.row_stride = c->hidden / SCALE_BLOCK;
            input.copy.to_scale.col_stride = 1;
        }
        d->rows = input.copy;
    }
    if (!(c->x.flags & WM_WEIGHTS_ON_INPUT))
        d->slots.weights = (wm_view){0};
    d->offsets = wm_take_scratch(l->call, (segments + (int64_t)1) * 4);
    d->expert_of_segment = wm_take_scratch(l->call, (segments + (int64_t)1) * 4);
    d->token_of_row = wm_take_scratch(l->call, copies == COPIES_TO_SLOTS ? 0 : (int64_t)c->rows * 4);
    if (l->steps->is_on_hopper)
        d->counters = wm_take_scratch(l->call, (TURN_COUNTERS + (int64_t)1 + segments) * 4);
    wm_add_step(l->call, &wm_dispatch_family, d, sizeof *d)->is_idle = !c->rows;
    return input;
}

static wm_view valid_rows(const lowering *l) {
    const wm_view total = wm_moved((wm_view){l->dispatch.offsets, .type = TYPE_INT32}, l->dispatch.segments);
    return l->layer->is_masked ? wm_view_of(&l->layer->x.counts) : total;
}

static operand in_int8(const lowering *l, wm_view from, i32 cols, bool are_tokens, const float *static_scale) {
    const wm_layer *c = l->layer;
    const wm_quantize_params given = {from,
                                      .groups = l->matrices,
                                      are_tokens ? l->steps->slots.tokens : c->rows,
                                      cols,
                                      .power_of_two = (c->x.flags & WM_POWER_OF_TWO_SCALES) != 0,
                                      .is_in_layer = true,
                                      static_scale,
                                      are_tokens ? (wm_view){0} : valid_rows(l)};
    wm_format format;
    const wm_quantize_params rows = wm_add_int8_rows(l->call, given, &format);
    return (operand){{.to = rows.data, rows.scale}, format};
}

/* A GEMM's `a` as it is to be multiplied. A row has one scale, so no tile of the first GEMM could quantise its own. */
static operand in_precision(const lowering *l, operand a, i32 cols, bool are_tokens) {
    if (!l->has_fp8_rows)
        return a;
    const wm_gate_params rows = {{a.copy.to, .cols = cols, (l->layer->x.flags & WM_POWER_OF_TWO_SCALES) != 0},
                                 are_tokens ? (wm_view){0} : valid_rows(l),
                                 .groups = l->matrices,
                                 are_tokens ? l->steps->slots.tokens : l->layer->rows};
    a.copy = wm_add_fp8_rows(l->call, rows, &a.format);
    return a;
}

static void add_gate(const lowering *l, wm_row_copy rows, bool only_converts) {
    const wm_gate_params p = {rows,
                              valid_rows(l),
                              wm_gate_of(l->layer),
                              only_converts ? ACT_NONE : wm_activation_of(l->layer),
                              only_converts ? PAIRS_NONE : l->layer->pairs,
                              l->matrices,
                              l->layer->rows};
    wm_add_step(l->call, &wm_gate_family, &p, sizeof p)->is_idle = !p.groups || !p.capacity || !rows.cols;
}

static wm_status close_gemm(const lowering *l, const operand *a, wm_view d, wm_step *step) {
    const wm_layer *c = l->layer;
    const bool is_second = step->place;
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    if (c->is_masked)
        WM_TRY(wm_read_index_and_status(&c->x.counts, &c->x.status, 0, step));
    else
        g->schedule = (wm_schedule){l->dispatch.offsets, l->dispatch.expert_of_segment, 1, 1, .weights = c->experts};
    p->a = a->format;
    g->a = a->copy.to;
    g->a_scale = a->copy.to_scale;
    g->d = d;
    WM_TRY(wm_close_gemm(l->call, wm_expected_rows(c), false, step));
    if (!is_second && l->dispatch.copies != COPIES_TO_SLOTS) {
        p->finds_rows = l->is_chained ? ROWS_BY_CHAIN : ROWS_BY_INDEX;
        p->a_order = ORDER_ALONG_K;
        g->a_rows = l->dispatch.token_of_row;
    }
    step->is_idle = wm_is_empty(p);
    g->gaps = is_second && c->is_masked ? g->gaps : GAPS_UNUSED;
    p->groups_share_b = false;
    p->terms.is_training = c->x.kept.type != WM_NONE;
    p->terms.index_is_settled = p->terms.constant_weights =
        (is_second && c->inner && !l->steps->w2_quantizer) || l->has_fp8_rows;
    /* The caller's word covers the scales that it gave, not those that are made here. */
    p->terms.power_of_two_scales &= (c->x.flags & WM_POWER_OF_TWO_SCALES) || (!is_second && c->x.x_scale.type);
    return WM_OK;
}

static bool may_gate(const lowering *l) {
    const wm_layer *c = l->layer;
    if (c->x.kept.type && (l->rules || wm_is_in_int8(c) || !wm_view_of(&c->x.kept).is_vector))
        return false;
    if (l->rules)
        return !c->x.up.type && l->rules->gates(c->pairs, c->inner);
    return !c->x.up.type && c->pairs == PAIRS_IN_HALVES && wm_scale_depth(c->w2_format) == SCALE_BLOCK;
}

/* Whether the planner is sure to have a first GEMM that gates. */
static bool can_gate(const lowering *l) {
    const wm_layer *c = l->layer;
    if (l->rules)
        return may_gate(l) && l->steps->is_on_gpu && !l->call->named[0].family;
    const bool has_plan =
        wm_has_blocks(c->w1_format) ? c->hidden > SCALE_BLOCK : c->w1_format.type == TYPE_BF16 || wm_is_in_int8(c);
    return may_gate(l) && has_plan && l->dispatch.copies != COPIES_TO_SLOTS && c->inner &&
           c->inner % SCALE_BLOCK == 0 && !c->x.bias1.type && !l->call->named[0].family;
}

static wm_status add_first_gemm(const lowering *l, const operand *input, const wm_row_copy *hidden, bool must_gate) {
    const wm_layer *c = l->layer;
    const wm_moe_args *x = &c->x;
    const wm_view bias = wm_view_of(&x->bias1);
    wm_step *step = wm_add_layer_gemm(l->steps, 0, &x->w1, &x->w1_scale, c->w1_format, bias);
    WM_TRY(close_gemm(l, input, hidden->from, step));
    if (x->up.type)
        WM_TRY(close_gemm(l, input, wm_moved(hidden->from, c->inner),
                          wm_add_layer_gemm(l->steps, 0, &x->up, &x->up_scale, c->up_format,
                                            wm_moved(bias, c->inner * bias.col_stride))));
    step->problem.terms.precedes_gate = !x->up.type && !l->is_chained;
    step->problem.terms.gate = may_gate(l) ? wm_activation_of(c) : ACT_NONE;
    step->problem.terms.gate_form = x->kept.type ? GATE_AND_KEEP : GATE_ALONE;
    step->problem.terms.pairs = c->pairs;
    step->fused_rows = (wm_fused_rows){hidden->from.data, .kept_pitch = hidden->from.row_stride};
    step->problem.terms.must_gate = must_gate && !l->is_chained;
    step->params.gemm.static_d_scale = hidden->static_scale;
    step->fused_d = hidden->to;
    step->params.gemm.d_scale = hidden->to_scale;
    step->params.gemm.power_of_two = hidden->power_of_two;
    if (l->dispatch.counters && !x->up.type)
        step->tile_counter = l->dispatch.counters + TURN_COUNTERS;
    step->chain = (wm_chain){.counters = step->tile_counter};
    if (!l->is_chained)
        add_gate(l, *hidden, false);
    if (l->steps->w2_quantizer)
        wm_add_weight_quantizer(l->steps, *l->steps->w2_quantizer, x->up.type ? step + 1 : step);
    return WM_OK;
}

static wm_view rows_at(const lowering *l, void *data, i32 cols) {
    const i64 pitch = wm_round_up(cols, RUN_ITEMS);
    return (wm_view){data, l->matrices > 1 ? l->layer->rows * pitch : 0, pitch, 1, l->steps->sum_type, true, 0};
}

/* For `cols` of the result's columns, from `first`, which is a multiple of any block's rows. */
static wm_status add_second_gemm(const lowering *l, const operand *hidden, void *results, i32 first, i32 cols) {
    const wm_layer *c = l->layer;
    const wm_moe_args *x = &c->x;
    const wm_view y = c->is_masked ? wm_view_of(&x->out) : rows_at(l, results, cols), bias = wm_view_of(&x->bias2);
    wm_step *step =
        wm_add_layer_gemm(l->steps, 1, &x->w2, &x->w2_scale, c->w2_format, wm_moved(bias, first * bias.col_stride));
    wm_gemm_params *g = &step->params.gemm;
    step->problem.n = cols;
    if (l->dispatch.counters)
        step->tile_counter = l->dispatch.counters + (first != 0);
    if (first) {
        g->b = wm_moved(g->b, first * g->b.row_stride);
        g->b_scale = wm_moved(g->b_scale, first / wm_max(1, c->w2_format.block_rows) * g->b_scale.row_stride);
    }
    WM_TRY(close_gemm(l, hidden, y, step));
    if (l->is_chained)
        wm_chain_second_gemm(l->steps);
    if (!c->is_masked)
        wm_add_combine(l->steps, y, first, cols);
    return WM_OK;
}

static i64 larger(i64 a, i64 b) { return a > b ? a : b; }

/* The second GEMM's rows take the place of the first's, which the gate has read by then. Where they would be large, the
 * first GEMM must gate, and the second takes its columns in two turns. That is then too little time to matter. */
static wm_status add_gemms(const lowering *l, const operand *input) {
    const i64 ample_bytes = 64 << 20;
    const wm_layer *c = l->layer;
    const i32 first_cols = wm_first_cols(c), half = wm_round_up(wm_ceil_div(c->hidden, 2), 256);
    const i64 col_bytes = (i64)l->matrices * c->rows * wm_type_bytes(l->steps->sum_type);
    const wm_view kept = wm_view_of(&c->x.kept);
    const i64 first_bytes = kept.type ? 0 : col_bytes * wm_round_up(first_cols, RUN_ITEMS),
              sheets_bytes = wm_room_to_combine(l->steps),
              second_bytes =
                  c->is_masked || sheets_bytes ? sheets_bytes : col_bytes * wm_round_up(c->hidden, RUN_ITEMS);
    const bool must_gate = first_bytes > ample_bytes && (l->is_chained || can_gate(l));
    const i64 held_bytes = must_gate || first_bytes < ample_bytes ? ample_bytes : first_bytes;
    const bool takes_turns = !kept.type && !sheets_bytes && second_bytes > held_bytes && half < c->hidden &&
                             l->dispatch.copies != COPIES_TO_SLOTS;
    void *results = wm_take_scratch(l->call, takes_turns ? larger(held_bytes, col_bytes * half)
                                                         : larger(must_gate ? held_bytes : first_bytes, second_bytes));
    operand hidden = copy_to_scratch(l, kept.type ? kept : rows_at(l, results, first_cols), c->rows, c->inner,
                                     c->w2_format, c->static_h_scale);
    WM_TRY(add_first_gemm(l, input, &hidden.copy, must_gate));
    hidden = wm_is_in_int8(c) ? in_int8(l, hidden.copy.to, c->inner, false, c->static_h_scale)
                              : in_precision(l, hidden, c->inner, false);
    if (sheets_bytes)
        return wm_add_combining_gemm(l->steps, &l->dispatch, &hidden.copy, hidden.format, results);
    wm_keep_room_for_lists(l->steps);
    WM_TRY(add_second_gemm(l, &hidden, results, 0, takes_turns ? half : c->hidden));
    return takes_turns ? add_second_gemm(l, &hidden, results, half, c->hidden - half) : WM_OK;
}

static wm_status choose_precision(lowering *l) {
    const wm_layer *c = l->layer;
    wm_problem p = {LAYOUT_MASKED, c->rows, .k = wm_max(c->hidden, c->inner), .b = c->w1_format};
    p.group_rows = wm_guess_group_rows(&p, wm_expected_rows(c));
    return wm_gains_by_fp8(l->call, &p, &l->has_fp8_rows);
}

wm_status wm_add_dispatched_steps(wm_layer_steps *steps) {
    const wm_layer *c = &steps->layer;
    const wm_moe_args *x = &c->x;
    lowering l = {steps,
                  c,
                  steps->call,
                  .matrices = c->is_masked ? c->experts : 1,
                  wm_layer_rules_for(c->w1_format),
                  wm_is_chained(steps)};
    if (x->precision && x->w1_packing && c->inner)
        WM_TRY(choose_precision(&l));
    operand input = {{.to = wm_view_of(&x->x), wm_view_of(&x->x_scale)}, c->x_format};
    wm_add_route(steps);
    if (wm_is_in_int8(c) && !x->x_scale.type)
        input = in_int8(&l, input.copy.to, c->hidden, !c->is_masked, c->static_x_scale);
    if (!c->is_masked) {
        input = add_dispatch(&l, input);
    } else if (!input.copy.to_scale.type && x->x.type != wm_product_type(c)) {
        input = copy_to_scratch(&l, input.copy.to, c->rows, c->hidden, c->w1_format, c->static_x_scale);
        add_gate(&l, input.copy, true);
    }
    input = in_precision(&l, input, c->hidden, l.dispatch.copies != COPIES_TO_SLOTS);
    return add_gemms(&l, &input);
}
