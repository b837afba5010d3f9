/* The prenorm GEMM on Hopper, with a block for each tile of each share of K. */
#include "families/parts/maps.h"
#include "families/parts/tiled.h"
#include "shared/share_frame.h"

WM_CONFIG(share_config, stages);

static const char *declines(const wm_problem *problem, const wm_device *device) {
    if (problem->layout != LAYOUT_K_SHARES || device->arch != 90)
        return "it is for the prenorm GEMM on Hopper";
    if (problem->a_order != ORDER_ALONG_K || problem->b_order != ORDER_ALONG_K || problem->k % 8 || !problem->k)
        return "it needs a K in multiples of 8 with stride 1, and addresses and other strides in multiples of 16 bytes";
    return NULL;
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)device;
    const i32 widest = wm_min(32, wm_round_up(wm_max(1, problem->n), 8));
    for (i32 m = 16; m <= 64 && m < wm_max(1, problem->m) + 16; m += 16)
        for (i32 n = m == 16 ? 8 : widest; n <= widest; n += wm_max(8, widest - 8)) {
            wm_config config = wm_open_config(&wm_share_family, m, n);
            share_config *c = (share_config *)&config;
            for (c->stages = m == 16 ? 0 : 2; c->stages <= 3; c->stages += c->stages ? 1 : 2)
                visit(context, &config);
        }
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    share_config *c = (share_config *)&plan->config;
    wm_choose(&c->stages, 3);
    if (c->tile_m % 16 || !c->tile_m || c->tile_m > 64 || c->tile_n % 8 || !c->tile_n || c->tile_n > 32 ||
        c->stages == 1)
        return "a share tile has up to 64 rows in sixteens and 32 columns in eights, and no stages or several";
    const wm_share_spec spec = {c->tile_m, c->tile_n, c->stages};
    const i64 tiles = wm_most_tiles(problem, c->tile_m, c->tile_n);
    if (tiles > wm_tile_limit(problem, device))
        return "it needs a block for each tile, and there are too many";
    const i32 used_stages = wm_min(c->stages, wm_ceil_div(wm_group_depth(problem), SHARE_DEPTH));
    plan->spec = wm_spec_from(&wm_share_family, &spec, sizeof spec);
    plan->workers = wm_max(1, (i32)tiles);
    plan->threads = SHARE_WARPS * 32;
    plan->shared_bytes =
        SHARE_RING_AT + wm_max(used_stages * wm_share_stage_bytes(spec), wm_share_pieces(spec) * plan->threads * 16);
    return plan->shared_bytes > device->shared_bytes ? "it does not fit in shared memory" : NULL;
}

/* In nanoseconds. Fitted to 19 shapes on an H200, within 8%, behind an ordinary kernel. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const wm_share_spec spec = *(const wm_share_spec *)plan->spec.values;
    const i32 by_memory = wm_fitting_blocks(device, plan->shared_bytes), by_registers = wm_max(1, 4 - spec.tile_m / 16);
    const double each = wm_ceil_div(plan->workers, device->sms), strips = wm_ceil_div(wm_group_depth(p), SHARE_DEPTH);
    const double strip_kb = SHARE_DEPTH * (wm_min(p->m, spec.tile_m) * 2 + spec.tile_n * 4) / 1024.0;
    const double block_ns = (spec.stages ? 656 : 387) + (strips - 1) * ((spec.stages < 3 ? 369 : 251) + 9.7 * strip_kb);
    const double waves_ns = ceil(each / wm_min(by_memory, by_registers)) * block_ns;
    const double memory_ns = 1.12 * (2.0 * p->m + 4.0 * p->n) * p->k / device->memory_gb_per_s;
    const double ns = pow(pow(waves_ns, 8) + pow(10.1 * each * strips * strip_kb, 8) + pow(memory_ns, 8), 0.125);
    plan->estimated_us = (1800 + 105 * each * wm_share_pieces(spec) + ns) / 1e3;
    plan->reason = memory_ns > waves_ns ? "bound by memory" : "bound by the SMs";
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const share_config *c = (const share_config *)&plan->config;
    const wm_gemm_params *g = &step->params.gemm;
    const i32 units = wm_ceil_div(problem->k, K_SHARE_UNIT);
    wm_share_params *p = argument;
    *p = (wm_share_params){
        wm_divisor_of((u32)wm_ceil_div(problem->m, c->tile_m)),
        wm_divisor_of((u32)wm_ceil_div(problem->n, c->tile_n)),
        problem->m,
        problem->n,
        problem->k,
        units / problem->groups,
        units % problem->groups,
        .a = g->a.data,
        g->b.data,
        g->a.row_stride,
        g->b.row_stride,
        {g->d.data, g->squares.data},
        {{g->d.group_stride, g->d.row_stride, g->d.col_stride}, {g->squares.group_stride, g->squares.row_stride, 0}}};
    if (!c->stages)
        return WM_OK;
    const wm_map_shape a = {1, problem->m, problem->k, c->tile_m, LINE_BYTES / 2, .swizzles = true},
                       b = {1, problem->n, problem->k, c->tile_n, LINE_BYTES / 4, .swizzles = true};
    WM_TRY(wm_map_with_end(&g->a, a, &p->maps[0], &p->end_maps[0]));
    return wm_map_with_end(&g->b, b, &p->maps[1], &p->end_maps[1]);
}

static const wm_setting SETTINGS[] = {WM_SETTING(share_config, stages, 0, SHARE_WARPS), {0}};

const wm_family wm_share_family = {"share",
                                   {WM_SPEC_TYPE(wm_share_spec), "shared/share_frame.h"},
                                   {"gemm/share_sm90.cu", .has_dynamic_memory = true},
                                   .bind = bind,
                                   .formats = WM_FORMAT(BF16) | WM_FORMAT(TF32),
                                   .has_tile = true,
                                   .settings = SETTINGS,
                                   .declines = declines,
                                   .candidates = candidates,
                                   .complete = complete,
                                   .cost = cost};
