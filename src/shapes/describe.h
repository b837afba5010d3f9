/* From a shape to a call. */
#pragma once
#include "exec/call.h"
#include "shapes/shape.h"

enum { A, A_SCALE, B, B_SCALE, D, C, BIAS, SQUARES, INDEX, TABLE, STATUS, GEMM_TENSORS };
/* A layer also has second weights, the weights of its experts or of its heads, pages, and what it routes by. */
enum { B2 = GEMM_TENSORS, B2_SCALE, BIAS2, WEIGHTS, PAGES, EXPERT_MAP, LOGITS, RANKING_BIAS, TENSORS };

enum { WM_MOST_EMITTED = 256 }; /* plans, or kernels, in a folder of `warpmill emit` */

/* An emitted call of this kind takes no workspace, as it has no kernel that would quantise first. */
static inline bool wm_quantizes_in_kernel(const wm_shape *s) { return s->kind == FP8_GEMM && !wm_is_fp8(s->a_type); }

/* Which of A, B and D each tensor of a convolution is. */
typedef struct {
    int x, w, y;
} wm_conv_slots;

static inline wm_conv_slots wm_conv_slots_of(int32_t pass) {
    return pass == WM_FPROP   ? (wm_conv_slots){A, B, D}
           : pass == WM_DGRAD ? (wm_conv_slots){D, B, A}
                              : (wm_conv_slots){B, D, A};
}

/* The tensors of any operation. Those that it lacks are left out. */
typedef struct {
    wm_tensor at[TENSORS];
    double alpha, beta;
    void *workspace;
    int64_t workspace_bytes;
    const wm_tensor *lists; /* If not NULL, they stand for the table: every problem's a, then b, c and d. */
} wm_operands;

/* What the next two functions do for a shape of layers.c. */
struct wm_layer_kind {
    void (*describe)(const wm_shape *shape, int64_t m, wm_tensor place, wm_tensor *at);
    wm_status (*lower)(const wm_shape *shape, const wm_operands *x, const wm_options *options, wm_aim aim,
                       wm_call *call);
};

/* A tensor with no padding, on the device of `t`. */
wm_tensor wm_contiguous(wm_tensor t, int32_t type, int rank, const int64_t *shape);

/* Likewise. They are left out unless `data` is FP8. */
wm_tensor wm_describe_scales(wm_tensor data, wm_format f);

/* Tensors with no data yet, laid out as an engine would: rows start on 16 bytes, and a's scales are column-major. */
wm_operands wm_describe_operands(const wm_shape *shape, int64_t m, int32_t device, int32_t device_index);

/* The status word, which those leave out. */
static inline wm_tensor wm_describe_status(const wm_operands *x) {
    return (wm_tensor){NULL, WM_INT32, x->at[A].device, x->at[A].device_index, 1, {1}, {1}};
}

wm_status wm_lower_shape(const wm_shape *shape, const wm_operands *x, const wm_options *options, wm_aim aim,
                         wm_call *call);

/* Both of those, for planning and compiling. */
wm_status wm_lower_for_gpu(const wm_shape *shape, int64_t m, wm_aim aim, wm_call *call);
