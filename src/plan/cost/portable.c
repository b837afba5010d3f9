/* The constants are from an H100, or for FP32 and FP64 from an H200. Times are in nanoseconds. */
#include "plan/cost/portable.h"

#include <string.h>

#include "plan/cost/overlap.h"

/* The H20 and the H800 have the H100's architecture, but a small part of its FP64. */
bool wm_has_fast_fp64(const wm_device *device) {
    return (device->arch == 80 && strstr(device->name, "A100")) ||
           (device->arch == 90 && (strstr(device->name, "H100") || strstr(device->name, "H200")));
}

/* One strip of one block: its use of the SM, and its time if it were alone there. */
typedef struct {
    double busy_ns, alone_ns;
} strip_cost;

/* FP32 and FP64. The rates are products a nanosecond, and that of the cards with little FP64 is only rough. */
static strip_cost cost_of_plain_strip(const wm_device *device, const wm_portable_spec *spec) {
    const wm_portable_frame s = wm_portable_frame_of(*spec);
    const double rate = spec->product == PRODUCT_FMA ? 210 : wm_has_fast_fp64(device) ? 284 : 4;
    const double line_ns = spec->pass ? 1.5 : spec->b_type == TYPE_FP64 ? 0.45 : 0.75;
    const double busy_ns = spec->tile_m * spec->tile_n * s.strip_depth / rate + (spec->tile_m + spec->tile_n) * line_ns;
    return (strip_cost){busy_ns, fmax(busy_ns + (spec->b_type == TYPE_FP64 ? 0 : 120), 500.0 / (spec->stages - 1))};
}

static strip_cost cost_of_strip(const wm_problem *p, const wm_portable_spec *spec) {
    const wm_portable_frame s = wm_portable_frame_of(*spec);
    const double products = spec->tile_m * spec->tile_n / 32.0 * (wm_is_fp8(p->b.type) ? 2 : 1);
    const double fragment_lines = spec->warps * (s.warp_rows + s.warp_cols), a_lines = s.b_at / (double)LINE_BYTES;
    const double b_lines = (s.scales_at - s.b_at) / (double)LINE_BYTES, vector_ns = spec->pass ? 1.2 : 0.6;
    const double item_ns = (p->layout == LAYOUT_TABLE && !wm_has_odd_operand(p)) || wm_groups_k(p->layout) ? 1.2 : 8.5;
    const double copy_ns = a_lines * (spec->a_by_threads || wm_quantizes(p) ? item_ns : vector_ns) +
                           b_lines * (spec->b_by_threads ? item_ns : vector_ns);
    const double multiply_ns =
        wm_overlap(products * 0.85, fragment_lines * (wm_type_bytes(p->b.type) == 2 ? 0.6 : 1.2), 0.4);
    return (strip_cost){multiply_ns + 0.5 * copy_ns,
                        fmax(multiply_ns + 1.5 * copy_ns + 80, 700.0 / (spec->stages - 1))};
}

double wm_portable_likely_tiles(const wm_problem *p, const wm_config *c) {
    const double across = (double)p->groups * wm_ceil_div(p->n, c->tile_n);
    if (wm_rows_are_known(p))
        return across * wm_ceil_div(p->m, c->tile_m);
    /* If rows choose their groups at random, a group's size deviates by its square root. */
    double down = 0;
    for (int side = -1; side <= 1; side++)
        down += ceil((p->group_rows + side * sqrt(p->group_rows)) / c->tile_m) / 3;
    return across * fmax(1, down);
}

/* To add one more part of a streamed tile, in FP32 or FP64. */
static double part_ns(const wm_portable_spec *spec) { return spec->b_type == TYPE_FP64 ? 70 : 35; }

i32 wm_portable_most_parts(const wm_problem *p, const wm_device *device, const wm_portable_spec *spec) {
    const double strips = wm_ceil_div(wm_max(1, p->k), wm_portable_frame_of(*spec).strip_depth);
    return (i32)ceil(sqrt(strips * cost_of_plain_strip(device, spec).alone_ns / part_ns(spec)));
}

