/* All that a plan depends on, apart from the device. Only 32-bit fields, so that it can be hashed and compared whole.
 */
#pragma once
#include "shared/schedule.h"

enum { OPERANDS_FIT_TMA, A_UNFIT_FOR_TMA, B_UNFIT_FOR_TMA };

typedef struct {
    i32 layout, m, n, k, groups; /* for LAYOUT_MASKED, m is a group's capacity */
    i32 group_rows;              /* the best guess at a group's valid rows; m for LAYOUT_DENSE */
    i32 may_be_padding;          /* 1 if that guess comes only from the size of a buffer that may be mostly padding */
    i32 a_type, b_type, d_type, c_type, bias_type, a_scale_type, b_scale_type, index_type;
    i32 b_scale_per_row;
    i32 operands;   /* OPERANDS_FIT_TMA, ... */
    i32 d_fits_tma; /* also says that N is a multiple of 8 */
    i32 sm_budget;  /* 0 for all */
    i32 batch_invariant, constant_weights;
} wm_problem;

/* The value for group_rows, from the layout, m, groups and the caller's hint, which is 0 if there is none. */
static inline i32 wm_guess_group_rows(const wm_problem *p, i64 expected_m) {
    if (p->layout != LAYOUT_DENSE && expected_m)
        return expected_m < p->m ? (i32)expected_m : p->m;
    if (p->layout == LAYOUT_DENSE || p->layout == LAYOUT_MASKED)
        return p->m;
    const i32 share = wm_ceil_div(p->m, wm_max(1, p->groups));
    /* A group's last id block is half padding on average. */
    return p->layout == LAYOUT_CONTIGUOUS ? wm_min(p->m, wm_max(share, ID_BLOCK_ROWS) - ID_BLOCK_ROWS / 2) : share;
}
