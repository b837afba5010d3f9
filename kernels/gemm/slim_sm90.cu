/* Dense FP8 GEMM for calls so short that their start and their end count. Each block has one tile, and no scheduler.
 * Unless a cluster splits K, the bits are those of the tall kernel.
 *
 * A strip of a narrow tile takes less time than a wait for a barrier or for wgmma. So a stage has several, and all the
 * scales are loaded beforehand. Several teams may take the stages in turn, and hand the sums on. */
#include "gemm/slim_loaders.h"
#include "gemm/slim_results.h"
#include "ptx/wgmma.h"

/* Each warp takes a share. The loader has the first stage's full barrier, and so there is one to spare. */
WM_INLINE void init_barriers(const block *b) {
    if (elect_one()) {
        const i32 warp = b->team * 4 + b->warp;
        WM_ROLLED
        for (i32 stage = warp; stage < b->p->stages; stage += 4 * TEAMS) {
            barrier_init(full_barrier(b, stage + 1), 1);
            barrier_init(empty_barrier(b, stage), 4);
        }
        if (warp == 3)
            barrier_init(scales_barrier(b), 1);
        if (SPLITS_K && warp == 2) {
            barrier_init(sums_barrier(b), 1);
            barrier_expect(sums_barrier(b), bytes_of_own_pieces(b));
        }
        barrier_publish();
    }
    __syncwarp();
    named_barrier_arrive(READY_BARRIER, THREADS);
}

enum { ROW_SCALES = SWAPS ? SUMS / 2 : 2, COL_SCALES = SWAPS ? wm_min(2, B_SCALES) : B_SCALES };

typedef struct {
    float rows[ROW_SCALES], cols[COL_SCALES];
} scales;

WM_INLINE void read_pair(u32 address, float *to) {
    const uint2 words = shared_load_2(address);
    to[0] = wm_float(words.x), to[1] = wm_float(words.y);
}

/* Rows that the tile lacks have whatever lies further on, here as in the ring, and are never stored. */
WM_INLINE scales read_scales(const block *b, i32 strip) {
    const i32 pitch = SWAPS ? 4 : b->p->scale_pitch * 4;
    const i32 row = SWAPS ? lane_index() % 4 * 2 : wm_min(b->warp * 16 + lane_index() / 4, b->p->rows - 1);
    const u32 own = scales_of_a(b, strip) + row * pitch;
    scales s;
    WM_UNROLL
    for (i32 i = 0; i < ROW_SCALES; i += 2) {
        if (SWAPS)
            read_pair(own + i * 16, s.rows + i);
        else
            s.rows[0] = wm_float(shared_load(own)), s.rows[1] = wm_float(shared_load(own + 8 * pitch));
    }
    if (B_SCALES == 1)
        s.cols[0] = wm_float(shared_load(scales_of_b(b, strip)));
    else if (SWAPS)
        read_pair(scales_of_b(b, strip) + b->warp * 2 * 4, s.cols);
    WM_UNROLL
    for (i32 i = 0; i + 4 <= COL_SCALES; i += 4)
        shared_load_floats(scales_of_b(b, strip) + i * 4, s.cols + i);
    return s;
}

WM_INLINE float scale_of_sum(const scales *s, i32 i) {
    return SWAPS ? s->rows[i / 4 * 2 + i % 2] * s->cols[i / 2 % COL_SCALES]
                 : s->rows[i / 2 % 2] * s->cols[i / 4 % COL_SCALES];
}

/* The strips take turns, so that no instruction waits for the one before it. */
WM_INLINE void start_products(const block *b, ring r, i32 strip, float (*products)[SUMS]) {
    const u32 a = wgmma_address(QUANTIZES_A ? quantized_lines(b, strip) : stage_at(b, r));
    const u32 weights = wgmma_address(lines_of_b(b, r));
    barrier_wait(full_barrier(b, r.stage), r.parity);
    WM_UNROLL
    for (i32 i = 0; i < STRIPS; i++)
        wgmma_fence(products[i]);
    WM_UNROLL
    for (i32 turn = 0, i = 0; turn < 4 * STRIPS; turn++, i = turn % STRIPS) {
        const u32 x = a + i * b->p->rows * (LINE_BYTES / 16), w = weights + i * TILE_N * (LINE_BYTES / 16);
        wgmma_quarter(products[i], SWAPS ? w : x, SWAPS ? x : w, turn / STRIPS, turn >= STRIPS);
    }
    wgmma_commit();
}

