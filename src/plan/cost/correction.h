/* Small fitted networks that correct the cost formulas for what they leave out: how blocks land on SMs, how loads meet
 * in L2, and how the clock follows the power drawn. They can move an estimate by 35% at most. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum { CORRECTION_INPUTS = 36, CORRECTION_UNITS = 96 };
typedef enum {
    SCALED_NETWORK,
    BROAD_NETWORK,
    CONV_NETWORK,
    SHORT_SCALED_NETWORK,
    SHORT_BROAD_NETWORK,
    THIN_NETWORK,
    SHORT_THIN_NETWORK
} wm_network;

/* What a formula gives. */
typedef struct {
    double microseconds;
    bool is_memory_bound;
    float traits[CORRECTION_INPUTS]; /* what wm_correction takes; any that a formula lacks are zero */
} wm_estimate;

/* Sizes are positive, and are passed on as logarithms. Shares and flags are passed on as they are. */
void wm_list_traits(const double *sizes, size_t size_count, const double *shares, size_t share_count, float *traits);

/* The factor on an estimate. Each input is first held to the range that the fit has seen. */
double wm_correction(wm_network which, const float inputs[CORRECTION_INPUTS]);
