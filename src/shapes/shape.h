/* A problem with no data, as a command line or a line of a list of shapes states it. */
#pragma once
#include "base/flags.h"
#include "plan/format.h"

enum { MAX_SIZES_OF_M = 256 };

typedef enum { FP8_GEMM, GEMM, GROUPED_GEMM, PRENORM_GEMM, CONV2D, MOE, MQA_LOGITS, LINEAR_LAYER } wm_operation;

/* What a convolution has beside its batch, which is M, and its filters, which are K. Pairs are down and across. */
typedef struct {
    int32_t pass, split_k_mode;
    int64_t channels, size[2], taps[2], stride[2], padding[2], dilation[2], split_k_slices;
} wm_conv_shape;

/* How a layer chooses its experts, if it is given logits. */
typedef struct {
    int32_t logits_type, bias_type;
    uint32_t flags;
    int64_t groups[2]; /* all of them, and those that a token may choose from */
} wm_route_shape;

enum { GATE_IN_HALVES = 1, GATE_INTERLEAVED, NO_GATE };
enum { FORWARD_PASS = 1, BACKWARD_PASS };

typedef struct wm_layer_kind wm_layer_kind;

typedef struct {
    const char *name; /* of the operation */
    wm_operation kind;
    const wm_layer_kind *layer; /* NULL if it is one GEMM, and nothing else */
    int32_t layout;             /* of its rows or its K; the problems of GROUPED_GEMM are segments of rows */
    const char *m_text;         /* as it was given, or NULL */
    int64_t ms[MAX_SIZES_OF_M];
    size_t m_count;
    int64_t n, k, groups, expected_m, b_scale_rows, top_k, keys;
    int64_t all_experts;            /* 0 unless a map says which of them are the `groups` */
    int32_t a_type, b_type, d_type; /* TYPE_TF32 is one too */
    int32_t index_type, weights_type, bias_type;
    const char *b_format_text; /* If it is given, b's scales have that format, and lie as a checkpoint has them. */
    wm_format b_format;
    int32_t order; /* bit 1 is set if a is column-major, and bit 0 if b [K, N] is */
    int32_t activation, schedule, gate, precision;
    int32_t training_pass; /* 0 for inference */
    bool has_bias, has_alpha, accumulates, is_paged;
    wm_conv_shape conv;
    wm_route_shape route;
    const char *batch_text, *conv_flag, *route_flag; /* the last two are any such flag that was given */
    wm_options options;
} wm_shape;

extern const wm_choices wm_precisions;

/* A shape is read in these three steps, and keeps pointers into its words. */
void wm_open_shape(wm_shape *shape);
/* As wm_read_flag, for the flags that describe a problem. */
wm_status wm_read_shape_flag(wm_words *words, wm_shape *shape);
/* Checks the flags together and fills in the defaults. --m may be missing. `operation` may be NULL, and is refused. */
wm_status wm_close_shape(const char *operation, wm_shape *shape);

static inline bool wm_has_int8_scales(const wm_shape *shape) { return shape->b_format.type == TYPE_INT8; }

/* The block that shares a scale of 8-bit weights, and the scales' type. */
static inline wm_format wm_scales_of_b(const wm_shape *shape) {
    return shape->b_format_text ? shape->b_format
                                : (wm_format){.block_rows = (i32)shape->b_scale_rows, SCALE_BLOCK, TYPE_FP32};
}

static inline wm_format wm_scales_of_a(const wm_shape *shape) {
    const i32 depth = wm_has_int8_scales(shape) ? WHOLE : wm_scale_depth(wm_scales_of_b(shape));
    return (wm_format){.block_rows = 1, depth, TYPE_FP32};
}

/* Those that a token chooses from, on every GPU. */
static inline int64_t wm_all_experts(const wm_shape *s) { return s->all_experts ? s->all_experts : s->groups; }

/* The rows of an expert's first matrix. */
static inline int64_t wm_first_rows(const wm_shape *shape) { return shape->gate == NO_GATE ? shape->n : 2 * shape->n; }

/* The flag that gives the sizes in `ms`. */
static inline const char *wm_flag_of_m(const wm_shape *shape) { return shape->kind == CONV2D ? "--batch" : "--m"; }
