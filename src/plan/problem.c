#include "plan/problem.h"

i32 wm_guess_group_rows(const wm_problem *p, i64 expected_m) {
    const bool shares_rows = p->layout == LAYOUT_CONTIGUOUS || wm_has_segments(p->layout);
    if (expected_m && (shares_rows || p->layout == LAYOUT_MASKED))
        return expected_m < p->m ? (i32)expected_m : p->m;
    if (!shares_rows)
        return p->m;
    const i32 share = wm_ceil_div(p->m, wm_max(1, p->groups));
    /* A group's last id block is half padding on average. */
    return p->layout == LAYOUT_CONTIGUOUS ? wm_min(p->m, wm_max(share, ID_BLOCK_ROWS) - ID_BLOCK_ROWS / 2) : share;
}

i32 wm_group_depth(const wm_problem *p) {
    if (wm_pass_of(p) == PASS_DGRAD) {
        const wm_axis down = p->conv->shape.axes[DOWN], across = p->conv->shape.axes[ACROSS];
        return (i32)ceil((double)down.taps * across.taps * p->conv->shape.pitch /
                         ((double)down.stride * across.stride));
    }
    return wm_groups_k(p->layout) || p->layout == LAYOUT_K_SHARES ? wm_ceil_div(p->k, wm_max(1, p->groups)) : p->k;
}

/* Up to 16384 rows, this changes the number of no tile that the planner would offer. Past that, it adds under 2%. So it
 * does to a mean over groups, since any part of a tile then counts. */
static i32 round_rows(i32 rows, bool is_mean) {
    const i32 unit = rows <= 128               ? 1
                     : rows > 16384 || is_mean ? 1 << (25 - __builtin_clz((u32)rows - 1))
                     : rows <= 1024            ? 16
                                               : SLAB_ROWS;
    return rows > 1 << 30 ? rows : wm_round_up(rows, unit);
}

wm_problem wm_class_of(const wm_problem *p) {
    wm_problem class = *p;
    if (!p->conv && !p->routed.tokens) {
        class.m = round_rows(p->m, false);
        class.group_rows = round_rows(p->group_rows, !wm_rows_are_known(p));
    }
    return class;
}

i64 wm_most_tiles(const wm_problem *p, i32 tile_m, i32 tile_n) {
    if (p->layout == LAYOUT_TABLE)
        return INT32_MAX;
    const i64 down = wm_ceil_div(p->m, p->layout == LAYOUT_CONTIGUOUS ? ID_BLOCK_ROWS : tile_m);
    const i64 tile_rows = wm_stacks_outputs(p->layout) ? down * p->groups
                          : wm_has_segments(p->layout) ? down + wm_min(p->groups, p->m)
                                                       : down;
    return tile_rows * wm_ceil_div(p->n, tile_n);
}

double wm_repeats(const wm_problem *p, bool of_a) {
    const i32 pass = wm_pass_of(p);
    if (!pass || of_a == (pass == PASS_WGRAD))
        return 1;
    const wm_axis down = p->conv->shape.axes[DOWN], across = p->conv->shape.axes[ACROSS];
    return fmax(1, (double)down.taps * across.taps / (pass == PASS_DGRAD ? 1 : (double)down.stride * across.stride));
}

double wm_least_bytes(const wm_problem *p) {
    const double rows = (double)p->groups * p->group_rows, depth = wm_group_depth(p);
    return wm_bytes_of(p->a, rows * depth) / wm_repeats(p, true) +
           wm_bytes_of(p->b, (double)p->groups * p->n * depth) / wm_repeats(p, false) +
           rows * p->n * wm_type_bytes(p->d_type);
}
