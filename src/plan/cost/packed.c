/* In nanoseconds. The constants are fitted to 599 plans on an H200, behind an ordinary
 * kernel, and those for FP8 to a few more. That mma.sync takes twice as long as wgmma is a guess. */
#include "plan/cost/packed.h"

#include "base/error.h"

/* An SM's time for a tile, which is multiplied at the least width that holds its rows. */
static double tile_ns(const wm_problem *p, const wm_packed_spec *s, i32 rows) {
    const i32 eights = wm_ceil_div(rows, 8), groups = wm_packed_frame_of(*s).groups * s->room;
    const double width = 8 * (eights + __builtin_ctz(wm_packed_widths(*s) >> (eights - 1)));
    const double decoding_ns = !wm_is_fp8(s->a_type) ? 12.7 : s->b_type == TYPE_E2M1_FOR_FP8 ? 11 : 17;
    const double row_ns = wm_is_fp8(s->a_type) ? 0.17 : s->uses_wgmma ? 0.269 : 0.54;
    /* A third warpgroup makes up for a narrower tile where there is much to gate. */
    const double narrowness = s->gate && s->tile_n == 192 && width > 112 ? 1.01 : 1 + 0.09 * (256.0 / s->tile_n - 1);
    const double for_1024_weights =
        hypot(decoding_ns * (1 + 0.038 * wm_max(0, 4 - groups) * s->slabs), row_ns * width) * narrowness;
    const double strip_ns = for_1024_weights * s->tile_n / 8 + 0.685 * rows;
    const double ns = wm_round_up(wm_ceil_div(p->k, PACKED_DEPTH), s->teams) * strip_ns + (s->teams > 1 ? 100 : 0) +
                      0.088 * rows * s->tile_n;
    return hypot(ns, wm_is_dense(p->layout) ? 0 : 480.0 / s->room); /* The second is the scheduler's. */
}

/* One column of tiles, through all groups. */
typedef struct {
    double groups, tiles, ns;
} column;

/* A group's rows are taken to be nearly normal about their mean, as they are if experts are chosen evenly. */
static column column_of(const wm_problem *p, const wm_packed_spec *s) {
    static const double SPREADS[] = {1.53, 0.89, 0.49, 0.16, -0.16, -0.49, -0.89, -1.53};
    const double mean = p->layout == LAYOUT_OFFSETS ? fmin(p->group_rows, (double)p->m / p->groups) : p->group_rows;
    const double deviation = wm_is_dense(p->layout) || p->groups == p->m ? 0 : sqrt(mean), share = p->groups / 8.0;
    column sum = {0};
    for (size_t i = 0; i < WM_COUNT(SPREADS); i++) {
        const i32 rows = (i32)fmin(p->m, fmax(!i, mean + SPREADS[i] * deviation + 0.5));
        if (!rows)
            break;
        const i32 tiles = wm_ceil_div(rows, s->tile_m);
        sum.groups += share;
        sum.tiles += share * tiles;
        sum.ns += share * tiles * tile_ns(p, s, wm_ceil_div(rows, tiles));
    }
    return sum;
}

/* Of the busiest SM. Where there are two blocks for each, those that find work may be crowded together. */
static double tiles_of_sm(const wm_problem *p, const wm_plan *plan, double tiles, double sms) {
    const double even = ceil(tiles / sms);
    if (plan->streamers)
        return (1.05 * floor(tiles / plan->workers) + (double)plan->streamed_tiles / plan->streamers) *
               ceil(plan->workers / sms);
    return plan->workers > sms && !wm_is_dense(p->layout) ? even + 0.15 * (2 * ceil(tiles / sms / 2) - even) : even;
}

void wm_packed_estimate(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const wm_packed_spec *s = (const wm_packed_spec *)plan->spec.values;
    const column sum = column_of(p, s);
    const double sm_ns =
        tiles_of_sm(p, plan, sum.tiles * wm_ceil_div(p->n, s->tile_n), wm_usable_sms(p, device)) * sum.ns / sum.tiles;
    const double memory_ns = (wm_bytes_of(p->b, sum.groups * p->n * p->k) + (double)p->groups * p->group_rows * p->n) /
                             device->memory_gb_per_s;
    const double adding_ns = plan->streamers ? (plan->config.stream == STREAM_ALL_WORKERS ? 3600 : 3060) +
                                                   1.75e-3 * plan->streamers * wm_min(p->m, s->tile_m) * s->tile_n
                                             : 0;
    plan->estimated_us = (4160 + cbrt(pow(sm_ns, 3) + pow(memory_ns, 3)) + adding_ns) / 1e3;
    plan->reason = memory_ns > sm_ns ? "bound by memory" : "bound by the SMs";
}
