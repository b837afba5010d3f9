/* A layer's first GEMM with its gate, and perhaps its second GEMM, for experts with so few rows that their weights set
 * the time. The ring never drains between the two: a job of the second waits only for its own expert's gated rows.
 *
 * Weights lie on wgmma's side of 64, so a job's rows are padded only to whole chunks. Each consumer takes 64 rows of
 * both halves of the weights. The bits are those of the tall or the broad kernel and gate.cu. */
#include "moe/chained_jobs.h"
#include "ptx/cache.h"
#include "ptx/wgmma.h"

enum {
    CHUNKS = CHAINED_CHUNKS,
    CHUNK = TILE_M / CHUNKS,
    SUMS = CHUNK / 2,
    CONSUMER_THREADS = CONSUMER_WARPS * 32,
    CONSUMERS_BARRIER = 1,
    /* Whether registers hold a chunk's products with both halves. */
    PRODUCTS = TILE_M + CHUNK + CHUNK / 4 <= 210 ? 2 : 1,
    /* A row of gates and ups, in pairs. Its padding puts a warp's stores in different banks. */
    PAIRS_PITCH = SCALE_BLOCK * 4 + 16,
    GATED_AT_ONCE = STAGE_BYTES / PAIRS_PITCH / 32 * 32,
};

typedef struct {
    float of[CHUNKS][2][SUMS];
} sums;

/* Both halves' sums in BF16. The row is lane % 4 * 2 + `row`, which is 0 or 1 past a multiple of 8. The place in each
 * half is lane / 4 + `which` * 8 of the warp's 16. */
WM_INLINE u32 pair_of(const sums *s, i32 row, i32 which) {
    const i32 i = row % CHUNK / 8 * 4 + which * 2 + row % 2;
    return wm_to_16_bits(s->of[row / CHUNK][0][i], s->of[row / CHUNK][1][i], TYPE_BF16);
}

WM_INLINE void promote(float *sums, const float *product, const uint2 *of_a, float of_b) {
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i++)
        sums[i] = fmaf(product[i], wm_float(i % 2 ? of_a[i / 4].y : of_a[i / 4].x) * of_b, sums[i]);
}

/* `weights` and `rows` are wgmma addresses. */
WM_INLINE void multiply_scaled(u32 weights, u32 rows, u32 a_scales, u32 b_scales, float (*sums)[SUMS]) {
    float products[PRODUCTS][SUMS];
    uint2 of_a[SUMS / 4];
    WM_UNROLL
    for (i32 half = 0; half < PRODUCTS; half++)
        wgmma_start(products[half], weights + half * HALF_BYTES / 16, rows, false);
    const uint2 of_b = shared_load_2(b_scales);
    WM_UNROLL
    for (i32 i = 0; i < SUMS / 4; i++)
        of_a[i] = shared_load_2(a_scales + i * 32);
    if (PRODUCTS == 2) {
        wgmma_finish_earlier();
        wgmma_also_finished(products[0]);
    } else {
        wgmma_finish(products[0]);
    }
    promote(sums[0], products[0], of_a, wm_float(of_b.x));
    if (PRODUCTS == 1)
        wgmma_start(products[0], weights + HALF_BYTES / 16, rows, false);
    wgmma_finish(products[PRODUCTS - 1]);
    promote(sums[1], products[PRODUCTS - 1], of_a, wm_float(of_b.y));
}

WM_INLINE void multiply_plain(u32 weights, u32 rows, float (*sums)[SUMS]) {
    WM_UNROLL
    for (i32 half = 0; half < 2; half++)
        wgmma_start(sums[half], weights + half * HALF_BYTES / 16, rows, true);
    wgmma_finish(sums[0]);
    wgmma_also_finished(sums[1]);
}

WM_INLINE void multiply_strip(ring r, i32 consumer, i32 count, sums *s) {
    const u32 weights = wgmma_address(stage_at(r) + consumer * SLAB_ROWS * LINE_BYTES);
    barrier_wait(full_barrier(r), r.parity);
    shared_fence_for_async(); /* The gatherers' copies land after they have moved on. */
    WM_UNROLL
    for (i32 chunk = 0; chunk < CHUNKS; chunk++) {
        const u32 rows = wgmma_address(stage_at(r) + ROWS_AT) + chunk * CHUNK * LINE_BYTES / 16;
        if (chunk && chunk * CHUNK >= count)
            break;
        if constexpr (IS_SCALED)
            multiply_scaled(weights, rows,
                            address_of(CONTROL->scales[r.stage].of_a + chunk * CHUNK + lane_index() % 4 * 2),
                            address_of(CONTROL->scales[r.stage].of_b[consumer]), s->of[chunk]);
        else
            multiply_plain(weights, rows, s->of[chunk]);
    }
}

/* ---- The first GEMM's end. The pairs pass through its last stage, so that eight lanes get each row. ---- */

/* Eight lanes read a unit of each of their runs at once, and these lie in different banks. */
WM_INLINE u32 offset_of_pair(u32 col) { return (col ^ col / 32 * 4) * 4; }

WM_INLINE void gate_rows(const wm_chained_params *p, const job *j, u32 stage, i32 top) {
    const i32 col = lane_index() % 8 * RUN_ITEMS, rows = wm_min(GATED_AT_ONCE, j->count - top);
    WM_ROLLED
    for (i32 row = (i32)threadIdx.x / 8; row - lane_index() / 8 < rows; row += CONSUMER_THREADS / 8) {
        float h[RUN_ITEMS];
        WM_UNROLL
        for (i32 i = 0; i < RUN_ITEMS; i += 4) {
            const uint4 v = shared_load_4(stage + row * PAIRS_PITCH + offset_of_pair(col + i));
            const u32 pairs[] = {v.x, v.y, v.z, v.w};
            WM_UNROLL
            for (i32 k = 0; k < 4; k++)
                h[i + k] =
                    wm_apply_gate(SPEC.activation, p->gate, wm_float(pairs[k] << 16), wm_float(pairs[k] & 0xFFFF0000));
        }
        const finished_run run = narrow_run(&p->hidden, h);
        store_run(&p->hidden, {0, j->first + top + row, j->tile * SCALE_BLOCK + col, rows - row}, &run);
    }
}