WM_INLINE void take_sums(const block *b, float *sums) {
    named_barrier_sync(TURN_BARRIER + b->team, 256);
    WM_UNROLL
    for (i32 i = 0; i < PIECES; i++)
        shared_load_floats(piece_at(b, b->warp * PIECES + i), sums + 4 * i);
}

WM_INLINE void hand_sums_on(const block *b, const float *sums) {
    WM_UNROLL
    for (i32 i = 0; i < PIECES; i++)
        shared_store_floats(piece_at(b, b->warp * PIECES + i), sums + 4 * i);
    named_barrier_arrive(TURN_BARRIER + (b->team + 1 == TEAMS ? 0 : b->team + 1), 256);
}

WM_INLINE void add_stage(const block *b, ring r, i32 strip, float (*products)[SUMS], float *sums) {
    scales each[STRIPS];
    start_products(b, r, strip, products);
    WM_UNROLL
    for (i32 i = 0; i < STRIPS; i++)
        each[i] = read_scales(b, strip + i);
    wgmma_finish(products[0]);
    WM_UNROLL
    for (i32 i = 1; i < STRIPS; i++)
        wgmma_also_finished(products[i]);
    barrier_arrive_if(empty_barrier(b, r.stage), lane_index() == 0);
    if (TEAMS > 1 && strip)
        take_sums(b, sums);
    WM_UNROLL
    for (i32 turn = 0, i = 0, j = 0; turn < STRIPS * SUMS; turn++, i = turn / SUMS, j = turn % SUMS)
        sums[j] = fmaf(products[i][j], scale_of_sum(&each[i], j), sums[j]);
}

/* Returns whether this team had the last stage. */
WM_INLINE bool multiply(const block *b, float *sums) {
    float products[STRIPS][SUMS];
    ring r = {(u32)b->team, 0};
    WM_ROLLED
    for (i32 strip = b->team * STRIPS; TEAMS == 1 || strip < b->p->strips; strip += TEAMS * STRIPS) {
        add_stage(b, r, strip, products, sums);
        if (strip + STRIPS >= b->p->strips)
            return true;
        if (TEAMS > 1)
            hand_sums_on(b, sums);
        r = stages_on(b, r, TEAMS);
    }
    return false;
}

WM_INLINE void consume(const block *b) {
    if (!QUANTIZES_A && b->team == 0 && b->warp % 2 && (b->warp == 1 || b->p->maps_scales))
        tma_prefetch_map(b->warp == 1 ? &b->p->a_map : &b->p->a_scale_map);
    init_barriers(b);
    if (b->team == 0 && b->warp == 2 && elect_one())
        prefetch_weights(b);
    wait_for_previous_kernel();
    let_next_kernel_start();
    start_loading_scales(b);
    __syncwarp();
    if (SPLITS_K)
        cluster_arrive();
    [[maybe_unused]] const corner c = corner_of(b);
    float sums[SUMS] = {};
    wait_for_scales(b);
    if (!multiply(b, sums))
        return;
    if constexpr (SPLITS_K)
        add_up_and_store(b, sums);
    else
        store_tile(b, c, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS) warpmill_kernel(const __grid_constant__ wm_slim_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    if (threadIdx.x == 0)
        tma_prefetch_map(&p.b_map);
    const u32 warp = uniform((i32)(threadIdx.x / 32)), number = SPLITS_K ? cluster_index() : blockIdx.x;
    const u32 col = wm_divide(number, p.down), rank = SPLITS_K ? rank_in_cluster() : 0;
    const i32 row = (i32)(number - col * p.down.value) * p.rows;
    const block b = {&p,
                     {0, row, (i32)col * TILE_N, (u16)wm_min(p.rows, p.m - row)},
                     (u32)__cvta_generic_to_shared(shared_memory),
                     TEAMS == 1 ? 0 : (i32)(warp / 4),
                     (i32)(TEAMS == 1 ? warp : warp % 4),
                     (i32)rank,
                     (i32)rank * p.strips};
    if (warp < 4 * TEAMS)
        consume(&b);
    else
        load_operands(&b);
}
