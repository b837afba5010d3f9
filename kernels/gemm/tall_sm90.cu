/* FP8 GEMM with rows of a on wgmma's 64-row side: the kernel for all but the fewest rows.
 *
 * A tile is up to four slabs of 64 rows, and only the slabs that hold valid rows are multiplied. Slab s belongs to
 * consumer s % CONSUMERS. What one wgmma covers is a piece: a consumer has two (two slabs, or the halves of one that is
 * 256 wide), one or none.
 *
 * The tensor cores keep too few bits for a long sum, so each strip's product goes to scratch registers and is then
 * scaled and added in FP32 ("promotion"). While one consumer promotes, another multiplies. Whatever else a consumer
 * does, it does while its own wgmma is in flight: that includes storing a piece it finished earlier. */
#include "parts/channels.h"
#include "parts/gated_epilogue.h"
#include "parts/promotion.h"
#include "parts/split_k.h"
#include "ptx/wgmma.h"

WM_STATIC_ASSERT((!SPLITS_K && STRIP_PARTS == 1) || FRAME.pieces == 1, "this needs one piece for each consumer");

/* One piece has the gates and the other the ups. A narrower tile has both in each. */
enum { GATES_BOTH = IS_GATED && FRAME.is_wide };

typedef struct {
    /* `late` is the piece multiplied last in each strip, and stored during the next tile. `early` is the other one. */
    float early[SUMS], late[SUMS], scratch[SUMS];
    ring r;
    releaser releases;
    u32 a, b;       /* wgmma addresses in stage 0 of its first slab of a, and of b */
    u32 turn;       /* the current tile */
    i32 late_piece; /* which piece `late` was in the previous tile */
    u32 stores;     /* made so far */
    bool is_ready;  /* the next stage is known to be full */
} consumer;

/* Stores a warp's 16 rows, if any is valid. */
WM_INLINE void store_piece(const block *b, consumer *c, u32 turn, i32 piece, float *sums) {
    const i32 top = b->warp * 16 + piece * PIECE_DOWN;
    wm_tile tile = queue_peek(b, turn);
    wait_for_channels(b, turn);
    if constexpr (GATES_BOTH) {
        /* Both pieces wait for the next tile, whose first strip only then overwrites `early`. */
        if (piece && top < uniform(tile.rows)) {
            scale_channels(b, turn, 0, c->early);
            scale_channels(b, turn, PIECE_ACROSS, sums);
            store_gated(b, tile, top, c->early, sums, &c->stores);
        }
    } else {
        tile.col += piece * PIECE_ACROSS;
        if (top < uniform(tile.rows)) {
            scale_channels(b, turn, piece * PIECE_ACROSS, sums);
            if constexpr (IS_GATED)
                store_gated(b, tile, top, sums, sums + SUMS / 2, &c->stores);
            else
                store_sums(b, &b->p->gemm, tile, top, sums, &c->stores);
        }
    }
}

WM_INLINE void finish_previous_tile(const block *b, consumer *c) {
    if (SPLITS_K || c->turn == 0)
        return;
    store_piece(b, c, c->turn - 1, c->late_piece, c->late);
    __syncwarp();
    queue_release(b, c->turn - 1, lane_index() == 0);
}

