/* Either GEMM of a layer with few tokens, on Hopper. tile_m is the most slots that meet an expert's weights at once. */

#include "plan/cost/routed.h"
#include "base/error.h"
#include "driver/driver.h"
#include "families/table.h"
#include "plan/plan.h"

WM_CONFIG(routed_config, strips, stages, warps);

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    return problem->routed.tokens ? NULL : "it is only for the GEMMs of a layer with few tokens, on Hopper";
}

static i32 strips_of(const wm_problem *p) { return p->k / (LINE_BYTES * 8 / p->b.bits); }

/* Of a lone job, whose registers also hold the scales, and any bias. */
static i32 most_strips(const wm_problem *p, i32 tile_m) {
    return wm_min(wm_lone_strips(tile_m), wm_scale_depth(p->b) < (p->bias_type ? 128 : 64) ? 2 : 4);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    static const struct {
        i32 n, strips;
    } STAGES[] = {{128, 1}, {64, 2}, {32, 4}, {32, 3}, {16, 8}, {16, 6}};
    (void)device;
    const i32 tokens = problem->routed.tokens;
    for (i32 m = 1; m <= wm_min(2, tokens) && problem->routed.are_lone; m++)
        for (i32 strips = 1; strips <= most_strips(problem, m); strips++) {
            wm_config config = wm_open_config(&wm_routed_family, m, PIECE_ROWS);
            ((routed_config *)&config)->strips = strips;
            visit(context, &config);
        }
    for (i32 m = 8; m <= (tokens <= 8 ? 8 : 16); m *= 2)
        for (size_t i = 0; i < WM_COUNT(STAGES); i++) {
            wm_config config = wm_open_config(&wm_routed_family, m, STAGES[i].n);
            routed_config *c = (routed_config *)&config;
            c->strips = STAGES[i].strips;
            if (c->strips <= strips_of(problem))
                visit(context, &config);
        }
}

static i32 take(i32 *end, i32 bytes, i32 alignment) {
    const i32 start = wm_round_up(*end, alignment);
    *end = start + bytes;
    return start;
}

static i32 segment_rows(const wm_problem *p, i32 tile_m) { return wm_min(p->routed.tokens, tile_m); }

static wm_routed_memory memory_of(const wm_problem *p, const wm_routed_spec *s, i32 stages) {
    const i32 slots = p->m, experts = p->routed.experts, rows = segment_rows(p, s->tile_m);
    const i32 segments = wm_min(slots, experts + slots / rows), entries = slots <= 32 ? slots * rows : slots;
    wm_routed_memory at = {.end = ROUTED_STAGES * 16};
    at.counts = take(&at.end, (experts + 1) * 4, 4);
    at.next_entries = take(&at.end, experts * 4, 4);
    at.segments = take(&at.end, segments * 4, 4);
    at.routes = take(&at.end, s->logits_type ? slots * 8 : 0, 4);
    at.list = take(&at.end, entries * 2, 2);
    at.expert_of_slot = take(&at.end, slots * 2, 2);
    const i32 scales = s->b_scale_type ? s->strips * s->tile_m + s->strip_parts * wm_routed_scales(*s) : 0;
    at.side_bytes = wm_round_up(s->strips * wm_routed_lines(*s) * rows * LINE_BYTES + scales * 4, LINE_BYTES);
    at.sides = take(&at.end, stages * at.side_bytes, LINE_BYTES);
    at.weights = take(&at.end, stages * wm_routed_stage_bytes(*s), 1024);
    return at;
}

static i32 col_tiles(const wm_problem *p, const routed_config *c) { return wm_ceil_div(p->n, c->tile_n); }

static wm_routed_spec spec_of(const wm_problem *p, const routed_config *c) {
    const wm_routed_kind *r = &p->routed;
    const wm_route_spec route = r->route;
    return (wm_routed_spec){c->tile_m,
                            c->tile_n,
                            c->strips,
                            r->is_second,
                            r->pairs != PAIRS_NONE,
                            r->activation,
                            p->a.type,
                            p->b.type,
                            p->d_type,
                            p->bias_type,
                            r->weighs_input,
                            p->b.scale_type,
                            p->b.block_rows == 1,
                            SCALE_BLOCK / wm_scale_depth(p->b),
                            .logits_type = route.logits_type,
                            route.bias_type,
                            route.is_sigmoid,
                            route.renormalizes,
                            route.group_lanes,
                            route.lane_keys,
                            route.is_full};
}

static i32 parts_of(const wm_problem *p, const routed_config *c) { return wm_ceil_div(strips_of(p), c->strips); }

