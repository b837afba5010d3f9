/* Which calls have their estimates fitted to timings behind an ordinary kernel, and not back to back. */
#pragma once
#include "base/device.h"
#include "plan/problem.h"

/* A model's linear layer or prenorm GEMM, so short that its start counts. bench/sweep.py draws from the same range. */
static inline bool wm_is_short_call(const wm_problem *p, const wm_device *device) {
    const bool is_linear = wm_has_blocks(p->b) ? p->layout == LAYOUT_DENSE && wm_scale_depth(p->b) == SCALE_BLOCK
                                               : p->layout == LAYOUT_BATCH && p->groups == 1 &&
                                                     (p->b.bits == 16 || p->b.type == TYPE_INT8);
    /* A b that lies across K has been timed in a model only on an H200. On an H100 that fit lost up to 25%. */
    const bool b_may_cross = is_linear && p->b.bits == 16 && device->memory_gb_per_s > 4000;
    return device->arch == 90 && (p->layout == LAYOUT_K_SHARES || (is_linear && p->m <= 2048)) && !p->conv &&
           !p->terms.schedule && p->a_order == ORDER_ALONG_K &&
           p->b_order <= (b_may_cross ? ORDER_ACROSS_K : ORDER_ALONG_K) && p->k > SCALE_BLOCK &&
           wm_bytes_of(p->a, (double)p->m * p->k) + wm_bytes_of(p->b, (double)p->n * p->k) < 2e8 &&
           wm_bytes_of(p->b, 2.0 * p->m * p->n * p->k) < 8e10;
}
