#include "ops/moe/chained.h"

#include "ops/moe/combining.h"

static bool has_plain_weights(const wm_layer *c, const wm_tensor *w, wm_format f) {
    const bool is_plain_fp8 = f.type == TYPE_E4M3 && f.block_rows == SCALE_BLOCK && f.scale_type == TYPE_FP32;
    return (is_plain_fp8 || f.type == TYPE_BF16) && wm_has_whole_strips(w) &&
           (c->experts == 1 || wm_view_of(w).group_stride);
}

static bool can_chain(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    return l->is_on_hopper && !c->is_masked && c->rows && c->rows <= 1 << 19 && c->experts &&
           wm_min(c->experts, c->rows) <= MOST_CHAINED_SEGMENTS && c->inner && c->inner % SCALE_BLOCK == 0 &&
           wm_max(c->hidden, c->inner) <= 1 << 16 && c->pairs == PAIRS_IN_HALVES && !x->up.type && !x->bias1.type &&
           !x->kept.type && !x->precision && !(x->flags & WM_WEIGHTS_ON_INPUT) && x->x.type != WM_E5M2 &&
           has_plain_weights(c, &x->w1, c->w1_format) && c->w2_format.type == c->w1_format.type &&
           wm_scale_depth(c->w2_format) == SCALE_BLOCK;
}

static double mean_rows(const wm_layer *c) { return (double)c->rows / wm_max(c->experts, c->all_experts); }

/* These bound the layers that it sped up on an H100 and an H200. The first GEMM's jobs are long, so they must make one
 * wave or several. With the fewest rows, the routed GEMMs gain more by having no dispatch. */
static bool has_enough_jobs(const wm_layer *c) {
    const double rows = mean_rows(c);
    const double most_jobs = (double)c->experts * wm_ceil_div(c->inner, SCALE_BLOCK), jobs = most_jobs * -expm1(-rows);
    return (c->inner <= 1024 ? rows >= 2 : rows > 4) && c->hidden >= 2048 &&
           (jobs >= 224 || (jobs >= 120 && most_jobs <= 132));
}

/* With many rows it multiplies more slowly than the other kernels, and gains only where experts are so narrow that
 * those wait for the rows that they gather. In FP8 it fills their gaps: between the skinny tiles and the tall ones,
 * where half of the experts would overflow a tall one, and where the second GEMM's tiles would be too short. */
static bool suits_rows(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const double rows = mean_rows(c);
    if (!wm_has_blocks(c->w1_format))
        return c->inner <= 512 || rows <= (c->inner <= 1536 ? 256 : 64);
    if (c->inner > 384)
        return c->inner > 512 && rows > 20 && rows <= 32;
    return rows <= 32 ? !wm_room_to_combine(l) : rows >= 120 && rows <= (i32)MOST_CHAINED_ROWS;
}

bool wm_is_chained(const wm_layer_steps *l) {
    const wm_family *named = l->call->named[0].family;
    return can_chain(l) && (named ? named->finds_rows == ROWS_BY_CHAIN : has_enough_jobs(&l->layer) && suits_rows(l));
}

/* On an H200, skinny tiles that gate stream FP8 weights up to a tenth faster than the routed GEMMs. */
bool wm_gains_by_dispatch(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    const bool is_long = l->slots.tokens >= 16 && mean_rows(c) >= 1 && 3.0 * c->experts * c->hidden * c->inner >= 200e6;
    return can_chain(l) && (has_enough_jobs(c) || (wm_has_blocks(c->w1_format) && is_long));
}

void wm_chain_second_gemm(const wm_layer_steps *l) {
    const wm_layer *c = &l->layer;
    wm_step *second = &l->call->steps[l->call->count - 1], *first = second - 1;
    const wm_gemm_params *g = &second->params.gemm;
    if (first->problem.finds_rows != ROWS_BY_CHAIN || l->call->named[1].family || second->problem.n % CHAINED_COLS ||
        c->x.bias2.type || !has_plain_weights(c, &c->x.w2, c->w2_format))
        return;
    first->problem.terms.chained_cols = second->problem.n;
    first->chain = (wm_chain){g->b, g->b_scale, g->d, first->chain.counters};
}
