/* The two roles that copy block scales into the ring, one warp each. */
#pragma once
#include "parts/pipeline.h"
#include "ptx/copy.h"

/* One operand's scales for a tile: `count` words a strip, copied as they lie, whatever their strides. */
typedef struct {
    const u32 *bulk_from; /* an aligned run of words goes in one copy */
    const u32 *lane_from; /* each of the rest is loaded by one lane */
    i32 bulk_words, lane_words;
} scale_run;

WM_INLINE scale_run scales_of_rows(const wm_view *view, i32 group, i32 row, i32 rows, i32 first_col) {
    const u32 *from = (const u32 *)view->data + wm_offset(view, group, row, first_col);
    const bool is_aligned = view->row_stride == 1 && view->col_stride % 4 == 0 && (u64)from % 16 == 0;
    const i32 bulk_words = uniform(is_aligned ? rows & ~3 : 0);
    return {from, from + (bulk_words + lane_index()) * view->row_stride, bulk_words, uniform(rows) - bulk_words};
}

/* The row of b's scales for one of a tile's scales in the ring, where rows of b share each. */
WM_INLINE i32 block_row_of(const wm_gemm_params *g, wm_tile tile, i32 place) {
    const i32 col = IS_GATED ? (tile.col + place % 2 * g->schedule.n) / 2 : tile.col + place * SCALE_COLS;
    return wm_min(col, g->schedule.n - 1) / SPEC.b_scale_rows;
}

WM_INLINE scale_run scales_of_tile(const block *b, bool of_a, wm_tile tile, i32 first_col) {
    const wm_gemm_params *g = &b->p->gemm;
    if (of_a)
        return scales_of_rows(&g->a_scale, wm_row_group(LAYOUT, tile.group), tile.row, tile.rows, first_col);
    if (SPEC.b_scale_per_row)
        return scales_of_rows(&g->b_scale, tile.group, tile.col, wm_max(0, wm_min(TILE_N, g->schedule.n - tile.col)),
                              first_col);
    const i32 row = block_row_of(g, tile, lane_index());
    return {nullptr, (const u32 *)g->b_scale.data + wm_offset(&g->b_scale, tile.group, row, first_col), 0,
            TILE_N / SCALE_COLS};
}

/* A part of the last strip that lies past K multiplies zeros, by the last scale that there is. */
WM_INLINE bool is_within_k(const block *b, i32 strip, i32 part) {
    return part == 0 || strip * STRIP_DEPTH + part * (STRIP_DEPTH / STRIP_PARTS) < b->p->gemm.schedule.k;
}

/* A strip of a small tile lasts some 200 clocks, which this loop must beat: it only moves pointers along. */
WM_INLINE void copy_scales(const block *b, bool of_a) {
    const wm_view *view = of_a ? &b->p->gemm.a_scale : &b->p->gemm.b_scale;
    const bool is_packed = of_a ? A_SCALE_PACKED : B_SCALE_PACKED;
    const i32 lane = lane_index(), most_words = of_a ? TILE_M : TILE_N / SCALE_COLS,
              parts = is_packed ? 1 : STRIP_PARTS;
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const strip_range strips = strips_of(b, tile);
        scale_run run = scales_of_tile(b, of_a, tile, strips.first * STRIP_PARTS / (is_packed ? 4 : 1));
        if (turn == 0)
            wait_for_previous_kernel();
        WM_ROLLED
        for (i32 strip = strips.first; strip <= strips.last; strip++, r = ring_next(b, r)) {
            const u32 to = ring_scales(b, r) + (of_a ? A_SCALES_AT : 0), full = ring_full(b, r);
            ring_wait_empty(b, r);
            if (run.lane_words) {
                const u32 *first = run.lane_from;
                WM_UNROLL
                for (i32 part = 0; part < parts; part++) {
                    const u32 *from = first += part && is_within_k(b, strip, part) ? view->col_stride : 0;
                    const u32 lane_to = to + part * PART_SCALE_BYTES + (run.bulk_words + lane) * 4;
                    word_load_if(lane < run.lane_words, lane_to, from);
                    WM_ROLLED /* Unrolled, it would need more registers than a loader has. */
                    for (i32 i = 32; most_words > 32 && i < run.lane_words; i += 32)
                        word_load_if(i + lane < run.lane_words, lane_to + i * 4, from += 32 * view->row_stride);
                }
                word_loads_hold_if(lane < run.lane_words, full);
                __syncwarp(); /* Every hold is in place before the arrival that could end the phase. */
            }
            if (!run.bulk_words) {
                barrier_arrive_if(full, lane == 0);
            } else if (elect_one()) {
                const u32 *from = run.bulk_from;
                shared_fence_for_async(); /* The consumers' loads of the stage's last scales come first. */
                barrier_expect(full, parts * run.bulk_words * 4);
                WM_UNROLL
                for (i32 part = 0; part < parts; part++)
                    bulk_load(to + part * PART_SCALE_BYTES, full,
                              from += part && is_within_k(b, strip, part) ? view->col_stride : 0, run.bulk_words * 4);
            }
            if (!is_packed || strip % (4 / STRIP_PARTS) == 4 / STRIP_PARTS - 1) {
                run.bulk_from += parts * view->col_stride;
                run.lane_from += parts * view->col_stride;
            }
        }
        queue_release(b, turn, lane == 0);
    }
    word_loads_finish();
}

