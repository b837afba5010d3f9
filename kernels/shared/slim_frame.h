/* The spec, the argument and the shared memory of the slim kernel. That holds the barriers, all of a tile's scales, the
 * sums that warps hand to each other, all of a if the kernel quantises it, and then the ring. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

/* strips: in a stage. teams: warpgroups that take the stages in turn. */
WM_SPEC(wm_slim_spec, WM_TILED_FIELDS, strips, teams);

enum { SLIM_STAGES = 14, SLIM_SCALES_AT = 256 };
enum { SLIM_PIECE_BYTES = 32 * 16 }; /* A piece is four sums of each lane of a warp. */

/* The first use of each 64 bytes costs 85 clocks, so what the first loads need lies together. */
typedef struct {
    wm_divisor down; /* rows of tiles */
    i32 m, n;
    i32 rows;            /* of a tile: a multiple of 8 */
    i32 strips;          /* of a block, in whole stages */
    i32 last_strip;      /* of all of K */
    i32 prefetch_strips; /* of b, to ask for before the preceding kernel has ended */
    i32 stages, maps_scales;
    i32 b_scales_at, sums_at, a_at, ring_at; /* offsets in shared memory */
    i32 scale_pitch;                         /* of the rows of a's scales there, or 1 if they are column-major */
    i32 scale_step;                          /* and of their strips */
    wm_divisor split;
    wm_tensor_map a_map, b_map, a_scale_map;
    wm_gemm_params gemm;
} wm_slim_params;
WM_STATIC_ASSERT(sizeof(wm_slim_params) == 1408, "host and device layouts differ");

/* A low tile puts b on wgmma's 64-row side. */
WM_CONSTEXPR bool wm_slim_swaps(wm_slim_spec s) { return s.tile_m < SLAB_ROWS; }
WM_CONSTEXPR i32 wm_slim_width(wm_slim_spec s) { return wm_slim_swaps(s) ? s.tile_m : s.tile_n; }

/* The scales of b that are kept for each strip: one, or one for each 8 columns if a tile may span two blocks. */
WM_CONSTEXPR i32 wm_slim_b_scales(wm_slim_spec s) { return SCALE_BLOCK % s.tile_n ? wm_round_up(s.tile_n / 8, 4) : 1; }

/* A stage has the lines of a for each strip, unless a is BF16, and then those of b. */
WM_CONSTEXPR i32 wm_slim_stage_bytes(wm_slim_spec s, i32 rows) {
    return s.strips * ((s.a_type == TYPE_BF16 ? 0 : rows) + s.tile_n) * LINE_BYTES;
}

/* Of 16-bit results, on their way out through the ring. */
WM_CONSTEXPR i32 wm_slim_result_pitch(wm_slim_spec s) { return wm_round_up(s.tile_n, 16) * 2 + 16; }
