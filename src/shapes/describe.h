/* From a shape to a call. */
#pragma once
#include "ops/call.h"
#include "shapes/shape.h"

enum { A, A_SCALE, B, B_SCALE, D, C, BIAS, SQUARES, INDEX, TABLE, STATUS, TENSORS };

enum { WM_MOST_EMITTED = 256 }; /* plans, or kernels, in a folder of `warpmill emit` */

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
} wm_operands;

/* Tensors with no data yet, laid out as an engine would: rows start on 16 bytes, and a's scales are column-major. */
wm_operands wm_describe_operands(const wm_shape *shape, int64_t m, int32_t device, int32_t device_index);

/* The status word, which those leave out. */
wm_tensor wm_describe_status(const wm_operands *x);

wm_status wm_lower_shape(const wm_shape *shape, const wm_operands *x, const wm_options *options, bool will_run,
                         wm_call *call);

/* Both of those, for planning and compiling. */
wm_status wm_lower_for_gpu(const wm_shape *shape, int64_t m, wm_call *call);
