/* The quantiser and the converter of scales: their parameters, and what the GPU and the CPU do alike. */
#pragma once
#include "shared/params.h"

typedef struct {
    wm_view x, x_scale, data, scale;
    i32 groups, rows, cols, block_rows, block_cols, power_of_two;
    float least_peak;
    i32 is_in_layer;           /* of experts */
    const float *static_scale; /* optional */
    wm_view counts;            /* optional, if blocks are rows: each group's valid ones. The others may be left out. */
} wm_quantize_params;
WM_STATIC_ASSERT(sizeof(wm_quantize_params) == 280, "host and device layouts differ");

typedef struct {
    wm_view from, to;
    u32 *status;
    i32 groups, rows;
    i32 blocks; /* scales in a row */
    i32 cols;   /* elements in a row of `to` */
} wm_convert_params;
WM_STATIC_ASSERT(sizeof(wm_convert_params) == 120, "host and device layouts differ");

/* The part of a tensor that one scale of the quantiser, or one thread block, covers. */
typedef struct {
    i32 group, row, col, rows, cols;
} wm_region;

WM_INLINE i64 wm_count_regions(const wm_quantize_params *p, i32 rows, i32 cols) {
    return (i64)p->groups * wm_ceil_div(p->rows, rows) * wm_ceil_div(p->cols, cols);
}

WM_INLINE wm_region wm_region_at(const wm_quantize_params *p, i32 rows, i32 cols, i64 number) {
    const i32 across = wm_ceil_div(p->cols, cols), down = wm_ceil_div(p->rows, rows);
    wm_region region = {(i32)(number / across / down), (i32)(number / across % down) * rows,
                        (i32)(number % across) * cols, 0, 0};
    region.rows = wm_min(rows, p->rows - region.row);
    region.cols = wm_min(cols, p->cols - region.col);
    return region;
}

/* The factor on a block of x that is being requantised. */
WM_INLINE float wm_given_scale(const wm_quantize_params *p, wm_region block) {
    return p->x_scale.type ? wm_get(&p->x_scale, block.group, block.row / p->block_rows, block.col / p->block_cols) : 1;
}

WM_INLINE i32 wm_rows_to_quantize(const wm_quantize_params *p, i32 group) {
    const wm_view *c = &p->counts;
    const i32 count = c->type ? wm_read_index(c->data, c->type == TYPE_INT64, wm_offset(c, 0, 0, group)) : p->rows;
    return (u32)count <= (u32)p->rows ? count : 0;
}

WM_INLINE void wm_set_quantized(const wm_view *data, i32 group, i32 row, i32 col, float x) {
    ((u8 *)data->data)[wm_offset(data, group, row, col)] = (u8)wm_to_8_bits(x, 0, data->type);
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
WM_CONSTEXPR i32 wm_quantize_region_rows(i32 block_rows) { return block_rows == 1 ? 32 : SCALE_BLOCK; }

/* If blocks are whole rows, a warp holds up to this much of one, and a thread block has at least one row. */
enum { WARP_COLS = 1024, LONGEST_HELD_ROW = 32 * WARP_COLS };
WM_CONSTEXPR i32 wm_quantize_threads(i32 block_cols) { return wm_max(PLAIN_THREADS, block_cols / WARP_COLS * 32); }
