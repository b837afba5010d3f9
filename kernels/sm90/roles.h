/* The entry point of both SM90 kernels. It sets up the pipeline and sends each warp to its role; the including file
 * has defined consume(). Each cluster is one worker of the schedule. */
#pragma once
#include "parts/loaders.h"
#include "parts/quantizer.h"

extern "C" __global__ void __launch_bounds__(SHAPE.threads, SHAPE.resident)
    warpmill_kernel(const __grid_constant__ wm_sm90_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    const u32 steps = (u32)wm_ceil_div(p.gemm.k, SCALE_BLOCK), rank = rank_in_cluster();
    const u32 memory = (u32)__cvta_generic_to_shared(shared_memory);
    const block b = {&p,
                     memory,
                     memory + p.data_at,
                     uniform((i32)threadIdx.x / 32),
                     (i32)rank,
                     SPLITS_K ? (i32)(steps * rank / p.split) : 0,
                     (i32)(SPLITS_K ? steps * (rank + 1) / p.split : steps) - 1};
    const i32 helper = b.warp - CONSUMER_WARPS;

    pipeline_init(&b);
    if (helper == 1 && elect_one()) {
        tma_prefetch_map(&p.b_map);
        if (!QUANTIZES_A)
            tma_prefetch_map(&p.a_map);
        if (SPEC.staging)
            tma_prefetch_map(&p.d_map);
    }
    /* Nobody may use a barrier, here or in the other block of a pair, before it is initialised. */
    __syncthreads();
    if (PAIR)
        cluster_sync();

    if (helper < 0) {
        if (SHAPE.consumer_registers)
            TAKE_REGISTERS(wm_max(24, SHAPE.consumer_registers));
        wait_for_previous_kernel();
        /* Any earlier, and blocks of two later kernels would crowd unevenly onto whichever SMs have room. */
        let_next_kernel_start();
        consume(&b);
    } else {
        if (SHAPE.loader_registers)
            GIVE_UP_REGISTERS(wm_max(24, SHAPE.loader_registers));
        if (helper == 0) {
            if (elect_one())
                load_operands(&b);
        } else if (helper == 1) {
            load_scales(&b, false);
        } else if (helper == 2) {
            schedule_tiles(&b);
        } else if (!QUANTIZES_A) {
            load_scales(&b, true);
        } else if (helper >= 4) {
            quantize_activations(&b, helper - 4);
        }
    }
}
