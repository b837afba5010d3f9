/* wm_moe_backward: back through the second GEMM and the gate, and then through the first, for what is asked. */
#include "families/table.h"
#include "ops/moe/beside.h"
#include "ops/moe_backward/pass.h"

/* What the first GEMM's gradients are made from. It is in two parts if the gates and the ups have a GEMM each. */
typedef struct {
    wm_gate_gradient_params gate;
    wm_rows d_kept[2], h;
    wm_operand w1[2];
    bool is_quantized_at_once; /* by the kernel that takes the gate's gradient */
} middle;

static bool weighs_input(const wm_backward *b) { return b->steps.layer.x.flags & WM_WEIGHTS_ON_INPUT; }
static bool wants_dots(const wm_backward *b) { return b->x.d_topk_weights.type && !weighs_input(b); }
static bool wants_token_rows(const wm_backward *b) {
    return b->x.d_x.type || (b->x.d_topk_weights.type && weighs_input(b));
}

static unsigned forms_of_d_kept(const wm_backward *b) {
    const wm_moe_backward_args *d = &b->x;
    return (wants_token_rows(b) ? FORM_STRAIGHT : 0) | (d->d_w1.type || d->d_up.type ? FORM_TURNED : 0) |
           (d->d_bias1.type ? FORM_PLAIN : 0);
}

static bool wants_d_h(const wm_backward *b) { return forms_of_d_kept(b) || b->x.d_w2.type || wants_dots(b); }
static i32 parts_of(const wm_backward *b) { return 1 + wm_is_16_bit(b->steps.layer.x.up.type); }

/* Whether the GEMM for d_h reads d_out itself. Its weights must then come by TMA. */
static bool gathers_d_out(const wm_backward *b) {
    const wm_layer *c = &b->steps.layer;
    const wm_tensor *d_out = &b->x.d_out;
    const wm_view w2 = wm_view_of(&c->x.w2), across = wm_transposed(w2, c->hidden);
    if (!b->steps.is_on_hopper || !wants_d_h(b) || !wm_allows_gathering(&b->steps.call->named[PLACE_D_H]) ||
        d_out->rank != 2 || !c->rows || !c->hidden || !c->inner || !c->experts)
        return false;
    if (wm_quantizes_weights(c))
        return c->hidden % SCALE_BLOCK == 0;
    return d_out->type == b->type && wm_has_whole_strips(d_out) &&
           (!wm_is_16_bit(w2.type) || wm_fits_tma(&w2, c->experts, c->hidden) ||
            wm_fits_tma(&across, c->experts, c->inner));
}

static const i32 *row_count_of(const wm_backward *b) {
    return wm_moved((wm_view){b->dispatch.offsets, .type = TYPE_INT32}, b->steps.layer.experts).data;
}

/* Whether a kernel that has other work can take the gate's gradient too. */
static bool is_usual_gate(const wm_backward *b) {
    const wm_layer *c = &b->steps.layer;
    return c->pairs == PAIRS_IN_HALVES && c->inner % SCALE_BLOCK == 0 && b->type == TYPE_BF16 &&
           c->x.kept.type == WM_BF16 && wm_view_of(&c->x.kept).is_vector;
}

static middle start_middle(const wm_backward *b) {
    const wm_layer *c = &b->steps.layer;
    const unsigned forms = forms_of_d_kept(b);
    middle m = {{.kept = wm_view_of(&c->x.kept),
                 .factor_of_row = b->lists.factor_of_row,
                 .rows = row_count_of(b),
                 wm_gate_of(c),
                 wm_activation_of(c),
                 c->pairs,
                 c->rows,
                 c->inner},
                .is_quantized_at_once =
                    wm_quantizes_weights(c) && b->steps.is_on_gpu && is_usual_gate(b) && !(forms & FORM_PLAIN)};
    wm_live(b->steps.call, PHASE_D_H, PHASE_D_W1);
    if (m.is_quantized_at_once) {
        m.d_kept[0] = wm_take_forms(b, 3 * c->inner, b->x.d_w2.type ? FORM_TURNED : forms & FORM_TURNED);
        wm_live(b->steps.call, PHASE_D_H, PHASE_D_X);
        m.d_kept[0].straight = wm_take_forms(b, 2 * c->inner, forms & FORM_STRAIGHT).straight;
    } else if (wants_d_h(b)) {
        m.gate.d_kept = wm_take_rows(b, b->type, wm_first_cols(c));
    }
    return m;
}

static void offer_gate_gradient(const wm_gate_gradient_params *p, wm_step *step) {
    wm_terms *terms = &step->problem.terms;
    terms->precedes_gate = true;
    terms->gate = p->activation;
    terms->gate_form = GATE_GRADIENT;
    step->params.gemm.gate = p->gate;
    step->fused_d = p->d_kept;
    step->fused_rows =
        (wm_fused_rows){p->kept.data, p->kept.row_stride, p->h.type ? p->h.data : NULL, p->factor_of_row, p->dots};
}

/* `gemm` gets the last GEMM's step. The gate's gradient follows it at once, unless that is to be quantised on the way.
 */
