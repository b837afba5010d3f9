/* Either GEMM of a layer with packed weights and a few tokens. An expert's weights meet up to eight of its slots at
 * once.
 *
 * In the first GEMM a tile is a few columns of one segment, whose K the warps divide. In the second it is those of all
 * tokens, and so combines them too: the warps of a cluster divide the rounds of all segments. */
#include "gemm/direct_results.h"
#include "gemm/direct_segments.h"
#include "ptx/barrier.h"

/* After a warp's lines, it keeps these for the whole block to add up. */
enum { KEPT_AT = wm_direct_line_bytes(SPEC) / 4 };

WM_INLINE i32 own_col(void) { return lane_index() % TILE_N; }

WM_INLINE void do_first_gemm(const wm_direct_params *p, u32 warp) {
    const u32 warps = blockDim.x / 32;
    if (tables()->spoiled_tokens && !block_of_gemm() && !threadIdx.x)
        wm_report(p->slots.status, BAD_ID);
    WM_ROLLED
    for (u32 tile = block_of_gemm(); tile < tables()->segment_count * p->tiles.value; tile += blocks_of_gemm()) {
        const u32 number = wm_divide(tile, p->tiles);
        const i32 first_col = (i32)(tile - number * p->tiles.value) * RUN_ROWS;
        const wm_direct_segment *own = &tables()->segments[number];
        const share s = {own->expert,
                         0,
                         own->rows,
                         moved_back(p, first_col),
                         (i32)warp * ROUND_DEPTH,
                         (i32)warps * ROUND_DEPTH,
                         p->k,
                         own->tokens};
        const float bias = bias_of(p, s, own_col());
        product x;
        multiply_share(p, s, address_of(memory_of(warp)), &x);
        __syncthreads(); /* The last tile's sums have been read. */
        leave_sums(p, s, &x, memory_of(warp) + KEPT_AT);
        __syncthreads();
        WM_ROLLED
        for (u32 row = warp; row < (u32)s.rows; row += warps)
            store_row(p, own->slots[row], first_col, sum_of_warps(KEPT_AT + row * SUMS_PITCH + own_col()) + bias);
    }
}

/* Adds the weighed results of some rounds of one segment to the warp's totals. */
WM_INLINE void add_segment(const wm_direct_params *p, const wm_direct_segment *own, share s, float *memory) {
    const float bias = s.first_k ? 0 : bias_of(p, s, own_col());
    product x;
    multiply_share(p, s, address_of(memory), &x);
    leave_sums(p, s, &x, memory);
    __syncwarp();
    WM_ROLLED
    for (i32 row = 0; row < s.rows && lane_index() < TILE_N; row++) {
        float *total = memory + KEPT_AT + own->tokens[row] * SUMS_PITCH + lane_index();
        *total = fmaf(tables()->weights[own->slots[row]], memory[row * SUMS_PITCH + lane_index()] + bias, *total);
    }
    __syncwarp(); /* The sums lie where the next lines go. */
}

/* Block 0 of the cluster adds the others' totals to its own. They stay until it has read them. */
WM_INLINE void add_blocks(const wm_direct_params *p, u32 rank) {
    const u32 words = (u32)p->slots.tokens * SUMS_PITCH;
    float *totals = memory_of(0) + KEPT_AT;
    __syncwarp();
    cluster_share_memory();
    for (u32 i = 4 * threadIdx.x; i < words && rank == 0; i += 4 * blockDim.x) {
        float4 *own = (float4 *)(totals + i), sum = *own;
        for (i32 other = 1; other < (i32)p->split.value; other++) {
            const float4 v = cluster_load_or_zero(true, address_of(own), other);
            sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w;
        }
        *own = sum;
    }
    __syncwarp();
    cluster_sync();
    __syncthreads();
}

WM_INLINE void do_second_gemm(const wm_direct_params *p, u32 warp) {
    const u32 warps = blockDim.x / 32, tokens = (u32)p->slots.tokens, rounds = p->parts.value;
    const u32 tile = wm_divide(blockIdx.x, p->split), rank = blockIdx.x - tile * p->split.value;
    const u32 all = tables()->segment_count * rounds, worker = warp * p->split.value + rank;
    const u32 end = wm_divide(all * (worker + 1), p->workers);
    for (u32 i = (u32)lane_index(); i < tokens * SUMS_PITCH; i += 32)
        memory_of(warp)[KEPT_AT + i] = 0;
    WM_ROLLED
    for (u32 at = wm_divide(all * worker, p->workers); at < end;) {
        const u32 number = wm_divide(at, p->parts), first = at - number * rounds, last = min(rounds, first + end - at);
        const wm_direct_segment *own = &tables()->segments[number];
        add_segment(p, own,
                    {own->expert, 0, own->rows, moved_back(p, (i32)tile * TILE_N), (i32)first * ROUND_DEPTH,
                     ROUND_DEPTH, wm_min(p->k, (i32)last * ROUND_DEPTH), own->slots},
                    memory_of(warp));
        at += last - first;
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    __syncthreads();
    float *totals = memory_of(0) + KEPT_AT + own_col();
    WM_ROLLED
    for (u32 token = warp; token < tokens && lane_index() < TILE_N; token += warps)
        totals[token * SUMS_PITCH] = sum_of_warps(KEPT_AT + token * SUMS_PITCH + own_col());
    if (p->split.value > 1)
        add_blocks(p, rank);
    WM_ROLLED
    for (u32 token = warp; token < tokens && rank == 0 && lane_index() < TILE_N; token += warps)
        store_row(p, (i32)token, (i32)tile * TILE_N,
                  tables()->spoiled_tokens >> token & 1 ? wm_float(0x7FC00000) : totals[token * SUMS_PITCH]);
}

extern "C" __global__ void __launch_bounds__(wm_direct_warps(SPEC) * 32, 1)
    warpmill_kernel(const __grid_constant__ wm_direct_params p) {
    const u32 warp = (u32)uniform((i32)threadIdx.x / 32);
    if (!IS_SECOND && start_first_gemm(&p.route))
        return;
    const wm_slots slots = slots_of_block(p.slots, &p.route, tables()->ids, 0, p.slots.tokens, p.slots.top_k);
    sort_slots(&slots, p.top_k);
    if (IS_SECOND)
        do_second_gemm(&p, warp);
    else
        do_first_gemm(&p, warp);
}