WM_INLINE void gate(const wm_chained_params *p, const job *j, ring r, const sums *s) {
    const u32 own = stage_at(r) + lane_index() % 4 * 2 * PAIRS_PITCH, col = threadIdx.x / 32 * 16 + lane_index() / 4;
    WM_UNROLL
    for (i32 top = 0; top < TILE_M; top += GATED_AT_ONCE) {
        if (top && top >= uniform(j->count))
            break;
        named_barrier_sync(CONSUMERS_BARRIER, CONSUMER_THREADS); /* Nobody reads the stage any more. */
        WM_UNROLL
        for (i32 i = 0; i < GATED_AT_ONCE / 2; i++) {
            const i32 row = i / 4 * 8 + i % 2, which = i / 2 % 2;
            if (top + row < TILE_M)
                shared_store(own + row * PAIRS_PITCH + offset_of_pair(col + which * 8), pair_of(s, top + row, which));
        }
        named_barrier_sync(CONSUMERS_BARRIER, CONSUMER_THREADS);
        gate_rows(p, j, stage_at(r), top);
    }
    shared_fence_for_async();
    arrive_as_warp(empty_barrier(r), true);
    if (!p->gemms[1].tiles)
        return;
    named_barrier_sync(CONSUMERS_BARRIER, CONSUMER_THREADS);
    if (threadIdx.x == 0) {
        fence_for_counters();
        counter_raise(p->counters + 1 + j->segment);
    }
    __syncwarp();
}

/* ---- The second GEMM's end. Lanes trade, so that each has four neighbouring results of a row. ---- */

WM_INLINE void store_results(const wm_chained_params *p, const job *j, const sums *s) {
    const i32 lane = lane_index(), count = uniform(j->count), own_row = lane % 4 * 2;
    const bool is_odd = lane & 4;
    const i32 col = j->tile * CHAINED_COLS + 2 * ((i32)threadIdx.x / 32 * 16 + is_odd * 8 + lane / 8 * 2);
    char *to = vector_at(&p->d, TYPE_BF16, {0, j->first + own_row, col});
    const i32 rows = count - own_row;
    const u32 pitch = opaque((u32)p->d.row_stride * 2);
    WM_UNROLL
    for (i32 top = 0; top < TILE_M; top += 8) {
        if (top && top % 16 == 0 && top >= count)
            break;
        WM_UNROLL
        for (i32 row = top; row < top + 2; row++) {
            const u32 early = pair_of(s, row, 0), late = pair_of(s, row, 1);
            const u32 theirs = __shfl_xor_sync(~0U, is_odd ? early : late, 4);
            store_pair_if(row < rows, to + (u64)pitch * row, is_odd ? theirs : early, is_odd ? late : theirs);
        }
    }
}

WM_INLINE void consume(const wm_chained_params *p, i32 consumer) {
    ring r = {};
    for (u32 turn = 0;; turn++, r = next_stage(p->stages, r)) {
        const job *j = get_job(turn);
        const i32 count = uniform(j->count), gemm = uniform(j->gemm);
        if (!count)
            return;
        sums s = {};
        WM_ROLLED
        for (i32 left = p->gemms[gemm].strips;; r = next_stage(p->stages, r)) {
            multiply_strip(r, consumer, count, &s);
            arrive_as_warp(empty_barrier(r), --left || gemm);
            if (!left)
                break;
        }
        gemm ? store_results(p, j, &s) : gate(p, j, r, &s);
    }
}

extern "C" __global__ void __launch_bounds__(CHAINED_THREADS, 1)
    warpmill_kernel(const __grid_constant__ wm_chained_params p) {
    const i32 thread = (i32)threadIdx.x, warp = uniform(thread / 32);
    if (warp < QUEUED_JOBS && elect_one()) {
        barrier_init(entry_of(CONTROL->queued, warp), 1);
        if (warp < CHAINED_STAGES) {
            barrier_init(full_barrier({(u32)warp}), 1 + GATHERERS);
            barrier_init(empty_barrier({(u32)warp}), CONSUMER_WARPS);
        }
        barrier_publish();
        if (!warp || (warp < 3 && p.gemms[1].tiles))
            tma_prefetch_map(warp ? &p.second_maps[warp - 1] : &p.first_map);
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    u32 claim = 0;
    claim_if(warp == CHAINED_THREADS / 32 - 1, &p, &claim);
    for (i32 i = thread; i <= p.segments; i += CHAINED_THREADS)
        CONTROL->segments[i] = (u32)p.offsets[i] * MOST_EXPERTS + (u32)p.expert_of_segment[i] % MOST_EXPERTS;
    __syncthreads();
    if (warp < CONSUMER_WARPS) {
        TAKE_REGISTERS(TILE_M > 128 ? 232 : 216);
        consume(&p, warp / 4);
    } else {
        GIVE_UP_REGISTERS(TILE_M > 128 ? 40 : 72);
        if (warp < CONSUMER_WARPS + GATHERERS)
            gather(&p, thread - CONSUMER_THREADS);
        else
            load(&p, claim);
    }
}
