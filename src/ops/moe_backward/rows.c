/* The matrices that have a row for each slot, and the lists that say where those lie. */
#include "families/table.h"
#include "ops/moe/beside.h"
#include "ops/moe_backward/pass.h"

static void *take_words(const wm_backward *b, i64 count) { return wm_take_scratch(b->steps.call, count * 4); }

/* Dispatch quantises the tokens while it sorts. A gatherer reads each one's scales from one sector. */
static wm_operand quantize_in_dispatch(wm_backward *b, wm_view tokens) {
    const wm_layer *c = &b->steps.layer;
    wm_operand a = {wm_take_quantized(b->steps.call, wm_fp8_format(1), 1, b->steps.slots.tokens, c->hidden),
                    wm_fp8_format(1)};
    a.values.scale.row_stride = c->hidden / SCALE_BLOCK;
    a.values.scale.col_stride = 1;
    b->dispatch.copies = COPIES_TO_TOKENS;
    b->dispatch.rows = (wm_row_copy){
        tokens,     .to = a.values.data, a.values.scale, .cols = c->hidden, (c->x.flags & WM_POWER_OF_TWO_SCALES) != 0,
        SCALE_BLOCK};
    return a;
}

/* The sort is stable, so it gives the rows of the forward pass again. */
wm_rows wm_add_lists(wm_backward *b, bool gathers) {
    const wm_layer *c = &b->steps.layer;
    wm_dispatch_params *d = &b->dispatch;
    wm_list_rows_params *lists = &b->lists;
    *d = wm_start_dispatch(&b->steps, c->experts, COPIES_NOTHING);
    d->slots.weights = (wm_view){0};
    d->offsets = take_words(b, c->experts + 1);
    d->token_of_row = take_words(b, c->rows + 1);
    wm_operand d_out = {{.data = wm_view_of(&b->x.d_out)}, wm_plain_format(b->type)};
    if (gathers && wm_quantizes_weights(c))
        d_out = quantize_in_dispatch(b, d_out.values.data);
    wm_add_step(b->steps.call, &wm_dispatch_family, d, sizeof *d);

    *lists = (wm_list_rows_params){c->x.flags & WM_WEIGHTS_ON_INPUT ? (wm_view){0} : b->steps.slots.weights,
                                   d->slots.row_of_slot,
                                   d->offsets,
                                   .slots = c->rows,
                                   c->top_k,
                                   c->experts,
                                   wm_quantizes_weights(c) ? c->rows / SCALE_BLOCK + FEWEST_SPANS * c->experts + 1 : 0,
                                   c->x.factor ? (float)*c->x.factor : 1};
    lists->slot_of_row = take_words(b, c->rows);
    lists->factor_of_row = take_words(b, c->rows);
    lists->spans = take_words(b, 2 * (i64)lists->most_spans);
    lists->span_offsets = take_words(b, c->experts + 1);
    wm_add_step(b->steps.call, &wm_list_rows_family, lists, sizeof *lists);
    b->depth = lists->most_spans ? lists->most_spans * SCALE_BLOCK : c->rows;
    return (wm_rows){.straight = d_out, .cols = c->hidden, gathers ? d->token_of_row : NULL};
}

wm_view wm_take_rows(const wm_backward *b, i32 type, i32 cols) {
    return wm_take_values(b->steps.call, wm_plain_format(type), 1, b->steps.layer.rows, cols);
}

wm_rows wm_take_forms(const wm_backward *b, i32 cols, unsigned forms) {
    const wm_format format = wm_fp8_format(1);
    wm_rows rows = {.straight = {.format = format}, {.format = format}, .cols = cols};
    if (forms & FORM_STRAIGHT)
        rows.straight.values = wm_take_quantized(b->steps.call, format, 1, b->steps.layer.rows, cols);
    if (forms & FORM_TURNED)
        rows.turned.values = wm_take_quantized(b->steps.call, format, 1, cols, b->depth);
    return rows;
}

static wm_transposing_params quantizer_of(const wm_backward *b, wm_view from, i32 cols, const wm_rows *to) {
    return (wm_transposing_params){from,
                                   to->straight.values,
                                   to->turned.values,
                                   b->lists.spans,
                                   .groups = 1,
                                   b->depth,
                                   cols,
                                   (b->steps.layer.x.flags & WM_POWER_OF_TWO_SCALES) != 0};
}

static void add_quantizer(const wm_backward *b, wm_transposing_params p) {
    if (p.gradient.activation || p.straight.data.type || p.turned.data.type)
        wm_add_step(b->steps.call, &wm_transposing_family, &p, sizeof p)->is_idle = !p.cols;
}

