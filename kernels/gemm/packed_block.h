/* The constants of the kernel for packed weights, its queue of tiles and its ring of stages. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/packed_frame.h"

static constexpr wm_packed_frame FRAME = wm_packed_frame_of(SPEC);
enum {
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    TEAMS = SPEC.teams,
    SLABS = SPEC.slabs,
    A_TYPE = SPEC.a_type,
    STAGE_DEPTH = TEAMS * PACKED_DEPTH,
    CONSUMER_WARPS = 4 * FRAME.groups,
    TEAM_WARPS = CONSUMER_WARPS / TEAMS,
    OCTET_BYTES = wm_octet_bytes(FRAME.packing),
    HEADING_BYTES = wm_heading_bytes(FRAME.packing),
    /* Such a tile is two runs of rows, its gates and then its ups. */
    IN_HALVES = SPEC.gate && SPEC.pairs == PAIRS_IN_HALVES,
    RUNS = IN_HALVES ? 2 : 1,
    RUN_ROWS = TILE_N / RUNS,
    RELAYS_ROWS = SPEC.uses_wgmma, /* see relay_rows */
};
#define PACKING (wm_packing{SPEC.b_type, SPEC.b_scale_type, SPEC.b_scale_depth})

typedef struct {
    u64 queued[PACKED_QUEUE], vacant[PACKED_QUEUE];
    wm_tile tiles[PACKED_QUEUE];
} control;
WM_STATIC_ASSERT(sizeof(control) <= PACKED_CONTROL_BYTES, "the sums would overlap it");

extern __shared__ __align__(1024) char shared_memory[];
#define CONTROL ((control *)shared_memory)

/* It stays in the queue until every warp has released it. The last has no readers. */
WM_INLINE const wm_tile *get_tile(u32 turn) {
    barrier_wait(address_of(CONTROL->queued + turn % PACKED_QUEUE), turn / PACKED_QUEUE % 2);
    return CONTROL->tiles + turn % PACKED_QUEUE;
}

WM_INLINE void release_tile(u32 turn) { arrive_as_warp(address_of(CONTROL->vacant + turn % PACKED_QUEUE), true); }

typedef struct {
    u32 stage, number, parity; /* `stage` is an address */
} ring;

WM_INLINE ring ring_from(u32 number) {
    return {address_of(shared_memory) + FRAME.ring_at + number * FRAME.stage_bytes, number};
}

WM_INLINE ring next_stage(const wm_packed_params *p, ring r) {
    const bool wraps = r.number + 1 == (u32)p->stages;
    return {r.stage + (wraps ? -r.number : 1) * FRAME.stage_bytes, wraps ? 0 : r.number + 1, r.parity ^ wraps};
}

WM_INLINE u32 full_barrier(ring r) { return r.stage + FRAME.barriers_at; }
WM_INLINE u32 landed_barrier(ring r) { return full_barrier(r) + 8; }
WM_INLINE u32 empty_barrier(ring r) { return full_barrier(r) + 16; }

/* The row of a that meets a tile's row. */
WM_INLINE i32 source_of_row(const wm_gemm_params *g, const wm_tile *tile, i32 row) {
    return SPEC.gathers ? g->a_rows[tile->row + row] : tile->row + row;
}
