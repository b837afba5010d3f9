/* Describes copies for the kernel that makes them. */
#pragma once
#include "plan/family.h"
#include "shared/repack.h"

/* A tensor as [group, scan, row, column]. */
typedef struct {
    wm_view view;
    i32 sizes[4];
} wm_array;

/* Whether it has elements that are adjacent, as that which is copied to must. */
bool wm_has_lines(const wm_array *array);

/* The most bytes along one dimension; and of a whole copy that pads, or that does not. They keep counts below 2^31. */
static const double LONGEST_LINE = 0x1p30, LARGEST_PADDED_COPY = 0x1p34, LARGEST_COPY = 0x1p31;

/* Appends a copy that is not empty. `pitch` is 0; or the columns of `to` are its lines, and are padded with less
 * than LINE_BYTES of zeros to so many. */
void wm_add_copy(const wm_array *from, const wm_view *to, i64 pitch, wm_repack_params *p);

wm_spec wm_repack_spec(i32 element_bytes);
