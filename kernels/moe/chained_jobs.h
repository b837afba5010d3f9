/* How a block of chained_sm90.cu gets its jobs, and the roles that fill its ring.
 *
 * Jobs are claimed in one order, with all of the first GEMM's at its start. So a block waits only for blocks that are
 * running. */
#pragma once
#include "moe/runs.h"
#include "ptx/copy.h"
#include "ptx/counters.h"
#include "shared/chained.h"

enum {
    TILE_M = SPEC.tile_m,
    CONSUMER_WARPS = 8,
    GATHERERS = 3, /* warps */
    RING_AT = CHAINED_RING_AT,
    STAGE_BYTES = wm_chained_stage_bytes(TILE_M),
    HALF_BYTES = CHAINED_COLS / 2 * LINE_BYTES,
    ROWS_AT = 2 * HALF_BYTES,
    /* A job has a stage or more. So by the time its entry is written again, every reader has begun a later one. */
    QUEUED_JOBS = CHAINED_STAGES + 2,
};

typedef struct {
    i32 first, count; /* rows; none ends the queue */
    i32 segment, tile, gemm;
    i32 waits; /* for its gated rows, as the first of its claim */
} job;

typedef struct {
    float of_b[2][2]; /* by consumer, and then by half */
    float of_a[TILE_M];
} stage_scales;

typedef struct {
    u64 full[CHAINED_STAGES], empty[CHAINED_STAGES], queued[QUEUED_JOBS];
    job jobs[QUEUED_JOBS];
    stage_scales scales[CHAINED_STAGES];
    u32 segments[MOST_CHAINED_SEGMENTS + 1]; /* first row * MOST_EXPERTS + expert */
} control;

#include "moe/job_ring.h"

WM_INLINE i32 start_of(i32 segment) { return (i32)(CONTROL->segments[segment] / MOST_EXPERTS); }
WM_INLINE i32 expert_of(i32 segment) { return (i32)(CONTROL->segments[segment] % MOST_EXPERTS); }

WM_INLINE u32 ranges_of(const wm_chained_params *p, i32 segment) {
    return segment < p->segments ? (u32)(start_of(segment + 1) - start_of(segment) + TILE_M - 1) / TILE_M : 0;
}

/* ---- The loader, which is a warp. A lane keeps count of a few neighbouring segments' ranges. ---- */

WM_INLINE void announce(u32 turn, job j) {
    if (elect_one())
        put_job(turn, j);
    __syncwarp();
}

/* Which lane's share has the `*range`-th, by their running sums. That is then counted from the share's start. */
WM_INLINE i32 find_share(u32 ends, u32 *range) {
    const i32 lane = __popc(__ballot_sync(~0U, ends <= *range));
    const u32 before = WM_FROM(ends, lane - 1);
    *range -= lane ? before : 0;
    return lane;
}

WM_INLINE job job_of_range(const wm_chained_params *p, u32 lane_ends, u32 range) {
    const i32 first = find_share(lane_ends, &range) * wm_ceil_div(p->segments, 32);
    u32 ends = ranges_of(p, first + lane_index());
    WM_RUNNING_SUM(ends);
    const i32 segment = first + find_share(ends, &range), row = start_of(segment) + (i32)range * TILE_M;
    return {row, wm_min(TILE_M, start_of(segment + 1) - row), segment};
}

/* atomicAdd would be shared out among the lanes, which waits for it. */
WM_INLINE void claim_if(bool condition, const wm_chained_params *p, u32 *claim) {
    if (condition && lane_index() == 0)
        *claim = atomicInc(p->counters, ~0U);
}

/* The next claim is made as late as hides its latency: a block that held two long jobs would leave another idle. */
WM_INLINE void load_weights(const wm_chained_params *p, job j, bool ends_claim, ring *r, u32 *claim) {
    const wm_chained_gemm *g = &p->gemms[j.gemm];
    const i32 strips = g->strips, expert = expert_of(j.segment), lane = lane_index();
    const i32 block = j.gemm ? 2 * j.tile + lane / 2 % 2 : j.tile + lane % 2 * g->tiles;
    const float *scale = (const float *)g->b_scale.data + wm_offset(&g->b_scale, expert, block, 0);
    const bool is_last_use = p->evicts && ranges_of(p, j.segment) == 1;
    WM_ROLLED
    for (i32 strip = 0; strip < strips; strip++, *r = next_stage(p->stages, *r), scale += g->b_scale.col_stride) {
        claim_if(ends_claim && strip == strips - 1, p, claim);
        barrier_wait(empty_barrier(*r), r->parity ^ 1);
        if (IS_SCALED) {
            word_load_if(lane < 4, address_of(CONTROL->scales[r->stage].of_b) + lane * 4, scale);
            word_loads_hold_if(lane < 4, full_barrier(*r));
            __syncwarp(); /* The holds are in place before the arrival that could end the phase. */
        }
        if (elect_one()) {
            barrier_expect(full_barrier(*r), ROWS_AT);
            WM_UNROLL
            for (i32 half = 0; half < 2; half++)
                tma_load(stage_at(*r) + half * HALF_BYTES, full_barrier(*r),
                         j.gemm ? &p->second_maps[half] : &p->first_map, expert,
                         j.tile * SCALE_BLOCK + (j.gemm ? 0 : half * p->hidden.cols),
                         strip * (LINE_BYTES / wm_type_bytes(TO_TYPE)), is_last_use);
        }
        __syncwarp();
    }
}

