/* Block-scaled FP8 on Hopper with the operands swapped, so that as few as 8 rows fill an instruction. It can gate. */
#include "families/parts/scaled.h"

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    for (i32 m = 8; m <= 32; m *= 2) {
        /* Far too low a tile would read b many times, and one much too high has a lower twin. */
        const bool is_too_low = !wm_quantizes(problem) && problem->group_rows > 4 * m;
        const bool is_too_high = problem->layout == LAYOUT_DENSE && m > 8 && problem->m <= m / 2;
        for (i32 n = 64; n <= (m < 32 || problem->terms.gate ? 128 : 64) && !is_too_low && !is_too_high; n *= 2)
            wm_visit_variants(problem, device, wm_open_config(&wm_skinny_family, m, n), false, visit, context);
    }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const wm_config *c = &plan->config;
    if ((c->tile_m != 8 && c->tile_m != 16 && c->tile_m != 32) || (c->tile_n != 64 && c->tile_n != 128))
        return "a skinny tile is 8, 16 or 32 rows by 64 or 128";
    wm_start_pipeline(problem, plan)->is_swapped = true;
    return wm_complete_scaled(problem, device, plan);
}

static void vary_source(const void *spec, wm_source *source) {
    wm_describe_pipeline(spec, "gemm/skinny_sm90.cu", source);
}

const wm_family wm_skinny_family = {"skinny",
                                    WM_PIPELINE_FAMILY,
                                    .vary_source = vary_source,
                                    .formats = WM_SCALED_FORMATS,
                                    .finds_rows = ROWS_BY_INDEX,
                                    .settings = wm_pipeline_settings,
                                    .declines = wm_scaled_declines,
                                    .candidates = candidates,
                                    .complete = complete,
                                    .cost = wm_cost_scaled};