void wm_add_gradient_quantizer(const wm_backward *b, const wm_gate_gradient_params *gradient, const wm_rows *to) {
    wm_transposing_params p = quantizer_of(b, gradient->d_h, gradient->cols, to);
    p.gradient = *gradient;
    add_quantizer(b, p);
}

wm_rows wm_add_forms(const wm_backward *b, wm_view plain, i32 cols, unsigned forms) {
    const wm_format format = wm_plain_format(b->type);
    if (!wm_quantizes_weights(&b->steps.layer))
        return (wm_rows){
            plain, {{.data = plain}, format}, {{.data = wm_transposed(plain, b->depth)}, format}, .cols = cols};
    wm_rows rows = wm_take_forms(b, cols, forms);
    rows.plain = plain;
    add_quantizer(b, quantizer_of(b, plain, cols, &rows));
    return rows;
}

wm_rows wm_add_rows_of_tokens(const wm_backward *b, const wm_tensor *tokens, wm_view weights, unsigned forms,
                              wm_step *beside) {
    const wm_layer *c = &b->steps.layer;
    const wm_slots *slots = &b->steps.slots;
    const wm_view from = wm_view_of(tokens);
    if (!forms)
        return (wm_rows){.cols = c->hidden};
    const bool is_beside = wm_make_room_beside(&b->steps, beside, 2.5 * c->rows * c->hidden);
    if (is_beside)
        wm_live_earlier(b->steps.call);
    if (wm_quantizes_weights(c) && !(forms & FORM_PLAIN) && !weights.type && tokens->rank == 2 &&
        from.type == TYPE_BF16) {
        const wm_rows rows = wm_take_forms(b, c->hidden, forms);
        wm_transposing_params p = quantizer_of(b, from, c->hidden, &rows);
        p.source_of_row = b->dispatch.token_of_row;
        p.is_beside = is_beside;
        add_quantizer(b, p);
        return rows;
    }
    const wm_view rows = wm_take_rows(b, b->type, c->hidden);
    const wm_spread_params p = {from,
                                weights,
                                rows,
                                slots->row_of_slot,
                                slots->tokens,
                                c->top_k,
                                c->hidden,
                                tokens->rank == 3,
                                .is_beside = is_beside};
    wm_add_step(b->steps.call, &wm_spread_family, &p, sizeof p)->is_idle = !c->rows || !c->hidden;
    return wm_add_forms(b, p.rows, c->hidden, forms);
}

/* The GEMM's other operand must then come by TMA, the ups' half of it too. Gathering slows a GEMM by nearly a tenth,
 * which is more than the copy costs once that operand is wide. */
static bool gathers_along_k(const wm_backward *b, i32 place, const wm_tensor *tokens) {
    const wm_layer *c = &b->steps.layer;
    if ((place == PLACE_D_W2 ? c->inner : wm_first_cols(c)) > 2048)
        return false;
    return b->steps.is_on_hopper && !wm_quantizes_weights(c) && wm_allows_gathering(&b->steps.call->named[place]) &&
           c->rows && c->experts && c->inner && c->inner % 8 == 0 && tokens->rank == 2 && tokens->type == b->type &&
           wm_has_whole_strips(tokens) && wm_view_of(tokens).row_stride <= INT32_MAX;
}

wm_rows wm_add_turned_tokens(const wm_backward *b, i32 place, const wm_tensor *tokens, wm_view weights,
                             wm_step *beside) {
    if (weights.type || !gathers_along_k(b, place, tokens))
        return wm_add_rows_of_tokens(b, tokens, weights, FORM_TURNED, beside);
    wm_rows rows = wm_add_forms(b, wm_view_of(tokens), b->steps.layer.hidden, FORM_TURNED);
    rows.source_of_row = b->dispatch.token_of_row;
    return rows;
}

static void move_if_there(wm_view *view, i64 elements) { *view = view->type ? wm_moved(*view, elements) : *view; }

wm_rows wm_cols_of(wm_rows rows, i32 first, i32 cols) {
    wm_quantized *straight = &rows.straight.values, *turned = &rows.turned.values;
    move_if_there(&straight->data, first);
    move_if_there(&straight->scale, first / SCALE_BLOCK * straight->scale.col_stride);
    move_if_there(&turned->data, first * turned->data.row_stride);
    move_if_there(&turned->scale, first);
    rows.cols = cols;
    return rows;
}
