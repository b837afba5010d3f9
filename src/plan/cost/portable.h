/* How long a portable plan takes. */
#pragma once
#include "plan/family.h"
#include "shared/portable_frame.h"

/* Whether its tensor cores multiply FP64 as fast as it multiplies FP32 without them. */
bool wm_has_fast_fp64(const wm_device *device);

/* Sets the plan's estimated_us and reason. `resident` blocks fit one SM. */
void wm_portable_estimate(const wm_problem *problem, const wm_device *device, i32 resident, wm_plan *plan);
double wm_portable_likely_tiles(const wm_problem *p, const wm_config *c);

/* Of a streamed tile in FP32 or FP64. One more would take longer to add than it saves. */
i32 wm_portable_most_parts(const wm_problem *p, const wm_device *device, const wm_portable_spec *spec);
