/* From FP32 sums in registers to d. Each warp stores its own results, so no barrier involves another warp.
 *
 * A warp's sums are fragments of 16 x 8, four values to a lane: value i of a fragment is in row lane / 4 + i / 2 * 8
 * and column lane % 4 * 2 + i % 2. In the skinny kernel those rows are columns of d, and the columns rows. */
#pragma once
#include "parts/pipeline.h"
#include "ptx/copy.h"

enum { HAS_EXTRAS = C_TYPE || BIAS_TYPE };

/* Rows and columns are counted from the tile's corner. */
WM_INLINE bool is_in_output(const block *b, wm_tile tile, i32 row, i32 col) {
    return row < tile.rows && tile.col + col < b->p->gemm.schedule.n;
}

WM_INLINE float with_extras(const block *b, wm_tile tile, i32 row, i32 col, float sum) {
    if (!HAS_EXTRAS || !is_in_output(b, tile, row, col))
        return sum;
    return wm_add_extras(&b->p->gemm, C_TYPE, BIAS_TYPE, tile.group, tile.row + row, tile.col + col, sum);
}

/* Stores 1, 2 or 4 neighbouring values of a row, starting at a multiple of their count. */
WM_INLINE void store_values(const block *b, wm_tile tile, i32 row, i32 col, const float *v, i32 count) {
    const wm_view *d = &b->p->gemm.d;
    const i64 at = wm_offset(d, tile.group, tile.row + row, tile.col + col);
    if (count == 1 || !d->is_vector || !is_in_output(b, tile, row, col + count - 1)) {
        WM_UNROLL
        for (i32 i = 0; i < count; i++)
            if (is_in_output(b, tile, row, col + i))
                wm_store(d->data, at + i * d->col_stride, D_TYPE, v[i]);
    } else if (D_TYPE == TYPE_FP32 && count == 2) {
        *(float2 *)((float *)d->data + at) = make_float2(v[0], v[1]);
    } else if (D_TYPE == TYPE_FP32) {
        *(float4 *)((float *)d->data + at) = make_float4(v[0], v[1], v[2], v[3]);
    } else if (count == 2) {
        *(u32 *)((u16 *)d->data + at) = wm_to_16_bits(v[0], v[1], D_TYPE);
    } else {
        *(uint2 *)((u16 *)d->data + at) =
            make_uint2(wm_to_16_bits(v[0], v[1], D_TYPE), wm_to_16_bits(v[2], v[3], D_TYPE));
    }
}

/* Where value i of a warp's fragments belongs. `top` and `left` place the first fragment among wgmma's results. */
typedef struct {
    i32 row, col;
} place;

WM_INLINE place place_of(i32 top, i32 left, i32 i) {
    const i32 down = top + lane_index() / 4 + i / 2 % 2 * 8, across = left + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    return IS_SKINNY ? place{across, down} : place{down, across};
}

/* All loads come before any store, since c may be d and the compiler would otherwise do them one by one. */
WM_INLINE void add_extras(const block *b, wm_tile tile, i32 top, i32 left, float *v, i32 count) {
    WM_UNROLL
    for (i32 i = 0; i < count; i++) {
        const place at = place_of(top, left, i);
        v[i] = with_extras(b, tile, at.row, at.col, v[i]);
    }
}

/* For any type and strides of d. */
WM_INLINE void store_directly(const block *b, wm_tile tile, i32 top, i32 left, const float *v, i32 count) {
    enum { RUN = IS_SKINNY ? 1 : 2 };
    WM_UNROLL
    for (i32 i = 0; i < count; i += RUN) {
        const place at = place_of(top, left, i);
        store_values(b, tile, at.row, at.col, v + i, RUN);
    }
}

/* ---- The staged form, for 16-bit output with aligned rows ---- */

