/* A layer's first GEMM, its gate and perhaps its second GEMM, in one kernel: the parameters and the shared memory.
 *
 * A job multiplies a range of one expert's rows by 256 rows of its weights, which are two halves: 128 gates and their
 * ups, or the even and the odd columns of the result. */
#pragma once
#include "shared/moe.h"

/* The last four are for moe/runs.h. to_type is that of all operands. */
WM_SPEC(wm_chained_spec, tile_m, tile_n, activation, from_type, to_type, scale_depth, weights_type);

enum {
    CHAINED_THREADS = 384,
    CHAINED_COLS = 256,
    CHAINED_CHUNKS = 2, /* of a tile's rows. One wgmma takes a chunk. */
    CHAINED_STAGES = 6,
    CHAINED_RING_AT = 7168,
    MOST_CHAINED_ROWS = 160, /* of a tile */
    MOST_CHAINED_SEGMENTS = 512,
};

/* What such a step has beside the parameters of the first GEMM. */
typedef struct {
    wm_view b, b_scale, d; /* of the second, for as many columns as the problem's terms say */
    u32 *counters;         /* the jobs that are claimed; then each segment's jobs of the first GEMM that are done */
} wm_chain;

typedef struct {
    wm_view a, a_scale, b_scale;
    wm_divisor claims; /* for each range */
    i32 strips, tiles, claim_tiles;
} wm_chained_gemm;

typedef struct {
    wm_tensor_map first_map, second_maps[2];
    wm_chained_gemm gemms[2]; /* The second may have no tiles. */
    wm_row_copy hidden;
    wm_view d;
    const i32 *offsets, *expert_of_segment, *token_of_row;
    u32 *counters;
    wm_gate gate;
    i32 segments, stages, evicts;
} wm_chained_params;
WM_STATIC_ASSERT(sizeof(wm_chained_params) == 1152, "host and device layouts differ");

WM_CONSTEXPR i32 wm_chained_stage_bytes(i32 tile_m) { return (CHAINED_COLS + tile_m) * LINE_BYTES; }
