#include "families/parts/thin.h"

const char *wm_thin_declines(const wm_problem *problem, bool shrinks) {
    if (wm_pass_of(problem) || (wm_type_bytes(problem->b.type) != 2 && !(shrinks && problem->a.type == TYPE_TF32)) ||
        !(problem->layout == LAYOUT_BATCH || wm_has_segments(problem->layout)))
        return shrinks ? "it is for BF16, FP16 and TF32, in dense calls and segments"
                       : "it is for BF16 and FP16, in dense calls and segments";
    if (problem->terms.batch_invariant || problem->terms.schedule)
        return "it is neither batch-invariant nor for a forced schedule";
    return NULL;
}

const char *wm_start_thin(wm_thin_config *c, i32 depth) {
    wm_choose(&c->split, 1);
    wm_choose(&c->warps, 8);
    wm_choose(&c->depth, depth);
    if (!wm_is_power_of_two(c->warps) || !wm_is_power_of_two(c->depth) || !wm_is_power_of_two(c->tile_m) ||
        c->tile_m < 16 || c->tile_m > 256)
        return "warps, depth and a tile's rows must be powers of two, the last from 16 to 256";
    return NULL;
}

const char *wm_complete_thin(const wm_problem *problem, const wm_device *device, bool shrinks, wm_plan *plan) {
    const wm_thin_config *c = (const wm_thin_config *)&plan->config;
    wm_thin_spec *spec = wm_start_spec(problem, plan);
    spec->shrinks = shrinks;
    spec->warps = c->warps;
    spec->warp_rows = wm_max(16, c->rows);
    spec->depth = c->depth;
    spec->a_by_threads = problem->a_order != ORDER_ALONG_K || problem->k % 8;
    spec->b_by_threads = problem->b_order != ORDER_ALONG_K || problem->k % 8;
    spec->a_transposed = shrinks && problem->a_order % ORDER_ODD_ALONG_K == ORDER_ACROSS_K;
    spec->b_transposed = shrinks && problem->b_order % ORDER_ODD_ALONG_K == ORDER_ACROSS_K;
    const wm_thin_frame frame = wm_thin_frame_of(*spec);
    const i64 tiles = wm_most_tiles(problem, c->tile_m, c->tile_n);
    if (!frame.resident || frame.shared_bytes > device->shared_bytes)
        return "it needs too many registers or too much shared memory";
    if (wm_is_dense(problem->layout) && tiles > LARGEST_DIMENSION)
        return "there are too many tiles";
    /* Several waves of blocks, where no budget forbids it, so that the GPU balances the load. */
    const i32 limit = wm_block_limit(problem, device, 8 * frame.resident) / c->split;
    wm_give_workers(tiles, 1, limit, plan);
    plan->cluster_blocks = c->split;
    plan->threads = 32 * c->warps;
    plan->shared_bytes = frame.shared_bytes;
    return NULL;
}
