/* What the library keeps for each GPU: its description, its tuning file, its loaded kernels and its recent plans. */
#pragma once
#include "base/files.h"
#include "driver/driver.h"
#include "exec/target.h"

typedef struct wm_gpu wm_gpu;

/* Sets the GPU up on first use. It then lasts as long as the process. */
wm_status wm_gpu_get(int index, wm_gpu **gpu);
const wm_target *wm_gpu_target(const wm_gpu *gpu);

/* The usual card of `arch`; or if that is NULL, a copy of the target of GPU `index`. */
wm_status wm_find_target(const char *arch, int index, wm_target *target);

/* Compiles and loads the kernel on first use. */
wm_status wm_gpu_kernel(wm_gpu *gpu, const wm_spec *spec, wm_kernel **kernel);

/* Makes sure that it is in a bundle or the disk cache, and loads nothing. `info` may be NULL. */
wm_status wm_store_kernel(const wm_spec *spec, int arch, wm_kernel_info *info);

/* wm_target_plan and wm_gpu_kernel behind a cache. A hit allocates nothing and formats nothing.
 * `kernel` may be NULL, and then nothing is compiled. */
wm_status wm_gpu_plan(wm_gpu *gpu, const wm_problem *problem, const wm_config *forced, wm_plan *plan,
                      wm_kernel **kernel);
