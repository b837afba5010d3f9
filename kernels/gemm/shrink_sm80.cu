/* GEMM with few columns and a long K: LoRA's first half, and the prenorm GEMM, which also sums the squares of a.
 *
 * It is one pass over the operands, so they go straight to registers and there is no pipeline to set up. K is shared
 * among a block's warps and, on Hopper, among a cluster's blocks. Their sums are added in a fixed order. */
#include "parts/fragments.h"
#include "ptx/barrier.h"
#include "ptx/shared_memory.h"
#include "shared/gaps.h"

enum {
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    K_WARPS = FRAME.k_warps,
    STRIP_DEPTH = K_WARPS * SPEC.depth,
    ROWS = WARP_ROWS / 8, /* of a, and of b, that a lane loads from */
    COLS = WARP_COLS / 8,
    SPLITS_K = SPEC.splits_k,
    SHIFTS_A = FRAME.shifts_a,
    SHIFTS_B = FRAME.shifts_b,

    SUMS_PITCH = FRAME.sums_pitch,
    ROW_RUNS = TILE_N / 4 + SUMS_SQUARES, /* runs of four sums */
};

typedef struct {
    float products[ROWS / 2][COLS][4], squares[ROWS];
} warp_sums;

/* Each row starts at this lane's next run. Moving the pointers along keeps the compiler from working them out anew. */
typedef struct {
    operand_row a[ROWS], b[COLS];
    i32 depth; /* from there to the end of the block's share */
} lane_operands;

WM_INLINE i32 first_row_of_warp(void) { return (i32)threadIdx.x / 32 / K_WARPS * WARP_ROWS; }
WM_INLINE i32 place_of_warp_in_k(void) { return (i32)threadIdx.x / 32 % K_WARPS; }

/* Rows and columns past the end repeat the last, and are not stored. */
WM_INLINE lane_operands operands_of(const wm_gemm_params *p, wm_tile tile) {
    const i32 lane = lane_index();
    const i32 skipped = place_of_warp_in_k() * SPEC.depth + lane % 4 * RUN_ITEMS, k = tile.first_k + skipped;
    lane_operands in = {.depth = first_row_of_warp() < tile.rows ? tile.depth - skipped : -RUN_STRIDE};
    WM_UNROLL
    for (i32 i = 0; i < ROWS; i++)
        in.a[i] = row_of(&p->a, A_TYPE, SPEC.a_by_threads, tile.group,
                         tile.row + wm_min(first_row_of_warp() + i * 8 + lane / 4, tile.rows - 1), k);
    WM_UNROLL
    for (i32 i = 0; i < COLS; i++)
        in.b[i] = row_of(&p->b, B_TYPE, SPEC.b_by_threads, tile.group,
                         wm_min(tile.col + i * 8 + lane / 4, p->schedule.n - 1), k);
    return in;
}

WM_INLINE void move_to_next_strip(lane_operands *in) {
    in->depth -= STRIP_DEPTH;
    WM_UNROLL
    for (i32 i = 0; i < ROWS; i++)
        in->a[i].start += STRIP_DEPTH * in->a[i].k_stride * A_BYTES;
    WM_UNROLL
    for (i32 i = 0; i < COLS; i++)
        in->b[i].start += STRIP_DEPTH * in->b[i].k_stride * B_BYTES;
}

WM_INLINE void prefetch_strip(const operand_row *rows, i32 count, i32 bytes, i32 end) {
    WM_UNROLL
    for (i32 i = 0; i < count * RUNS; i++) {
        const i32 k = i % RUNS * RUN_STRIDE;
        prefetch_to_l2_if(k < end, rows[i / RUNS].start + k * rows[i / RUNS].k_stride * bytes);
    }
}

WM_INLINE void add_squares(float *sum, const u32 *words) {
    WM_UNROLL
    for (i32 i = 0; i < A_WORDS; i++) {
        const uint2 x = widen_bf16_pair(words[i]);
        *sum = fmaf(wm_float(x.y), wm_float(x.y), fmaf(wm_float(x.x), wm_float(x.x), *sum));
    }
}

