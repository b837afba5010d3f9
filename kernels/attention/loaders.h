/* Copies queries and keys to shared memory as swizzled lines. Hopper loads keys by TMA, and all else is cp.async. */
#pragma once
#include "attention/work.h"
#include "ptx/barrier.h"
#include "ptx/copy.h"
#include "ptx/shared_memory.h"

enum {
    HEADS = SPEC.heads,
    COLS = OWN_QUERIES * HEADS,
    USES_TMA = SPEC.uses_tma,
    UNITS = SPEC.depth / 16, /* of a line that are used */
    FULL_AT = 0,
    EMPTY_AT = FULL_AT + MQA_MOST_STAGES * 8,
    SHARE_AT = EMPTY_AT + MQA_MOST_STAGES * 8,
};

typedef struct {
    u32 memory, stage, parity;
} ring;

WM_INLINE u32 ring_full(ring r) { return r.memory + FULL_AT + r.stage * 8; }
WM_INLINE u32 ring_empty(ring r) { return r.memory + EMPTY_AT + r.stage * 8; }
WM_INLINE u32 ring_keys(const wm_mqa_params *p, ring r) {
    return r.memory + wm_mqa_ring_at(FRAME, p->stages) + r.stage * MQA_STAGE_BYTES;
}
WM_INLINE u32 ring_scales(ring r) { return r.memory + MQA_SCALES_AT + r.stage * MQA_STRIP_KEYS * 4; }

WM_INLINE ring ring_next(const wm_mqa_params *p, ring r) {
    const bool wraps = r.stage + 1 == (u32)p->stages;
    return {r.memory, wraps ? 0 : r.stage + 1, r.parity ^ wraps};
}

/* A consumer with no queries in a team still keeps up, because the barriers count it. */
WM_INLINE ring ring_skip(const wm_mqa_params *p, ring r, i32 strips) {
    WM_ROLLED
    for (; strips > 0; strips--, r = ring_next(p, r)) {
        barrier_wait(ring_full(r), r.parity);
        arrive_as_warp(ring_empty(r), true);
    }
    return r;
}

/* By a warpgroup. Heads and queries that do not exist are zero. */
WM_INLINE void load_queries(const wm_mqa_params *p, u32 to, i32 first, i32 count) {
    enum { LINES_AT_ONCE = 128 / UNITS };
    const i32 line = (i32)(threadIdx.x % 128 / UNITS), unit = (i32)(threadIdx.x % UNITS);
    const i32 query = line / HEADS, head = line % HEADS, heads = unit * 16 < p->depth ? p->heads - head : 0;
    const char *from = (const char *)p->q.data + wm_offset(&p->q, first + query, head, 0) + unit * 16;
    WM_UNROLL
    for (i32 i = 0; i < COLS; i += LINES_AT_ONCE)
        if (COLS >= LINES_AT_ONCE || line < COLS)
            vector_load_or_zero(to + unit_offset(line, unit) + i * LINE_BYTES,
                                from + wm_offset(&p->q, i / HEADS, i % HEADS, 0),
                                query + i / HEADS < count && i % HEADS < heads);
}

/* No key can be asked for until its page is known, and the table has left L2 since the last layer. One warp of each
 * block fetches a part of it, the first pages first. */
WM_INLINE void prefetch_pages(const wm_mqa_params *p) {
    enum { PAGES_AT_ONCE = 8 };
    const u32 turn = blockIdx.x * 32 + (u32)lane_index();
    const i32 sequence = (i32)(turn % (u32)p->sequences), number = (i32)(turn / (u32)p->sequences * PAGES_AT_ONCE);
    if ((i64)number * p->page_keys.value < p->key_count)
        prefetch_sector((const char *)p->pages.data +
                        wm_offset(&p->pages, 0, sequence, number) * (p->pages.type == TYPE_INT64 ? 8 : 4));
}

/* A small call is a chain of first loads from each tensor. This takes 0.1 us off it on an H100. */
WM_INLINE void touch_tensors(const wm_mqa_params *p) {
    if (!p->key_count || !p->page_count || !p->cols || !p->heads || !p->depth)
        return;
    prefetch_sector(p->q.data);
    prefetch_sector(p->keys.data);
    prefetch_sector(p->key_scale.data);
    prefetch_sector(p->weights.data);
    prefetch_sector(p->logits.data);
    prefetch_sector(p->ends.data);
    prefetch_sector(p->pages.data);
}

/* Where a lane's few neighbouring keys of a strip lie. */
enum { LANE_KEYS = MQA_STRIP_KEYS / 32 };
typedef struct {
    i32 page, place; /* The page is negative if it is bad. */
} source;

WM_INLINE source source_of(const wm_mqa_params *p, team t, i32 strip) {
    i32 place = strip * MQA_STRIP_KEYS + lane_index() * LANE_KEYS;
    const i32 page = IS_PAGED && place < t.end_key ? wm_page_of(p, t.sequence, place, &place) : 0;
    return {page, place};
}

