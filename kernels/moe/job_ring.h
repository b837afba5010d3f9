/* The ring of stages and the queue of jobs of a kernel whose blocks claim jobs. Shared memory starts with the `control`
 * that the including file has defined, beside `job`, QUEUED_JOBS, RING_AT and STAGE_BYTES. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/shared_memory.h"

WM_STATIC_ASSERT(sizeof(control) <= RING_AT, "the ring would overlap it");

extern __shared__ __align__(1024) char shared_memory[];
#define CONTROL ((control *)shared_memory)

typedef struct {
    u32 stage, parity;
} ring;

WM_INLINE ring next_stage(i32 stages, ring r) {
    return r.stage + 1 == (u32)stages ? ring{0, r.parity ^ 1} : ring{r.stage + 1, r.parity};
}

WM_INLINE u32 stage_at(ring r) { return address_of(shared_memory) + RING_AT + r.stage * STAGE_BYTES; }
WM_INLINE u32 full_barrier(ring r) { return address_of(CONTROL->full + r.stage); }
WM_INLINE u32 empty_barrier(ring r) { return address_of(CONTROL->empty + r.stage); }

WM_INLINE u32 entry_of(const u64 *barriers, u32 turn) { return address_of(barriers + turn % QUEUED_JOBS); }
WM_INLINE u32 lap_of(u32 turn) { return turn / QUEUED_JOBS % 2; }

/* One thread. */
WM_INLINE void put_job(u32 turn, job j) {
    CONTROL->jobs[turn % QUEUED_JOBS] = j;
    barrier_arrive_if(entry_of(CONTROL->queued, turn), true);
}

WM_INLINE const job *get_job(u32 turn) {
    barrier_wait(entry_of(CONTROL->queued, turn), lap_of(turn));
    return &CONTROL->jobs[turn % QUEUED_JOBS];
}
