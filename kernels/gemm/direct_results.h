/* What the direct kernels of a layer do with a tile's sums. A lane has one column. */
#pragma once
#include "gemm/direct_rounds.h"

enum { IS_SECOND = SPEC.is_second, IS_GATED = SPEC.pairs != PAIRS_NONE };

/* `place` counts a tile's gates and then its ups. */
WM_INLINE float bias_of(const wm_direct_params *p, share s, i32 place) {
    [[maybe_unused]] const i32 col = place / RUN_ROWS * p->n + wm_min(s.col + place % RUN_ROWS, p->n - 1);
    return SPEC.row_bias_type ? wm_load(p->bias.data, wm_offset(&p->bias, s.group, 0, col), SPEC.row_bias_type) : 0;
}

/* By a whole warp. `row` is a slot, or in the second GEMM a token. */
WM_INLINE void store_row(const wm_direct_params *p, i32 row, i32 first_col, float sum) {
    enum { TO_UP = RUNS == 2 ? RUN_ROWS : 1, IS_INTERLEAVED = SPEC.pairs == PAIRS_INTERLEAVED };
    const float up = IS_GATED ? __shfl_xor_sync(~0U, sum, TO_UP) : 0;
    const i32 col = moved_back(p, first_col) + lane_index();
    if (lane_index() < RUN_ROWS && col >= first_col && col < p->n && !(IS_INTERLEAVED && col % 2))
        wm_set(&p->d, 0, row, col >> IS_INTERLEAVED,
               IS_SECOND  ? sum * p->factor
               : IS_GATED ? wm_apply_gate(SPEC.activation, p->gate, sum, up)
                          : wm_activate_gate(SPEC.activation, p->gate, sum));
}
