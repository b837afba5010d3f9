/* Each block of a routed kernel sorts the slots for itself, into segments whose order follows from the ids alone. */
#pragma once
#include "moe/routed_block.h"
#include "shared/route.h"

WM_INLINE void route_tokens(block *b) {
    constexpr wm_route_spec spec = WM_ROUTE_SPEC_OF(SPEC);
    wm_route_params route = b->p->route;
    i32 keys[wm_max(1, SPEC.lane_keys)];
    route.ids = {TABLE(b, i32, routes), 0, route.top_k, 1, TYPE_INT32};
    route.weights = {TABLE(b, i32, routes) + route.tokens * route.top_k, 0, route.top_k, 1, TYPE_FP32};
    if (b->warp < route.tokens)
        wm_route_token(&route, spec, b->warp, keys);
    b->slots.ids = route.ids;
    b->slots.weights = route.weights;
    __syncthreads();
}

WM_INLINE i32 read_slot(const block *b, u32 slot) {
    const i32 expert = expert_of_slot(b->p, &b->slots, slot);
    if (!IS_SECOND && blockIdx.x == gridDim.x - 1) {
        leave_for_combine(b->p, &b->slots, slot, expert);
        if (ROUTES)
            ((float *)b->p->route.weights.data)[slot] = ((const float *)b->slots.weights.data)[slot];
    }
    return expert;
}

/* With a lane for each slot, one warp does it all by votes, and the first loads start half a microsecond sooner. */
WM_INLINE void list_by_votes(const block *b) {
    const i32 slot = lane_index();
    const i32 expert = slot < b->slots.tokens * b->slots.top_k ? read_slot(b, (u32)slot) : SKIPPED;
    const u32 below = (1U << slot) - 1, alike = __match_any_sync(~0U, expert), rows = b->p->segment_rows.value;
    const u32 rank = __popc(alike & below), place = rank - wm_divide(rank, b->p->segment_rows) * rows;
    const u32 leaders = __ballot_sync(~0U, expert >= 0 && !place);
    const u32 leader = 31 - __clz(leaders & alike & (below | 1U << slot)),
              segment = __popc(leaders & ((1U << leader) - 1));
    if (expert >= 0)
        TABLE(b, short, list)[segment * rows + place] = (short)slot;
    if (expert >= 0 && !place)
        TABLE(b, wm_slot_segment, segments)[segment] = {(u32)expert, min(rows, __popc(alike) - rank), segment * rows};
    if (slot == 0)
        TABLE(b, i32, counts)[b->slots.experts] = __popc(leaders);
}

WM_INLINE void count_slots(const block *b) {
    WM_ROLLED
    for (u32 slot = threadIdx.x; slot < (u32)(b->slots.tokens * b->slots.top_k); slot += ROUTED_THREADS) {
        const i32 expert = TABLE(b, short, expert_of_slot)[slot] = (short)read_slot(b, slot);
        if (expert >= 0)
            atomicAdd(&TABLE(b, u32, counts)[expert], 1);
    }
}

/* An expert's segments, in the high half of a word, and its entries in the list. */
WM_INLINE u32 share_of(const block *b, i32 expert) {
    const wm_divisor rows = b->p->segment_rows;
    const u32 count = expert < b->slots.experts ? TABLE(b, u32, counts)[expert] : 0;
    return wm_divide(count + rows.value - 1, rows) << 16 | count;
}

/* Each warp takes 32 experts, and adds up those before them for itself. The total follows the last expert's count. */
WM_INLINE void list_segments(const block *b, i32 first) {
    const i32 expert = first + lane_index();
    const u32 own = share_of(b, expert), rows = b->p->segment_rows.value;
    u32 before = 0, end = own;
    WM_ROLLED
    for (i32 other = lane_index(); other < first; other += 32)
        before += share_of(b, other);
    WM_RUNNING_SUM(end);
    end += __reduce_add_sync(~0U, before);
    u32 segment = (end - own) >> 16;
    if (own)
        TABLE(b, u32, next_entries)[expert] = (u16)(end - own);
    WM_ROLLED
    for (u32 entry = (u16)(end - own); entry < (u16)end; entry += rows)
        TABLE(b, wm_slot_segment, segments)[segment++] = {(u32)expert, min(rows, (u16)end - entry), entry};
    if (expert == b->slots.experts - 1)
        TABLE(b, u32, counts)[expert + 1] = end >> 16;
}

/* One warp does this, in the order of the slots: all blocks must cut an expert's slots into the same segments. */
WM_INLINE void list_slots(const block *b) {
    const i32 slots = b->slots.tokens * b->slots.top_k;
    for (i32 slot = lane_index(); slot - lane_index() < slots; slot += 32) {
        const i32 expert = slot < slots ? TABLE(b, short, expert_of_slot)[slot] : SKIPPED;
        const u32 alike = __match_any_sync(~0U, expert), rank = __popc(alike & ((1U << lane_index()) - 1));
        const u32 first = expert >= 0 && !rank ? atomicAdd(&TABLE(b, u32, next_entries)[expert], __popc(alike)) : 0;
        const u32 entry = WM_FROM(first, WM_LOWEST_BIT(alike)) + rank;
        if (expert >= 0)
            TABLE(b, short, list)[entry] = (short)slot;
    }
}

WM_INLINE void list_by_counts(const block *b) {
    WM_ROLLED
    for (i32 expert = (i32)threadIdx.x; expert < b->slots.experts; expert += ROUTED_THREADS)
        TABLE(b, u32, counts)[expert] = 0;
    __syncthreads();
    count_slots(b);
    __syncthreads();
    WM_ROLLED
    for (i32 first = b->warp * 32; first < b->slots.experts; first += ROUTED_THREADS)
        list_segments(b, first);
}

/* The loader needs only the segments, and goes ahead. */
WM_INLINE void sort_slots(block *b) {
    const bool votes = b->slots.tokens * b->slots.top_k <= 32;
    if constexpr (ROUTES)
        route_tokens(b);
    if (!votes)
        list_by_counts(b);
    else if (b->warp == LOADER)
        list_by_votes(b);
    __syncthreads();
    b->segments = uniform(TABLE(b, i32, counts)[b->slots.experts]);
    if (votes || b->warp == LOADER)
        return;
    if (b->warp == 0)
        list_slots(b);
    named_barrier_sync(LIST_BARRIER, LOADER * 32);
}

/* Negative if the segment has no such row. */
WM_INLINE i32 slot_in(const block *b, wm_slot_segment s, i32 row) {
    return row < (i32)s.rows ? TABLE(b, short, list)[s.first + row] : SKIPPED;
}
