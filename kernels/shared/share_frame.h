/* The spec, the argument and the shared memory of the share kernel. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

WM_SPEC(wm_share_spec, tile_m, tile_n, stages); /* With no stages, operands go straight to registers. */

enum { SHARE_WARPS = 8, SHARE_DEPTH = SHARE_WARPS * 32, SHARE_RING_AT = 1024 };

/* The first use of each 64 bytes costs 85 clocks, so this has only what is needed. Strides are in elements. */
typedef struct {
    wm_divisor down, across; /* tiles in one share */
    i32 m, n, k;
    i32 each, spare; /* units of K in every share, and the shares that have one more */
    const u16 *a;
    const float *b;
    i64 a_stride, b_stride;
    float *results[2]; /* d, and the squares as one column */
    i64 strides[2][3];
    wm_tensor_map maps[2], end_maps[2]; /* of a and b; see wm_sm90_params */
} wm_share_params;
WM_STATIC_ASSERT(sizeof(wm_share_params) == 768, "host and device layouts differ");

/* A stage has four panels of lines of a, and then eight of b. */
WM_CONSTEXPR i32 wm_share_stage_bytes(wm_share_spec s) { return SHARE_DEPTH * (s.tile_m * 2 + s.tile_n * 4); }

/* A piece is four sums of each lane of a warp. Each 16 rows have one for every 8 columns, and one for their squares. */
WM_CONSTEXPR i32 wm_share_pieces(wm_share_spec s) { return s.tile_m / 16 * (s.tile_n / 8 + 1); }
