/* One pass over a long K, for few columns or few rows. It takes every prenorm GEMM. */
#include "families/parts/thin.h"

enum { FEW_ROWS = 16 };

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    return problem->layout == LAYOUT_K_SHARES ? NULL : wm_thin_declines(problem, true);
}

static i32 columns_for(i32 n) { return n <= 32 ? wm_max(8, wm_round_up(n, 8)) : n <= 48 ? 48 : WIDEST_THIN; }

/* With batch invariance, the order of the sums may depend on nothing but N and K. */
static bool is_invariant(const wm_thin_config *c) {
    return c->tile_m == 32 && c->rows == 32 && c->warps == 8 && c->depth == 32 && c->split == 1;
}

static void visit_tile(const wm_problem *problem, const wm_device *device, wm_config config, wm_visitor *visit,
                       void *context) {
    static const i32 SPLITS[] = {1, 2, 3, 4, 6, 8};
    wm_thin_config *c = (wm_thin_config *)&config;
    const i64 tiles = wm_most_tiles(problem, c->tile_m, c->tile_n);
    for (c->warps = wm_max(4, c->tile_m / c->rows); c->warps <= 16; c->warps *= 2)
        for (c->depth = 32; c->depth <= 128; c->depth *= 2)
            for (size_t i = 0; i < WM_COUNT(SPLITS); i++) {
                c->split = SPLITS[i];
                const i32 strip = c->split * c->depth * c->warps * c->rows / c->tile_m;
                const bool is_smallest = c->split == 1 && c->depth == 32 && c->warps <= 8;
                if (is_smallest || (strip / 2 < wm_group_depth(problem) &&
                                    (c->split == 1 || tiles * c->split * c->warps <= device->sms * 48)))
                    visit(context, &config);
            }
}

/* A product so small that each SM has one tile of it ends before another kernel's pipeline has filled. */
static void visit_tiny_tiles(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    if (problem->layout != LAYOUT_BATCH || problem->b.bits != 16 || problem->k > 512 || problem->k < 32 ||
        device->arch != 90 || wm_most_tiles(problem, 16, 32) > wm_usable_sms(problem, device))
        return;
    for (i32 cols = 16; cols <= 32; cols *= 2) {
        wm_config config = wm_open_config(&wm_shrink_family, 16, cols);
        wm_thin_config *c = (wm_thin_config *)&config;
        c->warps = 4;
        c->depth = 2 * cols;
        visit(context, &config);
    }
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    const bool is_prenorm = problem->layout == LAYOUT_K_SHARES;
    /* Other kernels load what is odd slowly, or have it copied. */
    const bool is_odd = wm_has_odd_operand(problem);
    const bool is_thin = problem->n <= WIDEST_THIN || problem->group_rows <= (is_odd ? 2 : 1) * FEW_ROWS;
    if (!is_prenorm && (problem->k <= WIDEST_THIN || !is_thin || (problem->a.type == TYPE_TF32 && !is_odd))) {
        visit_tiny_tiles(problem, device, visit, context);
        return;
    }
    const i32 widest = problem->n > WIDEST_THIN && !is_prenorm ? 32 : columns_for(problem->n);
    for (i32 tile_m = 16; tile_m <= 128; tile_m *= 2) {
        const bool is_needed = problem->terms.batch_invariant && tile_m == 32;
        if (!is_needed &&
            (problem->group_rows <= tile_m / 2 ? tile_m > 16 : problem->group_rows > 64 * tile_m && tile_m < 64))
            continue;
        wm_config config = wm_open_config(&wm_shrink_family, tile_m, widest);
        wm_thin_config *c = (wm_thin_config *)&config;
        for (c->rows = wm_min(32, tile_m); c->rows <= wm_min(64, tile_m); c->rows *= 2)
            visit_tile(problem, device, config, visit, context);
        /* Narrower tiles read a again, but spread a small problem over more SMs. */
        c->tile_n = widest > 24 ? 16 : 8;
        c->rows = 16;
        if (tile_m == 16 && c->tile_n < widest)
            visit_tile(problem, device, config, visit, context);
    }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_thin_config *c = (wm_thin_config *)&plan->config;
    wm_choose(&c->rows, wm_min(32, c->tile_m));
    const char *fault = wm_start_thin(c, 32);
    if (fault)
        return fault;
    if (c->tile_n % 8 || !c->tile_n || c->tile_n > WIDEST_THIN || !wm_is_power_of_two(c->rows) || c->rows < 16 ||
        c->rows > c->tile_m || c->tile_m > c->rows * c->warps || c->depth < 32)
        return "a shrink tile has up to 64 columns in eights, rows that its warps divide, and a depth of 32 or more";
    if (c->split > 1 && (device->arch != 90 || wm_usable_sms(problem, device) < c->split))
        return "a split needs Hopper, and an SM for each block";
    if (problem->terms.batch_invariant && !is_invariant(c))
        return "a batch-invariant call needs 32 rows, 8 warps, a depth of 32 and no split";
    return wm_complete_thin(problem, device, true, plan);
}

static const wm_setting SETTINGS[] = {WM_SETTING(wm_thin_config, split, 1, 8),
                                      WM_SETTING(wm_thin_config, warps, 4, 16),
                                      WM_SETTING(wm_thin_config, rows, 4, 64),
                                      WM_SETTING(wm_thin_config, depth, 16, 128),
                                      {0}};

const wm_family wm_shrink_family = {"shrink",
                                    {WM_SPEC_TYPE(wm_thin_spec), "shared/thin_frame.h"},
                                    {"gemm/shrink_sm80.cu", .has_dynamic_memory = true},
                                    .formats = WM_16_BIT_FORMATS | WM_FORMAT(TF32),
                                    .has_tile = true,
                                    .settings = SETTINGS,
                                    .declines = declines,
                                    .candidates = candidates,
                                    .complete = complete,
                                    .cost = wm_thin_estimate};
