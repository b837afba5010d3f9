/* An SM90 or SM100 kernel's constants, and what every role knows about its block. SPEC is defined by the generated
 * source. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/params.h"
#include "shared/schedule.h"
#include "shared/sm90_shape.h"

static constexpr wm_sm90_shape SHAPE = wm_sm90_shape_of(SPEC);
enum {
    LAYOUT = SPEC.layout,
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    IS_SKINNY = SPEC.kernel == KERNEL_SKINNY,
    USES_TMEM = SPEC.kernel == KERNEL_TMEM,
    TILES_HAVE_DEPTH = SPEC.kernel == KERNEL_BROAD || USES_TMEM,
    HAS_SCALES = SPEC.scaling == SCALING_BLOCKS,
    QUANTIZES_A = HAS_SCALES && SPEC.a_type == TYPE_BF16,
    COPIES_A = SPEC.a_by_threads,
    COPIES_B = SPEC.b_by_threads,
    HAS_COPIERS = COPIES_A || COPIES_B,
    TMA_LOADS_A = !QUANTIZES_A && !COPIES_A,
    USES_TMA = !COPIES_A || !COPIES_B,
    SCALE_LOADERS = HAS_SCALES ? 2 - QUANTIZES_A : 0,
    A_TRANSPOSED = SPEC.a_transposed,
    B_TRANSPOSED = SPEC.b_transposed,
    IS_GATED = SPEC.is_gated,
    STARTS_EARLY = wm_is_dense(SPEC.layout) || SPEC.index_is_settled, /* on its schedule, and on b */
    GROUPS_K = wm_groups_k(SPEC.layout),
    STEP_DEPTH = SHAPE.step_depth,
    B_BOXES = SHAPE.b_boxes,
    A_SCALE_PACKED = SPEC.a_scale_type == TYPE_INT32,
    B_SCALE_PACKED = SPEC.b_scale_type == TYPE_INT32,
    SPLITS_K = SPEC.splits_k,
    CONSUMERS = SHAPE.consumers,
    CONSUMER_WARPS = 4 * SHAPE.consumers,
    SUMS = SHAPE.wgmma_n / 2, /* a thread's share of one wgmma's results */
    PAIR = SPEC.pair,
    STAGING_BYTES = SHAPE.staging_bytes,
    PIECE_COLS = SHAPE.wgmma_n,
    A_BYTES = SHAPE.a_bytes,
    STAGE_BYTES = SHAPE.stage_bytes,
    SCALE_COLS = SHAPE.scale_cols,
    A_SCALES_AT = SHAPE.a_scales_at,
};

/* Named barriers. Number 0 is __syncthreads. */
enum { RING_DONE_BARRIER = 1 };

typedef struct {
    const wm_sm90_params *p;
    u32 memory, data; /* the address of its shared memory, and of the staging there */
    i32 warp, rank;   /* rank: its place in the cluster */
    i32 first, last;  /* its steps, unless its tiles have a depth */
} block;

/* A step is as much of K as one stage holds. They are numbered from the start of K. */
typedef struct {
    i32 first, last;
} step_range;

WM_INLINE step_range steps_of(const block *b, wm_tile tile) {
    if (!TILES_HAVE_DEPTH)
        return step_range{b->first, b->last};
    const i32 first = (i32)((u32)tile.first_k / STEP_DEPTH);
    return step_range{first, first + wm_ceil_div(tile.depth, STEP_DEPTH) - 1};
}

/* Only a group of K may start within a step, and then all of its steps are shifted. */
WM_INLINE i32 k_of(wm_tile tile, i32 step) {
    return step * STEP_DEPTH + (GROUPS_K ? (i32)((u32)tile.first_k % STEP_DEPTH) : 0);
}

/* A split block takes exactly one tile, so nobody waits to be told that there are no more. */
WM_INLINE bool may_have_tile(u32 turn) { return !SPLITS_K || turn == 0; }

/* A scale as it was copied to shared memory: FP32, or the packed word that holds this step's exponent. */
WM_INLINE float decode_scale(u32 word, bool is_packed, i32 step) {
    return is_packed ? wm_from_ue8m0(word, step & 3) : wm_float(word);
}
