/* The plans of the families with a pipeline, and how long one takes on Hopper. */
#pragma once
#include "plan/cost/correction.h"
#include "plan/family.h"
#include "shared/sm90_frame.h"

WM_CONFIG(wm_pipeline_config, room, resident, stages, staging, box, prefetch, evict, ahead, pace, idle);

static inline wm_pipeline_config *wm_pipeline_config_of(const wm_plan *plan) {
    return (wm_pipeline_config *)&plan->config;
}
static inline wm_pipeline_spec *wm_pipeline_spec_of(const wm_plan *plan) {
    return (wm_pipeline_spec *)plan->spec.values;
}

/* Whether it has the main loop for any type, whose sums stay in the tensor cores. */
static inline bool wm_is_broad(const wm_pipeline_spec *spec) { return spec->tiles_have_depth && !spec->uses_tmem; }

typedef struct {
#define WEIGHT(name, ...) double name;
#include "plan/cost/fitted/sm90_weights.h"
#undef WEIGHT
} wm_cost_weights;

/* By the formula alone. The problem is not empty. */
wm_estimate wm_sm90_formula(const wm_problem *problem, const wm_device *device, const wm_cost_weights *weights,
                            const wm_plan *plan);

/* Sets the plan's estimated_us and reason. */
void wm_sm90_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan);
