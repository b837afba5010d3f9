/* The steps of a mixture-of-experts layer that lie around its two GEMMs: their parameters and their arithmetic.
 *
 * A slot is one of a token's choices of expert. Each slot that is not skipped gets a row, and each expert's rows follow
 * each other with no padding. */
#pragma once
#include "shared/params.h"
#include "shared/sigmoids.h"
#include "shared/spec.h"

enum {
    MOST_EXPERTS = 4096, /* so that the dispatch kernel can count them in shared memory */
    DISPATCH_THREADS = 1024,
    RUN_ITEMS = 16, /* a thread moves this many neighbouring values, and rows in the workspace hold whole runs */
    WARP_ITEMS = 32 * RUN_ITEMS,
    TURN_COUNTERS = 2, /* of the tiles that are claimed, for each turn of the second GEMM */
    SKIPPED = -1,
    BAD_EXPERT = -2,
};

/* Rows to be copied, and quantised if `to` is FP8 and `from` is not. */
typedef struct {
    wm_view from, from_scale, to, to_scale;
    const float *static_scale; /* optional */
    i32 cols, power_of_two;
    i32 scale_depth; /* columns that share a scale */
    i32 unused;
} wm_row_copy;

/* Where the gate finds the two values for column i of its result. */
enum { PAIRS_NONE, PAIRS_IN_HALVES, PAIRS_INTERLEAVED };

/* A token is copied to each of its rows; or for a GEMM that gathers, to a row of its own, or not at all. */
enum { COPIES_TO_SLOTS, COPIES_TO_TOKENS, COPIES_NOTHING };

/* The last five are zero unless the kernel weighs its rows, activates them, leaves them to be gathered, or sorts
 * stably. */
WM_SPEC(wm_row_copy_spec, from_type, to_type, scale_depth, weights_type, activation, pairs, copies, is_stable);

typedef struct {
    wm_view ids, expert_map;
    wm_view weights; /* optional: a factor for each slot's row */
    u32 *status;
    i32 *row_of_slot; /* or SKIPPED or BAD_EXPERT */
    i32 tokens, top_k, all_experts, experts;
} wm_slots;

typedef struct {
    wm_row_copy rows;
    wm_slots slots;
    /* The experts that have rows are listed first, so that a GEMM need not look through idle ones. */
    i32 *offsets, *expert_of_segment;
    i32 *token_of_row; /* unless it copies to slots */
    i32 segments, copies;
    /* 1 if an expert's rows must be in the order of their slots. With no expert_of_segment, every expert is then
     * listed. */
    i32 is_stable;
    /* If it is not 0, an earlier step has counted each expert's slots in each batch of so many, for a stable sort. */
    i32 batch_slots;
    i32 *counts;   /* [batches, experts] */
    u32 *counters; /* optional: it clears TURN_COUNTERS, one for the first GEMM, and one for each segment */
} wm_dispatch_params;
WM_STATIC_ASSERT(sizeof(wm_dispatch_params) == 448, "host and device layouts differ");

/* For the first counts[g] rows of each group. With pairs, `from` has twice the columns. */
typedef struct {
    wm_row_copy rows;
    wm_view counts;
    wm_gate gate;
    i32 activation, pairs, groups, capacity;
} wm_gate_params;
WM_STATIC_ASSERT(sizeof(wm_gate_params) == 304, "host and device layouts differ");

typedef struct {
    wm_view rows, weights, out; /* Without weights, each is 1. */
    const i32 *row_of_slot;
    i32 tokens, top_k, cols;
    i32 follows_gemm; /* 1 if the previous kernel wrote nothing but `rows` */
    float factor;
    i32 keeps_apart; /* 1 if nothing is added, and out is [token, choice, column] */
    i32 is_beside, unused;
} wm_combine_params;
WM_STATIC_ASSERT(sizeof(wm_combine_params) == 184, "host and device layouts differ");

WM_INLINE i32 wm_get_index(const wm_view *view, i32 row, i32 col) {
    return wm_read_index(view->data, view->type == TYPE_INT64, wm_offset(view, 0, row, col));
}

WM_INLINE i32 wm_id_of_slot(const wm_slots *c, wm_divisor top_k, u32 slot) {
    const u32 token = wm_divide(slot, top_k);
    return wm_get_index(&c->ids, (i32)token, (i32)(slot - token * top_k.value));
}

/* A local expert, SKIPPED or BAD_EXPERT. */
WM_INLINE i32 wm_local_expert(const wm_slots *p, i32 id) {
    if ((u32)id >= (u32)p->all_experts)
        return id == -1 || id == p->all_experts ? SKIPPED : BAD_EXPERT;
    const i32 local = p->expert_map.type ? wm_get_index(&p->expert_map, 0, id) : id;
    return local >= SKIPPED && local < p->experts ? local : BAD_EXPERT;
}

/* A group with a bad count is skipped. The GEMMs report it, and the second makes its result NaN. */
WM_INLINE i32 wm_valid_rows(const wm_gate_params *p, i32 group) {
    const i32 count = wm_get_index(&p->counts, 0, group);
    return (u32)count <= (u32)p->capacity ? count : 0;
}

/* These keep a NaN. Every rounding is explicit, so no compiler can fuse them differently in different kernels. */
#ifdef __CUDACC__
WM_INLINE float wm_capped(float x, float cap) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(cap));
    return x;
}

WM_INLINE float wm_floored(float x, float least) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
    return x;
}
#else
WM_INLINE float wm_capped(float x, float cap) { return x > cap ? cap : x; }
WM_INLINE float wm_floored(float x, float least) { return x < least ? least : x; }
#endif

/* The activation of g is g times this. For the square of ReLU, g is not negative. */
WM_INLINE float wm_share_of_gate(i32 activation, wm_gate gate, float g) {
    /* (1 + tanh(z)) / 2 is sigmoid(2 * z). */
    return activation == ACT_SILU        ? wm_sigmoid(g, gate.alpha)
           : activation == ACT_GELU_TANH ? wm_sigmoid(g, fmaf(g * g, 0.0713548163F, 1.59576912F))
           : activation == ACT_GELU      ? wm_normal_share(g)
                                         : g;
}

WM_INLINE float wm_limit_gate(i32 activation, wm_gate gate, float g) {
    g = wm_capped(g, gate.cap_before);
    return activation == ACT_RELU2 ? wm_floored(g, 0) : g;
}

WM_INLINE float wm_activate_gate(i32 activation, wm_gate gate, float g) {
    g = wm_limit_gate(activation, gate, g);
    return wm_capped(g * wm_share_of_gate(activation, gate, g), gate.cap_after);
}

WM_INLINE float wm_apply_gate(i32 activation, wm_gate gate, float g, float u) {
    return wm_activate_gate(activation, gate, g) * (wm_floored(wm_capped(u, gate.limit), -gate.limit) + gate.beta);
}

WM_INLINE bool wm_has_limit(wm_gate gate) { return wm_bits(gate.limit) != 0x7F800000; }

/* The same for a gate that has none. */
WM_INLINE float wm_apply_free_gate(i32 activation, wm_gate gate, float g, float u) {
    g = activation == ACT_RELU2 ? wm_floored(g, 0) : g;
    return g * wm_share_of_gate(activation, gate, g) * (u + gate.beta);
}
