/* The time of the direct kernels for packed weights, and the layers that they serve. */
#pragma once
#include "plan/family.h"
#include "shared/direct.h"

/* The slots that a tile of one row takes in turn. */
static inline i32 wm_direct_choices(const wm_problem *p) {
    return p->routed.is_second ? p->m / wm_max(1, p->routed.tokens) : 1;
}

static inline bool wm_direct_can_sort(const wm_routed_kind *r, i32 slots) {
    return r->tokens <= MOST_DIRECT_TOKENS && slots <= MOST_BLOCK_SLOTS;
}

/* The blocks that an SM holds, of a plan whose spec, threads and shared memory are set. */
i32 wm_direct_blocks(const wm_device *device, const wm_plan *plan);

/* Sets the estimate and the reason of a complete plan. */
void wm_direct_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan);

/* Whether they are faster than a dispatch and the pipelined kernel, for experts of so many weights. */
bool wm_direct_gains(const wm_routed_kind *r, i32 slots, wm_format format, double weights);
