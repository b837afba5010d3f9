/* The shipped cost model with its weights as an argument, for fit_cost.py. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "plan/sm90_cost.h"
#include "plan/thin_cost.h"

typedef struct {
    wm_problem problem;
    wm_device device;
    wm_plan plan;
} timed_plan;

static timed_plan *plans;
static size_t count, capacity;

/* What stored_sweeps.py passes. */
typedef struct {
    int32_t layout, m, n, k, groups, expected_m, a_type, b_type, d_type, scaling, a_form, b_form, memory_gb_per_s;
    wm_conv conv;
} timed_call;

/* False if the plan cannot run the call. */
WM_API bool add_plan(const timed_call *c, const char *name) {
    timed_plan p = {.problem = {c->layout, c->m, c->n, c->k, c->groups, .a_type = c->a_type, c->b_type, c->d_type,
                                .scaling = c->scaling, .a_form = c->a_form, c->b_form, .d_fits_tma = true,
                                .aligned_results = true, .has_workspace = true, .conv = c->conv, .fits_im2col = true}};
    wm_config config;
    p.problem.group_rows = wm_guess_group_rows(&p.problem, c->expected_m);
    if (wm_device_preset("sm_90a", &p.device) || wm_parse_config(name, &config) ||
        wm_plan_config(&p.problem, &p.device, &config, &p.plan))
        return false;
    p.device.memory_gb_per_s = c->memory_gb_per_s;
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
        (wm_is_pipelined(p->plan.config.kernel) ? wm_sm90_estimate : wm_thin_estimate)(&p->problem, &p->device,
                                                                                       &p->plan);
        microseconds[i] = p->plan.estimated_us;
    }
}

typedef struct {
    wm_cost_weights sm90;
    wm_thin_weights thin;
} all_weights;

WM_API void apply_formula(const all_weights *weights, double *microseconds, float *traits) {
    for (size_t i = 0; i < count; i++) {
        const timed_plan *p = &plans[i];
        const wm_estimate estimate = wm_is_pipelined(p->plan.config.kernel)
                                         ? wm_sm90_formula(&p->problem, &p->device, &weights->sm90, &p->plan)
                                         : wm_thin_formula(&p->problem, &p->device, &weights->thin, &p->plan);
        microseconds[i] = estimate.microseconds;
        memcpy(traits + i * CORRECTION_INPUTS, estimate.traits, sizeof estimate.traits);
    }
}
