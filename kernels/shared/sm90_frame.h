/* Threads, registers and shared memory of an SM90 or SM100 kernel, for planner, launcher and kernel alike. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

// clang-format off
WM_SPEC(wm_pipeline_spec, WM_TILED_FIELDS,
        is_swapped,       /* the rows of b lie on wgmma's side of 64 */
        tiles_have_depth, /* each says which part of K it covers */
        uses_tmem,        /* its sums are in SM100's tensor memory */
        gate,             /* ACT_SILU, ... if b has the gates' rows and then the ups', and a tile takes half of each */
        gate_form,        /* GATE_ALONE, ...; but the tile of a GATE_GRADIENT is an ordinary one */
        gathers,          /* GATHERED_A, ...: the operand whose rows, or places in a group of K, an index names */
        b_scale_rows,     /* that share a scale, unless each has its own */
        channel_type,     /* of the scales, if each is for a whole row of b */
        strip_parts,      /* blocks of scales in a strip: 1, 2 or 4 */
        idle_quarters,    /* at the end of each strip, which a short tap leaves neither loaded nor multiplied */
        index_is_settled, /* the previous kernel wrote neither the index nor b, and has outlived whatever did */
        staging);         /* chunks of shared memory that each warp sends results through; 0 to store them directly */
// clang-format on

enum { GATHERED_NONE, GATHERED_A, GATHERED_B };

enum {
    MAX_STAGES = 16,
    QUEUE_SLOTS = 8,
    /* Shared memory starts with the barriers, the tile queue and the scales. Then come the staging and the ring. */
    FULL_AT = 0,
    EMPTY_AT = FULL_AT + MAX_STAGES * 8,
    QUEUE_FULL_AT = EMPTY_AT + MAX_STAGES * 8,
    QUEUE_EMPTY_AT = QUEUE_FULL_AT + QUEUE_SLOTS * 8,
    QUEUE_AT = QUEUE_EMPTY_AT + QUEUE_SLOTS * 8,
    QUEUE_DEPTHS_AT = QUEUE_AT + QUEUE_SLOTS * 16, /* only in the kernels whose tiles differ in depth */
    CHANNELS_AT = QUEUE_DEPTHS_AT,                 /* or else two barriers, and two tiles' scales of channels */
    /* The broad kernel then has a barrier for when a tile's loads near their end, and a pair's two claimed tiles. */
    NEAR_END_AT = QUEUE_DEPTHS_AT + QUEUE_SLOTS * 16,
    CLAIMED_AT = NEAR_END_AT + 16,
    ROW_FACTORS_AT =
        CLAIMED_AT + 16, /* if it takes a gate's gradient; or for INT8, each consumer's scales of columns */
    /* The SM100 kernels then have two of each of these barriers, and the address of their tensor memory. */
    SUMS_FULL_AT = QUEUE_DEPTHS_AT + QUEUE_SLOTS * 16,
    SUMS_EMPTY_AT = SUMS_FULL_AT + 16,
    WIDENED_FULL_AT = SUMS_EMPTY_AT + 16,
    WIDENED_EMPTY_AT = WIDENED_FULL_AT + 16,
    TMEM_ADDRESS_AT = WIDENED_EMPTY_AT + 16,
    TMEM_COLUMNS = 512,
    CLAIM_STRIPS = 4, /* that are still to be loaded when the next tile is claimed */
    WIDEST_PIECE = 192,
    MOST_GATHERED_ROWS = 2 * SLAB_ROWS,
    FEEDER_WARPS = 4, /* the quantisers, or the copiers */
    /* In a layer's clusters: the claimed tiles and two barriers, just before the scales; and one warp's peaks. */
    TOLD_BYTES = QUEUE_SLOTS * 8 + 16,
    PEAKS_BYTES = 32 * 8,
};

