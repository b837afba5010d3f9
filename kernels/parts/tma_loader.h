/* The role that fills the ring by TMA. One thread runs it. */
#pragma once
#include "parts/pipeline.h"
#include "ptx/copy.h"

enum { SQUARE = FRAME.square, NARROWS = wm_narrows_boxes(SPEC) };

/* The rows of a transposed operand that arrive, if so many are wanted. */
WM_INLINE i32 in_boxes(i32 rows) { return wm_round_up(rows, NARROWS ? 8 : SQUARE); }

/* An operand that a whole batch shares has one matrix in its map. */
WM_INLINE i32 map_group(const wm_view *view, i32 group) {
    return GROUPS_K || LAYOUT == LAYOUT_K_SHARES || (LAYOUT == LAYOUT_BATCH && !view->group_stride) ? 0 : group;
}

/* Loads `count` rows of an operand whose lines run across K. A pair that shares it loads every other box each.
 *
 * A group of K may end within a box, where the next group's values must not be seen. So its map has one matrix of 64
 * lines for each place in K, all overlapping, and the box starts as far above the matrix as it has lines to spare. TMA
 * fills those with zeros. */
WM_INLINE void load_transposed(const block *b, u32 to, ring r, bool of_a, wm_tile tile, i32 strip, i32 group, i32 first,
                               i32 count, bool is_shared, bool evicts) {
    const i32 k = k_of(tile, strip), matrix = GROUPS_K ? k : group;
    const i32 line = GROUPS_K ? wm_min(0, tile.first_k + tile.depth - k - SQUARE) : k;
    WM_ROLLED
    for (i32 row = is_shared ? b->rank * SQUARE : 0; row < count; row += SQUARE << is_shared) {
        const wm_tensor_map *map = NARROWS && row + SQUARE > count ? (of_a ? &b->p->a_end_map : &b->p->b_end_map)
                                                                   : (of_a ? &b->p->a_map : &b->p->b_map);
        if (is_shared)
            tma_load_to_pair(to + row * LINE_BYTES, ring_full(b, r), map, matrix, line, first + row);
        else
            tma_load(to + row * LINE_BYTES, ring_full(b, r), map, matrix, line, first + row, evicts);
    }
}

/* The box of b that a block loads: its tile's, or half if a pair shares b, less any rows past the end. */
typedef struct {
    const wm_tensor_map *map; /* null if nothing is left */
    i32 group, row;
    i32 arriving; /* rows that reach this block, whoever loads them */
    bool evicts;
} weight_box;

WM_INLINE weight_box weight_box_of(const block *b, wm_tile tile) {
    enum { BOX_ROWS = PAIR == PAIR_DOWN ? TILE_N / 2 : TILE_N };
    const wm_sm90_params *p = b->p;
    const i32 row = tile.col + (PAIR == PAIR_DOWN ? b->rank * BOX_ROWS : 0), rows_left = p->gemm.schedule.n - row;
    const i32 arriving = !TMA_LOADS_B ? 0 : wm_max(0, wm_min(TILE_N, p->gemm.schedule.n - tile.col));
    return {rows_left >= BOX_ROWS    ? &p->b_map
            : rows_left > 0 || !PAIR ? &p->b_end_map
                                     : nullptr,
            map_group(&p->gemm.b, tile.group), row, B_TRANSPOSED ? in_boxes(arriving) : arriving,
            p->evict == EVICT_ALWAYS || (p->evict == EVICT_IF_READ_ONCE && tile.readers == 1)};
}

/* A pair that shares b loads one half each. */
WM_INLINE void load_gates_and_ups(const block *b, wm_tile tile, weight_box box, i32 strip, ring r) {
    WM_UNROLL
    for (i32 half = 0; half < (PAIR == PAIR_DOWN ? 1 : 2); half++) {
        const i32 which = PAIR == PAIR_DOWN ? b->rank : half, row = (tile.col + which * b->p->gemm.schedule.n) >> 1;
        const u32 to = ring_operands(b, r) + A_BYTES + which * (TILE_N / 2 * LINE_BYTES);
        if (PAIR == PAIR_DOWN)
            tma_load_to_pair(to, ring_full(b, r), &b->p->b_map, box.group, row, k_of(tile, strip));
        else if (!PAIR || box.map)
            tma_load(to, ring_full(b, r), &b->p->b_map, box.group, row, k_of(tile, strip), box.evicts);
    }
}

WM_INLINE void load_weights(const block *b, wm_tile tile, weight_box box, i32 strip, ring r) {
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only some kernels leave `to` unread
    const u32 start = ring_operands(b, r) + A_BYTES, to = start + (box.row - tile.col) * LINE_BYTES;
    if (IS_GATED)
        load_gates_and_ups(b, tile, box, strip, r);
    else if (B_TRANSPOSED)
        load_transposed(b, start, r, false, tile, strip, box.group, tile.col, box.arriving, PAIR == PAIR_DOWN,
                        box.evicts);
    else if (PAIR == PAIR_DOWN && box.map)
        tma_load_to_pair(to, ring_full(b, r), box.map, box.group, box.row, k_of(tile, strip));
    else if (!PAIR || box.map)
        tma_load(to, ring_full(b, r), box.map, box.group, box.row, k_of(tile, strip), box.evicts);
    if (B_BOXES == 2)
        tma_load(to + TILE_N * LINE_BYTES, ring_full(b, r), box.map, 0, box.row, k_of(tile, strip) + STRIP_DEPTH / 2,
                 false);
}

