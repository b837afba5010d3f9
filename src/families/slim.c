/* Dense FP8 on Hopper, in one wave of narrow tiles that each take all of K. */
#include "families/parts/scaled.h"
#include "shared/slim_frame.h"

WM_CONFIG(slim_config, strips, room, stages, prefetch);

static const char *declines(const wm_problem *problem, const wm_device *device) {
    const char *reason = wm_scaled_declines(problem, device);
    const bool suits = problem->layout == LAYOUT_DENSE && problem->b.block_rows == SCALE_BLOCK &&
                       problem->a.scale_type == TYPE_FP32 && problem->b.scale_type == TYPE_FP32;
    return reason || suits ? reason : "it is for dense calls, with FP32 scales for blocks of 1 x 128 and 128 x 128";
}

static i32 strips_of(const wm_problem *p) { return wm_ceil_div(p->k, SCALE_BLOCK); }

/* The narrowest tiles of which there are no more than SMs, and those a little wider. */
static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    const i32 across = wm_usable_sms(problem, device) / wm_max(1, wm_ceil_div(problem->m, SLAB_ROWS));
    const i32 least = across ? wm_round_up(wm_ceil_div(wm_max(1, problem->n), across), 8) : INT32_MAX;
    for (i32 n = 8; n <= 64; n += 8) {
        wm_config config = wm_open_config(&wm_slim_family, SLAB_ROWS, n);
        slim_config *c = (slim_config *)&config;
        if (n != least && (n < least || n > 2 * least || !wm_is_power_of_two(n)))
            continue;
        for (c->strips = 2; c->strips <= 8 && c->strips <= strips_of(problem); c->strips *= 2)
            for (c->room = 1; c->room <= 2; c->room++)
                visit(context, &config);
    }
}

static i32 a_rows_of(const wm_problem *p, const slim_config *c) { return wm_round_up(wm_min(p->m, c->tile_m), 8); }

static i64 ring_at(const wm_problem *p, const slim_config *c) {
    const i64 scales = (i64)wm_round_up(strips_of(p), c->strips) * (wm_slim_b_scales(c->tile_n) + a_rows_of(p, c));
    return (SLIM_SCALES_AT + scales * 4 + 1023) / 1024 * 1024;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    slim_config *c = (slim_config *)&plan->config;
    wm_choose(&c->strips, c->tile_n <= 32 ? 4 : 2);
    wm_choose(&c->room, 1);
    if (c->tile_m != SLAB_ROWS || c->tile_n % 8 || c->tile_n < 8 || c->tile_n > 64 || c->tile_n * c->strips > 256)
        return "a slim tile is 64 rows by a multiple of 8 up to 64, and its columns times its strips may not pass 256";
    wm_slim_spec *spec = wm_start_spec(problem, plan);
    spec->strips = c->strips;
    const i32 stage_bytes = wm_slim_stage_bytes(*spec, a_rows_of(problem, c));
    /* wgmma reads whole slabs, also of the ring's last strip. */
    const i64 fixed_bytes =
        ring_at(problem, c) + (i64)wm_max(0, c->tile_m - a_rows_of(problem, c) - c->strips * c->tile_n) * LINE_BYTES;
    const i32 room_bytes = (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / c->room - BLOCK_OVERHEAD_BYTES;
    const i32 most = (i32)((room_bytes - fixed_bytes) / stage_bytes), all = wm_ceil_div(strips_of(problem), c->strips);
    wm_choose(&c->stages, wm_max(wm_min(3, all), wm_min(wm_min(most, SLIM_STAGES), all)));
    wm_choose(&c->prefetch, wm_min(4, strips_of(problem)));
    c->band = wm_max(1, wm_ceil_div(problem->m, c->tile_m));
    const i64 tiles = (i64)c->band * wm_ceil_div(problem->n, c->tile_n);
    if (tiles > (wm_usable_sms(problem, device) < device->sms ? wm_usable_sms(problem, device) : LARGEST_DIMENSION))
        return "it needs a block for each tile, and there are too many";
    plan->workers = wm_max(1, (i32)tiles);
    plan->threads = 2 * c->tile_m + 32;
    plan->shared_bytes = (i32)(fixed_bytes + (i64)c->stages * stage_bytes);
    return c->stages > most ? "it does not fit in shared memory" : NULL;
}

/* Fitted to 28 shapes on an H200, within 3.4%, behind an ordinary kernel. Other families' estimates are for calls back
 * to back, and the last line is the difference that they showed. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const slim_config *c = (const slim_config *)&plan->config;
    const double fill = fmin(1, (double)p->m / (double)SLAB_ROWS), waves = (double)plan->workers / device->sms;
    const double strip_ns = 35 + 1.23 * c->tile_n + 61.0 / c->strips + fill * (33 * waves - 10.5);
    const double sm_us = ceil(waves) * strips_of(p) * strip_ns / 1e3;
    const double memory_us = (double)p->n * p->k / (950 * device->memory_gb_per_s);
    const double us = 3.22 + 0.56 * fill + 0.11 * (c->room == 1) + pow(pow(sm_us, 4) + pow(memory_us, 4), 0.25);
    plan->reason = memory_us > sm_us ? "bound by memory" : "bound by the SMs";
    plan->estimated_us = 1.085 * us - 2.3;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const slim_config *c = (const slim_config *)&plan->config;
    wm_sm90_params *p = argument;
    *p = (wm_sm90_params){.gemm = step->params.gemm,
                          c->stages,
                          strips_of(problem) - 1,
                          (i32)ring_at(problem, c),
                          wm_min(problem->m, c->tile_m),
                          c->prefetch};
    const wm_map_shape a = {1, problem->m, problem->k, p->box_rows, SCALE_BLOCK, .swizzles = true},
                       b = {1, problem->n, problem->k, c->tile_n, SCALE_BLOCK, .swizzles = true};
    WM_TRY(wm_map_with_end(&p->gemm.a, a, &p->a_map, &p->a_end_map));
    return wm_map_with_end(&p->gemm.b, b, &p->b_map, &p->b_end_map);
}

static void vary_source(const void *values, wm_source *source) {
    const wm_slim_spec *spec = values;
    *source = (wm_source){"gemm/slim_sm90.cu", .wgmma = {.width = spec->tile_n, spec->a_type, spec->b_type},
                          .has_dynamic_memory = true, .gives_up_l1 = true};
}

static const wm_setting SETTINGS[] = {WM_SETTING(slim_config, strips, 1, 8),
                                      WM_SETTING(slim_config, room, 1, 2),
                                      WM_SIZE_SETTING(slim_config, stages, 1, SLIM_STAGES),
                                      WM_SIZE_SETTING(slim_config, prefetch, 0, 64),
                                      {0}};

const wm_family wm_slim_family = {"slim",
                                  {WM_SPEC_TYPE(wm_slim_spec), "shared/slim_frame.h"},
                                  .vary_source = vary_source,
                                  .bind = bind,
                                  .formats = WM_FP8_128_FORMATS,
                                  .has_tile = true,
                                  .settings = SETTINGS,
                                  .declines = declines,
                                  .candidates = candidates,
                                  .complete = complete,
                                  .cost = cost};
