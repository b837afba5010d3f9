/* GEMM and convolution in every type and layout, for every GPU from Ampere on.
 *
 * All warps are alike. They copy strips of K into a ring of stages by cp.async, some way ahead of the strip that they
 * multiply with mma. While one block waits at a barrier or stores a tile, another on the same SM works. */
#include "shared/portable_frame.h"

static constexpr wm_portable_frame FRAME = wm_portable_frame_of(SPEC);
enum {
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    STAGES = SPEC.stages,
    STRIP_DEPTH = FRAME.strip_depth,
    COPY_THREADS = 32 * SPEC.warps,
    HAS_SCALES = SPEC.scaling == SCALING_BLOCKS,
    QUANTIZES_A = HAS_SCALES && SPEC.a_type == TYPE_BF16,
    UNROLLS_A = !QUANTIZES_A && (SPEC.product || !SPEC.a_by_threads), /* or else it is copied in loops */
    UNROLLS_B = SPEC.product || !SPEC.b_by_threads,
    MAY_LOAD_MEANWHILE = !SPEC.pass && UNROLLS_A && UNROLLS_B,
    /* Beside a walk of groups it would spill. */
    HAS_INNER_LOOP = MAY_LOAD_MEANWHILE && wm_is_dense(SPEC.layout) && !HAS_SCALES,
    LAGS = SPEC.product == PRODUCT_FP64_MMA || (HAS_INNER_LOOP && !SPEC.product && !wm_is_fp8(SPEC.b_type)),
    STEPS = SPEC.product == PRODUCT_FMA ? 8 : 4, /* of a strip */
};

#include "gemm/portable_results.h"
#include "parts/gathered_lines.h"
#include "parts/quantized_lines.h"
#include "parts/unrolled_lines.h"
#include "ptx/barrier.h"
#include "shared/gaps.h"

/* What is left to load of a tile. */
typedef struct {
    panel a, b;
    wm_window window;
    i32 k, depth;
    u32 stage; /* where the next strip goes, from the ring's start */
} feed;

/* Rows and columns past the end repeat the last. */
WM_INLINE void load_scales(const wm_gemm_params *p, wm_tile tile, i32 strip, u32 to) {
    WM_UNROLL
    for (i32 first = QUANTIZES_A ? TILE_M : 0; first < TILE_M + TILE_N; first += COPY_THREADS) {
        const i32 i = first + (i32)threadIdx.x;
        const i64 of_a = wm_offset(&p->a_scale, tile.group, tile.row + wm_min(i, tile.rows - 1),
                                   SPEC.a_scale_type == TYPE_INT32 ? strip / 4 : strip);
        const i64 of_b =
            wm_offset(&p->b_scale, tile.group, wm_min(tile.col + i - TILE_M, p->schedule.n - 1) >> p->b_scale_shift,
                      SPEC.col_scale_type               ? 0
                      : SPEC.b_scale_type == TYPE_INT32 ? strip / 4
                                                        : strip);
        const i32 type = i < TILE_M ? SPEC.a_scale_type : SPEC.b_scale_type;
        word_load_if(i < TILE_M + TILE_N && !wm_is_16_bit(type), to + i * 4,
                     i < TILE_M ? (const u32 *)p->a_scale.data + of_a : (const u32 *)p->b_scale.data + of_b);
        if (i < TILE_M + TILE_N && wm_is_16_bit(type)) { /* cp.async cannot widen it. */
            const u16 *from = i < TILE_M ? (const u16 *)p->a_scale.data + of_a : (const u16 *)p->b_scale.data + of_b;
            shared_store(to + i * 4, wm_bits(wm_from_16_bits(*from, type)));
        }
    }
}

WM_INLINE void quantize_strip(const wm_gemm_params *p, wm_tile tile, i32 strip, u32 stage) {
    WM_ROLLED
    for (i32 top = (i32)threadIdx.x / 32 * 8; top < tile.rows; top += COPY_THREADS / 4) {
        const row_share share = load_row_share(p, tile, top + lane_index() / 4, strip);
        store_row_share(p, stage, stage + FRAME.scales_at, top + lane_index() / 4, &share, 0, 1);
    }
}

