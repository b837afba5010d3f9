/* How long a shrink or expand plan takes. */
#pragma once
#include "plan/cost/correction.h"
#include "plan/family.h"
#include "shared/thin_frame.h"

typedef struct {
#define WEIGHT(name, ...) double name;
#include "plan/cost/fitted/thin_weights.h"
#undef WEIGHT
} wm_thin_weights;

/* By the formula alone. The problem is not empty. */
wm_estimate wm_thin_formula(const wm_problem *problem, const wm_device *device, const wm_thin_weights *weights,
                            const wm_plan *plan);

/* Sets the plan's estimated_us and reason. */
void wm_thin_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan);
