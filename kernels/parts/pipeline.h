/* The two queues between a block's roles: tiles from the scheduler, and a ring of operand stages from the loaders.
 * Each slot has a "full" barrier that readers wait on and an "empty" one that writers wait on. */
#pragma once
#include "parts/block.h"

WM_INLINE void init_barriers(u32 first, i32 count, u32 arrivals) {
    WM_UNROLL
    for (i32 i = 0; i < count; i++)
        barrier_init(first + i * 8, arrivals);
    barrier_publish();
}

/* Where the other blocks of a layer's cluster leave their peaks and their claims. */
WM_INLINE void clear_messages(const block *b) {
    if (GATING_BLOCKS > 1 && !IS_SKINNY && b->warp < CONSUMER_WARPS)
        shared_store_4(b->data + threadIdx.x * 16, uint4{});
    if (MAY_CLAIM_IN_LAYER && WORKER_BLOCKS > 1 && threadIdx.x < QUEUE_SLOTS)
        shared_store_2(b->memory + TOLD_AT + threadIdx.x * 8, uint2{});
}

/* One lane in each of four warps does a share, in straight-line code. A barrier for each lane would be ten times
 * slower: the instruction takes one lane at a time, and fences before each. */
WM_INLINE void pipeline_init(const block *b) {
    clear_messages(b);
    if (b->warp >= 4 || !elect_one())
        return;
    enum {
        /* Quantisers take turns at a stage, and copiers share each. */
        WRITERS = USES_TMA + SCALE_LOADERS + GATHERERS + (HAS_COPIERS ? FEEDER_WARPS : QUANTIZES_A),
        RELEASES = (USES_TMEM ? 1 : CONSUMER_WARPS) *
                   (PAIR ? 2 : 1), /* A pair writes both rings, so both blocks release each. */
        QUEUE_READERS = CONSUMER_WARPS + USES_TMEM + USES_TMA + SCALE_LOADERS + GATHERERS + (SPEC.channel_type != 0) +
                        (QUANTIZES_A || HAS_COPIERS ? FEEDER_WARPS : 0),
    };
    const bool does_empty = b->warp % 2;
    if (SPEC.channel_type && b->warp == 3)
        init_barriers(b->memory + CHANNELS_AT, 2, 1);
    if (IS_GATED && IS_SKINNY && b->warp == 2)
        init_barriers(b->memory + SENT_AT, 2, 1);
    if (MAY_CLAIM && b->warp == 3) {
        shared_store_4(b->memory + CLAIMED_AT, uint4{});
        init_barriers(b->memory + NEAR_END_AT, 1, 1);
    }
    if (b->warp < 2)
        init_barriers(b->memory + (does_empty ? EMPTY_AT : FULL_AT), MAX_STAGES, does_empty ? RELEASES : WRITERS);
    else
        init_barriers(b->memory + (does_empty ? QUEUE_EMPTY_AT : QUEUE_FULL_AT), QUEUE_SLOTS,
                      does_empty ? QUEUE_READERS : 1);
}

/* ---- The tile queue. `turn` counts tiles from 0; a tile with no readers ends the queue. ---- */

WM_INLINE void queue_put(const block *b, u32 turn, wm_tile tile) {
    const u32 slot = turn % QUEUE_SLOTS;
    barrier_wait(b->memory + QUEUE_EMPTY_AT + slot * 8, ~(turn / QUEUE_SLOTS) & 1);
    if (elect_one()) {
        shared_store_4(b->memory + QUEUE_AT + slot * 16,
                       make_uint4(tile.group, tile.row, tile.col, tile.rows | tile.readers << 16));
        if (TILES_HAVE_DEPTH)
            shared_store_4(b->memory + QUEUE_DEPTHS_AT + slot * 16, make_uint4(tile.first_k, tile.depth, tile.slot, 0));
        barrier_arrive_if(b->memory + QUEUE_FULL_AT + slot * 8, true);
    }
    __syncwarp();
}

