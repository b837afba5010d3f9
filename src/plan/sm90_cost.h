/* How long an SM90 plan takes. */
#pragma once
#include "plan/plan.h"

typedef struct {
#define WEIGHT(name, value, meaning) double name;
#include "plan/sm90_weights.h"
#undef WEIGHT
} wm_cost_weights;

extern const wm_cost_weights wm_fitted_weights;

/* Sets the plan's estimated_us and reason. */
void wm_sm90_estimate(const wm_problem *problem, const wm_device *device, const wm_cost_weights *weights,
                      wm_plan *plan);
