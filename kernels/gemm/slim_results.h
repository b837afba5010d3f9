/* From the slim kernel's sums to d. Nothing overlaps this, so each instruction counts. */
#pragma once
#include "gemm/slim_block.h"
#include "parts/results.h"
#include "ptx/mma.h"

enum {
    RUN = SWAPS ? 1 : 2,
    STAGES_RESULTS = !SWAPS && RUNS_ARE_ALIGNED && D_TYPE != (i32)TYPE_FP32,
    ROW_LANES = TILE_N <= 16   ? 2
                : TILE_N <= 32 ? 4
                : TILE_N <= 64 ? 8
                               : 16, /* that store a staged row */
};

/* Of a lane's sum number `i`. */
WM_INLINE wm_place place_of(const block *b, i32 warp, i32 i) {
    const i32 down = warp * 16 + lane_index() / 4 + i / 2 % 2 * 8, across = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    wm_place at = run_in_tile(&b->p->gemm, b->tile, SWAPS ? across : down, SWAPS ? down : across);
    if (SWAPS && down >= TILE_N)
        at.valid = 0;
    return at;
}

/* Where a lane's first store goes, and the rows and columns that the tile has from there on. */
typedef struct {
    char *at;
    i64 row_bytes, col_bytes;
    i32 rows, cols;
} corner;

WM_INLINE corner corner_of(const block *b) {
    const wm_view *d = &b->p->gemm.d;
    const i32 lane = lane_index(), bytes = wm_type_bytes(D_TYPE);
    const i32 row = SWAPS ? lane % 4 * 2 : b->warp * 16 + lane / ROW_LANES;
    const i32 col = SWAPS ? b->warp * 16 + lane / 4 : lane % ROW_LANES * 8;
    corner c = {(char *)d->data + wm_offset(d, 0, b->tile.row + row, b->tile.col + col) * bytes, d->row_stride * bytes,
                d->col_stride * bytes, b->tile.rows - row, wm_min(TILE_N, b->p->n - b->tile.col) - col};
    /* This keeps the compiler from working it out after the main loop. */
    asm volatile("" : "+l"(c.at), "+l"(c.row_bytes), "+r"(c.rows), "+r"(c.cols));
    return c;
}

/* Each warp turns its rows round in the ring, so that a lane stores 16 bytes. */
WM_INLINE void store_whole_rows(const block *b, corner c, const float *sums) {
    enum { PITCH = wm_slim_result_pitch(SPEC), STEP = 32 / ROW_LANES };
    const u32 own = b->memory + b->p->ring_at + b->warp * 16 * PITCH, lane = lane_index();
    named_barrier_sync(RING_DONE_BARRIER, 128);
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 8) {
        u32 w[4];
        WM_UNROLL
        for (i32 j = 0; j < 4; j++)
            w[j] = wm_to_16_bits(sums[(i + 2 * j) % SUMS], sums[(i + 2 * j + 1) % SUMS], D_TYPE);
        shared_store_matrices(own + lane % 16 * PITCH + lane / 16 * 16 + i * 4, w[0], w[1], w[2], w[3]);
    }
    __syncwarp();
    uint4 runs[16 / STEP];
    WM_UNROLL
    for (i32 i = 0; i < 16 / STEP; i++)
        runs[i] = shared_load_4(own + (lane / ROW_LANES + i * STEP) * PITCH + lane % ROW_LANES * 16);
    WM_UNROLL
    for (i32 i = 0; i < 16 / STEP; i++)
        store_4_if(c.cols > 0 && i * STEP < c.rows, c.at + i * STEP * c.row_bytes, runs[i]);
}

WM_INLINE void store_tile(const block *b, corner c, float *sums) {
    const wm_gemm_params *g = &b->p->gemm;
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += RUN)
        add_extras_to_run(g, factors_of(g), place_of(b, b->warp, i), sums + i, RUN);
    if (STAGES_RESULTS)
        store_whole_rows(b, c, sums);
    WM_UNROLL
    for (i32 i = 0; !STAGES_RESULTS && i < SUMS; i += RUN) {
        const i32 row = i / 4 * 8 + i % 2, col = i / 2 % 2 * 8;
        if (SWAPS)
            store_if(row < c.rows && col < c.cols, c.at + row * c.row_bytes + col * c.col_bytes, D_TYPE, sums[i]);
        else
            write_run(&g->d, place_of(b, b->warp, i), sums + i, RUN);
    }
}

/* The blocks of a cluster own the tile's pieces in turn. This is what one of them is sent. */
WM_INLINE u32 bytes_of_own_pieces(const block *b) {
    const wm_divisor split = b->p->split;
    return wm_divide(4 * PIECES + split.value - 1 - b->rank, split) * split.value * SLIM_PIECE_BYTES;
}

/* Sending a small tile's sums takes less time than the two cluster barriers that fetching them would need. They are
 * added in rank order. */
WM_INLINE void add_up_and_store(const block *b, const float *sums) {
    enum { MOST_BLOCKS = 8 };
    const wm_gemm_params *g = &b->p->gemm;
    const u32 split = b->p->split.value;
    cluster_wait(); /* Every block has initialised its barrier. */
    WM_UNROLL
    for (i32 i = 0; i < PIECES; i++) {
        const u32 piece = b->warp * PIECES + i, first = wm_divide(piece, b->p->split) * split;
        cluster_send_4(piece_at(b, first + b->rank), sums_barrier(b), (i32)(piece - first), sums + 4 * i);
    }
    barrier_wait(sums_barrier(b), 0);
    WM_ROLLED
    for (u32 first = b->warp * split; first + b->rank < 4 * PIECES; first += 4 * split) {
        const i32 piece = (i32)first + b->rank;
        float v[4] = {}, parts[MOST_BLOCKS][4];
        WM_UNROLL
        for (u32 from = 0; from < MOST_BLOCKS; from++)
            shared_load_floats(piece_at(b, first + min(from, split - 1)), parts[from]);
        WM_UNROLL
        for (u32 i = 0; i < MOST_BLOCKS * 4; i++)
            v[i % 4] += i / 4 < split ? parts[i / 4][i % 4] : 0;
        WM_UNROLL
        for (i32 i = 0; i < 4; i += RUN) {
            const wm_place at = place_of(b, piece / PIECES, piece % PIECES * 4 + i);
            add_extras_to_run(g, factors_of(g), at, v + i, RUN);
            write_run(&g->d, at, v + i, RUN);
        }
    }
}
