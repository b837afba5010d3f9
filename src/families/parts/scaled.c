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

/* Whether some tile can gate: 128 gates and their ups must have one scale each for a strip. */
static bool suits_gating(const wm_problem *problem, const wm_pipeline_spec *spec) {
    return problem->terms.gate && problem->n % (2 * SCALE_BLOCK) == 0 && !problem->bias_type &&
           !spec->b_scale_per_row && spec->strip_parts == 1;
}

/* A narrow tile gates in a cluster, whose blocks must be side by side. */
static bool has_gating_cluster(const wm_problem *problem, const wm_device *device, const wm_pipeline_config *c) {
    return (c->tile_n == 64 ? !c->pair : c->tile_n == 128 && c->pair != PAIR_DOWN) &&
           problem->terms.gate_form == GATE_ALONE &&
           2 * SCALE_BLOCK / c->tile_n <= wm_min(wm_largest_cluster(device), wm_usable_sms(problem, device));
}

/* One that is named with staging, or with more stages than fit beside the cluster's buffers, does not gate. */
const char *wm_complete_scaled(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const bool suits = suits_gating(problem, wm_pipeline_spec_of(plan));
    if (suits && c->staging <= 0 && has_gating_cluster(problem, device, c)) {
        const wm_plan started = *plan;
        if (!wm_complete_gating(problem, device, true, plan))
            return NULL;
        *plan = started;
    }
    return wm_complete_gating(problem, device, suits && c->tile_n == 2 * SCALE_BLOCK, plan);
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
    const bool gains = !plan->does_next_step && device->memory_gb_per_s > 4000 &&
                       wm_pipeline_spec_of(plan)->strip_parts == 1 && p->k > 256 && c->resident == c->room &&
                       c->tile_m <= 16 && c->tile_m >= 2 * p->group_rows;
    return gains ? 0.93 : 1.07;
}

/* The next three come from some 300 layers on an H200.
 *
 * A wide tile that gates is slow while it has only one slab. With more it beats its twin's estimate unless it gathers,
 * most of all in pairs that share many rows. */
static double wide_factor(const wm_problem *p, const wm_plan *plan) {
    const i32 pair = plan->config.pair;
    if (p->group_rows <= 32)
        return p->group_rows <= 16 || plan->estimated_us > 30 ? 1.08 : 1;
    return p->finds_rows ? 1 : pair == PAIR_DOWN ? 0.99 : pair && p->group_rows >= 512 ? 0.92 : 0.94;
}

/* Clusters of four suit only a single wave. A skinny tile is best alone on its SM, and high enough for busy experts. */
static double narrow_factor(const wm_problem *p, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    if (c->tile_n == 64)
        return (i64)p->groups * p->n / (2 * SCALE_BLOCK) > plan->workers ? 1.15 : 1;
    if (c->tile_m >= SLAB_ROWS && p->group_rows <= 32)
        return plan->estimated_us > 30 ? 1 : 1.06;
    if (c->tile_m >= SLAB_ROWS)
        return c->tile_m >= 2 * p->group_rows && c->tile_m > 2 * SLAB_ROWS ? 1.1 : 1.04;
    if (p->group_rows > c->tile_m)
        return 1.15;
    return c->room == 1 && c->tile_m >= 2 * p->group_rows + 4 * (c->tile_m < 32) ? 0.9 : 1;
}

/* A first GEMM that gates fills its SMs, so blocks that leave room would crowd onto the first of those to come free.
 * A tall tile is no better there if experts have only a row or two. */
static double second_factor(const wm_problem *p, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const bool is_too_tall = c->tile_m >= SLAB_ROWS && p->group_rows <= 2 && p->layout != LAYOUT_MASKED;
    return plan->estimated_us > 8 && (c->resident < c->room || is_too_tall) ? 1.15 : 1;
}

static double gating_factor(const wm_problem *p, const wm_plan *plan) {
    if (p->terms.index_is_settled)
        return second_factor(p, plan);
    if (!plan->does_next_step) /* A launch for the gate is only for where no tile can do without. */
        return suits_gating(p, wm_pipeline_spec_of(plan)) && p->terms.gate_form == GATE_ALONE ? 1.5 : 1;
    return plan->config.tile_n == 2 * SCALE_BLOCK ? wide_factor(p, plan) : narrow_factor(p, plan);
}

static void cost_ungated(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_sm90_estimate(problem, device, plan);
    if (wm_pipeline_spec_of(plan)->strip_parts > 1)
        plan->estimated_us = fmax(plan->estimated_us, promotion_us(problem, device, plan));
    plan->estimated_us *= layer_factor(problem, device, plan);
}

void wm_cost_scaled(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_cost_as_ungated(problem, device, cost_ungated, plan);
    plan->estimated_us *= gating_factor(problem, plan);
}
