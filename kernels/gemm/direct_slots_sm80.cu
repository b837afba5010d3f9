/* Either GEMM of a layer with packed weights, for tokens that seldom share an expert: each slot reads its own.
 *
 * A block's tile is a few columns of one slot in the first GEMM, and of all of a token's in the second, which so
 * combines them too. A job is a share of one slot's K, and the warps take them in turn. */
#include "gemm/direct_results.h"
#include "parts/fused_route.h"

/* The four lanes that have the same rows get equal sums, so each keeps those of its own octet. */
WM_INLINE float do_job(const wm_direct_params *p, share s, u32 lines) {
    const float bias = s.first_k ? 0 : bias_of(p, s, own_octet() * OCTET_ROWS + lane_index() / 4);
    product x;
    multiply_share(p, s, lines, &x);
    float sum = 0;
    WM_UNROLL
    for (i32 octet = 0; octet < OCTETS; octet++) { /* The compiler would index the sums, and so put them in memory. */
        const u32 bits = opaque(wm_bits(x.sums[octet / 2][octet % 2 * 2] * factor_of_row(&x, octet)));
        sum = octet == own_octet() ? wm_float(bits) : sum;
    }
    return (hard_octets(&x) >> own_octet() & 1 ? redo_sum(p, s, own_octet(), 0) : sum) + bias;
}

/* `owner` is the tile's slot, or in the second GEMM its token. A bad slot spoils that. */
WM_INLINE float do_jobs(const wm_direct_params *p, u32 owner, i32 col, u32 warp) {
    const u32 token = IS_SECOND ? owner : wm_divide(owner, p->top_k);
    const wm_slots slots = slots_of_block(p->slots, &p->route, tables()->ids, (i32)token, (i32)token + 1,
                                          (i32)(owner - token * p->top_k.value) + 1);
    float total = 0;
    u32 job = warp;
    WM_ROLLED
    do {
        const u32 choice = IS_SECOND ? wm_divide(job, p->parts) : owner - token * p->top_k.value;
        const u32 part = IS_SECOND ? job - choice * p->parts.value : job;
        const i32 id = wm_get_index(&slots.ids, (i32)token, (i32)choice);
        const float weight = IS_SECOND ? wm_get(&slots.weights, 0, (i32)token, (i32)choice) : 1;
        const share s = {wm_local_expert(&p->slots, id),
                         (i32)(IS_SECOND ? token * p->top_k.value + choice : token),
                         1,
                         col,
                         (i32)part * ROUND_DEPTH,
                         (i32)p->parts.value * ROUND_DEPTH,
                         p->k};
        if (s.group >= 0)
            total = fmaf(weight, do_job(p, s, address_of(memory_of(warp))), total);
        if (s.group == BAD_EXPERT)
            total = wm_float(0x7FC00000);
        if (s.group == BAD_EXPERT && !IS_SECOND && !col && !threadIdx.x)
            wm_report(p->slots.status, BAD_ID);
    } while (IS_SECOND && (job += blockDim.x / 32) < p->top_k.value * p->parts.value);
    return total;
}

extern "C" __global__ void __launch_bounds__(wm_direct_warps(SPEC) * 32, 1)
    warpmill_kernel(const __grid_constant__ wm_direct_params p) {
    const u32 warp = (u32)uniform((i32)threadIdx.x / 32), owner = wm_divide(block_of_gemm(), p.tiles);
    const i32 first_col = (i32)(block_of_gemm() - owner * p.tiles.value) * RUN_ROWS, col = moved_back(&p, first_col);
    if (!IS_SECOND && start_first_gemm(&p.route))
        return;
    const float total = do_jobs(&p, owner, col, warp);
    if (IS_SECOND) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    }
    if (lane_index() % 4 < OCTETS)
        memory_of(warp)[own_octet() * OCTET_ROWS + lane_index() / 4] = total;
    __syncthreads();
    if (warp == 0)
        store_row(&p, (i32)owner, first_col, sum_of_warps(threadIdx.x % TILE_N));
}
