/* The gate, for the skinny kernel. No block has all of a row's 128 gates and 128 ups, so those of a cluster send each
 * other their sums, in BF16. One warp gets all of two neighbouring rows, and gives them the bits of moe/gate.cu.
 *
 * Tiles take turns in two buffers. Every warp sends to every block, and only once it has read the last tile's sums. So
 * whoever has received a tile may send the next but one. Nothing is sent to a block that no longer waits for it. */
#pragma once
#include "parts/pipeline.h"
#include "shared/moe.h"

enum {
    SENT_BYTES = STAGING_BYTES / 2,
    TWO_ROWS_BYTES = 2 * 2 * SCALE_BLOCK * 2, /* their gates, and then their ups */
};

WM_INLINE u32 sent_sums(const block *b, u32 turn) { return b->data + turn % 2 * SENT_BYTES; }
WM_INLINE u32 sent_barrier(const block *b, u32 turn) { return b->memory + SENT_AT + turn % 2 * 8; }

/* A word has two columns that are 8 apart, and the next word the same of the next row. */
WM_INLINE void send_sums(const block *b, u32 turn, const float *sums) {
    const u32 line = b->warp * 16, col = line / GATED_COLS * SCALE_BLOCK + b->rank * GATED_COLS + line % GATED_COLS;
    const u32 lane = lane_index(), to = sent_sums(b, turn) + col * 4 + lane / 4 * 8;
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 4)
        cluster_send_2(to + (i + lane % 4) / GATING_BLOCKS * TWO_ROWS_BYTES, sent_barrier(b, turn),
                       (i32)(lane % GATING_BLOCKS),
                       make_uint2(wm_to_16_bits(sums[i], sums[i + 2], TYPE_BF16),
                                  wm_to_16_bits(sums[i + 1], sums[i + 3], TYPE_BF16)));
}

/* Each lane has two words of a row's gates, and of its ups. `tile` is the cluster's. */
WM_INLINE void gate_row(const wm_gemm_params *p, wm_tile tile, i32 row, uint2 gates, uint2 ups) {
    float h[4], peak = 0;
    WM_UNROLL
    for (i32 i = 0; i < 4; i++) {
        h[i] = wm_apply_gate(SPEC.gate, p->gate, wm_from_16_bits((i % 2 ? gates.y : gates.x) >> i / 2 * 16, TYPE_BF16),
                             wm_from_16_bits((i % 2 ? ups.y : ups.x) >> i / 2 * 16, TYPE_BF16));
        peak = fmaxf(peak, fabsf(h[i]));
    }
    peak = wm_float(__reduce_max_sync(~0U, wm_bits(peak)));
    const float scale = wm_scale_for(p->static_d_scale, peak, TYPE_E4M3, p->power_of_two), factor = 1.0F / scale;
    const i32 lane = lane_index(), group = wm_row_group(LAYOUT, tile.group);
    char *to = (char *)p->d.data + wm_offset(&p->d, group, tile.row + row, 0) + tile.col / 2;
    WM_UNROLL
    for (i32 i = 0; i < 4; i += 2)
        if (row < tile.rows)
            *(u16 *)(to + lane / 4 * 16 + lane % 4 * 2 + i * 4) =
                (u16)wm_to_fp8(h[i] * factor, h[i + 1] * factor, TYPE_E4M3);
    if (row < tile.rows && lane == 0)
        ((float *)p->d_scale.data)[wm_offset(&p->d_scale, group, tile.row + row, tile.col / (2 * SCALE_BLOCK))] = scale;
}

WM_INLINE void gate_in_cluster(const block *b, u32 turn, wm_tile tile, const float *sums) {
    send_sums(b, turn, sums);
    if (b->warp == 0 && elect_one())
        barrier_expect(sent_barrier(b, turn), SENT_BYTES);
    barrier_wait(sent_barrier(b, turn), turn / 2 & 1);
    const i32 row = 2 * (b->warp * GATING_BLOCKS + b->rank);
    if (row >= uniform(tile.rows))
        return;
    const u32 from = sent_sums(b, turn) + b->warp * TWO_ROWS_BYTES + lane_index() * 16;
    const uint4 gates = shared_load_4(from), ups = shared_load_4(from + TWO_ROWS_BYTES / 2);
    tile.col -= b->rank * TILE_N;
    gate_row(&b->p->gemm, tile, row, make_uint2(gates.x, gates.z), make_uint2(ups.x, ups.z));
    gate_row(&b->p->gemm, tile, row + 1, make_uint2(gates.y, gates.w), make_uint2(ups.y, ups.w));
}
