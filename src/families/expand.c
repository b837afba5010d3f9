/* One pass over the results of a short K. */
#include "families/parts/thin.h"

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    return problem->k > WIDEST_THIN ? "K may not pass 64" : wm_thin_declines(problem, false);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)device;
    for (i32 tile_m = 16; tile_m <= 128; tile_m *= 2)
        for (i32 warps = 4; warps <= 8; warps *= 2)
            for (i32 cols = 32; cols <= 128; cols *= 2) {
                wm_config config = wm_open_config(&wm_expand_family, tile_m, warps * cols);
                ((wm_thin_config *)&config)->warps = warps;
                if ((tile_m == 16 || problem->group_rows > tile_m / 2) &&
                    (config.tile_n == 128 || problem->n > config.tile_n / 2))
                    visit(context, &config);
            }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_thin_config *c = (wm_thin_config *)&plan->config;
    const char *fault = wm_start_thin(c, problem->k <= 16 ? 16 : problem->k <= 32 ? 32 : WIDEST_THIN);
    if (!fault && (c->tile_n % (32 * c->warps) || !c->tile_n || c->depth < problem->k || c->split > 1))
        fault = "an expand tile has a multiple of 32 columns for each warp, and all of K at once";
    return fault ? fault : wm_complete_thin(problem, device, false, plan);
}

static const wm_setting SETTINGS[] = {WM_SETTING(wm_thin_config, split, 1, 8),
                                      WM_SETTING(wm_thin_config, warps, 4, 16),
                                      WM_SETTING(wm_thin_config, depth, 16, 128),
                                      {0}};

const wm_family wm_expand_family = {"expand",
                                    {WM_SPEC_TYPE(wm_thin_spec), "shared/thin_frame.h"},
                                    .source.file = "gemm/expand_sm80.cu",
                                    .formats = WM_16_BIT_FORMATS,
                                    .has_tile = true,
                                    .settings = SETTINGS,
                                    .declines = declines,
                                    .candidates = candidates,
                                    .complete = complete,
                                    .cost = wm_thin_estimate};
