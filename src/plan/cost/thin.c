/* These kernels are bound by latency or by moving bytes, never by arithmetic. Times are in nanoseconds. */
#include "plan/cost/thin.h"

#include "base/error.h"
#include "plan/cost/overlap.h"
#include "plan/cost/short_call.h"

static const wm_thin_weights WEIGHTS[] = {
#define WEIGHT(name, usual, if_short, meaning) [false].name = (usual), [true].name = (if_short),
#include "plan/cost/fitted/thin_weights.h"
#undef WEIGHT
};

/* One block's time if it were alone, its use of the SM, and what it reads from L2. */
typedef struct {
    double alone_ns, busy_ns, read_kb;
} block_cost;

static double load_ns(const wm_thin_weights *w, bool by_items, i32 item_bytes) {
    return by_items ? w->item_load * 16 / item_bytes : w->load;
}

static block_cost cost_of_shrinking(const wm_problem *p, const wm_thin_weights *w, const wm_plan *plan, double rows) {
    const wm_thin_spec *spec = (const wm_thin_spec *)plan->spec.values;
    const wm_thin_frame s = wm_thin_frame_of(*spec);
    const i32 a_bytes = wm_type_bytes(p->a.type), b_bytes = wm_type_bytes(p->b.type), split = plan->config.split;
    const i32 depth = wm_round_up(wm_ceil_div(wm_group_depth(p), split), K_SHARE_UNIT);
    const double strips = wm_max(1, wm_ceil_div(depth, s.k_warps * spec->depth));
    const double a_loads = s.warp_rows * a_bytes / 512.0,
                 b_loads = s.warp_cols * b_bytes / 512.0; /* for each unit of K */
    const double loads_ns =
        a_loads * load_ns(w, spec->a_by_threads, a_bytes) + b_loads * load_ns(w, spec->b_by_threads, b_bytes);
    block_cost cost = {.read_kb = (rows * a_bytes + wm_min(p->n, spec->tile_n) * b_bytes) * depth / 1024};
    cost.busy_ns = wm_overlap(loads_ns * depth * ceil(rows / s.warp_rows), cost.read_kb * w->sm_read, w->blend) +
                   s.shared_bytes / 1024.0 * w->add_up_kb;
    cost.alone_ns = (wm_is_dense(p->layout) ? w->prefetched_trip : w->trip) + (strips - 1) * w->trip +
                    strips * spec->depth * loads_ns / w->load * w->own_load + w->add_up +
                    (split > 1 ? w->split + split * w->split_block : 0);
    return cost;
}

static block_cost cost_of_expanding(const wm_problem *p, const wm_thin_weights *w, const wm_plan *plan, double rows) {
    const wm_thin_spec *spec = (const wm_thin_spec *)plan->spec.values;
    const double cols = wm_min(p->n, spec->tile_n), trips = ceil(rows / 16);
    const double loads_ns = cols * spec->depth * 2 / 512 * load_ns(w, spec->b_by_threads, 2) +
                            trips * spec->warps * spec->depth / 16 * load_ns(w, spec->a_by_threads, 2);
    const double result_kb =
        rows * cols * (wm_type_bytes(p->d_type) + (p->c_type ? wm_type_bytes(p->c_type) : 0)) / 1024;
    block_cost cost = {.read_kb = (rows + cols) * p->k * 2 / 1024};
    cost.busy_ns = wm_overlap(loads_ns, cost.read_kb * w->sm_read, w->blend) + result_kb * w->sm_write;
    cost.alone_ns =
        w->trip + trips * w->row_trip + (loads_ns / w->load + trips * cols / 16) / spec->warps * w->own_load;
    return cost;
}