typedef struct {
    i32 consumers; /* warpgroups that multiply */
    i32 pieces;    /* results of one wgmma that each may own in a tile */
    i32 is_wide;   /* 1 if a second piece lies beside the first, not below it */
    i32 wgmma_n;   /* width of one wgmma */
    i32 threads;   /* consumers, then a warpgroup that loads, then one that quantises or copies if needed */
    i32 resident;  /* blocks that fit one SM's registers */
    i32 entry_registers, consumer_registers, loader_registers; /* the last two are 0 if none change hands */
    i32 b_boxes;       /* one after another in a stage: 2 where b's elements are twice as large as a's */
    i32 strip_depth;   /* a stage's share of K */
    i32 defers_stores; /* 1 if a broad consumer stores a tile's results while it multiplies the next */
    i32 a_bytes, stage_bytes;
    i32 scales_at;
    i32 scale_cols;               /* columns of the tile that are sure to share one scale of b */
    i32 a_scales_at, scale_bytes; /* one stage's scales: for each part, those of b, then those of a */
    i32 chunk_cols, chunk_bytes;  /* a warp stages its 16 rows in chunks this wide */
    i32 staging_bytes;
    i32 sums_pitch;                 /* floats between rows of a split tile's sums, padded against bank conflicts */
    i32 square;                     /* a transposed operand comes in boxes of a strip by this many rows */
    i32 accumulators, tmem_columns; /* on SM100: the tiles whose sums tensor memory holds, and what is allocated */
} wm_sm90_frame;

/* Gives as many blocks as possible room on one SM, so that the next kernel can start beside this one. */
WM_CONSTEXPR wm_sm90_frame wm_share_registers(wm_sm90_frame s, i32 needed, i32 most_resident, bool copies) {
    const i32 loaders = s.threads / 128 - s.consumers;
    for (s.resident = most_resident; s.resident >= 1; s.resident--) {
        s.entry_registers = wm_min(248, 65536 / (s.resident * s.threads) / 8 * 8);
        if (s.entry_registers >= needed)
            return s;
        if (s.entry_registers < s.wgmma_n / 2 + 26)
            continue; /* ptxas holds a single instruction to the count at entry. */
        const i32 pool = s.entry_registers * (s.consumers + loaders);
        /* Copiers hold many loads in registers. Other loaders need few. */
        for (i32 kept = copies ? 96 : 40; (copies || loaders == 1) && s.resident <= 2 && kept >= (copies ? 72 : 32);
             kept -= 8) {
            const i32 spare = wm_min(248, (pool - loaders * kept) / s.consumers / 8 * 8);
            if (spare >= needed) {
                s.loader_registers = kept;
                s.consumer_registers = spare;
                return s;
            }
        }
    }
    return s; /* resident == 0: the tile is too large */
}

/* Sums, one wgmma's results if they are promoted, and what ptxas was seen to need beside them. */
WM_CONSTEXPR i32 wm_consumer_registers(wm_pipeline_spec spec, wm_sm90_frame s) {
    const i32 sums = s.wgmma_n / 2;
    const bool is_plain =
        (spec.staging || spec.gate) && !spec.c_type && !spec.bias_type &&
        (!spec.b_scale_per_row || (wm_groups_k(spec.layout) && !spec.tiles_have_depth && s.consumers == 3)) &&
        spec.activation <= ACT_LEAKY_RELU;
    const i32 other = is_plain || spec.splits_k ? 32 : 56;
    if (spec.is_swapped)
        return (1 + spec.strip_parts) * sums + sums / 2 + 36; /* It also holds the scales of a. */
    if (spec.layout == LAYOUT_K_SHARES)
        return sums + 72; /* It also holds a strip of a, widened. */
    if (wm_is_fp8(spec.b_type))
        return (s.pieces + 1) * sums + other;
    const bool is_tight = sums > 96 || (spec.pass == PASS_DGRAD && spec.has_alpha && s.consumers == 3 && sums == 64);
    const bool has_long_formula =
        !spec.splits_k && ((spec.pass && !spec.aligned_results && spec.c_type && spec.bias_type) ||
                           (spec.activation > ACT_LEAKY_RELU && !spec.staging && !spec.gate && is_tight));
    return sums + s.defers_stores * sums / 2 + other + (has_long_formula ? 16 : 0) +
           (spec.scaling == SCALING_ROWS && !spec.splits_k ? 8 : 0) +
           (spec.gate_form == GATE_GRADIENT && sums <= 64 ? 32 : 0);
}

/* Whether its workers claim their tiles, if they are given a counter. */
WM_CONSTEXPR bool wm_may_claim(wm_pipeline_spec s) {
    return s.tiles_have_depth && !s.uses_tmem && (s.layout == LAYOUT_DENSE || s.layout == LAYOUT_BATCH) && !s.pass &&
           !s.splits_k && !s.streams && !s.b_by_threads && s.tile_m >= SLAB_ROWS;
}

