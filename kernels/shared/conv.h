/* A convolution as a GEMM whose operands are never stored.
 *
 *     pass     rows of d       columns of d    depth           a    b    d
 *     fprop    pixels of y     K               taps x C        x    w    y
 *     dgrad    pixels of x     C               taps x K        y    w    x
 *     wgrad    K               taps x C        pixels of y     y    x    w
 *
 * With a stride, a pixel of x meets only some of the taps. Those that meet the same ones form a phase, and each phase
 * is a group of dgrad, with a depth of its own. All phases have as many rows as the largest. */
#pragma once
#include "shared/tiles.h"
#include "shared/view.h"

enum { PASS_NONE, PASS_FPROP, PASS_DGRAD, PASS_WGRAD };
enum { DOWN, ACROSS };

/* No padded size, stride or dilation is larger, so two coordinates can be added even if they are NOWHERE. */
enum { LARGEST_EXTENT = 1 << 29, NOWHERE = -(1 << 30) };

typedef struct {
    i32 input, output, taps; /* the sizes of x, y and w */
    i32 stride, padding, dilation;
} wm_axis;

typedef struct {
    i32 pass, batch;
    i32 inputs, outputs; /* channels: C and K */
    i32 pitch;           /* from one tap to the next among taps x channels; those past the last channel are zero */
    wm_axis axes[2];
} wm_conv;

WM_INLINE i32 wm_tap_channels(const wm_conv *c) { return c->pass == PASS_DGRAD ? c->outputs : c->inputs; }

/* These are for one axis. */
WM_INLINE i32 wm_phases(i32 pass, wm_axis x) { return pass == PASS_DGRAD ? wm_max(1, wm_min(x.stride, x.input)) : 1; }
WM_INLINE i32 wm_places(i32 pass, wm_axis x) { return pass == PASS_DGRAD ? wm_ceil_div(x.input, x.stride) : x.output; }
WM_INLINE i32 wm_window_stride(i32 pass, wm_axis x) { return pass == PASS_DGRAD ? 1 : x.stride; }

/* The first pixel that the window at place 0 may meet, in any phase; and how much further its last may be. */
WM_INLINE i32 wm_corner(i32 pass, wm_axis x) {
    const i32 distance = x.padding - (x.taps - 1) * x.dilation;
    return pass != PASS_DGRAD ? -x.padding : distance < 0 ? -(-distance / x.stride) : wm_ceil_div(distance, x.stride);
}

WM_INLINE i32 wm_reach(i32 pass, wm_axis x) {
    return pass == PASS_DGRAD ? wm_ceil_div(x.padding, x.stride) - wm_corner(pass, x) : (x.taps - 1) * x.dilation;
}

/* How far past the image's last pixel a window's corner may be. There may be fewer outputs than would fit. */
WM_INLINE i32 wm_last_corner(i32 pass, wm_axis x) {
    return pass == PASS_DGRAD ? wm_corner(pass, x) + wm_places(pass, x) - x.output
                              : wm_min(x.padding - wm_reach(pass, x), x.output * x.stride - x.padding - x.input);
}

/* What kernels are told. */
typedef struct {
    wm_conv shape;
    wm_divisor places[2], strides[2], phases_across, pitch, taps_across;
    i32 periods[2], hops[2]; /* from one tap of a phase to the next: in w, and in y */
} wm_conv_params;

WM_INLINE wm_conv_params wm_conv_params_of(const wm_conv *c) {
    wm_conv_params p = {.shape = *c};
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        const wm_axis x = c->axes[axis];
        i32 common = x.stride;
        for (i32 other = x.dilation, rest; other; common = other, other = rest)
            rest = common % other;
        p.places[axis] = wm_divisor_of((u32)wm_max(1, wm_places(c->pass, x)));
        p.strides[axis] = wm_divisor_of((u32)x.stride);
        p.periods[axis] = x.stride / common;
        p.hops[axis] = x.dilation / common;
    }
    p.phases_across = wm_divisor_of((u32)wm_phases(c->pass, c->axes[ACROSS]));
    p.pitch = wm_divisor_of((u32)wm_max(1, c->pitch));
    p.taps_across = wm_divisor_of((u32)c->axes[ACROSS].taps);
    return p;
}

/* ---- Windows ---- */

/* Tap u is number first + u * skip of w. At place i it meets number i * wm_window_stride + origin + u * hop. */
typedef struct {
    i32 count, first, skip, origin, hop;
} wm_taps;

