/* Turns a broad tile's INT32 sums into FP32, by the scales of its rows and columns. The consumers load those
 * themselves, as no other warp is free beside gatherers, and before they multiply, so that they never wait for them. */
#pragma once
#include "parts/epilogue.h"
#include "ptx/mma.h"

/* A split tile is scaled by the formula instead, once its parts have been added exactly. */
enum { SCALES_SUMS = SPEC.scaling == SCALING_ROWS && !SPLITS_K, OWN_COLS = wm_ceil_div(TILE_N, 128) };

/* A thread's share of its warpgroup's columns, as they lie in memory; and its own two rows. */
typedef struct {
    u32 cols[OWN_COLS];
    float rows[2];
} tile_scales;

/* No register is free to hold an address from tile to tile, so the compiler may not know that these stay the same. */
WM_INLINE i32 own_col(i32 i) { return wm_min((i32)(opaque(threadIdx.x) % 128) + i * 128, TILE_N - 1); }
WM_INLINE u32 own_consumer(void) { return CONSUMERS > 1 ? opaque(threadIdx.x) / 128 : 0; }
WM_INLINE u32 shared_cols(const block *b) { return b->memory + ROW_FACTORS_AT + own_consumer() * TILE_N * 4; }

WM_INLINE const char *col_scale_at(const wm_gemm_params *p, wm_tile tile, i32 col) {
    [[maybe_unused]] const bool is_up = col >= TILE_N / 2;
    col = IS_GATED ? ((tile.col + is_up * p->schedule.n) >> 1) + col - is_up * TILE_N / 2 : tile.col + col;
    return (const char *)p->b_scale.data +
           wm_offset(&p->b_scale, tile.group, 0, wm_min(col, p->schedule.n - 1)) * wm_type_bytes(SPEC.b_scale_type);
}

WM_INLINE void prefetch_scales(const block *b, wm_tile tile) {
    WM_UNROLL
    for (i32 i = 0; SCALES_ROWS && i < OWN_COLS; i++)
        prefetch_to_l2_if(tile.readers, col_scale_at(&b->p->gemm, tile, own_col(i)));
}

WM_INLINE tile_scales fetch_scales(const block *b, wm_tile tile) {
    [[maybe_unused]] const wm_gemm_params *p = &b->p->gemm;
    tile_scales s = {};
    WM_UNROLL
    for (i32 i = 0; SCALES_SUMS && i < OWN_COLS; i++)
        s.cols[i] = load_item(col_scale_at(p, tile, own_col(i)), wm_type_bytes(SPEC.b_scale_type));
    WM_UNROLL
    for (i32 i = 0; SCALES_SUMS && i < 2; i++) {
        const i32 row = b->warp * 16 + (i32)(opaque(threadIdx.x) % 32 / 4) + 8 * i;
        s.rows[i] = row < tile.rows ? row_scale_of(p, tile.group, tile.row + row) : 0;
    }
    return s;
}

/* The whole warpgroup calls it together. */
WM_INLINE void share_scales(const block *b, const tile_scales *s) {
    const u32 consumer = own_consumer(), cols = shared_cols(b);
    named_barrier_sync(SCALES_BARRIER + consumer, 128); /* The previous tile's have been read. */
    WM_UNROLL
    for (i32 i = 0; i < OWN_COLS; i++)
        shared_store(cols + own_col(i) * 4, SPEC.b_scale_type == TYPE_FP32
                                                ? s->cols[i]
                                                : wm_bits(wm_from_16_bits(s->cols[i], SPEC.b_scale_type)));
    named_barrier_sync(SCALES_BARRIER + consumer, 128);
}

WM_INLINE void scale_sums(const block *b, const tile_scales *s, float *sums) {
    const u32 cols = shared_cols(b) + opaque(threadIdx.x) % 4 * 8;
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 4) {
        const uint2 pair = shared_load_2(cols + i * 8);
        WM_UNROLL
        for (i32 j = 0; j < 4; j++)
            sums[i + j] = __fmul_rn(scale_integer(sums[i + j], s->rows[j / 2]), wm_float(j % 2 ? pair.y : pair.x));
    }
}
