/* Each block sorts a layer's slots for itself, into segments whose order follows from the ids alone. */
#pragma once
#include "gemm/direct_rounds.h"
#include "parts/fused_route.h"

/* By one warp. An expert's latest segment is never cleared: it counts only if that segment names the expert. */
WM_INLINE void list_segments(u32 slots, wm_divisor top_k) {
    wm_direct_tables *t = tables();
    const u32 lane = (u32)lane_index(), below = (1U << lane) - 1;
    u32 count = 0, spoiled = 0;
    WM_ROLLED
    for (u32 slot = lane; slot - lane < slots; slot += 32) {
        const i32 expert = slot < slots ? t->experts[slot] : (i32)SKIPPED;
        const u32 token = wm_divide(slot, top_k), alike = __match_any_sync(~0U, expert);
        const u32 open = count && expert >= 0 ? t->latest_segments[expert] : count;
        const u32 before = open < count && t->segments[open].expert == expert ? t->segments[open].rows : 0;
        const u32 place = (before + __popc(alike & below)) % SEGMENT_SLOTS;
        const u32 leaders = __ballot_sync(~0U, expert >= 0 && !place), own = leaders & alike & (2 * below + 1);
        const u32 number = own ? count + __popc(leaders << __clz((i32)own)) - 1 : open;
        const bool is_last = alike >> lane == 1;
        __syncwarp(); /* All have read the segments that are about to grow. */
        if (expert >= 0) {
            wm_direct_segment *s = &t->segments[number];
            s->slots[place] = (u8)slot, s->tokens[place] = (u8)token;
            if (is_last || place == SEGMENT_SLOTS - 1)
                s->expert = (u16)expert, s->rows = (u16)(place + 1);
            if (is_last)
                t->latest_segments[expert] = (u8)number;
        }
        spoiled |= expert == BAD_EXPERT ? 1U << token : 0;
        count += __popc(leaders);
        __syncwarp();
    }
    spoiled = __reduce_or_sync(~0U, spoiled);
    if (lane == 0)
        t->segment_count = count, t->spoiled_tokens = spoiled;
}

WM_INLINE void sort_slots(const wm_slots *s, wm_divisor top_k) {
    const u32 slots = (u32)s->tokens * top_k.value;
    WM_ROLLED
    for (u32 slot = threadIdx.x; slot < slots; slot += blockDim.x) {
        const u32 token = wm_divide(slot, top_k);
        const i32 id = wm_id_of_slot(s, top_k, slot);
        if (SPEC.is_second)
            tables()->weights[slot] = wm_get(&s->weights, 0, (i32)token, (i32)(slot - token * top_k.value));
        tables()->experts[slot] = (short)wm_local_expert(s, id);
    }
    __syncthreads();
    if (threadIdx.x < 32)
        list_segments(slots, top_k);
    __syncthreads();
}
