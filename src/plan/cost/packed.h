/* The time of the kernel for packed weights. */
#pragma once
#include "plan/family.h"
#include "shared/packed_frame.h"

/* Sets the estimate and the reason of a complete plan. */
void wm_packed_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan);
