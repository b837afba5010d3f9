/* A layer's first GEMM with its gate, and perhaps its second, on Hopper. tile_m is the most rows of a job. */
#include "shared/chained.h"
#include "base/error.h"
#include "driver/driver.h"
#include "families/table.h"

WM_CONFIG(chained_config, stages, ahead, evict);

static const i32 HEIGHTS[] = {64, 96, MOST_CHAINED_ROWS};

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    return problem->finds_rows == ROWS_BY_CHAIN ? NULL
                                                : "it is only for a layer's first GEMM, in the usual forms, on Hopper";
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)problem, (void)device;
    for (size_t i = 0; i < WM_COUNT(HEIGHTS); i++) {
        const wm_config config = wm_open_config(&wm_chained_family, HEIGHTS[i], CHAINED_COLS);
        visit(context, &config);
    }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    chained_config *c = (chained_config *)&plan->config;
    bool has_height = false;
    for (size_t i = 0; i < WM_COUNT(HEIGHTS); i++)
        has_height |= c->tile_m == HEIGHTS[i];
    if (!has_height || c->tile_n != CHAINED_COLS)
        return "a chained tile is 64, 96 or 160 rows by 256";
    const i32 stage_bytes = wm_chained_stage_bytes(c->tile_m);
    /* All from an H100 and an H200. Where many rows pass through L2 too, lines of weights that are read ahead would be
     * evicted before their use. */
    wm_choose(&c->stages, 4);
    wm_choose(&c->ahead, 1);
    wm_choose(&c->evict, problem->group_rows <= 64);
    plan->spec = WM_KERNEL(wm_chained_family, wm_chained_spec, c->tile_m, c->tile_n, problem->terms.gate,
                           .from_type = TYPE_BF16, problem->b.type, SCALE_BLOCK);
    plan->workers = wm_usable_sms(problem, device);
    plan->does_next_step = problem->terms.chained_cols;
    plan->threads = CHAINED_THREADS;
    plan->shared_bytes = CHAINED_RING_AT + c->stages * stage_bytes;
    return plan->shared_bytes > device->shared_bytes ? "it does not fit in shared memory" : NULL;
}

/* Routing is seldom even, and a busy expert that overflows a tile reads its weights again. Height itself costs little
 * while memory is the bound. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const double height = plan->config.tile_m, ranges = fmax(1, (44 + 1.5 * p->group_rows) / height);
    const double weights = (double)p->groups * p->k * (p->n + 0.5 * p->n * p->terms.chained_cols / p->k);
    const double memory_us = wm_bytes_of(p->b, weights) / device->memory_gb_per_s / 1e3;
    plan->estimated_us = memory_us * (1 + 0.1 * (ranges - 1) + height / 20000) * fmax(1, p->group_rows / 112.0);
    plan->reason = p->group_rows > 112 ? "bound by the tensor cores" : "bound by memory";
}

/* A claim covers four strips or more, so that its latency is hidden. */
static wm_chained_gemm gemm_of(wm_view a, wm_view a_scale, wm_view b_scale, i32 strips, i32 cols) {
    const i32 tiles = cols / CHAINED_COLS, claim_tiles = wm_ceil_div(4, strips);
    return (wm_chained_gemm){a,      a_scale, b_scale,    wm_divisor_of((u32)wm_ceil_div(tiles, claim_tiles)),
                             strips, tiles,   claim_tiles};
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const chained_config *c = (const chained_config *)&plan->config;
    const wm_gemm_params *g = &step->params.gemm;
    const wm_chain *chain = &step->chain;
    const i32 hidden = problem->k, inner = problem->n / 2, depth = LINE_BYTES * 8 / problem->b.bits;
    wm_chained_params *p = argument;
    *p = (wm_chained_params){.gemms = {gemm_of(g->a, g->a_scale, g->b_scale, hidden / depth, problem->n)},
                             {.to = step->fused_d, g->d_scale, g->static_d_scale, inner, g->power_of_two},
                             chain->d,
                             g->schedule.index,
                             g->schedule.weight_index,
                             g->a_rows,
                             chain->counters,
                             g->gate,
                             problem->groups,
                             c->stages,
                             c->evict};
    wm_map_shape shape = {g->schedule.weights, problem->n, hidden, SCALE_BLOCK, depth, .swizzles = true, c->ahead};
    WM_TRY(wm_driver_map(&g->b, shape, &p->first_map));
    if (!problem->terms.chained_cols)
        return WM_OK;
    p->gemms[1] = gemm_of(step->fused_d, g->d_scale, chain->b_scale, inner / depth, problem->terms.chained_cols);
    shape.rows = problem->terms.chained_cols / 2, shape.cols = inner;
    for (i32 half = 0; half < 2; half++) {
        wm_view rows = chain->b;
        rows.data = (char *)rows.data + half * rows.row_stride * wm_type_bytes(rows.type);
        rows.row_stride *= 2;
        WM_TRY(wm_driver_map(&rows, shape, &p->second_maps[half]));
    }
    return WM_OK;
}

static void vary_source(const void *values, wm_source *source) {
    const wm_chained_spec *spec = values;
    *source = (wm_source){"moe/chained_sm90.cu",
                          .wgmma = {.width = spec->tile_m / CHAINED_CHUNKS, spec->to_type, spec->to_type},
                          .has_dynamic_memory = true, .gives_up_l1 = true, .registers = 168};
}

static const wm_setting SETTINGS[] = {WM_SIZE_SETTING(chained_config, stages, 2, CHAINED_STAGES),
                                      WM_SIZE_SETTING(chained_config, ahead, 0, 1),
                                      WM_SIZE_SETTING(chained_config, evict, 0, 1),
                                      {0}};

const wm_family wm_chained_family = {"chained",
                                     {WM_SPEC_TYPE(wm_chained_spec), "shared/chained.h"},
                                     .vary_source = vary_source,
                                     .bind = bind,
                                     .formats = WM_FP8_128_FORMATS | WM_FORMAT(BF16),
                                     .has_tile = true,
                                     .finds_rows = ROWS_BY_CHAIN,
                                     .settings = SETTINGS,
                                     .declines = declines,
                                     .candidates = candidates,
                                     .complete = complete,
                                     .cost = cost};
