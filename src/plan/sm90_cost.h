/* How long an SM90 plan takes. */
#pragma once
#include "plan/correction.h"
#include "plan/plan.h"

typedef struct {
#define WEIGHT(name, scaled, broad, conv, meaning) double name;
#include "plan/sm90_weights.h"
#undef WEIGHT
} wm_cost_weights;

/* By the formula alone. The problem is not empty. */
wm_estimate wm_sm90_formula(const wm_problem *problem, const wm_device *device, const wm_cost_weights *weights,
                            const wm_plan *plan);

/* Sets the plan's estimated_us and reason. */
void wm_sm90_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan);
