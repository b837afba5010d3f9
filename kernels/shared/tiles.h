/* What a schedule is, and how a segment of rows is cut into tiles. */
#pragma once
#include "shared/layouts.h"

enum { PAIR_NONE, PAIR_ACROSS, PAIR_DOWN }; /* side by side, sharing a; or one above the other, sharing b */
enum { ID_BLOCK_ROWS = 128, SLAB_ROWS = 64, MAX_TILE_ROWS = 256 };

/* What a kernel compiles in. */
typedef struct {
    i32 layout, tile_m, tile_n, index_is_64_bit, pair;
    i32 weight_index_bytes; /* 0 if each segment has its own weights */
    i32 streams;            /* 1 if the schedule may have streamers */
} wm_tiling;

/* A worker's tile. */
WM_CONSTEXPR i32 wm_worker_rows(wm_tiling t) { return t.pair == PAIR_DOWN ? 2 * t.tile_m : t.tile_m; }
WM_CONSTEXPR i32 wm_worker_cols(wm_tiling t) { return t.pair == PAIR_ACROSS ? 2 * t.tile_n : t.tile_n; }

/* How a segment is cut into tiles. They run down a band of tile rows before moving right, to reuse operands from L2. */
typedef struct {
    u32 tile_rows;
    u32 slabs_each, spare_slabs; /* the first spare_slabs tile rows have one more */
    wm_divisor band, last_band, band_tiles;
} wm_cut;

/* Stream-K: the strips of the last wave's tiles are put end to end, and each of the first few workers takes an equal
 * share of them. They leave their sums in the workspace, for a second kernel to add. */
typedef struct {
    u32 tiles;       /* 0 if none is streamed */
    i32 strip_depth; /* a strip's share of K */
    wm_divisor strips, workers;
    u32 each, spare; /* all the strips, divided by the workers */
} wm_stream;

/* What a kernel is told at launch. */
typedef struct {
    const void *index, *weight_index;
    i32 index_stride, weight_index_stride;
    u32 *status; /* may be null */
    i32 m, n, k, groups;
    i32 weights;         /* matrices that weight_index chooses from */
    i32 k_alignment;     /* a power of two. Groups of K start and end on its multiples, or end with K. */
    i32 start_alignment; /* if not 0, offsets are only the groups' ends, and the next starts on a multiple of this */
    u8 table_bytes[4];   /* the element size of each matrix of a table's entries; 0 for one that is not used */
    i32 workers, band;
    /* Dense only. The first load waits for the first tile, so the host does the divisions: see wm_cut_dense. */
    wm_cut cut;
    u32 tiles, whole_tiles; /* each tile from number whole_tiles on is cut by rows or streamed, to fill the last wave */
    wm_divisor tail_parts, group_tiles;
    wm_stream stream;
} wm_schedule;

typedef struct {
    i32 group;   /* for a segment with a weight index, that index */
    i32 row;     /* within the group if outputs are stacked, else within the matrix */
    i32 col;     /* N or more if a pair has no columns left for this block */
    u16 rows;    /* 0 if a pair has no rows left for it */
    u16 readers; /* tiles of the segment that read these columns of b: 1, or 2 for more; 0 marks "no tile" */
    i32 first_k, depth;
    i32 slot; /* 0 if its results go to d; else 1 more than their place in the workspace, counted in tiles */
} wm_tile;

/* The rows and depth of a group, or of a stretch of rows with one id. */
typedef struct {
    i32 group, row, rows, first_k, depth;
} wm_segment;

/* A 64-bit value that does not fit becomes -2, which is invalid in every layout. */
WM_INLINE i32 wm_read_index(const void *index, bool is_64_bit, i64 offset) {
    if (!is_64_bit)
        return ((const i32 *)index)[offset];
    const i64 value = ((const i64 *)index)[offset];
    return value == (i32)value ? (i32)value : -2;
}

WM_INLINE i32 wm_index_at(const wm_schedule *s, wm_tiling t, i32 i) {
    return wm_read_index(s->index, t.index_is_64_bit, (i64)i * s->index_stride);
}

WM_INLINE void wm_report(u32 *status, u32 bits) {
    if (status)
        WM_ATOMIC_OR(status, bits);
}

/* A window covers at least one id block. Lower ones would often be all padding, and unevenly so among workers. */
WM_CONSTEXPR i32 wm_window_rows(wm_tiling t) {
    return t.layout == LAYOUT_CONTIGUOUS ? wm_max(wm_worker_rows(t), ID_BLOCK_ROWS) : wm_worker_rows(t);
}

