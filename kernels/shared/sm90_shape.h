/* Threads, registers and shared memory of an SM90 kernel. The planner, the launcher and the kernel all ask here. */
#pragma once
#include "shared/numbers.h"
#include "shared/schedule.h"
#include "shared/spec.h"

enum {
    MAX_STAGES = 16,
    QUEUE_SLOTS = 8,
    /* Shared memory starts with the barriers, the tile queue and the scales. Then come the staging and the ring. */
    FULL_AT = 0,
    EMPTY_AT = FULL_AT + MAX_STAGES * 8,
    QUEUE_FULL_AT = EMPTY_AT + MAX_STAGES * 8,
    QUEUE_EMPTY_AT = QUEUE_FULL_AT + QUEUE_SLOTS * 8,
    QUEUE_AT = QUEUE_EMPTY_AT + QUEUE_SLOTS * 8,
    SCALES_AT = QUEUE_AT + QUEUE_SLOTS * 16,
    WIDEST_PIECE = 192,
    QUANTIZER_WARPS = 4,
};

typedef struct {
    i32 consumers; /* warpgroups that multiply */
    i32 pieces;    /* results of one wgmma that each may own in a tile */
    i32 is_wide;   /* 1 if a second piece lies beside the first, not below it */
    i32 wgmma_n;   /* width of one wgmma */
    i32 threads;   /* consumers, then a warpgroup that loads, then one that quantises if a is BF16 */
    i32 resident;  /* blocks that fit one SM's registers */
    i32 entry_registers, consumer_registers, loader_registers; /* the last two are 0 if none change hands */
    i32 a_bytes, stage_bytes;
    i32 scale_cols;               /* columns of the tile that are sure to share one scale of b */
    i32 a_scales_at, scale_bytes; /* one stage's scales: those of b, then those of a */
    i32 chunk_cols, chunk_bytes;  /* a warp stages its 16 rows in chunks this wide */
    i32 staging_bytes;
    i32 sums_pitch; /* floats between rows of a split tile's sums, padded against bank conflicts */
} wm_sm90_shape;

/* Gives as many blocks as possible room on one SM, so that the next kernel can start beside this one. */
WM_CONSTEXPR wm_sm90_shape wm_share_registers(wm_sm90_shape s, i32 needed, i32 most_resident) {
    const i32 loaders = s.threads / 128 - s.consumers;
    for (s.resident = most_resident; s.resident >= 1; s.resident--) {
        s.entry_registers = wm_min(248, 65536 / (s.resident * s.threads) / 8 * 8);
        if (s.entry_registers >= needed)
            return s;
        const i32 spare = (s.entry_registers * (s.consumers + 1) - 40) / s.consumers / 8 * 8;
        const i32 spare_if_tight = (s.entry_registers * (s.consumers + 1) - 32) / s.consumers / 8 * 8;
        if (loaders == 1 && s.resident <= 2 && spare_if_tight >= needed) {
            s.loader_registers = spare >= needed ? 40 : 32;
            s.consumer_registers = spare >= needed ? spare : spare_if_tight;
            return s;
        }
    }
    return s; /* resident == 0: the tile is too large */
}

WM_CONSTEXPR wm_sm90_shape wm_sm90_shape_of(wm_spec spec) {
    const bool is_tall = spec.kernel == KERNEL_TALL;
    const i32 slabs = (is_tall ? spec.tile_m : spec.tile_n) / SLAB_ROWS;
    const i32 power_of_two_in_n = spec.tile_n & -spec.tile_n;
    wm_sm90_shape s = {.consumers = slabs == 4 ? 2 : slabs, .is_wide = is_tall && spec.tile_n > WIDEST_PIECE};
    s.pieces = slabs == 4 || s.is_wide ? 2 : 1;
    s.wgmma_n = is_tall ? spec.tile_n >> s.is_wide : spec.tile_m;
    s.threads = 128 * (s.consumers + (spec.a_type == TYPE_BF16 ? 2 : 1));
    s.a_bytes = spec.tile_m * SCALE_BLOCK;
    s.stage_bytes = s.a_bytes + spec.tile_n * SCALE_BLOCK;
    s.scale_cols = spec.b_scale_per_row ? 1 : wm_min(SCALE_BLOCK, power_of_two_in_n);
    s.a_scales_at = wm_round_up(spec.tile_n / s.scale_cols * 4, 16);
    s.scale_bytes = s.a_scales_at + spec.tile_m * 4;
    s.chunk_cols = power_of_two_in_n >= 32 ? wm_min(64, power_of_two_in_n) : spec.tile_n;
    s.chunk_bytes = 16 * s.chunk_cols * 2;
    s.staging_bytes = s.consumers * 4 * spec.staging * s.chunk_bytes;
    s.sums_pitch = spec.tile_n + (is_tall ? 8 : 4);

    /* Sums, one wgmma's results, the skinny kernel's token scales, and what ptxas was seen to need beside them. */
    const bool is_plain = spec.staging && !spec.c_type && !spec.bias_type && !spec.b_scale_per_row;
    const i32 other = !is_tall ? s.wgmma_n / 4 + 36 : is_plain || spec.splits_k ? 32 : 56;
    return wm_share_registers(s, (s.pieces + 1) * s.wgmma_n / 2 + other, is_tall ? 2 : 1024 / s.threads);
}

/* Where the staging starts. The 128-byte swizzle repeats every 1024 bytes of address. */
WM_CONSTEXPR i32 wm_sm90_data_at(const wm_sm90_shape *s, i32 stages) {
    return wm_round_up(SCALES_AT + stages * s->scale_bytes, 1024);
}

WM_CONSTEXPR i32 wm_sm90_shared_bytes(wm_spec spec, i32 stages) {
    const wm_sm90_shape s = wm_sm90_shape_of(spec);
    const i32 sums_bytes = spec.splits_k ? spec.tile_m * s.sums_pitch * 4 : 0;
    return wm_sm90_data_at(&s, stages) + wm_max(s.staging_bytes + stages * s.stage_bytes, sums_bytes);
}

WM_CONSTEXPR wm_tiling wm_tiling_of(wm_spec spec) {
    const wm_tiling tiling = {spec.layout, spec.tile_m, spec.tile_n, spec.index_type == TYPE_INT64, spec.pair};
    return tiling;
}

/* Whether boxes of a start on multiples of their height, so that only one size of box can be cut short by its end. */
WM_CONSTEXPR bool wm_boxes_are_aligned(i32 layout) { return layout == LAYOUT_DENSE || layout == LAYOUT_MASKED; }
