/* Dense FP8 on Hopper, with a block for each tile and all of them resident at once. */
#include "families/parts/scaled.h"
#include "shared/slim_frame.h"

WM_CONFIG(slim_config, strips, teams, room, box, stages, prefetch);

enum { LOW_ROWS = 16, LARGEST_BOX = 256 };

static const char *declines(const wm_problem *problem, const wm_device *device) {
    const char *reason = wm_scaled_declines(problem, device);
    const bool suits = problem->layout == LAYOUT_DENSE && problem->k % SCALE_BLOCK == 0 &&
                       problem->b.block_rows == SCALE_BLOCK && problem->b.scale_type == TYPE_FP32 &&
                       (wm_quantizes(problem) || problem->a.scale_type == TYPE_FP32);
    return reason || suits ? reason
                           : "it is for dense calls, with FP32 scales for whole blocks of 1 x 128 and 128 x 128";
}

static i64 blocks_of(const wm_problem *p, i32 rows, i32 cols) {
    return (i64)wm_max(1, wm_ceil_div(p->m, rows)) * wm_max(1, wm_ceil_div(p->n, cols));
}

/* A block with an SM to itself hides its own latencies. These were the fastest ways to, on an H200. */
static void visit_alone(const wm_problem *problem, wm_config config, wm_visitor *visit, void *context) {
    slim_config *c = (slim_config *)&config;
    const bool is_low = c->tile_m < SLAB_ROWS;
    c->teams = is_low || c->tile_n <= 16 ? 4 : 1;
    c->strips = c->tile_n == 8 && problem->m <= LOW_ROWS ? 8 : c->tile_n <= (is_low ? 16 : 64) ? 4 : 2;
    while (c->strips > problem->k / SCALE_BLOCK)
        c->strips /= 2;
    for (c->room = 1; c->room <= (problem->m <= 32 && c->tile_n > 8 ? 2 : 1); c->room++)
        visit(context, &config);
}

/* The narrowest tiles that leave each SM so many, and the next power of two. */
static void visit_whole(const wm_problem *problem, i32 sms, i32 tile_m, wm_visitor *visit, void *context) {
    for (i32 tile_n = 8; tile_n <= 128; tile_n += 8) {
        const i64 each = (blocks_of(problem, tile_m, tile_n) + sms - 1) / sms;
        const i32 narrower = wm_is_power_of_two(tile_n) ? tile_n / 2 : tile_n - 8;
        const bool has_low_twin = tile_m == SLAB_ROWS && problem->m <= LOW_ROWS && tile_n > 16 && tile_n <= SLAB_ROWS;
        if (each > 4 || has_low_twin || (tile_n > 8 && blocks_of(problem, tile_m, narrower) <= each * sms))
            continue;
        wm_config config = wm_open_config(&wm_slim_family, tile_m, tile_n);
        slim_config *c = (slim_config *)&config;
        c->room = (i32)each;
        if (each == 1)
            visit_alone(problem, config, visit, context);
        for (c->strips = 1; each > 1 && tile_n >= 48 && c->strips <= 2; c->strips++)
            visit(context, &config);
    }
}

static void visit_splits(const wm_problem *problem, i32 sms, wm_config config, wm_visitor *visit, void *context) {
    static const i32 SPLITS[] = {2, 3, 4, 6, 7, 8};
    slim_config *c = (slim_config *)&config;
    for (size_t i = 0; i < WM_COUNT(SPLITS); i++) {
        c->split = SPLITS[i];
        const i64 blocks = blocks_of(problem, c->tile_m, c->tile_n) * c->split;
        if (blocks > 2 * (i64)sms || (3 * blocks <= sms && c->split < 8))
            continue;
        for (c->strips = 2; c->strips <= 4; c->strips *= 2)
            for (c->room = blocks > sms ? 2 : 1; c->room <= 2; c->room++)
                visit(context, &config);
    }
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    const i32 sms = wm_usable_sms(problem, device), low = problem->m <= 8 ? 8 : LOW_ROWS;
    /* Every block quantises all of its rows before it starts, which for more than 8 takes too long. */
    if (problem->m <= (wm_quantizes(problem) ? 8 : LOW_ROWS)) {
        visit_whole(problem, sms, low, visit, context);
        visit_splits(problem, sms, wm_open_config(&wm_slim_family, low, SLAB_ROWS), visit, context);
    }
    if (wm_quantizes(problem))
        return;
    visit_whole(problem, sms, SLAB_ROWS, visit, context);
    for (i32 tile_n = 32; tile_n <= 64 && problem->m > LOW_ROWS; tile_n *= 2)
        visit_splits(problem, sms, wm_open_config(&wm_slim_family, SLAB_ROWS, tile_n), visit, context);
}

