/* The entry point of the SM90 kernels. It sets up the pipeline and sends each warp to its role; the including file
 * has defined consume(). Each cluster is one worker of the schedule. */
#pragma once
#include "parts/channels.h"
#include "parts/copiers.h"
#include "parts/depth_gatherers.h"
#include "parts/gatherers.h"
#include "parts/im2col_loader.h"
#include "parts/list_loader.h"
#include "parts/quantizer.h"
#include "parts/scale_loaders.h"
#include "parts/scheduler.h"

WM_INLINE i32 first_strip_of(const wm_sm90_params *p, u32 rank) {
    return (i32)(((u32)p->last_strip + 1) * rank / p->gemm.split);
}

extern "C" __global__ void __launch_bounds__(FRAME.threads, FRAME.resident)
    warpmill_kernel(const __grid_constant__ wm_sm90_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    const u32 rank = rank_in_cluster();
    const u32 memory = (u32)__cvta_generic_to_shared(shared_memory);
    const block b = {&p,
                     memory,
                     memory + p.data_at,
                     uniform((i32)threadIdx.x / 32),
                     (i32)rank,
                     SPLITS_K ? first_strip_of(&p, rank) : 0,
                     SPLITS_K ? first_strip_of(&p, rank + 1) - 1 : p.last_strip};
    const i32 helper = b.warp - CONSUMER_WARPS;

    pipeline_init(&b);
    if (!LISTS_MAPS && helper == 1 && elect_one()) {
        if (TMA_LOADS_B)
            tma_prefetch_map(&p.b_map);
        if (TMA_LOADS_A)
            tma_prefetch_map(&p.a_map);
        if (NARROWS && TMA_LOADS_B && B_TRANSPOSED &&
            (SPEC.pass ? p.gemm.conv.shape.inputs : p.gemm.schedule.n) % SQUARE)
            tma_prefetch_map(&p.b_end_map);
        if (NARROWS && TMA_LOADS_A && A_TRANSPOSED && p.gemm.schedule.m % SQUARE)
            tma_prefetch_map(&p.a_end_map);
        if (SPEC.staging && !SPEC.gate && (!SPEC.pass || p.d_is_matrix))
            tma_prefetch_map(&p.d_map);
    }
    /* Nobody may use a barrier, here or in another block of the cluster, before it is initialised. */
    __syncthreads();
    if (WORKER_BLOCKS > 1)
        MAY_CLAIM || MAY_CLAIM_IN_LAYER || GATING_BLOCKS > 1 ? cluster_share_memory() : cluster_sync();

    if (helper < 0) {
        if (FRAME.consumer_registers)
            TAKE_REGISTERS(wm_max(24, FRAME.consumer_registers));
        wait_for_previous_kernel();
        /* Any earlier, and blocks of two later kernels would crowd unevenly onto whichever SMs have room. */
        let_next_kernel_start();
        consume(&b);
    } else {
        if (FRAME.loader_registers)
            GIVE_UP_REGISTERS(wm_max(24, FRAME.loader_registers));
        if (helper == 0) {
            if (USES_TMA && elect_one())
                SPEC.pass ? load_windows(&b) : LISTS_MAPS ? load_listed(&b) : load_operands(&b);
        } else if (helper == 2) {
            schedule_tiles(&b);
        } else if constexpr (GATHERS && GROUPS_K) {
            gather_depth(&b, helper == 1);
        } else if constexpr (GATHERS) {
            if (helper == 3 || GATHERERS == 2)
                gather_rows(&b, GATHERERS == 2 && helper == 1);
        } else if (helper == 1) {
            if constexpr (HAS_B_SCALES)
                load_scales(&b, false);
            else if constexpr (SPEC.channel_type)
                load_channels(&b);
        } else if (helper == 3) {
            if constexpr (LOADS_A_SCALES)
                load_scales(&b, true);
        } else if constexpr (QUANTIZES_A) {
            quantize_activations(&b, helper - 4);
        } else if constexpr (HAS_COPIERS) {
            copy_operands(&b, (i32)threadIdx.x % 128);
        }
    }
}
