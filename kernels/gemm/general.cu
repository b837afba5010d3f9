/* GEMM without tensor cores, for any GPU, type, layout, stride and alignment. One kernel serves all that is added in
 * FP32, and one all that is added in FP64. */
#include "ptx/control.h"
#include "shared/elements.h"
#include "shared/gaps.h"

enum { DEPTH = 32, SIDE = 16, EACH = GENERAL_TILE / SIDE }; /* a thread computes EACH x EACH values, SIDE apart */

typedef WM_SUM_TYPE real; /* float or double; the generated source defines it */

typedef struct {
    real a[DEPTH][GENERAL_TILE + 1], b[DEPTH][GENERAL_TILE + 1]; /* padded against bank conflicts */
    float a_scale[GENERAL_TILE], b_scale[GENERAL_TILE];
    wm_gemm_params p; /* as they are for this tile */
    wm_window window;
} operands;

WM_INLINE void load_scales(wm_tile tile, i32 k, operands *in) {
    const i32 i = (i32)threadIdx.x % GENERAL_TILE;
    if (threadIdx.x < GENERAL_TILE && i < tile.rows)
        in->a_scale[i] = wm_a_scale(&in->p, tile.group, tile.row + i, k);
    if (threadIdx.x / GENERAL_TILE == 1 && tile.col + i < in->p.schedule.n)
        in->b_scale[i] = wm_b_scale(&in->p, tile.group, tile.col + i, k);
}

WM_INLINE real value_of(const operands *in, bool of_a, wm_tile tile, i32 i, i32 k) {
    const wm_gemm_params *p = &in->p;
    const wm_view *view = of_a ? &p->a : &p->b;
    const i32 row = (of_a ? tile.row : tile.col) + i, pass = p->conv.shape.pass;
    if (pass)
        return (real)wm_gathered(p, of_a, wm_row_spot(&p->conv, pass, &in->window, view, of_a, row),
                                 wm_depth_spot(&p->conv, pass, &in->window, view, of_a, k));
    if (sizeof(real) == 8)
        return (real)wm_get_wide(view, tile.group, row, k);
    return of_a ? wm_a_value(p, tile.group, row, k, in->a_scale[i]) : wm_b_value(p, tile.group, row, k);
}

WM_INLINE void load_operand(bool of_a, wm_tile tile, i32 first_k, operands *in) {
    const wm_view *view = of_a ? &in->p.a : &in->p.b;
    const bool goes_down = view->row_stride < view->col_stride; /* Neighbouring lanes go the way that memory does. */
    const i32 rows = of_a ? tile.rows : in->p.schedule.n - tile.col, depth = tile.first_k + tile.depth - first_k;
    WM_ROLLED
    for (i32 item = (i32)threadIdx.x; item < DEPTH * GENERAL_TILE; item += PLAIN_THREADS) {
        const i32 i = goes_down ? item % GENERAL_TILE : item / DEPTH,
                  k = goes_down ? item / GENERAL_TILE : item % DEPTH;
        (of_a ? in->a : in->b)[k][i] = i < rows && k < depth ? value_of(in, of_a, tile, i, first_k + k) : 0;
    }
}

/* The sums move down after each, so that the loop need not be unrolled to keep them in registers. */
WM_INLINE void store_tile(const wm_gemm_params *p, wm_tile tile, i32 row, i32 col, real *sums) {
    WM_ROLLED
    for (i32 i = 0; i < EACH * EACH; i++) {
        const i32 m = row + i / EACH * SIDE, n = col + i % EACH * SIDE;
        if (tile.slot)
            ((real *)p->workspace)[wm_workspace_offset(p->tiling, tile.slot, m, n)] = sums[0];
        else if (m < tile.rows && tile.col + n < p->schedule.n)
            wm_finish(p, tile.group, tile.row + m, tile.col + n, sums[0]);
        WM_UNROLL
        for (i32 j = 1; j < EACH * EACH; j++)
            sums[j - 1] = sums[j];
    }
}

WM_INLINE void compute_tile(wm_tile tile, operands *in) {
    const i32 row = (i32)threadIdx.x / SIDE, col = (i32)threadIdx.x % SIDE, end = tile.first_k + tile.depth;
    real sums[EACH * EACH] = {};
    for (i32 first_k = tile.first_k; first_k < end; first_k += in->p.scale_depth) {
        real part[EACH * EACH] = {};
        __syncthreads(); /* The last strip's scales have been used. */
        load_scales(tile, first_k, in);
        for (i32 k = first_k; k < wm_min(end, first_k + in->p.scale_depth); k += DEPTH) {
            __syncthreads(); /* The scales are there, and the last operands have been used. */
            load_operand(true, tile, k, in);
            load_operand(false, tile, k, in);
            __syncthreads();
            for (i32 depth = 0; depth < DEPTH; depth++) {
                WM_UNROLL
                for (i32 i = 0; i < EACH * EACH; i++)
                    part[i] = fma(in->a[depth][row + i / EACH * SIDE], in->b[depth][col + i % EACH * SIDE], part[i]);
            }
        }
        WM_UNROLL
        for (i32 i = 0; i < EACH * EACH; i++) {
            const float scale = in->a_scale[row + i / EACH * SIDE] * in->b_scale[col + i % EACH * SIDE];
            sums[i] = fma(part[i], (real)scale, sums[i]);
        }
    }
    store_tile(&in->p, tile, row, col, sums);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS, 2)
    warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    __shared__ operands in;
    wm_tiling tiling = p.tiling;
    tiling.tile_m = tiling.tile_n = GENERAL_TILE;
    tiling.pair = PAIR_NONE;
    wait_for_previous_kernel();
    /* Every warp walks the same schedule, so all reach the same barriers. */
    wm_walk walk = wm_start_walk(&p.schedule, (i32)blockIdx.x, 0);
    for (wm_tile tile; wm_next_tile(&p.schedule, tiling, &walk, &tile);) {
        __syncthreads(); /* The last tile's parameters have been used. */
        if (threadIdx.x == 0)
            in.p = wm_params_of_tile(&p, tiling.layout, tile);
        if (threadIdx.x == 32 && p.conv.shape.pass)
            in.window = wm_window_of(&p.conv, p.conv.shape.pass, tile.group);
        __syncthreads();
        wm_fit_to_phase(&in.p.conv, in.p.conv.shape.pass, &tile);
        compute_tile(tile, &in);
    }
    wm_fill_gaps_by_all_warps(&p, tiling, &walk);
}
