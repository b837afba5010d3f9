/* What the shrink and expand families share. They are for a thin side, and run on every GPU from Ampere on. */
#pragma once
#include "families/parts/tiled.h"
#include "plan/cost/thin.h"

enum { WIDEST_THIN = 64 };

WM_CONFIG(wm_thin_config, warps, rows, depth);

const char *wm_thin_declines(const wm_problem *problem, bool shrinks);

/* Makes the choices that both have, with `depth` as the usual one. Returns NULL, or what is wrong. */
const char *wm_start_thin(wm_thin_config *config, i32 depth);

const char *wm_complete_thin(const wm_problem *problem, const wm_device *device, bool shrinks, wm_plan *plan);
