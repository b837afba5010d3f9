/* Either GEMM of a layer with few tokens. It sorts the slots itself, takes their rows from where they lie, and if it is
 * the first, gates its results. Adding a token's results in the second was never faster than the combine kernel.
 *
 * It is bound by reading the weights, which lie on mma's side of 16. 8-bit ones are widened, and nothing is quantised.
 * Each consumer warp has one piece of a stage. Where a stage has several strips, their warps add up at a tile's end. */
#include "moe/routed_loaders.h"

enum { SUMS = TILE_M / 2 };

/* Sum i is for this row of the segment, and for row lane / 4 of the piece in half i / 2 % 2. */
WM_INLINE i32 row_of_sum(i32 i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

WM_INLINE u32 piece_of(const block *b, const cursor *c, i32 warp) { return weights_of(b, c) + warp * 8 * LINE_BYTES; }

/* Two units of each half: the first half's, the second's, and the same again. */
WM_INLINE uint4 read_weights(const block *b, const cursor *c, i32 quarter) {
    const i32 lane = lane_index();
    return shared_load_matrices(piece_of(b, c, b->warp) + lane / 8 % 2 * (STAGE_BYTES / 2) +
                                    unit_offset(lane % 8, 2 * quarter + lane / 16),
                                false);
}

/* Half a line of eight rows. Rows that the stage has no room for read on, and their sums are never used. */
WM_INLINE uint4 read_rows(const block *b, const cursor *c, i32 first_row, i32 half_line) {
    const i32 lane = lane_index();
    return shared_load_matrices(line_of(b, c, b->warp / PIECES_DOWN * LINES + half_line / 2) +
                                    unit_offset(first_row + lane % 8, half_line % 2 * 4 + lane / 8),
                                false);
}

WM_INLINE void multiply_plain(const block *b, const cursor *c, float *sums) {
    WM_UNROLL
    for (i32 half_line = 0; half_line < 2; half_line++) {
        const uint4 v = read_weights(b, c, 2 * half_line), w = read_weights(b, c, 2 * half_line + 1);
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i += 4) {
            const uint4 rows = read_rows(b, c, i * 2, half_line);
            mma(PRODUCT_TYPE, sums + i, {v.x, v.z}, {v.y, v.w}, {rows.x, rows.y});
            mma(PRODUCT_TYPE, sums + i, {w.x, w.z}, {w.y, w.w}, {rows.z, rows.w});
        }
    }
}

/* With only eight rows, two chains of products hide each other's latency. */
WM_INLINE void multiply_scaled(const block *b, const cursor *c, i32 part, float *sums) {
    enum { CHAINS = SUMS == 4 && STRIP_PARTS == 1 ? 2 : 1, EACH = SPEC.b_scale_per_row ? 8 : 1 };
    float products[CHAINS][SUMS] = {};
    WM_UNROLL
    for (i32 step = 0; step < 4 / STRIP_PARTS; step++) {
        const i32 quarter = part * (4 / STRIP_PARTS) + step;
        const uint4 v = read_weights(b, c, quarter);
        const uint2 wide[] = {widen_bytes(v.x, SPEC.b_type), widen_bytes(v.y, SPEC.b_type),
                              widen_bytes(v.z, SPEC.b_type), widen_bytes(v.w, SPEC.b_type)};
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i += 4) {
            const uint4 rows = read_rows(b, c, i * 2, quarter);
            mma(PRODUCT_TYPE, products[0] + i, wide[0], wide[1], {rows.x, rows.y});
            mma(PRODUCT_TYPE, products[CHAINS - 1] + i, wide[2], wide[3], {rows.z, rows.w});
        }
    }
    const u32 own = b_scales_of(b, c) + (part * SCALES + b->warp * 2 * EACH + lane_index() / 4 % EACH) * 4;
    const float of_b[] = {wm_float(shared_load(own)), wm_float(shared_load(own + EACH * 4))};
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 4) {
        const uint2 of_a = shared_load_2(a_scales_of(b, c) + (b->warp / PIECES_DOWN * TILE_M + row_of_sum(i)) * 4);
        WM_UNROLL
        for (i32 j = i; j < i + 4; j++) {
            const float product = CHAINS == 2 ? products[0][j] + products[CHAINS - 1][j] : products[0][j];
            sums[j] = fmaf(product * of_b[j / 2 % 2], wm_float(j % 2 ? of_a.y : of_a.x), sums[j]);
        }
    }
}