/* A reader may look at a tile again until it releases it, which is cheaper than holding it in registers. */
WM_INLINE wm_tile queue_peek(const block *b, u32 turn) {
    const uint4 v = shared_load_4(b->memory + QUEUE_AT + turn % QUEUE_SLOTS * 16);
    const uint4 w = TILES_HAVE_DEPTH ? shared_load_4(b->memory + QUEUE_DEPTHS_AT + turn % QUEUE_SLOTS * 16) : uint4{};
    return {(i32)v.x, (i32)v.y, (i32)v.z, (u16)v.w, (u16)(v.w >> 16), (i32)w.x, (i32)w.y, (i32)w.z};
}

WM_INLINE wm_tile queue_get(const block *b, u32 turn) {
    barrier_wait(b->memory + QUEUE_FULL_AT + turn % QUEUE_SLOTS * 8, turn / QUEUE_SLOTS & 1);
    return queue_peek(b, turn);
}

/* One lane of each reading warp passes true. */
WM_INLINE void queue_release(const block *b, u32 turn, bool is_leader) {
    barrier_arrive_if(b->memory + QUEUE_EMPTY_AT + turn % QUEUE_SLOTS * 8, is_leader);
}

WM_INLINE void queue_wait_released(const block *b, u32 turn) {
    barrier_wait(b->memory + QUEUE_EMPTY_AT + turn % QUEUE_SLOTS * 8, turn / QUEUE_SLOTS & 1);
}

/* ---- The ring. A stage holds one strip: lines of a, then of b. Their scales are kept apart. ---- */

typedef struct {
    u32 stage, parity;
} ring;

WM_INLINE u32 ring_full(const block *b, ring r) { return b->memory + FULL_AT + r.stage * 8; }
WM_INLINE u32 ring_operands(const block *b, ring r) { return b->data + STAGING_BYTES + r.stage * STAGE_BYTES; }
WM_INLINE u32 ring_scales(const block *b, ring r) { return b->memory + FRAME.scales_at + r.stage * FRAME.scale_bytes; }

WM_INLINE ring ring_next(const block *b, ring r) {
    const bool wraps = r.stage + 1 == (u32)b->p->stages;
    return {wraps ? 0 : r.stage + 1, r.parity ^ wraps};
}

WM_INLINE void ring_wait_empty(const block *b, ring r) {
    barrier_wait(b->memory + EMPTY_AT + r.stage * 8, r.parity ^ 1);
}
WM_INLINE void ring_wait_full(const block *b, ring r) { barrier_wait(ring_full(b, r), r.parity); }
WM_INLINE bool ring_is_full(const block *b, ring r) { return barrier_test(ring_full(b, r), r.parity); }

/* Between finding a stage full and multiplying it. Some of what threads copy lands after they have moved on, so they
 * cannot fence it for wgmma themselves. */
WM_INLINE void ring_fence(void) {
    if (HAS_COPIERS || GATHERS)
        shared_fence_for_async();
}

/* What a consumer lane needs to release stages: lane i tells block i of a pair. */
typedef struct {
    u32 barriers;
    bool takes_part;
} releaser;

WM_INLINE releaser releaser_of(const block *b) {
    const i32 lane = lane_index();
    return {PAIR ? cluster_address(b->memory + EMPTY_AT, lane & 1) : b->memory + EMPTY_AT, lane < (PAIR ? 2 : 1)};
}

WM_INLINE void ring_release(releaser who, ring r) {
    if (PAIR)
        barrier_arrive_in_cluster_if(who.barriers + r.stage * 8, who.takes_part);
    else
        barrier_arrive_if(who.barriers + r.stage * 8, who.takes_part);
}

/* A consumer with no rows in a tile still keeps up, because the barriers count it. */
WM_INLINE ring ring_skip(const block *b, releaser who, ring r, i32 strips) {
    WM_ROLLED
    for (; strips > 0; strips--, r = ring_next(b, r)) {
        ring_wait_full(b, r);
        ring_release(who, r);
    }
    return r;
}
