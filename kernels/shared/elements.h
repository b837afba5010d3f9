/* What a GEMM does to one element, for the code that takes any format: the general kernel and the CPU. */
#pragma once
#include "shared/packed.h"
#include "shared/params.h"

WM_INLINE bool wm_quantizes_a(const wm_gemm_params *p) { return p->scaling == SCALING_BLOCKS && !p->a_scale.type; }

/* Such rows are shuffled, and each has one scale. */
WM_INLINE bool wm_is_fp8_beside_packed(const wm_gemm_params *p) { return wm_is_packed(p->b.type) && p->a_scale.type; }

/* The scale of the block of a that starts at column k. If a is BF16, it is found here. */
WM_INLINE float wm_a_scale(const wm_gemm_params *p, i32 group, i32 row, i32 k) {
    if (!wm_quantizes_a(p))
        return p->scaling == SCALING_BLOCKS || wm_is_fp8_beside_packed(p)
                   ? wm_get_scale(&p->a_scale, group, row, k / p->scale_depth)
                   : 1;
    float peak = 0;
    for (i32 i = k; i < wm_min(p->schedule.k, k + p->scale_depth); i++)
        peak = fmaxf(peak, fabsf(wm_get(&p->a, group, row, i)));
    return wm_scale_for(p->static_a_scale, peak, TYPE_E4M3, false);
}

WM_INLINE float wm_b_scale(const wm_gemm_params *p, i32 group, i32 col, i32 k) {
    return p->scaling == SCALING_BLOCKS && !p->scales_columns
               ? wm_get_scale(&p->b_scale, group, col >> p->b_scale_shift, k / p->scale_depth)
               : 1;
}

/* An element of a as it is multiplied. */
WM_INLINE float wm_a_value(const wm_gemm_params *p, i32 group, i32 row, i32 k, float scale) {
    const float x = wm_get(&p->a, group, row, wm_is_fp8_beside_packed(p) ? wm_shuffled(k) : k);
    return wm_quantizes_a(p) ? wm_from_fp8(wm_to_fp8(x * (1.0F / scale), 0, TYPE_E4M3), TYPE_E4M3) : x;
}

WM_INLINE float wm_b_value(const wm_gemm_params *p, i32 group, i32 col, i32 k) {
    const wm_packing packing = {p->b.type, p->packed_scale_type, p->packed_depth};
    const wm_place at = {group, col, k, 1, 0};
    return wm_is_packed(p->b.type) ? wm_packed_value(&p->b, &p->b_scale, packing, p->a.type, at)
                                   : wm_get(&p->b, group, col, k);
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
    if (p->scaling == SCALING_ROWS)
        sum *= wm_get(&p->a_scale, at.group, at.row, 0);
    if (p->scales_columns)
        sum *= wm_get(&p->b_scale, at.group, 0, at.col);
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