/* Of each block. */
static i32 strips_of(const wm_problem *p, const slim_config *c) {
    return wm_round_up(wm_ceil_div(p->k / SCALE_BLOCK, c->split), c->strips);
}

/* Of row-major scales in shared memory. An odd number of fours spreads 8 rows over the banks. */
static i32 scale_pitch_of(const wm_problem *p, const slim_config *c) { return wm_round_up(strips_of(p, c), 4) | 4; }

typedef struct {
    i64 b_scales_at, sums_at, a_at, ring_at;
} places;

static places places_of(const wm_problem *p, const slim_config *c, wm_slim_spec spec) {
    const i64 strips = strips_of(p, c);
    const i32 pieces = c->split > 1 || c->teams > 1 ? wm_round_up(wm_slim_width(spec) / 2, c->split) : 0;
    places at = {.b_scales_at = SLIM_SCALES_AT + (wm_slim_swaps(spec) ? strips : scale_pitch_of(p, c)) * c->box * 4};
    at.sums_at = (at.b_scales_at + strips * wm_slim_b_scales(spec) * 4 + 15) / 16 * 16;
    at.a_at = (at.sums_at + (i64)pieces * SLIM_PIECE_BYTES + 1023) / 1024 * 1024;
    at.ring_at = at.a_at + (wm_quantizes(p) ? strips * c->box * LINE_BYTES : 0);
    return at;
}

/* A thread has its sums, a stage's products and their scales, and what ptxas was seen to need beside them. */
static i32 registers_of(wm_slim_spec s) {
    const i32 sums = wm_slim_width(s) / 2, scales = wm_slim_swaps(s) ? sums / 2 + 2 : 2 + wm_slim_b_scales(s);
    return sums + s.strips * (sums + scales) + 24;
}

/* A quarter of an SM has 512 registers for each lane. */
static i32 resident_by_registers(wm_slim_spec s) {
    return registers_of(s) > 255 ? 0 : 512 / wm_round_up(registers_of(s), 8) * 4 / (4 * s.teams + 1);
}

