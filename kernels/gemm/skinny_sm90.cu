/* FP8 GEMM with the operands swapped: 64 rows of b on wgmma's fixed side, and as few as 8 rows of a on the other.
 *
 * It is bound by reading b. Its small stages and few registers let several blocks share an SM, so many loads are in
 * flight and the next kernel can start early. Each consumer takes 64 of the tile's columns. */

#include "parts/channels.h"
#include "parts/split_k.h"
#include "parts/swapped_gate.h"
#include "ptx/wgmma.h"

/* Of a thread's two rows of b, and of its rows of a. */
typedef struct {
    float upper, lower, tokens[SUMS / 2];
} scales;

WM_INLINE scales read_scales(const block *b, ring r, i32 strip, i32 part) {
    const i32 lane = lane_index();
    const u32 upper_at =
        ring_scales(b, r) + part_offset(B_SCALE_PACKED, part) + (b->warp * 16 + lane / 4) / SCALE_COLS * 4;
    const u32 tokens_at = ring_scales(b, r) + part_offset(A_SCALE_PACKED, part) + A_SCALES_AT + lane % 4 * 8;
    scales s;
    s.upper = HAS_B_SCALES ? decode_scale(shared_load(upper_at), B_SCALE_PACKED, strip, part) : 1;
    s.lower = SCALE_COLS == 1 ? decode_scale(shared_load(upper_at + 8 * 4), B_SCALE_PACKED, strip, part) : s.upper;
    WM_UNROLL
    for (i32 i = 0; i < SUMS / 2; i += 2) {
        const uint2 words = shared_load_2(tokens_at + i * 16);
        s.tokens[i] = decode_scale(words.x, A_SCALE_PACKED, strip, part);
        s.tokens[i + 1] = decode_scale(words.y, A_SCALE_PACKED, strip, part);
    }
    return s;
}

WM_INLINE void multiply_strip(const block *b, ring r, releaser releases, i32 strip, float *sums) {
    const u32 operands = ring_operands(b, r);
    float scratch[STRIP_PARTS][SUMS];
    ring_wait_full(b, r);
    ring_fence();
    WM_UNROLL
    for (i32 part = 0; part < STRIP_PARTS; part++)
        wgmma_start_part(scratch[part], wgmma_address(operands + A_BYTES + b->warp / 4 * SLAB_ROWS * LINE_BYTES),
                         wgmma_address(operands), part, STRIP_PARTS);
    WM_UNROLL
    for (i32 part = 0; part < STRIP_PARTS; part++) {
        const scales s = read_scales(b, r, strip, part);
        wgmma_finish(scratch[part]); /* The whole warp takes this together, so every lane has read its scales. */
        if (part == STRIP_PARTS - 1)
            ring_release(releases, r);
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i++)
            sums[i] = fmaf(scratch[part][i], s.tokens[i / 4 * 2 + i % 2] * (i & 2 ? s.lower : s.upper), sums[i]);
    }
}

WM_INLINE void consume(const block *b) {
    const releaser releases = releaser_of(b);
    ring r = {0, 0};
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        if (!uniform(queue_get(b, turn).readers))
            break;
        float sums[SUMS] = {};
        WM_ROLLED
        for (i32 strip = b->first; strip <= b->last; strip++, r = ring_next(b, r))
            multiply_strip(b, r, releases, strip, sums);

        wait_for_channels(b, turn);
        scale_channels(b, turn, b->warp * 16, sums);
        const wm_tile tile = queue_peek(b, turn);
        if constexpr (SPLITS_K) {
            split_put(b, sums);
            split_finish(b, tile);
        } else {
            if constexpr (IS_GATED) {
                gate_in_cluster(b, turn, tile, sums);
            } else {
                add_extras(&b->p->gemm, tile, b->warp * 16, sums);
                store_directly(&b->p->gemm, tile, b->warp * 16, sums);
            }
            __syncwarp();
            queue_release(b, turn, lane_index() == 0);
        }
    }
}

#include "gemm/roles_sm90.h"