wm_estimate wm_thin_formula(const wm_problem *p, const wm_device *device, const wm_thin_weights *w,
                            const wm_plan *plan) {
    const wm_config *c = &plan->config;
    const bool is_dense = wm_is_dense(p->layout);
    const wm_thin_spec *spec = (const wm_thin_spec *)plan->spec.values;
    const wm_thin_frame s = wm_thin_frame_of(*spec);
    /* A segment's last tile is half full on average. */
    const double down = is_dense ? wm_ceil_div(p->m, c->tile_m) : fmax(1, (double)p->group_rows / c->tile_m + 0.5);
    const double rows = p->group_rows / down, groups = is_dense ? p->groups : wm_min(p->groups, p->m);
    const double blocks = groups * down * wm_ceil_div(p->n, c->tile_n) * c->split;
    const block_cost each = (spec->shrinks ? cost_of_shrinking : cost_of_expanding)(p, w, plan, rows);
    const double finding_ns = is_dense ? 0 : wm_ceil_div(p->groups, 32) * w->find_groups;

    const bool has_budget = wm_usable_sms(p, device) < device->sms;
    const double sms = wm_usable_sms(p, device) * (1 - w->stranded * wm_max(0, c->split - 2));
    const double resident =
        has_budget ? 1 : wm_min(s.resident, device->shared_bytes / (s.shared_bytes + 1024) + !s.shared_bytes);
    const double per_sm = is_dense ? ceil(blocks / sms) : fmax(1, blocks / sms + w->uneven);
    const double waves = is_dense ? ceil(per_sm / fmax(1, resident)) : fmax(1, per_sm / fmax(1, resident));
    const double sm_ns = wm_overlap(waves * (each.alone_ns + finding_ns), per_sm * each.busy_ns, w->blend);

    const double a_bytes = groups * p->group_rows * wm_group_depth(p) * wm_type_bytes(p->a.type);
    const double b_bytes = groups * p->n * wm_group_depth(p) * wm_type_bytes(p->b.type);
    const double d_bytes = groups * p->group_rows * p->n * wm_type_bytes(p->d_type);
    const double memory_ns =
        wm_overlap(((a_bytes + b_bytes) * w->memory + d_bytes * w->memory_write) / device->memory_gb_per_s,
                   blocks * each.read_kb * w->l2, w->blend);
    const double total_ns = w->launch + (2 * blocks > sms * resident ? w->late_launch : 0) +
                            plan->workers * c->split * w->block + wm_overlap(sm_ns, memory_ns + finding_ns, w->blend);

    const double load = blocks / device->sms,
                 strips = (double)wm_max(1, wm_group_depth(p)) / (c->split * s.k_warps * spec->depth);
    const double sizes[] = {total_ns,
                            sm_ns / (memory_ns + 1),
                            each.alone_ns / (each.busy_ns + 1),
                            load,
                            load / fmax(1, resident),
                            strips,
                            c->tile_m,
                            c->tile_n,
                            c->split,
                            spec->warps,
                            spec->depth,
                            s.warp_rows,
                            s.warp_cols,
                            s.k_warps,
                            fmax(1, resident),
                            p->group_rows,
                            p->groups,
                            wm_ceil_div(p->n, c->tile_n),
                            device->memory_gb_per_s};
    const double shares[] = {load / ceil(load), strips / ceil(strips), rows / c->tile_m,
                             c->split > 1,      c->split % 3 == 0,     c->split > 2 && load > 0.8 && resident == 1,
                             !spec->shrinks,    spec->b_by_threads,    p->layout == LAYOUT_K_SHARES,
                             is_dense};
    wm_estimate estimate = {.microseconds = total_ns / 1e3, .is_memory_bound = memory_ns > sm_ns};
    wm_list_traits(sizes, WM_COUNT(sizes), shares, WM_COUNT(shares), estimate.traits);
    return estimate;
}

/* The sweeps have no unaligned results. This is fitted to 270 plans of the expand kernel on an H200: a warp's lines,
 * and an SM's. */
static double odd_results_us(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_thin_spec *spec = (const wm_thin_spec *)plan->spec.values;
    if (spec->shrinks || p->aligned_results)
        return 0;
    const i32 warp_cols = spec->tile_n / spec->warps, down = wm_ceil_div(p->group_rows, spec->tile_m);
    const double per_sm = ceil((double)p->groups * down * wm_ceil_div(p->n, spec->tile_n) / device->sms);
    const double lines = ceil(p->group_rows / 16.0 / down) * wm_ceil_div(warp_cols, 64);
    return lines * (0.35 * ceil(per_sm / 4) + 0.025 * per_sm * wm_min(spec->warps, wm_ceil_div(p->n, warp_cols)));
}

/* Nor have they unaligned operands. The shrink kernel loads a row's last strip item by item, however little is left of
 * it, so deep strips lose. This is fitted to 4400 plans of 400 dense calls on an H200. */
static double with_odd_operands(const wm_problem *p, const wm_device *device, const wm_plan *plan, double even_us) {
    const wm_thin_spec *spec = (const wm_thin_spec *)plan->spec.values;
    if (!spec->shrinks || p->layout != LAYOUT_BATCH || !wm_has_odd_operand(p))
        return even_us;
    const wm_thin_frame s = wm_thin_frame_of(*spec);
    const i32 split = plan->config.split, row_warps = wm_ceil_div(wm_min(p->m, spec->tile_m), s.warp_rows);
    const double per_sm = ceil((double)wm_most_tiles(p, spec->tile_m, spec->tile_n) * split / wm_usable_sms(p, device));
    const double last_items = per_sm * row_warps * spec->depth * (s.warp_rows + s.warp_cols);
    return 0.766 * even_us + 113e-6 * last_items + ceil(per_sm / s.resident) * (split > 1 ? 1.35 : 0.69);
}

void wm_thin_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const bool is_short = wm_is_short_call(problem, device);
    const wm_estimate estimate = wm_thin_formula(problem, device, &WEIGHTS[is_short], plan);
    const double even_us =
        estimate.microseconds * wm_correction(is_short ? SHORT_THIN_NETWORK : THIN_NETWORK, estimate.traits);
    plan->estimated_us = with_odd_operands(problem, device, plan, even_us) + odd_results_us(problem, device, plan);
    plan->reason = estimate.is_memory_bound ? "bound by memory" : "bound by the SMs";
}
