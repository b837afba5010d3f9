/* Quantises a strip of BF16 a into the lines of a stage, and its scales. */
#pragma once
#include "parts/vectors.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/params.h"

/* A warp takes eight rows at a time, four lanes to a row. A lane holds four runs of eight values, 32 columns apart. */
typedef struct {
    uint4 runs[4];
} row_share;

/* Columns past K read as zero; K is a multiple of 8. Rows past the tile repeat its last. */
WM_INLINE row_share load_row_share(const wm_gemm_params *g, wm_tile tile, i32 row, i32 strip) {
    const i32 col = strip * SCALE_BLOCK + lane_index() % 4 * 8;
    const u16 *from =
        (const u16 *)g->a.data +
        wm_offset(&g->a, wm_row_group(SPEC.layout, tile.group), tile.row + wm_min(row, tile.rows - 1), 0) + col;
    row_share share;
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        share.runs[i] = col + i * 32 < g->schedule.k ? *(const uint4 *)(from + i * 32) : uint4{};
    return share;
}

WM_INLINE u32 quantize_pairs(u32 low, u32 high, float factor) {
    return wm_to_fp8(wm_float(low << 16) * factor, wm_float(low & 0xFFFF0000) * factor, TYPE_E4M3) |
           wm_to_fp8(wm_float(high << 16) * factor, wm_float(high & 0xFFFF0000) * factor, TYPE_E4M3) << 16;
}

/* Quantises the runs of one of the strip's equal parts, and stores its scale at `scales`. */
WM_INLINE void store_row_share(const wm_gemm_params *g, u32 lines, u32 scales, i32 row, const row_share *share,
                               i32 part, i32 parts) {
    const i32 first = part * 4 / parts, end = first + 4 / parts;
    u32 peaks = 0;
    WM_UNROLL
    for (i32 i = first; i < end; i++) {
        const uint4 v = share->runs[i];
        peaks = larger_of_pairs(peaks, larger_of_pairs(larger_of_pairs(v.x, v.y), larger_of_pairs(v.z, v.w)));
    }
    peaks = larger_of_pairs(peaks, __shfl_xor_sync(~0U, peaks, 1));
    peaks = larger_of_pairs(peaks, __shfl_xor_sync(~0U, peaks, 2));
    const float peak = fmaxf(fabsf(wm_float(peaks << 16)), fabsf(wm_float(peaks & 0xFFFF0000)));
    const float scale = wm_scale_for(g->static_a_scale, peak, TYPE_E4M3, false), factor = 1.0F / scale;
    WM_UNROLL
    for (i32 i = first; i < end; i++) {
        const uint4 v = share->runs[i];
        const u32 swizzled = (u32)((i * 32 + lane_index() % 4 * 8) ^ row % 8 * 16);
        shared_store_2(lines + row * LINE_BYTES + swizzled,
                       make_uint2(quantize_pairs(v.x, v.y, factor), quantize_pairs(v.z, v.w, factor)));
    }
    if (lane_index() % 4 == 0)
        shared_store(scales + row * 4, wm_bits(scale));
}
