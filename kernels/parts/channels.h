/* Scales for whole rows of b, which multiply a tile's finished sums. One warp brings each tile's to one of two buffers.
 * Read from global memory by the epilogue, they made a layer a fifth slower, even once that warp had touched them. */
#pragma once
#include "parts/pipeline.h"

WM_INLINE u32 channels_of(const block *b, u32 turn) { return b->memory + CHANNELS_AT + 16 + turn % 2 * TILE_N * 4; }

WM_INLINE void load_channels(const block *b) {
    enum { EACH = wm_ceil_div(TILE_N, 32) };
    const wm_gemm_params *g = &b->p->gemm;
    wait_for_previous_kernel();
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!uniform(tile.readers))
            break;
        float scales[EACH];
        WM_UNROLL
        for (i32 i = 0; i < EACH; i++) {
            const i32 line = i * 32;
            const i32 col =
                (IS_GATED ? (tile.col + line / GATED_COLS * g->schedule.n) / 2 + line % GATED_COLS : tile.col + line) +
                lane_index();
            scales[i] = wm_load(g->b_scale.data, wm_offset(&g->b_scale, tile.group, 0, wm_min(col, g->schedule.n - 1)),
                                SPEC.channel_type);
        }
        if (turn >= 2) /* The tile that had this buffer has been stored. */
            queue_wait_released(b, turn - 2);
        WM_UNROLL
        for (i32 i = 0; i < EACH; i++)
            if (i * 32 + lane_index() < TILE_N)
                shared_store(channels_of(b, turn) + (i * 32 + lane_index()) * 4, wm_bits(scales[i]));
        __syncwarp(); /* Every lane's stores come before the arrival. */
        barrier_arrive_if(b->memory + CHANNELS_AT + turn % 2 * 8, lane_index() == 0);
        queue_release(b, turn, lane_index() == 0);
    }
}

/* Every consumer warp waits for every tile's, or it could get two phases ahead and mistake the barrier's parity. */
WM_INLINE void wait_for_channels(const block *b, u32 turn) {
    if (SPEC.channel_type)
        barrier_wait(b->memory + CHANNELS_AT + turn % 2 * 8, turn / 2 & 1);
}

/* `left` is the first column of these sums in their tile. */
WM_INLINE void scale_channels(const block *b, u32 turn, i32 left, float *sums) {
    if (!SPEC.channel_type)
        return;
    const u32 at = channels_of(b, turn) + (left + (IS_SKINNY ? lane_index() / 4 : lane_index() % 4 * 2)) * 4;
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 4) {
        const uint2 pair = IS_SKINNY ? make_uint2(shared_load(at), shared_load(at + 8 * 4)) : shared_load_2(at + i * 8);
        WM_UNROLL
        for (i32 j = 0; j < 4; j++)
            sums[i + j] = __fmul_rn(sums[i + j], wm_float((IS_SKINNY ? j / 2 : j % 2) ? pair.y : pair.x));
    }
}
