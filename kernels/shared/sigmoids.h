/* The smooth steps from 0 to 1 that activations are made of, in FP32. They keep a NaN. Every rounding is explicit, so
 * no compiler can fuse them differently in different kernels. */
#pragma once
#include "shared/numbers.h"

#ifdef __CUDACC__
WM_INLINE float wm_fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Of x * slope. */
WM_INLINE float wm_sigmoid(float x, float slope) {
    float sigmoid;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + wm_fast_exp2(x * (slope * -1.44269504F))));
    return sigmoid;
}
#else
WM_INLINE float wm_fast_exp2(float x) { return exp2f(x); }
WM_INLINE float wm_sigmoid(float x, float slope) { return 1 / (1 + expf(-slope * x)); }
#endif

/* The share of a normal distribution that lies below x, to within 2e-7. GELU is x times this.
 *
 * erff selects between two sets of coefficients, which takes more registers than a wide tile has left. This polynomial
 * is a minimax fit to the logarithm of the tail, weighted by the tail. It falls all the way, so it needs no clamp. */
WM_INLINE float wm_normal_share(float x) {
    const float t = fabsf(x);
    float power = fmaf(-2.33494598e-6F, t, 3.37377787e-5F);
    power = fmaf(power, t, -1.61293647e-4F);
    power = fmaf(power, t, -1.91703992e-4F);
    power = fmaf(power, t, 7.12686591e-3F);
    power = fmaf(power, t, -5.25336154e-2F);
    power = fmaf(power, t, -0.459198296F);
    power = fmaf(power, t, -1.151106F);
    const float tail = wm_fast_exp2(fmaf(power, t, -1));
    return x < 0 ? tail : 1 - tail;
}
