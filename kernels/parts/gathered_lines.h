/* Copies a strip of a convolution's operand to the lines of a stage, working out where each element lies. */
#pragma once
#include "parts/lines.h"
#include "parts/results.h"
#include "ptx/control.h"

/* Lines and items are rows of the operand and places in its depth, or if it is transposed, the reverse. */
typedef struct {
    const wm_gemm_params *p;
    const wm_window *window;
    bool of_a, is_transposed;
    i32 first_line, first_item;
} gathering;

WM_INLINE const wm_view *view_of(gathering g) { return g.of_a ? &g.p->a : &g.p->b; }

WM_INLINE wm_spot spot_of(gathering g, bool is_line, i32 number) {
    number += is_line ? g.first_line : g.first_item;
    return is_line != g.is_transposed ? wm_row_spot(&g.p->conv, PASS, g.window, view_of(g), g.of_a, number)
                                      : wm_depth_spot(&g.p->conv, PASS, g.window, view_of(g), g.of_a, number);
}

/* Finding a line takes two divisions, so each lane finds one and they pass them round. */
WM_INLINE wm_spot spot_of_lane(wm_spot mine, i32 lane, i32 lanes) {
    return {__shfl_sync(~0U, mine.offset, lane, lanes), __shfl_sync(~0U, mine.down, lane, lanes),
            __shfl_sync(~0U, mine.across, lane, lanes)};
}

/* Each unit is 16 aligned bytes of one pixel. */
WM_INLINE void gather_vectors(u32 to, gathering g, i32 lines, i32 thread) {
    const wm_spot item = spot_of(g, false, thread % 8 * UNIT_ITEMS);
    const char *start = (const char *)view_of(g)->data + item.offset * ITEM_BYTES;
    WM_UNROLL
    for (i32 top = 0; top < lines; top += 8 * LINES_AT_ONCE) {
        const wm_spot mine = spot_of(g, true, top + thread / 8 + thread % 8 * LINES_AT_ONCE);
        WM_UNROLL
        for (i32 i = 0; i < wm_min(8, wm_ceil_div(lines - top, LINES_AT_ONCE)); i++) {
            const wm_spot line = spot_of_lane(mine, i, 8);
            if (lines % LINES_AT_ONCE == 0 || top + i * LINES_AT_ONCE + thread / 8 < lines)
                vector_load_or_zero(to + unit_offset(thread / 8, thread % 8) + (top + i * LINES_AT_ONCE) * LINE_BYTES,
                                    start + line.offset * ITEM_BYTES,
                                    wm_is_inside(&g.p->conv.shape, PASS, g.of_a, line, item));
        }
    }
}

/* A warp takes a line at a time, and each lane one word of it. Narrower items pass through registers. */
WM_INLINE void gather_items(u32 to, gathering g, i32 lines, i32 thread) {
    enum { WORD_ITEMS = wm_max(1, 4 / ITEM_BYTES), WARPS = COPY_THREADS / 32 };
    const i32 lane = thread % 32, each = lines / WARPS, in_flight = wm_min(8, each);
    wm_spot items[WORD_ITEMS];
    WM_UNROLL
    for (i32 i = 0; i < WORD_ITEMS; i++)
        items[i] = spot_of(g, false, lane * 4 / ITEM_BYTES + i);
    const wm_spot mine = spot_of(g, true, thread / 32 * each + lane);
    const char *start = (const char *)view_of(g)->data + lane * 4 % ITEM_BYTES;
    WM_ROLLED
    for (i32 top = 0; top < each; top += in_flight) {
        u32 loaded[8][4] = {}, places[8];
        WM_UNROLL
        for (i32 i = 0; i < in_flight; i++) {
            const wm_spot line = spot_of_lane(mine, top + i, 32);
            places[i] = to + unit_offset(thread / 32 * each + top + i, lane / 4) + lane % 4 * 4;
            WM_UNROLL
            for (i32 j = 0; j < WORD_ITEMS; j++) {
                const bool is_inside = wm_is_inside(&g.p->conv.shape, PASS, g.of_a, line, items[j]);
                const char *from = start + (line.offset + items[j].offset) * ITEM_BYTES;
                if (ITEM_BYTES >= 4)
                    async_load_if(true, places[i], from, 4, is_inside ? 4 : 0);
                else if (is_inside)
                    loaded[i][j] = load_item(from, ITEM_BYTES);
            }
        }
        WM_UNROLL
        for (i32 i = 0; ITEM_BYTES < 4 && i < in_flight; i++)
            shared_store(places[i], loaded[i][0] | loaded[i][1] << 32 / wm_max(2, WORD_ITEMS) | loaded[i][2] << 16 |
                                        loaded[i][3] << 24);
    }
}

/* `rows` is a constant, and at most 32 for each warp. */
WM_INLINE void gather_strip(u32 to, const wm_gemm_params *p, const wm_window *window, bool of_a, i32 row, i32 rows,
                            i32 k) {
    const bool is_transposed = of_a ? SPEC.a_transposed : SPEC.b_transposed;
    WM_ROLLED
    for (i32 done = 0; done < rows; done += is_transposed ? STRIP_DEPTH : rows) {
        const gathering g = {p, window, of_a, is_transposed, is_transposed ? k : row, is_transposed ? row + done : k};
        if (of_a ? SPEC.a_by_threads : SPEC.b_by_threads)
            gather_items(to + done * LINE_BYTES, g, is_transposed ? STRIP_DEPTH : rows, (i32)threadIdx.x);
        else
            gather_vectors(to + done * LINE_BYTES, g, is_transposed ? STRIP_DEPTH : rows, (i32)threadIdx.x);
    }
}
