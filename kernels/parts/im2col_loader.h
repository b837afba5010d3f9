/* The TMA loader of a convolution. An image comes in TMA's im2col mode, which writes one line for each window of a
 * run, and zeros where a window hangs over the edge. A strip lies within one tap. */
#pragma once
#include "parts/tma_loader.h"

WM_INLINE wm_pixel corner_of_window(const block *b, i32 number) {
    const wm_conv_params *c = &b->p->gemm.conv;
    const wm_pixel at = wm_pixel_at(c, number);
    return {at.outer, at.down * wm_window_stride(SPEC.pass, c->shape.axes[DOWN]) + b->p->corners[DOWN],
            at.across * wm_window_stride(SPEC.pass, c->shape.axes[ACROSS]) + b->p->corners[ACROSS]};
}

/* For fprop and dgrad, whose depth runs over the taps. b's map has a matrix for each. */
WM_INLINE ring load_taps(const block *b, wm_tile tile, ring r) {
    const wm_conv_params *c = &b->p->gemm.conv;
    const wm_window w = wm_window_of(c, SPEC.pass, tile.group);
    const i32 rows = rows_to_load(b, tile), box_rows = b->p->box_rows, is_shared = PAIR == PAIR_ACROSS;
    const i32 first_row = is_shared ? b->rank * box_rows : 0, width = c->shape.axes[ACROSS].taps;
    const wm_pixel first = corner_of_window(b, tile.row + first_row);
    weight_box box = weight_box_of(b, tile);
    /* The tap is followed by what it adds to the corner, and by its matrix. Few registers are left for more. */
    wm_tap at = wm_tap_at(c, w.taps_across, tile.first_k);
    const i32 left = w.across.origin - b->p->corners[ACROSS], right = left + w.across.count * w.across.hop;
    const i32 to_next_line = w.down.skip * width - w.across.count * w.across.skip;
    box.group = (w.down.first + at.down * w.down.skip) * width + w.across.first + at.across * w.across.skip;
    at = {w.down.origin - b->p->corners[DOWN] + at.down * w.down.hop, left + at.across * w.across.hop, at.channel};
    WM_ROLLED
    for (i32 depth = tile.depth; depth > 0; depth -= STRIP_DEPTH, r = ring_next(b, r)) {
        ring_wait_empty(b, r);
        barrier_expect(ring_full(b, r), (rows + box.arriving) * (LINE_BYTES / 4 * (4 - SPEC.idle_quarters)));
        if (first_row < rows)
            tma_load_pixels(ring_operands(b, r) + first_row * LINE_BYTES, ring_full(b, r), &b->p->a_map, first, at,
                            is_shared);
        load_weights(b, tile, box, (i32)((u32)at.channel / STRIP_DEPTH), r);
        WM_ROLLED
        for (i32 row = first_row + (box_rows << is_shared); row < rows; row += box_rows << is_shared)
            tma_load_pixels(ring_operands(b, r) + row * LINE_BYTES, ring_full(b, r), &b->p->a_map,
                            corner_of_window(b, tile.row + row), at, is_shared);
        at.channel += STRIP_DEPTH;
        if (at.channel == c->shape.pitch) {
            at = {at.down, at.across + w.across.hop, 0};
            box.group += w.across.skip;
        }
        if (at.across == right) {
            at = {at.down + w.down.hop, left, 0};
            box.group += to_next_line;
        }
    }
    return r;
}

/* For wgrad, whose depth runs over the pixels. Each square of b is one tap's, and a pair that shares b loads every
 * other one each. */
WM_INLINE ring load_pixels(const block *b, wm_tile tile, ring r) {
    enum { IS_SHARED = PAIR == PAIR_DOWN, SQUARES = wm_ceil_div(TILE_N, SQUARE << IS_SHARED) };
    const wm_conv_params *c = &b->p->gemm.conv;
    const i32 rows = rows_to_load(b, tile), cols = weight_box_of(b, tile).arriving,
              left = IS_SHARED ? b->rank * SQUARE : 0;
    const strip_range strips = strips_of(b, tile);
    const i32 channels = in_boxes(c->shape.inputs);
    const i32 tap_ends = (i32)(wm_divide((u32)(tile.col + cols), c->pitch) - wm_divide((u32)tile.col, c->pitch));
    const i32 arriving = rows + cols - tap_ends * (c->shape.pitch - channels);
    wm_tap taps[SQUARES];
    WM_UNROLL
    for (i32 i = 0; i < SQUARES; i++) {
        const wm_tap at = wm_tap_at(c, c->taps_across, tile.col + left + (i * SQUARE << IS_SHARED));
        taps[i] = {at.down * c->shape.axes[DOWN].dilation, at.across * c->shape.axes[ACROSS].dilation, at.channel};
    }
    WM_ROLLED
    for (i32 strip = strips.first; strip <= strips.last; strip++, r = ring_next(b, r)) {
        const wm_pixel first = corner_of_window(b, strip * STRIP_DEPTH);
        ring_wait_empty(b, r);
        barrier_expect(ring_full(b, r), arriving * LINE_BYTES);
        WM_UNROLL
        for (i32 i = 0, col = left; i < SQUARES; i++, col += SQUARE << IS_SHARED)
            if (col < cols)
                tma_load_pixels(ring_operands(b, r) + A_BYTES + col * LINE_BYTES, ring_full(b, r),
                                taps[i].channel + SQUARE > channels ? &b->p->b_end_map : &b->p->b_map, first, taps[i],
                                IS_SHARED);
        load_activations(b, tile, rows, strip, r);
    }
    return r;
}

WM_INLINE void load_windows(const block *b) {
    ring r = {0, 0};
    wait_for_previous_kernel();
    for (u32 turn = 0; may_have_tile(turn); turn++) {
        const wm_tile tile = queue_get(b, turn);
        if (!tile.readers)
            break;
        r = SPEC.pass == PASS_WGRAD ? load_pixels(b, tile, r) : load_taps(b, tile, r);
        queue_release(b, turn, true);
    }
    outlive_releases(b, r);
}