/* For any strip of any operands. */
WM_INLINE void load_operands(const wm_gemm_params *p, wm_tile tile, feed *f, u32 stage) {
    if constexpr (SPEC.pass != PASS_NONE) {
        gather_strip(stage, p, &f->window, true, tile.row, TILE_M, f->k);
        gather_strip(stage + FRAME.b_at, p, &f->window, false, tile.col, TILE_N, f->k);
    } else {
        if constexpr (UNROLLS_B)
            copy_strip_if(true, stage + FRAME.b_at, &f->b, false, f->depth, false);
        else
            copy_strip(stage + FRAME.b_at, &f->b, f->depth, SPEC.b_transposed, (i32)threadIdx.x);
        if constexpr (QUANTIZES_A)
            quantize_strip(p, tile, (i32)((u32)f->k / STRIP_DEPTH), stage);
        else if constexpr (UNROLLS_A)
            copy_strip_if(true, stage, &f->a, true, f->depth, false);
        else
            copy_strip(stage, &f->a, f->depth, SPEC.a_transposed, (i32)threadIdx.x);
    }
}

/* What a lane keeps from one strip to the next. */
typedef struct {
    fragments mma;
    u32 a_start, b_start; /* in a stage, of this lane's loads */
} held_operands;

WM_INLINE u32 start_of_lane(bool of_a) {
    return kept(SPEC.product == PRODUCT_FMA ? item_after(0, of_a, row_of_lane(of_a, 0), 0) : start_of_fragments(of_a));
}

WM_INLINE void multiply_step(u32 stage, i32 step, held_operands *held, warp_sums *sums) {
    const uint2 starts = make_uint2(stage + held->a_start, stage + held->b_start);
    if constexpr (SPEC.product == PRODUCT_FMA)
        multiply_eighth(starts, step, sums);
    else
        multiply_quarter(starts, step, &held->mma, sums);
}

/* The copies are issued while the tensor cores are busy, if `loads` is set. */
WM_INLINE void multiply_and_load(u32 stage, i32 strip, held_operands *held, warp_sums *sums, bool loads, u32 next,
                                 feed *f) {
    warp_sums product = {};
    WM_UNROLL
    for (i32 step = 0; step < STEPS; step++) {
        multiply_step(stage, step, held, PROMOTES ? &product : sums);
        if (MAY_LOAD_MEANWHILE && step == LAGS)
            copy_strip_if(loads, next + FRAME.b_at, &f->b, false, STRIP_DEPTH, true);
        if (MAY_LOAD_MEANWHILE && step == LAGS + 1)
            copy_strip_if(loads, next, &f->a, true, STRIP_DEPTH, true);
    }
    if (PROMOTES)
        promote(stage, strip, &product, sums);
}

WM_INLINE u32 stage_after(u32 stage) {
    return stage == (STAGES - 1) * FRAME.stage_bytes ? 0 : stage + FRAME.stage_bytes;
}

/* Each turn commits a group, so that the wait can count them. After the barrier the next strip has landed, and the last
 * has been read. */
WM_INLINE void end_turn(feed *f, bool waits) {
    word_loads_commit();
    f->k += STRIP_DEPTH;
    f->depth -= STRIP_DEPTH;
    f->stage = stage_after(f->stage);
    if (waits) {
        WAIT_FOR_WORD_LOADS(STAGES - 2);
        __syncthreads();
    }
}

/* The first turns only load, and the last only multiply. Those that load whole strips meanwhile have a loop of their
 * own, so that next to nothing lies between the barrier and the products. */