static const char *complete_lone(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    routed_config *c = (routed_config *)&plan->config;
    const wm_routed_kind *r = &problem->routed;
    c->stages = CHOOSE;
    wm_choose(&c->strips, wm_min(most_strips(problem, c->tile_m), strips_of(problem)));
    const bool pairs_up = c->tile_m == 2;
    const i32 owners = !r->is_second ? problem->m : pairs_up ? 1 : r->tokens;
    const i64 jobs = (i64)parts_of(problem, c) * (problem->m / owners);
    if (!r->are_lone || jobs * (r->is_second ? 1 : c->tile_m) > MOST_LONE_JOBS || c->strips > wm_lone_strips(c->tile_m))
        return "a tile of one or two rows is for the smallest layers, and takes up to 128 jobs of up to 4 strips in "
               "all";
    if (r->is_second ? !r->may_combine : pairs_up && r->weighs_input)
        return "a tile of one or two rows needs results that are weighed and added";
    if (problem->terms.sm_budget)
        return "a tile of one or two rows has a block to itself, whatever the budget";
    if (pairs_up && problem->m > 32)
        return "a tile of two rows is for up to 32 slots";
    wm_give_workers((i64)col_tiles(problem, c) * owners, 1, INT32_MAX, plan);
    /* The second GEMM starts once all blocks of the first have, and loads only its first round early. */
    const i32 rounds = jobs <= MOST_LONE_WARPS ? 1 : wm_ceil_div((i32)jobs, MOST_WARPS_IN_ROUNDS),
              fitting = plan->workers <= 2 * device->sms ? 8 : 4;
    wm_choose(&c->warps, r->is_second ? wm_ceil_div((i32)jobs, rounds) : wm_min((i32)jobs, fitting));
    if (c->warps > jobs || (r->is_second && c->warps < r->tokens / owners))
        return "it has more warps than jobs, or fewer than tokens";
    if (r->is_second && c->warps < jobs && c->warps > MOST_WARPS_IN_ROUNDS)
        return "with more jobs than warps, the second GEMM has up to 12 warps";
    wm_routed_spec spec = spec_of(problem, c);
    spec.has_rounds = jobs > c->warps;
    plan->workers += spec.logits_type != 0;
    plan->spec = wm_spec_from(&wm_routed_family, &spec, sizeof spec);
    plan->threads = 32 * c->warps;
    plan->does_next_step = r->is_second;
    return NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    routed_config *c = (routed_config *)&plan->config;
    if (wm_is_lone(c->tile_m) && c->tile_n == PIECE_ROWS)
        return complete_lone(problem, device, plan);
    if (problem->routed.are_lone && problem->routed.route.logits_type)
        return "only a tile of one or two rows routes for the second GEMM";
    if ((c->tile_m != 8 && c->tile_m != 16) || !c->tile_n || c->tile_n % PIECE_ROWS)
        return "a routed tile is 8 or 16 rows by a multiple of 16, or 1 or 2 by 16";
    c->warps = CHOOSE;
    wm_choose(&c->strips, wm_max(1, wm_min(strips_of(problem), ROUTED_CONSUMERS * PIECE_ROWS / c->tile_n)));
    const wm_routed_spec spec = spec_of(problem, c);
    if (wm_routed_pieces(spec) > ROUTED_CONSUMERS || c->strips > strips_of(problem))
        return "its columns times its strips may not pass 128, nor its strips those of K";
    /* An SM has room for a block of each GEMM. Two of the first would leave another SM idle. */
    const i32 room_bytes =
        (device->shared_bytes - BLOCK_OVERHEAD_BYTES) / 2 + (problem->routed.is_second ? -1024 : 1024);
    const wm_routed_memory one = memory_of(problem, &spec, 1);
    const i32 most = (room_bytes / 1024 * 1024 - one.sides) / (one.side_bytes + wm_routed_stage_bytes(spec));
    if (c->stages == CHOOSE && most < 4)
        return "too few stages fit in shared memory";
    wm_choose(&c->stages, wm_min(most, ROUTED_STAGES));
    plan->spec = wm_spec_from(&wm_routed_family, &spec, sizeof spec);
    plan->threads = ROUTED_THREADS;
    plan->shared_bytes = room_bytes;
    wm_give_workers((i64)col_tiles(problem, c) * problem->m, 1, wm_usable_sms(problem, device), plan);
    return memory_of(problem, &spec, c->stages).end > room_bytes ? "it does not fit in shared memory" : NULL;
}

/* Each job adds a little, and so does a strip that its warp has room for and lacks. On an H200, pairs gain where tokens
 * often share, and where they make the second GEMM one wave. */
static double lone_us(const wm_problem *p, const wm_device *device, const routed_config *c) {
    const wm_routed_kind *r = &p->routed;
    const bool pairs_gain = wm_often_shares(r, p->m) || (r->is_second && col_tiles(p, c) <= device->sms);
    return 0.5 * parts_of(p, c) * (c->strips + 2.0) / strips_of(p) + (c->tile_m - 1) * (pairs_gain ? -0.4 : 0.4) +
           wm_bytes_of(p->b, (double)p->m * p->n * p->k) / (900.0 * device->memory_gb_per_s);
}

