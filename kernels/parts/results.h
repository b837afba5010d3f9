/* From FP32 sums to d, a run of neighbouring values at a time, for every kernel that uses tensor cores.
 *
 * A run has 1, 2, 4 or 8 values and starts at a multiple of that. A float that is a sum of INT8 products holds the bits
 * of an INT32. SPEC is defined by the generated source. */
#pragma once
#include "parts/vectors.h"
#include "shared/params.h"
#include "shared/sigmoids.h"

WM_CONSTEXPR i32 moved_as(i32 type) { return type == TYPE_INT32 ? TYPE_FP32 : type; }

enum {
    PASS = SPEC.pass,
    IS_INTEGER = SPEC.d_type == TYPE_INT32,
    SCALES_ROWS = SPEC.scaling == SCALING_ROWS && SPEC.col_scale_type, /* or else the kernel has scaled the sums */
    D_TYPE = moved_as(SPEC.d_type),
    C_TYPE = moved_as(SPEC.c_type),
    BIAS_TYPE = moved_as(SPEC.bias_type),
    ACTIVATION = SPEC.activation,
    HAS_ALPHA = SPEC.has_alpha,
    COL_SCALE_TYPE = SPEC.col_scale_type,
    HAS_EXTRAS = COL_SCALE_TYPE || C_TYPE || BIAS_TYPE || ACTIVATION || HAS_ALPHA,
    RUNS_ARE_ALIGNED = SPEC.aligned_results, /* and so wholly valid or not at all */
    SUMS_SQUARES = SPEC.layout == LAYOUT_K_SHARES,
};

/* The scalars of the formula. Those of FP8 tensors are in memory, so they are read after the previous kernel. */
typedef struct {
    float alpha, beta, slope;
} factors;

WM_INLINE factors factors_of(const wm_gemm_params *p) {
    return {(float)wm_alpha_of(p, SPEC.scaling), (float)p->beta, (float)p->slope};
}

WM_INLINE float add_sums(float x, float y) {
    return IS_INTEGER || SCALES_ROWS ? wm_float(wm_bits(x) + wm_bits(y)) : x + y;
}

WM_INLINE float row_scale_of(const wm_gemm_params *p, i32 group, i32 row) {
    return ((const float *)p->a_scale.data)[wm_offset(&p->a_scale, group, row, 0)];
}

WM_INLINE float scale_integer(float sum, float row_scale) { return __fmul_rn((float)(i32)wm_bits(sum), row_scale); }

/* Values that are not valid read as zero. */
WM_INLINE void read_run(const wm_view *view, i32 type, wm_place at, float *v, i32 count) {
    if (count == 1) {
        v[0] = at.valid > 0 ? wm_load(view->data, wm_offset_of(view, at), type) : 0;
    } else if (RUNS_ARE_ALIGNED) {
        u32 words[LONGEST_RUN] = {};
        if (at.valid > 0)
            load_words(vector_at(view, type, at), words, count * wm_type_bytes(type) / 4);
        WM_UNROLL
        for (i32 i = 0; i < count; i++)
            v[i] = type == TYPE_FP32 ? wm_float(words[i]) : wm_from_16_bits(words[i / 2] >> i % 2 * 16, type);
    } else {
        /* Given an offset for each value, the compiler would keep them all in registers. */
        const char *from = (const char *)view->data + wm_offset_of(view, at) * wm_type_bytes(type);
        WM_UNROLL
        for (i32 i = 0; i < count; i++, from += view->col_stride * wm_type_bytes(type))
            v[i] = i < at.valid ? wm_load(from, 0, type) : 0;
    }
}

WM_INLINE void write_run(const wm_view *d, wm_place at, const float *v, i32 count) {
    write_values(d, D_TYPE, RUNS_ARE_ALIGNED, at, v, count);
}

/* wm_activate in FP32. The fast division and exponential are good to a few units in the last place of a sigmoid. */
WM_INLINE float activate(float x, float slope) {
    if (ACTIVATION == (i32)ACT_RELU || ACTIVATION == (i32)ACT_LEAKY_RELU)
        return x < 0 ? (ACTIVATION == (i32)ACT_RELU ? 0 : x * slope) : x;
    if (ACTIVATION == (i32)ACT_GELU)
        return x * wm_normal_share(x);
    if (ACTIVATION == (i32)ACT_SILU || ACTIVATION == (i32)ACT_SIGMOID)
        return __fdividef(ACTIVATION == (i32)ACT_SILU ? x : 1, 1 + __expf(-x));
    if (ACTIVATION == (i32)ACT_TANH)
        return tanhf(x);
    return ACTIVATION == (i32)ACT_HARDSWISH ? x * __saturatef(fmaf(x, 1.0F / 6, 0.5F)) : x;
}

