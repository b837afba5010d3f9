/* Copies of tensors from one layout to another, at any alignment. A line is a run of elements that are adjacent in the
 * copy, and a unit 16 aligned bytes of one. */
#pragma once
#include "shared/params.h"

enum {
    MOST_COPIES = 4, /* in one launch */
    UNIT_BYTES = 16,
    REPACK_UNITS = 4 * PLAIN_THREADS, /* in a job, which a block takes at once */
    /* A job that transposes takes LINE_BYTES of so many lines. */
    TURNED_LINES = REPACK_UNITS * UNIT_BYTES / LINE_BYTES,
};

/* Strides are in bytes. */
typedef struct {
    wm_divisor size;
    i64 from, to;
} wm_copy_axis;

typedef struct {
    const char *from, *from_end;
    char *to;
    wm_copy_axis axes[3]; /* that number the lines, the fastest first */
    i64 step;             /* in the source, from one element of a line to the next */
    i32 line_bytes;
    i32 padded_bytes;  /* If not 0, the lines start on a unit, and are filled up with zeros to so many. */
    i32 transposes;    /* 1 if the source's adjacent elements are those along the first axis */
    wm_divisor pieces; /* of a line: the units that it may touch, or the jobs that transpose it */
    wm_divisor bands;  /* of TURNED_LINES along the first axis */
    u32 units, jobs;
} wm_copy;

typedef struct {
    wm_copy copies[MOST_COPIES];
    i32 count, element_bytes;
    u32 jobs;
} wm_repack_params;
WM_STATIC_ASSERT(sizeof(wm_repack_params) == 592, "host and device layouts differ");

typedef struct {
    const char *from;
    char *to;
} wm_line;

/* `outer` numbers the places on the last two axes. */
WM_INLINE wm_line wm_line_at(const wm_copy *c, i32 inner, i32 outer) {
    wm_line line = {c->from + inner * c->axes[0].from, c->to + inner * c->axes[0].to};
    if (outer) {
        const wm_digits at = wm_split(outer, c->axes[1].size);
        line.from += at.rest * c->axes[1].from + at.quotient * c->axes[2].from;
        line.to += at.rest * c->axes[1].to + at.quotient * c->axes[2].to;
    }
    return line;
}
