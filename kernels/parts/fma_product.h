/* A warp's share of one strip of the portable kernel, in FP32 with no tensor cores. Each lane has a tile of its own. */
#pragma once
#include "parts/warp_product.h"

enum { LANE_ROWS = FRAME.warp_rows / 8, LANE_COLS = FRAME.warp_cols / 4, FMA_DEPTH = 4 };

/* The row of the tile's a or b that is a lane's `number`th. Neighbouring lanes share rows of a, and those two apart
 * rows of b, which halves the cycles of a load. */
WM_INLINE i32 row_of_lane(bool of_a, i32 number) {
    const i32 lane = lane_index(), place = of_a ? lane / 2 % 8 : lane % 2 + lane / 16 * 2;
    const i32 run = is_transposed(of_a) ? wm_min(4, of_a ? LANE_ROWS : LANE_COLS) : 1;
    return (of_a ? top_of_warp() : left_of_warp()) + (number / run * (of_a ? 8 : 4) + place) * run + number % run;
}

WM_INLINE float *sum_of_lane(warp_sums *sums, i32 row, i32 col) {
    const i32 number = row * LANE_COLS + col;
    return &sums->at[number / 4 / COL_BLOCKS][number / 4 % COL_BLOCKS][number % 4];
}

WM_INLINE void load_fma_operand(u32 start, bool of_a, i32 step, float (*to)[FMA_DEPTH]) {
    const i32 rows = of_a ? LANE_ROWS : LANE_COLS, lanes = of_a ? 8 : 4;
    WM_UNROLL
    for (i32 i = 0; !is_transposed(of_a) && i < rows; i++)
        shared_load_floats(item_after(start, of_a, i * lanes, step * FMA_DEPTH), to[i]);
    WM_UNROLL
    for (i32 n = 0; is_transposed(of_a) && n < wm_ceil_div(rows, 4) * FMA_DEPTH; n++) {
        const i32 i = n / FMA_DEPTH * 4, j = n % FMA_DEPTH;
        const u32 from = item_after(start, of_a, i * lanes, step * FMA_DEPTH + j);
        if (rows == 2) {
            const uint2 v = shared_load_2(from);
            to[0][j] = wm_float(v.x), to[1][j] = wm_float(v.y);
        } else {
            const uint4 v = shared_load_4(from);
            to[i][j] = wm_float(v.x), to[i + 1][j] = wm_float(v.y);
            to[i + 2][j] = wm_float(v.z), to[i + 3][j] = wm_float(v.w);
        }
    }
}

WM_INLINE void multiply_eighth(uint2 starts, i32 step, warp_sums *sums) {
    float a[LANE_ROWS][FMA_DEPTH], b[LANE_COLS][FMA_DEPTH];
    load_fma_operand(starts.x, true, step, a);
    load_fma_operand(starts.y, false, step, b);
    WM_UNROLL
    for (i32 n = 0; n < FMA_DEPTH * LANE_ROWS; n++) {
        const i32 k = n / LANE_ROWS, i = n % LANE_ROWS;
        WM_UNROLL
        for (i32 across = 0; across < LANE_COLS; across++) {
            const i32 j = i % 2 ? LANE_COLS - 1 - across : across; /* so that each FMA reuses an operand */
            *sum_of_lane(sums, i, j) = fmaf(a[i][k], b[j][k], *sum_of_lane(sums, i, j));
        }
    }
}
