/* Copies an operand of any strides to shared memory, as the swizzled lines that TMA would write. The including file
 * defines STRIP_DEPTH and COPY_THREADS. */
#pragma once
#include "ptx/copy.h"
#include "ptx/shared_memory.h"

enum {
    ITEM_BYTES = LINE_BYTES / STRIP_DEPTH,
    UNIT_ITEMS = 16 / ITEM_BYTES,                 /* a unit is 16 bytes of a line */
    LINES_AT_ONCE = COPY_THREADS / 8,             /* each thread has one unit of them */
    UNITS_IN_FLIGHT = wm_min(4, 32 / UNIT_ITEMS), /* of a thread that loads item by item */
};

/* Part of an operand, as lines of shared memory. Strides are in items, and items past `items` become zero. */
typedef struct {
    const char *from;
    i64 scan_stride, item_stride;
    i32 lines, items;
} patch;

WM_INLINE void copy_vectors(u32 to, patch p, i32 lines_to_write, i32 thread) {
    const i32 unit = thread % 8;
    const char *from = p.from + thread / 8 * p.scan_stride * ITEM_BYTES + unit * 16;
    to += unit_offset(thread / 8, unit);
    for (i32 line = thread / 8; line < lines_to_write; line += LINES_AT_ONCE) {
        vector_load_or_zero(to, from, line < p.lines && unit * UNIT_ITEMS < p.items);
        to += LINES_AT_ONCE * LINE_BYTES;
        from += LINES_AT_ONCE * p.scan_stride * ITEM_BYTES;
    }
}

WM_INLINE uint4 pack_unit(const u32 *items) {
    u32 words[4] = {};
    WM_UNROLL
    for (i32 i = 0; i < UNIT_ITEMS; i++)
        words[i * ITEM_BYTES / 4] |= items[i] << i * ITEM_BYTES % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

WM_INLINE void copy_items(u32 to, patch p, i32 lines_to_write, i32 thread) {
    /* Neighbouring lanes go the way that memory does. */
    const bool goes_down = p.scan_stride < p.item_stride;
    const i32 unit = goes_down ? thread / LINES_AT_ONCE : thread % 8, valid = p.items - unit * UNIT_ITEMS;
    WM_ROLLED
    for (i32 top = goes_down ? thread % LINES_AT_ONCE : thread / 8; top < lines_to_write;
         top += UNITS_IN_FLIGHT * LINES_AT_ONCE) {
        u32 items[UNITS_IN_FLIGHT][UNIT_ITEMS];
        WM_UNROLL
        for (i32 i = 0; i < UNITS_IN_FLIGHT; i++) {
            const i32 line = top + i * LINES_AT_ONCE, count = line < p.lines ? valid : 0;
            const char *from = p.from + (line * p.scan_stride + unit * UNIT_ITEMS * p.item_stride) * ITEM_BYTES;
            WM_UNROLL
            for (i32 j = 0; j < UNIT_ITEMS; j++, from += p.item_stride * ITEM_BYTES)
                items[i][j] = j < count ? load_item(from, ITEM_BYTES) : 0;
        }
        WM_UNROLL
        for (i32 i = 0; i < UNITS_IN_FLIGHT; i++)
            if (top + i * LINES_AT_ONCE < lines_to_write)
                shared_store_4(to + unit_offset(top + i * LINES_AT_ONCE, unit), pack_unit(items[i]));
    }
}

/* A warp takes a line at a time. Unlike copy_items, it waits for none. */
WM_INLINE void copy_words(u32 to, patch p, i32 lines_to_write, i32 thread) {
    enum { WARPS = COPY_THREADS / 32 };
    const i32 item = thread % 32;
    const char *from = p.from + (thread / 32 * p.scan_stride + item) * 4;
#pragma unroll 4
    for (i32 line = thread / 32; line < lines_to_write; line += WARPS, from += WARPS * p.scan_stride * 4)
        async_load_if(true, to + (unit_offset(line, 0) ^ item * 4), from, 4, line < p.lines && item < p.items ? 4 : 0);
}

WM_INLINE void copy_patch(u32 to, patch p, i32 lines_to_write, i32 thread) {
    /* A vector that an operand ends within would reach past its memory. */
    const u32 line_bytes = wm_min(p.items, STRIP_DEPTH) * ITEM_BYTES;
    if (p.item_stride == 1 && ((u64)p.from | (u64)p.scan_stride * ITEM_BYTES | line_bytes) % 16 == 0)
        copy_vectors(to, p, lines_to_write, thread);
    else if (ITEM_BYTES == 4 && p.item_stride == 1)
        copy_words(to, p, lines_to_write, thread);
    else
        copy_items(to, p, lines_to_write, thread);
}

/* A tile's rows of an operand, from the tile's first place in K. */
typedef struct {
    const char *from;
    i64 row_stride, k_stride;
    i32 rows;
} panel;

WM_INLINE panel panel_of(const wm_view *view, wm_tile tile, i32 row, i32 rows) {
    return {(const char *)view->data + wm_offset(view, tile.group, row, tile.first_k) * ITEM_BYTES, view->row_stride,
            view->col_stride, rows};
}

/* Rows past the panel's end reach no valid result, so they are left as they are. Depth past its end must be zero. */
WM_INLINE void copy_strip(u32 to, panel *s, i32 depth, bool is_transposed, i32 thread) {
    WM_ROLLED
    for (i32 row = 0; is_transposed && row < s->rows; row += STRIP_DEPTH)
        copy_patch(to + row * LINE_BYTES,
                   {s->from + row * s->row_stride * ITEM_BYTES, s->k_stride, s->row_stride, depth, s->rows - row},
                   STRIP_DEPTH, thread);
    if (!is_transposed)
        copy_patch(to, {s->from, s->row_stride, s->k_stride, s->rows, depth}, s->rows, thread);
    s->from += s->k_stride * LINE_BYTES;
}
