/* FP8 GEMM without tensor cores, for any GPU, type, stride and alignment. One kernel serves them all. */
#include "ptx/control.h"
#include "shared/elements.h"

enum { DEPTH = 32, SIDE = 16, EACH = GENERAL_TILE / SIDE }; /* a thread computes EACH x EACH values, SIDE apart */

typedef struct {
    float a[DEPTH][GENERAL_TILE + 1], b[DEPTH][GENERAL_TILE + 1]; /* padded against bank conflicts */
    float a_scale[GENERAL_TILE], b_scale[GENERAL_TILE];
} operands;

WM_INLINE void load_scales(const wm_gemm_params *p, wm_tile tile, i32 step, operands *in) {
    const i32 i = (i32)threadIdx.x % GENERAL_TILE, k = step * SCALE_BLOCK;
    if (threadIdx.x < GENERAL_TILE && i < tile.rows)
        in->a_scale[i] = wm_a_scale(p, tile.group, tile.row + i, k);
    if (threadIdx.x / GENERAL_TILE == 1 && tile.col + i < p->schedule.n)
        in->b_scale[i] = wm_get_scale(&p->b_scale, tile.group, (tile.col + i) >> p->b_scale_shift, step);
}

WM_INLINE void load_operands(const wm_gemm_params *p, wm_tile tile, i32 first_k, operands *in) {
    const i32 depth = (i32)threadIdx.x % DEPTH, k = first_k + depth;
    for (i32 i = (i32)threadIdx.x / DEPTH; i < GENERAL_TILE; i += PLAIN_THREADS / DEPTH) {
        const bool in_a = k < p->k && i < tile.rows, in_b = k < p->k && tile.col + i < p->schedule.n;
        in->a[depth][i] = in_a ? wm_a_value(p, tile.group, tile.row + i, k, in->a_scale[i]) : 0;
        in->b[depth][i] = in_b ? wm_get(&p->b, tile.group, tile.col + i, k) : 0;
    }
}

WM_INLINE void compute_tile(const wm_gemm_params *p, wm_tile tile, operands *in) {
    const i32 row = (i32)threadIdx.x / SIDE, col = (i32)threadIdx.x % SIDE;
    float sums[EACH * EACH] = {};
    for (i32 step = 0; step * SCALE_BLOCK < p->k; step++) {
        float part[EACH * EACH] = {};
        __syncthreads(); /* The last step's scales have been used. */
        load_scales(p, tile, step, in);
        for (i32 k = step * SCALE_BLOCK; k < wm_min(p->k, (step + 1) * SCALE_BLOCK); k += DEPTH) {
            __syncthreads(); /* The scales are there, and the last operands have been used. */
            load_operands(p, tile, k, in);
            __syncthreads();
            for (i32 depth = 0; depth < DEPTH; depth++) {
                WM_UNROLL
                for (i32 i = 0; i < EACH * EACH; i++)
                    part[i] = fmaf(in->a[depth][row + i / EACH * SIDE], in->b[depth][col + i % EACH * SIDE], part[i]);
            }
        }
        WM_UNROLL
        for (i32 i = 0; i < EACH * EACH; i++)
            sums[i] = fmaf(part[i], in->a_scale[row + i / EACH * SIDE] * in->b_scale[col + i % EACH * SIDE], sums[i]);
    }
    WM_UNROLL
    for (i32 i = 0; i < EACH * EACH; i++) {
        const i32 m = row + i / EACH * SIDE, n = tile.col + col + i % EACH * SIDE;
        if (m < tile.rows && n < p->schedule.n)
            wm_finish(p, tile.group, tile.row + m, n, sums[i]);
    }
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS) warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    __shared__ operands in;
    const wm_tiling tiling = {p.layout, GENERAL_TILE, GENERAL_TILE, p.index_is_64_bit, PAIR_NONE};
    wait_for_previous_kernel();
    /* Every warp walks the same schedule, so all reach the same barriers. */
    wm_walk walk = wm_start_walk(&p.schedule, (i32)blockIdx.x, 0);
    for (wm_tile tile; wm_next_tile(&p.schedule, tiling, &walk, &tile);)
        compute_tile(&p, tile, &in);
}
