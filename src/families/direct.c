/* Packed weights and few rows: a linear layer, or either GEMM of a layer with few tokens. */
#include "shared/direct.h"
#include "families/parts/tiled.h"
#include "plan/cost/direct.h"
#include "plan/cost/routed.h"

WM_CONFIG(direct_config, warps, parts);

enum { MOST_ROWS = 32, NARROWEST = 16, WIDEST = 32, MOST_SPLIT = 4 };

static i32 runs_of(const wm_problem *p) { return p->routed.pairs == PAIRS_IN_HALVES ? 2 : 1; }

static const char *declines(const wm_problem *problem, const wm_device *device) {
    if (!wm_is_packed(problem->b.type) ||
        (!problem->routed.tokens && (problem->layout != LAYOUT_DENSE || problem->m > MOST_ROWS)))
        return "it is for packed weights, beside up to 32 rows of a linear layer or a few tokens";
    if (problem->routed.tokens)
        return NULL;
    if (!problem->k || problem->k % 8 || problem->a_order != ORDER_ALONG_K || problem->n < NARROWEST)
        return "the rows of a are not aligned multiples of 16 bytes, or N is below 16";
    return problem->terms.batch_invariant || wm_usable_sms(problem, device) < device->sms
               ? "it is not batch-invariant, and keeps to no budget"
               : NULL;
}

static bool sorts(const wm_problem *p, i32 tile_m) { return p->routed.tokens && tile_m > 1; }

/* Of the numbers of warps that need equally many turns, only the least is worth trying. */
static void visit_warps(const wm_problem *problem, wm_config config, wm_visitor *visit, void *context) {
    static const i32 MOST_WARPS[] = {MOST_DIRECT_WARPS, 12, 8, 6, 4, 2};
    direct_config *c = (direct_config *)&config;
    const i32 choices = wm_direct_choices(problem), rounds = wm_direct_rounds(c->tile_n, problem->k);
    /* The smallest blocks would spend too long on sorting. */
    for (i32 i = 0, last = 0; i < (i32)WM_COUNT(MOST_WARPS) - sorts(problem, c->tile_m); i++) {
        const i32 most = MOST_WARPS[i];
        c->warps = sorts(problem, c->tile_m) && problem->routed.is_second ? most
                   : choices > most ? wm_ceil_div(choices, wm_ceil_div(choices, most))
                                    : choices * wm_ceil_div(rounds, wm_ceil_div(rounds, most / choices));
        if (c->warps != last)
            visit(context, &config);
        last = c->warps;
    }
}

/* Both of a layer's GEMMs sort or neither, as one of each kind is slower than either pair. */
static i32 tile_m_of(const wm_problem *p) {
    const wm_routed_kind *r = &p->routed;
    if (!r->tokens)
        return p->m <= 8 ? 8 : 16;
    return wm_often_shares(r, p->m) && wm_direct_can_sort(r, p->m) ? SEGMENT_SLOTS : 1;
}

/* Narrow tiles of a second GEMM that sorts need so few registers that their blocks crowd onto some of the SMs. */
static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)device;
    const bool splits = problem->routed.is_second && sorts(problem, tile_m_of(problem));
    for (i32 tile_n = splits && problem->n >= WIDEST ? WIDEST : NARROWEST; tile_n <= WIDEST; tile_n *= 2)
        for (i32 split = 1; split <= (splits ? MOST_SPLIT : 1); split *= 2) {
            wm_config config = wm_open_config(&wm_direct_family, tile_m_of(problem), tile_n);
            config.split = splits ? split : CHOOSE;
            visit_warps(problem, config, visit, context);
        }
}

static wm_direct_spec spec_of(const wm_problem *p, const direct_config *c) {
    const wm_routed_kind *r = &p->routed;
    const wm_route_spec route = r->route;
    return (wm_direct_spec){c->tile_m,         c->tile_n,       p->a.type,        p->b.type,          p->b.scale_type,
                            p->b.block_depth,  p->bias_type,    r->is_second,     r->activation,      r->pairs,
                            route.logits_type, route.bias_type, route.is_sigmoid, route.renormalizes, route.group_lanes,
                            route.lane_keys,   route.is_full};
}

/* The blocks of the first GEMM sort once, and take tiles in turn. The warps of the second share out all rounds. */
static const char *complete_sorting(const wm_problem *problem, wm_plan *plan) {
    direct_config *c = (direct_config *)&plan->config;
    const i32 tiles = wm_ceil_div(problem->n, c->tile_n);
    c->parts = wm_direct_rounds(c->tile_n, problem->k);
    if (!wm_direct_can_sort(&problem->routed, problem->m))
        return "a tile of several slots is for up to 16 tokens, with 160 choices in all";
    if (problem->routed.is_second) {
        wm_choose(&c->warps, 8);
        wm_choose(&c->split, 1);
        plan->cluster_blocks = c->split;
        plan->workers = tiles;
        return NULL;
    }
    c->split = CHOOSE;
    wm_choose(&c->warps, wm_min(8, c->parts));
    wm_give_workers((i64)tiles * problem->m, 1, INT32_MAX, plan);
    return c->warps > c->parts ? "each warp needs a share of K" : NULL;
}

