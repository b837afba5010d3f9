/* The constants are fitted to some hundreds of random calls on an H200, each behind an ordinary kernel. Choosing by the
 * two times loses about 3% on average to the best choice there. */
#include "plan/cost/compact.h"

#include "plan/cost/overlap.h"

static double memory_us(const wm_problem *p, double memory_gb_per_s) {
    const wm_conv *c = &p->conv->shape;
    const double taps = (double)c->axes[DOWN].taps * c->axes[ACROSS].taps,
                 steps = (double)c->axes[DOWN].stride * c->axes[ACROSS].stride;
    const double x_pixels = c->pass == PASS_DGRAD ? p->groups : fmin(taps, steps); /* for each pixel of y */
    return 2e-3 * p->m * (x_pixels * c->inputs + c->outputs) / memory_gb_per_s;
}

double wm_compact_us(const wm_problem *p, wm_compact_work w, double memory_gb_per_s) {
    const double rows = w.tile_m / 16.0, blocks = w.tile_n / 8.0;
    const double busy = w.each * (0.03 + 0.0059 * rows * blocks + w.strips * (0.0096 * rows + 0.0024 * blocks));
    const double chain = ceil(w.each / w.warps) * (0.53 + (0.122 * w.strips + (p->n % 8 ? 0.12 * blocks : 0)) * rows);
    const double filters = 0.023 * w.strips * blocks * wm_ceil_div(p->n, w.tile_n);
    return (wm_pass_of(p) == PASS_DGRAD ? 2.7 : 2.5) + filters +
           wm_overlap(wm_overlap(busy, chain, 0.6), memory_us(p, memory_gb_per_s), 0.6);
}

double wm_time_without_compact(const wm_problem *p, double sms, double memory_gb_per_s) {
    const wm_conv *c = &p->conv->shape;
    const i32 channels = wm_tap_channels(c);
    const double taps = (double)c->axes[DOWN].taps * c->axes[ACROSS].taps, loads = p->m * taps / sms;
    const bool is_gemm = taps == 1 && c->axes[DOWN].stride == 1 && c->axes[ACROSS].stride == 1;
    const double memory = 1.2 * memory_us(p, memory_gb_per_s);
    if (is_gemm && channels <= 16 && p->n > 128) /* The expand kernel takes it. */
        return 2.5 + memory;
    const bool is_short = channels <= 48 && !is_gemm;
    if (is_short && (channels <= 8 || !p->conv->is_for_hopper)) /* The portable one does. */
        return 4.7 + wm_overlap(loads * channels * (7.7e-5 + 1.8e-7 * p->n) + 2.4e-4 * p->groups * p->m * p->n / sms,
                                memory, 1);
    const double odd_results = p->n % 8 ? 0.6 + 8e-7 * p->groups * p->m * p->n : 0;
    if (is_short) { /* The broad one's strips have idle quarters. */
        const double line = 1.5e-3 + 4e-6 * wm_ceil_div(channels, 16) * p->n + (channels % 16 == 8 ? 4e-4 : 0);
        return 4.5 + odd_results + wm_overlap(loads * line, memory, 1);
    }
    const double filling = (channels % 64 ? 8.6e-4 : 0) + (channels % 32 ? 6e-4 + 3.2e-5 * p->n : 0) +
                           (channels < 32 && channels % 16 ? 0.01 : 0);
    return 3.7 + odd_results +
           wm_overlap(loads * (wm_ceil_div(channels, 64) * (2e-3 + 7.8e-6 * p->n) + filling), memory, 1);
}

/* The thin kernels start sooner, and expand is as fast where a pixel is one run and the results are vectors. */
bool wm_may_beat_gemm(const wm_problem *p) {
    const i32 channels = wm_tap_channels(&p->conv->shape);
    return p->a_order == ORDER_ALONG_K || (channels % 8 && p->m >= 4500 && (p->n % 8 || channels > 16));
}