/* The depth that a warp must have left for load_shifted_run to take its strip. */
WM_INLINE i32 least_depth_to_shift(const wm_gemm_params *p, wm_tile tile) {
    if ((SHIFTS_A && p->a.col_stride != 1) || (SHIFTS_B && p->b.col_stride != 1))
        return LARGEST_DIMENSION;
    return SPEC.depth + wm_max(0, 16 / A_BYTES - (p->schedule.k - tile.first_k - tile.depth));
}

WM_INLINE void multiply_strip(const lane_operands *in, bool shifts, warp_sums *sums) {
    u32 a[RUNS][ROWS][A_WORDS], b[RUNS][COLS][B_WORDS];
    WM_UNROLL
    for (i32 i = 0; i < RUNS * ROWS; i++) {
        const i32 k = i % RUNS * RUN_STRIDE;
        if (SHIFTS_A && shifts)
            load_shifted_run(in->a[i / RUNS].start + k * A_BYTES, A_WORDS, a[i % RUNS][i / RUNS]);
        else
            load_run(in->a[i / RUNS], A_BYTES, SPEC.a_by_threads, true, k, in->depth, a[i % RUNS][i / RUNS]);
    }
    WM_UNROLL
    for (i32 i = 0; i < RUNS * COLS; i++) {
        const i32 k = i % RUNS * RUN_STRIDE;
        if (SHIFTS_B && shifts)
            load_shifted_run(in->b[i / RUNS].start + k * B_BYTES, B_WORDS, b[i % RUNS][i / RUNS]);
        else
            load_run(in->b[i / RUNS], B_BYTES, SPEC.b_by_threads, false, k, in->depth, b[i % RUNS][i / RUNS]);
    }

    WM_UNROLL
    for (i32 run = 0; run < RUNS; run++) {
        WM_UNROLL
        for (i32 i = 0; A_BYTES == 4 && i < ROWS * A_WORDS; i++)
            a[run][i / A_WORDS][i % A_WORDS] = wm_to_tf32(a[run][i / A_WORDS][i % A_WORDS]);
        WM_UNROLL
        for (i32 col = 0; col < COLS; col++) {
            WM_UNROLL
            for (i32 i = 0; B_BYTES == 4 && i < B_WORDS; i++)
                b[run][col][i] = wm_to_tf32(b[run][col][i]);
            WM_UNROLL
            for (i32 row = 0; row < ROWS; row += 2)
                multiply_runs(sums->products[row / 2][col], a[run][row], a[run][row + 1], b[run][col]);
        }
        WM_UNROLL
        for (i32 row = 0; SUMS_SQUARES && row < ROWS; row++)
            add_squares(&sums->squares[row], a[run][row]);
    }
}

WM_INLINE u32 sum_address(u32 memory, i32 k_warp, i32 row, i32 col) {
    return memory + ((k_warp * TILE_M + row) * SUMS_PITCH + col) * 4;
}

WM_INLINE void put_sums(u32 memory, const warp_sums *sums) {
    const i32 lane = lane_index();
    WM_UNROLL
    for (i32 row = 0; row < ROWS; row++) {
        const u32 start = sum_address(memory, place_of_warp_in_k(), first_row_of_warp() + row * 8 + lane / 4, 0);
        WM_UNROLL
        for (i32 col = 0; col < COLS; col++) {
            const float *v = sums->products[row / 2][col] + row % 2 * 2;
            shared_store_2(start + (col * 8 + lane % 4 * 2) * 4, make_uint2(wm_bits(v[0]), wm_bits(v[1])));
        }
        if (SUMS_SQUARES)
            shared_store(start + (TILE_N + lane % 4) * 4, wm_bits(sums->squares[row]));
    }
}

WM_INLINE void add_to_run(float *v, float4 part) { v[0] += part.x, v[1] += part.y, v[2] += part.z, v[3] += part.w; }

/* If the cluster has more to add, the block's sums replace those of its first warp. */
WM_INLINE void add_up_warps(const wm_gemm_params *p, wm_tile tile, u32 memory) {
    WM_ROLLED
    for (i32 run = (i32)threadIdx.x; run < tile.rows * ROW_RUNS; run += THREADS) {
        const i32 row = run / ROW_RUNS, col = run % ROW_RUNS * 4;
        float v[4] = {};
        WM_UNROLL
        for (i32 k_warp = 0; k_warp < K_WARPS; k_warp++) {
            const uint4 part = shared_load_4(sum_address(memory, k_warp, row, col));
            add_to_run(v, make_float4(wm_float(part.x), wm_float(part.y), wm_float(part.z), wm_float(part.w)));
        }
        if (SPLITS_K)
            shared_store_4(sum_address(memory, 0, row, col),
                           make_uint4(wm_bits(v[0]), wm_bits(v[1]), wm_bits(v[2]), wm_bits(v[3])));
        else
            finish_run_of_4(p, tile, row, col, v);
    }
}

