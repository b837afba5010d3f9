/* What brings the slim kernel's operands to shared memory. Strips past K arrive as zeros. */
#pragma once
#include "gemm/slim_block.h"
#include "parts/quantized_lines.h"
#include "ptx/copy.h"

/* The bytes may land before they are expected, as the phase stays open until then. */
WM_INLINE void load_stage(const block *b, ring r, i32 strip) {
    const u32 full = full_barrier(b, r.stage);
    tma_load_strips(lines_of_b(b, r), full, &b->p->b_map, 0, b->tile.col, strip);
    if (!QUANTIZES_A)
        tma_load_shared_strips(stage_at(b, r), full, &b->p->a_map, b->tile.row, strip);
    barrier_expect(full, wm_slim_stage_bytes(SPEC, b->p->rows));
}

/* The loader's warp starts on the first stage while the consumers initialise the other barriers. */
WM_INLINE void load_operands(const block *b) {
    if (elect_one()) {
        barrier_init(full_barrier(b, 0), 1);
        barrier_publish();
        wait_for_previous_kernel();
        load_stage(b, {0, 0}, b->first);
    }
    __syncwarp();
    named_barrier_arrive(SCALES_BARRIER, THREADS);
    named_barrier_sync(READY_BARRIER, THREADS);
    if (SPLITS_K)
        cluster_arrive();
    if (elect_one()) {
        ring r = {0, 0};
        WM_ROLLED
        for (i32 strip = b->first + STRIPS; strip < b->first + b->p->strips; strip += STRIPS) {
            r = stages_on(b, r, 1);
            barrier_wait(empty_barrier(b, r.stage), r.parity ^ 1);
            load_stage(b, r, strip);
        }
    }
    __syncwarp();
    if (SPLITS_K)
        cluster_wait();
}

/* Keeps memory busy while the previous kernel ends, whose writes go through L2 too. */
WM_INLINE void prefetch_weights(const block *b) {
    WM_ROLLED
    for (i32 strip = 0; strip < b->p->prefetch_strips; strip += STRIPS)
        tma_prefetch_strips(&b->p->b_map, b->tile.col, b->first + strip);
}

/* Four lanes take each row of each strip. Those with none left repeat the last. */
WM_INLINE void quantize_all(const block *b) {
    enum { STEP = CONSUMERS / 4, AT_ONCE = 2 };
    const wm_slim_params *p = b->p;
    const wm_divisor rows = wm_divisor_of(b->tile.rows);
    const u32 count = rows.value * p->strips;
    WM_ROLLED
    for (u32 first = (b->team * 4 + b->warp) * 8; first < count; first += AT_ONCE * STEP) {
        row_share shares[AT_ONCE];
        i32 strip[AT_ONCE], row[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++) {
            const u32 number = min(first + i * STEP + lane_index() / 4, count - 1);
            strip[i] = (i32)wm_divide(number, rows);
            row[i] = (i32)(number - strip[i] * rows.value);
            shares[i] = load_row_share(&p->gemm, b->tile, row[i], b->first + strip[i]);
        }
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++)
            if (first + i * STEP < count)
                store_row_share(&p->gemm, quantized_lines(b, strip[i]), scales_of_a(b, strip[i]), row[i], &shares[i], 0,
                                1);
    }
    shared_fence_for_async(); /* wgmma reads these ordinary stores. */
}

WM_INLINE const float *scale_in(const block *b, const wm_view *scales, i32 row, i32 strip) {
    return (const float *)scales->data + wm_offset(scales, 0, row, wm_min(b->first + strip, b->p->last_strip));
}

/* Any load that is late waits behind a whole ring of operands, so TMA takes the scales of a where it can. */
WM_INLINE void start_loading_scales(const block *b) {
    const wm_slim_params *p = b->p;
    if (!QUANTIZES_A && p->maps_scales && b->team == 0 && b->warp == 3 && elect_one()) {
        const bool by_rows = p->scale_pitch > 1;
        tma_load(scales_of_a(b, 0), scales_barrier(b), &p->a_scale_map, 0, by_rows ? b->tile.row : b->first,
                 (by_rows ? b->first : b->tile.row) * 2, false);
        barrier_expect(scales_barrier(b), (by_rows ? p->scale_pitch : p->strips) * p->rows * 4);
    }
    WM_ROLLED
    for (u32 i = threadIdx.x; i < (u32)p->strips * B_SCALES; i += CONSUMERS) {
        const u32 row = wm_min(b->tile.col + (i32)(i % B_SCALES) * 8, p->n - 1);
        word_load_if(true, scales_of_b(b, 0) + i * 4,
                     scale_in(b, &p->gemm.b_scale, (i32)(row / SCALE_BLOCK), (i32)(i / B_SCALES)));
    }
    if constexpr (QUANTIZES_A) {
        quantize_all(b);
    } else if (!p->maps_scales) {
        /* A warp takes 8 rows of 4 strips at once. */
        WM_ROLLED
        for (i32 row = lane_index() % 8; row < b->tile.rows; row += 8)
            for (i32 strip = (i32)threadIdx.x / 8; strip < p->strips; strip += CONSUMERS / 8)
                word_load_if(true, scales_of_a(b, strip) + row * 4,
                             scale_in(b, &p->gemm.a_scale, b->tile.row + row, strip));
    }
}

/* Afterwards every barrier has been initialised, too. */
WM_INLINE void wait_for_scales(const block *b) {
    word_loads_finish();
    named_barrier_sync(SCALES_BARRIER, THREADS);
    if (!QUANTIZES_A && b->p->maps_scales)
        barrier_wait(scales_barrier(b), 0);
}
