/* The logits of multi-query attention: their parameters, each query's range of keys, and the kernel's layout. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

enum {
    MQA_STRIP_KEYS = 128, /* of a stage */
    MQA_STAGE_BYTES = MQA_STRIP_KEYS * LINE_BYTES,
    MQA_MOST_STAGES = 8,
    MQA_MOST_HEADS = 128, /* of one query, and usually of all those that a warpgroup multiplies at once */
    MQA_WIDE_COLS = 256,  /* the heads that it takes at once on Hopper, without pages, from 64 heads */
    MQA_PAGE_UNIT = 16,   /* keys that are sure to lie in one page */
};

/* Without pages there is one sequence, and one page. */
typedef struct {
    wm_view q;               /* [query, head, depth] */
    wm_view keys, key_scale; /* [page, key, depth] and [page, key] */
    wm_view weights, logits; /* [query, head] and [query, key] */
    wm_view starts, ends, pages;
    u32 *status;
    i32 sequences, queries; /* the queries of each */
    i32 heads, depth, cols;
    i32 key_count; /* the most that a sequence can have */
    i32 page_count, is_compressed, fills;
    i32 stages, box_keys, evicts; /* The last two are for TMA. */
    wm_divisor page_keys, teams;  /* the latter of a sequence */
} wm_mqa_params;
WM_STATIC_ASSERT(sizeof(wm_mqa_params) == 456, "host and device layouts differ");

typedef struct {
    wm_tensor_map key_map; /* if the spec uses TMA */
    wm_mqa_params mqa;
} wm_mqa_argument;

typedef struct {
    i32 start, end; /* of the keys; equal if there are none */
    i32 shift;      /* the key whose logit is in column 0 */
    bool is_cut;    /* the pages or the columns do not reach as far as was asked; the range is then empty */
} wm_key_range;

/* It reads words and has no branch, so that several ranges can be on their way at once. */
WM_INLINE i32 wm_clamp_index(const wm_view *view, i32 i, i32 least, i32 greatest) {
    const bool is_wide = view->type == TYPE_INT64;
    const i32 *words = (const i32 *)view->data + i * (view->col_stride * (1 + is_wide));
    const i32 low = words[0], high = words[is_wide];
    return wm_max(least, wm_min(greatest, is_wide && high != (low < 0 ? -1 : 0) ? (high < 0 ? least : greatest) : low));
}

WM_INLINE wm_key_range wm_range_of_query(const wm_mqa_params *p, bool is_paged, i32 query) {
    const i32 start = !is_paged && p->starts.type ? wm_clamp_index(&p->starts, query, 0, p->key_count) : 0;
    const i32 wanted = wm_clamp_index(&p->ends, query, start, p->key_count + is_paged);
    const i32 shift = p->is_compressed ? start : 0;
    const i32 end = wm_max(start, shift + wm_min(wm_min(wanted, p->key_count) - shift, p->cols));
    const wm_key_range range = {start, end < wanted ? start : end, shift, end < wanted};
    return range;
}

/* The page that holds a key, or -1 if the table names none. `place` gets the key's place in it. */
WM_INLINE i32 wm_page_of(const wm_mqa_params *p, i32 sequence, i32 key, i32 *place) {
    const i32 number = (i32)wm_divide((u32)key, p->page_keys);
    *place = key - number * (i32)p->page_keys.value;
    const i32 page =
        wm_read_index(p->pages.data, p->pages.type == TYPE_INT64, wm_offset(&p->pages, 0, sequence, number));
    return (u32)page < (u32)p->page_count ? page : -1;
}

/* Each consumer, a warpgroup, takes `queries` at once. `heads` and `depth` are rounded up. */
WM_SPEC(wm_mqa_spec, queries, heads, depth, consumers, is_paged, uses_wgmma, logit_type, weight_type, uses_tma);

typedef struct {
    i32 consumers, threads, resident;
    i32 q_bytes;  /* of one consumer */
    bool is_wide; /* Its consumers need the registers of the warpgroup that loads. */
} wm_mqa_frame;

enum { MQA_ENTRY_REGISTERS = 168, MQA_CONSUMER_REGISTERS = 232, MQA_LOADER_REGISTERS = 40 };

WM_CONSTEXPR wm_mqa_frame wm_mqa_frame_of(wm_mqa_spec spec) {
    const i32 consumers = spec.consumers, cols = spec.queries * spec.heads;
    const i32 resident = consumers > 1 ? 1 : 1 + (cols <= 64) + spec.uses_wgmma;
    const bool is_wide = cols == MQA_WIDE_COLS;
    const wm_mqa_frame s = {consumers, 32 * (4 * consumers + (is_wide ? 4 : 2)), resident, cols * LINE_BYTES, is_wide};
    return s;
}

/* Shared memory has the barriers and the share of the work, then the scales, the queries and the ring. */
enum { MQA_SCALES_AT = 512 };
WM_CONSTEXPR i32 wm_mqa_queries_at(i32 stages) {
    return wm_round_up(MQA_SCALES_AT + stages * MQA_STRIP_KEYS * 4, 1024);
}
WM_CONSTEXPR i32 wm_mqa_ring_at(wm_mqa_frame s, i32 stages) {
    return wm_mqa_queries_at(stages) + s.consumers * s.q_bytes;
}