/* Lines of keys that are not loaded reach no logit. */
WM_INLINE void copy_keys(const wm_mqa_params *p, ring r, source from, i32 keys_left) {
    enum { LINES_AT_ONCE = 32 / UNITS };
    const i32 lane = lane_index(), line = lane / UNITS, unit = lane % UNITS;
    const char *keys = (const char *)p->keys.data + line * p->keys.row_stride + unit * 16;
    const i64 own_offset = from.page < 0 ? -1 : wm_offset(&p->keys, from.page, from.place, 0);
    const u32 to = ring_keys(p, r);
    WM_UNROLL
    for (i32 first = 0; first < MQA_STRIP_KEYS; first += MQA_PAGE_UNIT) {
        const i64 offset = WM_FROM(own_offset, first / LANE_KEYS);
        const i32 lines = (IS_PAGED && offset < 0) || unit * 16 >= p->depth ? 0 : keys_left - line;
        WM_UNROLL
        for (i32 i = 0; i < MQA_PAGE_UNIT; i += LINES_AT_ONCE)
            vector_load_or_zero(to + unit_offset(line + i % 8, unit) + (first + i / 8 * 8) * LINE_BYTES,
                                keys + offset + i * p->keys.row_stride, first + i < lines);
    }
}

/* The same by TMA, which takes a bad page as zeros. Its bytes may land before the arrival that expects them. */
WM_INLINE u32 load_boxes(const wm_mqa_argument *x, ring r, source from, i32 keys_left) {
    const wm_mqa_params *p = &x->mqa;
    const i32 box_keys = IS_PAGED ? p->box_keys : MQA_STRIP_KEYS;
    i32 key = 0;
    WM_ROLLED
    do {
        const i32 page = IS_PAGED ? WM_FROM(from.page, key / LANE_KEYS) : 0,
                  place = WM_FROM(from.place, key / LANE_KEYS);
        if (elect_one())
            tma_load(ring_keys(p, r) + key * LINE_BYTES, ring_full(r), &x->key_map, page, place, 0,
                     IS_PAGED && p->evicts);
        key += box_keys;
    } while (key < wm_min(keys_left, MQA_STRIP_KEYS));
    return key * LINE_BYTES;
}

/* A key in a bad page gets a scale of NaN. */
WM_INLINE void load_scales(const wm_mqa_params *p, ring r, source from, i32 keys_left) {
    const i32 first = lane_index() * LANE_KEYS, count = from.page < 0 ? 0 : keys_left - first;
    const float *scales = (const float *)p->key_scale.data + wm_offset(&p->key_scale, 0, from.page, from.place);
    WM_UNROLL
    for (i32 i = 0; i < LANE_KEYS; i++)
        word_load_if(i < count, ring_scales(r) + (first + i) * 4, scales + i * p->key_scale.col_stride);
    if (from.page < 0) {
        shared_store_4(ring_scales(r) + first * 4, make_uint4(0x7FC00000, 0x7FC00000, 0x7FC00000, 0x7FC00000));
        wm_report(p->status, BAD_ID);
    }
}

/* The loader reaches a team a whole ring before the consumers, which would otherwise stall on memory there. */
WM_INLINE void prefetch_queries(const wm_mqa_params *p, team t) {
    WM_ROLLED
    for (i32 line = lane_index(); line < t.queries * HEADS; line += 32) {
        const i32 query = t.query + line / HEADS, head = line % HEADS;
        if (head >= p->heads)
            continue;
        prefetch_sector((const char *)p->weights.data +
                        wm_offset(&p->weights, 0, query, head) * wm_type_bytes(SPEC.weight_type));
        WM_UNROLL
        for (i32 at = 0; at < SPEC.depth; at += 64)
            if (at < p->depth)
                prefetch_sector((const char *)p->q.data + wm_offset(&p->q, query, head, at));
    }
}

/* One warp runs it. */
WM_INLINE void load_keys(const wm_mqa_argument *x, ring r, share s) {
    const wm_mqa_params *p = &x->mqa;
    bool is_first = true;
    for (team t; next_team(p, &s, &t); is_first = false) {
        if (!is_first)
            prefetch_queries(p, t);
        WM_ROLLED
        for (i32 strip = t.first_strip; strip < t.end_strip; strip++, r = ring_next(p, r)) {
            const source from = source_of(p, t, strip);
            const i32 keys_left = t.end_key - strip * MQA_STRIP_KEYS;
            barrier_wait(ring_empty(r), r.parity ^ 1);
            u32 bytes = 0;
            if constexpr (USES_TMA)
                bytes = load_boxes(x, r, from, keys_left);
            else
                copy_keys(p, r, from, keys_left);
            load_scales(p, r, from, keys_left);
            word_loads_hold_if(true, ring_full(r));
            __syncwarp(); /* Every hold and store is in place before the arrival that could end the phase. */
            if constexpr (!USES_TMA)
                barrier_arrive_if(ring_full(r), lane_index() == 0);
            else if (elect_one())
                barrier_expect(ring_full(r), bytes);
        }
    }
    word_loads_finish();
}
