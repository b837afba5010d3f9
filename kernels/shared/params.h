/* The one argument of each kernel of a GEMM. Both compilers check the sizes. */
#pragma once
#include "shared/conv.h"
#include "shared/schedule.h"

/* SCALING_ROWS is INT8's: a has a scale in FP32 for each row of d, and b one for each column. */
enum { SCALING_BLOCKS, SCALING_NONE, SCALING_TENSORS, SCALING_ROWS };
enum {
    ACT_NONE,
    ACT_RELU,
    ACT_LEAKY_RELU,
    ACT_GELU,
    ACT_SILU,
    ACT_SIGMOID,
    ACT_TANH,
    ACT_HARDSWISH,
    ACT_GELU_TANH,
    ACT_RELU2
};
/* What becomes of the rows of d that no tile has. Those of a bad index get NaN, unless the library reads d itself. */
enum { GAPS_UNUSED, GAPS_KEPT, GAPS_ZEROED, GAPS_ZEROED_BUT_TAIL };

/* min(activation(min(g, cap_before)), cap_after) * (u + beta), once u is clamped to the limit. alpha is SiLU's. */
typedef struct {
    float alpha, beta, limit, cap_before, cap_after;
} wm_gate;

/* Any GEMM. b and b_scale are seen as [group, N, K]. The kernels that use no tensor maps need no more than this. */
typedef struct {
    wm_view a, a_scale, b, b_scale, d, c, bias;
    wm_view squares; /* optional: [group, M, 1], for the sum of each row of a squared */
    wm_schedule schedule;
    wm_tiling tiling; /* for the kernels that compile none in */
    void *workspace;
    double alpha, beta, slope;
    i32 activation, scaling;
    i32 b_scale_shift; /* row n of b uses row n >> b_scale_shift of b_scale */
    i32 split;         /* blocks of a cluster that share a tile's K; in conv/, the jobs that share some filters */
    wm_conv_params conv;
    /* For a gated kernel, whose d has half of the N columns, in FP8. */
    wm_view d_scale;
    wm_gate gate;
    i32 power_of_two;
    i32 gaps;
    i32 scale_depth;                     /* of K that one scale covers: 128, or a power of two from 32 below that */
    i32 scales_columns;                  /* 1 if b_scale is [group, 1, N], and multiplies the finished sums */
    u16 packed_scale_type, packed_depth; /* the rest of b's wm_packing, if it has one */
    const float *static_a_scale, *static_d_scale; /* optional, for a kernel that quantises a, or a gated one */
    const i32 *a_rows; /* for a kernel that gathers: the row of a that each row of d comes from */
} wm_gemm_params;
WM_STATIC_ASSERT(sizeof(wm_gemm_params) == 888, "host and device layouts differ");

/* The factor on a finished sum. */
WM_INLINE double wm_alpha_of(const wm_gemm_params *p, i32 scaling) {
    return scaling == SCALING_TENSORS
               ? p->alpha * wm_get_scale(&p->a_scale, 0, 0, 0) * wm_get_scale(&p->b_scale, 0, 0, 0)
               : p->alpha;
}

WM_INLINE wm_view wm_table_view(const wm_table_entry *entry, i32 which, i32 type) {
    const i64 down = entry->matrices[which].row_stride, across = entry->matrices[which].col_stride;
    wm_view view = {(void *)entry->matrices[which].address, // NOLINT(performance-no-int-to-ptr)
                    0,
                    which == TABLE_B ? across : down,
                    which == TABLE_B ? down : across,
                    type,
                    0,
                    0};
    view.is_vector = wm_is_vector(&view, type);
    return view;
}

/* A group of LAYOUT_K_PACKED is a matrix of its own. This view of it is still indexed by the place in all of K. */
WM_INLINE wm_view wm_packed_view(wm_view all, i32 rows, wm_tile tile) {
    all.data = (char *)all.data + (i64)tile.first_k * (rows - 1) * wm_type_bytes(all.type);
    all.row_stride = tile.depth;
    return all;
}

