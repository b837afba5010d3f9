/* The compact kernel: fprop and dgrad whose filters fit in shared memory. It runs on every GPU from Ampere on. */
#include "families/compact.h"

#include "families/parts/tiled.h"
#include "families/stem.h"
#include "plan/cost/compact.h"
#include "shared/compact_frame.h"

WM_CONFIG(compact_config, warps);

static const double MOST_BYTES = 96 << 10; /* which every card has */

/* Of the deepest phase. */
static i32 strips_of(const wm_problem *p) {
    return wm_ceil_div(p->k / p->conv->shape.pitch * wm_runs_of_tap(&p->conv->shape), STRIP_RUNS);
}

static double shared_bytes_of(const wm_problem *p, i32 tile_n) {
    return strips_of(p) * (wm_fragments_at(1) + ceil((double)p->n / tile_n) * tile_n / 8 * (double)FRAGMENT_BYTES);
}

static i32 narrowest_for(i32 n) { return wm_power_of_two_for(wm_min(n, 32), 8); }

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    if (!problem->conv || wm_pass_of(problem) == PASS_WGRAD || problem->b.bits != 16 || wm_is_empty(problem) ||
        !problem->k)
        return "it is for fprop and dgrad in BF16 and FP16";
    if (problem->terms.batch_invariant || problem->terms.schedule > WM_DATA_PARALLEL)
        return "it is not batch-invariant, and does not split K";
    if (problem->groups > MOST_PHASES)
        return "the product of dgrad's strides may not pass 9";
    return shared_bytes_of(problem, narrowest_for(problem->n)) > MOST_BYTES ? "the filters are too large" : NULL;
}

static const struct {
    i32 m, n;
} TILES[] = {{16, 8}, {32, 8}, {16, 16}, {32, 16}, {16, 32}, {32, 32}, {16, 64}, {32, 64}};

static bool suits(const wm_problem *p, size_t tile) {
    const i32 n = TILES[tile].n;
    return (n == narrowest_for(p->n) || (n == 64 && p->n > 32)) && shared_bytes_of(p, n) <= MOST_BYTES;
}

/* Of a phase. */
static double tiles_of(const wm_problem *p, i32 tile_m, i32 tile_n) {
    return (double)wm_ceil_div(p->m, tile_m) * wm_ceil_div(p->n, tile_n);
}

/* Each loads the filters, so it has a tile for every scheduler of its SM. */
static i32 jobs_for(const wm_problem *p, double tiles, i32 sms) {
    return (i32)fmin(wm_max(1, sms / p->groups), ceil(tiles / 4));
}

/* Many sums need more registers, and so do addends that are read one by one. */
static i32 most_warps(const wm_problem *p, i32 tile_m, i32 tile_n) {
    return 16 - 4 * (tile_m * tile_n > 32 * 32) - 4 * (!p->aligned_results && (p->c_type || p->bias_type));
}

static wm_compact_work work_of(const wm_problem *p, i32 tile_m, i32 tile_n, i32 sms) {
    const double tiles = tiles_of(p, tile_m, tile_n);
    return (wm_compact_work){tile_m, tile_n, most_warps(p, tile_m, tile_n), strips_of(p),
                             ceil(tiles / jobs_for(p, tiles, sms)) * wm_ceil_div(p->groups, sms)};
}

/* It is asked before a device is chosen, so it takes an H200's SMs and memory for any card's. */
bool wm_suits_compact(const wm_problem *problem) {
    enum { SMS = 132, GB_PER_S = 4800 };
    if (declines(problem, NULL) || (problem->conv->shape.inputs < 8 && wm_suits_stem(problem)))
        return false;
    const double rival_us = wm_time_without_compact(problem, SMS, GB_PER_S);
    for (size_t i = 0; i < WM_COUNT(TILES); i++)
        if (suits(problem, i) &&
            wm_compact_us(problem, work_of(problem, TILES[i].m, TILES[i].n, SMS), GB_PER_S) < rival_us)
            return true;
    return false;
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)device;
    for (size_t i = 0; i < WM_COUNT(TILES); i++) {
        const wm_config config = wm_open_config(&wm_compact_family, TILES[i].m, TILES[i].n);
        if (suits(problem, i))
            visit(context, &config);
    }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    compact_config *c = (compact_config *)&plan->config;
    if ((c->tile_m != 16 && c->tile_m != 32) || !wm_is_power_of_two(c->tile_n) || c->tile_n < 8 || c->tile_n > 64)
        return "a compact tile is 16 or 32 rows by 8, 16, 32 or 64 columns";
    const double tiles = tiles_of(problem, c->tile_m, c->tile_n);
    if (tiles > (double)LARGEST_DIMENSION)
        return "there are too many tiles";
    if (shared_bytes_of(problem, c->tile_n) > MOST_BYTES)
        return "it does not fit in shared memory";
    wm_compact_spec *spec = wm_start_spec(problem, plan);
    spec->a_by_threads = problem->a_order != ORDER_ALONG_K;
    spec->b_by_threads = spec->pass == PASS_DGRAD || problem->b_order != ORDER_ALONG_K;
    spec->warps = most_warps(problem, c->tile_m, c->tile_n);
    const i32 sms = wm_usable_sms(problem, device);
    plan->jobs = jobs_for(problem, tiles, sms);
    plan->workers = wm_min(sms, problem->groups * plan->jobs);
    wm_choose(&c->warps, tiles <= 8 * plan->jobs ? 8 : spec->warps);
    plan->threads = 32 * c->warps;
    plan->shared_bytes = (i32)shared_bytes_of(problem, c->tile_n);
    return c->warps > spec->warps ? "it needs too many registers" : NULL;
}

static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const wm_compact_work work = work_of(p, plan->config.tile_m, plan->config.tile_n, wm_usable_sms(p, device));
    plan->estimated_us = wm_compact_us(p, work, device->memory_gb_per_s);
    plan->is_preferred = wm_suits_compact(p);
    plan->reason = "the filters are small, and the pixels short";
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_gemm_params *g = &step->params.gemm;
    const i32 across = wm_ceil_div(g->schedule.n, plan->config.tile_n), runs = wm_runs_of_tap(&g->conv.shape);
    const i32 tiles = wm_ceil_div(g->schedule.m, plan->config.tile_m) * across;
    wm_compact_params *p = argument;
    *p = (wm_compact_params){*g,
                             wm_divisor_of((u32)plan->jobs),
                             wm_divisor_of((u32)across),
                             wm_divisor_of((u32)runs),
                             .each = tiles / plan->jobs,
                             tiles % plan->jobs};
    for (i32 i = 0; i < g->schedule.groups; i++) {
        const wm_window w = p->phases[i].window = wm_window_of(&g->conv, g->conv.shape.pass, i);
        p->phases[i].strips = wm_ceil_div(w.down.count * w.across.count * runs, STRIP_RUNS);
        p->phases[i].by_strips = wm_divisor_of((u32)wm_max(1, p->phases[i].strips));
    }
    return WM_OK;
}

static const wm_setting SETTINGS[] = {WM_SETTING(compact_config, warps, 4, 16), {0}};

const wm_family wm_compact_family = {"compact",
                                     {WM_SPEC_TYPE(wm_compact_spec), "shared/compact_frame.h"},
                                     {"conv/compact_sm80.cu", .has_dynamic_memory = true},
                                     .bind = bind,
                                     .formats = WM_16_BIT_FORMATS,
                                     .has_tile = true,
                                     .settings = SETTINGS,
                                     .declines = declines,
                                     .candidates = candidates,
                                     .complete = complete,
                                     .cost = cost};