typedef struct {
    wm_taps down, across;
    wm_divisor taps_across;
} wm_window;

WM_INLINE wm_taps wm_taps_of(const wm_conv_params *p, i32 pass, i32 axis, i32 phase) {
    const wm_axis x = p->shape.axes[axis];
    wm_taps taps = {x.taps, 0, 1, -x.padding, x.dilation};
    if (pass != PASS_DGRAD)
        return taps;
    /* They are taken from the last, so that the pixels which they meet ascend. */
    if (x.stride == 1) { /* The rest would take a tenth of a short call. */
        const wm_taps all = {x.taps, x.taps - 1, -1, x.padding - (x.taps - 1) * x.dilation, x.dilation};
        return all;
    }
    taps.count = 0;
    taps.skip = -p->periods[axis];
    taps.hop = p->hops[axis];
    WM_ROLLED
    for (i32 tap = x.taps - 1; tap >= wm_max(0, x.taps - p->periods[axis]); tap--) {
        const i32 distance = phase + x.padding - tap * x.dilation, size = distance < 0 ? -distance : distance;
        const i32 places = (i32)wm_divide((u32)size, p->strides[axis]);
        if (places * x.stride == size) {
            taps.first = tap;
            taps.origin = distance < 0 ? -places : places;
        }
        taps.count |= places * x.stride == size;
    }
    taps.count *= taps.first / p->periods[axis] + 1;
    return taps;
}

typedef struct {
    i32 quotient, rest;
} wm_digits;

WM_INLINE wm_digits wm_split(i32 number, wm_divisor base) {
    const i32 quotient = (i32)wm_divide((u32)number, base);
    const wm_digits digits = {quotient, number - quotient * (i32)base.value};
    return digits;
}

WM_INLINE wm_window wm_window_of(const wm_conv_params *p, i32 pass, i32 group) {
    const wm_digits phase = wm_split(group, p->phases_across);
    wm_window w = {wm_taps_of(p, pass, DOWN, phase.quotient), wm_taps_of(p, pass, ACROSS, phase.rest), p->taps_across};
    if (pass == PASS_DGRAD && p->shape.axes[ACROSS].stride > 1)
        w.taps_across = wm_divisor_of((u32)wm_max(1, w.across.count));
    return w;
}

/* The schedule gives every phase the depth of the deepest. */
WM_INLINE void wm_fit_to_phase(const wm_conv_params *p, i32 pass, wm_tile *tile) {
    if (pass != PASS_DGRAD)
        return;
    const wm_window w = wm_window_of(p, pass, tile->group);
    tile->depth = wm_max(0, wm_min(tile->depth, w.down.count * w.across.count * p->shape.pitch - tile->first_k));
}

/* A pixel's image and its place there; or a tap of the window and a channel. */
typedef struct {
    i32 outer, down, across;
} wm_pixel;

typedef struct {
    i32 down, across, channel;
} wm_tap;

WM_INLINE wm_pixel wm_pixel_at(const wm_conv_params *p, i32 number) {
    const wm_digits low = wm_split(number, p->places[ACROSS]), high = wm_split(low.quotient, p->places[DOWN]);
    const wm_pixel pixel = {high.quotient, high.rest, low.rest};
    return pixel;
}

WM_INLINE wm_tap wm_tap_at(const wm_conv_params *p, wm_divisor taps_across, i32 number) {
    const wm_digits low = wm_split(number, p->pitch), high = wm_split(low.quotient, taps_across);
    const wm_tap tap = {high.quotient, high.rest, low.rest};
    return tap;
}

/* ---- Operands ---- */

/* What a row of an operand, or a place in its depth, adds to an element's offset and to its pixel's coordinates. */
typedef struct {
    i64 offset;
    i32 down, across;
} wm_spot;

WM_INLINE wm_spot wm_spot_at(const wm_view *view, bool exists, i32 outer, i32 down, i32 across, i32 channel) {
    wm_spot spot = {0, NOWHERE, 0};
    if (exists) {
        spot.offset = wm_offset(view, outer, across, channel) + down * view->scan_stride;
        spot.down = down;
        spot.across = across;
    }
    return spot;
}

