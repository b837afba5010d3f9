/* A layer with few tokens is two routed GEMMs, and a combine unless the second does that. */
#include <string.h>

#include "families/table.h"
#include "ops/moe/chained.h"
#include "plan/cost/direct.h"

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

static double weights_of_expert(const wm_layer *c) { return (double)c->hidden * c->inner * (c->pairs ? 3 : 2); }

static bool are_few(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_routed_kind kind = {.tokens = l->slots.tokens, c->experts, c->all_experts};
    if (c->x.w1_packing)
        return wm_direct_gains(&kind, c->rows, c->w2_format, weights_of_expert(c));
    return kind.tokens <= FEW_TOKENS ||
           (c->rows <= (i64)FEW_ROWS * c->all_experts / (c->x.w1_scale.type ? 2 : 1) && !wm_gains_by_dispatch(l));
}

bool wm_has_few_tokens(const wm_layer_steps *l) {
    const wm_config *named = l->call->named;
    const wm_family *family = named[0].family ? named[0].family : named[1].family;
    return can_be_routed(l) && (family ? family->finds_rows == ROWS_BY_ROUTING : are_few(l));
}

/* It is decided for both GEMMs at once, as one of each kind is slower than either pair. On an H200, lone slots gain 1
 * to 4 us until they have 100 MB of weights in all. */
static bool are_lone(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_config *named = l->call->named;
    if (c->x.w1_packing)
        return true;
    if (named[0].family || named[1].family)
        return wm_is_lone(named[0].tile_m) || wm_is_lone(named[1].tile_m);
    return l->slots.tokens <= 2 && wm_bytes_of(c->w2_format, c->rows * weights_of_expert(c)) <= 100e6 &&
           may_combine(c) && !l->call->options.sm_budget;
}

/* A lone or direct first GEMM leaves the routing for the second. The others each route for themselves. */
static bool can_route(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_config *named = l->call->named;
    if (c->route.spec.lane_keys > MOST_FUSED_KEYS)
        return false;
    if (!are_lone(l))
        return c->route.tokens <= MOST_FUSED_TOKENS;
    /* Each of its many small blocks routes. Past these limits, a launch of its own is faster on an H200. */
    const i32 tokens = c->route.tokens, work = c->route.spec.lane_keys * c->top_k;
    const bool gains = tokens <= 2 || (tokens <= 4 && 32 * work <= c->hidden);
    const bool first_is_lone =
        c->x.w1_packing || (named->family ? wm_is_lone(named->tile_m) : c->hidden <= MOST_LONE_JOBS * LINE_BYTES);
    return gains && first_is_lone && may_combine(c) && c->rows <= MOST_BLOCK_SLOTS;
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
    const bool routes = can_route(l);
    const wm_route_params none = {0};
    if (!routes)
        wm_add_route(l);
    const wm_view h = take_rows(l, c->w2_format.bits == 8 ? TYPE_BF16 : x->x.type, c->inner),
                  y = take_rows(l, l->sum_type, c->hidden);

    wm_step *first = wm_add_layer_gemm(l, 0, &x->w1, &x->w1_scale, c->w1_format, wm_view_of(&x->bias1));
    WM_TRY(close_gemm(l, routes ? &c->route : &none, wm_view_of(&x->x), h, first));
    first->problem.n = c->pairs ? 2 * c->inner : c->inner;
    first->problem.routed.pairs = c->pairs;
    first->problem.routed.activation = wm_activation_of(c);
    first->problem.routed.weighs_input = (x->flags & WM_WEIGHTS_ON_INPUT) != 0;
    first->routing.up = wm_view_of(&x->up);
    first->routing.up_scale = wm_view_of(&x->up_scale);

    wm_step *second = wm_add_layer_gemm(l, 1, &x->w2, &x->w2_scale, c->w2_format, wm_view_of(&x->bias2));
    WM_TRY(close_gemm(l, routes && !are_lone(l) ? &c->route : &none, h, y, second));
    second->problem.routed.may_combine = may_combine(c);
    second->fused_d = wm_view_of(&x->out);
    second->routing.factor = x->factor ? (float)*x->factor : 1;
    wm_add_combine(l, y, 0, c->hidden);
    return WM_OK;
}