static const char *check_config(const wm_problem *problem, const wm_device *device, const slim_config *c) {
    const bool is_low = c->tile_m == 8 || c->tile_m == LOW_ROWS;
    if ((!is_low && c->tile_m != SLAB_ROWS) || c->tile_n % 8 || c->tile_n < 8 || c->tile_n > (is_low ? 64 : 128))
        return "a slim tile is 8 or 16 rows by a multiple of 8 up to 64, or 64 rows by one up to 128";
    if (c->box % 8 || c->box > c->tile_m)
        return "a box has a multiple of 8 rows, and no more than a tile";
    if (c->split > 1 && (problem->terms.batch_invariant || c->teams > 1))
        return "a split is not batch-invariant, and has one team";
    if ((c->split - 1) * strips_of(problem, c) >= problem->k / SCALE_BLOCK)
        return "a block would have nothing of K";
    const i64 blocks = blocks_of(problem, c->box, c->tile_n) * c->split;
    return blocks > wm_tile_limit(problem, device) ? "it needs a block for each tile, and there are too many" : NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    slim_config *c = (slim_config *)&plan->config;
    const i32 m = wm_max(1, problem->m);
    wm_choose(&c->split, 1);
    wm_choose(&c->strips, c->tile_n <= 32 ? 4 : 2);
    wm_choose(&c->teams, 1);
    wm_choose(&c->room, 1);
    wm_choose(&c->box, wm_round_up(wm_ceil_div(m, wm_ceil_div(m, wm_max(1, c->tile_m))), 8));
    const char *fault = check_config(problem, device, c);
    if (fault)
        return fault;
    wm_slim_spec *spec = wm_start_spec(problem, plan);
    spec->strips = c->strips;
    spec->teams = c->teams;
    if (!resident_by_registers(*spec))
        return "it needs too many registers";
    const i32 stage_bytes = wm_slim_stage_bytes(*spec, c->box), all = strips_of(problem, c) / c->strips;
    /* wgmma reads whole slabs and widths, also of the ring's last strip. */
    const i32 lines_past_end =
        wm_max(wm_slim_swaps(*spec) ? SLAB_ROWS - c->tile_n : 0, c->tile_m - c->box - c->strips * c->tile_n);
    const i64 fixed_bytes = places_of(problem, c, *spec).ring_at + (i64)lines_past_end * LINE_BYTES;
    const i32 room_bytes = wm_room_bytes(device, c->room);
    const i32 most = (i32)((room_bytes - fixed_bytes) / stage_bytes);
    wm_choose(&c->stages, wm_min(all, wm_max(wm_max(3, c->teams), wm_min(most, SLIM_STAGES))));
    /* With a short K, the prefetch only gets in the way of the loads. */
    wm_choose(&c->prefetch, problem->k > 4 * SCALE_BLOCK ? 2 : 0);
    /* Otherwise a team could be two phases ahead of a barrier, and mistake its parity. */
    if (c->stages < wm_min(c->teams, all))
        return "it needs a stage for each team";
    c->band = wm_ceil_div(m, c->box);
    plan->workers = (i32)blocks_of(problem, c->box, c->tile_n);
    plan->cluster_blocks = c->split;
    plan->threads = c->teams * 128 + 32;
    const i32 result_bytes = wm_slim_swaps(*spec) ? 0 : (SLAB_ROWS + 1) * wm_slim_result_pitch(*spec);
    const i64 bytes = fixed_bytes + wm_max(c->stages * stage_bytes, result_bytes);
    plan->shared_bytes = (i32)bytes;
    return bytes > room_bytes ? "it does not fit in shared memory" : NULL;
}

static double soft_max(double a, double b) { return pow(pow(a, 4) + pow(b, 4), 0.25); }

/* A cluster lies within one GPC. These sizes of grid are inferred from where the times of an H100 and an H200 jump. */
static double sms_in_clusters(const wm_device *device, i32 split) {
    static const i32 OF_132[WM_LARGEST_CLUSTER] = {132, 132, 117, 120, 110, 102, 105, 120};
    return device->sms * OF_132[split - 1] / 132.0;
}

