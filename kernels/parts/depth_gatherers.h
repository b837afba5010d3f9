/* The role that replaces TMA for a transposed operand whose places in K are named by an index, as the tokens are in a
 * gradient of weights. A strip is then 64 rows from anywhere, and each row gives a line to every square of the tile. */
#pragma once
#include "parts/tma_loader.h"

enum {
    LINE_STEP = 32 / 8 * 2, /* Eight lanes share a line, and two warps share a strip. */
    LANE_LINES = SQUARE / LINE_STEP,
    GATHERED_SQUARES = wm_ceil_div(GATHERS_B ? TILE_N : TILE_M, SQUARE),
};

/* Or -1 for a line of zeros. Those come first in a group's last strip, as they do in the operand that TMA loads. */
WM_INLINE i32 source_of_line(const i32 *sources, i32 depth_left, i32 line) {
    line += wm_min(0, depth_left - SQUARE);
    return line >= 0 ? sources[line] : -1;
}

/* The operand has whole squares, and under 4 GiB between its rows. Each lane reads one index, a strip ahead. */
WM_INLINE void gather_depth(const block *b, i32 gatherer) {
    const wm_gemm_params *g = &b->p->gemm;
    const wm_view *view = GATHERS_B ? &g->b : &g->a;
    const i32 own_line = gatherer * 4 + lane_index() / 8, own_unit = lane_index() % 8,
              listed_line = own_line + own_unit * LINE_STEP;
    wait_for_previous_kernel();
    ring r = {0, 0};
    for (u32 turn = 0;; turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const i32 cols = uniform(GATHERS_B ? g->schedule.n - tile.col : tile.rows);
        const char *first = (const char *)view->data + (i64)(GATHERS_B ? tile.col : tile.row) * 2 + own_unit * 16;
        const i32 *sources = g->a_rows + uniform(tile.first_k);
        i32 depth_left = uniform(tile.depth), source = source_of_line(sources, depth_left, listed_line);
        WM_ROLLED
        for (; depth_left > 0; r = ring_next(b, r)) {
            const char *from[LANE_LINES];
            WM_UNROLL
            for (i32 i = 0; i < LANE_LINES; i++)
                from[i] = first + (u64)(u32)__shfl_sync(~0U, wm_max(0, source), i, 8) * (u32)(view->col_stride * 2);
            const i32 zeros = SQUARE - depth_left - own_line;
            source = source_of_line(sources += SQUARE, depth_left -= SQUARE, listed_line);
            ring_wait_empty(b, r);
            const u32 to = ring_operands(b, r) + (GATHERS_B ? A_BYTES : 0) + unit_offset(own_line, own_unit);
            WM_UNROLL
            for (i32 square = 0; square < GATHERED_SQUARES && square * SQUARE < cols; square++) {
                WM_UNROLL
                for (i32 i = 0; i < LANE_LINES; i++)
                    line_load_or_zero(to + (square * SQUARE + i * LINE_STEP) * LINE_BYTES,
                                      from[i] + square * LINE_BYTES, i * LINE_STEP >= zeros);
            }
            word_loads_hold_if(true, ring_full(b, r));
            arrive_as_warp(ring_full(b, r), true); /* Every hold is in place before the phase could end. */
        }
        queue_release(b, turn, lane_index() == 0);
    }
    word_loads_finish();
}
