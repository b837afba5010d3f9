/* The kernel that adds up the parts of streamed tiles. It is no step of its own: it follows any plan that streams. */
#include "families/parts/tiled.h"

WM_SPEC(adder_spec, WM_RESULT_FIELDS, sums_in_fp64, parts_at_once);

void wm_set_streamers(const wm_problem *problem, i32 tiles, i32 streamers, i64 tile_bytes, wm_plan *plan) {
    plan->streamed_tiles = tiles;
    plan->streamers = streamers;
    plan->workspace_bytes = wm_max(0, streamers + tiles - 1) * tile_bytes;
    if (problem->a.type == TYPE_INT8) {
        plan->adder = WM_KERNEL(wm_add_parts_family, adder_spec, .sums_in_fp64 = true, .parts_at_once = 1);
        return;
    }
    const wm_result_spec results = wm_result_spec_of(problem);
    plan->adder = wm_spec_from(&wm_add_parts_family, &results, sizeof results);
    /* With many parts there are few tiles, so all that counts is to need few trips to L2. */
    adder_spec *spec = (adder_spec *)plan->adder.values;
    spec->sums_in_fp64 = problem->a.type == TYPE_FP64;
    plan->adding_shift =
        spec->sums_in_fp64 ? 0 : wm_adding_shift(plan->config.tile_m * plan->config.tile_n, tiles, streamers);
    const i32 parts = wm_ceil_div(streamers / wm_max(1, tiles), 1 << plan->adding_shift);
    spec->parts_at_once = spec->sums_in_fp64 ? 1 : parts <= 4 ? 4 : parts <= 16 ? 16 : 36;
}

const wm_family wm_add_parts_family = {"add_parts",
                                       {WM_SPEC_TYPE(adder_spec), NULL, offsetof(adder_spec, parts_at_once)},
                                       .source.file = "gemm/add_parts.cu"};
