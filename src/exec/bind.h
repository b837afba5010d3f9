/* From a plan and a call's views to the argument of an SM90 kernel. */
#pragma once
#include "plan/plan.h"

/* `params->gemm` is already set. */
wm_status wm_bind_sm90(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *params);
