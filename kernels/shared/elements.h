/* What each operation does to one element, for the code that takes any input: the general kernels and the CPU. */
#pragma once
#include "shared/params.h"

/* The scale of the block of a that starts at column k. If a is BF16, it is found here. */
WM_INLINE float wm_a_scale(const wm_gemm_params *p, i32 group, i32 row, i32 k) {
    if (p->a_scale.type)
        return wm_get_scale(&p->a_scale, group, row, k / SCALE_BLOCK);
    float peak = 0;
    for (i32 i = k; i < wm_min(p->k, k + SCALE_BLOCK); i++)
        peak = fmaxf(peak, fabsf(wm_get(&p->a, group, row, i)));
    return wm_block_scale(peak, TYPE_E4M3, false);
}

/* An element of a as FP8 holds it. */
WM_INLINE float wm_a_value(const wm_gemm_params *p, i32 group, i32 row, i32 k, float scale) {
    const float x = wm_get(&p->a, group, row, k);
    return p->a_scale.type ? x : wm_from_fp8(wm_to_fp8(x * (1.0F / scale), 0, TYPE_E4M3), TYPE_E4M3);
}

WM_INLINE void wm_finish(const wm_gemm_params *p, i32 group, i32 row, i32 col, float sum) {
    wm_set(&p->d, group, row, col, wm_add_extras(p, p->c.type, p->bias.type, group, row, col, sum));
}

/* The part of a tensor that one scale of the quantiser, or one thread block, covers. */
typedef struct {
    i32 group, row, col, rows, cols;
} wm_patch;

WM_INLINE i64 wm_count_patches(const wm_quantize_params *p, i32 rows, i32 cols) {
    return (i64)p->groups * wm_ceil_div(p->rows, rows) * wm_ceil_div(p->cols, cols);
}

WM_INLINE wm_patch wm_patch_at(const wm_quantize_params *p, i32 rows, i32 cols, i64 number) {
    const i32 across = wm_ceil_div(p->cols, cols), down = wm_ceil_div(p->rows, rows);
    wm_patch patch = {(i32)(number / across / down), (i32)(number / across % down) * rows,
                      (i32)(number % across) * cols, 0, 0};
    patch.rows = wm_min(rows, p->rows - patch.row);
    patch.cols = wm_min(cols, p->cols - patch.col);
    return patch;
}

/* Writes one element of p->to. Rows are numbered fastest, since converted scales are usually column-major. */
WM_INLINE void wm_convert_scale(const wm_convert_params *p, i64 number) {
    const i32 row = (i32)(number % p->rows), col = (i32)(number / p->rows % p->cols);
    const i32 group = (i32)(number / p->rows / p->cols);
    u32 word = 0;
    if (p->from.type == p->to.type) {
        word = ((const u32 *)p->from.data)[wm_offset(&p->from, group, row, col)];
    } else if (p->to.type == TYPE_FP32) {
        word = wm_bits(wm_get_scale(&p->from, group, row, col));
    } else {
        for (i32 i = 0; i < wm_min(4, p->blocks - col * 4); i++) {
            const u32 exponent = wm_to_ue8m0(wm_get_scale(&p->from, group, row, col * 4 + i));
            if (exponent == UE8M0_NAN)
                wm_report(p->status, BAD_SCALE);
            word |= exponent << 8 * i;
        }
    }
    ((u32 *)p->to.data)[wm_offset(&p->to, group, row, col)] = word;
}

/* Rows that a thread block of the quantiser takes at once, when its blocks are 128 wide or high. */
WM_CONSTEXPR i32 wm_quantize_patch_rows(i32 block_rows) { return block_rows == 1 ? 32 : SCALE_BLOCK; }
