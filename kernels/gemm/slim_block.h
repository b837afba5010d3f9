/* The slim kernel's constants, and where things lie in a block's shared memory. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/slim_frame.h"

enum {
    TILE_N = SPEC.tile_n,
    STRIPS = SPEC.strips,
    TEAMS = SPEC.teams,
    SWAPS = wm_slim_swaps(SPEC),
    SPLITS_K = SPEC.splits_k,
    QUANTIZES_A = SPEC.a_type == TYPE_BF16,
    SUMS = wm_slim_width(SPEC) / 2,
    PIECES = SUMS / 4,
    B_SCALES = wm_slim_b_scales(SPEC),
    CONSUMERS = TEAMS * 128,
    THREADS = CONSUMERS + 32,
};

/* Named barriers. Each team has one from the last on. */
enum { READY_BARRIER = 1, SCALES_BARRIER, RING_DONE_BARRIER, TURN_BARRIER };

typedef struct {
    const wm_slim_params *p;
    wm_tile tile;
    u32 memory;
    i32 team, warp;  /* warp: within the team */
    i32 rank, first; /* its place in the cluster, and its first strip */
} block;

typedef struct {
    u32 stage, parity;
} ring;

/* The ring has at least `count` stages. */
WM_INLINE ring stages_on(const block *b, ring r, u32 count) {
    const u32 next = r.stage + count, stages = (u32)b->p->stages;
    return next >= stages ? ring{next - stages, r.parity ^ 1} : ring{next, r.parity};
}

WM_INLINE u32 full_barrier(const block *b, u32 stage) { return b->memory + stage * 16; }
WM_INLINE u32 empty_barrier(const block *b, u32 stage) { return b->memory + stage * 16 + 8; }
WM_INLINE u32 scales_barrier(const block *b) { return b->memory + SLIM_SCALES_AT - 16; }
WM_INLINE u32 sums_barrier(const block *b) { return b->memory + SLIM_SCALES_AT - 8; }

WM_INLINE u32 stage_at(const block *b, ring r) {
    return b->memory + b->p->ring_at + r.stage * wm_slim_stage_bytes(SPEC, b->p->rows);
}
WM_INLINE u32 lines_of_b(const block *b, ring r) {
    return stage_at(b, r) + (QUANTIZES_A ? 0 : STRIPS * b->p->rows * LINE_BYTES);
}

/* These count strips from the block's first. */
WM_INLINE u32 quantized_lines(const block *b, i32 strip) {
    return b->memory + b->p->a_at + strip * b->p->rows * LINE_BYTES;
}
WM_INLINE u32 scales_of_a(const block *b, i32 strip) {
    return b->memory + SLIM_SCALES_AT + strip * b->p->scale_step * 4;
}
WM_INLINE u32 scales_of_b(const block *b, i32 strip) { return b->memory + b->p->b_scales_at + strip * B_SCALES * 4; }

WM_INLINE u32 piece_at(const block *b, u32 piece) {
    return b->memory + b->p->sums_at + piece * SLIM_PIECE_BYTES + lane_index() * 16;
}
