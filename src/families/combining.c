/* A layer's second GEMM with the combine inside it, on Hopper. tile_n is the width of a sheet. */
#include "shared/combining.h"
#include "base/error.h"
#include "driver/driver.h"
#include "families/table.h"

WM_CONFIG(combining_config, stages, lag, spread);

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    return problem->finds_rows == ROWS_BY_RANGES
               ? NULL
               : "it is only for a layer's second GEMM, in the usual forms, on Hopper";
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)problem, (void)device;
    for (i32 n = 128; n <= 256; n *= 2) {
        const wm_config config = wm_open_config(&wm_combining_family, RANGE_ROWS, n);
        visit(context, &config);
    }
}

static i32 strips_of(const wm_problem *p) { return p->k / (LINE_BYTES * 8 / p->b.bits); }

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    combining_config *c = (combining_config *)&plan->config;
    if (c->tile_m != RANGE_ROWS || (c->tile_n != 128 && c->tile_n != 256) || problem->n % c->tile_n)
        return "a combining tile is 176 rows by 128 or 256, which must divide N";
    const i32 stage_bytes = wm_combining_stage_bytes(c->tile_n);
    /* All from an H200. With long ranges, more stages only keep each sheet in L2 for longer, and cost 4%. */
    const i32 most = (device->shared_bytes - COMBINING_RING_AT) / stage_bytes;
    wm_choose(&c->stages, c->tile_n == 128 && problem->group_rows > 96 ? 3 : most);
    plan->workers = wm_usable_sms(problem, device);
    wm_choose(&c->lag, plan->workers * 9 / 2);
    wm_choose(&c->spread, wm_has_blocks(problem->b) ? 50 : 0);
    plan->spec = WM_KERNEL(wm_combining_family, wm_combining_spec, c->tile_m, c->tile_n, problem->b.type);
    plan->threads = COMBINING_THREADS;
    plan->shared_bytes = COMBINING_RING_AT + c->stages * stage_bytes;
    if (wm_has_blocks(problem->b) && c->tile_n > SCALE_BLOCK && strips_of(problem) > c->stages)
        return "a tile of FP8 that is 256 wide needs a stage for each strip of K";
    return plan->shared_bytes > device->shared_bytes ? "it does not fit in shared memory" : NULL;
}

/* For sheets that stay in L2, from an H200. Wide ones take half as many jobs, but more of them spills. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const double weights_us = wm_bytes_of(p->b, (double)p->groups * p->n * p->k) / device->memory_gb_per_s / 1e3;
    const double results_us = (double)p->m * p->n * (plan->config.tile_n == 128 ? 1e-6 : 1.1e-6);
    plan->estimated_us = weights_us + results_us + 0.12 * p->groups * p->n / plan->config.tile_n / plan->workers;
    plan->reason = weights_us > results_us ? "bound by memory" : "bound by L2";
}

/* As many as fit, unless that would leave most threads idle in their last turn. */
static i32 stage_tokens(i32 tile_n, i32 top_k) {
    const i32 fitting = wm_stage_slots(tile_n) / top_k, at_once = ADDING_THREADS / (tile_n / 8);
    return fitting > at_once ? fitting - fitting % at_once : fitting;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const combining_config *c = (const combining_config *)&plan->config;
    const wm_gemm_params *g = &step->params.gemm;
    const i64 sheet_bytes = (i64)problem->m * c->tile_n * 2;
    wm_combining_params *p = argument;
    *p = (wm_combining_params){.own = step->combining,
                               g->a_scale,
                               g->b_scale,
                               g->d,
                               sheet_bytes,
                               strips_of(problem),
                               c->stages,
                               problem->n / c->tile_n,
                               wm_max(2, (i32)(step->combining.buffers_bytes / sheet_bytes)),
                               wm_most_ranges(problem->m, problem->groups),
                               stage_tokens(c->tile_n, step->combining.top_k),
                               c->lag,
                               c->spread};
    const i32 depth = problem->k / p->strips;
    const wm_map_shape a = {1, problem->m, problem->k, RANGE_BOX_ROWS, depth, .swizzles = true},
                       b = {g->schedule.weights, problem->n, problem->k, c->tile_n, depth, .swizzles = true};
    WM_TRY(wm_driver_map(&g->a, a, &p->a_map));
    return wm_driver_map(&g->b, b, &p->b_map);
}

static void vary_source(const void *values, wm_source *source) {
    const wm_combining_spec *spec = values;
    *source = (wm_source){"moe/combining_sm90.cu", .wgmma = {.width = SCALE_BLOCK, spec->type, spec->type},
                          .has_dynamic_memory = true, .gives_up_l1 = true, .registers = 128};
}

static const wm_setting SETTINGS[] = {WM_SIZE_SETTING(combining_config, stages, 1, COMBINING_STAGES),
                                      WM_SIZE_SETTING(combining_config, lag, 0, 4096),
                                      WM_SIZE_SETTING(combining_config, spread, 0, 100),
                                      {0}};

const wm_family wm_combining_family = {"combining",
                                       {WM_SPEC_TYPE(wm_combining_spec), "shared/combining.h"},
                                       .vary_source = vary_source,
                                       .bind = bind,
                                       .formats = WM_FP8_128_FORMATS | WM_FORMAT(BF16),
                                       .has_tile = true,
                                       .finds_rows = ROWS_BY_RANGES,
                                       .settings = SETTINGS,
                                       .declines = declines,
                                       .candidates = candidates,
                                       .complete = complete,
                                       .cost = cost};
