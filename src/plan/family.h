/* What the planner asks of a family of kernels. */
#pragma once
#include "plan/plan.h"

typedef void wm_config_visitor(void *context, const wm_config *config);

typedef struct {
    /* NULL if the family can run the problem, or else why not. */
    const char *(*declines)(const wm_problem *problem, const wm_device *device);
    /* Visits the configs worth considering. Some may prove not to fit. */
    void (*candidates)(const wm_problem *problem, const wm_device *device, wm_config_visitor *visit, void *context);
    /* Completes and costs a plan whose config is set. Returns NULL, or why it does not fit. */
    const char *(*complete)(const wm_problem *problem, const wm_device *device, wm_plan *plan);
} wm_family;

extern const wm_family wm_sm90_family, wm_general_family;

static inline i32 wm_usable_sms(const wm_problem *problem, const wm_device *device) {
    return problem->sm_budget ? wm_min(problem->sm_budget, device->sms) : device->sms;
}

/* The most blocks that a persistent grid may have. The GPU spreads blocks over SMs, so a budget caps their number. */
static inline i32 wm_block_limit(const wm_problem *problem, const wm_device *device, i32 resident) {
    const i32 sms = wm_usable_sms(problem, device);
    return sms < device->sms ? sms : sms * resident;
}

/* No fewer than the problem's tiles, whatever its groups turn out to be. */
i64 wm_most_tiles(const wm_problem *problem, i32 tile_m, i32 tile_n);
