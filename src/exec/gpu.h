/* What the library keeps for each GPU: its description, its tuning file, its loaded kernels and its recent plans. */
#pragma once
#include "base/files.h"
#include "driver/driver.h"
#include "plan/plan.h"
#include "plan/tuning.h"

/* A GPU as the planner sees it. It may be only an architecture's preset. */
typedef struct {
    wm_device device;
    wm_tuning tuning;
} wm_target;

typedef struct wm_gpu wm_gpu;

/* Sets the GPU up on first use. It then lasts as long as the process. */
wm_status wm_gpu_get(int index, wm_gpu **gpu);
const wm_target *wm_gpu_target(const wm_gpu *gpu);

/* Compiles and loads the kernel on first use. */
wm_status wm_gpu_kernel(wm_gpu *gpu, const wm_spec *spec, wm_kernel **kernel);

/* The forced config if its kernel is not CHOOSE; else the tuned one if it fits; else the planner's. */
wm_status wm_target_plan(const wm_target *target, const wm_problem *problem, const wm_config *forced, wm_plan *plan,
                         bool *is_tuned);

/* wm_target_plan and wm_gpu_kernel behind a cache. A hit allocates nothing and formats nothing.
 * `kernel` may be NULL, and then nothing is compiled. */
wm_status wm_gpu_plan(wm_gpu *gpu, const wm_problem *problem, const wm_config *forced, wm_plan *plan,
                      wm_kernel **kernel);
