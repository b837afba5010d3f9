/* GEMM whose K is at most 64: LoRA's second half. It is bound by writing d, or by reading b if there are few rows.
 *
 * Each warp keeps its columns of b in registers and goes down the tile 16 rows at a time. Warps share nothing. */
#include "parts/bands.h"
#include "parts/fragments.h"
#include "shared/gaps.h"

/* A band is four mma results side by side. Their columns are shuffled so that each lane gets eight neighbours. */
enum { BAND_COLS = 32, BANDS = WARP_COLS / BAND_COLS };

typedef struct {
    u32 words[BANDS][4][RUNS][B_WORDS];
} weights;

WM_INLINE i32 first_k_of_lane(void) { return lane_index() % 4 * RUN_ITEMS; }

WM_INLINE void load_row(operand_row row, bool by_items, i32 k, u32 (*runs)[A_WORDS]) {
    WM_UNROLL
    for (i32 run = 0; run < RUNS; run++)
        load_run(row, 2, by_items, false, run * RUN_STRIDE, k - first_k_of_lane(), runs[run]);
}

/* Columns past the end repeat the last, and are not stored. */
WM_INLINE void load_weights(const wm_gemm_params *p, wm_tile tile, i32 left, weights *b) {
    const i32 place = lane_index() / 4;
    WM_UNROLL
    for (i32 i = 0; i < BANDS * 4; i++) {
        const i32 col = tile.col + left + i / 4 * BAND_COLS + place / 2 * 8 + i % 4 * 2 + place % 2;
        load_row(
            row_of(&p->b, B_TYPE, SPEC.b_by_threads, tile.group, wm_min(col, p->schedule.n - 1), first_k_of_lane()),
            SPEC.b_by_threads, tile.depth, b->words[i / 4][i % 4]);
    }
}

WM_INLINE void multiply_rows(const wm_gemm_params *p, factors f, wm_tile tile, i32 top, i32 left, const weights *b) {
    const i32 row = top + lane_index() / 4, col = left + lane_index() % 4 * 8;
    u32 a[2][RUNS][A_WORDS];
    WM_UNROLL
    for (i32 half = 0; half < 2; half++)
        load_row(row_of(&p->a, A_TYPE, SPEC.a_by_threads, tile.group, tile.row + wm_min(row + half * 8, tile.rows - 1),
                        first_k_of_lane()),
                 SPEC.a_by_threads, tile.depth, a[half]);
    /* All loads come before any store, since c may be d and the compiler would otherwise do them one by one. */
    addends added[BANDS][2];
    WM_UNROLL
    for (i32 i = 0; i < BANDS * 2; i++)
        added[i / 2][i % 2] = read_addends(p, run_in_tile(p, tile, row + i % 2 * 8, col + i / 2 * BAND_COLS), 8);
    float words[2][LINE_WORDS] = {};
    WM_UNROLL
    for (i32 band = 0; band < BANDS; band++) {
        float sums[4][4] = {};
        WM_UNROLL
        for (i32 i = 0; i < 4 * RUNS; i++)
            multiply_runs(sums[i % 4], a[0][i / 4], a[1][i / 4], b->words[band][i % 4][i / 4]);
        WM_UNROLL
        for (i32 half = 0; half < 2; half++) {
            float v[8];
            WM_UNROLL
            for (i32 i = 0; i < 8; i++)
                v[i] = sums[i / 2][half * 2 + i % 2];
            apply_formula(f, &added[band][half], v, 8);
            write_or_keep_run(&p->d, run_in_tile(p, tile, row + half * 8, col + band * BAND_COLS), v,
                              words[half] + band % 2 * 4);
            wm_place corner = run_in_tile(p, tile, top + half * 8, left + band / 2 * LINE_VALUES);
            corner.valid = wm_min(corner.valid, (band % 2 + 1) * BAND_COLS);
            if (keeps_runs(&p->d) && (band % 2 || band == BANDS - 1))
                write_lines(&p->d, corner, tile.rows - top - half * 8, words[half], 8);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, FRAME.resident)
    warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    constexpr wm_tiling TILING = WM_TILING_OF(SPEC);
    const i32 left = (i32)threadIdx.x / 32 * WARP_COLS;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const factors f = factors_of(&p);
    wm_walk walk = wm_start_walk(&p.schedule, (i32)blockIdx.x, 0);
    for (wm_tile tile; wm_next_tile(&p.schedule, TILING, &walk, &tile);) {
        if (tile.col + left >= p.schedule.n)
            continue;
        weights b;
        load_weights(&p, tile, left, &b);
        WM_ROLLED
        for (i32 top = 0; top < tile.rows; top += WARP_ROWS)
            multiply_rows(&p, f, tile, top, left, &b);
    }
    wm_fill_gaps_by_all_warps(&p, TILING, &walk);
}