static wm_status add_d_h(const wm_backward *b, const wm_rows *d_y, middle *m, wm_step **gemm) {
    const wm_layer *c = &b->steps.layer;
    wm_call *call = b->steps.call;
    wm_gate_gradient_params *p = &m->gate;
    wm_live(call, PHASE_D_H, PHASE_D_W2);
    if (b->x.d_w2.type && !m->is_quantized_at_once)
        p->h = wm_take_rows(b, b->type, c->inner);
    wm_live(call, PHASE_D_H, PHASE_D_H);
    p->d_h = wm_take_rows(b, b->steps.sum_type, c->inner);
    if (wants_dots(b))
        p->dots = wm_take_scratch(call, (i64)wm_ceil_div(c->inner, DOT_COLS) * c->rows * 4);
    const wm_operand w2 = wm_add_transposed(b, &c->x.w2, NULL);
    WM_TRY(wm_add_products(b, PLACE_D_H, d_y, &w2, p->d_h, false));
    *gemm = &call->steps[call->count - 1];
    if (m->is_quantized_at_once)
        return WM_OK;
    if (*gemm == wm_step_in_place(call, PLACE_D_H) && is_usual_gate(b) && !wm_quantizes_weights(c))
        offer_gate_gradient(p, *gemm);
    wm_gate_gradient_params alone = *p;
    if (c->pairs == PAIRS_IN_HALVES && c->inner % 8) /* The ups start within a vector. */
        alone.kept.is_vector = alone.d_kept.is_vector = false;
    wm_add_step(call, &wm_gate_gradient_family, &alone, sizeof alone)->is_idle = !c->rows || !c->inner;
    return WM_OK;
}

static void add_h(const wm_backward *b, middle *m) {
    const i32 inner = b->steps.layer.inner;
    wm_live(b->steps.call, PHASE_D_H, PHASE_D_W2);
    if (m->is_quantized_at_once)
        wm_add_gradient_quantizer(b, &m->gate, m->d_kept);
    m->h = m->is_quantized_at_once ? wm_cols_of(m->d_kept[0], 2 * inner, inner)
                                   : wm_add_forms(b, m->gate.h, inner, m->gate.h.type ? FORM_TURNED : 0);
}

static void add_bias_gradient(const wm_backward *b, wm_view rows, const float *factor_of_row, const wm_tensor *d) {
    const wm_sum_rows_params p = {
        rows, wm_view_of(d), factor_of_row, b->dispatch.offsets, b->steps.layer.experts, wm_size_from_end(d, 1)};
    if (d->type)
        wm_add_step(b->steps.call, &wm_sum_rows_family, &p, sizeof p)->is_idle = !p.experts || !p.cols;
}

/* On the result, a weight's gradient is d_y's dot product with y, which is that of d_h with h and of d_y with the bias.
 * On the input, it is that of the token with its row's gradient. */
static void add_routing_gradient(const wm_backward *b, wm_view rows, const float *dots) {
    const wm_layer *c = &b->steps.layer;
    const wm_view others = wm_view_of(weighs_input(b) ? &c->x.x : &c->x.bias2);
    const wm_dot_rows_params p = {b->steps.slots,
                                  others.type ? rows : (wm_view){0},
                                  others,
                                  wm_view_of(&b->x.d_topk_weights),
                                  b->lists.slot_of_row,
                                  row_count_of(b),
                                  dots,
                                  weighs_input(b) ? 0 : wm_ceil_div(c->inner, DOT_COLS),
                                  c->hidden,
                                  weighs_input(b),
                                  weighs_input(b) ? 1 : b->lists.factor};
    wm_add_step(b->steps.call, &wm_dot_rows_family, &p, sizeof p)->is_idle = !c->rows;
}

static wm_view input_weights(const wm_backward *b) { return weighs_input(b) ? b->steps.slots.weights : (wm_view){0}; }

static void add_forms_of_d_kept(const wm_backward *b, middle *m) {
    const wm_rows whole = m->d_kept[0];
    const i32 cols = wm_first_cols(&b->steps.layer) / parts_of(b);
    wm_live(b->steps.call, PHASE_D_H, PHASE_D_W1);
    for (i32 i = 0; i < parts_of(b); i++)
        m->d_kept[i] = m->is_quantized_at_once
                           ? wm_cols_of(whole, i * cols, cols)
                           : wm_add_forms(b, wm_moved(m->gate.d_kept, (i64)i * cols), cols, forms_of_d_kept(b));
}

