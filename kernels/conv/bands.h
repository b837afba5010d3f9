/* Stores results whose rows may start anywhere, from a band: eight rows, of which four lanes have a run each.
 *
 * A store costs as much as the sectors that it touches. Item by item, each would touch all of the band's. So the lanes
 * first trade pairs of values, until a store covers whole rows. */
#pragma once
#include "parts/results.h"
#include "ptx/control.h"

/* Where d lies the other way, the lanes already hold its neighbours. */
WM_INLINE bool trades_pairs(const wm_view *d) { return d->col_stride == 1; }

WM_INLINE void trade_pairs(const wm_view *d, float *v, i32 count) {
    if (!trades_pairs(d))
        return;
    WM_UNROLL
    for (i32 gap = count / 2; gap > 1; gap /= 2) {
        const i32 lanes_apart = 32 / count * gap;
        const bool is_later = lane_index() & lanes_apart;
        WM_UNROLL
        for (i32 i = 0; i < count; i++)
            if (!(i & gap)) {
                const float got = __shfl_xor_sync(~0U, is_later ? v[i] : v[i + gap], lanes_apart);
                v[i] = is_later ? got : v[i];
                v[i + gap] = is_later ? v[i + gap] : got;
            }
    }
}

/* After the trade, the band's row that has the pair at `i` of a run; and its place in that row's run. */
WM_INLINE i32 row_of_pair(const wm_view *d, i32 i, i32 count) {
    return trades_pairs(d) ? i * 8 / count + lane_index() / 4 % (16 / count) : lane_index() / 4;
}
WM_INLINE i32 place_of_pair(const wm_view *d, i32 i, i32 count) {
    return trades_pairs(d) ? lane_index() / (64 / count) * 2 : i;
}

WM_INLINE void write_pair(wm_view d, wm_place at, const float *v) {
    d.is_vector = trades_pairs(&d) && (u64)vector_at(&d, D_TYPE, at) % (2 * wm_type_bytes(D_TYPE)) == 0;
    write_values(&d, D_TYPE, false, at, v, 2);
}
