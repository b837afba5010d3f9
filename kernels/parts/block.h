/* An SM90 or SM100 kernel's constants, and what every role knows about its block. SPEC is defined by the generated
 * source. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/lists.h"
#include "shared/schedule.h"
#include "shared/sm90_frame.h"

static constexpr wm_sm90_frame FRAME = wm_sm90_frame_of(SPEC);
enum {
    LAYOUT = SPEC.layout,
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    IS_SKINNY = SPEC.is_swapped,
    USES_TMEM = SPEC.uses_tmem,
    TILES_HAVE_DEPTH = SPEC.tiles_have_depth || wm_groups_k(SPEC.layout),
    HAS_SCALES = SPEC.scaling == SCALING_BLOCKS,
    QUANTIZES_A = HAS_SCALES && SPEC.a_type == TYPE_BF16,
    COPIES_A = SPEC.a_by_threads,
    COPIES_B = SPEC.b_by_threads,
    HAS_COPIERS = COPIES_A || COPIES_B,
    LISTS_MAPS = SPEC.layout == LAYOUT_TABLE && !HAS_COPIERS,
    GATHERS = SPEC.gathers,
    GATHERS_B = SPEC.gathers == GATHERED_B,
    TMA_LOADS_A = !QUANTIZES_A && !COPIES_A && (!GATHERS || GATHERS_B),
    TMA_LOADS_B = !COPIES_B && !GATHERS_B,
    USES_TMA = !COPIES_A || !COPIES_B,
    HAS_B_SCALES = HAS_SCALES && !SPEC.channel_type,
    LOADS_A_SCALES = HAS_SCALES && !QUANTIZES_A,
    GATHERERS = !GATHERS       ? 0
                : TILE_M <= 32 ? 1
                               : 2, /* They take the place of the scale loaders. */
    SCALE_LOADERS = GATHERS ? 0 : HAS_B_SCALES + LOADS_A_SCALES,
    STRIP_PARTS = SPEC.strip_parts,
    A_TRANSPOSED = SPEC.a_transposed,
    B_TRANSPOSED = SPEC.b_transposed,
    DIFFERENTIATES = SPEC.gate_form == GATE_GRADIENT,
    IS_GATED = SPEC.gate && !DIFFERENTIATES,
    GATING_BLOCKS = wm_gating_blocks(SPEC),
    GATED_COLS = TILE_N / 2,
    STARTS_EARLY = wm_is_dense(SPEC.layout) || SPEC.index_is_settled, /* on its schedule, and on b */
    GROUPS_K = wm_groups_k(SPEC.layout),
    STRIP_DEPTH = FRAME.strip_depth,
    B_BOXES = FRAME.b_boxes,
    A_SCALE_PACKED = SPEC.a_scale_type == TYPE_INT32,
    /* Each consumer thread of a tall tile needs a quarter of its columns' scales, and would decode them all. */
    UNPACKS_B_SCALES = SPEC.b_scale_type == TYPE_INT32 && SPEC.b_scale_per_row && STRIP_PARTS > 1 && !IS_SKINNY,
    B_SCALE_PACKED = SPEC.b_scale_type == TYPE_INT32 && !UNPACKS_B_SCALES,
    SPLITS_K = SPEC.splits_k,
    MAY_CLAIM = wm_may_claim(SPEC),
    MAY_CLAIM_IN_LAYER = wm_may_claim_in_layer(SPEC),
    WORKER_BLOCKS = SPEC.pair ? 2 : GATING_BLOCKS,
    CONSUMERS = FRAME.consumers,
    CONSUMER_WARPS = 4 * FRAME.consumers,
    SUMS = FRAME.wgmma_n / 2, /* a thread's share of one wgmma's results */
    PAIR = SPEC.pair,
    STAGING_BYTES = FRAME.staging_bytes,
    PIECE_COLS = FRAME.wgmma_n,
    A_BYTES = FRAME.a_bytes,
    STAGE_BYTES = FRAME.stage_bytes,
    SCALE_COLS = FRAME.scale_cols,
    A_SCALES_AT = FRAME.a_scales_at,
    TOLD_AT = MAY_CLAIM ? CLAIMED_AT : FRAME.scales_at - TOLD_BYTES,
    SENT_AT = TOLD_AT + QUEUE_SLOTS * 8,
    PART_SCALE_BYTES = FRAME.scale_bytes / SPEC.strip_parts,
};

/* Named barriers. Number 0 is __syncthreads. Each consumer has one of its own, from SCALES_BARRIER on. */
enum { RING_DONE_BARRIER = 1, SCALES_BARRIER };

typedef struct {
    const wm_sm90_params *p;
    u32 memory, data; /* the address of its shared memory, and of the staging there */
    i32 warp, rank;   /* rank: its place in the cluster */
    i32 first, last;  /* its strips, unless its tiles have a depth */
} block;

/* For LISTS_MAPS. */
WM_INLINE const wm_mapped_entry *listed_problem(const block *b, wm_tile tile) {
    return (const wm_mapped_entry *)b->p->gemm.schedule.index + tile.group;
}

/* A strip is as much of K as one stage holds. They are numbered from the start of K. */
typedef struct {
    i32 first, last;
} strip_range;

WM_INLINE strip_range strips_of(const block *b, wm_tile tile) {
    if (!TILES_HAVE_DEPTH)
        return strip_range{b->first, b->last};
    const i32 first = (i32)((u32)tile.first_k / STRIP_DEPTH);
    return strip_range{first, first + wm_ceil_div(tile.depth, STRIP_DEPTH) - 1};
}

/* Only a group of K may start within a strip, and then all of its strips are shifted. */
WM_INLINE i32 k_of(wm_tile tile, i32 strip) {
    return strip * STRIP_DEPTH + (GROUPS_K ? (i32)((u32)tile.first_k % STRIP_DEPTH) : 0);
}

/* A split block takes exactly one tile, so nobody waits to be told that there are no more. */
WM_INLINE bool may_have_tile(u32 turn) { return !SPLITS_K || turn == 0; }

/* How far on in a stage's scales those of a part are. One packed word serves every part. */
WM_INLINE u32 part_offset(bool is_packed, i32 part) { return is_packed ? 0 : part * PART_SCALE_BYTES; }

/* A scale as it was copied to shared memory: FP32, or the packed word that holds this part's exponent. */
WM_INLINE float decode_scale(u32 word, bool is_packed, i32 strip, i32 part) {
    return is_packed ? wm_from_ue8m0(word, (strip * STRIP_PARTS + part) & 3) : wm_float(word);
}
