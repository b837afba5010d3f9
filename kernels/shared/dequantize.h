/* Decoding FP8, INT8 or packed weights into 16 bits. */
#pragma once
#include "shared/packed.h"

typedef struct {
    wm_view x, scale; /* or the strips and the headings of packed weights */
    wm_view out;
    wm_packing packing;
    i32 first, groups; /* matrix `first` of x goes to the first of out */
    i32 rows, cols;
    i32 row_shift, col_shift; /* from the place of an FP8 value to that of its scale */
} wm_dequantize_params;
WM_STATIC_ASSERT(sizeof(wm_dequantize_params) == 184, "host and device layouts differ");

/* `at` is a place in x. */
WM_INLINE float wm_fp8_scale_at(const wm_dequantize_params *p, wm_place at) {
    return wm_get_scale(&p->scale, at.group, at.row >> p->row_shift, at.col >> p->col_shift);
}

/* Writes one element of out. */
WM_INLINE void wm_dequantize_one(const wm_dequantize_params *p, wm_packing f, i32 out_type, i32 group, i32 row,
                                 i32 col) {
    const wm_place at = {p->first + group, row, col, 1, 0};
    const float x = wm_is_packed(f.type) ? wm_packed_value(&p->x, &p->scale, f, out_type, at)
                    : f.type == TYPE_INT8
                        ? (float)((const signed char *)p->x.data)[wm_offset_of(&p->x, at)] * wm_fp8_scale_at(p, at)
                        : wm_load(p->x.data, wm_offset_of(&p->x, at), f.type) * wm_fp8_scale_at(p, at);
    wm_store(p->out.data, wm_offset(&p->out, group, row, col), out_type, x);
}
