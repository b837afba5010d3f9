/* Warps, registers and shared memory of the portable kernel, for the planner and the kernel alike. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

/* What multiplies: tensor cores in the operands' own type; those for FP64, which take FP32 exactly; or plain FMA. */
enum { PRODUCT_MMA, PRODUCT_FP64_MMA, PRODUCT_FMA };

WM_SPEC(wm_portable_spec, WM_TILED_FIELDS, warps, warp_rows, stages, product);

typedef struct {
    i32 warp_rows, warp_cols; /* a warp's share of the tile */
    i32 strip_depth;          /* a stage's share of K */
    /* A stage has the lines of a, those of b, and then a scale for each row and for each column. */
    i32 b_at, scales_at, stage_bytes;
    i32 sum_bytes, sums_pitch; /* the values in a row of the tile's sums, which take the place of the stages */
    i32 stores_from_registers; /* 1 if they may skip that place: their pairs fill sectors, and the formula is short */
    i32 registers, resident;   /* what a thread needs, and the blocks that then fit one SM */
    i32 shared_bytes;
} wm_portable_frame;

WM_CONSTEXPR wm_portable_frame wm_portable_frame_of(wm_portable_spec spec) {
    wm_portable_frame s = {.warp_rows = spec.warp_rows,
                           .warp_cols = spec.tile_n * (spec.tile_m / spec.warp_rows) / spec.warps,
                           .strip_depth = LINE_BYTES / wm_type_bytes(spec.b_type)};
    s.b_at = wm_round_up(spec.tile_m, spec.a_transposed ? s.strip_depth : 1) * LINE_BYTES;
    s.scales_at = s.b_at + wm_round_up(spec.tile_n, spec.b_transposed ? s.strip_depth : 1) * LINE_BYTES;
    s.stage_bytes =
        s.scales_at + (spec.scaling == SCALING_BLOCKS ? wm_round_up((spec.tile_m + spec.tile_n) * 4, LINE_BYTES) : 0);
    s.sum_bytes = spec.b_type == TYPE_FP64 ? 8 : 4;
    s.sums_pitch = spec.tile_n + (spec.b_type == TYPE_FP64 ? 2 : 8);
    s.stores_from_registers = spec.product == PRODUCT_FP64_MMA && !spec.splits_k && !spec.pass && !spec.activation &&
                              (spec.aligned_results || !(spec.c_type || spec.bias_type));
    /* Sums; as many again for their low halves, a strip's own or FMA's operands; and what ptxas was seen to need. */
    s.registers = s.warp_rows * s.warp_cols / 32 * (wm_is_fp8(spec.b_type) || spec.product ? 2 : 1) +
                  (spec.tile_m <= 32 ? 104 : 120);
    /* Copying item by item takes more addresses. */
    const i32 most = (spec.product || spec.b_type == TYPE_INT8) && (spec.a_by_threads || spec.b_by_threads) ? 2 : 3;
    s.resident = s.registers > 255 ? 0 : wm_min(most, 2048 / spec.warps / wm_round_up(s.registers, 8));
    const bool keeps_sums = s.stores_from_registers && spec.aligned_results;
    s.shared_bytes = wm_max(spec.stages * s.stage_bytes, keeps_sums ? 0 : spec.tile_m * s.sums_pitch * s.sum_bytes);
    return s;
}
