/* What each operation does to one element, for the code that takes any input: the general kernels and the CPU. */
#pragma once
#include "shared/params.h"

WM_INLINE bool wm_quantizes_a(const wm_gemm_params *p) { return p->scaling == SCALING_BLOCKS && !p->a_scale.type; }

/* The scale of the block of a that starts at column k. If a is BF16, it is found here. */
WM_INLINE float wm_a_scale(const wm_gemm_params *p, i32 group, i32 row, i32 k) {
    if (!wm_quantizes_a(p))
        return p->scaling == SCALING_BLOCKS ? wm_get_scale(&p->a_scale, group, row, k / SCALE_BLOCK) : 1;
    float peak = 0;
    for (i32 i = k; i < wm_min(p->schedule.k, k + SCALE_BLOCK); i++)
        peak = fmaxf(peak, fabsf(wm_get(&p->a, group, row, i)));
    return wm_block_scale(peak, TYPE_E4M3, false);
}

WM_INLINE float wm_b_scale(const wm_gemm_params *p, i32 group, i32 col, i32 k) {
    return p->scaling == SCALING_BLOCKS ? wm_get_scale(&p->b_scale, group, col >> p->b_scale_shift, k / SCALE_BLOCK)
                                        : 1;
}

/* An element of a as it is multiplied. */
WM_INLINE float wm_a_value(const wm_gemm_params *p, i32 group, i32 row, i32 k, float scale) {
    const float x = wm_get(&p->a, group, row, k);
    return wm_quantizes_a(p) ? wm_from_fp8(wm_to_fp8(x * (1.0F / scale), 0, TYPE_E4M3), TYPE_E4M3) : x;
}

/* Each keeps a NaN. kernels/parts/results.h has the FP32 forms. */
WM_INLINE double wm_activate(double x, i32 activation, double slope) {
    switch (activation) {
    case ACT_RELU:
        return x < 0 ? 0 : x;
    case ACT_LEAKY_RELU:
        return x < 0 ? x * slope : x;
    case ACT_GELU:
        return 0.5 * x * (1 + erf(x * 0.70710678118654752));
    case ACT_SILU:
    case ACT_SIGMOID:
        return (activation == ACT_SILU ? x : 1) / (1 + exp(-x));
    case ACT_TANH:
        return tanh(x);
    case ACT_HARDSWISH:
        return x * fmin(fmax(x + 3, 0.0), 6.0) / 6;
    default:
        return x;
    }
}

/* An element of a convolution's a or b. */
WM_INLINE double wm_gathered(const wm_gemm_params *p, bool of_a, wm_spot row, wm_spot depth) {
    const wm_conv *c = &p->conv.shape;
    return wm_is_inside(c, c->pass, of_a, row, depth) ? wm_load_wide(of_a ? &p->a : &p->b, row.offset + depth.offset)
                                                      : 0;
}

/* From a finished sum to the value of d. */
WM_INLINE double wm_result_of(const wm_gemm_params *p, wm_place at, double sum) {
    sum *= wm_alpha_of(p, p->scaling);
    if (p->bias.type)
        sum += wm_get_wide(&p->bias, at.group, 0, at.col);
    if (p->c.type)
        sum = fma(p->beta, wm_load_wide(&p->c, wm_offset_of(&p->c, at)), sum);
    return wm_activate(sum, p->activation, p->slope);
}

WM_INLINE void wm_finish(const wm_gemm_params *p, i32 group, i32 row, i32 col, double sum) {
    const wm_place in_matrix = {group, row, col, 1, 0},
                   at = wm_place_in_tensor(&p->conv, p->conv.shape.pass, in_matrix);
    if (at.valid > 0)
        wm_store_wide(&p->d, wm_offset_of(&p->d, at), wm_result_of(p, at, sum));
}

/* Writes an element of an INT32 or INT64 vector. */
WM_INLINE void wm_set_index(const wm_view *view, i32 i, i64 value) {
    if (view->type == TYPE_INT64)
        ((i64 *)view->data)[i * view->col_stride] = value;
    else
        ((i32 *)view->data)[i * view->col_stride] = (i32)value;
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

/* The factor on a block of x that is being requantised. */
WM_INLINE float wm_given_scale(const wm_quantize_params *p, wm_patch block) {
    return p->x_scale.type ? wm_get(&p->x_scale, block.group, block.row / p->block_rows, block.col / p->block_cols) : 1;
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
