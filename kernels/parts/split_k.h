/* Adds up a tile whose K was split over a cluster. Each block leaves its sums in its own shared memory, where the ring
 * was. It then fetches its share of the tile from every block and adds in rank order, so the result is repeatable. */
#pragma once
#include "parts/epilogue.h"

enum {
    CONSUMER_THREADS = 32 * CONSUMER_WARPS,
    SUMS_PITCH = FRAME.sums_pitch,
    ROW_RUNS = TILE_N / 4 + SUMS_SQUARES, /* a run is four neighbouring values */
    /* A thread keeps eight loads in flight: from few blocks if the tile is large, else from all of them. */
    RUNS_AT_ONCE = TILE_M * ROW_RUNS >= 16 * CONSUMER_THREADS  ? 4
                   : TILE_M * ROW_RUNS >= 8 * CONSUMER_THREADS ? 2
                                                               : 1,
    RANKS_AT_ONCE = 8 / RUNS_AT_ONCE,
};

WM_INLINE u32 sum_address(const block *b, i32 row, i32 col) { return b->data + (row * SUMS_PITCH + col) * 4; }

WM_INLINE void split_put(const block *b, const float *v) {
    named_barrier_sync(RING_DONE_BARRIER, CONSUMER_THREADS); /* Every consumer is done with the ring. */
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += RUN) {
        const place at = place_of(b->warp * 16, i);
        if (IS_SKINNY)
            shared_store(sum_address(b, at.row, at.col), wm_bits(v[i]));
        else if (TILE_M >= SLAB_ROWS || at.row < TILE_M)
            shared_store_2(sum_address(b, at.row, at.col), make_uint2(wm_bits(v[i]), wm_bits(v[i + 1])));
    }
}

/* Runs first, first + CONSUMER_THREADS, ... of the tile. Those past `count` repeat the last and are not stored. */
WM_INLINE void split_add_runs(const block *b, wm_tile tile, u32 first, u32 count) {
    const wm_gemm_params *p = &b->p->gemm;
    float sums[RUNS_AT_ONCE][4] = {};
    WM_ROLLED
    for (i32 rank = 0; rank < p->split; rank += RANKS_AT_ONCE) {
        float4 parts[RANKS_AT_ONCE][RUNS_AT_ONCE];
        WM_UNROLL
        for (i32 i = 0; i < RANKS_AT_ONCE * RUNS_AT_ONCE; i++) {
            const u32 run = min(first + i % RUNS_AT_ONCE * CONSUMER_THREADS, count - 1);
            const i32 from = rank + i / RUNS_AT_ONCE;
            parts[i / RUNS_AT_ONCE][i % RUNS_AT_ONCE] =
                cluster_load_or_zero(from < p->split, sum_address(b, run / ROW_RUNS, run % ROW_RUNS * 4), from);
        }
        WM_UNROLL
        for (i32 i = 0; i < RANKS_AT_ONCE * RUNS_AT_ONCE; i++) {
            const float4 part = parts[i / RUNS_AT_ONCE][i % RUNS_AT_ONCE];
            float *sum = sums[i % RUNS_AT_ONCE];
            sum[0] = add_sums(sum[0], part.x), sum[1] = add_sums(sum[1], part.y);
            sum[2] = add_sums(sum[2], part.z), sum[3] = add_sums(sum[3], part.w);
        }
    }
    WM_UNROLL
    for (i32 i = 0; i < RUNS_AT_ONCE; i++) {
        const u32 run = first + i * CONSUMER_THREADS;
        finish_run_of_4(p, tile, (i32)(run / ROW_RUNS), (i32)(run % ROW_RUNS * 4), sums[i]);
    }
}

WM_INLINE void split_finish(const block *b, wm_tile tile) {
    const u32 count = tile.rows * ROW_RUNS;
    cluster_share_memory();
    WM_ROLLED
    for (u32 first = b->rank * RUNS_AT_ONCE * CONSUMER_THREADS + threadIdx.x; first < count;
         first += b->p->gemm.split * RUNS_AT_ONCE * CONSUMER_THREADS)
        split_add_runs(b, tile, first, count);
    __syncwarp();
    cluster_sync(); /* A block's shared memory must outlive the other blocks' loads from it. */
}
