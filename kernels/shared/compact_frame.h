/* The argument and the shared memory of the compact kernel, for the planner and the kernel alike. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

enum { STRIP_RUNS = 4, FRAGMENT_BYTES = 32 * 16 }; /* a strip of eight columns of the filters, as the lanes want it */

/* `warps` is the most that a block may have. */
WM_SPEC(wm_compact_spec, WM_TILED_FIELDS, warps);

enum { MOST_PHASES = 9 };

/* The host divides, as a short call would spend a fifth of its time on that. */
typedef struct {
    wm_gemm_params gemm;
    wm_divisor jobs, across, runs; /* of a phase; the tiles of a row; the runs of a tap */
    i32 each, spare;               /* a job's tiles, and the jobs that have one more */
    struct {
        wm_window window;
        i32 strips;
        wm_divisor by_strips;
    } phases[MOST_PHASES];
} wm_compact_params;

/* A run is eight channels of a tap. */
WM_INLINE i32 wm_runs_of_tap(const wm_conv *c) { return wm_ceil_div(wm_tap_channels(c), 8); }

/* Each run has a spot in the image and one in the filters. Then come the fragments. */
WM_CONSTEXPR i32 wm_fragments_at(i32 strips) { return strips * STRIP_RUNS * 32; }
