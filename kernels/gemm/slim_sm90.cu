/* Dense FP8 GEMM for few rows and a long K, which it does not split. So its bits are those of the tall kernel.
 *
 * Tiles are narrow enough that each SM has one. A strip of such a tile takes less time than a wait for a barrier or for
 * wgmma, so a stage has several, and all the scales are loaded beforehand. */
#include "parts/results.h"
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/copy.h"
#include "ptx/shared_memory.h"
#include "ptx/wgmma.h"
#include "shared/slim_frame.h"

enum {
    TILE_N = SPEC.tile_n,
    STRIPS = SPEC.strips,
    SUMS = TILE_N / 2,
    CONSUMER_WARPS = SPEC.tile_m / 16,
    B_SCALES = wm_slim_b_scales(TILE_N),
    SCALES_BARRIER = 1,
};

typedef struct {
    const wm_sm90_params *p;
    wm_tile tile;
    u32 memory;
    i32 warp, a_rows, strips; /* strips: all of K's, in whole stages */
} block;

typedef struct {
    u32 stage, parity;
} ring;

WM_INLINE ring next_stage(const block *b, ring r) {
    return r.stage + 1 == (u32)b->p->stages ? ring{0, r.parity ^ 1} : ring{r.stage + 1, r.parity};
}

WM_INLINE u32 full_barrier(const block *b, u32 stage) { return b->memory + stage * 16; }
WM_INLINE u32 empty_barrier(const block *b, u32 stage) { return b->memory + stage * 16 + 8; }

WM_INLINE u32 lines_of_a(const block *b, ring r, i32 i) {
    return b->memory + b->p->data_at + r.stage * wm_slim_stage_bytes(SPEC, b->a_rows) + i * b->a_rows * LINE_BYTES;
}
WM_INLINE u32 lines_of_b(const block *b, ring r, i32 i) { return lines_of_a(b, r, STRIPS) + i * TILE_N * LINE_BYTES; }

WM_INLINE u32 scales_of_b(const block *b, i32 strip) { return b->memory + SLIM_SCALES_AT + strip * B_SCALES * 4; }
WM_INLINE u32 scales_of_a(const block *b, i32 strip) { return scales_of_b(b, b->strips) + strip * b->a_rows * 4; }

/* Strips past K arrive as zeros. */
WM_INLINE void load_operands(const block *b) {
    const wm_sm90_params *p = b->p;
    const i32 cols = wm_min(TILE_N, p->gemm.schedule.n - b->tile.col);
    const wm_tensor_map *a_map = b->tile.rows == p->box_rows ? &p->a_map : &p->a_end_map,
                        *b_map = cols == TILE_N ? &p->b_map : &p->b_end_map;
    tma_prefetch_map(a_map);
    WM_ROLLED
    for (i32 strip = 0; strip < p->prefetch_strips; strip++)
        tma_prefetch(b_map, 0, b->tile.col, strip * SCALE_BLOCK);
    wait_for_previous_kernel();
    ring r = {0, 0};
    WM_ROLLED
    for (i32 strip = 0; strip < b->strips; strip += STRIPS, r = next_stage(b, r)) {
        const u32 full = full_barrier(b, r.stage);
        barrier_wait(empty_barrier(b, r.stage), r.parity ^ 1);
        barrier_expect(full, STRIPS * (b->tile.rows + cols) * LINE_BYTES);
        WM_UNROLL
        for (i32 i = 0; i < STRIPS; i++)
            tma_load(lines_of_b(b, r, i), full, b_map, 0, b->tile.col, (strip + i) * SCALE_BLOCK, true);
        WM_UNROLL
        for (i32 i = 0; i < STRIPS; i++)
            tma_load(lines_of_a(b, r, i), full, a_map, 0, b->tile.row, (strip + i) * SCALE_BLOCK, false);
    }
}

/* Strips past K get the last one's. */
WM_INLINE void load_scales(const block *b) {
    const wm_gemm_params *g = &b->p->gemm;
    WM_ROLLED
    for (u32 i = threadIdx.x; i < (u32)b->strips * B_SCALES; i += CONSUMER_WARPS * 32) {
        const i32 row = wm_min(b->tile.col + (i32)(i % B_SCALES) * 8, g->schedule.n - 1) / SCALE_BLOCK;
        word_load_if(true, scales_of_b(b, 0) + i * 4,
                     (const float *)g->b_scale.data +
                         wm_offset(&g->b_scale, 0, row, wm_min((i32)(i / B_SCALES), b->p->last_strip)));
    }
    /* A warp takes 8 rows of 4 strips at once. */
    WM_ROLLED
    for (i32 row = lane_index() % 8; row < b->tile.rows; row += 8) {
        const float *first = (const float *)g->a_scale.data + (b->tile.row + row) * g->a_scale.row_stride;
        for (i32 strip = (i32)threadIdx.x / 8; strip < b->strips; strip += CONSUMER_WARPS * 4)
            word_load_if(true, scales_of_a(b, strip) + row * 4,
                         first + wm_min(strip, b->p->last_strip) * g->a_scale.col_stride);
    }
    word_loads_finish();
    named_barrier_sync(SCALES_BARRIER, CONSUMER_WARPS * 32);
}

