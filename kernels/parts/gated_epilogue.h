/* The epilogue of a mixture-of-experts layer's first GEMM. Half of a tile's columns are gates and half are their ups,
 * so a thread holds both values of each pair. */
#pragma once
#include "parts/epilogue.h"
#include "ptx/counters.h"
#include "shared/moe.h"

enum { GATED_ROUND_WORDS = 8, GATED_SUMS = GATED_COLS / 2 /* a thread's gates in a slab */ };

/* Eight values of h, from four pairs of gates in BF16 and then their ups. */
WM_INLINE void gate_round(const wm_gemm_params *p, const u32 *pairs, float *h) {
    float g[8], u[8];
    WM_UNROLL
    for (i32 i = 0; i < 8; i++) {
        g[i] = wm_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
        u[i] = wm_float(i % 2 ? pairs[4 + i / 2] & 0xFFFF0000 : pairs[4 + i / 2] << 16);
    }
    /* The epilogue that keeps them is the longer, so it has a copy for gates with no limit. */
    if (SPEC.gate_form == GATE_AND_KEEP && !wm_has_limit(p->gate)) {
        WM_UNROLL
        for (i32 i = 0; i < 8; i++)
            h[i] = wm_apply_free_gate(SPEC.gate, p->gate, g[i], u[i]);
        return;
    }
    WM_UNROLL
    for (i32 i = 0; i < 8; i++)
        h[i] = wm_apply_gate(SPEC.gate, p->gate, g[i], u[i]);
}

/* One round of a transposition among four lanes. Of two neighbouring words each keeps one, and gets the other lane's.
 */
WM_INLINE uint2 trade(u32 first, u32 second, i32 gap) {
    const bool is_later = lane_index() & gap;
    const u32 theirs = __shfl_xor_sync(~0U, is_later ? first : second, gap);
    return is_later ? make_uint2(theirs, second) : make_uint2(first, theirs);
}

/* From a lane's four pairs among 32 columns of a row, to eight neighbours. */
WM_INLINE uint4 neighbours_of(const u32 *pairs) {
    const uint2 early = trade(pairs[0], pairs[1], 1), late = trade(pairs[2], pairs[3], 1);
    const uint2 even = trade(early.x, late.x, 2), odd = trade(early.y, late.y, 2);
    return make_uint4(even.x, odd.x, even.y, odd.y);
}

/* A round is 32 columns of h, of a lane's upper row or its lower one. Its row is counted from the tile's corner. */
WM_INLINE place place_of_round(i32 top, i32 first_col, i32 round) {
    return {top + lane_index() / 4 + (round & 1) * 8, first_col + (round >> 1) * 32 + lane_index() % 4 * 8};
}

/* The sum that starts pair `i` of a round. */
WM_CONSTEXPR i32 sum_of_round(i32 round, i32 i) { return round / 2 * 16 + i * 4 + round % 2 * 2; }

/* `pairs` has four of gates, and then their ups. */
WM_INLINE void keep_round(const wm_sm90_params *p, wm_tile tile, place at, const u32 *pairs) {
    u16 *to = p->fused.kept + (tile.row + at.row) * p->fused.kept_pitch + at.col;
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        const uint4 run = neighbours_of(pairs + 4 * half);
        if (at.row < tile.rows)
            *(uint4 *)(to + half * (p->gemm.schedule.n >> 1)) = run;
    }
}

/* The words of a round. */
WM_INLINE void narrow_round(const float *gates, const float *ups, i32 round, u32 *pairs) {
    WM_UNROLL
    for (i32 i = 0; i < GATED_ROUND_WORDS; i++) {
        const float *v = (i < 4 ? gates : ups) + sum_of_round(round, i % 4);
        pairs[i] = wm_to_16_bits(v[0], v[1], TYPE_BF16);
    }
}

/* ---- For a result in FP8, of which 128 columns share a scale ---- */

/* Turns `ups` into h. Gates and ups are rounded to BF16 first, as they are when moe/gate.cu finds them in memory. */
WM_INLINE void gate_sums(const wm_sm90_params *p, wm_tile tile, i32 top, const float *gates, float *ups) {
    WM_UNROLL
    for (i32 round = 0; round < GATED_SUMS / 8; round++) {
        u32 pairs[GATED_ROUND_WORDS];
        float h[8];
        narrow_round(gates, ups, round, pairs);
        if (SPEC.gate_form == GATE_AND_KEEP)
            keep_round(p, tile, place_of_round(top, tile.col / 2, round), pairs);
        gate_round(&p->gemm, pairs, h);
        WM_UNROLL
        for (i32 i = 0; i < 8; i++)
            ups[sum_of_round(round, i / 2) + i % 2] = h[i];
    }
}

