/* Operands for mma, straight from global memory into registers.
 *
 * The order of K does not matter as long as both operands agree. So a lane loads a run of neighbouring values from one
 * row, and gives them to mma as if they were the ones that it asks for. */
#pragma once
#include "parts/results.h"
#include "ptx/control.h"
#include "ptx/mma.h"
#include "shared/schedule.h"
#include "shared/thin_frame.h"

static constexpr wm_thin_frame FRAME = wm_thin_frame_of(SPEC);
enum {
    THREADS = 32 * SPEC.warps,
    WARP_ROWS = FRAME.warp_rows,
    WARP_COLS = FRAME.warp_cols,
    A_TYPE = SPEC.a_type,
    B_TYPE = SPEC.b_type,
    A_BYTES = wm_type_bytes(SPEC.a_type),
    B_BYTES = wm_type_bytes(SPEC.b_type),
    RUN_ITEMS = SPEC.depth == 16 ? 4 : 8,
    RUN_STRIDE = 4 * RUN_ITEMS, /* along K, since four lanes share a row */
    RUNS = SPEC.depth / RUN_STRIDE,
    A_WORDS = RUN_ITEMS * A_BYTES / 4,
    B_WORDS = RUN_ITEMS * B_BYTES / 4,
};

typedef struct {
    const char *start;
    i64 k_stride; /* in elements */
} operand_row;

WM_INLINE operand_row row_of(const wm_view *view, i32 type, bool by_items, i32 group, i32 row, i32 k) {
    const i64 k_stride = by_items ? view->col_stride : 1;
    return {(const char *)view->data + (wm_offset(view, group, row, 0) + k * k_stride) * wm_type_bytes(type), k_stride};
}

/* `k` and `end` count from the start of `row`. Values from `end` on read as zero. Unless the operand may have any
 * strides, no run straddles it. */
WM_INLINE void load_run(operand_row row, i32 bytes, bool by_items, bool is_read_once, i32 k, i32 end, u32 *words) {
    if (by_items) {
        const char *from = row.start + k * row.k_stride * bytes;
        WM_UNROLL
        for (i32 i = 0; i < RUN_ITEMS; i++, from += row.k_stride * bytes) {
            const u32 item = k + i >= end ? 0 : bytes == 2 ? *(const u16 *)from : *(const u32 *)from;
            words[i * bytes / 4] = bytes == 2 && i % 2 ? words[i / 2] | item << 16 : item;
        }
    } else if (RUN_ITEMS * bytes == 8) {
        const uint2 v = global_load_2_or_zero(k < end, row.start + (i64)k * bytes);
        words[0] = v.x, words[1] = v.y;
    } else {
        WM_UNROLL
        for (i32 i = 0; i < RUN_ITEMS * bytes / 4; i += 4) {
            const uint4 v = global_load_4_or_zero(k < end, row.start + (i64)k * bytes + i * 4, is_read_once);
            words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
        }
    }
}

/* A whole run of adjacent values that may start anywhere, out of the aligned vectors that it lies in. L1 then looks up
 * a quarter as many lines as for single items. The 16 bytes after the run must exist. */
WM_INLINE void load_shifted_run(const char *from, i32 count, u32 *words) {
    const u32 shift = (u32)(u64)from % 16;
    u32 w[RUN_ITEMS + 4];
    WM_UNROLL
    for (i32 i = 0; i <= count; i += 4) {
        const uint4 v = global_load_4_or_zero(i < count || shift, from - shift + i * 4, false);
        w[i] = v.x, w[i + 1] = v.y, w[i + 2] = v.z, w[i + 3] = v.w;
    }
    WM_UNROLL
    for (i32 i = 0; i < count + 2; i++)
        w[i] = shift & 8 ? w[i + 2] : w[i];
    WM_UNROLL
    for (i32 i = 0; i < count + 1; i++)
        w[i] = shift & 4 ? w[i + 1] : w[i];
    WM_UNROLL
    for (i32 i = 0; i < count; i++)
        words[i] = count < RUN_ITEMS ? __funnelshift_r(w[i], w[i + 1], shift * 8) : w[i];
}

/* Adds the product of one run of each of three rows. TF32 has been rounded, and BF16 beside it is widened here. */
WM_INLINE void multiply_runs(float *sums, const u32 *upper, const u32 *lower, const u32 *b) {
    WM_UNROLL
    for (i32 i = 0; i < B_WORDS; i += 2) {
        if (A_BYTES < B_BYTES)
            mma(B_TYPE, sums, widen_bf16_pair(upper[i / 2]), widen_bf16_pair(lower[i / 2]), make_uint2(b[i], b[i + 1]));
        else
            mma(B_TYPE, sums, make_uint2(upper[i], upper[i + 1]), make_uint2(lower[i], lower[i + 1]),
                make_uint2(b[i], b[i + 1]));
    }
}
