/* FP8 GEMM with rows of a on wgmma's 64-row side: the kernel for all but the fewest rows.
 *
 * A tile is up to four slabs of 64 rows, and only the slabs that hold valid rows are multiplied. Slab s belongs to
 * consumer s % CONSUMERS. What one wgmma covers is a piece: a consumer has two (two slabs, or the halves of one that is
 * 256 wide), one or none.
 *
 * The tensor cores keep too few bits for a long sum, so each step's product goes to scratch registers and is then
 * scaled and added in FP32 ("promotion"). While one consumer promotes, another multiplies. Whatever else a consumer
 * does, it does while its own wgmma is in flight: that includes storing a piece it finished earlier. */
#include "parts/loaders.h"
#include "parts/split_k.h"
#include "ptx/wgmma.h"

enum {
    IS_WIDE = SHAPE.is_wide,
    B_SCALES = SCALE_COLS == 1 ? 1 : PIECE_COLS / SCALE_COLS,
    /* From a consumer's first piece to its second. */
    PIECE_DOWN = IS_WIDE ? 0 : CONSUMERS * SLAB_ROWS,
    PIECE_ACROSS = IS_WIDE ? PIECE_COLS : 0,
};

WM_STATIC_ASSERT(!SPLITS_K || SHAPE.pieces == 1, "only a tile of one piece a consumer can be split");

typedef struct {
    /* `late` is the piece multiplied last in each step, and stored during the next tile. `early` is the other one. */
    float early[SUMS], late[SUMS], scratch[SUMS];
    ring r;
    releaser releases;
    u32 a, b;       /* wgmma addresses in stage 0 of its first slab of a, and of b */
    u32 turn;       /* the current tile */
    i32 late_piece; /* which piece `late` was in the previous tile */
    u32 stores;     /* made so far */
    bool is_ready;  /* the next stage is known to be full */
} consumer;

/* A thread's two rows of one piece, and the tile's columns. */
typedef struct {
    float upper, lower, cols[B_SCALES];
    u32 per_col_at;
} scales;

WM_INLINE scales read_scales(const block *b, ring r, i32 piece, i32 step) {
    const u32 at = ring_scales(b, r) + piece * PIECE_ACROSS / SCALE_COLS * 4;
    const u32 row_at = ring_scales(b, r) + A_SCALES_AT + (piece * PIECE_DOWN + b->warp * 16 + lane_index() / 4) * 4;
    scales s = {decode_scale(shared_load(row_at), A_SCALE_PACKED, step),
                decode_scale(shared_load(row_at + 8 * 4), A_SCALE_PACKED, step),
                {},
                at + lane_index() % 4 * 8};
    WM_UNROLL
    for (i32 i = 0; SCALE_COLS > 1 && i < B_SCALES; i++)
        s.cols[i] = decode_scale(shared_load(at + i * 4), B_SCALE_PACKED, step);
    return s;
}

/* A tile's first step adds to zero, so the sums are never cleared. */
WM_INLINE void promote(float *sums, const float *scratch, const scales *s, i32 step, bool is_first) {
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += 4) {
        float cols[2] = {s->cols[SCALE_COLS == 1 ? 0 : i * 2 / SCALE_COLS],
                         s->cols[SCALE_COLS == 1 ? 0 : i * 2 / SCALE_COLS]};
        if (SCALE_COLS == 1) {
            const uint2 words = shared_load_2(s->per_col_at + i * 8);
            cols[0] = decode_scale(words.x, B_SCALE_PACKED, step);
            cols[1] = decode_scale(words.y, B_SCALE_PACKED, step);
        }
        WM_UNROLL
        for (i32 j = 0; j < 4; j++)
            sums[i + j] = fmaf(scratch[i + j], (j < 2 ? s->upper : s->lower) * cols[j % 2], is_first ? 0 : sums[i + j]);
    }
}

/* Stores a warp's 16 rows, if any is valid. */
WM_INLINE void store_piece(const block *b, consumer *c, u32 turn, i32 piece, float *sums) {
    const i32 top = b->warp * 16 + piece * PIECE_DOWN;
    wm_tile tile = queue_peek(b, turn);
    tile.col += piece * PIECE_ACROSS;
    if (top >= uniform(tile.rows))
        return;
    add_extras(b, tile, top, 0, sums, SUMS);
    if (SPEC.staging)
        store_staged(b, tile, top, sums, &c->stores);
    else
        store_directly(b, tile, top, 0, sums, SUMS);
}

WM_INLINE void finish_previous_tile(const block *b, consumer *c) {
    if (SPLITS_K || c->turn == 0)
        return;
    store_piece(b, c, c->turn - 1, c->late_piece, c->late);
    __syncwarp();
    queue_release(b, c->turn - 1, lane_index() == 0);
}

