/* Copies a strip of a panel as lines.h does, but by a fixed row of cp.async, which can lie among the products. It takes
 * operands that lie in vectors, and those of any strides whose items are a word or more. */
#pragma once
#include "parts/warp_product.h"

WM_CONSTEXPR bool goes_by_items(bool of_a) { return of_a ? SPEC.a_by_threads : SPEC.b_by_threads; }

WM_INLINE bool ends_within_vector(const panel *s, bool of_a) {
    return is_transposed(of_a) && !goes_by_items(of_a) && s->rows % UNIT_ITEMS != 0;
}

/* `is_whole` promises a strip's depth, and that no vector is cut. Rows past the panel's end are left as they are. */
WM_INLINE void copy_strip_if(bool condition, u32 to, panel *s, bool of_a, i32 depth, bool is_whole) {
    const bool is_across = is_transposed(of_a);
    const i32 size = goes_by_items(of_a) ? ITEM_BYTES : 16, at_once = COPY_THREADS * size / LINE_BYTES;
    const i32 rows = of_a ? TILE_M : TILE_N, lines = is_across ? STRIP_DEPTH : rows;
    const u32 thread = is_whole ? threadIdx.x : opaque(threadIdx.x); /* Hoisted addresses would spill. */
    const i32 line = (i32)(thread * size / LINE_BYTES), item = (i32)(thread * size % LINE_BYTES / ITEM_BYTES);
    /* A square of FP64 may have fewer lines than the threads take at once. They then take several. */
    const i32 beside = is_across && lines < at_once ? line / lines * lines : 0;
    const i32 rows_left = condition ? s->rows - (is_across ? beside + item : line) : 0;
    const i32 depth_left = wm_min(depth, STRIP_DEPTH) - (is_across ? line - beside : item);
    const i64 pitch = (is_across ? s->k_stride : s->row_stride) * ITEM_BYTES, step = (!goes_by_items(of_a) ? 1
                                                                                      : is_across ? s->row_stride
                                                                                                  : s->k_stride) *
                                                                                     ITEM_BYTES;
    const char *from = s->from + (line - beside) * pitch + (beside + item) * step;
    to = opaque(to + (unit_offset(line, 0) ^ item * ITEM_BYTES));
    WM_UNROLL
    for (i32 top = 0; top < lines; top += at_once, from += at_once * pitch) {
        asm volatile("" : "+l"(from)); /* Or else each line's offset is hoisted into registers of its own. */
        WM_UNROLL
        for (i32 square = 0; square < rows; square += wm_max(lines, at_once)) {
            const i32 items = !is_across ? wm_max(0, depth_left) : top < depth_left ? rows_left - square : 0;
            const i32 read = !goes_by_items(of_a)                 ? wm_min(size, items * ITEM_BYTES)
                             : (is_across ? top : 0) < depth_left ? size
                                                                  : 0;
            async_load_if((is_across ? square : top) < rows_left, (to ^ top % 8 * 16) + (square + top) * LINE_BYTES,
                          from + square * step, size, is_whole ? size : read);
        }
    }
    s->from += condition ? (is_across ? pitch : step) * STRIP_DEPTH : 0;
}
