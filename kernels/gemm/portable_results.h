/* The end of a portable tile: its sums go to d or to the workspace, through shared memory or straight from registers.
 */
#pragma once
#include "parts/fma_product.h"
#include "parts/fp64_results.h"

enum {
    IS_FP64 = SPEC.b_type == TYPE_FP64,
    RUN = IS_FP64 ? 2 : 4,
    ROW_RUNS = TILE_N / RUN,
    PAIRS = ROW_BLOCKS * COL_BLOCKS * 2,
    PAIRS_AT_ONCE = wm_min(8, PAIRS)
};

/* Two neighbouring sums of a lane, and their place in the tile. */
typedef struct {
    i32 row, col;
    float v[2];
    double wide[2];
} pair_of_sums;

WM_INLINE pair_of_sums pair_of(const warp_sums *sums, i32 number) {
    const i32 i = number / COL_BLOCKS / 2, is_lower = number / COL_BLOCKS % 2, j = number % COL_BLOCKS,
              n = is_lower * 2;
    const i32 top = top_of_warp() + i * 16, row = lane_index() / 4, col = lane_index() % 4 * 2;
    if (IS_FP64)
        return {top + fp64_row(true, row) + is_lower,
                left_of_warp() + fp64_row(false, col) + fp64_row(false, j % 2) + j / 2 * 16,
                {},
                {sums->wide[i][j / 2 * 2][n + j % 2], sums->wide[i][j / 2 * 2 + 1][n + j % 2]}};
    return {top + row + is_lower * 8,
            left_of_warp() + col + j * 8,
            {SPEC.product ? (float)sums->wide[i][j][n] : sums->at[i][j][n],
             SPEC.product ? (float)sums->wide[i][j][n + 1] : sums->at[i][j][n + 1]}};
}

WM_INLINE void store_pair_as_part(const wm_gemm_params *p, wm_tile tile, pair_of_sums x) {
    const i64 offset = wm_workspace_offset(WM_TILING_OF(SPEC), tile.slot, x.row, x.col);
    if (IS_FP64 && x.row < tile.rows)
        *(double2 *)((double *)p->workspace + offset) = make_double2(x.wide[0], x.wide[1]);
    else if (x.row < tile.rows)
        *(float2 *)((float *)p->workspace + offset) = make_float2(x.v[0], x.v[1]);
}

/* A few pairs of c are read before any of d is written, so that those loads need not wait for each other. */
WM_INLINE void finish_pairs(const wm_gemm_params *p, wm_tile tile, const warp_sums *sums, i32 first) {
    if (first >= PAIRS)
        return;
    pair_of_sums pairs[PAIRS_AT_ONCE];
    WM_UNROLL
    for (i32 n = 0; n < PAIRS_AT_ONCE; n++) {
        pairs[n] = pair_of(sums, first + n);
        const wm_place at = run_in_tile(p, tile, pairs[n].row, pairs[n].col);
        if constexpr (IS_FP64)
            add_extras_to_fp64_run(p, at, pairs[n].wide, 2);
        else
            add_extras_to_run(p, factors_of(p), at, pairs[n].v, 2);
    }
    WM_UNROLL
    for (i32 n = 0; n < PAIRS_AT_ONCE; n++) {
        const wm_place at = run_in_tile(p, tile, pairs[n].row, pairs[n].col);
        if constexpr (IS_FP64)
            write_fp64_run(&p->d, at, pairs[n].wide);
        else
            write_run(&p->d, at, pairs[n].v, 2);
    }
}

WM_INLINE void store_from_registers(const wm_gemm_params *p, wm_tile tile, const warp_sums *sums) {
    if (SPEC.streams && tile.slot) {
        WM_UNROLL
        for (i32 n = 0; n < PAIRS; n++)
            store_pair_as_part(p, tile, pair_of(sums, n));
        return;
    }
    /* NVRTC leaves a loop of these rolled at times, and then the sums lie in local memory. */
    finish_pairs(p, tile, sums, 0);
    finish_pairs(p, tile, sums, PAIRS_AT_ONCE);
    finish_pairs(p, tile, sums, 2 * PAIRS_AT_ONCE);
    finish_pairs(p, tile, sums, 3 * PAIRS_AT_ONCE);
}

WM_INLINE u32 sum_address(u32 memory, i32 row, i32 col) {
    return memory + (row * FRAME.sums_pitch + col) * FRAME.sum_bytes;
}

WM_INLINE void put_sums(u32 memory, warp_sums *sums) {
    WM_UNROLL
    for (i32 n = 0; SPEC.product == PRODUCT_FMA && n < LANE_ROWS * LANE_COLS; n++)
        shared_store(sum_address(memory, row_of_lane(true, n / LANE_COLS), row_of_lane(false, n % LANE_COLS)),
                     wm_bits(*sum_of_lane(sums, n / LANE_COLS, n % LANE_COLS)));
    WM_UNROLL
    for (i32 n = 0; SPEC.product != PRODUCT_FMA && n < PAIRS; n++) {
        const pair_of_sums x = pair_of(sums, n);
        if (IS_FP64)
            shared_store_doubles(sum_address(memory, x.row, x.col), x.wide);
        else
            shared_store_2(sum_address(memory, x.row, x.col), make_uint2(wm_bits(x.v[0]), wm_bits(x.v[1])));
    }
}

