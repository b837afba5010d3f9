/* Block-scaled FP8 on Hopper, with the rows of a on wgmma's side of 64. It can also gate a layer's results. */
#include "families/parts/scaled.h"

/* It alone of its kind takes groups of K, and only those that need no tile of fewer than two strips. */
static const char *declines(const wm_problem *problem, const wm_device *device) {
    if (!problem->terms.has_deep_groups)
        return wm_scaled_declines(problem, device);
    wm_problem ungrouped = *problem;
    ungrouped.layout = LAYOUT_DENSE;
    return wm_scaled_declines(&ungrouped, device);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    static const struct {
        i32 m, n;
        bool serves_groups;
    } TILES[] = {
        {64, 32, false},   {64, 48, false},  {64, 64, true},    {64, 96, false},   {64, 112, false},
        {64, 128, true},   {128, 48, false}, {128, 64, true},   {128, 80, false},  {128, 96, false},
        {128, 112, false}, {128, 128, true}, {128, 144, false}, {128, 160, false}, {128, 192, true},
        {128, 256, true},  {192, 96, false}, {192, 128, true},  {256, 112, false}, {256, 128, true},
    };
    /* A tile that is much too high has a lower twin. */
    for (size_t i = 0; i < WM_COUNT(TILES); i++)
        if (problem->layout == LAYOUT_DENSE ? problem->m > TILES[i].m - SLAB_ROWS : TILES[i].serves_groups)
            wm_visit_variants(problem, device, wm_open_config(&wm_tall_family, TILES[i].m, TILES[i].n), false, visit,
                              context);
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    wm_pipeline_spec *spec = wm_start_pipeline(problem, plan);
    if (c->tile_m % SLAB_ROWS || c->tile_m < SLAB_ROWS || c->tile_m > MAX_TILE_ROWS || c->tile_n % 16 ||
        c->tile_n < 16 || (c->tile_n > WIDEST_PIECE && (c->tile_n != 256 || c->tile_m != 128)))
        return "a tall tile is 64, 128, 192 or 256 rows by a multiple of 16 up to 192, or 128 by 256";
    if (wm_quantizes(problem))
        return "only the skinny kernel quantises a";
    if ((c->split > 1 || problem->k <= SCALE_BLOCK) && (c->tile_m == MAX_TILE_ROWS || c->tile_n > WIDEST_PIECE))
        return "a tile with a side of 256 needs K above 128, and cannot split it";
    if (spec->strip_parts > 1 && (c->tile_m == MAX_TILE_ROWS || c->tile_n > WIDEST_PIECE))
        return "a tile with a side of 256 needs blocks of scales that are 128 deep";
    return wm_complete_scaled(problem, device, plan);
}

static void cost(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_cost_scaled(problem, device, plan);
    /* A scale for each column doubles the promotion. On an H200 a third consumer hid that, for a sixth of the time. */
    if (wm_groups_k(problem->layout) && plan->config.tile_m == 3 * SLAB_ROWS)
        plan->estimated_us *= 0.83;
}

static void vary_source(const void *spec, wm_source *source) {
    wm_describe_pipeline(spec, "gemm/tall_sm90.cu", source);
}

const wm_family wm_tall_family = {"tall",
                                  WM_PIPELINE_FAMILY,
                                  .vary_source = vary_source,
                                  .formats = WM_SCALED_FORMATS,
                                  .finds_rows = ROWS_BY_INDEX,
                                  .settings = wm_pipeline_settings,
                                  .declines = declines,
                                  .candidates = candidates,
                                  .complete = complete,
                                  .cost = cost};