WM_INLINE wm_spot wm_pixel_spot(const wm_conv_params *p, const wm_view *view, bool has_stride, i32 number) {
    const wm_pixel at = wm_pixel_at(p, number);
    const bool exists = at.outer < p->shape.batch;
    return wm_spot_at(view, exists, at.outer, at.down * (has_stride ? p->shape.axes[DOWN].stride : 1),
                      at.across * (has_stride ? p->shape.axes[ACROSS].stride : 1), 0);
}

/* In w if `is_filter`, else in the image. */
WM_INLINE wm_spot wm_tap_spot(const wm_conv_params *p, i32 pass, const wm_window *w, const wm_view *view,
                              bool is_filter, i32 number) {
    const wm_tap at = wm_tap_at(p, w->taps_across, number);
    const bool is_dgrad = pass == PASS_DGRAD;
    const bool exists = at.down < w->down.count && at.channel < (is_dgrad ? p->shape.outputs : p->shape.inputs);
    const i32 down = exists ? at.down : 0;
    if (is_filter)
        return wm_spot_at(view, exists, is_dgrad ? at.channel : 0, w->down.first + down * w->down.skip,
                          w->across.first + at.across * w->across.skip, is_dgrad ? 0 : at.channel);
    return wm_spot_at(view, exists, 0, w->down.origin + down * w->down.hop,
                      w->across.origin + at.across * w->across.hop, at.channel);
}

/* `view` is that of a if `of_a`, else that of b. `number` may be past the end. */
WM_INLINE wm_spot wm_row_spot(const wm_conv_params *p, i32 pass, const wm_window *w, const wm_view *view, bool of_a,
                              i32 number) {
    if (pass == PASS_WGRAD)
        return of_a ? wm_spot_at(view, number < p->shape.outputs, 0, 0, 0, number)
                    : wm_tap_spot(p, pass, w, view, false, number);
    if (of_a)
        return wm_pixel_spot(p, view, pass == PASS_FPROP, number);
    return pass == PASS_FPROP ? wm_spot_at(view, number < p->shape.outputs, number, 0, 0, 0)
                              : wm_spot_at(view, number < p->shape.inputs, 0, 0, 0, number);
}

WM_INLINE wm_spot wm_depth_spot(const wm_conv_params *p, i32 pass, const wm_window *w, const wm_view *view, bool of_a,
                                i32 number) {
    return pass == PASS_WGRAD ? wm_pixel_spot(p, view, !of_a, number) : wm_tap_spot(p, pass, w, view, !of_a, number);
}

/* The height or width of an operand's tensor. */
WM_INLINE i32 wm_extent(const wm_conv *c, i32 pass, bool of_a, i32 axis) {
    const wm_axis x = c->axes[axis];
    return of_a ? (pass == PASS_FPROP ? x.input : x.output) : pass == PASS_WGRAD ? x.input : x.taps;
}

/* If not, the element is zero. */
WM_INLINE bool wm_is_inside(const wm_conv *c, i32 pass, bool of_a, wm_spot one, wm_spot other) {
    return (u32)(one.down + other.down) < (u32)wm_extent(c, pass, of_a, DOWN) &&
           (u32)(one.across + other.across) < (u32)wm_extent(c, pass, of_a, ACROSS);
}

/* ---- Results ---- */

/* From a place in the GEMM's d to one in the tensor. A run of wgrad lies within one tap, since pitch is a multiple of
 * its length. */
WM_INLINE wm_place wm_place_in_tensor(const wm_conv_params *p, i32 pass, wm_place at) {
    if (pass == PASS_WGRAD) {
        const wm_tap tap = wm_tap_at(p, p->taps_across, at.col);
        const wm_place in_w = {at.row, tap.across, tap.channel, wm_min(at.valid, p->shape.inputs - tap.channel),
                               tap.down};
        return in_w;
    }
    if (pass == PASS_NONE)
        return at;
    const wm_pixel pixel = wm_pixel_at(p, at.row);
    wm_place in_image = {pixel.outer, pixel.across, at.col, at.valid, pixel.down};
    if (pass == PASS_DGRAD) {
        const wm_axis *x = p->shape.axes;
        const wm_digits phase = wm_split(at.group, p->phases_across);
        in_image.scan = pixel.down * x[DOWN].stride + phase.quotient;
        in_image.row = pixel.across * x[ACROSS].stride + phase.rest;
        in_image.valid = in_image.scan < x[DOWN].input && in_image.row < x[ACROSS].input ? at.valid : 0;
    }
    return in_image;
}