enum {
    CHUNK_COLS = SHAPE.chunk_cols,
    CHUNK_BYTES = SHAPE.chunk_bytes,
    ROUND_COLS = wm_min(PIECE_COLS, wm_max(1, SPEC.staging) * CHUNK_COLS), /* columns that one buffer holds */
    BUFFERS = SPEC.staging * CHUNK_COLS / ROUND_COLS,
};

/* The offset of 16 bytes in a buffer. Chunks of 64 and 32 columns use TMA's swizzles, to spread a column over banks. */
WM_INLINE u32 staged_offset(u32 row, u32 unit) {
    enum { UNITS = CHUNK_COLS / 8 };
    const u32 flip = CHUNK_COLS == 64 ? row % 8 : CHUNK_COLS == 32 ? row / 2 % 4 : 0;
    return unit / UNITS * CHUNK_BYTES + row * CHUNK_COLS * 2 + (unit % UNITS ^ flip) * 16;
}

/* TMA would write all 16 rows, so a warp with fewer valid ones copies them out itself. */
WM_INLINE void copy_out(const block *b, wm_tile tile, i32 top, i32 left, i32 cols, u32 buffer) {
    const wm_view *d = &b->p->gemm.d;
    const u32 units = (u32)cols / 8, count = units * (u32)wm_min(16, tile.rows - top);
    WM_ROLLED
    for (u32 first = 0; first < count; first += 32) {
        const u32 row = (first + lane_index()) / units, unit = (first + lane_index()) % units;
        const uint4 v = shared_load_4(buffer + staged_offset(row, unit));
        u16 *to = (u16 *)d->data + wm_row_group(LAYOUT, tile.group) * d->group_stride +
                  (tile.row + top + (i32)row) * d->row_stride + (tile.col + left + (i32)unit * 8);
        if (is_in_output(b, tile, top + (i32)row, left + (i32)unit * 8))
            *(uint4 *)to = v;
    }
}

/* `turn` counts the warp's calls, to go round its buffers. */
WM_INLINE void store_staged(const block *b, wm_tile tile, i32 top, const float *v, u32 *turn) {
    const u32 lane = (u32)lane_index(), rank = BUFFERS > 1 ? (*turn)++ % BUFFERS : 0;
    const u32 buffer = b->data + (b->warp * BUFFERS + rank) * (ROUND_COLS / CHUNK_COLS * CHUNK_BYTES);
    const bool is_whole = uniform(tile.rows) >= top + 16;
    WM_UNROLL
    for (i32 left = 0; left < PIECE_COLS; left += ROUND_COLS) {
        const i32 cols = wm_min(ROUND_COLS, PIECE_COLS - left);
        /* Only the wait of the lane that made the stores shows that this buffer's last ones have been read. */
        WAIT_FOR_TMA_STORES(wm_max(1, BUFFERS) - 1);
        __syncwarp();
        WM_UNROLL
        for (i32 col = 0; col < cols; col += 16) {
            const float *x = v + (left + col) / 2;
            shared_store_matrices(buffer + staged_offset(lane % 16, col / 8 + lane / 16),
                                  wm_to_16_bits(x[0], x[1], D_TYPE), wm_to_16_bits(x[2], x[3], D_TYPE),
                                  wm_to_16_bits(x[4], x[5], D_TYPE), wm_to_16_bits(x[6], x[7], D_TYPE));
        }
        if (is_whole) {
            shared_fence_for_async();
            __syncwarp();
            if (elect_one()) {
                WM_UNROLL
                for (i32 col = 0; col < cols; col += CHUNK_COLS)
                    tma_store(buffer + col / CHUNK_COLS * CHUNK_BYTES, &b->p->d_map, wm_row_group(LAYOUT, tile.group),
                              tile.row + top, tile.col + left + col);
            }
        } else {
            __syncwarp();
            copy_out(b, tile, top, left, cols, buffer);
        }
        tma_commit_stores(); /* Even if there are none, so that the wait above can count one group a buffer. */
    }
}
