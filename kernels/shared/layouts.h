/* How the rows or the depth of a problem are grouped. The first eight are the values of warpmill.h. */
#pragma once
#include "shared/portable.h"

enum {
    LAYOUT_DENSE,
    LAYOUT_CONTIGUOUS,
    LAYOUT_OFFSETS,
    LAYOUT_MASKED,
    LAYOUT_LENGTHS,
    LAYOUT_K_OFFSETS,
    LAYOUT_K_LENGTHS,
    LAYOUT_K_PACKED,
    LAYOUT_BATCH,    /* each group is a whole problem of the same size */
    LAYOUT_K_SHARES, /* each group is an equal share of K, with an output of its own */
    LAYOUT_TABLE,    /* each group is a whole problem, described by a wm_table_entry */
};

enum { BAD_ID = 1, BAD_OFFSET = 2, BAD_COUNT = 4, BAD_SCALE = 8, BAD_PROBLEM = 16 };
enum { LARGEST_DIMENSION = 0x7FFF0000 };

/* Whether the host knows every tile. */
WM_CONSTEXPR bool wm_is_dense(i32 layout) {
    return layout == LAYOUT_DENSE || layout == LAYOUT_BATCH || layout == LAYOUT_K_SHARES;
}

WM_CONSTEXPR bool wm_groups_k(i32 layout) { return layout >= LAYOUT_K_OFFSETS && layout <= LAYOUT_K_PACKED; }
WM_CONSTEXPR bool wm_has_segments(i32 layout) { return layout == LAYOUT_OFFSETS || layout == LAYOUT_LENGTHS; }
WM_CONSTEXPR bool wm_has_offsets(i32 layout) { return layout == LAYOUT_OFFSETS || layout == LAYOUT_K_OFFSETS; }
WM_CONSTEXPR bool wm_has_lengths(i32 layout) {
    return layout == LAYOUT_LENGTHS || layout == LAYOUT_K_LENGTHS || layout == LAYOUT_K_PACKED;
}

/* Whether d has a matrix for each group. */
WM_CONSTEXPR bool wm_stacks_outputs(i32 layout) { return layout == LAYOUT_MASKED || layout >= LAYOUT_K_OFFSETS; }

/* The group coordinate of a tile's rows. */
WM_CONSTEXPR i32 wm_row_group(i32 layout, i32 group) { return wm_stacks_outputs(layout) ? group : 0; }

/* Whether every tile starts on a multiple of its slab's height. */
WM_CONSTEXPR bool wm_rows_are_aligned(i32 layout) { return layout == LAYOUT_DENSE || wm_stacks_outputs(layout); }

/* warpmill.h's wm_gemm_problem. b is [K, N] here. */
typedef struct {
    i64 m, n, k;
    struct {
        i64 address, row_stride, col_stride;
    } matrices[4];
} wm_table_entry;

enum { TABLE_A, TABLE_B, TABLE_C, TABLE_D };
enum { TABLE_WORDS = 15 };
