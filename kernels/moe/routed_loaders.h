/* The roles that fill a routed kernel's ring. One thread loads the weights, by TMA. The feeders take stages in turn,
 * and bring each one's rows of a and its scales. */
#pragma once
#include "moe/routed_segments.h"
#include "ptx/copy.h"
#include "ptx/mma.h"
#include "ptx/shared_memory.h"

/* The second GEMM needs nothing of the first's for this, and so fills its ring while that one runs. */
WM_INLINE void load_weights(const block *b) {
    for (cursor c = first_stage(b); has_work(b, &c); advance(b, &c)) {
        const i32 expert = TABLE(b, wm_slot_segment, segments)[c.segment].expert;
        barrier_wait(empty_barrier(b, c.stage), c.parity ^ 1);
        barrier_expect(full_barrier(b, c.stage), STAGE_BYTES);
        WM_UNROLL
        for (i32 half = 0; half < 2; half++)
            tma_load_strips(weights_of(b, &c) + half * (STAGE_BYTES / 2), full_barrier(b, c.stage), &b->p->maps[half],
                            expert, c.first_row, c.strip);
    }
}

/* A stage's scales of b are in the order of its pieces, and each piece has the first half's and then the second's. */
WM_INLINE void load_scales(const block *b, const cursor *c, i32 expert, u32 place, float *parts) {
    enum { EACH = SPEC.b_scale_per_row ? 8 : 1 };
    const wm_routed_params *p = b->p;
    const u32 piece = place / (2 * EACH), half = place / EACH % 2;
    const i32 strip = c->strip + (i32)(piece / PIECES_DOWN),
              row = c->first_row + (i32)(piece % PIECES_DOWN * 8 + place % EACH);
    if ((i32)place >= SCALES || row >= p->half_rows || strip >= p->strips)
        return;
    WM_UNROLL
    for (i32 part = 0; part < STRIP_PARTS; part++)
        parts[part] = scale_of_row(p, expert, (i32)half, row, strip * STRIP_PARTS + part);
}

/* Widening leaves a lane four neighbouring weights, where mma expects two pairs that are eight apart. So each run of
 * 16 values of a is stored as its even words and then its odd ones. */
WM_INLINE void store_share(const block *b, const cursor *c, i32 row, i32 strip, const uint4 *share, bool is_valid) {
    const i32 lane = lane_index() % 8;
    const uint4 low = share[0], high = share[LINES - 1];
    u32 w[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    const float scale = IS_SCALED && SPEC.a_type == TYPE_BF16 ? rescale_to_fp16(w) : 1;
    if (!is_valid)
        return;
    WM_UNROLL
    for (i32 odd = 0; odd < LINES; odd++)
        shared_store_4(line_of(b, c, strip * LINES + lane * LINES / 8) + unit_offset(row, lane * LINES % 8 + odd),
                       IS_SCALED ? make_uint4(w[odd], w[2 + odd], w[4 + odd], w[6 + odd]) : low);
    if (IS_SCALED && lane == 0)
        shared_store(a_scales_of(b, c) + (strip * TILE_M + row) * 4, wm_bits(scale));
}

/* Eight lanes take each strip of each row. The first loads are under way before the stage is free. */
WM_INLINE void feed_rows(const block *b, const cursor *c, wm_slot_segment s) {
    enum { AT_ONCE = SCALES * STRIP_PARTS > 256 ? 1 : 4 / LINES };
    const i32 items = uniform(s.rows) * STRIPS;
    WM_ROLLED
    for (i32 first = 0; first < items; first += 4 * AT_ONCE) {
        uint4 shares[AT_ONCE][LINES];
        bool is_valid[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0, item = first + lane_index() / 8; i < AT_ONCE; i++, item += 4) {
            const i32 slot = slot_in(b, s, (u32)item / STRIPS), strip = c->strip + (u32)item % STRIPS;
            const i32 row = IS_SECOND ? slot : (i32)wm_divide((u32)slot, b->p->top_k);
            const uint4 *from = (const uint4 *)((const u16 *)b->p->a.data + row * b->p->a.row_stride) +
                                (strip * 8 + lane_index() % 8) * LINES;
            is_valid[i] = slot >= 0 && strip < b->p->strips;
            WM_UNROLL
            for (i32 j = 0; j < LINES; j++)
                shares[i][j] = global_load_4_or_zero(is_valid[i], from + j, false);
        }
        barrier_wait(empty_barrier(b, c->stage), c->parity ^ 1);
        WM_UNROLL
        for (i32 i = 0, item = first + lane_index() / 8; i < AT_ONCE; i++, item += 4)
            if (first + 4 * i < items)
                store_share(b, c, (u32)item / STRIPS, (u32)item % STRIPS, shares[i], is_valid[i]);
    }
}

/* No more take part than there are stages, or one could be two phases ahead of a barrier and mistake its parity. */
WM_INLINE void feed(const block *b, i32 feeder) {
    enum { ROUNDS = wm_ceil_div(SCALES, 32) };
    const i32 feeders = wm_min(LOADER - CONSUMERS, b->p->stages);
    i32 skipped = feeder;
    for (cursor c = first_stage(b); feeder < feeders && has_work(b, &c); advance(b, &c)) {
        if (skipped-- > 0)
            continue;
        skipped = feeders - 1;
        const wm_slot_segment s = TABLE(b, wm_slot_segment, segments)[c.segment];
        float scales[wm_max(1, ROUNDS * STRIP_PARTS)] = {};
        WM_UNROLL
        for (i32 i = 0; i < ROUNDS; i++)
            load_scales(b, &c, s.expert, i * 32 + threadIdx.x % 32, scales + i * STRIP_PARTS);
        if (IS_SECOND)
            wait_for_previous_kernel();
        feed_rows(b, &c, s);
        WM_UNROLL
        for (i32 i = 0; i < ROUNDS * STRIP_PARTS; i++)
            if (i / STRIP_PARTS * 32 + lane_index() < SCALES)
                shared_store(b_scales_of(b, &c) + (i % STRIP_PARTS * SCALES + i / STRIP_PARTS * 32 + lane_index()) * 4,
                             wm_bits(scales[i]));
        __syncwarp(); /* Every lane's stores come before the arrival. */
        barrier_arrive_if(full_barrier(b, c.stage), lane_index() == 0);
    }
}
