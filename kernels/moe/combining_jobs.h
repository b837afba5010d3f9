/* How a block of combining_sm90.cu gets its jobs, tells the others of those that it has done, and learns of theirs.
 *
 * Jobs are claimed in one order, and each needs only earlier ones. So a block waits only for blocks that are running.
 */
#pragma once
#include "ptx/control.h"
#include "ptx/counters.h"
#include "shared/combining.h"

enum {
    QUEUED_JOBS = COMBINING_STAGES,
    RING_AT = COMBINING_RING_AT,
    STAGE_BYTES = wm_combining_stage_bytes(SPEC.tile_n),
    CONSUMER_WARPS = ADDING_THREADS / 32,
    KEPT_RANGES = 636,
};

/* Whole words: with fields of 16 bits, ptxas 13.0 gave the loader a sheet from a register that it had never set. */
typedef struct {
    i32 first, count; /* rows, or tokens */
    i32 expert, sheet, kind, buffer;
} job;

typedef struct {
    u64 full[COMBINING_STAGES], empty[COMBINING_STAGES];
    u64 queued[QUEUED_JOBS], done[QUEUED_JOBS], vacant[QUEUED_JOBS], taken;
    i32 finished_sheets[2]; /* by the kind of job */
    job jobs[QUEUED_JOBS];
    u32 ranges[KEPT_RANGES];
} control;

#include "moe/job_ring.h"

WM_INLINE u32 jobs_of_sheet(const wm_combining_params *p, i32 kind) {
    return kind == ADDS ? wm_ceil_div(p->own.tokens, p->stage_tokens) : *p->own.lists.range_count;
}

/* The order repeats itself in rounds of one sheet's jobs. Those that add are spread over the first `span` of a round.
 */
typedef struct {
    u32 ranges, sums, span;
} order;

WM_INLINE u32 sums_before(order o, u32 place) {
    const u32 round = o.ranges + o.sums;
    return place / round * o.sums + min(o.sums, place % round * o.sums / o.span);
}

WM_INLINE void fill_job(const wm_combining_params *p, u32 index, job *j) {
    j->buffer = (i32)((u32)j->sheet % p->buffers);
    if (j->kind == ADDS) {
        j->first = (i32)index * p->stage_tokens;
        j->count = wm_min(p->stage_tokens, p->own.tokens - j->first);
    } else if (j->kind == MULTIPLIES) {
        const u32 *range = (index + 1 < KEPT_RANGES ? CONTROL->ranges : p->own.lists.ranges) + index;
        j->first = (i32)(range[0] / MOST_EXPERTS);
        j->count = (i32)(range[1] / MOST_EXPERTS) - j->first;
        j->expert = (i32)(range[0] % MOST_EXPERTS);
    }
}

/* One thread. It stays only one job ahead of the loader, as all blocks will soon wait for what it has claimed. */
WM_INLINE void schedule_jobs(const wm_combining_params *p) {
    order o = {jobs_of_sheet(p, MULTIPLIES), jobs_of_sheet(p, ADDS)};
    o.span = o.sums + o.ranges * p->spread / 100;
    /* A sheet must have been added up before its buffer's next one starts, and with as long a lag. */
    const u32 round = o.ranges + o.sums, lag = min((u32)p->lag, ((p->buffers - 1) * round - o.span) / 2);
    const u32 early_rounds = lag / round + 2, start = (early_rounds - 1) * round - lag;
    const u32 skipped = start - sums_before(o, start);
    for (u32 turn = 0;; turn++) {
        job j = {};
        u32 index;
        do {
            const u32 place = start + atomicAdd(p->own.lists.claims, 1);
            const u32 sums = sums_before(o, place);
            const bool adds = sums_before(o, place + 1) > sums;
            const u32 number = adds ? sums : place - sums - skipped, each = adds ? o.sums : o.ranges;
            j.sheet = (i32)(number / each - (adds ? early_rounds : 0));
            index = number % each;
            j.kind = place >= (early_rounds + p->sheets) * round ? NO_JOB : adds ? ADDS : MULTIPLIES;
        } while (j.kind != NO_JOB && (u32)j.sheet >= (u32)p->sheets);
        fill_job(p, index, &j);
        if (turn)
            barrier_wait(address_of(&CONTROL->taken), ~turn & 1);
        barrier_wait(entry_of(CONTROL->vacant, turn), lap_of(turn) ^ 1);
        put_job(turn, j);
        if (j.kind == NO_JOB)
            return;
    }
}

/* One thread. Its fence waits for the consumers' stores, so that they need not, and serves all jobs that are done. */
WM_INLINE void report_jobs(const wm_combining_params *p) {
    for (u32 turn = 0;;) {
        barrier_wait(entry_of(CONTROL->done, turn), lap_of(turn));
        u32 end = turn + 1;
        while (end < turn + QUEUED_JOBS && barrier_test(entry_of(CONTROL->done, end), lap_of(end)))
            end++;
        fence_for_counters();
        for (; turn < end; turn++) {
            const job j = CONTROL->jobs[turn % QUEUED_JOBS];
            if (j.kind == NO_JOB)
                return;
            counter_raise(p->own.lists.finished + 2 * j.sheet + j.kind);
            barrier_arrive_if(entry_of(CONTROL->vacant, turn), true);
        }
    }
}

/* A lane follows each kind of job, so that the loader never waits for a trip to L2. */
WM_INLINE void watch_sheets(const wm_combining_params *p) {
    const i32 kind = lane_index(), end = kind == MULTIPLIES ? p->sheets : kind == ADDS ? p->sheets - p->buffers : 0;
    const u32 jobs = jobs_of_sheet(p, kind);
    for (i32 sheet = 0, looks = 0; __any_sync(~0U, sheet < end); pause_after(looks++))
        if (sheet < end && counter_acquire(p->own.lists.finished + 2 * sheet + kind) == jobs) {
            global_fence_for_async();
            shared_release(address_of(CONTROL->finished_sheets + kind), ++sheet);
        }
}

WM_INLINE void wait_for_sheet(i32 kind, i32 sheet) {
    for (u32 looks = 0; shared_acquire(address_of(CONTROL->finished_sheets + kind)) <= sheet; looks++)
        pause_after(looks);
}
