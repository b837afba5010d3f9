/* Routing inside a first GEMM whose blocks are many and small. Each finds only the ids that it needs, and no weights.
 * One more block, the grid's first, routes in full for the second GEMM. */
#pragma once
#include "ptx/control.h"
#include "ptx/counters.h"
#include "shared/route.h"
#include "shared/routed.h"

enum { ROUTES = SPEC.logits_type != 0 };

WM_INLINE u32 block_of_gemm(void) { return blockIdx.x - ROUTES; }
WM_INLINE u32 blocks_of_gemm(void) { return gridDim.x - ROUTES; }

/* True in the block that only routes. The second GEMM starts after the first's wait and after this block's fence, so
 * it may read the routing before its own wait. */
WM_INLINE bool start_first_gemm(const wm_route_params *p) {
    const bool only_routes = ROUTES && blockIdx.x == 0;
    wait_for_previous_kernel();
    if constexpr (ROUTES) {
        if (only_routes) {
            constexpr wm_route_spec spec = WM_ROUTE_SPEC_OF(SPEC);
            i32 keys[wm_max(1, SPEC.lane_keys)];
            for (i32 token = uniform((i32)threadIdx.x / 32); token < p->tokens; token += (i32)blockDim.x / 32)
                wm_route_token(p, spec, token, keys);
            fence_for_counters();
            __syncthreads();
        }
    }
    let_next_kernel_start();
    return only_routes;
}

/* The slots, of which the first `choices` of the tokens from `first` to `end` are valid. All threads call it. A choice
 * takes a vote more than the one before it, so the blocks of the first start loading soonest. */
WM_INLINE wm_slots slots_of_block(wm_slots slots, const wm_route_params *p, i32 *ids, i32 first, i32 end, i32 choices) {
    if constexpr (ROUTES) {
        wm_route_spec spec = WM_ROUTE_SPEC_OF(SPEC);
        wm_route_params route = *p;
        i32 keys[wm_max(1, SPEC.lane_keys)];
        spec.renormalizes = true; /* A softmax then adds up all scores only if it ranks by them. */
        slots.ids = route.ids = {ids, 0, p->top_k, 1, TYPE_INT32};
        route.top_k = choices;
        for (i32 token = first + uniform((i32)threadIdx.x / 32); token < end; token += (i32)blockDim.x / 32)
            wm_choose_experts(&route, spec, token, keys);
        __syncthreads();
    }
    return slots;
}