/* The same for the FP8 tiles of a layer. In BF16 that gained nothing. */
WM_CONSTEXPR bool wm_may_claim_in_layer(wm_pipeline_spec s) {
    return s.layout == LAYOUT_OFFSETS && (s.gate || s.index_is_settled) && !s.tiles_have_depth && !s.uses_tmem;
}

/* A scale of gated rows in FP8 covers 128 gates and their ups. So many blocks of a cluster hold those together. */
WM_CONSTEXPR i32 wm_gating_blocks(wm_pipeline_spec spec) {
    return spec.gate && !spec.tiles_have_depth ? 2 * SCALE_BLOCK / spec.tile_n : 1;
}

/* The same, counting a pair as one. A worker of the schedule has so many tiles side by side. */
WM_CONSTEXPR i32 wm_tiles_abreast(wm_pipeline_spec spec) { return spec.pair ? 1 : wm_gating_blocks(spec); }

WM_CONSTEXPR wm_tiling wm_pipeline_tiling(wm_pipeline_spec spec) {
    spec.tile_n *= wm_tiles_abreast(spec);
    return WM_TILING_OF(spec);
}

/* Whether the last box of a transposed operand is only as wide as the vectors that are left. TMA keeps its lines as far
 * apart as the swizzle's, and what it leaves in them reaches no result that is stored. */
WM_CONSTEXPR bool wm_narrows_boxes(wm_pipeline_spec s) {
    return wm_is_dense(s.layout) && !s.uses_tmem && s.pass != PASS_DGRAD;
}

/* A stage holds a line of a. Beside the prenorm GEMM's TF32, that is two of b. */
WM_CONSTEXPR i32 wm_b_boxes_of(wm_pipeline_spec spec) { return spec.layout == LAYOUT_K_SHARES ? 2 : 1; }
WM_CONSTEXPR i32 wm_strip_depth_of(wm_pipeline_spec spec) {
    return wm_b_boxes_of(spec) * LINE_BYTES / wm_type_bytes(spec.b_type);
}

/* One warpgroup stores results, in pieces of wgmma_n columns. Then come warps that load, issue products and schedule,
 * and two that load scales. */
WM_CONSTEXPR wm_sm90_frame wm_tmem_frame_of(wm_pipeline_spec spec) {
    const bool has_scales = spec.scaling == SCALING_BLOCKS;
    const i32 power_of_two_in_n = spec.tile_n & -spec.tile_n, scaled_cols = wm_round_up(spec.tile_n, 128);
    wm_sm90_frame s = {.consumers = 1,
                       .pieces = 1,
                       .wgmma_n = wm_min(64, power_of_two_in_n),
                       .threads = 32 * (has_scales ? 9 : 7),
                       .resident = 1};
    s.b_boxes = wm_b_boxes_of(spec);
    s.strip_depth = wm_strip_depth_of(spec);
    s.a_bytes = spec.tile_m * LINE_BYTES;
    s.stage_bytes = s.a_bytes + s.b_boxes * spec.tile_n * LINE_BYTES;
    s.scales_at = wm_round_up(TMEM_ADDRESS_AT + 4, 128);
    s.scale_cols = 1;
    s.a_scales_at = scaled_cols * 4;
    s.scale_bytes = has_scales ? s.a_scales_at + spec.tile_m * 4 : 0;
    s.chunk_cols = s.wgmma_n;
    s.chunk_bytes = 16 * s.chunk_cols * 2;
    s.staging_bytes = 4 * spec.staging * s.chunk_bytes;
    s.square = wm_min(LINE_BYTES, power_of_two_in_n);
    /* After the sums come a column for each 32 scales, or two strips of a as TF32. */
    const i32 other_columns = has_scales ? (spec.tile_m + scaled_cols) / 32 : 2 * s.strip_depth;
    s.accumulators = 2 * spec.tile_n + other_columns <= TMEM_COLUMNS ? 2 : 1;
    for (s.tmem_columns = 32; s.tmem_columns < s.accumulators * spec.tile_n + other_columns;)
        s.tmem_columns *= 2;
    return s;
}