WM_INLINE void load(const wm_chained_params *p, u32 claim) {
    const i32 each = wm_ceil_div(p->segments, 32);
    u32 ends = 0, turn = 0;
    WM_ROLLED
    for (i32 i = 0; i < each; i++)
        ends += ranges_of(p, lane_index() * each + i);
    WM_RUNNING_SUM(ends);
    const u32 ranges = WM_FROM(ends, 31), first_claims = ranges * p->gemms[0].claims.value;
    for (ring r = {};;) {
        u32 index = WM_FROM(claim, 0);
        const i32 gemm = p->gemms[1].tiles && index >= first_claims;
        const wm_chained_gemm *g = &p->gemms[gemm];
        index -= gemm ? first_claims : 0;
        const u32 range = wm_divide(index, g->claims);
        if (range >= ranges)
            break;
        job j = job_of_range(p, ends, range);
        j.gemm = j.waits = gemm;
        j.tile = (i32)(index - range * g->claims.value) * g->claim_tiles;
        WM_ROLLED
        for (i32 left = wm_min(g->claim_tiles, g->tiles - j.tile); left--; j.tile++, j.waits = false) {
            announce(turn++, j);
            load_weights(p, j, !left, &r, &claim);
        }
    }
    announce(turn, job{});
    word_loads_finish();
}

/* ---- The gatherers, which bring each stage's rows of a and their scales, as those of parts/gatherers.h do ---- */

enum {
    ROW_LANES = TILE_M <= 64 ? 8 : 4,
    ROW_STEP = 32 / ROW_LANES * GATHERERS,
    ROW_POINTERS = wm_ceil_div(TILE_M, ROW_STEP),
    SCALE_STEP = 32 * GATHERERS,
    SCALE_POINTERS = IS_SCALED ? wm_ceil_div(TILE_M, SCALE_STEP) : 0,
};

WM_INLINE u32 source_of_row(const wm_chained_params *p, const job *j, i32 row) {
    row = j->first + wm_min(row, j->count - 1);
    return j->gemm ? row : p->token_of_row[row];
}

WM_INLINE void wait_for_hidden_rows(const wm_chained_params *p, i32 segment) {
    const u32 jobs = ranges_of(p, segment) * p->gemms[0].tiles;
    for (u32 looks = 0; counter_acquire(p->counters + 1 + segment) != jobs; looks++)
        pause_after(looks);
}

WM_INLINE void gather_job(const wm_chained_params *p, const job *j, i32 thread, ring *r) {
    const wm_chained_gemm *g = &p->gemms[uniform(j->gemm)];
    const i32 count = uniform(j->count);
    /* Eight lanes write at once, so theirs are rows that the swizzle puts in different banks. */
    const i32 row = ROW_LANES == 8 ? thread / 8 : thread / 32 * 8 + (thread & 4) + thread / 8 % 4;
    const i32 unit = thread % ROW_LANES;
    const uint4 *from[ROW_POINTERS];
    u32 of_a[wm_max(1, SCALE_POINTERS)];
    WM_UNROLL
    for (i32 i = 0; i < ROW_POINTERS; i++)
        from[i] = (const uint4 *)vector_at(&g->a, TO_TYPE, {0, (i32)source_of_row(p, j, row + i * ROW_STEP)}) + unit;
    WM_UNROLL
    for (i32 i = 0; i < SCALE_POINTERS; i++)
        of_a[i] = source_of_row(p, j, thread + i * SCALE_STEP) * (u32)g->a_scale.row_stride;
    WM_ROLLED
    for (i32 strip = 0; strip < g->strips; strip++, *r = next_stage(p->stages, *r)) {
        const u32 to = stage_at(*r) + ROWS_AT + unit_offset(row, unit);
        const stage_scales *scales = &CONTROL->scales[r->stage];
        barrier_wait(empty_barrier(*r), r->parity ^ 1);
        WM_UNROLL
        for (i32 i = 0; i < ROW_POINTERS; i++) {
            WM_UNROLL
            for (i32 more = 0; more < 8; more += ROW_LANES)
                vector_load_if(row + i * ROW_STEP < count,
                               (to ^ (more ^ i * ROW_STEP % 8) * 16) + i * ROW_STEP * LINE_BYTES, from[i] + more);
            from[i] += 8;
        }
        WM_UNROLL
        for (i32 i = 0; i < SCALE_POINTERS; i++) {
            word_load_if(thread + i * SCALE_STEP < count, address_of(scales->of_a + thread + i * SCALE_STEP),
                         (const float *)g->a_scale.data + of_a[i]);
            of_a[i] += (u32)g->a_scale.col_stride;
        }
        word_loads_hold_if(true, full_barrier(*r));
        arrive_as_warp(full_barrier(*r), true);
    }
}

WM_INLINE void gather(const wm_chained_params *p, i32 thread) {
    ring r = {};
    for (u32 turn = 0;; turn++) {
        const job *j = get_job(turn);
        if (!uniform(j->count))
            break;
        if (j->waits)
            wait_for_hidden_rows(p, j->segment);
        gather_job(p, j, thread, &r);
    }
    word_loads_finish();
}
