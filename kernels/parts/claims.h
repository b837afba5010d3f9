/* Hands a dense call's tiles to whichever worker is free, after a first that is its own. So a block that starts late,
 * because other kernels hold its SM, is left with only that one.
 *
 * Nothing clears the counter beforehand. A key beside it, which no earlier contents of the workspace will match, says
 * that it has been set; and the last claim takes the key away again. */
#pragma once
#include "parts/pipeline.h"

/* The only wait is for a thread that is running, and has two stores left to make. */
WM_INLINE void open_counter(wm_tile_counter *c, u64 key) {
    if (atomicExch(&c->taken, key) != key) {
        c->claims = 0;
        __threadfence();
        atomicExch(&c->ready, key);
    }
    while (*(volatile u64 *)&c->ready != key)
        __nanosleep(100);
    __threadfence();
}

/* Each tile that is done leads to one claim. */
WM_INLINE u32 claim_from_counter(const block *b, u32 turn) {
    wm_tile_counter *c = (wm_tile_counter *)b->p->gemm.workspace;
    if (turn == 1) {
        wait_for_previous_kernel();
        open_counter(c, b->p->counter_key);
    }
    barrier_wait(b->memory + NEAR_END_AT, ~turn & 1);
    const u32 claim = atomicAdd(&c->claims, 1);
    if (claim == b->p->gemm.schedule.tiles - 1)
        c->taken = c->ready = 0;
    return (u32)b->p->gemm.schedule.workers + claim;
}

/* A layer's tiles are claimed because they differ in height. Its dispatch has cleared the counter. A claim is made once
 * the tile before it has begun, which leaves time to find its group. */
enum { DEALT_IN_LAYER = 2 }; /* a worker's first tiles, which need no claim */

WM_INLINE u32 claim_in_layer(const block *b, u32 turn) {
    queue_wait_released(b, turn - DEALT_IN_LAYER);
    return DEALT_IN_LAYER * (u32)b->p->gemm.schedule.workers + atomicAdd(b->p->tile_counter, 1);
}

/* The first block of a cluster tells the others, with the turn beside the number. It cannot get a lap of slots ahead.
 */
WM_INLINE u32 claim_tile(const block *b, u32 turn) {
    const u32 slot = b->memory + TOLD_AT + turn % (MAY_CLAIM ? 2 : QUEUE_SLOTS) * 8;
    uint2 told = {};
    if (lane_index() == 0 && b->rank == 0) {
        told = make_uint2(MAY_CLAIM ? claim_from_counter(b, turn) : claim_in_layer(b, turn), turn);
        WM_UNROLL
        for (i32 rank = 1; rank < WORKER_BLOCKS; rank++)
            cluster_store_word_pair(cluster_address(slot, rank), told);
    }
    while (WORKER_BLOCKS > 1 && lane_index() == 0 && told.y != turn) {
        __nanosleep(200);
        told = cluster_load_word_pair(slot);
    }
    return (u32)uniform((i32)told.x);
}
