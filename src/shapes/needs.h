/* What a shape runs at one size: GEMMs, for which the planner chooses, and kernels for which there is no choice. */
#pragma once
#include "ops/moe.h"
#include "shapes/shape.h"

typedef struct {
    wm_problem gemms[2];
    wm_spec fixed[WM_MOST_MOE_KERNELS];
    size_t gemm_count, fixed_count;
} wm_needs;

wm_status wm_needs_of_shape(const wm_shape *shape, int64_t m, const wm_device *device, wm_needs *needs);
