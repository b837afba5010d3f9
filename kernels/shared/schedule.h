/* Which tiles of the output each worker computes, for every layout. Kernels, the CPU back end and the tests all run
 * this code. On the device, all lanes of a warp call it together.
 *
 * Valid rows fall into segments: the whole matrix, one group's rows, or a run of 128-row blocks that start with the
 * same id. The tiles of all segments are numbered in one sequence and dealt to the workers in turn. A worker is one
 * block, or a pair of blocks that share one tile of twice the size, so a cluster never spans groups. */
#pragma once
#include "shared/portable.h"

enum { LAYOUT_DENSE, LAYOUT_CONTIGUOUS, LAYOUT_OFFSETS, LAYOUT_MASKED };
enum { BAD_ID = 1, BAD_OFFSET = 2, BAD_COUNT = 4, BAD_SCALE = 8 };
enum { PAIR_NONE, PAIR_ACROSS, PAIR_DOWN }; /* side by side, sharing a; or one above the other, sharing b */
enum { ID_BLOCK_ROWS = 128, SLAB_ROWS = 64, MAX_TILE_ROWS = 256 };

/* What a kernel compiles in. */
typedef struct {
    i32 layout, tile_m, tile_n, index_is_64_bit, pair;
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

/* What a kernel is told at launch. */
typedef struct {
    const void *index;
    i64 index_stride;
    u32 *status; /* may be null */
    i32 m, n, groups;
    i32 workers, band;
    /* Dense only. The first load waits for the first tile, so the host does the divisions: see wm_cut_dense. */
    wm_cut cut;
    u32 tiles, whole_tiles; /* each tile from number whole_tiles on is cut by rows, to fill the last wave */
    wm_divisor tail_parts;
} wm_schedule;

typedef struct {
    i32 group;
    i32 row;     /* within the group for LAYOUT_MASKED, else within the matrix */
    i32 col;     /* N or more if a pair has no columns left for this block */
    u16 rows;    /* 0 if a pair has no rows left for it */
    u16 readers; /* tiles of the segment that read these columns of b: 1, or 2 for more; 0 marks "no tile" */
} wm_tile;

typedef struct {
    i32 worker, member;
    u32 next, stride, tiles; /* this worker's next tile number, its step, and the segment's tile count */
    i32 group, row, rows;    /* the segment */
    i32 base;                /* first of the 32 groups or id blocks that `live` and `starts` describe */
    u32 live, starts;        /* those with rows still to hand out; id blocks whose id differs from the one before */
    i32 stray_block;         /* the next id block to search for rows hidden behind padding */
    wm_tile window;          /* LAYOUT_CONTIGUOUS: what is left of the current tile, to be cut at each change of id */
} wm_walk;

WM_INLINE wm_walk wm_start_walk(const wm_schedule *s, i32 worker, i32 member) {
    wm_walk walk = {.worker = worker,
                    .member = member,
                    .next = (u32)worker,
                    .stride = (u32)s->workers,
                    .base = -32,
                    .stray_block = worker};
    return walk;
}

/* A 64-bit value that does not fit becomes -2, which is invalid in every layout. */
WM_INLINE i32 wm_index_at(const wm_schedule *s, wm_tiling t, i32 i) {
    if (!t.index_is_64_bit)
        return ((const i32 *)s->index)[i * s->index_stride];
    const i64 value = ((const i64 *)s->index)[i * s->index_stride];
    return value == (i32)value ? (i32)value : -2;
}

WM_INLINE void wm_report(u32 *status, u32 bits) {
    if (status)
        WM_ATOMIC_OR(status, bits);
}

/* ---- LAYOUT_OFFSETS and LAYOUT_MASKED ---- */

WM_INLINE i32 wm_group_start(const wm_schedule *s, wm_tiling t, i32 group) {
    return t.layout == LAYOUT_OFFSETS ? wm_index_at(s, t, group) : 0;
}

/* Zero for a group whose bounds are bad. */
WM_INLINE i32 wm_group_rows(const wm_schedule *s, wm_tiling t, i32 group) {
    const i32 start = wm_group_start(s, t, group), end = wm_index_at(s, t, group + (t.layout == LAYOUT_OFFSETS));
    if (start >= 0 && start <= end && end <= s->m)
        return end - start;
    wm_report(s->status, t.layout == LAYOUT_OFFSETS ? BAD_OFFSET : BAD_COUNT);
    return 0;
}

WM_INLINE bool wm_next_group(const wm_schedule *s, wm_tiling t, wm_walk *w) {
    while (!w->live) {
        if (w->base + 32 >= s->groups)
            return false;
        w->base += 32;
        WM_BALLOT(w->live, lane, w->base + lane < s->groups && wm_group_rows(s, t, w->base + lane) > 0);
    }
    w->group = w->base + WM_LOWEST_BIT(w->live);
    w->live &= w->live - 1;
    w->row = wm_group_start(s, t, w->group);
    w->rows = wm_group_rows(s, t, w->group);
    return true;
}

/* ---- LAYOUT_CONTIGUOUS ----
 *
 * Reading every id in every block would take too long, so segments are found from the first id of each 128 rows. That
 * only decides who does the work: the owner of a tile reads all of its ids, and one worker searches each block that
 * starts with padding. */

WM_INLINE i32 wm_block_id(const wm_schedule *s, wm_tiling t, i32 block) {
    return (u32)block < (u32)wm_ceil_div(s->m, ID_BLOCK_ROWS) ? wm_index_at(s, t, block * ID_BLOCK_ROWS) : -1;
}

WM_INLINE bool wm_is_group(const wm_schedule *s, i32 id) { return (u32)id < (u32)s->groups; }

/* The first of rows lane, lane + 32, ... below `limit` whose id is not `id`, or else `limit`. */
WM_INLINE i32 wm_first_other(const wm_schedule *s, wm_tiling t, i32 row, i32 limit, i32 id, i32 lane) {
    i32 first = limit;
    /* No early exit, so that the loads are all in flight together. */
    WM_UNROLL
    for (i32 i = wm_round_up(wm_worker_rows(t), ID_BLOCK_ROWS) - 32; i >= 0; i -= 32)
        if (wm_index_at(s, t, row + wm_min(i + lane, limit - 1)) != id)
            first = wm_min(i + lane, limit - 1);
    return first;
}

/* A buffer sized for the worst case is mostly padding, and each look at it waits for memory. So these two look at a lot
 * of it at once, with loads that do not depend on each other. */
enum { CHUNKS_AT_ONCE = 8, BLOCKS_AT_ONCE = 4 };

/* Whether any of blocks first + lane, first + lane + 32, ... starts with something other than padding. */
WM_INLINE bool wm_any_block_starts(const wm_schedule *s, wm_tiling t, i32 first, i32 lane) {
    const i32 last = (s->m - 1) / ID_BLOCK_ROWS;
    i32 common_bits = -1;
    WM_UNROLL
    for (i32 i = 0; i < CHUNKS_AT_ONCE; i++)
        common_bits &= wm_index_at(s, t, wm_min(first + i * 32 + lane, last) * ID_BLOCK_ROWS);
    return common_bits != -1;
}

/* Whether a lane finds anything but padding in its rows of a worker's next few blocks. */
WM_INLINE bool wm_any_row_is_set(const wm_schedule *s, wm_tiling t, i32 first, i32 lane) {
    const i32 last = (s->m - 1) / ID_BLOCK_ROWS;
    i32 common_bits = -1;
    WM_UNROLL
    for (i32 i = 0; i < BLOCKS_AT_ONCE * 4; i++) {
        const i32 block = wm_min(first + i / 4 * s->workers, last);
        common_bits &= wm_index_at(s, t, wm_min(block * ID_BLOCK_ROWS + i % 4 * 32 + lane, s->m - 1));
    }
    return common_bits != -1;
}

WM_INLINE bool wm_next_run_of_blocks(const wm_schedule *s, wm_tiling t, wm_walk *w) {
    for (;;) {
        i32 advance = 32;
        if (w->live) {
            const i32 first = WM_LOWEST_BIT(w->live);
            const u32 later_starts = w->starts & ~1U << first;
            if (later_starts || first == 0) {
                const i32 end = later_starts ? WM_LOWEST_BIT(later_starts) : 32;
                w->live &= ~1U << (end - 1);
                w->row = (w->base + first) * ID_BLOCK_ROWS;
                w->rows = wm_min((end - first) * ID_BLOCK_ROWS, s->m - w->row);
                return true;
            }
            advance = first; /* The run may go on past these 32 blocks: look again from its start. */
        }
        if ((w->base + advance) * ID_BLOCK_ROWS >= s->m)
            return false;
        w->base += advance;
        WM_BALLOT(w->live, lane, wm_is_group(s, wm_block_id(s, t, w->base + lane)));
        WM_BALLOT(w->starts, lane, wm_block_id(s, t, w->base + lane) != wm_block_id(s, t, w->base + lane - 1));
        for (u32 found = w->live; !found && w->base + 32 < wm_ceil_div(s->m, ID_BLOCK_ROWS);) {
            WM_BALLOT(found, lane, wm_any_block_starts(s, t, w->base + 32, lane));
            w->base += found ? 0 : CHUNKS_AT_ONCE * 32;
        }
    }
}

WM_INLINE bool wm_next_stray_block(const wm_schedule *s, wm_tiling t, wm_walk *w) {
    while (w->stray_block < wm_ceil_div(s->m, ID_BLOCK_ROWS)) {
        const i32 block = w->stray_block;
        u32 found = 1;
        if (wm_block_id(s, t, block) == -1)
            WM_BALLOT(found, lane, wm_any_row_is_set(s, t, block, lane));
        w->stray_block += (found ? 1 : BLOCKS_AT_ONCE) * s->workers;
        if (!found || wm_is_group(s, wm_block_id(s, t, block)))
            continue;
        w->row = block * ID_BLOCK_ROWS;
        w->rows = wm_min(ID_BLOCK_ROWS, s->m - w->row);
        i32 padding_rows;
        WM_LEAST(padding_rows, lane, wm_first_other(s, t, w->row, w->rows, -1, lane));
        if (padding_rows < w->rows) {
            /* Nobody else has looked here, so every tile is this worker's. */
            w->next = 0;
            w->stride = 1;
            return true;
        }
    }
    return false;
}

/* Takes the leading rows that share an id out of the window. False if they belong to no group. */
WM_INLINE bool wm_cut_window(const wm_schedule *s, wm_tiling t, wm_tile *window, wm_tile *tile) {
    const i32 id = wm_index_at(s, t, window->row);
    i32 rows;
    WM_LEAST(rows, lane, wm_first_other(s, t, window->row, window->rows, id, lane));
    const bool is_group = wm_is_group(s, id);
    if (is_group)
        rows = wm_min(rows, wm_worker_rows(t));
    else if (id != -1)
        wm_report(s->status, BAD_ID);
    *tile = *window;
    tile->group = id;
    tile->rows = (u16)rows;
    window->row += rows;
    window->rows = (u16)(window->rows - rows);
    return is_group;
}

/* ---- Tiles of a segment ---- */

/* A window covers at least one id block. Lower ones would often be all padding, and unevenly so among workers. */
WM_CONSTEXPR i32 wm_window_rows(wm_tiling t) {
    return t.layout == LAYOUT_CONTIGUOUS ? wm_max(wm_worker_rows(t), ID_BLOCK_ROWS) : wm_worker_rows(t);
}

WM_INLINE u32 wm_tile_rows(wm_tiling t, i32 rows) { return (u32)wm_ceil_div(rows, wm_window_rows(t)); }
WM_INLINE u32 wm_tile_cols(const wm_schedule *s, wm_tiling t) { return (u32)wm_ceil_div(s->n, wm_worker_cols(t)); }
WM_CONSTEXPR i32 wm_slab_rows(wm_tiling t) { return wm_min(t.tile_m, SLAB_ROWS); }

/* Tile rows are as nearly equal in height as whole slabs allow. */
WM_INLINE wm_cut wm_cut_of(const wm_schedule *s, wm_tiling t, i32 rows) {
    const u32 tile_rows = wm_tile_rows(t, rows), slabs = (u32)wm_ceil_div(rows, wm_slab_rows(t));
    const u32 band = (u32)wm_min(s->band, (i32)tile_rows);
    const wm_cut cut = {tile_rows,
                        slabs / tile_rows,
                        slabs % tile_rows,
                        wm_divisor_of(band),
                        wm_divisor_of((tile_rows - 1) % band + 1),
                        wm_divisor_of(band * wm_tile_cols(s, t))};
    return cut;
}

/* Completes the schedule of a dense problem whose m, n, workers and band are set. */
WM_INLINE void wm_cut_dense(wm_schedule *s, wm_tiling t, i32 tail_parts) {
    s->cut = wm_cut_of(s, t, s->m);
    const u32 tiles = s->cut.tile_rows * wm_tile_cols(s, t), left_over = tiles % (u32)s->workers;
    s->whole_tiles = tiles - left_over;
    s->tiles = s->whole_tiles + left_over * (u32)tail_parts;
    s->tail_parts = wm_divisor_of((u32)tail_parts);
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

/* Tile `number` of the segment that starts at `row`. */
WM_INLINE wm_tile wm_locate(wm_tiling t, const wm_cut *cut, u32 number, i32 group, i32 row, i32 rows) {
    const u32 bands_above = wm_divide(number, cut->band_tiles), top = bands_above * cut->band.value;
    const wm_divisor height = top + cut->band.value < cut->tile_rows ? cut->band : cut->last_band;
    const u32 in_band = number - bands_above * cut->band_tiles.value;
    const u32 col = wm_divide(in_band, height), down = in_band - col * height.value;
    /* Odd columns run upwards, or else some workers would always get a segment's shorter tiles. */
    const u32 tile_row = top + (col % 2 ? height.value - 1 - down : down);
    wm_take_share(&row, &rows, tile_row, cut->slabs_each, cut->spare_slabs, wm_slab_rows(t));
    const wm_tile tile = {group, row, (i32)col * wm_worker_cols(t), (u16)rows, (u16)(cut->tile_rows == 1 ? 1 : 2)};
    return tile;
}

/* These two give the worker's next tile, which has at least one row. */

WM_INLINE bool wm_next_dense_tile(const wm_schedule *s, wm_tiling t, wm_walk *w, wm_tile *tile) {
    while (w->next < s->tiles) {
        const bool in_tail = w->next >= s->whole_tiles;
        const u32 past_whole = in_tail ? w->next - s->whole_tiles : 0, cut_tile = wm_divide(past_whole, s->tail_parts);
        *tile = wm_locate(t, &s->cut, w->next - past_whole + cut_tile, 0, 0, s->m);
        wm_take_part(tile, past_whole - cut_tile * s->tail_parts.value, in_tail ? s->tail_parts : wm_divisor_of(1),
                     wm_slab_rows(t));
        w->next += w->stride;
        if (tile->rows)
            return true;
    }
    return false;
}

WM_INLINE bool wm_next_grouped_tile(const wm_schedule *s, wm_tiling t, wm_walk *w, wm_tile *tile) {
    const bool has_ids = t.layout == LAYOUT_CONTIGUOUS;
    for (;;) {
        while (has_ids && w->window.rows)
            if (wm_cut_window(s, t, &w->window, tile))
                return true;
        while (w->next >= w->tiles) {
            w->next -= w->tiles;
            w->tiles = 0;
            if (!(has_ids ? wm_next_run_of_blocks(s, t, w) || wm_next_stray_block(s, t, w) : wm_next_group(s, t, w)))
                return false;
            w->tiles = wm_tile_rows(t, w->rows) * wm_tile_cols(s, t);
        }
        const wm_cut cut = wm_cut_of(s, t, w->rows);
        *tile = wm_locate(t, &cut, w->next, w->group, w->row, w->rows);
        w->next += w->stride;
        if (!has_ids)
            return true;
        w->window = *tile;
    }
}

/* Gives the block's next tile. False when there are no more. */
WM_INLINE bool wm_next_tile(const wm_schedule *s, wm_tiling t, wm_walk *w, wm_tile *tile) {
    if (!(t.layout == LAYOUT_DENSE ? wm_next_dense_tile(s, t, w, tile) : wm_next_grouped_tile(s, t, w, tile)))
        return false;
    if (t.pair == PAIR_ACROSS)
        tile->col += w->member * t.tile_n;
    if (t.pair == PAIR_DOWN)
        wm_take_part(tile, (u32)w->member, wm_divisor_of(2), SLAB_ROWS);
    return true;
}

/* The group coordinate of a tile's rows in a, a_scale, c and d. */
WM_INLINE i32 wm_row_group(i32 layout, i32 group) { return layout == LAYOUT_MASKED ? group : 0; }
