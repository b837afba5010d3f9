/* What the tall and skinny families share. They take block-scaled FP8 that TMA can load. */
#pragma once
#include "families/parts/pipeline.h"

#define WM_SCALED_FORMATS (WM_FP8_128_FORMATS | WM_CHANNEL_FORMATS | WM_FINE_FORMATS | WM_FORMAT(BF16))

const char *wm_scaled_declines(const wm_problem *problem, const wm_device *device);

/* Completes a plan, which also gates if the problem and its tile allow. */
const char *wm_complete_scaled(const wm_problem *problem, const wm_device *device, wm_plan *plan);

void wm_cost_scaled(const wm_problem *problem, const wm_device *device, wm_plan *plan);
