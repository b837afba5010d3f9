/* Turns what the dispatch found into the lists that combining_sm90.cu works from, and clears its counters.
 *
 * The kernel before this one let it start only once the dispatch had ended, so nothing here needs the wait. */
#include "ptx/control.h"
#include "shared/combining.h"

/* One warp. A lane takes neighbouring segments. */
WM_INLINE void list_ranges(const wm_list_jobs_params *p) {
    const i32 each = wm_ceil_div(p->segments, 32), first = lane_index() * each, end = wm_min(first + each, p->segments);
    u32 own = 0;
    for (i32 i = first; i < end; i++) {
        const i32 rows = p->offsets[i + 1] - p->offsets[i];
        own += rows > RANGE_ROWS ? 1 + wm_ceil_div(rows - RANGE_ROWS, RANGE_STEP) : rows > 0;
    }
    u32 total = own;
    WM_RUNNING_SUM(total);
    u32 *next = p->lists.ranges + (total - own);
    for (i32 i = first; i < end; i++)
        for (i32 row = p->offsets[i], last = p->offsets[i + 1];
             row<last; row += last - row> RANGE_ROWS ? RANGE_STEP : RANGE_ROWS)
            *next++ = (u32)row * MOST_EXPERTS + p->expert_of_segment[i];
    if (lane_index() == 31) {
        *next = (u32)p->offsets[p->segments] * MOST_EXPERTS;
        *p->lists.range_count = total;
        *p->lists.claims = 0;
    }
}

WM_INLINE void list_slot(const wm_list_jobs_params *p, i32 slot) {
    const i32 row = p->row_of_slot[slot];
    const float given = p->weights.type ? wm_get(&p->weights, 0, slot / p->top_k, slot % p->top_k) : 1;
    /* That of a bad slot is made NaN, and spoils its token. */
    p->lists.weights[slot] = row == SKIPPED ? NO_WEIGHT : row < 0 || isnan(given) ? 0x7FC00000 : wm_bits(given);
    if (row >= 0)
        p->lists.slot_of_row[row] = slot;
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
    warpmill_kernel(const __grid_constant__ wm_list_jobs_params p) {
    const i32 thread = (i32)(blockIdx.x * PLAIN_THREADS + threadIdx.x), threads = (i32)gridDim.x * PLAIN_THREADS;
    let_next_kernel_start();
    if (thread < 32)
        list_ranges(&p);
    for (i32 i = thread; i < p.counters; i += threads)
        p.lists.finished[i] = 0;
    for (i32 slot = thread; slot < p.slots; slot += threads)
        list_slot(&p, slot);
    if (thread == 0) /* The next kernel waits only for this one. */
        wait_for_previous_kernel();
}
