/* The role that walks the schedule and queues tiles for all the others. Then it fills the gaps between them. */
#pragma once
#include "parts/claims.h"
#include "parts/early_padding.h"
#include "ptx/copy.h"
#include "ptx/tensor_map.h"

/* For all the roles that will get the tile. The wait is for the fences, which TMA carries out in its own time. */
WM_INLINE void acquire_maps(const wm_mapped_entry *problem) {
    if (elect_one()) {
        WM_UNROLL
        for (i32 i = 0; i < LISTED_MAPS; i++)
            map_acquire(&problem->maps[i]);
        tma_commit_stores();
        WAIT_FOR_TMA_STORES(0);
        WM_UNROLL
        for (i32 i = 0; i < LISTED_MAPS; i++)
            tma_prefetch_map(&problem->maps[i]);
    }
    __syncwarp();
}

WM_INLINE void schedule_tiles(const block *b) {
    constexpr wm_tiling TILING = wm_pipeline_tiling(SPEC);
    const wm_schedule *schedule = &b->p->gemm.schedule;
    /* A schedule that reads nothing of the previous kernel's can be ready before that ends. */
    if (!STARTS_EARLY)
        wait_for_previous_kernel();
    wm_walk walk = wm_start_walk(schedule, cluster_index(), b->rank);
    wm_filler filler = {blockIdx.x, gridDim.x};
    u32 due = (u32)walk.worker; /* the next tile's number among all, as walk.next counts from some group */
    for (u32 turn = 0; may_have_tile(turn); turn++, due += (u32)schedule->workers) {
        const bool fills = fills_early(&b->p->gemm, filler);
        const i32 id = fills ? look_at_next_rows(schedule, TILING, filler) : 0;
        wm_tile tile = {}; /* Left undefined, it would be carried round the loop in registers. */
        if (MAY_CLAIM && turn && b->p->counter_key)
            walk.next = claim_tile(b, turn);
        if (MAY_CLAIM_IN_LAYER && b->p->tile_counter && turn >= DEALT_IN_LAYER) {
            const u32 further = claim_tile(b, turn) - due;
            walk.next += further, due += further;
        }
        if (!wm_next_tile(schedule, TILING, &walk, &tile))
            tile = {};
        tile.col += TILING.tile_n > TILE_N ? b->rank * TILE_N : 0;
        wm_fit_to_phase(&b->p->gemm.conv, SPEC.pass, &tile);
        if (TILES_HAVE_DEPTH && SPLITS_K)
            wm_take_depth(&tile, (u32)b->rank, wm_divisor_of((u32)b->p->gemm.split), STRIP_DEPTH);
        if (LISTS_MAPS && tile.readers)
            acquire_maps(listed_problem(b, tile));
        queue_put(b, turn, tile);
        if (!tile.readers)
            break;
        if (fills)
            fill_next_rows(&b->p->gemm, &filler, id);
    }
    /* A layer's own segments, and its gated rows, are read only where they are valid. */
    if (IS_GATED || (SPEC.index_is_settled && LAYOUT != LAYOUT_MASKED) || wm_is_dense(LAYOUT))
        return;
    if (STARTS_EARLY)
        wait_for_previous_kernel();
    wm_fill_gaps(&b->p->gemm, TILING, SPLITS_K || walk.groups.has_fault, filler);
}