/* The flags are constants, so the steps in the middle of a tile are a loop with nothing else in it. */
WM_INLINE void multiply_step(const block *b, consumer *c, i32 step, i32 pieces, bool is_first, bool stores_early) {
    /* A long step keeps the tensor cores busy, and gains 1 to 2% from each of the two waits that this adds. A short one
     * is bound by latency or by memory, and would lose up to 20%. */
    const bool is_long = pieces == 2 || (CONSUMERS == 2 && PIECE_COLS > 128);
    const ring r = c->r;
    const u32 stage = r.stage * (STAGE_BYTES / 16);
    if (is_first || (!is_long && !c->is_ready))
        ring_wait_full(b, r);

    wgmma_start(c->scratch, SUMS, c->a + stage, c->b + stage);
    if (is_first) {
        finish_previous_tile(b, c);
    } else if (is_long) {
        /* This never blocks. It is a branch, which keeps ptxas from moving the wait for the scales between wgmmas. */
        ring_wait_full(b, r);
    }
    const scales first = read_scales(b, r, 0, step), last = pieces == 2 ? read_scales(b, r, 1, step) : first;
    if (pieces == 2) {
        wgmma_finish(c->scratch, SUMS);
        promote(c->early, c->scratch, &first, step, is_first);
        wgmma_start(c->scratch, SUMS, c->a + stage + PIECE_DOWN * SCALE_BLOCK / 16,
                    c->b + stage + PIECE_ACROSS * SCALE_BLOCK / 16);
        if (stores_early)
            store_piece(b, c, c->turn, 0, c->early);
    }
    c->r = ring_next(b, r);
    if (!is_long) /* Only a test: a wait would hold this stage back from the loader just when loads are late. */
        c->is_ready = ring_is_full(b, c->r);
    else if (pieces == 2 && !is_first ? !stores_early : step < b->last)
        ring_wait_full(b, c->r);
    wgmma_finish(c->scratch, SUMS);
    if (SCALE_COLS > 1)
        ring_release(c->releases, r);
    promote(c->late, c->scratch, &last, step, is_first);
    if (SCALE_COLS == 1) { /* Promotion has only now read the stage's last scale. */
        __syncwarp();
        ring_release(c->releases, r);
    }
}

WM_INLINE void multiply_tile(const block *b, consumer *c, i32 pieces) {
    const bool stores_early = pieces == 2;
    multiply_step(b, c, b->first, pieces, true, false);
    WM_ROLLED
    for (i32 step = b->first + 1; step <= b->last - stores_early; step++)
        multiply_step(b, c, step, pieces, false, false);
    if (stores_early && b->last > b->first)
        multiply_step(b, c, b->last, pieces, false, true);
    else if (stores_early)
        store_piece(b, c, c->turn, 0, c->early);
}

/* A consumer with no rows in a tile still keeps step, because the barriers count it. */
WM_INLINE void sit_out_tile(const block *b, consumer *c) {
    finish_previous_tile(b, c);
    WM_ROLLED
    for (i32 step = b->first; step <= b->last; step++, c->r = ring_next(b, c->r)) {
        ring_wait_full(b, c->r);
        ring_release(c->releases, c->r);
    }
}

WM_INLINE void consume(const block *b) {
    const i32 slab = b->warp / 4;
    consumer c = {};
    c.releases = releaser_of(b);
    c.a = uniform(wgmma_address(ring_operands(b, c.r) + slab * SLAB_ROWS * SCALE_BLOCK));
    c.b = uniform(wgmma_address(ring_operands(b, c.r) + A_BYTES));

    for (; may_have_tile(c.turn); c.turn++) {
        const wm_tile tile = queue_get(b, c.turn);
        if (!uniform(tile.readers))
            break;
        const i32 pieces =
            uniform(is_in_output(b, tile, slab * SLAB_ROWS, 0) +
                    (SHAPE.pieces == 2 && is_in_output(b, tile, slab * SLAB_ROWS + PIECE_DOWN, PIECE_ACROSS)));
        if (SHAPE.pieces == 2 && pieces == 2)
            multiply_tile(b, &c, 2);
        else if (pieces)
            multiply_tile(b, &c, 1);
        else
            sit_out_tile(b, &c);
        c.late_piece = SHAPE.pieces == 2 && pieces == 2;
    }
    if (SPLITS_K) {
        split_put(b, c.late);
        split_finish(b, queue_peek(b, 0));
        return;
    }

    finish_previous_tile(b, &c);
    WAIT_FOR_TMA_STORES(0); /* Shared memory must outlive the stores that read it. */
}

#include "sm90/roles.h"