WM_INLINE void add_up_blocks(const wm_gemm_params *p, wm_tile tile, u32 memory) {
    enum { MOST_BLOCKS = 8 };
    cluster_share_memory();
    /* Each block takes 32 runs in turn, so that even a small tile is spread over several. */
    const i32 first = ((i32)threadIdx.x / 32 * p->split + (i32)rank_in_cluster()) * 32 + lane_index();
    WM_ROLLED
    for (i32 run = first; run < tile.rows * ROW_RUNS; run += p->split * THREADS) {
        const i32 row = run / ROW_RUNS, col = run % ROW_RUNS * 4;
        float4 parts[MOST_BLOCKS];
        float v[4] = {};
        WM_UNROLL
        for (i32 rank = 0; rank < MOST_BLOCKS; rank++)
            parts[rank] = cluster_load_or_zero(rank < p->split, sum_address(memory, 0, row, col), rank);
        WM_UNROLL
        for (i32 rank = 0; rank < MOST_BLOCKS; rank++)
            add_to_run(v, parts[rank]);
        finish_run_of_4(p, tile, row, col, v);
    }
    __syncwarp();
    cluster_sync(); /* A block's sums must outlive the other blocks' loads. */
}

/* Every warp walks the same schedule, so all reach the same barriers. */
extern "C" __global__ void __launch_bounds__(THREADS, FRAME.resident)
    warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    extern __shared__ __align__(16) char shared_memory[];
    /* The largest tiles have no registers to keep this in while they multiply. */
    wm_tile *kept = (wm_tile *)(shared_memory + FRAME.shared_bytes) - 1;
    constexpr wm_tiling TILING = WM_TILING_OF(SPEC);
    const u32 memory = (u32)__cvta_generic_to_shared(shared_memory);
    if (!wm_is_dense(SPEC.layout)) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    }
    i32 worker = (i32)blockIdx.x;
    if constexpr (SPLITS_K)
        worker = cluster_index();
    wm_walk walk = wm_start_walk(&p.schedule, worker, 0);
    for (wm_tile tile; wm_next_tile(&p.schedule, TILING, &walk, &tile);) {
        if constexpr (SPLITS_K)
            wm_take_depth(&tile, rank_in_cluster(), wm_divisor_of((u32)p.split), K_SHARE_UNIT);
        lane_operands in = operands_of(&p, tile);
        if (wm_is_dense(SPEC.layout) && walk.next < 2 * (u32)p.schedule.workers) {
            /* For the first tile, the first loads are asked for while the previous kernel ends, whose writes go through
             * L2 too. */
            prefetch_strip(in.a, ROWS, A_BYTES, in.depth);
            prefetch_strip(in.b, COLS, B_BYTES, in.depth);
            wait_for_previous_kernel();
            let_next_kernel_start();
        }
        warp_sums sums = {};
        if (threadIdx.x == 0)
            *kept = tile;

        [[maybe_unused]] const i32 least = least_depth_to_shift(&p, tile);
        WM_ROLLED
        for (; (SHIFTS_A || SHIFTS_B) && in.depth + lane_index() % 4 * RUN_ITEMS >= least; move_to_next_strip(&in))
            multiply_strip(&in, true, &sums);
        WM_ROLLED
        for (; in.depth + lane_index() % 4 * RUN_ITEMS > 0; move_to_next_strip(&in))
            multiply_strip(&in, false, &sums);
        put_sums(memory, &sums);
        __syncthreads();
        add_up_warps(&p, *kept, memory);
        if constexpr (SPLITS_K)
            add_up_blocks(&p, *kept, memory);
        else
            __syncthreads(); /* The sums have been read. */
    }
    wm_fill_gaps_by_all_warps(&p, TILING, &walk);
}
