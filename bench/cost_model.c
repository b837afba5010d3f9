/* The shipped cost model with its weights as an argument, for fit_cost.py. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "plan/cost/short_call.h"
#include "plan/cost/sm90.h"
#include "plan/cost/thin.h"
#include "plan/plan.h"

typedef struct {
    wm_problem problem;
    wm_gathering conv;
    wm_device device;
    wm_plan plan;
} timed_plan;

static timed_plan *plans;
static size_t count, capacity;

/* What stored_sweeps.py passes. */
typedef struct {
    int32_t layout, m, n, k, groups, expected_m, a_type, b_type, d_type, scaling, a_order, b_order, memory_gb_per_s;
    wm_conv conv;
} timed_call;

static wm_format format_of(i32 type, i32 scaling, int in_blocks) {
    if (!wm_is_fp8(type) || scaling != SCALING_BLOCKS)
        return wm_plain_format(type);
    wm_format format = wm_formats[in_blocks];
    format.scale_type = TYPE_FP32;
    return format;
}

/* The array moves as it grows. */
static const wm_problem *problem_of(timed_plan *p) {
    p->problem.conv = p->conv.shape.pass ? &p->conv : NULL;
    return &p->problem;
}

static timed_plan unplanned(const timed_call *c) {
    timed_plan p = {
        .problem = {c->layout, c->m, c->n, c->k, c->groups, .a = format_of(c->a_type, c->scaling, FORMAT_E4M3_1X128),
                    format_of(c->b_type, c->scaling, FORMAT_E4M3_128X128), c->a_order, c->b_order, c->d_type,
                    .d_fits_tma = true, .aligned_results = true, .terms.workspace_bytes = INT64_MAX},
        {c->conv, .fits_im2col = true}};
    p.problem.group_rows = wm_guess_group_rows(&p.problem, c->expected_m);
    if (wm_device_preset("sm_90a", &p.device))
        abort();
    p.device.memory_gb_per_s = c->memory_gb_per_s;
    return p;
}

WM_API bool is_short(const timed_call *c) {
    timed_plan p = unplanned(c);
    return wm_is_short_call(problem_of(&p), &p.device);
}

/* False if the plan cannot run the call. */
WM_API bool add_plan(const timed_call *c, const char *name) {
    timed_plan p = unplanned(c);
    wm_config config;
    if (wm_parse_config(name, &config) || wm_try_config(problem_of(&p), &p.device, &config, &p.plan))
        return false;
    if (count == capacity) {
        timed_plan *grown = realloc(plans, (capacity = 2 * capacity + 1024) * sizeof *plans);
        if (!grown)
            abort();
        plans = grown;
    }
    plans[count++] = p;
    return true;
}

WM_API int trait_count(void) { return CORRECTION_INPUTS; }
WM_API int unit_count(void) { return CORRECTION_UNITS; }

/* As the library does it, with the saved weights and the correction. */
WM_API void estimate_all(double *microseconds) {
    for (size_t i = 0; i < count; i++) {
        timed_plan *p = &plans[i];
        p->plan.config.family->cost(problem_of(p), &p->device, &p->plan);
        microseconds[i] = p->plan.estimated_us;
    }
}

typedef struct {
    wm_cost_weights sm90;
    wm_thin_weights thin;
} all_weights;

static wm_estimate formula_of(timed_plan *p, const all_weights *weights) {
    if (p->plan.config.family->cost == wm_thin_estimate)
        return wm_thin_formula(problem_of(p), &p->device, &weights->thin, &p->plan);
    return wm_sm90_formula(problem_of(p), &p->device, &weights->sm90, &p->plan);
}

WM_API void apply_formula(const all_weights *weights, double *microseconds, float *traits) {
    for (size_t i = 0; i < count; i++) {
        const wm_estimate estimate = formula_of(&plans[i], weights);
        microseconds[i] = estimate.microseconds;
        memcpy(traits + i * CORRECTION_INPUTS, estimate.traits, sizeof estimate.traits);
    }
}