typedef struct {
    float rows[2], cols[B_SCALES];
} scales;

/* Rows that the tile lacks have whatever lies further on, here as in the ring, and are never stored. */
WM_INLINE scales read_scales(const block *b, i32 strip) {
    const u32 own = scales_of_a(b, strip) + (b->warp * 16 + lane_index() / 4) * 4;
    scales s = {{wm_float(shared_load(own)), wm_float(shared_load(own + 8 * 4))}};
    WM_UNROLL
    for (i32 i = 0; i < B_SCALES; i++)
        s.cols[i] = wm_float(shared_load(scales_of_b(b, strip) + i * 4));
    return s;
}

/* The strips take turns, so that no instruction waits for the one before it. */
WM_INLINE void multiply_stage(const block *b, ring r, i32 strip, float (*products)[SUMS], float *sums) {
    const u32 a = wgmma_address(lines_of_a(b, r, 0) + b->warp / 4 * SLAB_ROWS * LINE_BYTES),
              weights = wgmma_address(lines_of_b(b, r, 0));
    scales each[STRIPS];
    barrier_wait(full_barrier(b, r.stage), r.parity);
    WM_UNROLL
    for (i32 i = 0; i < STRIPS; i++)
        wgmma_fence(products[i]);
    WM_UNROLL
    for (i32 turn = 0, i = 0; turn < 4 * STRIPS; turn++, i = turn % STRIPS)
        wgmma_quarter(products[i], a + i * b->a_rows * (LINE_BYTES / 16), weights + i * TILE_N * (LINE_BYTES / 16),
                      turn / STRIPS, turn >= STRIPS);
    wgmma_commit();
    WM_UNROLL
    for (i32 i = 0; i < STRIPS; i++)
        each[i] = read_scales(b, strip + i);
    WM_UNROLL
    for (i32 i = 0; i < STRIPS; i++)
        wgmma_finish(products[i]);
    barrier_arrive_if(empty_barrier(b, r.stage), lane_index() == 0);
    WM_UNROLL
    for (i32 turn = 0, i = 0, j = 0; turn < STRIPS * SUMS; turn++, i = turn / SUMS, j = turn % SUMS)
        sums[j] = fmaf(products[i][j], each[i].rows[j / 2 % 2] * each[i].cols[j / 4 % B_SCALES], sums[j]);
}

WM_INLINE void consume(const block *b) {
    float sums[SUMS] = {}, products[STRIPS][SUMS];
    wait_for_previous_kernel();
    let_next_kernel_start();
    load_scales(b);
    ring r = {0, 0};
    WM_ROLLED
    for (i32 strip = 0; strip < b->strips; strip += STRIPS, r = next_stage(b, r))
        multiply_stage(b, r, strip, products, sums);
    const wm_gemm_params *g = &b->p->gemm;
    wm_place at[SUMS / 2];
    WM_UNROLL
    for (i32 i = 0; i < SUMS / 2; i++) {
        at[i] = run_in_tile(g, b->tile, b->warp * 16 + lane_index() / 4 + i % 2 * 8, i / 2 * 8 + lane_index() % 4 * 2);
        add_extras_to_run(g, factors_of(g), at[i], sums + 2 * i, 2);
    }
    WM_UNROLL
    for (i32 i = 0; i < SUMS / 2; i++)
        write_run(&g->d, at[i], sums + 2 * i, 2);
}

extern "C" __global__ void __launch_bounds__(CONSUMER_WARPS * 32 + 32)
    warpmill_kernel(const __grid_constant__ wm_sm90_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    const wm_divisor down = p.gemm.schedule.cut.band;
    const i32 col = (i32)wm_divide(blockIdx.x, down), row = ((i32)blockIdx.x - col * (i32)down.value) * SPEC.tile_m;
    const block b = {&p,
                     {0, row, col * TILE_N, (u16)wm_min(SPEC.tile_m, p.gemm.schedule.m - row)},
                     (u32)__cvta_generic_to_shared(shared_memory),
                     uniform((i32)threadIdx.x / 32),
                     wm_round_up(p.box_rows, 8),
                     wm_round_up(p.last_strip + 1, STRIPS)};
    if (b.warp < 4 && elect_one()) {
        WM_UNROLL
        for (i32 i = 0; i < SLIM_STAGES / 4; i++) {
            barrier_init(full_barrier(&b, b.warp + 4 * i), 1);
            barrier_init(empty_barrier(&b, b.warp + 4 * i), CONSUMER_WARPS);
        }
        barrier_publish();
    }
    __syncthreads();
    if (b.warp < CONSUMER_WARPS)
        consume(&b);
    else if (elect_one())
        load_operands(&b);
}