/* The flags are constants, so the strips in the middle of a tile are a loop with nothing else in it. */
WM_INLINE void multiply_strip(const block *b, consumer *c, i32 strip, i32 last_strip, i32 pieces, bool is_first,
                              bool stores_early) {
    /* A long strip keeps the tensor cores busy, and gains 1 to 2% from each of the two waits that this adds. A short
     * one is bound by latency or by memory, and would lose up to 20%. */
    const bool is_long = pieces == 2 || (CONSUMERS == 2 && PIECE_COLS > 128);
    const ring r = c->r;
    const u32 stage = r.stage * (STAGE_BYTES / 16);
    if (is_first || (!is_long && !c->is_ready))
        ring_wait_full(b, r);
    if (is_first || !is_long)
        ring_fence();

    wgmma_start_part(c->scratch, c->a + stage, c->b + stage, 0, STRIP_PARTS);
    if (is_first) {
        finish_previous_tile(b, c);
    } else if (is_long) {
        /* This never blocks. It is a branch, which keeps ptxas from moving the wait for the scales between wgmmas. */
        ring_wait_full(b, r);
    }
    const scales first = read_scales(b, r, 0, strip, 0);
    scales last = pieces == 2 ? read_scales(b, r, 1, strip, 0) : first;
    WM_UNROLL
    for (i32 part = 1; part < STRIP_PARTS; part++) {
        wgmma_finish(c->scratch);
        promote(c->late, c->scratch, &last, strip, part - 1, is_first && part == 1);
        wgmma_start_part(c->scratch, c->a + stage, c->b + stage, part, STRIP_PARTS);
        last = read_scales(b, r, 0, strip, part);
    }
    if (pieces == 2) {
        wgmma_finish(c->scratch);
        promote(c->early, c->scratch, &first, strip, 0, is_first);
        wgmma_start(c->scratch, c->a + stage + PIECE_DOWN * LINE_BYTES / 16,
                    c->b + stage + PIECE_ACROSS * LINE_BYTES / 16, false);
        if (stores_early)
            store_piece(b, c, c->turn, 0, c->early);
    }
    c->r = ring_next(b, r);
    if (!is_long) /* Only a test: a wait would hold this stage back from the loader just when loads are late. */
        c->is_ready = ring_is_full(b, c->r);
    else if (pieces == 2 && !is_first && !GATES_BOTH ? !stores_early : strip < last_strip)
        ring_wait_full(b, c->r);
    if (is_long)
        ring_fence();
    wgmma_finish(c->scratch);
    if (SCALE_COLS > 1)
        ring_release(c->releases, r);
    promote(c->late, c->scratch, &last, strip, STRIP_PARTS - 1, is_first && STRIP_PARTS == 1);
    if (SCALE_COLS == 1) { /* Promotion has only now read the stage's last scale. */
        __syncwarp();
        ring_release(c->releases, r);
    }
}

/* A tile of two pieces has at least two strips. */
WM_INLINE void multiply_full_tile(const block *b, consumer *c, strip_range strips) {
    enum { PIECES = FRAME.pieces, STORES_EARLY = PIECES == 2 && !GATES_BOTH };
    multiply_strip(b, c, strips.first, strips.last, PIECES, true, false);
    WM_ROLLED
    for (i32 strip = strips.first + 1; strip <= strips.last - STORES_EARLY; strip++)
        multiply_strip(b, c, strip, strips.last, PIECES, false, false);
    if (STORES_EARLY)
        multiply_strip(b, c, strips.last, strips.last, PIECES, false, true);
}

/* For one piece where there could be two. It does without a first strip of its own, because each further copy of a
 * strip or of a store adds a twentieth to the time that the kernel takes to compile. */
WM_INLINE void multiply_half_tile(const block *b, consumer *c, strip_range strips) {
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i++)
        c->late[i] = 0;
    ring_wait_full(b, c->r);
    ring_fence();
    c->is_ready = true;
    WM_ROLLED
    for (i32 strip = strips.first; strip <= strips.last; strip++)
        multiply_strip(b, c, strip, strips.last, 1, false, false);
}

WM_INLINE void consume(const block *b) {
    const i32 slab = b->warp / 4;
    consumer c = {};
    c.releases = releaser_of(b);
    c.a = uniform(wgmma_address(ring_operands(b, c.r) + slab * SLAB_ROWS * LINE_BYTES));
    c.b = uniform(wgmma_address(ring_operands(b, c.r) + A_BYTES));

    for (; may_have_tile(c.turn); c.turn++) {
        const wm_tile tile = queue_get(b, c.turn);
        /* Only packed scales depend on where a group of K starts, and those do not come in groups. */
        const strip_range strips =
            GROUPS_K ? strip_range{0, uniform(tile.depth) / STRIP_DEPTH - 1} : strips_of(b, tile);
        const i32 pieces =
            uniform((is_in_output(b, tile, slab * SLAB_ROWS, 0) || (b->p->keeps_pace && tile.readers)) +
                    (FRAME.pieces == 2 && is_in_output(b, tile, slab * SLAB_ROWS + PIECE_DOWN, PIECE_ACROSS)));
        if (pieces == FRAME.pieces) {
            multiply_full_tile(b, &c, strips);
        } else {
            finish_previous_tile(b, &c);
            if (!uniform(tile.readers))
                break;
            if (FRAME.pieces == 2 && !GATES_BOTH && pieces)
                multiply_half_tile(b, &c, strips);
            else
                c.r = ring_skip(b, c.releases, c.r, strips.last + 1 - strips.first);
        }
        c.late_piece = FRAME.pieces == 2 && pieces == 2;
    }
    if constexpr (SPLITS_K) {
        wait_for_channels(b, 0);
        scale_channels(b, 0, 0, c.late);
        split_put(b, c.late);
        split_finish(b, queue_peek(b, 0));
    } else {
        WAIT_FOR_TMA_STORES(0); /* Shared memory must outlive the stores that read it. */
    }
}

#include "gemm/roles_sm90.h"
