/* Stores results whose rows may start anywhere, from a band: eight rows, each of which four lanes share.
 *
 * A store costs as much as the sectors that it touches. Item by item, each would touch all of the band's. So the lanes
 * first trade pairs of values, until a store covers whole rows. */
#pragma once
#include "parts/results.h"
#include "ptx/control.h"

/* The earlier lane gets both `early` values, and the later one both `late` ones. */
WM_INLINE void trade(float *early, float *late, i32 lanes_apart) {
    const bool is_later = lane_index() & lanes_apart;
    const float got = __shfl_xor_sync(~0U, is_later ? *early : *late, lanes_apart);
    *early = is_later ? got : *early;
    *late = is_later ? *late : got;
}

/* Where d lies the other way, the lanes already hold its neighbours. */
WM_INLINE bool trades_pairs(const wm_view *d) { return d->col_stride == 1; }

WM_INLINE void trade_pairs(const wm_view *d, float *v, i32 count) {
    if (!trades_pairs(d))
        return;
    WM_UNROLL
    for (i32 gap = count / 2; gap > 1; gap /= 2) {
        WM_UNROLL
        for (i32 i = 0; i < count; i++)
            if (!(i & gap))
                trade(&v[i], &v[i + gap], 32 / count * gap);
    }
}

/* After the trade, the band's row that has the pair at `i` of a run; and its place in that row's run. */
WM_INLINE i32 row_of_pair(const wm_view *d, i32 i, i32 count) {
    return trades_pairs(d) ? i * 8 / count + lane_index() / 4 % (16 / count) : lane_index() / 4;
}
WM_INLINE i32 place_of_pair(const wm_view *d, i32 i, i32 count) {
    return trades_pairs(d) ? lane_index() / (64 / count) * 2 : i;
}

WM_INLINE void write_pair(wm_view d, wm_place at, const float *v) {
    d.is_vector = trades_pairs(&d) && (u64)vector_at(&d, D_TYPE, at) % (2 * wm_type_bytes(D_TYPE)) == 0;
    write_values(&d, D_TYPE, false, at, v, 2);
}

/* ---- Bands of 128 bytes, where a store is a line of one row ---- */

enum { HAS_PAIRS = wm_is_16_bit(D_TYPE), LINE_VALUES = HAS_PAIRS ? 64 : 32, LINE_WORDS = 8 /* of a lane */ };

WM_INLINE float pair_as_word(const float *v) { return wm_float(wm_to_16_bits(v[0], v[1], D_TYPE)); }

/* The lanes hold the line's pairs in order. If it starts within a word, each passes a value to the one before. */
WM_INLINE void write_line_of_pairs(u16 *to, i32 valid, u32 word) {
    const u32 skipped = (u32)(u64)to / 2 % 2;
    const u32 shifted = __funnelshift_r(word, __shfl_down_sync(~0U, word, 1), 16 * skipped);
    const i32 col = 2 * lane_index() + (i32)skipped, last = wm_min(valid, LINE_VALUES) - 1;
    if (col < last)
        *(u32 *)(to + col) = shifted;
    if (col == last)
        to[col] = (u16)shifted;
    if (col == 1 && last >= 0)
        to[0] = (u16)word;
}

/* A lane's words are for row lane / 4, in runs of `run` values: 2 as mma leaves them, or in 16 bits 8. */
WM_INLINE void write_lines(const wm_view *d, wm_place corner, i32 rows, float *words, i32 run) {
    WM_UNROLL
    for (i32 gap = LINE_WORDS / 2; gap; gap /= 2) {
        WM_UNROLL
        for (i32 i = 0; i < LINE_WORDS; i++)
            if (!(i & gap))
                trade(&words[i], &words[i + gap], 4 * gap);
    }
    /* The lane that now holds this one's pair, after runs of 8; and in 32 bits, the column that this one holds. */
    [[maybe_unused]] const i32 lane = lane_index(), holder = lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4,
                               col = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
    char *to = vector_at(d, D_TYPE, corner);
    WM_UNROLL
    for (i32 i = 0; i < LINE_WORDS; i++, to += d->row_stride * wm_type_bytes(D_TYPE)) {
        asm volatile("" : "+l"(to)); /* Or else each row's offset is hoisted into registers of its own. */
        const i32 valid = i < rows ? corner.valid : 0;
        if constexpr (HAS_PAIRS)
            write_line_of_pairs((u16 *)to, valid, wm_bits(run == 2 ? words[i] : __shfl_sync(~0U, words[i], holder)));
        else if (col < valid)
            ((float *)to)[col] = words[i];
    }
}

/* For a kernel whose lanes have runs of eight. */
WM_INLINE bool keeps_runs(const wm_view *d) { return !RUNS_ARE_ALIGNED && HAS_PAIRS && trades_pairs(d); }

WM_INLINE void write_or_keep_run(const wm_view *d, wm_place at, const float *v, float *words) {
    WM_UNROLL
    for (i32 i = 0; HAS_PAIRS && i < 4; i++)
        words[i] = pair_as_word(v + 2 * i);
    if (!keeps_runs(d))
        write_run(d, at, v, 8);
}
