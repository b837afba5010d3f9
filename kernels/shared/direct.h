/* The kernels that load packed weights straight into registers: their spec, parameters and shared memory. */
#pragma once
#include "shared/packed.h"
#include "shared/routed.h"

// clang-format off
WM_SPEC(wm_direct_spec,
        tile_m,
        tile_n,
        a_type, b_type, b_scale_type, b_scale_depth, row_bias_type,
        is_second, activation, pairs, /* in a layer of experts */
        WM_ROUTE_FIELDS);             /* all zero unless it routes */
// clang-format on

enum { MOST_DIRECT_WARPS = 16, MOST_DIRECT_TOKENS = 16, SEGMENT_SLOTS = 8 };

typedef struct {
    wm_view a, bias, d;
    wm_view strips[2], headings[2]; /* the second are the ups', if they lie apart from the gates */
    wm_slots slots;
    wm_route_params route;
    wm_gate gate;
    wm_divisor tiles, top_k, parts; /* tiles: of the index that runs fastest in the grid; parts: of K */
    wm_divisor split, workers;      /* the blocks of a cluster, and all of their warps */
    i32 m, n, k;                    /* n counts the rows of one of `strips` */
    float factor;
} wm_direct_params;

/* That a warp loads at once. Twice as many need too many registers, and gain 3% at best. */
WM_CONSTEXPR i32 wm_direct_strips(i32 tile_n) { return 32 / tile_n; }

WM_CONSTEXPR i32 wm_direct_rounds(i32 tile_n, i32 k) { return wm_ceil_div(k, wm_direct_strips(tile_n) * PACKED_DEPTH); }

/* In a layer, a tile of one row is for one slot. A higher one has the slots that share an expert. */
WM_CONSTEXPR bool wm_direct_sorts(wm_direct_spec s) { return (s.is_second || s.activation) && s.tile_m > 1; }

WM_CONSTEXPR i32 wm_direct_sums_pitch(i32 tile_n) { return tile_n + 4; }

/* A warp's lines of a, which give way to its sums. */
WM_CONSTEXPR i32 wm_direct_line_bytes(wm_direct_spec s) {
    return s.tile_m * wm_direct_strips(s.tile_n) * 2 * LINE_BYTES;
}

/* A kernel that sorts also keeps a row of sums for each of a tile's slots, or in the second GEMM for each token. */
WM_CONSTEXPR i32 wm_direct_warp_bytes(wm_direct_spec s) {
    const i32 rows = !wm_direct_sorts(s) ? 0 : s.is_second ? (i32)MOST_DIRECT_TOKENS : s.tile_m;
    return wm_direct_line_bytes(s) + wm_round_up(rows * wm_direct_sums_pitch(s.tile_n) * 4, LINE_BYTES);
}

/* Slots of one expert. */
typedef struct {
    u16 expert, rows;
    u8 slots[SEGMENT_SLOTS], tokens[SEGMENT_SLOTS];
} wm_direct_segment;

/* What a block knows of the routing. Only a kernel that sorts has more than the ids. */
typedef struct {
    i32 ids[MOST_BLOCK_SLOTS];
    float weights[MOST_BLOCK_SLOTS];
    short experts[MOST_BLOCK_SLOTS];
    wm_direct_segment segments[MOST_BLOCK_SLOTS];
    u8 latest_segments[MOST_LISTED_EXPERTS];
    u32 segment_count, spoiled_tokens; /* The second has a bit for each that has a bad id. */
} wm_direct_tables;

/* They come before the warps' memory. */
WM_CONSTEXPR i32 wm_direct_table_bytes(wm_direct_spec s) {
    const i32 ids = s.logits_type ? MOST_BLOCK_SLOTS * 4 : 0;
    return wm_round_up(wm_direct_sorts(s) ? (i32)sizeof(wm_direct_tables) : ids, LINE_BYTES);
}

/* Those of an SM that the registers allow. */
WM_CONSTEXPR i32 wm_direct_warps(wm_direct_spec s) {
    const bool needs_more =
        wm_direct_sorts(s) && (s.b_scale_type == TYPE_FP32 || (s.b_scale_type == TYPE_E4M3 && s.row_bias_type));
    return s.tile_m * s.tile_n <= 256 && !needs_more ? 24 : 16;
}