/* What it takes to add up the parts of tiles whose K is cut, beyond storing them. */
static double adding_ns(const wm_plan *plan, bool is_plain) {
    const wm_portable_spec *spec = (const wm_portable_spec *)plan->spec.values;
    const double bytes = (double)plan->workspace_bytes;
    if (plan->config.split > 1) /* A table's splits must beat the broad kernel by a margin. */
        return is_plain ? 450 + 60 * plan->config.split : spec->layout == LAYOUT_TABLE ? 1000 : 0;
    if (!plan->streamers)
        return 0;
    return is_plain ? 1300 + bytes / 1300 + part_ns(spec) * plan->streamers / plan->streamed_tiles
                    : 2500 + bytes / 2500;
}

/* Each tile of scattered streamers goes to memory for an operand that L2 cannot hold. */
static double reread_bytes(double operand_bytes, i32 readers) {
    return operand_bytes * (readers - 1) * fmin(1, fmax(0, operand_bytes / 2e7 - 0.5));
}

static double memory_bytes(const wm_problem *p, const wm_plan *plan, double tiles) {
    if (!wm_is_scattered(plan))
        return wm_least_bytes(p);
    const wm_config *c = &plan->config;
    const double depth = plan->streamed_tiles / tiles * p->groups * p->k;
    return wm_least_bytes(p) +
           reread_bytes(wm_bytes_of(p->a, depth * p->m) / wm_repeats(p, true), wm_ceil_div(p->n, c->tile_n)) +
           reread_bytes(wm_bytes_of(p->b, depth * p->n) / wm_repeats(p, false), wm_ceil_div(p->m, c->tile_m));
}

void wm_portable_estimate(const wm_problem *p, const wm_device *device, i32 resident, wm_plan *plan) {
    const wm_config *c = &plan->config;
    const wm_portable_spec *spec = (const wm_portable_spec *)plan->spec.values;
    const bool is_dense = wm_rows_are_known(p), is_plain = spec->product != PRODUCT_MMA;
    const strip_cost strip = is_plain ? cost_of_plain_strip(device, spec) : cost_of_strip(p, spec);
    const double tiles = wm_portable_likely_tiles(p, c), sms = wm_usable_sms(p, device);
    const double strips = wm_ceil_div(wm_group_depth(p), wm_portable_frame_of(*spec).strip_depth);
    const double blocks = plan->streamers ? plan->workers : tiles * c->split, block_strips = tiles * strips / blocks;
    const double block_tiles = is_plain ? fmax(1, tiles / blocks) : 1;
    const double filled_sms = is_plain && c->split > 2 ? sms / 1.1 : sms; /* Large clusters leave some unused. */
    const double per_sm = is_dense ? ceil(blocks / filled_sms) : fmax(1, blocks / sms + 0.5);
    const double waves = is_dense ? ceil(per_sm / (sms < device->sms ? 1 : resident)) : ceil(blocks / sms / resident);
    const double result_ns = is_plain       ? wm_type_bytes(p->b.type) * (c->split > 1 ? 0.025 : 0.013)
                             : c->split > 1 ? 0.15
                                            : 0.06;
    const double store_ns = block_tiles * c->tile_m * c->tile_n * result_ns;
    const double sm_ns =
        wm_overlap(per_sm * (block_strips * strip.busy_ns + store_ns),
                   waves * (block_strips * strip.alone_ns + 2 * store_ns + (is_plain ? 600 : 1200) * block_tiles),
                   is_plain && resident == 1 ? 0 : 0.2);
    const double memory_ns = 1.1 * memory_bytes(p, plan, tiles) / device->memory_gb_per_s;
    const double scatter = wm_is_scattered(plan) ? 1.06 : 1;
    plan->estimated_us = (1800 + scatter * wm_overlap(sm_ns, memory_ns, 0.2) + adding_ns(plan, is_plain)) / 1e3;
    plan->reason = memory_ns > sm_ns ? "bound by memory" : "bound by the SMs";
}
