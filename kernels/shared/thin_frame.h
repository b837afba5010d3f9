/* Warps, registers and shared memory of the shrink and expand kernels, for the planner and the kernels alike. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

/* A warp takes `warp_rows` of the tile and `depth` of K at once. */
WM_SPEC(wm_thin_spec, WM_TILED_FIELDS, shrinks, warps, warp_rows, depth);

typedef struct {
    i32 warp_rows, warp_cols; /* a warp's share of the tile */
    i32 k_warps;              /* warps that share those results, each with a part of K */
    i32 shifts_a, shifts_b;   /* 1 if it may be loaded by load_shifted_run */
    i32 registers, resident;  /* what a thread needs, and the blocks that then fit one SM */
    i32 sums_pitch;           /* floats in a row of sums: the results, the squares, and padding against conflicts */
    i32 shared_bytes;
} wm_thin_frame;

/* The expand kernel reads all of a warp's addends at once. Where they are not vectors, each has an address too. */
WM_CONSTEXPR i32 wm_formula_registers(wm_thin_spec spec, i32 cols) {
    const i32 addends = (spec.c_type ? cols / 2 : 0) + (spec.bias_type ? cols / 4 : 0);
    if (spec.aligned_results)
        return addends + (spec.c_type && spec.b_by_threads && spec.depth > 32 ? 32 : 0);
    return addends ? addends + cols : spec.activation ? 16 : 0;
}

WM_CONSTEXPR wm_thin_frame wm_thin_frame_of(wm_thin_spec spec) {
    const bool shrinks = spec.shrinks;
    wm_thin_frame s = {.warp_rows = shrinks ? spec.warp_rows : 16,
                       .warp_cols = shrinks ? spec.tile_n : spec.tile_n / spec.warps};
    s.k_warps = shrinks ? spec.warps * s.warp_rows / spec.tile_m : 1;
    /* Operands, sums, pointers to rows, and what ptxas was seen to need beside them. */
    const i32 operands =
        (s.warp_rows * wm_type_bytes(spec.a_type) + s.warp_cols * wm_type_bytes(spec.b_type)) * spec.depth / 128;
    const i32 sums = shrinks ? s.warp_rows * s.warp_cols / 32 + (s.warp_rows + s.warp_cols) / 4 +
                                   (s.warp_rows == 64 ? 24 : s.warp_rows / 32 * 4)
                             : 16 + wm_formula_registers(spec, s.warp_cols);
    s.registers = operands + sums + (spec.a_by_threads || spec.b_by_threads ? (shrinks ? 80 : 96) : 36);
    /* Operands that are odd along K arrive in more registers than they end in. */
    const bool may_shift = shrinks && spec.layout != LAYOUT_K_SHARES && s.registers + operands / 2 <= 240;
    s.shifts_a = may_shift && spec.a_by_threads && !spec.a_transposed;
    s.shifts_b = may_shift && spec.b_by_threads && !spec.b_transposed;
    if (s.shifts_a || s.shifts_b)
        s.registers += spec.depth > 32 ? operands / 2 : 0;
    else if (spec.b_by_threads && spec.depth > 64) /* So do the most items that are loaded one by one. */
        s.registers += 24;
    s.resident = s.registers > 255 ? 0 : wm_min(4, 2048 / spec.warps / wm_round_up(s.registers, 8));
    s.sums_pitch = spec.tile_n | 8;
    s.sums_pitch += s.sums_pitch == spec.tile_n ? 16 : 0;
    s.shared_bytes = shrinks ? s.k_warps * spec.tile_m * s.sums_pitch * 4 + (i32)sizeof(wm_tile) : 0;
    return s;
}
