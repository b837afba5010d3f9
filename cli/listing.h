/* What several commands show of a problem. */
#pragma once
#include "ops/call.h"
#include "shapes/shape.h"

/* Such as "fp8-masked M=64 N=4096 K=7168 G=8", with no newline. */
void print_problem(const wm_shape *shape, int64_t m);

/* All plans for a call, the chosen one first. The caller frees *plans. */
wm_status list_plans(const wm_call *call, const char *arch, wm_plan_info **plans, size_t *count);
