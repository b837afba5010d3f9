/* What the families that do a GEMM have in common. */
#pragma once
#include "base/error.h"
#include "families/table.h"
#include "plan/plan.h"

WM_SPEC(wm_result_spec, WM_RESULT_FIELDS);
WM_SPEC(wm_tiled_spec, WM_TILED_FIELDS);

/* With a tile and a layout of zero. */
wm_result_spec wm_result_spec_of(const wm_problem *problem);

/* Sets the plan's spec as far as WM_TILED_FIELDS, all but how its operands are loaded, and returns its values. */
void *wm_start_spec(const wm_problem *problem, wm_plan *plan);

static inline bool wm_is_power_of_two(i32 x) { return x > 0 && !(x & (x - 1)); }

/* If the caller names the slices, one candidate stands for them: the planner puts their number in its place. */
static inline bool wm_is_worth_splitting(const wm_problem *problem, i32 split, bool has_idle_sms) {
    return problem->terms.slices ? split == 2 : has_idle_sms;
}

/* The most blocks that a persistent grid may have. The GPU spreads blocks over SMs, so a budget caps their number. */
static inline i32 wm_block_limit(const wm_problem *problem, const wm_device *device, i32 resident) {
    const i32 sms = wm_usable_sms(problem, device);
    return sms < device->sms ? sms : sms * resident;
}

/* The same for a grid with a block for each tile. */
static inline i32 wm_tile_limit(const wm_problem *problem, const wm_device *device) {
    const i32 sms = wm_usable_sms(problem, device);
    return sms < device->sms ? sms : LARGEST_DIMENSION;
}

/* The most streamers that the workspace has room for, if they share `tiles` tiles of `tile_bytes` each. */
static inline i32 wm_most_streamers(const wm_problem *problem, i32 tiles, i64 tile_bytes) {
    const i64 parts = problem->terms.workspace_bytes / tile_bytes;
    return parts - tiles < MOST_STREAMERS ? (i32)(parts - tiles + 1) : MOST_STREAMERS;
}

/* Sets the workers of a plan whose config streams, and its streamers. `tiles` are a worker's, and `limit` is the most
 * workers. Returns NULL, or why it cannot be done. */
const char *wm_plan_stream(const wm_problem *problem, i64 tiles, i32 limit, i32 strip_depth, wm_plan *plan);

/* Gives a plan its streamers, their workspace, and the kernel that adds up what they leave there. */
void wm_set_streamers(const wm_problem *problem, i32 tiles, i32 streamers, i64 tile_bytes, wm_plan *plan);
