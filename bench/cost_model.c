/* The shipped cost model with its weights as an argument, for fit_cost.py. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "plan/sm90_cost.h"
#include "shared/numbers.h"

typedef struct {
    wm_problem problem;
    wm_device device;
    wm_plan plan;
} timed_plan;

static timed_plan *plans;
static size_t count, capacity;

/* `sizes` has the layout, m, n, k, groups, expected_m, whether a is BF16, and the card's GB/s. False if the plan
 * is not a candidate. */
WM_API bool add_plan(const int32_t *sizes, const char *name) {
    timed_plan p = {.problem = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], 0,
                                .a_type = sizes[6] ? TYPE_BF16 : TYPE_E4M3, TYPE_E4M3, TYPE_BF16, .d_fits_tma = true}};
    wm_config config;
    p.problem.group_rows = wm_guess_group_rows(&p.problem, sizes[5]);
    if (wm_device_preset("sm_90a", &p.device) || wm_parse_config(name, &config) ||
        wm_plan_config(&p.problem, &p.device, &config, &p.plan))
        return false;
    p.device.memory_gb_per_s = sizes[7];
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
        wm_sm90_estimate(&plans[i].problem, &plans[i].device, &plans[i].plan);
        microseconds[i] = plans[i].plan.estimated_us;
    }
}

WM_API void apply_formula(const wm_cost_weights *weights, double *microseconds, float *traits) {
    for (size_t i = 0; i < count; i++) {
        const wm_estimate estimate = wm_sm90_formula(&plans[i].problem, &plans[i].device, weights, &plans[i].plan);
        microseconds[i] = estimate.microseconds;
        memcpy(traits + i * CORRECTION_INPUTS, estimate.traits, sizeof estimate.traits);
    }
}