/* If experts are chosen evenly. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const routed_config *c = (const routed_config *)&plan->config;
    const wm_routed_kind *r = &p->routed;
    const wm_routed_spec *spec = (const wm_routed_spec *)plan->spec.values;
    if (wm_is_lone(c->tile_m)) {
        plan->estimated_us = lone_us(p, device, c);
        plan->reason = "bound by memory";
        return;
    }
    const double odds = wm_odds_of_expert(r, p->m), experts = wm_experts_reached(r, p->m);
    const double rows = r->experts * odds * r->tokens / experts, fill = rows / c->tile_m;
    const double segments = experts * (r->tokens <= c->tile_m ? 1 : fill < 1 ? 1 + pow(fill, 4) : 1 + fill);
    const double tiles = col_tiles(p, c) * segments;
    const double stages = wm_ceil_div(strips_of(p), c->strips);
    const double fed = c->strips * fmin(rows, c->tile_m) * wm_routed_lines(*spec);
    const double stage_ns = fmax(wm_routed_stage_bytes(*spec) / 50.0, fmax(150 + 6.0 * c->tile_m, 19 * fed));
    const double sm_ns = ceil(tiles / plan->workers) * (stages * stage_ns + (c->strips > 1 ? 250 : 40));
    const double memory_ns = wm_bytes_of(p->b, experts * p->n * p->k) / (0.93 * device->memory_gb_per_s);
    plan->estimated_us = (2500 + pow(pow(sm_ns, 6) + pow(memory_ns, 6), 1.0 / 6)) / 1e3;
    plan->reason = memory_ns > sm_ns ? "bound by memory" : "bound by the SMs";
}

static wm_view half_of(wm_view rows, i32 first_row, i32 row_step) {
    rows.data = (char *)rows.data + first_row * rows.row_stride * wm_type_bytes(rows.type);
    rows.row_stride *= row_step;
    return rows;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const routed_config *c = (const routed_config *)&plan->config;
    const wm_gemm_params *g = &step->params.gemm;
    const wm_routing *r = &step->routing;
    const bool is_apart = r->up.type, has_halves = problem->routed.pairs == PAIRS_IN_HALVES;
    const i32 second_row = is_apart ? 0 : has_halves ? problem->n / 2 : 1, row_step = has_halves ? 1 : 2;
    wm_routed_params *p = argument;
    *p = (wm_routed_params){.a = g->a,
                            {half_of(g->b, 0, row_step), half_of(is_apart ? r->up : g->b, second_row, row_step)},
                            {g->b_scale, is_apart ? r->up_scale : g->b_scale},
                            g->bias,
                            plan->does_next_step ? step->fused_d : g->d,
                            r->slots,
                            r->route,
                            memory_of(problem, (const wm_routed_spec *)plan->spec.values, c->stages),
                            g->gate,
                            wm_divisor_of((u32)r->slots.top_k),
                            wm_divisor_of((u32)segment_rows(problem, c->tile_m)),
                            wm_divisor_of((u32)col_tiles(problem, c)),
                            wm_divisor_of((u32)parts_of(problem, c)),
                            problem->n / 2,
                            strips_of(problem),
                            c->stages,
                            row_step,
                            second_row,
                            wm_has_blocks(problem->b) ? __builtin_ctz((u32)problem->b.block_rows) : 0,
                            r->factor};
    const wm_map_shape shape = {problem->routed.experts, p->half_rows, problem->k, c->tile_n / 2,
                                problem->k / p->strips,  true,         false,      c->strips};
    for (i32 half = 0; half < 2 && !wm_is_lone(c->tile_m); half++)
        WM_TRY(wm_driver_map(&p->halves[half], shape, &p->maps[half]));
    return WM_OK;
}

static void vary_source(const void *spec, wm_source *source) {
    *source = wm_is_lone(((const wm_routed_spec *)spec)->tile_m)
                  ? (wm_source){.file = "moe/lone_sm90.cu"}
                  : (wm_source){"moe/routed_sm90.cu", .has_dynamic_memory = true, .gives_up_l1 = true};
}

static const wm_setting SETTINGS[] = {WM_SETTING(routed_config, strips, 1, 8),
                                      WM_SIZE_SETTING(routed_config, stages, 2, ROUTED_STAGES),
                                      WM_SIZE_SETTING(routed_config, warps, 1, MOST_LONE_WARPS),
                                      {0}};

const wm_family wm_routed_family = {"routed",
                                    {WM_SPEC_TYPE(wm_routed_spec), "shared/routed.h"},
                                    .vary_source = vary_source,
                                    .bind = bind,
                                    .formats = WM_ROUTED_FORMATS,
                                    .has_tile = true,
                                    .finds_rows = ROWS_BY_ROUTING,
                                    .settings = SETTINGS,
                                    .declines = declines,
                                    .candidates = candidates,
                                    .complete = complete,
                                    .cost = cost};