/* The parameters as they are for one tile, in the two layouts whose groups have strides of their own. */
WM_INLINE wm_gemm_params wm_params_of_tile(const wm_gemm_params *all, i32 layout, wm_tile tile) {
    wm_gemm_params p = *all;
    if (layout == LAYOUT_K_PACKED) {
        p.a = wm_packed_view(p.a, p.schedule.m, tile);
        p.b = wm_packed_view(p.b, p.schedule.n, tile);
    } else if (layout == LAYOUT_TABLE) {
        const wm_table_entry *entry = wm_entry_of(&all->schedule, tile.group);
        p.a = wm_table_view(entry, TABLE_A, p.a.type);
        p.b = wm_table_view(entry, TABLE_B, p.b.type);
        p.c = wm_table_view(entry, TABLE_C, p.c.type);
        p.d = wm_table_view(entry, TABLE_D, p.d.type);
        p.schedule.n = (i32)entry->n;
    }
    return p;
}

/* Where a value of a streamed tile lies in the workspace, in elements. */
WM_INLINE i64 wm_workspace_offset(wm_tiling t, i32 slot, i32 row, i32 col) {
    return ((i64)(slot - 1) * t.tile_m + row) * t.tile_n + col;
}

typedef struct {
    WM_ALIGNAS(128) u64 words[16];
} wm_tensor_map;

enum { LINE_BYTES = 128 }; /* a row of an operand in shared memory */
enum { EVICT_NEVER, EVICT_IF_READ_ONCE, EVICT_ALWAYS };

/* What a GEMM does for a layer's gate: apply it; also keep its own results; or take its gradient, as they are d_h. */
enum { GATE_ALONE, GATE_AND_KEEP, GATE_GRADIENT };

/* For the last two of those, in BF16. shared/moe_backward.h has the meanings. */
typedef struct {
    u16 *kept;
    i64 kept_pitch;
    u16 *h;
    const float *factor_of_row;
    float *dots;
} wm_fused_rows;

/* In the workspace: see kernels/parts/claims.h. */
typedef struct {
    u64 taken, ready;
    u32 claims;
} wm_tile_counter;

typedef struct {
    wm_tensor_map a_map, b_map, d_map;
    /* For a box that the last row cuts short. TMA would fill the missing rows with zeros, but slowly. */
    wm_tensor_map a_end_map, b_end_map;
    wm_gemm_params gemm;
    i32 stages;
    i32 last_strip;      /* of all of K */
    i32 data_at;         /* an offset in shared memory */
    i32 box_rows;        /* rows of a in one TMA load */
    i32 prefetch_strips; /* strips of b to ask for before the preceding kernel has ended */
    i32 loads_early;     /* 1 if those may go to shared memory, not only to L2 */
    i32 evict;           /* which tiles of b are first to leave L2 */
    i32 keeps_pace;      /* 1 if a consumer with no rows multiplies all the same */
    i32 d_is_matrix;     /* 0 if a convolution's results have no tensor map */
    i32 corners[2];      /* the first pixel that a convolution's windows may meet, down and across */
    u64 counter_key;     /* not 0 if gemm.workspace is a wm_tile_counter */
    u32 *tile_counter;   /* optional, for a layer's segments: a word that an earlier step has cleared */
    wm_fused_rows fused;
} wm_sm90_params;
WM_STATIC_ASSERT(sizeof(wm_sm90_params) == 1664, "host and device layouts differ");

/* Threads in a block of each kernel that uses no tensor cores, and the general GEMM's tile and strip. */
enum { PLAIN_THREADS = 256, GENERAL_TILE = 64, GENERAL_STRIP = 128 };

/* A thread of the kernel that adds up streamed tiles takes one run of neighbouring values. */
enum { ADD_PARTS_THREADS = 128, ADD_PARTS_RUN = 4 };
/* Few tiles with many parts would keep few threads long, so 4 or 16 then share a run of FP32 sums. */
WM_CONSTEXPR i32 wm_adding_shift(i32 tile_values, i32 tiles, i32 streamers) {
    return streamers <= 16 * tiles ? 0 : streamers <= 48 * tiles || tile_values > 128 * 64 ? 2 : 4;
}

WM_CONSTEXPR i32 wm_blocks_to_add_tile(wm_tiling t) {
    return wm_ceil_div(t.tile_m * t.tile_n / ADD_PARTS_RUN, ADD_PARTS_THREADS);
}
