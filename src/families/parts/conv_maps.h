/* The tensor maps of a convolution. */
#pragma once
#include "plan/family.h"

/* A plain matrix with a row for each pixel of x, or else of y. False if the view's pixels are not evenly spaced. */
bool wm_pixels_as_rows(const wm_view *image, const wm_conv *c, bool is_x, wm_view *matrix);

/* A stack of matrices [K, C], one for each tap. False if the view's taps are not evenly spaced. */
bool wm_taps_as_groups(const wm_view *filters, const wm_conv *c, wm_view *stack);

/* For the broad kernel. All of `params` but the maps and what goes with them is already set. */
wm_status wm_map_conv(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *params);

/* An image or filters with their first and last dimensions swapped. */
wm_view wm_turned(wm_view view);

/* The one stride that goes through several dimensions, given from the innermost; or -1 if there is none. */
i64 wm_joint_stride(const i64 *strides, const i32 *sizes, int count);
