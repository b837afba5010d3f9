/* Moves a row into the workspace of a mixture-of-experts layer, a run for each lane. Neighbouring lanes share a scale.
 */
#pragma once
#include "parts/vectors.h"
#include "ptx/control.h"
#include "shared/moe.h"

enum {
    FROM_TYPE = SPEC.from_type,
    TO_TYPE = SPEC.to_type,
    FROM_BYTES = wm_type_bytes(SPEC.from_type),
    TO_WORDS = RUN_ITEMS * wm_type_bytes(SPEC.to_type) / 4,
    SCALE_DEPTH = SPEC.scale_depth,
    IS_SCALED = wm_type_bytes(SPEC.to_type) == 1, /* INT8 is only ever copied. */
};

typedef struct {
    u32 words[RUN_ITEMS * FROM_BYTES / 4];
} loaded_run;

typedef struct {
    u32 words[TO_WORDS];
    float scale;
} finished_run;

/* Values that are not valid read as zero. */
WM_INLINE loaded_run load_run(const wm_view *view, wm_place at) {
    const char *from = (const char *)view->data + wm_offset_of(view, at) * FROM_BYTES;
    loaded_run run = {};
    if (view->col_stride == 1 && (u64)from % 16 == 0 && at.valid >= RUN_ITEMS) {
        load_words(from, run.words, RUN_ITEMS * FROM_BYTES / 4);
    } else if (at.valid > 0) {
        WM_UNROLL
        for (i32 i = 0; i < RUN_ITEMS; i++, from += view->col_stride * FROM_BYTES)
            if (i < at.valid)
                run.words[i * FROM_BYTES / 4] |= load_item(from, FROM_BYTES) << i * FROM_BYTES % 4 * 8;
    }
    return run;
}

WM_INLINE float value_in_run(const loaded_run *run, i32 i) {
    return FROM_BYTES == 4 ? wm_float(run->words[i * FROM_BYTES / 4])
                           : wm_from_16_bits(run->words[i * FROM_BYTES / 4] >> i % 2 * 16, FROM_TYPE);
}

/* All lanes call it together. */
WM_INLINE finished_run narrow_run(const wm_row_copy *c, const float *v) {
    finished_run run = {};
    float peak = 0;
    WM_UNROLL
    for (i32 i = 0; i < RUN_ITEMS; i++)
        peak = fmaxf(peak, fabsf(v[i]));
    WM_UNROLL
    for (i32 gap = 1; IS_SCALED && gap < SCALE_DEPTH / RUN_ITEMS; gap *= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, gap));
    run.scale = wm_scale_for(c->static_scale, peak, TO_TYPE, c->power_of_two);
    [[maybe_unused]] const float factor = 1.0F / run.scale;
    WM_UNROLL
    for (i32 i = 0; i < RUN_ITEMS; i += 2)
        run.words[i * TO_WORDS / RUN_ITEMS] |= IS_SCALED
                                                   ? wm_to_fp8(v[i] * factor, v[i + 1] * factor, TO_TYPE) << i % 4 * 8
                                                   : wm_to_16_bits(v[i], v[i + 1], TO_TYPE);
    return run;
}

/* FP8 or INT8 keeps its bits, and the weight goes into its scale. */
WM_INLINE finished_run convert_run(const wm_row_copy *c, wm_place at, const loaded_run *loaded, float weight) {
    if constexpr (FROM_TYPE == (i32)TO_TYPE && (IS_SCALED || !SPEC.weights_type)) {
        finished_run run = {};
        WM_UNROLL
        for (i32 i = 0; i < TO_WORDS; i++)
            run.words[i] = loaded->words[i];
        if (IS_SCALED && at.valid > 0)
            run.scale = weight * wm_get_scale(&c->from_scale, at.group, at.row, at.col / SCALE_DEPTH);
        return run;
    } else {
        float v[RUN_ITEMS];
        WM_UNROLL
        for (i32 i = 0; i < RUN_ITEMS; i++)
            v[i] = weight * value_in_run(loaded, i);
        return narrow_run(c, v);
    }
}

WM_INLINE void store_scale(const wm_row_copy *c, wm_place at, float scale) {
    ((float *)c->to_scale.data)[wm_offset(&c->to_scale, at.group, at.row, at.col / SCALE_DEPTH)] = scale;
}

WM_INLINE void store_run(const wm_row_copy *c, wm_place at, const finished_run *run) {
    if (at.valid <= 0)
        return;
    store_words(vector_at(&c->to, TO_TYPE, at), run->words, TO_WORDS);
    if (IS_SCALED && at.col % SCALE_DEPTH == 0)
        store_scale(c, at, run->scale);
}