/* Back through the second GEMM and the gate. `d_y` gets the rows of d_out, if this has to copy them. */
static wm_status add_first_phase(const wm_backward *b, const wm_rows *gathered, middle *m, wm_rows *d_y) {
    const wm_layer *c = &b->steps.layer;
    const wm_moe_backward_args *d = &b->x;
    wm_step *gemm = NULL;
    if (gathered->source_of_row)
        WM_TRY(add_d_h(b, gathered, m, &gemm));
    const unsigned forms = (wants_d_h(b) && !gemm ? FORM_STRAIGHT : 0) |
                           (d->d_bias2.type || (wants_dots(b) && c->x.bias2.type) ? FORM_PLAIN : 0);
    wm_live(b->steps.call, PHASE_D_H, d->d_w2.type ? PHASE_D_W2 : PHASE_D_H);
    if (forms)
        *d_y = wm_add_rows_of_tokens(b, &d->d_out, (wm_view){0}, forms | (d->d_w2.type ? FORM_TURNED : 0), gemm);
    if (forms & FORM_STRAIGHT)
        WM_TRY(add_d_h(b, d_y, m, &gemm));
    wm_live(b->steps.call, PHASE_D_H, PHASE_D_X);
    for (i32 i = 0; wants_token_rows(b) && i < parts_of(b); i++)
        m->w1[i] = wm_add_transposed(b, i ? &c->x.up : &c->x.w1, gemm);
    if (gemm)
        add_h(b, m);
    if (wants_dots(b))
        add_routing_gradient(b, d_y->plain, m->gate.dots);
    add_bias_gradient(b, d_y->plain, b->lists.factor_of_row, &d->d_bias2);
    add_bias_gradient(b, m->gate.d_kept, NULL, &d->d_bias1);
    if (forms_of_d_kept(b))
        add_forms_of_d_kept(b, m);
    return WM_OK;
}

/* `rows` has the gradient of each slot's copy of its token. */
static void add_token_gradients(const wm_backward *b, wm_view rows, wm_step *beside) {
    const wm_layer *c = &b->steps.layer;
    if (b->x.d_x.type) {
        const wm_combine_params p = {rows,
                                     input_weights(b),
                                     wm_view_of(&b->x.d_x),
                                     b->steps.slots.row_of_slot,
                                     b->steps.slots.tokens,
                                     c->top_k,
                                     c->hidden,
                                     .factor = 1,
                                     .is_beside = wm_make_room_beside(&b->steps, beside, 2.25 * c->rows * c->hidden)};
        wm_add_step(b->steps.call, &wm_combine_family, &p, sizeof p)->is_idle = !p.tokens || !p.cols;
    }
    if (b->x.d_topk_weights.type && weighs_input(b))
        add_routing_gradient(b, rows, NULL);
}

/* The gradients of the weights come last, as the others' scratch may lie in them. */
static wm_status add_phases(const wm_backward *b, const wm_rows *gathered) {
    const wm_layer *c = &b->steps.layer;
    const wm_moe_backward_args *d = &b->x;
    wm_call *call = b->steps.call;
    wm_step *for_d_x = NULL, *for_d_w2 = NULL, *for_d_w1 = NULL;
    wm_rows d_y = {0};
    wm_live(call, PHASE_D_X, PHASE_D_W2);
    const wm_view rows = wm_take_rows(b, b->steps.sum_type, wants_token_rows(b) ? c->hidden : 0);
    middle m = start_middle(b);
    WM_TRY(add_first_phase(b, gathered, &m, &d_y));

    wm_live(call, PHASE_D_X, PHASE_D_X);
    for (i32 i = 0; wants_token_rows(b) && i < parts_of(b); i++) {
        WM_TRY(wm_add_products(b, PLACE_D_X, &m.d_kept[i], &m.w1[i], rows, i));
        for_d_x = &call->steps[call->count - 1];
    }

    wm_live(call, PHASE_D_W2, PHASE_D_W2);
    if (d->d_w2.type && !d_y.turned.values.data.type)
        d_y = wm_add_turned_tokens(b, PLACE_D_W2, &d->d_out, (wm_view){0}, for_d_x);
    WM_TRY(wm_add_weight_gradient(b, PLACE_D_W2, &d_y, &m.h, &d->d_w2, &for_d_w2));
    add_token_gradients(b, rows, for_d_w2);
    if (!(forms_of_d_kept(b) & FORM_TURNED))
        return WM_OK;

    /* In FP8 the combine takes all the SMs that the GEMM can spare. */
    wm_live(call, PHASE_D_W1, PHASE_D_W1);
    const wm_rows x =
        wm_add_turned_tokens(b, PLACE_D_W1, &c->x.x, input_weights(b), wm_quantizes_weights(c) ? NULL : for_d_w2);
    for (i32 i = 0; i < parts_of(b); i++)
        WM_TRY(wm_add_weight_gradient(b, PLACE_D_W1, &m.d_kept[i], &x, i ? &d->d_up : &d->d_w1, &for_d_w1));
    return WM_OK;
}

wm_status wm_lower_moe_backward(const void *args, wm_call *call) {
    wm_backward b = {.steps.call = call};
    wm_shared_scratch scratch;
    WM_TRY(wm_check_moe_backward(args, &b));
    call->places = BACKWARD_PLACES;
    WM_TRY(wm_start_layer_steps(&b.steps));
    b.type = wm_is_fp8(b.steps.layer.x.w1.type) ? TYPE_BF16 : wm_product_type(&b.steps.layer);
    const wm_rows gathered = wm_add_lists(&b, gathers_d_out(&b));
    wm_share_scratch(&b.x, call, &scratch);
    const wm_status status = add_phases(&b, &gathered);
    call->sharing = NULL;
    return status;
}