/* In nanoseconds. Fitted to 53 shapes on an H200, within 5%, behind an ordinary kernel. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const slim_config *c = (const slim_config *)&plan->config;
    const wm_slim_spec spec = *(const wm_slim_spec *)plan->spec.values;
    const double blocks = (double)plan->workers * c->split, strips = strips_of(p, c), width = wm_slim_width(spec);
    const double each = ceil(blocks / sms_in_clusters(device, c->split)), rows = wm_min(p->m, c->box);
    const i32 fitting = wm_fitting_blocks(device, plan->shared_bytes);
    const double waves = ceil(each / wm_min(fitting, resident_by_registers(spec)));
    const double turn_ns = waves * (213.0 / c->strips + 0.916 * width) / c->teams;
    const double busy_ns = each * (53.5 + 1.21 * width + (wm_slim_swaps(spec) ? 0 : 2.85 * wm_slim_b_scales(spec)));
    const double sm_ns = strips * soft_max(turn_ns, busy_ns), line_mb = blocks * (i32)LINE_BYTES / 1e6;
    const double memory_ns = 1.07 * p->n * p->k / device->memory_gb_per_s + 12.4 * line_mb * strips * c->box;
    const double start_ns = 918 + 1280 * waves + 22.8 * line_mb * c->stages * c->strips * c->tile_n +
                            (wm_quantizes(p) ? 10.7 * each * rows * strips : 0);
    const double end_ns = 0.025 * each * rows * c->tile_n + (c->split > 1 ? 563 + 12.2 * each * width : 0);
    plan->estimated_us = (start_ns + soft_max(sm_ns, memory_ns) + end_ns) / 1e3;
    plan->reason = memory_ns > sm_ns ? "bound by memory" : "bound by the SMs";
}

/* TMA would round FP32, so it moves the halves. It is slower than threads are for a single row. */
static wm_status map_scales(const wm_problem *problem, const slim_config *c, wm_slim_params *p) {
    const wm_view *scales = &p->gemm.a_scale;
    const i32 all = p->last_strip + 1, pitch = scale_pitch_of(problem, c);
    const bool by_rows = scales->col_stride == 1 && c->tile_m == SLAB_ROWS && (c->split == 1 || p->strips % 4 == 0);
    const i64 stride = by_rows ? scales->row_stride : scales->col_stride;
    const wm_map_shape shape = by_rows ? (wm_map_shape){1, problem->m, all * 2, p->rows, .box_cols = pitch * 2}
                                       : (wm_map_shape){1, all, problem->m * 2, p->strips, .box_cols = p->rows * 2};
    p->maps_scales = problem->m > 4 && (by_rows || scales->row_stride == 1) && stride >= shape.cols / 2 &&
                     stride < LARGEST_DIMENSION / 2 && stride % 4 == 0 && (uintptr_t)scales->data % 16 == 0 &&
                     wm_max(shape.box_rows, shape.box_cols) <= LARGEST_BOX;
    if (p->maps_scales && by_rows) {
        p->scale_pitch = pitch;
        p->scale_step = 1;
    }
    const wm_view halves = {scales->data, 0, stride * 2, 1, .type = TYPE_BF16};
    return p->maps_scales ? wm_driver_map(&halves, shape, &p->a_scale_map) : WM_OK;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const slim_config *c = (const slim_config *)&plan->config;
    const places at = places_of(problem, c, *(const wm_slim_spec *)plan->spec.values);
    wm_slim_params *p = argument;
    *p = (wm_slim_params){wm_divisor_of((u32)c->band),
                          problem->m,
                          problem->n,
                          c->box,
                          strips_of(problem, c),
                          problem->k / SCALE_BLOCK - 1,
                          wm_min(c->prefetch, strips_of(problem, c)),
                          c->stages,
                          .b_scales_at = (i32)at.b_scales_at,
                          (i32)at.sums_at,
                          (i32)at.a_at,
                          (i32)at.ring_at,
                          1,
                          c->box,
                          wm_divisor_of((u32)c->split),
                          .gemm = step->params.gemm};
    wm_map_shape shape = {1, problem->n, problem->k, c->tile_n, SCALE_BLOCK, .swizzles = true, .box_strips = c->strips};
    WM_TRY(wm_driver_map(&p->gemm.b, shape, &p->b_map));
    if (wm_quantizes(problem))
        return WM_OK;
    shape.rows = problem->m;
    shape.box_rows = c->box;
    WM_TRY(wm_driver_map(&p->gemm.a, shape, &p->a_map));
    return map_scales(problem, c, p);
}

static void vary_source(const void *values, wm_source *source) {
    const wm_slim_spec *spec = values;
    const i32 a_type = spec->a_type == TYPE_BF16 ? TYPE_E4M3 : spec->a_type;
    const bool swaps = wm_slim_swaps(*spec);
    *source = (wm_source){
        "gemm/slim_sm90.cu",
        .wgmma = {.width = wm_slim_width(*spec), swaps ? spec->b_type : a_type, swaps ? a_type : spec->b_type},
        .has_dynamic_memory = true, .gives_up_l1 = true};
}

static const wm_setting SETTINGS[] = {WM_SETTING(slim_config, split, 1, 8),
                                      WM_SETTING(slim_config, strips, 1, 8),
                                      WM_SETTING(slim_config, teams, 1, 4),
                                      WM_SETTING(slim_config, room, 1, 4),
                                      WM_SIZE_SETTING(slim_config, box, 8, SLAB_ROWS),
                                      WM_SIZE_SETTING(slim_config, stages, 1, SLIM_STAGES),
                                      WM_SIZE_SETTING(slim_config, prefetch, 0, 64),
                                      {0}};

const wm_family wm_slim_family = {"slim",
                                  {WM_SPEC_TYPE(wm_slim_spec), "shared/slim_frame.h"},
                                  .vary_source = vary_source,
                                  .bind = bind,
                                  .formats = WM_FP8_128_FORMATS | WM_FORMAT(BF16),
                                  .has_tile = true,
                                  .settings = SETTINGS,
                                  .declines = declines,
                                  .candidates = candidates,
                                  .complete = complete,
                                  .cost = cost};
