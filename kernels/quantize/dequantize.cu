/* Decodes FP8, INT8 or packed weights. A warp takes an octet of a strip, and a lane 32 neighbouring values of a row. */
#include "parts/vectors.h"
#include "ptx/control.h"
#include "ptx/mma.h"
#include "shared/dequantize.h"
#include "shared/params.h"

enum { WARPS = PLAIN_THREADS / 32 };
enum { LANE_VALUES = 32, LANE_VECTORS = LANE_VALUES / 8, ROW_LANES = PACKED_DEPTH / LANE_VALUES };
constexpr wm_packing FORMAT = {SPEC.type, SPEC.scale_type, SPEC.depth};

WM_INLINE void decode_fp8(const wm_dequantize_params *p, wm_place at, u32 *pairs) {
    u32 words[LANE_VALUES / 4] = {0};
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        if (16 * i < at.valid)
            load_words(vector_at(&p->x, SPEC.type, at) + 16 * i, words + 4 * i, 4);
    const float scale = wm_fp8_scale_at(p, at), factor = SPEC.type == TYPE_E4M3 ? WIDENED_E4M3_DIVISOR : 1;
    WM_UNROLL
    for (i32 i = 0; i < LANE_VALUES / 2; i++) {
        const uint2 four = widen_bytes(words[i / 2], SPEC.type);
        const u32 two = i % 2 ? four.y : four.x;
        pairs[i] =
            wm_to_16_bits(wm_from_fp16(two) * factor * scale, wm_from_fp16(two >> 16) * factor * scale, SPEC.out_type);
    }
}

/* As wm_code_value, with no branch and no conversion. An E2M1 code is first worth 2^-126 of itself. */
WM_INLINE float value_of(u32 code, i32 zero) {
    return SPEC.type != TYPE_INT4 && SPEC.type != TYPE_UINT4
               ? wm_float(code * 0x10400000 & 0x81C00000) * 0x1p126F
               : wm_float(0x4B000000 | code) - wm_float(0x4B000000 | (u32)zero);
}

WM_INLINE void decode_packed(const wm_dequantize_params *p, wm_place at, u32 *pairs) {
    const i32 first = lane_index() % ROW_LANES * LANE_VALUES;
    const u8 *octet = wm_octet_of(&p->x, FORMAT, at.group, at.row, at.col);
    const float global =
        wm_has_global_scale(FORMAT)
            ? *(const float *)(wm_heading_of(&p->scale, FORMAT, at.group, at.row) + wm_global_scale_at(at.row))
            : 1;
    float scale = 0;
    WM_UNROLL
    for (i32 i = 0; i < LANE_VALUES / 2; i++) {
        const i32 k = first | 2 * i, block = k / SPEC.depth;
        const i32 zero = SPEC.type == TYPE_UINT4 ? octet[wm_zeros_at(FORMAT, at.row) + block] : 8;
        if (2 * i % SPEC.depth == 0)
            scale = wm_scale_value(octet + wm_scales_at(FORMAT, at.row), block, SPEC.scale_type);
        const u32 codes = wm_byte_of_codes(SPEC.type, octet, at.row, k);
        pairs[i] = wm_to_16_bits(value_of(codes & 15, zero) * scale * global,
                                 value_of(codes >> 4, zero) * scale * global, SPEC.out_type);
    }
}

/* Vectors trade places in shared memory, so that those of eight lanes lie in different banks both ways. */
WM_INLINE i32 place_of(i32 vector) { return vector ^ (vector >> 3 & 3); }

/* `corner` is a place in out. The lanes swap their vectors, so that each store fills whole lines. */
WM_INLINE void do_vectors(const wm_dequantize_params *p, wm_place corner, uint4 *vectors) {
    const i32 lane = lane_index(), col = corner.col + lane % ROW_LANES * LANE_VALUES;
    const wm_place at = {p->first + corner.group, corner.row + lane / ROW_LANES, col, p->cols - col};
    u32 pairs[LANE_VALUES / 2] = {0};
    if (at.row < p->rows && at.valid > 0)
        wm_is_packed(SPEC.type) ? decode_packed(p, at, pairs) : decode_fp8(p, at, pairs);
    WM_UNROLL
    for (i32 i = 0; i < LANE_VECTORS; i++)
        store_words(vectors + place_of(lane * LANE_VECTORS + i), pairs + 4 * i, 4);
    __syncwarp();
    WM_UNROLL
    for (i32 i = 0; i < LANE_VECTORS; i++) {
        const wm_place to = {corner.group, corner.row + 2 * i + lane / 16, corner.col + lane % 16 * 8};
        if (to.row < p->rows && to.col < p->cols)
            *(uint4 *)vector_at(&p->out, SPEC.out_type, to) = vectors[place_of(32 * i + lane)];
    }
    __syncwarp(); /* before the next job writes them */
}

WM_INLINE void do_elements(const wm_dequantize_params *p, wm_place corner) {
    for (i32 row = corner.row; row < wm_min(p->rows, corner.row + OCTET_ROWS); row++)
        for (i32 col = corner.col + lane_index(); col < wm_min(p->cols, corner.col + PACKED_DEPTH); col += 32)
            wm_dequantize_one(p, FORMAT, SPEC.out_type, corner.group, row, col);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
    warpmill_kernel(const __grid_constant__ wm_dequantize_params p) {
    __shared__ uint4 vectors[WARPS][32 * LANE_VECTORS];
    const u32 across = (u32)wm_ceil_div(p.cols, PACKED_DEPTH), down = (u32)wm_ceil_div(p.rows, OCTET_ROWS);
    const u32 warp = threadIdx.x / 32, jobs = (u32)p.groups * down * across;
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (u32 job = blockIdx.x * WARPS + warp; job < jobs; job += gridDim.x * WARPS) {
        const wm_place corner = {(i32)(job / across / down), (i32)(job / across % down) * OCTET_ROWS,
                                 (i32)(job % across) * PACKED_DEPTH};
        SPEC.has_vectors ? do_vectors(&p, corner, vectors[warp]) : do_elements(&p, corner);
    }
}