/* The warps of later strips leave their sums where their pieces were, and the stage is held until those are read. */
WM_INLINE void add_strips(const block *b, const cursor *c, float *sums) {
    const bool adds = b->warp < PIECES_DOWN;
    WM_UNROLL
    for (i32 i = 0; i < SUMS && !adds; i += 4)
        shared_store_4(piece_of(b, c, b->warp) + i * 128 + lane_index() * 16,
                       make_uint4(wm_bits(sums[i]), wm_bits(sums[i + 1]), wm_bits(sums[i + 2]), wm_bits(sums[i + 3])));
    named_barrier_sync(SUMS_BARRIER + b->warp % PIECES_DOWN, STRIPS * 32);
    if (!adds)
        return;
    WM_UNROLL
    for (i32 strip = 1; strip < STRIPS; strip++) {
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i += 4) {
            const uint4 v = shared_load_4(piece_of(b, c, b->warp + strip * PIECES_DOWN) + i * 128 + lane_index() * 16);
            sums[i] += wm_float(v.x), sums[i + 1] += wm_float(v.y);
            sums[i + 2] += wm_float(v.z), sums[i + 3] += wm_float(v.w);
        }
    }
}

WM_INLINE i32 own_row(const block *b, i32 first_row) { return first_row + b->warp * 8 + lane_index() / 4; }

WM_INLINE void store_slots(const block *b, const cursor *c, const float *sums, const float *bias) {
    const wm_slot_segment s = TABLE(b, wm_slot_segment, segments)[c->segment];
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += i % 2 ? 3 : 1) {
        const i32 slot = slot_in(b, s, row_of_sum(i));
        if (slot < 0)
            continue;
        const float weight = SPEC.weighs_input ? weight_of_slot(b->p, &b->slots, (u32)slot) : 1;
        store_pair(b->p, slot, own_row(b, c->first_row), fmaf(weight, sums[i], bias[0]),
                   fmaf(weight, sums[i + 2], bias[1]));
    }
}

WM_INLINE bool has_results(const block *b, i32 first_row) {
    return b->warp < PIECES_DOWN && own_row(b, first_row) < b->p->half_rows;
}

WM_INLINE void read_bias(const block *b, const cursor *c, float *bias) {
    const i32 expert = TABLE(b, wm_slot_segment, segments)[c->segment].expert;
    WM_UNROLL
    for (i32 half = 0; half < 2; half++)
        bias[half] = bias_of_row(b->p, expert, half, own_row(b, c->first_row));
}

WM_INLINE void consume(const block *b) {
    enum { UNROLLED_PARTS = TILE_M == 8 ? STRIP_PARTS : 1 };
    float sums[SUMS] = {}, bias[2] = {};
    if (IS_SECOND) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    }
    WM_ROLLED
    for (cursor c = first_stage(b); has_work(b, &c); advance(b, &c)) {
        if (SPEC.row_bias_type && c.strip == 0 && has_results(b, c.first_row))
            read_bias(b, &c, bias);
        barrier_wait(full_barrier(b, c.stage), c.parity);
        if (STRIPS == 1 || c.strip + b->warp / PIECES_DOWN < b->p->strips) {
#pragma unroll UNROLLED_PARTS
            for (i32 part = 0; part < STRIP_PARTS; part++)
                IS_SCALED ? multiply_scaled(b, &c, part, sums) : multiply_plain(b, &c, sums);
        }
        if (STRIPS > 1 && ends_tile(b, &c))
            add_strips(b, &c, sums);
        shared_fence_for_async(); /* Every lane has read the stage before TMA fills it again. */
        __syncwarp();
        barrier_arrive_if(empty_barrier(b, c.stage), lane_index() == 0);
        if (!ends_tile(b, &c))
            continue;
        if (has_results(b, c.first_row))
            store_slots(b, &c, sums, bias);
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i++)
            sums[i] = 0;
    }
}

/* The first GEMM lets the second start only after its own wait, so the second may read the routing at once. */
extern "C" __global__ void __launch_bounds__(ROUTED_THREADS, 2)
    warpmill_kernel(const __grid_constant__ wm_routed_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    block b = {&p, shared_memory, (u32)__cvta_generic_to_shared(shared_memory), uniform((i32)threadIdx.x / 32),
               0,  p.slots};
    if (b.warp < p.stages && elect_one()) {
        barrier_init(full_barrier(&b, b.warp), 2);
        barrier_init(empty_barrier(&b, b.warp), CONSUMERS);
        barrier_publish();
        if (b.warp < 2)
            tma_prefetch_map(&p.maps[b.warp]);
    }
    if (!IS_SECOND) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    }
    sort_slots(&b);
    if (b.warp < CONSUMERS)
        consume(&b);
    else if (b.warp < LOADER)
        feed(&b, b.warp - CONSUMERS);
    else if (elect_one())
        load_weights(&b);
}
