/* The role that replaces TMA where each row of a is named by an index: it copies a tile's rows, and all its scales. */
#pragma once
#include "parts/scale_loaders.h"

/* Eight lanes copy a line, and between them they know the sources of the eight rows in 32 that they copy. */
WM_INLINE i32 own_row_of_32(void) { return lane_index() % 8 * 4 + lane_index() / 8; }

WM_INLINE i32 own_scale(i32 gatherer) { return gatherer * 32 + lane_index(); }

/* `to` is for this lane's first row. Its second lies four lines on, where the swizzle differs by four units. */
WM_INLINE void gather_lines(u32 to, const void *from, i32 pitch, i32 own_source) {
    enum { LOADS = wm_min(32, TILE_M) / 4, AT_ONCE = wm_min(4, LOADS) };
    WM_UNROLL
    for (i32 first = 0; first < LOADS; first += AT_ONCE) {
        i32 sources[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++)
            sources[i] = __shfl_sync(~0U, own_source, first + i, 8);
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++)
            vector_load_of_row((i % 2 ? to ^ 64 : to) + (first + i) * 4 * LINE_BYTES, from, sources[i], pitch);
    }
}

/* K is whole strips. The scales are FP32, for blocks of 128, and those of a are in the order of the tile's rows. */
WM_INLINE void gather_rows(const block *b, i32 gatherer) {
    enum { GROUPS = wm_ceil_div(TILE_M, 32 * wm_max(1, GATHERERS)) };
    const wm_gemm_params *g = &b->p->gemm;
    const i32 pitch = (i32)g->a.row_stride * wm_type_bytes(SPEC.a_type);
    const u32 own_unit = gatherer * 32 * LINE_BYTES + unit_offset(lane_index() / 8, lane_index() % 8);
    wait_for_previous_kernel();
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const strip_range strips = strips_of(b, tile);
        const i32 rows = uniform(tile.rows) - gatherer * 32;
        const uint4 *from = (const uint4 *)g->a.data + (strips.first * 8 + lane_index() % 8);
        const float *a_scales = HAS_SCALES ? (const float *)g->a_scale.data + strips.first * g->a_scale.col_stride +
                                                 tile.row + own_scale(gatherer)
                                           : nullptr;
        const u32 *b_scales = HAS_SCALES ? scales_of_tile(b, false, tile, strips.first).lane_from : nullptr;
        i32 sources[GROUPS];
        WM_UNROLL
        for (i32 i = 0, row = own_row_of_32(); i < GROUPS; i++, row += 32 * GATHERERS)
            sources[i] = row < rows ? g->a_rows[tile.row + gatherer * 32 + row] : -1;
        WM_ROLLED
        for (i32 strip = strips.first; strip <= strips.last; strip++, r = ring_next(b, r), from += 8) {
            ring_wait_empty(b, r);
            WM_UNROLL
            for (i32 i = 0; i < GROUPS && i * 32 * GATHERERS < rows; i++)
                gather_lines(ring_operands(b, r) + own_unit + i * 32 * GATHERERS * LINE_BYTES, from, pitch, sources[i]);
            if constexpr (HAS_SCALES) {
                WM_UNROLL
                for (i32 row = 0; row < GROUPS * 32 * GATHERERS; row += 32 * GATHERERS)
                    word_load_if(row + lane_index() < rows,
                                 ring_scales(b, r) + A_SCALES_AT + (row + own_scale(gatherer)) * 4, a_scales + row);
                word_load_if(own_scale(gatherer) < TILE_N / SCALE_COLS, ring_scales(b, r) + own_scale(gatherer) * 4,
                             b_scales);
                a_scales += g->a_scale.col_stride;
                b_scales += g->b_scale.col_stride;
            }
            word_loads_hold_if(true, ring_full(b, r));
            __syncwarp(); /* Every hold is in place before the arrival that could end the phase. */
            barrier_arrive_if(ring_full(b, r), lane_index() == 0);
        }
        queue_release(b, turn, lane_index() == 0);
    }
    word_loads_finish();
}
