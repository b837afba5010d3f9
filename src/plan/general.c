/* The family of last resort: one kernel without tensor cores. */
#include "plan/family.h"
#include "shared/params.h"

enum { RESIDENT = 2, BAND = 8 };

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)problem, (void)device;
    return NULL;
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_config_visitor *visit, void *context) {
    (void)problem, (void)device;
    const wm_config config = wm_open_config(KERNEL_GENERAL, 0, 0);
    visit(context, &config);
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const i64 tiles = wm_most_tiles(problem, GENERAL_TILE, GENERAL_TILE);
    const i32 limit = wm_block_limit(problem, device, RESIDENT);
    plan->config =
        (wm_config){.kernel = KERNEL_GENERAL, .tile_m = GENERAL_TILE, .tile_n = GENERAL_TILE, .band = BAND, .tail = 1};
    plan->spec = (wm_spec){.kernel = KERNEL_GENERAL};
    plan->workers = tiles < limit ? wm_max(1, (i32)tiles) : limit;
    plan->cluster_blocks = 1;
    plan->threads = PLAIN_THREADS;
    /* Only a rough figure: it never decides anything. */
    const double tile_rows = (double)problem->groups * wm_ceil_div(problem->group_rows, GENERAL_TILE);
    const double waves = tile_rows * wm_ceil_div(problem->n, GENERAL_TILE) / limit;
    plan->estimated_us = 10 + (waves < 1 ? 1 : waves) * problem->k * 0.25;
    plan->reason = "it uses no tensor cores";
    return NULL;
}

const wm_family wm_general_family = {declines, candidates, complete};
