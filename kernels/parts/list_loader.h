/* The role that fills the ring by TMA for a list of problems, each with maps of its own. One thread runs it. */
#pragma once
#include "parts/tma_loader.h"

/* A tile's rows of one operand, in whole boxes. */
typedef struct {
    const wm_tensor_map *map;
    i32 first, rows, box_rows;
    bool is_transposed, is_shared, evicts;
} boxes;

/* A pair that shares the operand loads every other box each. */
WM_INLINE void load_boxes(const block *b, boxes s, u32 to, ring r, i32 k) {
    WM_ROLLED
    for (i32 row = s.is_shared ? b->rank * s.box_rows : 0; row < s.rows; row += s.box_rows << s.is_shared) {
        const i32 line = s.is_transposed ? k : s.first + row, item = s.is_transposed ? s.first + row : k;
        if (s.is_shared)
            tma_load_to_pair(to + row * LINE_BYTES, ring_full(b, r), s.map, 0, line, item);
        else
            tma_load(to + row * LINE_BYTES, ring_full(b, r), s.map, 0, line, item, s.evicts);
    }
}

WM_INLINE void load_listed(const block *b) {
    ring r = {0, 0};
    wait_for_previous_kernel();
    for (u32 turn = 0;; turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!tile.readers)
            break;
        const wm_mapped_entry *own = listed_problem(b, tile);
        const i32 cols = wm_max(0, wm_min(TILE_N, (i32)own->entry.n - tile.col));
        const bool evicts = b->p->evict == EVICT_ALWAYS || (b->p->evict == EVICT_IF_READ_ONCE && tile.readers == 1);
        const i32 a_box = wm_listed_box_rows(b->p->box_rows, own->entry.m, A_TRANSPOSED);
        const i32 b_box = wm_listed_box_rows(TILE_N >> (PAIR == PAIR_DOWN), own->entry.n, B_TRANSPOSED);
        const boxes of_a = {&own->maps[MAP_OF_A], tile.row, wm_round_up(tile.rows, a_box), a_box, A_TRANSPOSED,
                            PAIR == PAIR_ACROSS,  false};
        const boxes of_b = {&own->maps[MAP_OF_B], tile.col, wm_round_up(cols, b_box), b_box, B_TRANSPOSED,
                            PAIR == PAIR_DOWN,    evicts};
        WM_ROLLED
        for (i32 k = 0; k < tile.depth; k += STRIP_DEPTH, r = ring_next(b, r)) {
            ring_wait_empty(b, r);
            barrier_expect(ring_full(b, r), (of_a.rows + of_b.rows) * LINE_BYTES);
            load_boxes(b, of_b, ring_operands(b, r) + A_BYTES, r, k);
            load_boxes(b, of_a, ring_operands(b, r), r, k);
        }
        queue_release(b, turn, true);
    }
    outlive_releases(b, r);
}
