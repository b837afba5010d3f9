/* An SM90 kernel's constants, and what every role knows about its block. SPEC is defined by the generated source. */
#pragma once
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/shared_memory.h"
#include "shared/params.h"
#include "shared/sm90_shape.h"

static constexpr wm_sm90_shape SHAPE = wm_sm90_shape_of(SPEC);
enum {
    LAYOUT = SPEC.layout,
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    D_TYPE = SPEC.d_type,
    C_TYPE = SPEC.c_type,
    BIAS_TYPE = SPEC.bias_type,
    IS_SKINNY = SPEC.kernel == KERNEL_SKINNY,
    QUANTIZES_A = SPEC.a_type == TYPE_BF16,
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
    i32 first, last;  /* its steps: the 128-wide blocks of K that it multiplies */
} block;

/* A scale as it was copied to shared memory: FP32, or the packed word that holds this step's exponent. */
WM_INLINE float decode_scale(u32 word, bool is_packed, i32 step) {
    return is_packed ? wm_from_ue8m0(word, step & 3) : wm_float(word);
}
