/* The one argument of each kernel. Both compilers check the sizes. */
#pragma once
#include "shared/schedule.h"
#include "shared/view.h"

/* An FP8 GEMM. The CPU back end and the general kernel need no more than this. */
typedef struct {
    wm_view a, a_scale, b, b_scale, d, c, bias;
    wm_schedule schedule;
    i32 layout, index_is_64_bit, k;
    i32 b_scale_shift; /* row n of b uses row n >> b_scale_shift of b_scale */
} wm_gemm_params;
WM_STATIC_ASSERT(sizeof(wm_gemm_params) == 392, "host and device layouts differ");

/* Adds c and bias to a finished sum. Every kernel adds them in this order. */
WM_INLINE float wm_add_extras(const wm_gemm_params *p, i32 c_type, i32 bias_type, i32 group, i32 row, i32 col,
                              float sum) {
    if (bias_type)
        sum += wm_load(p->bias.data, wm_offset(&p->bias, group, 0, col), bias_type);
    if (c_type)
        sum += wm_load(p->c.data, wm_offset(&p->c, group, row, col), c_type);
    return sum;
}

typedef struct {
    WM_ALIGNAS(128) u64 words[16];
} wm_tensor_map;

enum { EVICT_NEVER, EVICT_IF_READ_ONCE, EVICT_ALWAYS };

typedef struct {
    wm_tensor_map a_map, b_map, d_map;
    /* For a box that the last row cuts short. TMA would fill the missing rows with zeros, but slowly. */
    wm_tensor_map a_end_map, b_end_map;
    wm_gemm_params gemm;
    i32 stages;
    i32 data_at;        /* an offset in shared memory */
    i32 box_rows;       /* rows of a in one TMA load */
    i32 split;          /* blocks that share a tile's K */
    i32 prefetch_steps; /* steps of b to ask for before the preceding kernel has ended */
    i32 loads_early;    /* 1 if those may go to shared memory, not only to L2 */

    i32 evict; /* which tiles of b are first to leave L2 */

} wm_sm90_params;
WM_STATIC_ASSERT(sizeof(wm_sm90_params) == 1152, "host and device layouts differ");

typedef struct {
    wm_view x, data, scale;
    i32 groups, rows, cols, block_rows, block_cols, power_of_two;
} wm_quantize_params;
WM_STATIC_ASSERT(sizeof(wm_quantize_params) == 144, "host and device layouts differ");

typedef struct {
    wm_view from, to;
    u32 *status;
    i32 groups, rows;
    i32 blocks; /* scales in a row */
    i32 cols;   /* elements in a row of `to` */
} wm_convert_params;
WM_STATIC_ASSERT(sizeof(wm_convert_params) == 104, "host and device layouts differ");

/* Threads in a block of each kernel that uses no tensor cores, and the general GEMM's tile. */
enum { PLAIN_THREADS = 256, GENERAL_TILE = 64 };
