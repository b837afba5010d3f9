/* From a plan and a step's views to the argument of a kernel with a pipeline. */
#pragma once
#include "driver/driver.h"
#include "plan/family.h"

wm_status wm_bind_pipeline(const wm_step *step, const wm_plan *plan, i32 launch, void *argument);

/* `end_map` may be NULL. It gets a box of only the rows that are left after the last whole one. */
wm_status wm_map_with_end(const wm_view *view, wm_map_shape shape, wm_tensor_map *map, wm_tensor_map *end_map);

/* For lines that run across K. `end_map` may be NULL. It gets a box of only the vectors that hold what is left of
 * `items` after the last whole one. */
wm_status wm_map_across(const wm_view *view, wm_map_shape shape, i32 items, wm_tensor_map *map, wm_tensor_map *end_map);

wm_status wm_map_results(const wm_view *d, i32 groups, const wm_problem *problem, const wm_plan *plan,
                         wm_sm90_params *params);
