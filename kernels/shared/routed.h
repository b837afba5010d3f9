/* The GEMMs of a layer with few tokens, which find their own rows: the spec, the parameters and the shared memory.
 *
 * A matrix is read as two halves: its gates and its ups, or else its even rows and its odd ones. A warp multiplies a
 * piece, which is a strip of 8 rows of each half. So a lane has both of a gate's values, or two adjacent results. */
#pragma once
#include "shared/moe.h"
#include "shared/route_keys.h"

// clang-format off
WM_SPEC(wm_routed_spec, tile_m, tile_n,
        strips,    /* in a stage, each for warps of its own */
        is_second, /* of the layer's GEMMs */
        is_gated, activation, a_type, b_type, d_type, row_bias_type, weighs_input, b_scale_type, b_scale_per_row,
        strip_parts,
        has_rounds, /* a lone tile has more jobs than warps */
        WM_ROUTE_FIELDS); /* all zero unless it routes */
// clang-format on

enum {
    ROUTED_THREADS = 512,
    ROUTED_CONSUMERS = 8, /* warps, at most */
    ROUTED_STAGES = 15,   /* at most, as each is set up by a warp that is not the loader */
    PIECE_ROWS = 16,
    MOST_ROUTED_SLOTS = 4096,
    MOST_LISTED_EXPERTS = 1024,
    MOST_FUSED_TOKENS = ROUTED_THREADS / 32, /* that it routes itself, with a warp for each */
    MOST_FUSED_KEYS = 16,                    /* of a lane */
    MOST_BLOCK_SLOTS = 160,                  /* of a layer, if a small block is to route or sort them all */
    MOST_LONE_WARPS = 16,
    MOST_WARPS_IN_ROUNDS = 12, /* of the second GEMM, which would spill with the registers that more leave */
    MOST_LONE_JOBS = 128,
};

/* What they need beside a GEMM's parameters. */
typedef struct {
    wm_slots slots;
    wm_route_params route; /* optional */
    wm_view up, up_scale;  /* optional */
    float factor;          /* on the combined result */
} wm_routing;

/* Up to `tile_m` slots of one expert. They are entries `first` on of the list. */
typedef struct {
    u32 expert : 10, rows : 6, first : 16;
} wm_slot_segment;

/* Offsets in shared memory, after the barriers. */
typedef struct {
    i32 counts, next_entries, segments, routes, list, expert_of_slot;
    i32 sides, side_bytes; /* for each stage: its lines of a, their scales, and then those of b */
    i32 weights, end;
} wm_routed_memory;

typedef struct {
    wm_tensor_map maps[2];
    wm_view a, halves[2], scales[2], bias, d;
    wm_slots slots;
    wm_route_params route;
    wm_routed_memory at;
    wm_gate gate;
    wm_divisor top_k, segment_rows, col_tiles, parts; /* parts: the jobs of a lone slot */
    i32 half_rows, strips, stages;
    i32 row_step, second_scale_row, scale_shift;
    float factor;
} wm_routed_params;
WM_STATIC_ASSERT(sizeof(wm_routed_params) == 1152, "host and device layouts differ");

/* Whether a tile is one of moe/lone_sm90.cu. */
WM_CONSTEXPR bool wm_is_lone(i32 tile_m) { return tile_m == 1 || tile_m == 2; }

/* The most in one of its jobs: mma has a column for each half of each strip of each row. */
WM_CONSTEXPR i32 wm_lone_strips(i32 tile_m) { return 4 / tile_m; }

WM_CONSTEXPR i32 wm_routed_pieces(wm_routed_spec s) { return s.tile_n / PIECE_ROWS * s.strips; }
WM_CONSTEXPR i32 wm_routed_stage_bytes(wm_routed_spec s) { return wm_routed_pieces(s) * PIECE_ROWS * LINE_BYTES; }

/* A strip of FP8 weights meets two lines of a. */
WM_CONSTEXPR i32 wm_routed_lines(wm_routed_spec s) { return 2 / wm_type_bytes(s.b_type); }

/* The scales of b that a stage holds, for each part of a strip. */
WM_CONSTEXPR i32 wm_routed_scales(wm_routed_spec s) {
    return !s.b_scale_type ? 0 : wm_routed_pieces(s) * (s.b_scale_per_row ? PIECE_ROWS : 2);
}