/* The rows of a that are loaded for a tile: whole boxes, but none past the end of a where that can be helped. */
WM_INLINE i32 rows_to_load(const block *b, wm_tile tile) {
    if (!TMA_LOADS_A || (PAIR == PAIR_DOWN && !tile.rows))
        return 0;
    if (A_TRANSPOSED)
        return in_boxes(tile.rows);
    i32 rows = b->p->box_rows;
    WM_ROLLED /* Few enough turns to beat a division. */
    while (!IS_SKINNY && rows < tile.rows)
        rows += b->p->box_rows;
    return wm_rows_are_aligned(LAYOUT) && !SPEC.pass ? wm_min(rows, b->p->gemm.schedule.m - tile.row) : rows;
}

/* A pair that shares a loads every other box each. */
WM_INLINE void load_activations(const block *b, wm_tile tile, i32 rows, i32 strip, ring r) {
    [[maybe_unused]] const i32 box_rows = b->p->box_rows,
                               group = map_group(&b->p->gemm.a, wm_row_group(LAYOUT, tile.group));
    const bool is_shared = PAIR == PAIR_ACROSS;
    if (A_TRANSPOSED) {
        load_transposed(b, ring_operands(b, r), r, true, tile, strip, group, tile.row, rows, is_shared, false);
    }
    WM_ROLLED
    for (i32 row = is_shared ? b->rank * box_rows : 0; IS_SKINNY || (!A_TRANSPOSED && row < rows);
         row += box_rows << is_shared) {
        const u32 to = ring_operands(b, r) + row * LINE_BYTES;
        const wm_tensor_map *map =
            wm_rows_are_aligned(LAYOUT) && row + box_rows > rows ? &b->p->a_end_map : &b->p->a_map;
        if (is_shared)
            tma_load_to_pair(to, ring_full(b, r), map, group, tile.row + row, k_of(tile, strip));
        else
            tma_load(to, ring_full(b, r), map, group, tile.row + row, k_of(tile, strip), false);
        if (IS_SKINNY)
            break;
    }
}

/* Keeps memory busy while the previous kernel ends. A prefetch to L2 is always safe, because that kernel's writes go
 * through L2 too. Returns how many strips of b it has put in the ring. */
WM_INLINE i32 fetch_weights_early(const block *b, wm_tile tile, weight_box box, strip_range strips) {
    const i32 count = wm_min(b->p->prefetch_strips, strips.last + 1 - strips.first);
    WM_ROLLED
    for (i32 i = 0; i < count; i++) {
        const i32 k = k_of(tile, strips.first + i);
        if (b->p->loads_early) {
            /* These bytes may land before they are expected. The phase stays open, as its arrivals are still due. */
            load_weights(b, tile, box, strips.first + i, {(u32)i, 0});
        } else if (B_TRANSPOSED) {
            WM_ROLLED
            for (i32 row = 0; row < box.arriving; row += SQUARE)
                tma_prefetch(&b->p->b_map, box.group, k, tile.col + row);
        } else if (!PAIR || box.map) {
            tma_prefetch(box.map, box.group, box.row, k);
        }
    }
    return b->p->loads_early ? count : 0;
}

/* The other block of a pair still arrives on this one's barriers, so this one must outlive those arrivals. */
WM_INLINE void outlive_releases(const block *b, ring r) {
    WM_ROLLED
    for (i32 i = 0; PAIR && i < b->p->stages; i++, r = ring_next(b, r))
        ring_wait_empty(b, r);
}

/* Loads only the boxes of a that hold valid rows. */
WM_INLINE void load_operands(const block *b) {
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!tile.readers)
            break;
        const i32 a_rows = rows_to_load(b, tile);
        const weight_box box = weight_box_of(b, tile);
        const strip_range strips = strips_of(b, tile);
        i32 first_to_load = strips.first;
        if (turn == 0) {
            if (STARTS_EARLY && TMA_LOADS_B)
                first_to_load += fetch_weights_early(b, tile, box, strips);
            wait_for_previous_kernel();
        }
        WM_ROLLED
        for (i32 strip = strips.first; strip <= strips.last; strip++, r = ring_next(b, r)) {
            ring_wait_empty(b, r);
            if (MAY_CLAIM)
                barrier_arrive_if(b->memory + NEAR_END_AT, strip == strips.last - CLAIM_STRIPS);
            barrier_expect(ring_full(b, r), (a_rows + B_BOXES * box.arriving) * LINE_BYTES);
            if (TMA_LOADS_B && strip >= first_to_load)
                load_weights(b, tile, box, strip, r);
            if (TMA_LOADS_A)
                load_activations(b, tile, a_rows, strip, r);
        }
        queue_release(b, turn, true);
    }
    outlive_releases(b, r);
}
