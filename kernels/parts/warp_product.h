/* A warp's share of one strip of the portable kernel: from the lines of a stage, through mma, into sums. */
#pragma once
#include "parts/lines.h"
#include "ptx/control.h"
#include "ptx/mma.h"

enum {
    ROW_BLOCKS = FRAME.warp_rows / 16,
    COL_BLOCKS = FRAME.warp_cols / 8,
    B_TYPE = SPEC.b_type,
    PROMOTES = wm_is_fp8(SPEC.b_type),
    A_TYPE = PROMOTES && SPEC.a_type == TYPE_BF16 ? TYPE_E4M3 : SPEC.a_type, /* as it lies in the stage */
};

typedef struct {
    float at[ROW_BLOCKS][COL_BLOCKS][4];
    double wide[ROW_BLOCKS][COL_BLOCKS][4]; /* in their place, for PRODUCT_FP64_MMA */
} warp_sums;

WM_INLINE i32 top_of_warp(void) { return (i32)threadIdx.x / 32 / (SPEC.tile_n / FRAME.warp_cols) * FRAME.warp_rows; }
WM_INLINE i32 left_of_warp(void) { return (i32)threadIdx.x / 32 % (SPEC.tile_n / FRAME.warp_cols) * FRAME.warp_cols; }

/* 32 bytes of K from 16 rows: what mma wants of the upper eight, and of the lower. */
typedef struct {
    uint2 upper, lower;
    double wide[2]; /* in their place, for PRODUCT_FP64_MMA */
} fragment;

WM_CONSTEXPR bool is_transposed(bool of_a) { return of_a ? SPEC.a_transposed : SPEC.b_transposed; }

/* The address of the item so many rows and so much depth from another, if neither sum carries. A lane thus needs one
 * register for all of an operand. A transposed operand lies in squares, whose lines run across K. */
WM_INLINE u32 item_after(u32 address, bool of_a, u32 rows, u32 depth) {
    const u32 lines = is_transposed(of_a) ? rows / STRIP_DEPTH * STRIP_DEPTH + depth : rows;
    return (address ^ (is_transposed(of_a) ? rows % STRIP_DEPTH : depth) * ITEM_BYTES ^ lines % 8 * 16) +
           lines * LINE_BYTES;
}

/* In FP64, mma's rows `number` and `number` + 8 of a block of 16 are this row and the next. So the lanes of a load meet
 * different banks, and those of a store fill whole sectors. */
WM_INLINE i32 fp64_row(bool of_a, i32 number) {
    return is_transposed(of_a) ? number % 2 * 8 + number / 2 * 2 : number % 2 * 4 + (number & 2) + (number & 4) * 2;
}

/* Where in an operand a lane's first load is. mma takes its operands in neighbouring registers, so ldmatrix's four
 * matrices come in one order for a and another for b. */
WM_INLINE u32 start_of_fragments(bool of_a) {
    const i32 lane = lane_index(), first = of_a ? top_of_warp() : left_of_warp();
    if (ITEM_BYTES == 8 || (ITEM_BYTES == 4 && is_transposed(of_a)))
        return item_after(0, of_a, first + (ITEM_BYTES == 8 ? fp64_row(of_a, lane / 4) : lane / 4), lane % 4);
    const i32 lower = (of_a ? lane / 8 : lane / 16) % 2 * 8, later = (of_a ? lane / 16 : lane / 8) % 2 * UNIT_ITEMS;
    return is_transposed(of_a) ? item_after(0, of_a, first + lower, later + lane % 8)
                               : item_after(0, of_a, first + lower + lane % 8, later);
}

WM_INLINE fragment load_fragment(u32 start, bool of_a, i32 block, i32 quarter) {
    const i32 row = block * 16, k = quarter * STRIP_DEPTH / 4;
    if (ITEM_BYTES == 8 && is_transposed(of_a)) {
        const double2 v = shared_load_doubles(item_after(start, of_a, row, k));
        return {.wide = {v.x, v.y}};
    }
    if (ITEM_BYTES == 8)
        return {.wide = {shared_load_double(item_after(start, of_a, row, k)),
                         shared_load_double(item_after(start, of_a, row + 1, k))}};
    uint4 v;
    if (ITEM_BYTES == 4 && is_transposed(of_a)) {
        u32 words[4];
        WM_UNROLL
        for (i32 i = 0; i < 4; i++)
            words[i] =
                shared_load(item_after(start, of_a, row + (of_a ? i % 2 : i / 2) * 8, k + (of_a ? i / 2 : i % 2) * 4));
        v = make_uint4(words[0], words[1], words[2], words[3]);
    } else {
        v = shared_load_matrices(item_after(start, of_a, row, k), is_transposed(of_a));
    }
    if (SPEC.b_type == TYPE_TF32)
        v = make_uint4(wm_to_tf32(v.x), wm_to_tf32(v.y), wm_to_tf32(v.z), wm_to_tf32(v.w));
    return of_a ? fragment{{v.x, v.z}, {v.y, v.w}} : fragment{{v.x, v.y}, {v.z, v.w}};
}

