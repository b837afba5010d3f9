/* The roles that feed the consumers, one warp each: the scheduler, the operand loader and two scale loaders. */
#pragma once
#include "parts/pipeline.h"
#include "ptx/copy.h"

/* A split block takes exactly one tile, so nobody waits to be told that there are no more. */
WM_INLINE bool may_have_tile(u32 turn) { return !SPLITS_K || turn == 0; }

WM_INLINE void schedule_tiles(const block *b) {
    constexpr wm_tiling TILING = wm_tiling_of(SPEC);
    const wm_schedule *schedule = &b->p->gemm.schedule;
    /* A dense schedule reads no memory, so it can be ready before the previous kernel ends. */
    if (LAYOUT != LAYOUT_DENSE)
        wait_for_previous_kernel();
    wm_walk walk = wm_start_walk(schedule, cluster_index(), b->rank);
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        wm_tile tile;
        if (!wm_next_tile(schedule, TILING, &walk, &tile))
            tile = {};
        queue_put(b, turn, tile);
        if (!tile.readers)
            break;
    }
}

/* The box of b that a block loads: its tile's, or half if a pair shares b, less any rows past the end. */
typedef struct {
    const wm_tensor_map *map; /* null if nothing is left */
    i32 row;
    bool evicts;
} weight_box;

WM_INLINE weight_box weight_box_of(const block *b, wm_tile tile) {
    enum { BOX_ROWS = PAIR == PAIR_DOWN ? TILE_N / 2 : TILE_N };
    const wm_sm90_params *p = b->p;
    const i32 row = tile.col + (PAIR == PAIR_DOWN ? b->rank * BOX_ROWS : 0), rows_left = p->gemm.schedule.n - row;
    return {rows_left >= BOX_ROWS    ? &p->b_map
            : rows_left > 0 || !PAIR ? &p->b_end_map
                                     : nullptr,
            row, p->evict == EVICT_ALWAYS || (p->evict == EVICT_IF_READ_ONCE && tile.readers == 1)};
}

WM_INLINE void load_weights(const block *b, wm_tile tile, weight_box box, i32 step, ring r) {
    const u32 to = ring_operands(b, r) + A_BYTES + (box.row - tile.col) * SCALE_BLOCK;
    if (PAIR && !box.map)
        return;
    if (PAIR == PAIR_DOWN)
        tma_load_to_pair(to, ring_full(b, r), box.map, tile.group, box.row, step * SCALE_BLOCK);
    else
        tma_load(to, ring_full(b, r), box.map, tile.group, box.row, step * SCALE_BLOCK, box.evicts);
}

/* The rows of a that are loaded for a tile: whole boxes, but none past the end of a where that can be helped. */
WM_INLINE i32 rows_to_load(const block *b, wm_tile tile) {
    if (QUANTIZES_A || (PAIR == PAIR_DOWN && !tile.rows))
        return 0;
    i32 rows = b->p->box_rows;
    WM_ROLLED /* Few enough turns to beat a division. */
    while (!IS_SKINNY && rows < tile.rows)
        rows += b->p->box_rows;
    return wm_boxes_are_aligned(LAYOUT) ? wm_min(rows, b->p->gemm.schedule.m - tile.row) : rows;
}

/* A pair that shares a loads every other box each. */
WM_INLINE void load_activations(const block *b, wm_tile tile, i32 rows, i32 step, ring r) {
    const i32 box_rows = b->p->box_rows, group = wm_row_group(LAYOUT, tile.group);
    const bool is_shared = PAIR == PAIR_ACROSS;
    WM_ROLLED
    for (i32 row = is_shared ? b->rank * box_rows : 0; IS_SKINNY || row < rows; row += box_rows << is_shared) {
        const u32 to = ring_operands(b, r) + row * SCALE_BLOCK;
        const wm_tensor_map *map =
            wm_boxes_are_aligned(LAYOUT) && row + box_rows > rows ? &b->p->a_end_map : &b->p->a_map;
        if (is_shared)
            tma_load_to_pair(to, ring_full(b, r), map, group, tile.row + row, step * SCALE_BLOCK);
        else
            tma_load(to, ring_full(b, r), map, group, tile.row + row, step * SCALE_BLOCK, false);
        if (IS_SKINNY)
            break;
    }
}

/* Keeps memory busy while the previous kernel ends. A prefetch to L2 is always safe, because that kernel's writes go
 * through L2 too. Returns how many steps of b it has put in the ring. */
WM_INLINE i32 fetch_weights_early(const block *b, wm_tile tile, weight_box box) {
    const i32 steps = wm_min(b->p->prefetch_steps, b->last + 1 - b->first);
    WM_ROLLED
    for (i32 i = 0; i < steps; i++) {
        /* These bytes may land before they are expected. The phase stays open, as its arrivals are still due. */
        if (b->p->loads_early)
            load_weights(b, tile, box, b->first + i, {(u32)i, 0});
        else if (!PAIR || box.map)
            tma_prefetch(box.map, 0, box.row, (b->first + i) * SCALE_BLOCK);
    }
    return b->p->loads_early ? steps : 0;
}

/* Run by one thread. Loads only the boxes of a that hold valid rows. */
WM_INLINE void load_operands(const block *b) {
    const wm_sm90_params *p = b->p;
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!tile.readers)
            break;
        const i32 a_rows = rows_to_load(b, tile);
        const i32 b_rows = wm_max(0, wm_min(TILE_N, p->gemm.schedule.n - tile.col));
        const weight_box box = weight_box_of(b, tile);
        i32 first_to_load = b->first;
        if (turn == 0) {
            if (LAYOUT == LAYOUT_DENSE)
                first_to_load += fetch_weights_early(b, tile, box);
            wait_for_previous_kernel();
        }
        WM_ROLLED
        for (i32 step = b->first; step <= b->last; step++, r = ring_next(b, r)) {
            ring_wait_empty(b, r);
            barrier_expect(ring_full(b, r), (a_rows + b_rows) * SCALE_BLOCK);
            if (step >= first_to_load)
                load_weights(b, tile, box, step, r);
            if (!QUANTIZES_A)
                load_activations(b, tile, a_rows, step, r);
        }
        queue_release(b, turn, true);
    }
    /* The other block still arrives on this one's barriers, so this one must outlive those arrivals. */
    if (PAIR) {
        WM_ROLLED
        for (i32 i = 0; i < p->stages; i++, r = ring_next(b, r))
            ring_wait_empty(b, r);
    }
}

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
    const i32 row = wm_min(tile.col + lane_index() * SCALE_COLS, g->schedule.n - 1) / SCALE_BLOCK;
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
        scale_run run = scales_of_tile(b, of_a, tile, is_packed ? b->first / 4 : b->first);
        if (turn == 0)
            wait_for_previous_kernel();
        WM_ROLLED
        for (i32 step = b->first; step <= b->last; step++, r = ring_next(b, r)) {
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
