/* A routed kernel's constants, its ring of stages, and the order in which every role goes through them. */
#pragma once
#include "moe/routed_values.h"
#include "ptx/barrier.h"

enum {
    ROUTES = SPEC.logits_type != 0,
    TILE_M = SPEC.tile_m,
    PIECES_DOWN = SPEC.tile_n / PIECE_ROWS,
    CONSUMERS = PIECES_DOWN * STRIPS,
    HALF_ROWS = SPEC.tile_n / 2, /* of a tile */
    STAGE_BYTES = wm_routed_stage_bytes(SPEC),
    STRIP_PARTS = SPEC.strip_parts,
    SCALES = wm_routed_scales(SPEC),
    LOADER = ROUTED_THREADS / 32 - 1, /* The warps between the consumers and this one are feeders. */
};

/* Named barriers. Each row of pieces has one of its own, from SUMS_BARRIER on. */
enum { LIST_BARRIER = 1, SUMS_BARRIER };

typedef struct {
    const wm_routed_params *p;
    char *tables; /* the start of shared memory */
    u32 memory;   /* the same, as an address there */
    i32 warp, segments;
    wm_slots slots;
} block;

#define TABLE(b, type, name) ((type *)((b)->tables + (b)->p->at.name))

typedef struct {
    u32 tile;
    i32 segment, first_row, strip; /* first_row: of each half */
    u32 stage, parity;
} cursor;

WM_INLINE void start_tile(const block *b, cursor *c, u32 tile) {
    const wm_divisor cols = b->p->col_tiles;
    c->tile = tile;
    c->segment = (i32)wm_divide(tile, cols);
    c->first_row = (i32)(tile - c->segment * cols.value) * HALF_ROWS;
}

WM_INLINE cursor first_stage(const block *b) {
    cursor c = {};
    start_tile(b, &c, blockIdx.x);
    return c;
}

WM_INLINE bool has_work(const block *b, const cursor *c) { return c->segment < b->segments; }
WM_INLINE bool ends_tile(const block *b, const cursor *c) { return c->strip + STRIPS >= b->p->strips; }

WM_INLINE void advance(const block *b, cursor *c) {
    if (ends_tile(b, c))
        start_tile(b, c, c->tile + gridDim.x);
    c->strip = ends_tile(b, c) ? 0 : c->strip + STRIPS;
    const bool wraps = c->stage + 1 == (u32)b->p->stages;
    c->stage = wraps ? 0 : c->stage + 1;
    c->parity ^= wraps;
}

WM_INLINE u32 full_barrier(const block *b, u32 stage) { return b->memory + stage * 16; }
WM_INLINE u32 empty_barrier(const block *b, u32 stage) { return b->memory + stage * 16 + 8; }
WM_INLINE u32 weights_of(const block *b, const cursor *c) {
    return b->memory + b->p->at.weights + c->stage * STAGE_BYTES;
}

/* Where a line of the first row of a lies. The rows follow each other. */
WM_INLINE u32 line_of(const block *b, const cursor *c, i32 line) {
    return b->memory + b->p->at.sides + c->stage * b->p->at.side_bytes + line * b->p->segment_rows.value * LINE_BYTES;
}

WM_INLINE u32 a_scales_of(const block *b, const cursor *c) { return line_of(b, c, STRIPS * LINES); }
WM_INLINE u32 b_scales_of(const block *b, const cursor *c) { return a_scales_of(b, c) + STRIPS * TILE_M * 4; }