WM_INLINE void multiply_fragments(warp_sums *sums, i32 i, i32 j, fragment a, fragment both) {
    const uint2 b = j % 2 ? both.lower : both.upper;
    if constexpr (PROMOTES)
        mma_fp8_or_widened(A_TYPE, B_TYPE, sums->at[i][j], a.upper, a.lower, b);
    else if constexpr (SPEC.product == PRODUCT_FP64_MMA)
        mma_fp64(sums->wide[i][j], a.wide[0], a.wide[1], both.wide[j % 2]);
    else if constexpr (SPEC.b_type == TYPE_INT8)
        mma_int8(sums->at[i][j], a.upper, a.lower, b);
    else
        mma(B_TYPE, sums->at[i][j], a.upper, a.lower, b);
}

typedef struct {
    fragment a[ROW_BLOCKS], b[COL_BLOCKS / 2];
} fragments;

/* A fragment of FP32 is two of FP64, in which every product is exact. */
WM_INLINE void widen(fragments *held, bool is_later) {
    WM_UNROLL
    for (i32 i = 0; i < ROW_BLOCKS + COL_BLOCKS / 2; i++) {
        fragment *f = i < ROW_BLOCKS ? &held->a[i] : &held->b[i - ROW_BLOCKS];
        f->wide[0] = wm_float(is_later ? f->upper.y : f->upper.x);
        f->wide[1] = wm_float(is_later ? f->lower.y : f->lower.x);
    }
}

/* Loads a quarter of a strip into `held`. If LAGS, it multiplies what was there before, and so waits for no load. One
 * more call, with the quarter STEPS, then only multiplies. */
WM_INLINE void multiply_quarter(uint2 starts, i32 quarter, fragments *held, warp_sums *sums) {
    const fragments earlier = *held, *used = LAGS ? &earlier : held;
    WM_UNROLL
    for (i32 i = 0; quarter < STEPS && i < ROW_BLOCKS; i++)
        held->a[i] = load_fragment(starts.x, true, i, quarter);
    WM_UNROLL
    for (i32 j = 0; j < COL_BLOCKS / 2; j++) {
        if (quarter < STEPS)
            held->b[j] = load_fragment(starts.y, false, j, quarter);
        WM_UNROLL
        for (i32 i = 0; i < 2 * ROW_BLOCKS; i++)
            multiply_fragments(sums, i / 2, 2 * j + i % 2, used->a[i / 2], used->b[j]);
    }
    if (SPEC.b_type == TYPE_FP32 && quarter < STEPS) { /* Only its later half lags. */
        widen(held, false);
        WM_UNROLL
        for (i32 n = 0; n < ROW_BLOCKS * COL_BLOCKS; n++)
            multiply_fragments(sums, n % ROW_BLOCKS, n / ROW_BLOCKS, held->a[n % ROW_BLOCKS],
                               held->b[n / ROW_BLOCKS / 2]);
        widen(held, true);
    }
}

WM_INLINE float scale_in_stage(u32 stage, bool of_a, i32 number, i32 strip) {
    if (SPEC.scaling != SCALING_BLOCKS || (!of_a && SPEC.col_scale_type))
        return 1;
    const u32 word = shared_load(stage + FRAME.scales_at + ((of_a ? 0 : SPEC.tile_m) + number) * 4);
    return (of_a ? SPEC.a_scale_type : SPEC.b_scale_type) == TYPE_INT32 ? wm_from_ue8m0(word, strip & 3)
                                                                        : wm_float(word);
}

/* A warp's columns lie within one block of 128. */
WM_INLINE void promote(u32 stage, i32 strip, const warp_sums *product, warp_sums *sums) {
    enum { DIVISOR = wm_widened_divisor(A_TYPE, B_TYPE) };
    const i32 lane = lane_index();
    float rows[ROW_BLOCKS * 2], cols[COL_BLOCKS * 2];
    WM_UNROLL
    for (i32 i = 0; i < ROW_BLOCKS * 2; i++)
        rows[i] = scale_in_stage(stage, true, top_of_warp() + i * 8 + lane / 4, strip);
    WM_UNROLL
    for (i32 j = 0; j < COL_BLOCKS * 2; j++)
        cols[j] = j && !SPEC.b_scale_per_row
                      ? cols[0]
                      : scale_in_stage(stage, false, left_of_warp() + j / 2 * 8 + lane % 4 * 2 + j % 2, strip);
    WM_UNROLL
    for (i32 n = 0; n < ROW_BLOCKS * COL_BLOCKS * 4; n++) {
        const i32 i = n / 4 / COL_BLOCKS, j = n / 4 % COL_BLOCKS;
        float *sum = &sums->at[i][j][n % 4];
        *sum = fmaf(product->at[i][j][n % 4] * (float)DIVISOR, rows[i * 2 + n / 2 % 2] * cols[j * 2 + n % 2], *sum);
    }
}
