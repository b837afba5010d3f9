/* The constants are from timing calls both ways, on an H100 and an H200. Times are in microseconds. */
#include "plan/cost/copying.h"

static double copying_us(i32 launches, double bytes) { return 1.3 * launches + bytes / 1.6e6; }

bool wm_pays_to_copy_operands(const wm_problem *p, bool a_is_odd, bool b_is_odd, bool gains_wgmma, double moved_bytes) {
    const double rows = (double)p->groups * p->group_rows, depth = wm_group_depth(p);
    const double reached = fmin(p->groups, wm_rows_are_known(p) || p->layout == LAYOUT_MASKED ? p->groups : p->m);
    const double loads = depth * (a_is_odd * rows * wm_ceil_div(p->n, 192) +
                                  b_is_odd * reached * p->n * wm_ceil_div(p->group_rows, 128));
    /* The shrink and expand kernels load odd rows at half the cost, and do not wait for each strip. */
    const bool is_thin = !p->conv && p->b.bits == 16 && (wm_min(p->group_rows, p->n) <= 32 || depth <= 64);
    const double waits_us = loads > 0 && !is_thin ? fmin(4, 0.4 * wm_bytes_of(p->b, depth) / LINE_BYTES) : 0;
    return loads * (is_thin ? 0.9e-6 : 1.6e-6) + waits_us + gains_wgmma * rows * p->n * depth / 110e6 >
           copying_us(1, moved_bytes);
}

bool wm_pays_to_copy_results(const wm_problem *p, bool of_d, bool of_c, double moved_bytes) {
    const double results = (double)p->groups * p->m * p->n;
    return results * (of_d * (wm_is_16_bit(p->d_type) ? 4.2e-6 : 2e-6) + of_c * 3e-6) >
           copying_us(of_d + of_c, moved_bytes);
}

bool wm_pays_to_pad(const wm_problem *p, bool of_a, i32 rest, bool adds_launch, double moved_bytes) {
    const wm_conv *c = &p->conv->shape;
    const bool is_wgrad = c->pass == PASS_WGRAD, is_image = of_a != is_wgrad;
    const double taps = (double)(is_wgrad ? p->n : wm_group_depth(p)) / c->pitch;
    const double pixels = is_wgrad ? p->k : (double)p->groups * p->m;
    const double lines = is_image   ? pixels * taps * wm_ceil_div(is_wgrad ? p->m : p->n, is_wgrad ? 128 : 256)
                         : is_wgrad ? pixels * ceil(p->n / 192.0)
                                    : p->n * taps * ceil(pixels / 192);
    return lines * (is_image || rest % 32 == 0 ? 12e-6 : 40e-6) > copying_us(adds_launch, moved_bytes);
}
