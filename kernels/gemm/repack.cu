/* Copies, pads or transposes a few tensors. Whatever their alignment, nearly every load and store is of a whole unit.
 */
#include "ptx/control.h"
#include "shared/repack.h"

enum {
    BYTES = SPEC.element_bytes,
    EACH = REPACK_UNITS / PLAIN_THREADS,
    UNIT_ITEMS = UNIT_BYTES / BYTES,
    PART_BYTES = wm_min(BYTES, 4),         /* of an element, that are moved at once */
    ROW_UNITS = TURNED_LINES / UNIT_ITEMS, /* in a row of the source that a job transposes */
    PAST_THE_END = -1024,                  /* as the end of a source, for a unit that the copy does not have */
};

/* What goes into a unit: its bytes from `first` up to `end`, if its first byte were read at `from`. */
typedef struct {
    const char *from;
    i32 first, end;
} source;

/* The one or two units that it lies in. They may hold what is between lines, but nothing outside the tensor: those at
 * its ends are left for load_parts, as are elements that are not adjacent. */
typedef struct {
    u32 words[8], shift;
    bool is_left;
} loaded;

WM_INLINE loaded start_load(const wm_copy *c, source s, i64 step) {
    const i32 shift = (i32)((u64)s.from % UNIT_BYTES);
    const char *start = s.from - shift;
    const bool is_quick = step == BYTES && start >= c->from && start + 2 * UNIT_BYTES <= c->from_end;
    const uint4 *units = (const uint4 *)start, none = {};
    const uint4 low = is_quick && s.first < s.end ? units[0] : none;
    const uint4 high = is_quick && shift + s.end > UNIT_BYTES ? units[1] : none;
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, (u32)shift, !is_quick && s.first < s.end};
}

/* Here and below, bytes from the end on are zero. */
WM_INLINE uint4 finish_load(loaded x, i32 end) {
    u32 *w = x.words;
    WM_UNROLL
    for (i32 i = 0; i < 6; i++)
        w[i] = x.shift & 8 ? w[i + 2] : w[i];
    WM_UNROLL
    for (i32 i = 0; i < 5 && BYTES < 8; i++)
        w[i] = x.shift & 4 ? w[i + 1] : w[i];
    WM_UNROLL
    for (i32 i = 0; i < 4; i++) {
        const u32 word = BYTES < 4 ? __funnelshift_r(w[i], w[i + 1], x.shift * 8) : w[i];
        w[i] = word & __funnelshift_lc(~0U, 0, wm_max(0, 8 * (end - 4 * i)));
    }
    return make_uint4(w[0], w[1], w[2], w[3]);
}

