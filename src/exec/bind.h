/* From a plan and a call's views to the argument of an SM90 kernel. */
#pragma once
#include "driver/driver.h"
#include "plan/plan.h"

/* `params->gemm` is already set. */
wm_status wm_bind_sm90(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *params);

/* `end_map` may be NULL. It gets a box of only the rows that are left after the last whole one. */
wm_status wm_map_with_end(const wm_view *view, wm_map_shape shape, wm_tensor_map *map, wm_tensor_map *end_map);

wm_status wm_map_results(const wm_view *d, i32 groups, const wm_problem *problem, const wm_plan *plan,
                         wm_sm90_params *params);
