/* The second GEMM with the combine inside it, for many narrow experts on Hopper. */
#pragma once
#include "ops/moe/steps.h"

/* The room that it needs for its results, or 0 if the layer is to do without it. */
i64 wm_room_to_combine(const wm_layer_steps *l);

/* For a layer that does without it, so that the workspace does not fall where the tokens become too many. */
void wm_keep_room_for_lists(const wm_layer_steps *l);

/* `hidden` has the gated rows, in that format. `results` has that room. */
wm_status wm_add_combining_gemm(const wm_layer_steps *l, const wm_dispatch_params *dispatch, const wm_row_copy *hidden,
                                wm_format format, void *results);