WM_INLINE void multiply_tile(const wm_gemm_params *p, wm_tile tile, u32 memory, warp_sums *sums) {
    feed f = {panel_of(&p->a, tile, tile.row, tile.rows),
              panel_of(&p->b, tile, tile.col, wm_min(TILE_N, p->schedule.n - tile.col)),
              PASS ? wm_window_of(&p->conv, PASS, tile.group) : wm_window{}, tile.first_k, tile.depth};
    /* Where the barrier lies among the products, no warp can skip them. */
    const bool takes_part = LAGS || HAS_INNER_LOOP || (top_of_warp() < tile.rows && left_of_warp() < f.b.rows),
               is_whole = MAY_LOAD_MEANWHILE && !ends_within_vector(&f.a, true) && !ends_within_vector(&f.b, false);
    held_operands held = {.a_start = start_of_lane(true), .b_start = FRAME.b_at + start_of_lane(false)};
    WM_ROLLED
    while (f.depth + (STAGES - 1) * STRIP_DEPTH > 0) {
        const i32 k = f.k - (STAGES - 1) * STRIP_DEPTH; /* of the strip to multiply */
        const bool has_landed = k >= tile.first_k,
                   loads_meanwhile = has_landed && takes_part && is_whole && f.depth >= STRIP_DEPTH;
        if (f.depth > 0 && !loads_meanwhile)
            load_operands(p, tile, &f, memory + f.stage);
        if (HAS_SCALES && f.depth > 0)
            load_scales(p, tile, (i32)((u32)f.k / STRIP_DEPTH), memory + f.stage + FRAME.scales_at);
        if (!has_landed) {
            end_turn(&f, k + STRIP_DEPTH >= tile.first_k);
            continue;
        }
        WM_ROLLED
        do {
            if (takes_part)
                multiply_and_load(memory + stage_after(f.stage), (i32)((u32)k / STRIP_DEPTH), &held, sums,
                                  loads_meanwhile, memory + f.stage, &f);
            end_turn(&f, true);
        } while (HAS_INNER_LOOP && loads_meanwhile && f.depth >= STRIP_DEPTH);
    }
    if (LAGS)
        multiply_step(memory, STEPS, &held, sums);
}

/* Every warp walks the same schedule, so all reach the same barriers. */
extern "C" __global__ void __launch_bounds__(COPY_THREADS, FRAME.resident)
    warpmill_kernel(const __grid_constant__ wm_gemm_params all) {
    extern __shared__ __align__(128) char shared_memory[];
    const u32 memory = (u32)uniform((i32)address_of(shared_memory));
    wait_for_previous_kernel();
    let_next_kernel_start();
    i32 worker = (i32)blockIdx.x;
    if constexpr (SPEC.splits_k)
        worker = cluster_index();
    wm_walk walk = wm_start_walk(&all.schedule, worker, 0);
    for (wm_tile tile; wm_next_tile(&all.schedule, WM_TILING_OF(SPEC), &walk, &tile);) {
        wm_fit_to_phase(&all.conv, PASS, &tile);
        if constexpr (SPEC.splits_k)
            wm_take_depth(&tile, rank_in_cluster(), wm_divisor_of((u32)all.split), STRIP_DEPTH);
        wm_gemm_params p = wm_params_of_tile(&all, SPEC.layout, tile);
        warp_sums sums = {};
        multiply_tile(&p, tile, memory, &sums);
        p = wm_params_of_tile(&all, SPEC.layout, tile); /* There were no registers to keep a table's c and d in. */
        if (FRAME.stores_from_registers && !stores_singly(&p, tile)) {
            store_from_registers(&p, tile, &sums);
        } else {
            put_sums(memory, &sums);
            if constexpr (SPEC.splits_k)
                cluster_share_memory();
            else
                __syncthreads();
            if (stores_singly(&p, tile))
                store_singly(&p, tile, memory);
            else if constexpr (!FRAME.stores_from_registers)
                store_tile(&p, tile, memory);
            /* The sums must outlive the loads from them. */
            if constexpr (SPEC.splits_k) {
                __syncwarp();
                cluster_sync();
            } else {
                __syncthreads();
            }
        }
    }
    wm_fill_gaps_by_all_warps(&all, WM_TILING_OF(SPEC), &walk);
}