static const char *complete_plain(const wm_problem *problem, wm_plan *plan) {
    direct_config *c = (direct_config *)&plan->config;
    const i32 choices = wm_direct_choices(problem), rounds = wm_direct_rounds(c->tile_n, problem->k);
    c->split = CHOOSE;
    wm_choose(&c->warps, wm_min(8, wm_min(8, rounds) * choices));
    c->parts = wm_max(1, c->warps / choices);
    wm_give_workers((i64)wm_ceil_div(problem->m / choices, c->tile_m) * wm_ceil_div(problem->n, c->tile_n), 1,
                    INT32_MAX, plan);
    return c->parts > rounds || c->warps > c->parts * choices ? "each warp needs a share of K" : NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    direct_config *c = (direct_config *)&plan->config;
    const wm_routed_kind *r = &problem->routed;
    if ((c->tile_m != 8 && c->tile_m != (r->tokens ? 1 : 16)) || (c->tile_n != NARROWEST && c->tile_n != WIDEST))
        return "a direct tile is 8 or 16 rows, or in a layer of experts 1 or 8, by 16 or 32";
    if (c->tile_n > problem->n)
        return "its columns may not pass N";
    const char *fault = sorts(problem, c->tile_m) ? complete_sorting(problem, plan) : complete_plain(problem, plan);
    if (fault)
        return fault;
    const wm_direct_spec spec = spec_of(problem, c);
    plan->spec = wm_spec_from(&wm_direct_family, &spec, sizeof spec);
    plan->threads = 32 * c->warps;
    plan->shared_bytes = wm_direct_table_bytes(spec) + c->warps * wm_direct_warp_bytes(spec);
    plan->does_next_step = r->is_second;
    plan->workers += spec.logits_type != 0;
    if (plan->shared_bytes > device->shared_bytes)
        return "it does not fit in shared memory";
    if (sorts(problem, c->tile_m) && !r->is_second)
        plan->workers = wm_min(plan->workers, wm_max(2, device->sms * wm_direct_blocks(device, plan)));
    return NULL;
}

/* From a multiple of eight on. */
static wm_view rows_from(wm_view packed, i32 row) {
    packed.data = (u8 *)packed.data + row * packed.row_stride;
    return packed;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const direct_config *c = (const direct_config *)&plan->config;
    const wm_gemm_params *g = &step->params.gemm;
    const wm_routing *r = &step->routing;
    wm_direct_params *p = argument;
    *p = (wm_direct_params){g->a,
                            g->bias,
                            plan->does_next_step ? step->fused_d : g->d,
                            {g->b},
                            {g->b_scale},
                            .gate = g->gate,
                            .tiles = wm_divisor_of((u32)wm_ceil_div(problem->m, c->tile_m)),
                            .m = problem->m,
                            problem->n / runs_of(problem),
                            problem->k};
    if (!problem->routed.tokens)
        return WM_OK;
    p->strips[1] = r->up.type ? r->up : rows_from(g->b, problem->n - p->n);
    p->headings[1] = r->up.type ? r->up_scale : rows_from(g->b_scale, problem->n - p->n);
    p->slots = r->slots;
    p->tiles = wm_divisor_of((u32)wm_ceil_div(problem->n, c->tile_n));
    p->top_k = wm_divisor_of((u32)r->slots.top_k);
    p->parts = wm_divisor_of((u32)c->parts);
    p->split = wm_divisor_of((u32)plan->cluster_blocks);
    p->workers = wm_divisor_of((u32)(plan->cluster_blocks * c->warps));
    p->route = r->route;
    p->factor = r->factor;
    return WM_OK;
}

static void vary_source(const void *spec, wm_source *source) {
    const wm_direct_spec *s = spec;
    *source = (wm_source){wm_direct_sorts(*s) ? "gemm/direct_experts_sm90.cu"
                          : s->tile_m == 1    ? "gemm/direct_slots_sm80.cu"
                                              : "gemm/direct_sm80.cu",
                          .has_dynamic_memory = true};
}

static const wm_setting SETTINGS[] = {WM_SIZE_SETTING(direct_config, warps, 1, MOST_DIRECT_WARPS),
                                      WM_SIZE_SETTING(direct_config, split, 1, MOST_SPLIT),
                                      {0}};

const wm_family wm_direct_family = {"direct",
                                    {WM_SPEC_TYPE(wm_direct_spec), "shared/direct.h"},
                                    .vary_source = vary_source,
                                    .bind = bind,
                                    .formats = WM_PACKED_FORMATS | WM_16_BIT_FORMATS,
                                    .has_tile = true,
                                    .finds_rows = ROWS_BY_ROUTING,
                                    .settings = SETTINGS,
                                    .declines = declines,
                                    .candidates = candidates,
                                    .complete = complete,
                                    .cost = wm_direct_estimate};
