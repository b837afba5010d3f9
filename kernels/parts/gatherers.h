/* The role that replaces TMA where each row of a is named by an index: it copies a tile's rows, and all its scales.
 *
 * Addresses that are shuffled or worked out between copies make a strip of 128 rows last 0.85 us. So each lane keeps a
 * pointer to each of its rows, and as many lanes share a line as leave registers for those: more are faster. */
#pragma once
#include "parts/scale_loaders.h"

enum {
    ROW_LANES = TILE_M <= SLAB_ROWS            ? 8
                : FRAME.loader_registers == 32 ? 2
                                               : 4,
    ROW_STEP = 32 / ROW_LANES * wm_max(1, GATHERERS), /* between a lane's rows */
    ROW_POINTERS = wm_ceil_div(TILE_M, ROW_STEP),
    SCALE_STEP = 32 * wm_max(1, GATHERERS),
    SCALE_POINTERS = wm_ceil_div(TILE_M, SCALE_STEP),
};
WM_STATIC_ASSERT(!GATHERS || TILE_M <= MOST_GATHERED_ROWS, "a lane would need too many pointers");

/* Eight lanes write at once, so theirs are rows that the swizzle puts in different banks. */
WM_INLINE i32 first_row_of_lane(i32 gatherer) {
    const i32 lane = lane_index();
    return gatherer * (32 / ROW_LANES) + lane % 8 / ROW_LANES * ROW_LANES + lane / 8 % ROW_LANES +
           lane / 8 / ROW_LANES * 8;
}

/* `to` is for the lane's first unit, and `rows` are the valid ones from there. */
WM_INLINE void gather_lines(u32 to, const uint4 *const *from, i32 rows) {
    WM_UNROLL
    for (i32 i = 0; i < ROW_POINTERS; i++) {
        WM_UNROLL
        for (i32 unit = 0; unit < 8; unit += ROW_LANES)
            vector_load_if(i * ROW_STEP < rows, (to ^ (unit ^ i * ROW_STEP % 8) * 16) + i * ROW_STEP * LINE_BYTES,
                           from[i] + unit);
    }
}

WM_INLINE i32 source_of_row(const wm_gemm_params *g, wm_tile tile, i32 row) {
    return g->a_rows[tile.row + wm_min(row, tile.rows - 1)];
}

/* K is whole strips. The scales are FP32, for blocks of 128, and those of a have stride 1 along K. */
WM_INLINE void gather_rows(const block *b, i32 gatherer) {
    const wm_gemm_params *g = &b->p->gemm;
    [[maybe_unused]] const i32 own_row = first_row_of_lane(gatherer), own_unit = lane_index() % ROW_LANES,
                               own_scale = gatherer * 32 + lane_index();
    wait_for_previous_kernel();
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const strip_range strips = strips_of(b, tile);
        const i32 rows = uniform(tile.rows);
        const uint4 *from[ROW_POINTERS];
        u32 a_scales[SCALE_POINTERS];
        WM_UNROLL
        for (i32 i = 0; i < ROW_POINTERS; i++)
            from[i] = (const uint4 *)((const char *)g->a.data + source_of_row(g, tile, own_row + i * ROW_STEP) *
                                                                    g->a.row_stride * wm_type_bytes(SPEC.a_type)) +
                      (strips.first * 8 + own_unit);
        WM_UNROLL
        for (i32 i = 0; HAS_SCALES && i < SCALE_POINTERS; i++)
            a_scales[i] = source_of_row(g, tile, own_scale + i * SCALE_STEP) * (u32)g->a_scale.row_stride;
        const u32 *b_scales = HAS_SCALES ? scales_of_tile(b, false, tile, strips.first).lane_from : nullptr;
        WM_ROLLED
        for (i32 strip = strips.first; strip <= strips.last; strip++, r = ring_next(b, r)) {
            ring_wait_empty(b, r);
            gather_lines(ring_operands(b, r) + unit_offset(own_row, own_unit), from, rows - own_row);
            if constexpr (HAS_SCALES) {
                const u32 to = ring_scales(b, r) + own_scale * 4;
                WM_UNROLL
                for (i32 i = 0; i < SCALE_POINTERS; i++)
                    word_load_if(own_scale + i * SCALE_STEP < rows, to + A_SCALES_AT + i * SCALE_STEP * 4,
                                 (const float *)g->a_scale.data + (a_scales[i] + strip));
                word_load_if(own_scale < TILE_N / SCALE_COLS, to, b_scales);
                b_scales += g->b_scale.col_stride;
            }
            word_loads_hold_if(true, ring_full(b, r));
            __syncwarp(); /* Every hold is in place before the arrival that could end the phase. */
            barrier_arrive_if(ring_full(b, r), lane_index() == 0);
            WM_UNROLL
            for (i32 i = 0; i < ROW_POINTERS; i++)
                from[i] += 8;
        }
        queue_release(b, turn, lane_index() == 0);
    }
    word_loads_finish();
}