/* No asynchronous copy can widen 8 or 16 bits. The loads mostly hit L1 if a row's scales are neighbours. */
WM_INLINE void widen_scales(const block *b, bool of_a, i32 type) {
    const wm_gemm_params *g = &b->p->gemm;
    const wm_view *view = of_a ? &g->a_scale : &g->b_scale;
    const bool has_blocks = !of_a && !SPEC.b_scale_per_row;
    ring r = {0, 0};
    wait_for_previous_kernel();
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        const strip_range strips = strips_of(b, tile);
        const i32 count = of_a         ? tile.rows
                          : has_blocks ? TILE_N / SCALE_COLS
                                       : wm_min(TILE_N, g->schedule.n - tile.col);
        const i32 row = has_blocks ? block_row_of(g, tile, lane_index()) : (of_a ? tile.row : tile.col) + lane_index();
        const i32 bytes = wm_type_bytes(type);
        const char *first =
            (const char *)view->data + bytes * wm_offset(view, of_a ? wm_row_group(LAYOUT, tile.group) : tile.group,
                                                         row, strips.first * STRIP_PARTS);
        WM_ROLLED
        for (i32 strip = strips.first; strip <= strips.last;
             strip++, r = ring_next(b, r), first += bytes * view->col_stride) {
            WM_ROLLED
            for (i32 part = 0; part < STRIP_PARTS; part++) {
                const char *from = first += part && is_within_k(b, strip, part) ? bytes * view->col_stride : 0;
                u32 code = lane_index() < count ? load_item(from, bytes) : 0;
                ring_wait_empty(b, r);
                WM_ROLLED
                for (i32 i = lane_index(); i < count; i += 32) {
                    shared_store(ring_scales(b, r) + part * PART_SCALE_BYTES + (of_a ? A_SCALES_AT : 0) + i * 4,
                                 wm_bits(bytes == 1 ? wm_from_ue8m0(code, 0) : wm_from_16_bits(code, type)));
                    code = !has_blocks && i + 32 < count ? load_item(from += 32 * bytes * view->row_stride, bytes) : 0;
                }
            }
            __syncwarp(); /* Every lane's store comes before the arrival. */
            barrier_arrive_if(ring_full(b, r), lane_index() == 0);
        }
        queue_release(b, turn, lane_index() == 0);
    }
}

/* A strip's exponents for a row of b lie in one word, which is loaded before the stage is free. */
WM_INLINE void unpack_scales(const block *b) {
    enum { EACH = wm_ceil_div(TILE_N, 32) };
    const wm_gemm_params *g = &b->p->gemm;
    ring r = {0, 0};
    wait_for_previous_kernel();
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        WM_ROLLED
        for (i32 strip = b->first; strip <= b->last; strip++, r = ring_next(b, r)) {
            const u32 *from = (const u32 *)g->b_scale.data +
                              wm_offset(&g->b_scale, tile.group, tile.col + lane_index(), strip * STRIP_PARTS / 4);
            u32 words[EACH];
            WM_UNROLL
            for (i32 i = 0; i < EACH; i++, from += 32 * g->b_scale.row_stride)
                words[i] = i * 32 + lane_index() < wm_min(TILE_N, g->schedule.n - tile.col) ? *from : 0;
            ring_wait_empty(b, r);
            WM_UNROLL
            for (i32 i = 0; i < EACH * STRIP_PARTS; i++) {
                const i32 row = i / STRIP_PARTS * 32 + lane_index(), part = i % STRIP_PARTS;
                if (row < TILE_N)
                    shared_store(ring_scales(b, r) + part * PART_SCALE_BYTES + row * 4,
                                 wm_bits(decode_scale(words[i / STRIP_PARTS], true, strip, part)));
            }
            __syncwarp(); /* Every lane's stores come before the arrival. */
            barrier_arrive_if(ring_full(b, r), lane_index() == 0);
        }
        queue_release(b, turn, lane_index() == 0);
    }
}

WM_INLINE void load_scales(const block *b, bool of_a) {
    const i32 type = of_a ? SPEC.a_scale_type : SPEC.b_scale_type;
    if (!of_a && UNPACKS_B_SCALES)
        unpack_scales(b);
    else if (wm_type_bytes(type) < 4)
        widen_scales(b, of_a, type);
    else
        copy_scales(b, of_a);
}
