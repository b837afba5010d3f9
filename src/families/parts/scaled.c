#include "families/parts/scaled.h"

const char *wm_scaled_declines(const wm_problem *problem, const wm_device *device) {
    if (device->arch != 90)
        return "the tensor-core kernels need Hopper (sm_90a)";
    if (!wm_has_blocks(problem->b) || problem->layout > LAYOUT_LENGTHS || problem->terms.schedule)
        return "it is for block-scaled FP8, with no batch, groups of K or forced schedule";
    if (problem->k == 0)
        return "K is 0";
    if (wm_quantizes(problem) && problem->k % 8)
        return "tensor cores need K to be a multiple of 8 if a is BF16";
    const i32 depth = wm_scale_depth(problem->b);
    if ((problem->a.scale_type == TYPE_INT32 || problem->b.scale_type == TYPE_INT32) &&
        wm_ceil_div(problem->k, depth) % (SCALE_BLOCK / depth))
        return "it would read the spare bytes of the last word of exponents";
    if (problem->a_order != ORDER_ALONG_K)
        return "it needs a to have stride 1 along K, and its address and other strides in multiples of 16 bytes";
    if (problem->b_order != ORDER_ALONG_K)
        return "it needs b to have stride 1 along K, and its address and other strides in multiples of 16 bytes";
    return NULL;
}

/* With several blocks of scales in a strip, a tile is bound by the instructions that promote each, or by the latency of
 * that where few consumers take turns. The clocks are fitted to a dozen tiles of N = 4096, K = 7168 on an H200. */
static double promotion_us(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    const i32 width = spec->is_swapped ? c->tile_m : c->tile_n;
    const bool is_each = spec->b_scale_per_row || spec->is_swapped;
    const double products = 0.54 * width * (4.0 / spec->strip_parts - 1);
    const double promotion = 48 + width * (is_each ? 1.6 : 0.75) + products;
    const double latency = spec->is_swapped ? promotion : 105 + width * (is_each ? 3.5 : 1.85) + products;
    const double slabs = wm_ceil_div(spec->is_swapped ? c->tile_n : wm_min(c->tile_m, p->group_rows), SLAB_ROWS);
    const double tiles = (double)p->groups * wm_ceil_div(p->group_rows, c->tile_m) * wm_ceil_div(p->n, c->tile_n);
    /* Clusters of three or more leave about a tenth of the SMs unused. */
    const double each = ceil(tiles * c->split / (wm_usable_sms(p, device) * (c->split > 2 ? 0.91 : 1)));
    const double part = fmax(slabs * promotion, latency / fmin(each, c->resident));
    const double crowding = spec->b_scale_per_row && c->split > 1 && each > 1               ? 2
                            : p->layout == LAYOUT_DENSE && c->split == 1 && c->resident > 1 ? 1.06
                                                                                            : 1;
    return 3 + crowding * each * part * wm_ceil_div(p->k, SCALE_BLOCK * c->split) * spec->strip_parts / 1700;
}

/* How a GEMM within a long layer differs from a lone one, if its blocks share an SM and take several tiles. On an H100
 * they were 3 to 10% slower. On an H200, low tiles that leave no room for the next kernel made layers up to 9% faster
 * at a row for each expert, but slower with a K of 256. At 8 rows, even routing gains 2% and skewed routing loses 3%.
 */
static double layer_factor(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const bool takes_several = (i64)p->groups * wm_ceil_div(p->n, c->tile_n) > plan->workers;
    const bool is_in_layer = p->terms.precedes_gate || p->terms.index_is_settled;
    if (!is_in_layer || c->room == 1 || !takes_several || plan->estimated_us <= 45)
        return 1;
    const bool gains = device->memory_gb_per_s > 4000 && wm_pipeline_spec_of(plan)->strip_parts == 1 && p->k > 256 &&
                       c->resident == c->room && c->tile_m <= 16 && c->tile_m >= 2 * p->group_rows;
    return gains ? 0.93 : 1.07;
}

/* In layers of 8 experts on an H200, a tile that gates did better than its estimate once groups had more than 32 rows,
 * though barely if it paired downwards. */
static double gating_factor(const wm_problem *p, const wm_plan *plan) {
    if (!plan->does_next_step || p->finds_rows || p->group_rows <= 32)
        return 1;
    return plan->config.pair == PAIR_DOWN ? 0.99 : 0.94;
}

void wm_cost_scaled(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_sm90_estimate(problem, device, plan);
    if (wm_pipeline_spec_of(plan)->strip_parts > 1)
        plan->estimated_us = fmax(plan->estimated_us, promotion_us(problem, device, plan));
    plan->estimated_us *= layer_factor(problem, device, plan) * gating_factor(problem, plan);
}
