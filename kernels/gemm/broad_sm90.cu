/* GEMM for every type that the tensor cores take, in every layout. Each consumer multiplies one slab of 64 rows by the
 * tile's whole width. A tile may be lower than a slab: wgmma then reads on into b, for rows that are never stored.
 *
 * INT8, 16-bit types and TF32 add up in the tensor cores, with the next strip always queued behind the running one. FP8
 * is promoted after each strip, as in tall_sm90.cu. */
#include "parts/integer_scales.h"
#include "parts/promotion.h"
#include "parts/split_k.h"
#include "parts/training_epilogues.h"
#include "ptx/wgmma.h"

enum { PROMOTES = wm_is_fp8(SPEC.b_type), DEFERS_STORES = FRAME.defers_stores, PAIRS = SUMS / 2 };
/* The gate needs registers of its own, and so do scales, so a part of the widest tile does not wait. */
enum { GATES_WAITING = SCALES_SUMS && (i32)PAIRS > HELD_WORDS ? (i32)HELD_WORDS - GATED_ROUND_WORDS : HELD_WORDS };
enum { WAITING = SPREADS_ROUNDS ? 0 : !IS_GATED ? PAIRS : DEFERS_STORES ? (i32)GATES_WAITING : 0 };

typedef struct {
    float sums[SUMS];
    u32 pairs[PAIRS]; /* the previous tile's results that are still to be stored, the next ones first */
    i32 stored_cols;  /* of that tile; PIECE_COLS or more once it is done */
    tile_scales scales;
    ring r;
    releaser releases;
    u32 a, b;   /* wgmma addresses in stage 0 of its slab of a, and of b */
    u32 turn;   /* the current tile */
    u32 stores; /* made so far */
} consumer;

/* The registers move down after each round, so that one copy of this code serves them all. */
WM_INLINE void store_next_round(const block *b, consumer *c, u32 turn) {
    [[maybe_unused]] const i32 round = (i32)((u32)c->stored_cols / (4 * ROUND_WORDS));
    if constexpr (SPREADS_ROUNDS)
        store_spread_round(b, turn, round, c->pairs);
    else if constexpr (IS_GATED)
        store_gated_round(b->p, queue_peek(b, turn), b->warp * 16, round, c->pairs);
    else
        store_round(b, queue_peek(b, turn), b->warp * 16, c->stored_cols, c->pairs, &c->stores);
    c->stored_cols += 4 * ROUND_WORDS;
    WM_UNROLL
    for (i32 i = ROUND_WORDS; i < WAITING; i++)
        c->pairs[i - ROUND_WORDS] = c->pairs[i];
}

WM_INLINE void finish_previous_tile(const block *b, consumer *c) {
    if (c->turn == 0)
        return;
    if constexpr (DEFERS_STORES) {
        WM_ROLLED
        while (c->stored_cols < PIECE_COLS)
            store_next_round(b, c, c->turn - 1);
    }
    __syncwarp();
    queue_release(b, c->turn - 1, lane_index() == 0);
}

WM_INLINE u32 wait_for_stage(const block *b, ring r) {
    ring_wait_full(b, r);
    ring_fence();
    return r.stage * (STAGE_BYTES / 16);
}

/* Needs at least one strip. */
WM_INLINE void multiply_in_place(const block *b, consumer *c, i32 strips) {
    ring running = c->r;

    i32 strip = 0;
    WM_ROLLED
    do {
        const u32 stage = wait_for_stage(b, c->r);
        if constexpr (SPEC.idle_quarters)
            wgmma_start_short(c->sums, c->a + stage, c->b + stage, 4 - SPEC.idle_quarters, strip > 0);
        else
            wgmma_start(c->sums, c->a + stage, c->b + stage, strip > 0);
        wgmma_finish_earlier();
        ring_release({c->releases.barriers, c->releases.takes_part && strip > 0}, running);
        running = c->r;
        c->r = ring_next(b, c->r);
        if constexpr (DEFERS_STORES)
            if (c->stored_cols < PIECE_COLS && (!SPREADS_ROUNDS || is_round_due(b, c->stored_cols, strip, strips)))
                store_next_round(b, c, c->turn - 1);
    } while (++strip < strips);
    wgmma_finish(c->sums);
    ring_release(c->releases, running);
}

WM_INLINE void multiply_and_promote(const block *b, consumer *c, i32 first, i32 strips) {
    WM_ROLLED
    for (i32 strip = first; strip < first + strips; strip++, c->r = ring_next(b, c->r)) {
        float scratch[SUMS];
        const u32 stage = wait_for_stage(b, c->r);
        wgmma_start(scratch, c->a + stage, c->b + stage, false);
        const scales s = HAS_SCALES ? read_scales(b, c->r, 0, strip, 0) : scales{};
        wgmma_finish(scratch);
        if constexpr (HAS_SCALES) {
            promote(c->sums, scratch, &s, strip, 0, false);
            __syncwarp(); /* Every lane has read its scales. */
            ring_release(c->releases, c->r);
        } else {
            ring_release(c->releases, c->r);
            WM_UNROLL
            for (i32 i = 0; i < SUMS; i++)
                c->sums[i] += scratch[i];
        }
    }
}

