/* The two kinds of GEMM in a backward pass: by the weights, and for their gradients. */
#include "ops/common/dequantize.h"
#include "ops/moe_backward/pass.h"

/* Quantised weights are decoded a few experts at a time. A call has room for only so many turns. */
enum { DECODED_BYTES = 256 << 20, MOST_TURNS = 3 };

static wm_step *add_gemm(const wm_backward *b, i32 place, wm_problem problem, const wm_operand *left,
                         const wm_operand *right, const i32 *offsets) {
    wm_step *step = wm_add_gemm(b->steps.call, place);
    wm_gemm_params *g = &step->params.gemm;
    step->problem = problem;
    step->problem.a = left->format;
    step->problem.b = right->format;
    step->problem.index_type = TYPE_INT32;
    g->a = left->values.data;
    g->a_scale = left->values.scale;
    g->b = right->values.data;
    g->b_scale = right->values.scale;
    g->schedule = (wm_schedule){offsets, .index_stride = 1};
    return step;
}

static wm_status close_gemm(const wm_backward *b, wm_view d, bool adds, wm_step *step) {
    const wm_layer *c = &b->steps.layer;
    wm_terms *terms = &step->problem.terms;
    step->params.gemm.d = d;
    step->params.gemm.c = adds ? d : (wm_view){0};
    WM_TRY(wm_close_gemm(b->steps.call, wm_expected_rows(c), false, step));
    step->params.gemm.gaps = GAPS_UNUSED;
    step->is_idle = wm_is_empty(&step->problem);
    terms->is_training = true;
    /* The caller's word covers neither the weights nor the scales that are made here. */
    terms->constant_weights = false;
    terms->power_of_two_scales &= (c->x.flags & WM_POWER_OF_TWO_SCALES) != 0;
    return WM_OK;
}

/* `w` is transposed, and has the experts from `first` on. */
static wm_status add_product(const wm_backward *b, i32 place, const wm_rows *rows, const wm_operand *w, i32 first,
                             i32 experts, wm_view d, bool adds) {
    const wm_layer *c = &b->steps.layer;
    const wm_problem problem = {LAYOUT_OFFSETS, c->rows, place == PLACE_D_H ? c->inner : c->hidden, rows->cols,
                                .groups = experts};
    const wm_view offsets = wm_moved((wm_view){b->dispatch.offsets, .type = TYPE_INT32}, first);
    wm_step *step = add_gemm(b, place, problem, &rows->straight, w, offsets.data);
    WM_TRY(close_gemm(b, d, adds, step));
    if (rows->source_of_row) {
        step->problem.finds_rows = ROWS_BY_INDEX;
        step->problem.a_order = ORDER_ALONG_K;
        step->params.gemm.a_rows = rows->source_of_row;
    }
    return WM_OK;
}

/* The gates and the ups are decoded into one matrix, so `rows` has them both. */
static wm_status add_decoded_products(const wm_backward *b, i32 place, const wm_rows *rows, wm_view d) {
    const wm_layer *c = &b->steps.layer;
    const wm_moe_args *x = &c->x;
    const bool is_second = place == PLACE_D_H;
    const i32 cols = is_second ? c->inner : c->hidden, most_turns = MOST_TURNS << !is_second;
    const double fitting = (double)DECODED_BYTES / fmax(1, 2.0 * rows->cols * cols);
    const i32 each = wm_max(1, wm_max((i32)fmin(fitting, c->experts), wm_ceil_div(c->experts, most_turns)));
    const wm_format format = wm_plain_format(b->type);
    const wm_view w = wm_take_values(b->steps.call, format, each, rows->cols, cols);
    const wm_operand transposed = {{.data = wm_transposed(w, rows->cols)}, format};
    for (i32 first = 0; first < wm_max(1, c->experts); first += each) {
        const i32 experts = wm_min(each, c->experts - first);
        wm_add_dequantizer(b->steps.call, is_second ? &x->w2 : &x->w1, is_second ? &x->w2_scale : &x->w1_scale,
                           is_second ? c->w2_format : c->w1_format, first, experts, w);
        if (!is_second && x->up.type)
            wm_add_dequantizer(b->steps.call, &x->up, &x->up_scale, c->up_format, first, experts,
                               wm_moved(w, c->inner * w.row_stride));
        WM_TRY(add_product(b, place, rows, &transposed, first, experts, d, false));
    }
    return WM_OK;
}

wm_operand wm_add_transposed(const wm_backward *b, const wm_tensor *w, wm_step *beside) {
    if (!wm_is_16_bit(w->type))
        return (wm_operand){.format = wm_plain_format(b->type)};
    if (!wm_quantizes_weights(&b->steps.layer))
        return (wm_operand){{.data = wm_transposed(wm_view_of(w), (i32)w->shape[1])}, wm_plain_format(w->type)};
    return (wm_operand){wm_add_weight_quantizer(&b->steps, wm_weight_quantizer(&b->steps, w, true), beside),
                        wm_fp8_format(SCALE_BLOCK)};
}

wm_status wm_add_products(const wm_backward *b, i32 place, const wm_rows *rows, const wm_operand *w, wm_view d,
                          bool adds) {
    return w->values.data.type ? add_product(b, place, rows, w, 0, b->steps.layer.experts, d, adds)
                               : add_decoded_products(b, place, rows, d);
}

wm_status wm_add_weight_gradient(const wm_backward *b, i32 place, const wm_rows *left, const wm_rows *right,
                                 const wm_tensor *d, wm_step **gemm) {
    const wm_layer *c = &b->steps.layer;
    const wm_view given = wm_view_of(d), across = wm_transposed(given, left->cols);
    const bool swaps = across.is_vector && !given.is_vector, has_spans = b->lists.most_spans;
    const wm_rows *down = swaps ? right : left, *along = swaps ? left : right;
    if (!d->type)
        return WM_OK;
    const wm_problem problem = {LAYOUT_K_OFFSETS, down->cols,           along->cols,
                                b->depth,         .groups = c->experts, .terms.has_deep_groups = has_spans};
    wm_step *step = *gemm = add_gemm(b, place, problem, &down->turned, &along->turned,
                                     has_spans ? b->lists.span_offsets : b->dispatch.offsets);
    WM_TRY(close_gemm(b, swaps ? across : given, b->x.flags & (place == PLACE_D_W2 ? WM_ADD_TO_D_W2 : WM_ADD_TO_D_W1),
                      step));
    if (down->source_of_row || along->source_of_row) {
        step->problem.finds_rows = ROWS_BY_INDEX;
        step->problem.terms.gathers_b = along->source_of_row != NULL;
        step->problem.a_order = step->problem.b_order = ORDER_ACROSS_K;
        step->params.gemm.a_rows = b->dispatch.token_of_row;
    }
    return WM_OK;
}
