/* The spec and the shared memory of the slim kernel: barriers, all of a tile's scales, and then the ring. */
#pragma once
#include "shared/params.h"
#include "shared/spec.h"

WM_SPEC(wm_slim_spec, WM_TILED_FIELDS, strips); /* strips: in a stage */

enum { SLIM_STAGES = 16, SLIM_SCALES_AT = SLIM_STAGES * 16 };

/* The scales of b that are kept for each strip: one, or one for each 8 columns if a tile may span two blocks. */
WM_CONSTEXPR i32 wm_slim_b_scales(i32 tile_n) { return SCALE_BLOCK % tile_n ? tile_n / 8 : 1; }

/* A stage has the lines of a for each strip, and then those of b. `a_rows` is a multiple of 8. */
WM_CONSTEXPR i32 wm_slim_stage_bytes(wm_slim_spec s, i32 a_rows) { return s.strips * (a_rows + s.tile_n) * LINE_BYTES; }