/* `peaks` are the largest magnitudes in a lane's two rows. */
WM_INLINE void share_peaks_of_lanes(float *peaks) {
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        peaks[i % 2] = fmaxf(peaks[i % 2], __shfl_xor_sync(~0U, peaks[i % 2], 1 + i / 2));
}

/* Among the warps that have the same rows, one in each block of the cluster. A row's four lanes each tell one of them,
 * and then each read what one has told.
 *
 * Two buffers take turns, and a sign bit says which lap a peak is from. They start as zeros. No warp can get two turns
 * ahead, and none is told anything that it will not wait for. */
WM_INLINE void share_peaks_of_blocks(const block *b, float *peaks, u32 turn) {
    const i32 other = lane_index() % GATING_BLOCKS;
    const u32 own = b->data + (b->warp * 2 + turn % 2) * PEAKS_BYTES + lane_index() * 8, lap = ~turn / 2 << 31;
    cluster_store_word_pair(cluster_address(own + (b->rank - other) * 8, other),
                            make_uint2(wm_bits(peaks[0]) | lap, wm_bits(peaks[1])));
    uint2 told;
    u32 looks = 0;
    do {
        told = cluster_load_word_pair(own);
        bound_wait(looks++);
    } while (__any_sync(~0U, (told.x ^ lap) >> 31));
    peaks[0] = fabsf(wm_float(told.x)), peaks[1] = wm_float(told.y);
    share_peaks_of_lanes(peaks);
}

/* `v` has this lane's pairs of one row, four values apart. The lanes trade until each has eight neighbours. */
WM_INLINE void store_quantized_row(const block *b, wm_tile tile, i32 row, const float *v, float peak) {
    const wm_gemm_params *p = &b->p->gemm;
    const float scale = wm_scale_for(p->static_d_scale, peak, TYPE_E4M3, p->power_of_two), factor = 1.0F / scale;
    const i32 lane = lane_index();
    char *to = (char *)p->d.data + wm_offset(&p->d, tile.group, tile.row + row, 0) + (tile.col / 2 + lane % 4 * 8);
    WM_UNROLL
    for (i32 i = 0; i < GATED_SUMS; i += 16) {
        u32 pairs[4];
        WM_UNROLL
        for (i32 j = 0; j < 4; j++)
            pairs[j] = wm_to_fp8(v[i + 4 * j] * factor, v[i + 4 * j + 1] * factor, TYPE_E4M3);
        const uint2 mixed = trade(pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16, 1);
        const uint2 run = trade(__byte_perm(mixed.x, mixed.y, 0x5410), __byte_perm(mixed.x, mixed.y, 0x7632), 2);
        if (row < tile.rows)
            *(uint2 *)(to + i * 2) = run;
    }
    const i32 which = tile.col / (2 * SCALE_BLOCK);
    if (row < tile.rows && lane % 4 == 0 && (GATING_BLOCKS == 1 || b->rank == 0))
        ((float *)p->d_scale.data)[wm_offset(&p->d_scale, tile.group, tile.row + row, which)] = scale;
}

/* Stores a warp's 16 rows. `turn` counts its calls. */
WM_INLINE void store_gated(const block *b, wm_tile tile, i32 top, const float *gates, float *ups, u32 *turn) {
    float peaks[2] = {};
    gate_sums(b->p, tile, top, gates, ups);
    WM_UNROLL
    for (i32 i = 0; i < GATED_SUMS; i++)
        peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], fabsf(ups[i]));
    share_peaks_of_lanes(peaks);
    if (GATING_BLOCKS > 1)
        share_peaks_of_blocks(b, peaks, (*turn)++);
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        store_quantized_row(b, tile, top + lane_index() / 4 + i * 8, ups + 2 * i, peaks[i]);
}

/* ---- For a result in BF16 ---- */

/* Rounds the sums, and puts them in the order of the rounds: each has four words of gates, and then their ups. */
WM_INLINE void narrow_for_gate(const float *sums, u32 *pairs) {
    WM_UNROLL
    for (i32 round = 0; round < SUMS / 16; round++)
        narrow_round(sums, sums + SUMS / 2, round, pairs + round * GATED_ROUND_WORDS);
}

WM_INLINE void store_gated_round(const wm_sm90_params *all, wm_tile tile, i32 top, i32 round, const u32 *pairs) {
    const wm_gemm_params *p = &all->gemm;
    u32 words[4];
    float h[8];
    gate_round(p, pairs, h);
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        words[i] = wm_to_16_bits(h[2 * i], h[2 * i + 1], TYPE_BF16);
    const uint4 run = neighbours_of(words);
    const place at = place_of_round(top, tile.col / 2, round);
    if (at.row < tile.rows)
        *(uint4 *)vector_at(&p->d, TYPE_BF16, {tile.group, tile.row + at.row, at.col}) = run;
    if (SPEC.gate_form == GATE_AND_KEEP)
        keep_round(all, tile, at, pairs);
}
