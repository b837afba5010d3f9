/* The two roles that copy block scales into the ring, one warp each. */
#pragma once
#include "parts/pipeline.h"
#include "ptx/copy.h"

/* One operand's scales for a tile: `count` words a step, copied as they lie, whatever their strides. */
typedef struct {
    const u32 *bulk_from; /* an aligned run of words goes in one copy */
    const u32 *lane_from; /* each of the rest is loaded by one lane */
    i32 bulk_words, lane_words;
} scale_run;

WM_INLINE scale_run scales_of_rows(const wm_view *view, i32 group, i32 row, i32 rows, i32 first_col) {
    const u32 *from = (const u32 *)view->data + wm_offset(view, group, row, first_col);
    const bool is_aligned = view->row_stride == 1 && view->col_stride % 4 == 0 && (u64)from % 16 == 0;
    const i32 bulk_words = uniform(is_aligned ? rows & ~3 : 0);
    return {from, from + (bulk_words + lane_index()) * view->row_stride, bulk_words, uniform(rows) - bulk_words};
}

WM_INLINE scale_run scales_of_tile(const block *b, bool of_a, wm_tile tile, i32 first_col) {
    const wm_gemm_params *g = &b->p->gemm;
    if (of_a)
        return scales_of_rows(&g->a_scale, wm_row_group(LAYOUT, tile.group), tile.row, tile.rows, first_col);
    if (SPEC.b_scale_per_row)
        return scales_of_rows(&g->b_scale, tile.group, tile.col, wm_max(0, wm_min(TILE_N, g->schedule.n - tile.col)),
                              first_col);
    const i32 col = IS_GATED ? (tile.col + lane_index() % 2 * g->schedule.n) / 2 : tile.col + lane_index() * SCALE_COLS;
    const i32 row = wm_min(col, g->schedule.n - 1) / SCALE_BLOCK;
    return {nullptr, (const u32 *)g->b_scale.data + wm_offset(&g->b_scale, tile.group, row, first_col), 0,
            TILE_N / SCALE_COLS};
}

/* A step of a small tile lasts some 200 clocks, which this loop must beat: it only moves pointers along. */
WM_INLINE void load_scales(const block *b, bool of_a) {
    const wm_view *view = of_a ? &b->p->gemm.a_scale : &b->p->gemm.b_scale;
    const bool is_packed = of_a ? A_SCALE_PACKED : B_SCALE_PACKED;
    const i32 lane = lane_index(), most_words = of_a ? TILE_M : TILE_N / SCALE_COLS;
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const step_range steps = steps_of(b, tile);
        scale_run run = scales_of_tile(b, of_a, tile, is_packed ? steps.first / 4 : steps.first);
        if (turn == 0)
            wait_for_previous_kernel();
        WM_ROLLED
        for (i32 step = steps.first; step <= steps.last; step++, r = ring_next(b, r)) {
            const u32 to = ring_scales(b, r) + (of_a ? A_SCALES_AT : 0), full = ring_full(b, r);
            ring_wait_empty(b, r);
            if (run.lane_words) {
                const u32 *from = run.lane_from;
                word_load_if(lane < run.lane_words, to + (run.bulk_words + lane) * 4, from);
                WM_ROLLED /* Unrolled, it would need more registers than a loader has. */
                for (i32 i = 32; most_words > 32 && i < run.lane_words; i += 32)
                    word_load_if(i + lane < run.lane_words, to + (run.bulk_words + i + lane) * 4,
                                 from += 32 * view->row_stride);
                word_loads_hold_if(lane < run.lane_words, full);
                __syncwarp(); /* Every hold is in place before the arrival that could end the phase. */
            }
            if (!run.bulk_words) {
                barrier_arrive_if(full, lane == 0);
            } else if (elect_one()) {
                barrier_expect(full, run.bulk_words * 4);
                bulk_load(to, full, run.bulk_from, run.bulk_words * 4);
            }
            if (!is_packed || step % 4 == 3) {
                run.bulk_from += view->col_stride;
                run.lane_from += view->col_stride;
            }
        }
        queue_release(b, turn, lane == 0);
    }
    word_loads_finish();
}