/* The blocks of a cluster are added in rank order. */
WM_INLINE void load_sums(u32 address, i32 blocks, float *v, double *wide) {
    if constexpr (SPEC.splits_k) {
        for (i32 rank = 0; rank < blocks; rank++) {
            const float4 part = cluster_load_or_zero(true, address, rank);
            v[0] = add_sums(v[0], part.x), v[1] = add_sums(v[1], part.y);
            v[2] = add_sums(v[2], part.z), v[3] = add_sums(v[3], part.w);
            wide[0] += double_of(make_uint2(wm_bits(part.x), wm_bits(part.y)));
            wide[1] += double_of(make_uint2(wm_bits(part.z), wm_bits(part.w)));
        }
    } else {
        const uint4 words = shared_load_4(address);
        v[0] = wm_float(words.x), v[1] = wm_float(words.y), v[2] = wm_float(words.z), v[3] = wm_float(words.w);
        wide[0] = double_of(make_uint2(words.x, words.y));
        wide[1] = double_of(make_uint2(words.z, words.w));
    }
}

WM_INLINE void store_part(const wm_gemm_params *p, i32 slot, i32 row, i32 col, const float *v, const double *wide) {
    if (!wm_sums_in_fp64(SPEC.b_type))
        store_part_of_4(p, WM_TILING_OF(SPEC), slot, row, col, v);
    WM_UNROLL
    for (i32 i = 0; wm_sums_in_fp64(SPEC.b_type) && i < RUN; i += 2)
        *(double2 *)((double *)p->workspace + wm_workspace_offset(WM_TILING_OF(SPEC), slot, row, col) + i) =
            IS_FP64 ? make_double2(wide[0], wide[1]) : make_double2((i32)wm_bits(v[i]), (i32)wm_bits(v[i + 1]));
}

/* If d's rows are not vectors, each store of a run's values would write only a part of every sector. */
WM_INLINE bool stores_singly(const wm_gemm_params *p, wm_tile tile) {
    return !RUNS_ARE_ALIGNED && !SPEC.splits_k && !PASS && !(SPEC.streams && tile.slot) && !p->d.is_vector &&
           p->d.col_stride == 1;
}

/* Neighbouring lanes have neighbouring values. As in finish_pairs, a few of c are read first. */
WM_INLINE void store_singly(const wm_gemm_params *p, wm_tile tile, u32 memory) {
    enum { AT_ONCE = 8, ROWS_APART = COPY_THREADS / TILE_N };
    const i32 first = (i32)(threadIdx.x / TILE_N), col = (i32)(threadIdx.x % TILE_N);
    const i32 rows = tile.col + col < p->schedule.n ? tile.rows : 0;
    i64 offset = wm_offset_of(&p->d, run_in_tile(p, tile, first, col));
    WM_ROLLED
    for (i32 top = first; top < rows; top += AT_ONCE * ROWS_APART) {
        float v[AT_ONCE];
        double wide[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0, row = top; i < AT_ONCE; i++, row += ROWS_APART) {
            if constexpr (IS_FP64) {
                wide[i] = double_of(shared_load_2(sum_address(memory, row, col)));
                add_extras_to_fp64_run(p, run_in_tile(p, tile, row, col), &wide[i], 1);
            } else {
                v[i] = wm_float(shared_load(sum_address(memory, row, col)));
                add_extras_to_run(p, factors_of(p), run_in_tile(p, tile, row, col), &v[i], 1);
            }
        }
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++, offset += ROWS_APART * p->d.row_stride) {
            if (top + i * ROWS_APART >= rows)
                continue;
            if constexpr (IS_FP64)
                ((double *)p->d.data)[offset] = wide[i];
            else
                wm_store(p->d.data, offset, D_TYPE, v[i]);
        }
    }
}

/* Whole rows at a time, whichever warps made them. The blocks of a cluster take turns. */
WM_INLINE void store_tile(const wm_gemm_params *p, wm_tile tile, u32 memory) {
    i32 first = (i32)threadIdx.x, blocks = 1;
    if constexpr (SPEC.splits_k) {
        first += (i32)rank_in_cluster() * COPY_THREADS;
        blocks = p->split;
    }
#pragma unroll 2
    for (i32 run = first; run < tile.rows * ROW_RUNS; run += blocks * COPY_THREADS) {
        const i32 row = (i32)((u32)run / ROW_RUNS), col = (i32)((u32)run % ROW_RUNS * RUN);
        float v[4] = {};
        double wide[2] = {};
        load_sums(sum_address(memory, row, col), blocks, v, wide);
        if (SPEC.streams && tile.slot)
            store_part(p, tile.slot, row, col, v, wide);
        else if constexpr (IS_FP64)
            finish_fp64_run(p, run_in_tile(p, tile, row, col), wide);
        else
            finish_run_of_4(p, tile, row, col, v);
    }
}
