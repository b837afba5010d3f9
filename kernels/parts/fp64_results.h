/* As results.h, for a run of two FP64 sums. */
#pragma once
#include "parts/results.h"
#include "shared/elements.h"

/* The general formula, with the branches that the spec decides taken at compile time. */
WM_INLINE void add_extras_to_fp64_run(const wm_gemm_params *given, wm_place at, double *v, i32 count) {
    wm_gemm_params p = *given;
    p.c.type = C_TYPE, p.bias.type = BIAS_TYPE, p.activation = ACTIVATION;
    p.scaling = SCALING_NONE, p.scales_columns = false;
    WM_UNROLL
    for (i32 i = 0; HAS_EXTRAS && i < count; i++)
        if (at.valid > (RUNS_ARE_ALIGNED ? 0 : i))
            v[i] = wm_result_of(&p, {at.group, at.row, at.col + i, 1, at.scan}, v[i]);
}

WM_INLINE void write_fp64_run(const wm_view *d, wm_place at, const double *v) {
    if (RUNS_ARE_ALIGNED ? at.valid > 0 : d->is_vector && at.valid > 1) {
        *(double2 *)vector_at(d, TYPE_FP64, at) = make_double2(v[0], v[1]);
        return;
    }
    WM_UNROLL
    for (i32 i = 0; !RUNS_ARE_ALIGNED && i < 2; i++)
        if (i < at.valid)
            ((double *)d->data)[wm_offset_of(d, at) + i * d->col_stride] = v[i];
}

WM_INLINE void finish_fp64_run(const wm_gemm_params *p, wm_place at, double *v) {
    add_extras_to_fp64_run(p, at, v, 2);
    write_fp64_run(&p->d, at, v);
}
