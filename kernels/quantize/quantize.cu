/* Quantises to FP8 or INT8 with one scale a block. For FP8's blocks of 1 x 32, 64 or 128, 128 x 128 and 128 x 1, a
 * thread block holds a region 128 wide in registers, so x is read once. So it is for INT8's whole rows. Any other block
 * is read twice. */

#include "parts/vectors.h"
#include "ptx/control.h"
#include "shared/quantize.h"

enum {
    X_TYPE = SPEC.x_type,
    DATA_TYPE = SPEC.data_type,
    BLOCK_ROWS = SPEC.block_rows,
    BLOCK_COLS = SPEC.block_cols,
    REGION_ROWS = wm_quantize_region_rows(SPEC.block_rows),
    ROW_WARPS = SPEC.block_cols / WARP_COLS, /* 0 unless blocks are whole rows */
    THREADS = wm_quantize_threads(SPEC.block_cols),
};

/* v[i] * factors[i * factor_stride] in 8 bits. */
WM_INLINE uint2 quantize_eight(const float *v, const float *factors, i32 factor_stride, i32 type) {
    u32 pairs[4];
    WM_UNROLL
    for (i32 i = 0; i < 8; i += 2)
        pairs[i / 2] =
            wm_to_8_bits(v[i] * factors[i * factor_stride], v[i + 1] * factors[(i + 1) * factor_stride], type);
    return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

/* The largest `peak` among threads with the same `slot`. Magnitudes order as their bits do. */
WM_INLINE void share_peaks(float *peaks, i32 count, i32 slot) {
    __shared__ u32 largest[SCALE_BLOCK];
    __syncthreads(); /* The previous region's peaks have been read. */
    if (threadIdx.x < SCALE_BLOCK)
        largest[threadIdx.x] = 0;
    __syncthreads();
    WM_UNROLL
    for (i32 i = 0; i < count; i++)
        atomicMax(&largest[slot + i], wm_bits(peaks[i]));
    __syncthreads();
    WM_UNROLL
    for (i32 i = 0; i < count; i++)
        peaks[i] = wm_float(largest[slot + i]);
}

/* Gives the factor that quantises a block, and stores its scale if this thread is the one to. */
WM_INLINE float settle_scale(const wm_quantize_params *p, float peak, bool stores, i32 group, i32 row, i32 col) {
    const float scale =
        wm_scale_for(p->static_scale, wm_raise_peak(peak, p->least_peak, DATA_TYPE), DATA_TYPE, p->power_of_two);
    const i32 block_rows = BLOCK_ROWS ? BLOCK_ROWS : p->block_rows,
              block_cols = BLOCK_COLS ? BLOCK_COLS : p->block_cols;
    if (stores)
        ((float *)p->scale.data)[wm_offset(&p->scale, group, row / block_rows, col / block_cols)] = scale;
    return 1.0F / scale;
}

WM_INLINE void store_eight(const wm_quantize_params *p, i32 group, i32 row, i32 col, uint2 bytes, bool is_whole) {
    u8 *to = (u8 *)p->data.data + wm_offset(&p->data, group, row, col);
    if (is_whole || (p->data.is_vector && col + 8 <= p->cols)) {
        *(uint2 *)to = bytes;
        return;
    }
    for (i32 i = 0; i < wm_min(8, p->cols - col); i++)
        to[i * p->data.col_stride] = (u8)((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8);
}

/* For blocks of one row. Instructions bound it, and most are for the scale, so a thread takes 16 values of one block.
 */
WM_INLINE void quantize_rows(const wm_quantize_params *p, wm_region region, bool is_whole) {
    enum { LANES = wm_max(1, BLOCK_COLS / 16) };
    const i32 thread = (i32)threadIdx.x, row = region.row + thread / 8;
    const i32 col = region.col + thread % 8 / LANES * BLOCK_COLS + thread % LANES * 8;
    float v[2][8], peak = 0;
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        load_eight(v[i], &p->x, X_TYPE, region.group, wm_min(row, p->rows - 1), col + i * LANES * 8, p->cols, is_whole);
    WM_UNROLL
    for (i32 i = 0; i < 16; i++)
        peak = fmaxf(peak, fabsf(v[i / 8][i % 8]));
    WM_UNROLL
    for (i32 distance = 1; distance < LANES; distance *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, distance));
    const float factor =
        settle_scale(p, peak, thread % LANES == 0 && col < p->cols && row < p->rows, region.group, row, col);
    WM_UNROLL
    for (i32 i = 0; i < 2 && row < p->rows; i++)
        store_eight(p, region.group, row, col + i * LANES * 8, quantize_eight(v[i], &factor, 0, DATA_TYPE), is_whole);
}

/* For blocks of 128 rows. */
WM_INLINE void quantize_square(const wm_quantize_params *p, wm_region region) {
    enum {
        SCALES = BLOCK_COLS == 1 ? 8 : 1,
        ROWS_AT_ONCE = PLAIN_THREADS / 16,
        ROWS_EACH = SCALE_BLOCK / ROWS_AT_ONCE
    };
    const i32 down = (i32)threadIdx.x / 16, across = (i32)threadIdx.x % 16 * 8, col = region.col + across;
    float v[ROWS_EACH][8], factors[SCALES] = {};
    WM_UNROLL
    for (i32 i = 0; i < ROWS_EACH; i++) /* Repeating the last row changes no peak. */
        load_eight(v[i], &p->x, X_TYPE, region.group, region.row + wm_min(down + i * ROWS_AT_ONCE, region.rows - 1),
                   col, p->cols, false);
    WM_UNROLL
    for (i32 i = 0; i < ROWS_EACH * 8; i++)
        factors[i % SCALES] = fmaxf(factors[i % SCALES], fabsf(v[i / 8][i % 8]));
    share_peaks(factors, SCALES, BLOCK_COLS == 1 ? across : 0);
    WM_UNROLL
    for (i32 i = 0; i < SCALES; i++) {
        const bool stores = down == 0 && (BLOCK_COLS == 1 ? col + i < p->cols : across == 0);
        factors[i] = settle_scale(p, factors[i], stores, region.group, region.row, col + i);
    }
    WM_UNROLL
    for (i32 i = 0; i < ROWS_EACH; i++) {
        const i32 row = region.row + down + i * ROWS_AT_ONCE;
        if (row < p->rows)
            store_eight(p, region.group, row, col, quantize_eight(v[i], factors, SCALES > 1, DATA_TYPE), false);
    }
}

WM_INLINE void quantize_any_block(const wm_quantize_params *p, wm_region region) {
    const i64 count = (i64)region.rows * region.cols;
    const float given = wm_given_scale(p, region);
    float peak = 0;
    for (i64 i = threadIdx.x; i < count; i += PLAIN_THREADS)
        peak = wm_raise_peak(peak,
                             given * wm_get(&p->x, region.group, region.row + (i32)(i / region.cols),
                                            region.col + (i32)(i % region.cols)),
                             DATA_TYPE);
    share_peaks(&peak, 1, 0);
    const float factor = settle_scale(p, peak, threadIdx.x == 0, region.group, region.row, region.col);
    for (i64 i = threadIdx.x; i < count; i += PLAIN_THREADS) {
        const i32 row = region.row + (i32)(i / region.cols), col = region.col + (i32)(i % region.cols);
        wm_set_quantized(&p->data, region.group, row, col, given * wm_get(&p->x, region.group, row, col) * factor);
    }
}

/* Of the warps that share a row. With two sets of places, one barrier is enough. */
WM_INLINE float peak_of_row(float own, u32 turn) {
    __shared__ u32 peaks[2][THREADS / 32];
    const u32 peak = __reduce_max_sync(~0U, wm_bits(own)), others = wm_max(1, ROW_WARPS) - 1;
    if (!others)
        return wm_float(peak);
    const u32 warp = threadIdx.x / 32;
    if (lane_index() == 0)
        peaks[turn % 2][warp] = peak;
    __syncthreads();
    return wm_float(__reduce_max_sync(~0U, peaks[turn % 2][(warp & ~others) | (lane_index() & others)]));
}

/* `is_whole` promises vectors. Runs past the end then repeat the last, so that no branch lies between the loads. */
WM_INLINE void quantize_whole_row(const wm_quantize_params *p, wm_place at, u32 turn, bool is_whole) {
    enum { RUNS = WARP_COLS / 256, STEP = BLOCK_COLS / RUNS };
    float v[RUNS][8], peak = 0;
    WM_UNROLL
    for (i32 i = 0; i < RUNS; i++)
        load_eight(v[i], &p->x, X_TYPE, at.group, at.row,
                   is_whole ? wm_min(at.col + i * STEP, p->cols - 8) : at.col + i * STEP, p->cols, is_whole);
    WM_UNROLL
    for (i32 i = 0; i < RUNS * 8; i++)
        peak = wm_raise_peak(peak, v[i / 8][i % 8], DATA_TYPE);
    const float factor = settle_scale(p, peak_of_row(peak, turn), at.valid && !at.col, at.group, at.row, 0);
    WM_UNROLL
    for (i32 i = 0; i < RUNS; i++)
        if (at.valid && at.col + i * STEP < p->cols)
            store_eight(p, at.group, at.row, at.col + i * STEP, quantize_eight(v[i], &factor, 0, DATA_TYPE), is_whole);
}

/* Each group has the same number of thread blocks, however few of its rows are valid. */
WM_INLINE void quantize_whole_rows(const wm_quantize_params *p) {
    enum { ROW_THREADS = 32 * wm_max(1, ROW_WARPS), AT_ONCE = THREADS / ROW_THREADS };
    const u32 shares = max(1U, gridDim.x / (u32)p->groups);
    for (u32 job = blockIdx.x, turn = 0; job < (u32)p->groups * shares; job += gridDim.x) {
        const i32 group = (i32)(job / shares), rows = wm_rows_to_quantize(p, group);
        for (i32 top = (i32)(job % shares) * AT_ONCE; top < rows; top += (i32)shares * AT_ONCE, turn++) {
            const i32 row = top + (i32)(threadIdx.x / ROW_THREADS);
            const wm_place at = {group, wm_min(row, rows - 1), (i32)(threadIdx.x % ROW_THREADS) * 8, row < rows};
            if (p->x.is_vector && p->data.is_vector && p->cols % 8 == 0)
                quantize_whole_row(p, at, turn, true);
            else
                quantize_whole_row(p, at, turn, false);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) warpmill_kernel(const __grid_constant__ wm_quantize_params p) {
    const i32 rows = BLOCK_ROWS ? REGION_ROWS : p.block_rows, cols = BLOCK_ROWS ? SCALE_BLOCK : p.block_cols;
    const i64 regions = ROW_WARPS ? 0 : wm_count_regions(&p, rows, cols);
    wait_for_previous_kernel();
    /* On an H100, a dense GEMM of many rows took up to a third longer if its blocks started beside these. */
    if (!ROW_WARPS || p.rows <= 128 || p.is_in_layer)
        let_next_kernel_start();
    if (ROW_WARPS)
        quantize_whole_rows(&p);
    for (i64 i = blockIdx.x; i < regions; i += gridDim.x) {
        const wm_region region = wm_region_at(&p, rows, cols, i);
        if (BLOCK_ROWS == 1 && p.x.is_vector && p.data.is_vector && region.cols == SCALE_BLOCK)
            quantize_rows(&p, region, true); /* With no branch between them, its loads overlap. */
        else if (BLOCK_ROWS == 1)
            quantize_rows(&p, region, false);
        else if (BLOCK_ROWS)
            quantize_square(&p, region);
        else
            quantize_any_block(&p, region);
    }
}
