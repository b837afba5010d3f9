/* All that the plan of a GEMM depends on, apart from the device. It has no padding, so that it can be hashed whole. */
#pragma once
#include "plan/format.h"
#include "shared/params.h"
#include "shared/route_keys.h"
#include "warpmill.h"

/* Which way an operand's adjacent elements lie, and whether TMA and vector loads can take its address and strides. */
enum { ORDER_ALONG_K, ORDER_ACROSS_K, ORDER_ODD_ALONG_K, ORDER_ODD_ACROSS_K };

/* A convolution's ways to split K, which follow the schedules of warpmill.h. */
enum { SCHEDULE_SERIAL = WM_STREAM_K + 1, SCHEDULE_PARALLEL };
enum { MOST_STREAMERS = 1 << 15 }; /* so that the product of two of them has 31 bits */

/* How a convolution gathers the operands of its GEMM. */
typedef struct {
    wm_conv shape;
    i32 fits_im2col;   /* 1 if TMA can do that */
    i32 is_for_hopper; /* where a tap that is shorter than a strip costs only its own quarters */
    i32 channels[2];   /* that it may read of a pixel or a tap, in a and in b: those past the tensor's own are zero */
} wm_gathering;

/* Where the rows of a are: in the order of d's; where wm_gemm_params.a_rows says; where a layer's routing does; or
 * in the ranges of shared/combining.h, and then d has each token's sum. ROWS_BY_CHAIN is by an index too, for
 * shared/chained.h, whose step always gates. */
enum { ROWS_IN_ORDER, ROWS_BY_INDEX, ROWS_BY_ROUTING, ROWS_BY_RANGES, ROWS_BY_CHAIN };

/* For ROWS_BY_ROUTING. The problem's m is then the slots, and its n counts both the gates and the ups. */
typedef struct {
    i32 tokens, experts, all_experts;
    i32 is_second, pairs, activation, weighs_input;
    i32 may_combine;     /* 1 if a plan may do the next step, which adds a token's rows by their weights */
    i32 are_lone;        /* 1 if the layer is so small that each slot had better read its weights alone */
    wm_route_spec route; /* all zero unless it is given logits */
} wm_routed_kind;

enum { SHARES_OF_SMS = 128 };

/* What the caller, or the other steps of its call, ask of a plan or allow it. */
typedef struct {
    i64 workspace_bytes; /* the most that it may use: 0, INT64_MAX, or in a context's share of a GPU, a cap */
    i32 sm_budget;       /* 0 for all */
    i32 schedule;        /* WM_ANY_SCHEDULE, ... */
    i32 slices;          /* the most that SCHEDULE_SERIAL or SCHEDULE_PARALLEL may cut K into; 0 for any number */
    i32 batch_invariant, constant_weights, power_of_two_scales, without_pdl;
    i32 precedes_gate;    /* the next step gates its results, unless the plan does that too */
    i32 index_is_settled; /* as in wm_pipeline_spec */
    i32 gate;             /* ACT_SILU, ... if a plan may do that step with this activation */
    i32 must_gate;        /* 1 if it has to, as there is no memory for d */
    i32 pairs;            /* PAIRS_NONE, ..., for that step. Only packed weights may gate but in halves. */
    i32 gate_form;        /* GATE_ALONE, ..., for that step */
    i32 has_deep_groups;  /* each group of K is two strips or more */
    i32 spared_sms;       /* of every SHARES_OF_SMS, for the next kernel to run beside it */
    i32 gathers_b;        /* For groups of K, ROWS_BY_INDEX names places in K: of a, or if this is 1, of b. */
    i32 is_training;
    i32 chained_cols; /* for ROWS_BY_CHAIN: the columns of the layer's second GEMM that it makes too */
} wm_terms;

typedef struct {
    /* For LAYOUT_MASKED, m is a group's capacity. For LAYOUT_TABLE, m, n and k are only a guess. */
    i32 layout, m, n, k, groups;
    i32 group_rows;     /* the best guess at a group's valid rows */
    i32 may_be_padding; /* 1 if that guess comes only from the size of a buffer that may be mostly padding */
    wm_format a, b;
    i32 a_order, b_order;
    i32 d_type, c_type, bias_type, index_type, weight_index_type, has_alpha, activation;
    i32 groups_share_b;  /* 1 if several groups may read the same weights */
    i32 d_fits_tma;      /* also says that a row has room for N, rounded up to 8; or a table, maps for them */
    i32 aligned_results; /* as in WM_RESULT_FIELDS */
    i32 finds_rows;      /* ROWS_IN_ORDER, ... */
    wm_routed_kind routed;
    wm_terms terms;
    const wm_gathering *conv; /* NULL unless it is one; its layout is then LAYOUT_BATCH */
} wm_problem;

static inline i32 wm_pass_of(const wm_problem *p) { return p->conv ? p->conv->shape.pass : 0; }
static inline i32 wm_scaling_of(const wm_problem *p) {
    return wm_has_blocks(p->b)                  ? SCALING_BLOCKS
           : p->b.number == FORMAT_INT8_CHANNEL ? SCALING_ROWS
           : p->b.block_rows == WHOLE           ? SCALING_TENSORS
                                                : SCALING_NONE;
}

/* Whether m is every group's rows, so that no index decides them. */
static inline bool wm_rows_are_known(const wm_problem *p) { return wm_is_dense(p->layout) || wm_groups_k(p->layout); }
static inline bool wm_is_empty(const wm_problem *p) { return p->m == 0 || p->n == 0 || p->groups == 0; }
static inline bool wm_has_odd_operand(const wm_problem *p) {
    return p->a_order >= ORDER_ODD_ALONG_K || p->b_order >= ORDER_ODD_ALONG_K;
}
static inline bool wm_quantizes(const wm_problem *p) { return wm_has_blocks(p->b) && !wm_has_blocks(p->a); }

/* The value for group_rows, from the layout, m, groups and the caller's hint, which is 0 if there is none. */
i32 wm_guess_group_rows(const wm_problem *p, i64 expected_m);

/* The best guess at a group's K. */
i32 wm_group_depth(const wm_problem *p);

/* With its rows rounded up a little. All problems of one class get the same choice,
 * so that a few hundred choices serve every M. */
wm_problem wm_class_of(const wm_problem *p);

/* No fewer than its tiles, whatever its groups turn out to be. */
i64 wm_most_tiles(const wm_problem *p, i32 tile_m, i32 tile_n);

/* Its operands and its result, each once. */
double wm_least_bytes(const wm_problem *p);

/* How many times each element of a, or else of b, appears in the GEMM: more than once for a convolution's image. */
double wm_repeats(const wm_problem *p, bool of_a);