WM_INLINE uint4 load_parts(source s, i64 step) {
    u32 parts[UNIT_BYTES / PART_BYTES], words[4] = {};
    WM_UNROLL
    for (i32 at = 0; at < UNIT_BYTES; at += PART_BYTES)
        parts[at / PART_BYTES] =
            at >= s.first && at < s.end ? load_item(s.from + at / BYTES * step + at % BYTES, PART_BYTES) : 0;
    WM_UNROLL
    for (i32 at = 0; at < UNIT_BYTES; at += PART_BYTES)
        words[at / 4] |= parts[at / PART_BYTES] << at % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

WM_INLINE void store_part(char *to, u32 value) {
    if (PART_BYTES == 1)
        *(u8 *)to = (u8)value;
    else if (PART_BYTES == 2)
        *(u16 *)to = (u16)value;
    else
        *(u32 *)to = value;
}

WM_INLINE void store_unit(const wm_copy *c, char *to, uint4 unit, source s) {
    if (c->padded_bytes ? s.end != PAST_THE_END : s.end - s.first == UNIT_BYTES) {
        *(uint4 *)to = unit;
        return;
    }
    if (s.first >= s.end)
        return;
    const u32 words[] = {unit.x, unit.y, unit.z, unit.w}, valid = (1U << s.end) - (1U << s.first);
    WM_UNROLL
    for (i32 word = 0; word < UNIT_BYTES; word += 4) {
        const bool is_whole = (~valid >> word & 15) == 0;
        if (is_whole)
            *(u32 *)(to + word) = words[word / 4];
        WM_UNROLL
        for (i32 at = word; at < word + 4 && BYTES < 4; at += PART_BYTES)
            if (!is_whole && valid >> at & 1)
                store_part(to + at, words[word / 4] >> at % 4 * 8);
    }
}

/* For the thread's unit number `i` of a job. */
WM_INLINE source straight_source(const wm_copy *c, u32 job, i32 i, char **to) {
    const u32 number = job * REPACK_UNITS + i * PLAIN_THREADS + threadIdx.x;
    const wm_digits unit = wm_split((i32)number, c->pieces), at = wm_split(unit.quotient, c->axes[0].size);
    const wm_line line = wm_line_at(c, at.rest, at.quotient);
    const i32 start = unit.rest * UNIT_BYTES - (i32)((u64)line.to % UNIT_BYTES);
    *to = line.to + start;
    return {line.from + start / BYTES * c->step, wm_max(0, -start),
            number < c->units ? wm_min(UNIT_BYTES, c->line_bytes - start) : PAST_THE_END};
}

WM_INLINE void copy_straight(const wm_copy *c, u32 job) {
    source sources[EACH];
    loaded units[EACH];
    char *to[EACH];
    u32 left = 0;
    WM_UNROLL
    for (i32 i = 0; i < EACH; i++) {
        sources[i] = straight_source(c, job, i, &to[i]);
        units[i] = start_load(c, sources[i], c->step);
        left |= units[i].is_left << i;
    }
    WM_UNROLL
    for (i32 i = 0; i < EACH; i++)
        if (!(left >> i & 1))
            store_unit(c, to[i], finish_load(units[i], sources[i].end), sources[i]);
    for (; left; left &= left - 1) {
        const source s = straight_source(c, job, WM_LOWEST_BIT(left), to);
        store_unit(c, *to, load_parts(s, c->step), s);
    }
}

/* The swizzle puts the rows that a warp gathers from at once into different banks. */
WM_INLINE u32 held_at(u32 row, u32 byte) {
    return row * (ROW_UNITS * UNIT_BYTES) + (byte ^ row / UNIT_ITEMS * UNIT_BYTES);
}

WM_INLINE uint4 gather_unit(const char *held, u32 line, u32 unit) {
    const char *first = held + held_at(unit * UNIT_ITEMS, line * BYTES);
    u32 words[4] = {};
    WM_UNROLL
    for (i32 at = 0; at < UNIT_BYTES; at += PART_BYTES)
        words[at / 4] |= load_item(first + at / BYTES * ROW_UNITS * UNIT_BYTES + at % BYTES, PART_BYTES) << at % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

/* What a job transposes: so many bytes of so many lines. */
typedef struct {
    wm_line corner;
    i32 lines, bytes;
} patch;

WM_INLINE source turned_source(const wm_copy *c, patch x, i32 i, u32 *held) {
    const u32 row = (i * PLAIN_THREADS + threadIdx.x) / ROW_UNITS, byte = threadIdx.x % ROW_UNITS * UNIT_BYTES;
    *held = held_at(row, byte);
    return {x.corner.from + row * c->step + byte, 0,
            (i32)row * BYTES < x.bytes ? wm_min(UNIT_BYTES, x.lines * BYTES - (i32)byte) : 0};
}

WM_INLINE void hold_patch(const wm_copy *c, patch x, char *held) {
    source sources[EACH];
    loaded units[EACH];
    u32 at[EACH], left = 0;
    WM_UNROLL
    for (i32 i = 0; i < EACH; i++) {
        sources[i] = turned_source(c, x, i, &at[i]);
        units[i] = start_load(c, sources[i], BYTES);
        left |= units[i].is_left << i;
    }
    __syncthreads(); /* The last job has been gathered. */
    WM_UNROLL
    for (i32 i = 0; i < EACH; i++)
        *(uint4 *)(held + at[i]) = finish_load(units[i], sources[i].end);
    for (; left; left &= left - 1) {
        const source s = turned_source(c, x, WM_LOWEST_BIT(left), at);
        *(uint4 *)(held + *at) = load_parts(s, BYTES);
    }
    __syncthreads();
}

WM_INLINE void copy_transposed(const wm_copy *c, u32 job) {
    __shared__ uint4 memory[REPACK_UNITS];
    char *held = (char *)memory;
    const wm_digits piece = wm_split((i32)job, c->pieces), band = wm_split(piece.quotient, c->bands);
    const i32 start = piece.rest * LINE_BYTES, bytes = wm_min(LINE_BYTES, c->line_bytes - start);
    const i32 lines = wm_min(TURNED_LINES, (i32)c->axes[0].size.value - band.rest * TURNED_LINES);
    const wm_line first = wm_line_at(c, band.rest * TURNED_LINES, band.quotient);
    const wm_line corner = {first.from + start / BYTES * c->step, first.to + start};
    hold_patch(c, {corner, lines, bytes}, held);
    if (c->padded_bytes || ((u64)corner.to | c->axes[0].to | bytes) % UNIT_BYTES == 0) {
        const u32 unit = threadIdx.x % 8;
        const bool exists = start + (i32)unit * UNIT_BYTES < wm_max(c->line_bytes, c->padded_bytes);
        WM_ROLLED
        for (i32 line = (i32)threadIdx.x / 8; line < lines && exists; line += PLAIN_THREADS / 8)
            *(uint4 *)(corner.to + line * c->axes[0].to + unit * UNIT_BYTES) = gather_unit(held, line, unit);
        return;
    }
    enum { LINE_PARTS = LINE_BYTES / PART_BYTES };
    const u32 at = threadIdx.x % LINE_PARTS * PART_BYTES;
    for (i32 line = (i32)threadIdx.x / LINE_PARTS; line < lines && (i32)at < bytes; line += PLAIN_THREADS / LINE_PARTS)
        store_part(corner.to + line * c->axes[0].to + at,
                   load_item(held + held_at(at / BYTES, line * BYTES + at % BYTES), PART_BYTES));
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS, 3)
    warpmill_kernel(const __grid_constant__ wm_repack_params p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    WM_ROLLED
    for (u32 number = blockIdx.x; number < p.jobs; number += gridDim.x) {
        const wm_copy *c = p.copies;
        u32 job = number;
        WM_ROLLED
        for (; job >= c->jobs; c++)
            job -= c->jobs;
        c->transposes ? copy_transposed(c, job) : copy_straight(c, job);
    }
}
