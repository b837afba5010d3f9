/* A layer with few tokens is two routed GEMMs, and a combine unless the second does that. */
#include <string.h>

#include "families/table.h"
#include "ops/moe/chained.h"

/* Up to these, feeders keep up with the weights. The rows are an expert's mean, and cost twice as much beside FP8. */
enum { FEW_TOKENS = 8, FEW_ROWS = 8 };

static bool may_combine(const wm_layer *c) { return !(c->x.flags & (WM_WEIGHTS_ON_INPUT | WM_UNCOMBINED)); }

static bool suits_routed_family(const wm_layer *c) {
    const wm_moe_args *x = &c->x;
    return (x->w1_scale.type ? wm_is_16_bit(x->x.type) : x->x.type == x->w1.type) &&
           wm_is_among(c->w1_format, WM_ROUTED_FORMATS) && wm_is_among(c->w2_format, WM_ROUTED_FORMATS) &&
           wm_has_whole_strips(&x->w1) && wm_has_whole_strips(&x->w2) && (!x->up.type || wm_has_whole_strips(&x->up));
}

/* That one has the packed weights. */
static bool suits_direct_family(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    return wm_min(c->hidden, c->inner) >= 2 * OCTET_ROWS && (c->hidden | c->inner) % OCTET_ROWS == 0 &&
           may_combine(c) && !l->call->options.sm_budget;
}

static bool can_be_routed(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    return l->is_on_hopper && !c->is_masked && c->rows && c->rows <= MOST_ROUTED_SLOTS && c->experts &&
           c->experts <= MOST_LISTED_EXPERTS && c->all_experts && !(l->call->options.flags & WM_BATCH_INVARIANT) &&
           !x->static_x_scale.type && !x->static_h_scale.type && wm_view_of(&x->x).is_vector &&
           (x->w1_packing ? suits_direct_family(l) : suits_routed_family(c)) &&
           (!x->up.type || !memcmp(&c->up_format, &c->w1_format, sizeof c->up_format));
}

/* If each reads its expert's weights for itself. */
static double bytes_of_slots(const wm_layer *c) {
    return wm_bytes_of(c->w2_format, (double)c->rows * c->hidden * c->inner * (c->pairs ? 3 : 2));
}

/* Each slot reads its weights alone, so tokens must seldom share an expert. That saves about 10 us on an H200, but
 * streams the weights more slowly. */
static bool are_few_for_packed(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    return (l->slots.tokens == 1 || c->rows <= c->all_experts / 4) && bytes_of_slots(c) <= 280e6;
}

bool wm_has_few_tokens(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_config *named = l->call->named;
    const wm_family *family = named[0].family ? named[0].family : named[1].family;
    const bool has_few_rows = c->rows <= (i64)FEW_ROWS * c->all_experts / (c->x.w1_scale.type ? 2 : 1);
    const bool are_few = c->x.w1_packing ? are_few_for_packed(l)
                                         : l->slots.tokens <= FEW_TOKENS || (has_few_rows && !wm_gains_by_dispatch(l));
    return (family ? family->finds_rows == ROWS_BY_ROUTING : are_few) && can_be_routed(l);
}

/* It is decided for both GEMMs at once, as one of each kind is slower than either pair. On an H200, lone slots gain 1
 * to 4 us until they read 100 MB in all. Two tokens must seldom share an expert. */
static bool are_lone(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_config *named = l->call->named;
    if (c->x.w1_packing)
        return true;
    if (named[0].family || named[1].family)
        return named[0].tile_m == 1 || named[1].tile_m == 1;
    return (l->slots.tokens == 1 || (l->slots.tokens == 2 && c->rows <= c->all_experts / 4)) &&
           bytes_of_slots(c) <= 100e6 && may_combine(c) && !l->call->options.sm_budget &&
           wm_scale_depth(c->w1_format) == SCALE_BLOCK && wm_scale_depth(c->w2_format) == SCALE_BLOCK;
}

static wm_status close_gemm(const wm_layer_steps *l, const wm_route_params *route, wm_view a, wm_view d,
                            wm_step *step) {
    const wm_layer *c = &l->layer;
    wm_problem *p = &step->problem;
    const wm_view scale = step->params.gemm.b_scale;
    const wm_format format = p->b;
    step->params.gemm.a = a;
    step->params.gemm.d = d;
    WM_TRY(wm_close_gemm(l->call, wm_expected_rows(c), false, step));
    step->params.gemm.b_scale = scale; /* It reads scales as they are given. */
    p->b = format;
    p->finds_rows = ROWS_BY_ROUTING;
    p->routed = (wm_routed_kind){l->slots.tokens,         c->experts,          c->all_experts, step->place,
                                 .are_lone = are_lone(l), .route = route->spec};
    step->routing = (wm_routing){l->slots, .route = *route};
    return WM_OK;
}

static wm_view take_rows(const wm_layer_steps *l, i32 type, i32 cols) {
    return (wm_view){
        wm_take_scratch(l->call, (i64)l->layer.rows * cols * wm_type_bytes(type)), 0, cols, 1, type, true, 0};
}

wm_status wm_add_routed_steps(wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    const bool fuses_route =
        c->route.tokens <= MOST_FUSED_TOKENS && c->route.spec.lane_keys <= MOST_FUSED_KEYS && !are_lone(l);
    const wm_route_params route = fuses_route ? c->route : (wm_route_params){0};
    if (!fuses_route)
        wm_add_route(l);
    const wm_view h = take_rows(l, c->w2_format.bits == 8 ? TYPE_BF16 : x->x.type, c->inner),
                  y = take_rows(l, l->sum_type, c->hidden);

    wm_step *first = wm_add_layer_gemm(l, 0, &x->w1, &x->w1_scale, c->w1_format, wm_view_of(&x->bias1));
    WM_TRY(close_gemm(l, &route, wm_view_of(&x->x), h, first));
    first->problem.n = c->pairs ? 2 * c->inner : c->inner;
    first->problem.routed.pairs = c->pairs;
    first->problem.routed.activation = wm_activation_of(c);
    first->problem.routed.weighs_input = (x->flags & WM_WEIGHTS_ON_INPUT) != 0;
    first->routing.up = wm_view_of(&x->up);
    first->routing.up_scale = wm_view_of(&x->up_scale);

    wm_step *second = wm_add_layer_gemm(l, 1, &x->w2, &x->w2_scale, c->w2_format, wm_view_of(&x->bias2));
    WM_TRY(close_gemm(l, &route, h, y, second));
    second->problem.routed.may_combine = may_combine(c);
    second->fused_d = wm_view_of(&x->out);
    second->routing.factor = x->factor ? (float)*x->factor : 1;
    wm_add_combine(l, y, 0, c->hidden);
    return WM_OK;
}