WM_CONSTEXPR wm_sm90_frame wm_sm90_frame_of(wm_pipeline_spec spec) {
    if (spec.uses_tmem)
        return wm_tmem_frame_of(spec);
    const bool is_skinny = spec.is_swapped, is_broad = spec.tiles_have_depth;
    const bool copies = spec.a_by_threads || spec.b_by_threads, has_scales = spec.scaling == SCALING_BLOCKS;
    const i32 slabs = wm_ceil_div(is_skinny ? spec.tile_n : spec.tile_m, SLAB_ROWS);
    const i32 power_of_two_in_n = spec.tile_n & -spec.tile_n;
    wm_sm90_frame s = {.consumers = slabs == 4 ? 2 : slabs,
                       .is_wide = !is_skinny && !is_broad && spec.tile_n > WIDEST_PIECE};
    s.pieces = slabs == 4 || s.is_wide ? 2 : 1;
    s.wgmma_n = is_skinny ? spec.tile_m : spec.tile_n >> s.is_wide;
    s.threads = 128 * (s.consumers + (copies || (has_scales && spec.a_type == TYPE_BF16) ? 2 : 1));
    s.square = 64;
    s.b_boxes = wm_b_boxes_of(spec);
    s.strip_depth = wm_strip_depth_of(spec);
    s.defers_stores = is_broad && (spec.staging || spec.gate) && !wm_is_fp8(spec.b_type) && !copies && s.consumers <= 2;
    s.a_bytes = spec.tile_m * LINE_BYTES;
    s.stage_bytes = s.a_bytes + s.b_boxes * wm_round_up(spec.tile_n, spec.b_transposed ? s.square : 1) * LINE_BYTES;
    s.scales_at = is_broad || wm_groups_k(spec.layout)
                      ? ROW_FACTORS_AT + (spec.gate_form == GATE_GRADIENT ? spec.tile_m * 4 : 0)
                      : CHANNELS_AT + (spec.channel_type ? 16 + 2 * spec.tile_n * 4 : 0);
    if (spec.scaling == SCALING_ROWS && !spec.splits_k)
        s.scales_at += s.consumers * spec.tile_n * 4;
    const bool shares_gate = wm_gating_blocks(spec) > 1;
    s.scales_at += shares_gate || (spec.pair && wm_may_claim_in_layer(spec)) ? TOLD_BYTES : 0;
    s.scale_cols = spec.b_scale_per_row ? 1 : wm_min(spec.b_scale_rows, power_of_two_in_n >> shares_gate);
    s.a_scales_at = wm_round_up(spec.tile_n / s.scale_cols * 4, 16);
    s.scale_bytes = has_scales ? spec.strip_parts * (s.a_scales_at + spec.tile_m * 4) : 0;
    s.chunk_cols = power_of_two_in_n >= 32 ? wm_min(64, power_of_two_in_n) : spec.tile_n;
    s.chunk_bytes = 16 * s.chunk_cols * 2;
    s.staging_bytes = s.consumers * 4 * spec.staging * s.chunk_bytes;
    if (shares_gate) /* Two buffers for what others send. */
        s.staging_bytes = 2 * (is_skinny ? spec.tile_m * spec.tile_n * 2 : s.consumers * 4 * PEAKS_BYTES);
    s.sums_pitch = spec.tile_n + (is_skinny ? 4 : 8);
    const i32 most_resident = copies ? 1 : is_skinny || (is_broad && slabs == 1) ? 1024 / s.threads : 2;
    return wm_share_registers(s, wm_consumer_registers(spec, s), most_resident, copies);
}

/* Where the staging starts. The 128-byte swizzle repeats every 1024 bytes of address. */
WM_CONSTEXPR i32 wm_sm90_data_at(const wm_sm90_frame *s, i32 stages) {
    return wm_round_up(s->scales_at + stages * s->scale_bytes, 1024);
}

WM_CONSTEXPR i32 wm_sm90_shared_bytes(wm_pipeline_spec spec, i32 stages) {
    const wm_sm90_frame s = wm_sm90_frame_of(spec);
    const i32 sums_bytes = spec.splits_k ? spec.tile_m * s.sums_pitch * 4 : 0;
    return wm_sm90_data_at(&s, stages) + wm_max(s.staging_bytes + stages * s.stage_bytes, sums_bytes);
}
