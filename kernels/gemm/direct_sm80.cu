/* A linear layer with packed weights and few rows, whose start and end count. The warps of a block each take its whole
 * tile and a share of K. */
#include "gemm/direct_rounds.h"

extern "C" __global__ void __launch_bounds__(wm_direct_warps(SPEC) * 32, 1)
    warpmill_kernel(const __grid_constant__ wm_direct_params p) {
    const i32 warp = uniform((i32)threadIdx.x / 32), across = (i32)wm_divide(blockIdx.x, p.tiles);
    const i32 row = (i32)(blockIdx.x - across * p.tiles.value) * TILE_M, first_col = across * TILE_N;
    const share s = {0,
                     row,
                     wm_min(TILE_M, p.m - row),
                     moved_back(&p, first_col),
                     warp * ROUND_DEPTH,
                     (i32)blockDim.x / 32 * ROUND_DEPTH,
                     p.k};
    const i32 col = s.col + (i32)(threadIdx.x % TILE_N);
    const bool has_col = col >= first_col && col < p.n;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const float bias =
        SPEC.row_bias_type && has_col ? wm_load(p.bias.data, col * p.bias.col_stride, SPEC.row_bias_type) : 0;
    product x;
    multiply_share(&p, s, address_of(memory_of(warp)), &x);
    leave_sums(&p, s, &x, memory_of(warp));
    __syncthreads();
    for (u32 i = threadIdx.x / TILE_N; i < (u32)s.rows && has_col; i += blockDim.x / TILE_N)
        wm_set(&p.d, 0, row + (i32)i, col, sum_of_warps(i * SUMS_PITCH + threadIdx.x % TILE_N) + bias);
}
