/* The prenorm GEMM for SM100. Each thread of the four warps that store results first takes its row of a through every
 * strip: it sums the squares, and leaves the row in tensor memory as TF32. TMA has rounded b. */
#include "gemm/accumulators_sm100.h"

static constexpr handover WIDENED_HANDOVER = {WIDENED_FULL_AT, WIDENED_EMPTY_AT, 2};

typedef struct {
    ring r;
    u32 strips, stores;
} progress;

WM_INLINE u32 widened_of_strip(u32 memory, u32 strip) { return spare_columns(memory) + strip % 2 * STRIP_DEPTH; }

WM_INLINE void multiply_tile(const block *b, u32 memory, u32 sums, i32 strips, progress *so_far) {
    WM_ROLLED
    for (i32 strip = 0; strip < strips; strip++, so_far->strips++, so_far->r = ring_next(b, so_far->r)) {
        const u32 weights = ring_operands(b, so_far->r) + A_BYTES;
        ring_wait_full(b, so_far->r);
        wait_until_full(b, WIDENED_HANDOVER, so_far->strips); /* So a has been read, too. */
        WM_UNROLL
        for (i32 i = 0; i < STRIP_DEPTH / 8; i++)
            tmem_multiply_tf32(sums, widened_of_strip(memory, so_far->strips) + i * 8,
                               operand_along_k(weights + i / 4 * TILE_N * LINE_BYTES, i % 4), tf32_instruction(TILE_N),
                               strip || i);
        release_stage(b, so_far->r);
        tmem_commit(barrier_of(b, WIDENED_EMPTY_AT, WIDENED_HANDOVER, so_far->strips));
    }
}

/* Returns the sum of the squares. */
WM_INLINE float widen_strip(const block *b, u32 memory, const progress *so_far) {
    const u32 line = ring_operands(b, so_far->r) + threadIdx.x * LINE_BYTES;
    float squares[8] = {};
    ring_wait_full(b, so_far->r);
    wait_until_empty(b, WIDENED_HANDOVER, so_far->strips);
    WM_UNROLL
    for (u32 unit = 0; unit < 8; unit++) {
        const uint4 v = shared_load_4(line + (unit ^ threadIdx.x % 8) * 16);
        const u32 pairs[] = {v.x, v.y, v.z, v.w};
        u32 wide[8];
        WM_UNROLL
        for (i32 i = 0; i < 8; i++) {
            wide[i] = i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16;
            squares[i] = fmaf(wm_float(wide[i]), wm_float(wide[i]), squares[i]);
        }
        tmem_start_store(widened_of_strip(memory, so_far->strips) + (b->warp * 32 << 16) + unit * 8, wide);
    }
    tmem_finish_stores();
    hand_over_tmem(barrier_of(b, WIDENED_FULL_AT, WIDENED_HANDOVER, so_far->strips));
    return (squares[0] + squares[1]) + (squares[2] + squares[3]) +
           ((squares[4] + squares[5]) + (squares[6] + squares[7]));
}

WM_INLINE void finish_tile(const block *b, u32 memory, u32 turn, wm_tile tile, progress *so_far) {
    float squares[4] = {};
    WM_ROLLED
    for (i32 depth = uniform(tile.depth); depth > 0;
         depth -= STRIP_DEPTH, so_far->strips++, so_far->r = ring_next(b, so_far->r))
        squares[0] += widen_strip(b, memory, so_far);
    finish_run_of_4(&b->p->gemm, tile, (i32)threadIdx.x, TILE_N, squares);
    __syncwarp();
    store_accumulator(b, memory, turn, tile, &so_far->stores);
}

#include "gemm/roles_sm100.h"
