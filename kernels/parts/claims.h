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

WM_INLINE u32 claim_slot(const block *b, u32 turn) { return b->memory + CLAIMED_AT + turn % 2 * 8; }

/* The first block of a pair tells the other, with the turn beside the number. It cannot get two turns ahead. */
WM_INLINE u32 claim_tile(const block *b, u32 turn) {
    uint2 told = {};
    if (lane_index() == 0 && b->rank == 0) {
        told = make_uint2(claim_from_counter(b, turn), turn);
        if (PAIR)
            cluster_store_word_pair(cluster_address(claim_slot(b, turn), 1), told);
    }
    while (PAIR && lane_index() == 0 && told.y != turn) {
        __nanosleep(200);
        told = cluster_load_word_pair(claim_slot(b, turn));
    }
    return (u32)uniform((i32)told.x);
}
