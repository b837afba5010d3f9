#include "ops/moe/chained.h"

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

/* With many rows it multiplies more slowly than the other kernels, above all in FP8. It then gains only where experts
 * are so narrow that those wait for the rows that they gather. */
static double most_rows(const wm_layer *c) {
    if (wm_has_blocks(c->w1_format))
        return c->inner <= 384 ? (i32)MOST_CHAINED_ROWS : 32;
    return c->inner <= 512 ? INFINITY : c->inner <= 1536 ? 256 : 64;
}

/* These bound the layers that it sped up on an H100 and an H200. The first GEMM's jobs are long, so they must make one
 * wave or several. With the fewest rows, the routed GEMMs gain more by having no dispatch. */
static bool gains_by_chaining(const wm_layer *c) {
    const double rows = (double)c->rows / wm_max(c->experts, c->all_experts); /* an expert's mean */
    const double most_jobs = (double)c->experts * wm_ceil_div(c->inner, SCALE_BLOCK), jobs = most_jobs * -expm1(-rows);
    return (c->inner <= 1024 ? rows >= 2 : rows > 4) && rows <= most_rows(c) && c->hidden >= 2048 &&
           (jobs >= 224 || (jobs >= 120 && most_jobs <= 132));
}

bool wm_is_chained(const wm_layer_steps *l) {
    const wm_family *named = l->call->named[0].family;
    return can_chain(l) && (named ? named->finds_rows == ROWS_BY_CHAIN : gains_by_chaining(&l->layer));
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
