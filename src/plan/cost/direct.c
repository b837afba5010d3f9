/* In nanoseconds. The constants are fitted on an H200, behind an ordinary kernel: to 220 plans, and to 700 that sort.
 * A warp's rounds follow each other, and each waits for memory. The warps of an SM share its time to decode. */
#include "plan/cost/direct.h"

#include "plan/cost/routed.h"

typedef struct {
    double fixed, sm, waiting, matrices; /* the last counts those that it reads */
} terms;

static const wm_direct_spec *spec_of(const wm_plan *plan) { return (const wm_direct_spec *)plan->spec.values; }

i32 wm_direct_blocks(const wm_device *device, const wm_plan *plan) {
    return wm_min(wm_direct_warps(*spec_of(plan)) * 32 / plan->threads, wm_fitting_blocks(device, plan->shared_bytes));
}

static terms plain_terms(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_direct_spec *s = spec_of(plan);
    const i32 warps = plan->threads / 32, choices = wm_direct_choices(p), parts = wm_max(1, warps / choices);
    const i32 rounds = wm_direct_rounds(s->tile_n, p->k), tiles = plan->workers - (s->logits_type != 0);
    const i32 blocks = wm_ceil_div(tiles, device->sms), resident = wm_direct_blocks(device, plan);
    const double waves = 0.2 * wm_ceil_div(blocks, resident) + 0.8 * fmax(1, (double)tiles / device->sms / resident);
    const double round_ns = 43 + 2.5 * wm_direct_strips(s->tile_n) * wm_min(p->m, s->tile_m) + 20 * (s->tile_m > 8);
    return (terms){2750, (double)blocks * choices * (rounds * round_ns + parts * 18),
                   waves * wm_ceil_div(choices * parts, warps) * (620 + 770.0 * wm_ceil_div(rounds, parts)),
                   p->routed.tokens ? p->m : 1};
}

/* The second GEMM's blocks fill the SMs that the first leaves soonest, so they may be crowded together. */
static terms sorting_terms(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const wm_direct_spec *s = spec_of(plan);
    const wm_routed_kind *r = &p->routed;
    const double segments = wm_experts_reached(r, p->m), warps = plan->threads / 32.0, split = plan->cluster_blocks;
    const double rows = r->experts * wm_odds_of_expert(r, p->m) * r->tokens / segments;
    const double sms = device->sms * (split > 2 ? 120 / 132.0 : 1), resident = wm_direct_blocks(device, plan);
    const double blocks = wm_ceil_div(p->n, s->tile_n) * (r->is_second ? split : segments) / sms;
    const double rounds = wm_direct_rounds(s->tile_n, p->k) * (r->is_second ? segments / split : 1);
    const double jobs = warps + (r->is_second ? segments / split : 0), crowded = ceil(blocks / resident) * resident;
    const double most_blocks = ceil(blocks) + 0.46 * r->is_second * (crowded - ceil(blocks));
    const double waves = 0.3 * crowded / resident + 0.7 * fmax(1, blocks / resident);
    return (terms){3600 + 1000 * (split > 1),
                   most_blocks * (rounds * (44 + 4.7 * wm_direct_strips(s->tile_n) * rows) + jobs * 37),
                   waves * 1000 * ceil(rounds / warps), segments};
}

void wm_direct_estimate(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const terms t = wm_direct_sorts(*spec_of(plan)) ? sorting_terms(p, device, plan) : plain_terms(p, device, plan);
    const double memory_ns = 1.12 * wm_bytes_of(p->b, t.matrices * p->n * p->k) / device->memory_gb_per_s;
    plan->estimated_us = (t.fixed + cbrt(pow(t.sm, 3) + pow(t.waiting, 3) + pow(memory_ns, 3))) / 1e3;
    plan->reason = memory_ns > fmax(t.sm, t.waiting) ? "bound by memory" : "bound by the SMs";
}

/* They start about 10 us sooner on an H200, but stream the weights more slowly; the more so if those were packed for
 * FP8, in which the other kernel multiplies them. */
bool wm_direct_gains(const wm_routed_kind *r, i32 slots, wm_format format, double weights) {
    const double bytes = wm_bytes_of(format, weights);
    if (!wm_often_shares(r, slots))
        return slots * bytes <= 280e6;
    return wm_direct_can_sort(r, slots) && wm_odds_of_expert(r, slots) * r->tokens <= (i32)SEGMENT_SLOTS &&
           format.type != TYPE_E2M1_FOR_FP8 && wm_experts_reached(r, slots) * bytes <= 275e6;
}
