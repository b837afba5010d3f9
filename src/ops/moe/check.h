/* The checked arguments of wm_moe. */
#pragma once
#include "ops/common/gemm_step.h"
#include "shared/routed.h"

typedef struct {
    wm_moe_args x; /* If there is an `up`, w1 has only the gates, even if the caller joined them. */
    wm_format x_format, w1_format, up_format, w2_format;
    const float *static_x_scale, *static_h_scale;
    const char *out_name;
    bool is_masked;
    i32 pairs; /* PAIRS_NONE, ... */
    i32 rows;  /* slots, or a group's capacity */
    i32 experts, all_experts, top_k, hidden, inner;
    wm_route_params route; /* all zero unless there are logits; it has no results yet */
} wm_layer;

static inline bool wm_is_in_int8(const wm_layer *c) { return c->x.w1.type == WM_INT8; }

/* The type that rows have as they meet weights which are not FP8; or for INT8, before a step quantises them. */
static inline i32 wm_product_type(const wm_layer *c) {
    return c->x.w1_packing ? c->x.x.type : wm_is_in_int8(c) ? WM_BF16 : c->x.w1.type;
}

/* That of what the GEMMs hand on. FP16 lacks the range, and BF16 would cost a layer that is all in FP16 its precision.
 */
static inline i32 wm_sum_type(const wm_layer *c) {
    return c->x.x.type == WM_FP16 && wm_product_type(c) == WM_FP16 ? TYPE_FP32 : TYPE_BF16;
}

static inline i32 wm_first_cols(const wm_layer *c) { return c->pairs ? 2 * c->inner : c->inner; }
static inline bool wm_quantizes_weights(const wm_layer *c) { return c->x.precision && c->x.w1.type == WM_BF16; }

enum { GRADIENTS = 7 };

/* Checks layer->x, and sets the rest. A backward pass gives that many more outputs, and has its d_out in `out`. */
wm_status wm_check_layer(const wm_argument *gradients, wm_call *call, wm_layer *layer);
