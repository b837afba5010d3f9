/* Sums in tensor memory, on their way from the warp that issues products to the four that store results. Where two
 * tiles' sums fit, one is stored while the next is multiplied. */
#pragma once
#include "gemm/descriptors_sm100.h"
#include "parts/epilogue.h"
#include "ptx/tcgen05.h"

enum { ACCUMULATORS = FRAME.accumulators };

/* A ring of one or two slots in tensor memory. The n-th use of it takes slot n % slots. */
typedef struct {
    u32 full_at, empty_at, slots;
} handover;

static constexpr handover SUMS_HANDOVER = {SUMS_FULL_AT, SUMS_EMPTY_AT, ACCUMULATORS};

WM_INLINE u32 barrier_of(const block *b, u32 first, handover h, u32 use) {
    return b->memory + first + use % h.slots * 8;
}

WM_INLINE void wait_until_empty(const block *b, handover h, u32 use) {
    barrier_wait(barrier_of(b, h.empty_at, h, use), ~(use / h.slots) & 1);
    tmem_fence_after_sync();
}

WM_INLINE void wait_until_full(const block *b, handover h, u32 use) {
    barrier_wait(barrier_of(b, h.full_at, h, use), use / h.slots & 1);
    tmem_fence_after_sync();
}

/* For a warp whose own loads or stores of tensor memory have ended. */
WM_INLINE void hand_over_tmem(u32 barrier) {
    tmem_fence_before_sync();
    arrive_as_warp(barrier, true);
}

/* An address has the lane in its high half, and the column in its low. */
WM_INLINE u32 sums_of_turn(u32 memory, u32 turn) { return memory + turn % ACCUMULATORS * TILE_N; }
WM_INLINE u32 spare_columns(u32 memory) { return memory + ACCUMULATORS * TILE_N; }

/* Gives the stage back once the products that read it have ended. */
WM_INLINE void release_stage(const block *b, ring r) {
    if (PAIR)
        tmem_commit_to_pair(b->memory + EMPTY_AT + r.stage * 8);
    else
        tmem_commit(b->memory + EMPTY_AT + r.stage * 8);
}

/* A warp reaches only its own 32 lanes, which are rows of the tile. It takes them 16 at a time, in mma's layout. */
WM_INLINE void store_accumulator(const block *b, u32 memory, u32 turn, wm_tile tile, u32 *stores) {
    const i32 cols = uniform(wm_min(TILE_N, b->p->gemm.schedule.n - tile.col));
    wait_until_full(b, SUMS_HANDOVER, turn);
    WM_ROLLED
    for (i32 top = b->warp * 32; top < wm_min(b->warp * 32 + 32, uniform(tile.rows)); top += 16) {
        WM_ROLLED
        for (i32 left = 0; left < cols; left += PIECE_COLS) {
            float v[SUMS];
            WM_UNROLL
            for (i32 i = 0; i < SUMS; i += 8)
                tmem_start_load(sums_of_turn(memory, turn) + (top << 16) + left + 2 * i, v + i);
            WM_UNROLL
            for (i32 i = 0; i < SUMS; i += 8)
                tmem_finish_load(v + i);
            WM_UNROLL
            for (i32 i = 0; LAYOUT == LAYOUT_K_SHARES && i < SUMS; i++)
                v[i] = tile.depth ? v[i] : 0; /* An empty share has had no product. */
            wm_tile piece = tile;
            piece.col += left;
            store_sums(b, &b->p->gemm, piece, top, v, stores);
            __syncwarp();
        }
    }
    hand_over_tmem(barrier_of(b, SUMS_EMPTY_AT, SUMS_HANDOVER, turn));
}