WM_INLINE u32 wm_tile_rows(wm_tiling t, i32 rows) { return (u32)wm_ceil_div(rows, wm_window_rows(t)); }
WM_INLINE u32 wm_tile_cols(wm_tiling t, i32 n) { return (u32)wm_ceil_div(n, wm_worker_cols(t)); }
WM_CONSTEXPR i32 wm_slab_rows(wm_tiling t) {
    return t.tile_m <= SLAB_ROWS ? t.tile_m : t.tile_m % SLAB_ROWS ? 16 : SLAB_ROWS;
}

/* Tile rows are as nearly equal in height as whole slabs allow. */
WM_INLINE wm_cut wm_cut_of(const wm_schedule *s, wm_tiling t, i32 rows, i32 n) {
    const u32 tile_rows = wm_tile_rows(t, rows), slabs = (u32)wm_ceil_div(rows, wm_slab_rows(t));
    const u32 band = (u32)wm_min(s->band, (i32)tile_rows);
    const wm_cut cut = {tile_rows,
                        slabs / tile_rows,
                        slabs % tile_rows,
                        wm_divisor_of(band),
                        wm_divisor_of((tile_rows - 1) % band + 1),
                        wm_divisor_of(band * wm_tile_cols(t, n))};
    return cut;
}

/* Narrows a range of rows to one share: `each` slabs, and one more for the first `spare` shares. */
WM_INLINE void wm_take_share(i32 *row, i32 *rows, u32 share, u32 each, u32 spare, i32 slab_rows) {
    const i32 skipped = (i32)(share * each + (share < spare ? share : spare)) * slab_rows;
    *row += skipped;
    *rows = wm_max(0, wm_min((i32)(each + (share < spare)) * slab_rows, *rows - skipped));
}

WM_INLINE void wm_take_part(wm_tile *tile, u32 part, wm_divisor parts, i32 slab_rows) {
    const u32 slabs = (u32)wm_ceil_div(tile->rows, slab_rows), each = wm_divide(slabs, parts);
    i32 rows = tile->rows;
    wm_take_share(&tile->row, &rows, part, each, slabs - each * parts.value, slab_rows);
    tile->rows = (u16)rows;
}

/* Tile `number` of a segment. */
WM_INLINE wm_tile wm_locate(wm_tiling t, const wm_cut *cut, u32 number, wm_segment at) {
    /* A grouped call makes its cut for each tile, so there the inverses would only be more divisions. */
    const bool is_dense = wm_is_dense(t.layout);
    const u32 bands_above = is_dense ? wm_divide(number, cut->band_tiles) : number / cut->band_tiles.value;
    const u32 top = bands_above * cut->band.value,
              height = (u32)wm_min((i32)cut->band.value, (i32)(cut->tile_rows - top));
    const u32 in_band = number - bands_above * cut->band_tiles.value;
    const u32 col =
        is_dense ? wm_divide(in_band, height == cut->band.value ? cut->band : cut->last_band) : in_band / height;
    const u32 down = in_band - col * height;
    /* Odd columns run upwards, or else some workers would always get a segment's shorter tiles. */
    const u32 tile_row = top + (col % 2 ? height - 1 - down : down);
    wm_take_share(&at.row, &at.rows, tile_row, cut->slabs_each, cut->spare_slabs, wm_slab_rows(t));
    const wm_tile tile = {
        at.group, at.row, (i32)col * wm_worker_cols(t), (u16)at.rows, (u16)(cut->tile_rows == 1 ? 1 : 2), at.first_k,
        at.depth, 0};
    return tile;
}

/* Narrows a tile to one of `parts` shares of its depth, which differ by at most one `unit`. */
WM_INLINE void wm_take_depth(wm_tile *tile, u32 part, wm_divisor parts, i32 unit) {
    const u32 units = (u32)wm_ceil_div(tile->depth, unit), each = wm_divide(units, parts);
    wm_take_share(&tile->first_k, &tile->depth, part, each, units - each * parts.value, unit);
}

/* Narrows a worker's tile to that of one block of it. */
WM_INLINE void wm_take_member(wm_tiling t, i32 member, wm_tile *tile) {
    if (t.pair == PAIR_ACROSS)
        tile->col += member * t.tile_n;
    if (t.pair == PAIR_DOWN)
        wm_take_part(tile, (u32)member, wm_divisor_of(2), SLAB_ROWS);
    if (t.pair && tile->slot)
        tile->slot = 2 * tile->slot - 1 + member;
}