typedef struct {
    float row_scale, scale[LONGEST_RUN], bias[LONGEST_RUN], c[LONGEST_RUN];
} addends;

WM_INLINE addends read_addends(const wm_gemm_params *p, wm_place at, i32 count) {
    addends a;
    if (SCALES_ROWS)
        a.row_scale = at.valid > 0 ? row_scale_of(p, at.group, at.row) : 0;
    if (COL_SCALE_TYPE)
        read_run(&p->b_scale, COL_SCALE_TYPE, {at.group, 0, at.col, at.valid}, a.scale, count);
    if (BIAS_TYPE)
        read_run(&p->bias, BIAS_TYPE, {at.group, 0, at.col, at.valid}, a.bias, count);
    if (C_TYPE)
        read_run(&p->c, C_TYPE, at, a.c, count);
    return a;
}

/* The explicit roundings keep the compiler from fusing differently in different kernels. */
WM_INLINE void apply_formula(factors f, const addends *a, float *v, i32 count) {
    WM_UNROLL
    for (i32 i = 0; i < count; i++) {
        float x = SCALES_ROWS ? __fmul_rn(scale_integer(v[i], a->row_scale), a->scale[i]) : v[i];
        x = HAS_ALPHA ? __fmul_rn(x, f.alpha) : x;
        x = COL_SCALE_TYPE && !SCALES_ROWS ? __fmul_rn(x, a->scale[i]) : x;
        x = BIAS_TYPE ? __fadd_rn(x, a->bias[i]) : x;
        v[i] = activate(C_TYPE ? fmaf(f.beta, a->c[i], x) : x, f.slope);
    }
}

/* In FP64, as wm_result_of has it. The activation is at most a leaky ReLU. */
WM_INLINE void apply_integer_formula(const wm_gemm_params *p, const addends *a, float *v, i32 count) {
    WM_UNROLL
    for (i32 i = 0; i < count; i++) {
        double x = (i32)wm_bits(v[i]);
        x = HAS_ALPHA ? __dmul_rn(x, p->alpha) : x;
        x = BIAS_TYPE ? __dadd_rn(x, (i32)wm_bits(a->bias[i])) : x;
        x = C_TYPE ? fma(p->beta, (double)(i32)wm_bits(a->c[i]), x) : x;
        x = ACTIVATION && x < 0 ? (ACTIVATION == (i32)ACT_RELU ? 0 : x * p->slope) : x;
        v[i] = wm_float((u32)__double2int_rn(x));
    }
}

WM_INLINE void add_extras_to_run(const wm_gemm_params *p, factors f, wm_place at, float *v, i32 count) {
    const addends a = read_addends(p, at, count);
    if constexpr (!IS_INTEGER)
        apply_formula(f, &a, v, count);
    else if constexpr (HAS_EXTRAS)
        apply_integer_formula(p, &a, v, count);
}

/* `row` and `col` are counted from the tile's corner. */
WM_INLINE wm_place run_in_tile(const wm_gemm_params *p, wm_tile tile, i32 row, i32 col) {
    const i32 valid = row < tile.rows ? p->schedule.n - tile.col - col : 0;
    return wm_place_in_tensor(&p->conv, PASS, {tile.group, tile.row + row, tile.col + col, valid});
}

/* A run of four sums of a streamed tile. */
WM_INLINE void store_part_of_4(const wm_gemm_params *p, wm_tiling t, i32 slot, i32 row, i32 col, const float *v) {
    *(float4 *)((float *)p->workspace + wm_workspace_offset(t, slot, row, col)) = make_float4(v[0], v[1], v[2], v[3]);
}

/* The prenorm GEMM has a run more than its tile has columns. It holds four parts of the row's sum of squares. */
WM_INLINE void finish_run_of_4(const wm_gemm_params *p, wm_tile tile, i32 row, i32 col, float *v) {
    const wm_place at = run_in_tile(p, tile, row, col);
    if (!SUMS_SQUARES || col < SPEC.tile_n) {
        add_extras_to_run(p, factors_of(p), at, v, 4);
        write_run(&p->d, at, v, 4);
    } else if (tile.col == 0 && row < tile.rows) {
        ((float *)p->squares.data)[wm_offset(&p->squares, at.group, at.row, 0)] = v[0] + v[1] + (v[2] + v[3]);
    }
}