WM_INLINE void multiply_tile(const block *b, consumer *c, wm_tile tile) {
    const strip_range range = strips_of(b, tile);
    const i32 strips = uniform(range.last + 1 - range.first);
    const bool takes_part = uniform(is_in_output(b, tile, b->warp / 4 * SLAB_ROWS, 0) || b->p->keeps_pace);
    if (!PROMOTES && takes_part && strips > 0) {
        multiply_in_place(b, c, strips);
        return;
    }
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i++)
        c->sums[i] = 0;
    if (!takes_part)
        c->r = ring_skip(b, c->releases, c->r, strips);
    else if constexpr (PROMOTES)
        multiply_and_promote(b, c, uniform(range.first), strips);
}

WM_INLINE void store_part(const block *b, wm_tile tile, const float *sums) {
    const place at = place_of(b->warp * 16, 0);
    const i64 first = wm_workspace_offset(WM_TILING_OF(SPEC), tile.slot, at.row, at.col);
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 2) {
        const i32 further = i / 2 % 2 * 8 * TILE_N + i / 4 * 8;
        if (at.row + i / 2 % 2 * 8 >= tile.rows)
            continue;
        if constexpr (wm_sums_in_fp64(SPEC.b_type))
            *(double2 *)((double *)b->p->gemm.workspace + first + further) =
                make_double2((i32)wm_bits(sums[i]), (i32)wm_bits(sums[i + 1]));
        else
            *(float2 *)((float *)b->p->gemm.workspace + first + further) = make_float2(sums[i], sums[i + 1]);
    }
}

WM_INLINE void finish_tile(const block *b, consumer *c) {
    const wm_tile tile = queue_peek(b, c->turn);
    const bool is_part = SPEC.streams && uniform(tile.slot);
    if (SCALES_SUMS)
        share_scales(b, &c->scales);
    if (!uniform(is_in_output(b, tile, b->warp * 16, 0)))
        return;
    if (SCALES_SUMS && !is_part)
        scale_sums(b, &c->scales, c->sums);
    if (is_part) {
        store_part(b, tile, c->sums);
    } else if constexpr (SPREADS_ROUNDS) {
        DIFFERENTIATES ? start_gradient(b, tile, c->sums, c->pairs) : narrow_for_gate(c->sums, c->pairs);
        hold_rounds(b, c->pairs);
        c->stored_cols = 0;
    } else if constexpr (IS_GATED) {
        enum { AT_ONCE = PAIRS - WAITING };
        narrow_for_gate(c->sums, c->pairs);
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i += GATED_ROUND_WORDS)
            store_gated_round(b->p, tile, b->warp * 16, i / GATED_ROUND_WORDS, c->pairs + i);
        WM_UNROLL
        for (i32 i = 0; i < WAITING; i++)
            c->pairs[i] = c->pairs[AT_ONCE + i];
        c->stored_cols = 4 * AT_ONCE;
    } else if constexpr (DEFERS_STORES) {
        const wm_gemm_params p = wm_params_of_tile(&b->p->gemm, LAYOUT, tile);
        add_extras(LISTS_MAPS ? &p : &b->p->gemm, tile, b->warp * 16, c->sums);
        WM_UNROLL
        for (i32 left = 0; left < PIECE_COLS; left += ROUND_COLS)
            narrow_sums(c->sums, c->pairs, left);
        c->stored_cols = 0;
    } else {
        const wm_gemm_params p = wm_params_of_tile(&b->p->gemm, LAYOUT, tile);
        store_sums(b, &p, tile, b->warp * 16, c->sums, &c->stores);
    }
}

WM_INLINE void consume(const block *b) {
    consumer c = {.stored_cols = PIECE_COLS, .releases = releaser_of(b)};
    c.a = uniform(wgmma_address(ring_operands(b, c.r) + b->warp / 4 * SLAB_ROWS * LINE_BYTES));
    c.b = uniform(wgmma_address(ring_operands(b, c.r) + A_BYTES));
    if constexpr (SPLITS_K) {
        const wm_tile tile = queue_get(b, 0);
        prefetch_scales(b, tile);
        multiply_tile(b, &c, tile);
        split_put(b, c.sums);
        split_finish(b, queue_peek(b, 0));
    } else {
        for (;; c.turn++) {
            const wm_tile tile = queue_get(b, c.turn);
            const bool exists = uniform(tile.readers);
            if (exists) {
                c.scales = fetch_scales(b, tile);
                multiply_tile(b, &c, tile);
            }
            finish_previous_tile(b, &c);
            if (!exists)
                break;
            finish_tile(b, &c);
        }
        WAIT_FOR_TMA_STORES(0); /* Shared memory must outlive the stores that read it. */
    }
}

#include "gemm/roles_sm90.h"
