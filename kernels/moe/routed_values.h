/* What the routed kernels do alike: how they read the routing, scales and biases, and how they store results. */
#pragma once
#include "parts/vectors.h"
#include "ptx/control.h"
#include "shared/routed.h"

enum {
    STRIPS = SPEC.strips,
    LINES = wm_routed_lines(SPEC),
    IS_SCALED = SPEC.b_scale_type != 0,
    PRODUCT_TYPE = IS_SCALED ? (i32)TYPE_FP16 : SPEC.b_type,
    IS_SECOND = SPEC.is_second,
};

WM_INLINE float weight_of_slot(const wm_routed_params *p, const wm_slots *s, u32 slot) {
    const u32 token = wm_divide(slot, p->top_k);
    return wm_get(&s->weights, 0, (i32)token, (i32)(slot - token * p->top_k.value));
}

WM_INLINE i32 expert_of_slot(const wm_routed_params *p, const wm_slots *s, u32 slot) {
    return wm_local_expert(s, wm_id_of_slot(s, p->top_k, slot));
}

/* One thread of the first GEMM does this for each slot. */
WM_INLINE void leave_for_combine(const wm_routed_params *p, const wm_slots *s, u32 slot, i32 expert) {
    s->row_of_slot[slot] = expert >= 0 ? (i32)slot : expert;
    if (expert == BAD_EXPERT)
        wm_report(s->status, BAD_ID);
}

WM_INLINE float scale_of_row(const wm_routed_params *p, i32 expert, i32 half, i32 row, i32 block) {
    wm_view view = p->scales[half];
    view.type = SPEC.b_scale_type;
    return wm_get_scale(&view, expert, (row * p->row_step + half * p->second_scale_row) >> p->scale_shift, block);
}

WM_INLINE float bias_of_row(const wm_routed_params *p, i32 expert, i32 half, i32 row) {
    const i32 col = row * p->row_step + half * (p->row_step == 2 ? 1 : p->half_rows);
    return wm_load(p->bias.data, wm_offset(&p->bias, expert, 0, col), SPEC.row_bias_type);
}

/* Eight lanes have 128 values of BF16. They become FP16, times the power of two that brings the largest to the
 * top of its range. That is exact for all but values under 2^-31 of the largest. Returns the inverse of that power. */
WM_INLINE float rescale_to_fp16(u32 *words) {
    u32 peaks = 0;
    WM_UNROLL
    for (i32 i = 0; i < 8; i++)
        peaks = larger_of_pairs(peaks, words[i]);
    WM_UNROLL
    for (i32 gap = 1; gap < 8; gap *= 2)
        peaks = larger_of_pairs(peaks, __shfl_xor_sync(~0U, peaks, gap));
    const u32 exponent = max(15U, max(peaks >> 7 & 0xFF, peaks >> 23 & 0xFF));
    const float factor = wm_float((268 - exponent) << 23);
    WM_UNROLL
    for (i32 i = 0; i < 8; i++)
        words[i] =
            wm_to_16_bits(wm_float(words[i] << 16) * factor, wm_float(words[i] & 0xFFFF0000) * factor, TYPE_FP16);
    return wm_float((exponent - 14) << 23);
}

WM_INLINE void store_pair(const wm_routed_params *p, i32 d_row, i32 half_row, float first, float second) {
    float v[] = {first, second};
    if (SPEC.activation && !SPEC.is_gated)
        v[0] = wm_activate_gate(SPEC.activation, p->gate, first),
        v[1] = wm_activate_gate(SPEC.activation, p->gate, second);
    if (SPEC.is_gated)
        wm_store(p->d.data, d_row * p->d.row_stride + half_row, SPEC.d_type,
                 wm_apply_gate(SPEC.activation, p->gate, first, second));
    else
        write_values(&p->d, SPEC.d_type, true, {0, d_row, 2 * half_row, 2}, v, 2);
}
