#include "operations.h"

#include <stdbool.h>

#define FIELD(type, member, name, keyword, to_scale)                                                                   \
    {name,                                                                                                             \
     keyword,                                                                                                          \
     offsetof(type, member),                                                                                           \
     sizeof(((type *)0)->member),                                                                                      \
     _Generic(((type *)0)->member,                                                                                     \
         wm_tensor: TENSOR,                                                                                            \
         const wm_tensor *: TENSORS,                                                                                   \
         double: NUMBER,                                                                                               \
         const double *: OPTIONAL_NUMBER,                                                                              \
         int32_t: INTEGER_32,                                                                                          \
         uint32_t: INTEGER_32,                                                                                         \
         int64_t: INTEGER_64,                                                                                          \
         uint64_t: INTEGER_64,                                                                                         \
         int64_t *: INTEGERS),                                                                                         \
     to_scale,                                                                                                         \
     NULL}

#include "from_header.inc"

static wm_status room_for_table(const void *args, const wm_options *options, int64_t *bytes) {
    (void)options;
    *bytes = ((const wm_grouped_gemm_args *)args)->count * WM_LISTED_PROBLEM_BYTES;
    return WM_OK;
}

/* Or left out. `unit` is a power of two. */
static bool has_rows_of(const wm_tensor *t, int64_t unit) {
    int64_t all = t->type && t->rank > 0 ? t->shape[t->rank - 1] | (t->strides[t->rank - 1] != 1) : 0;
    for (int i = 0; i < t->rank - 1; i++)
        all |= t->strides[i];
    return all % unit == 0 && (uintptr_t)t->data % 16 == 0;
}

/* Most calls have nothing to quantise or to copy. */
static wm_status room_for_fp8(const void *args, const wm_options *options, int64_t *bytes) {
    const wm_fp8_gemm_args *x = args;
    return x->a_scale.type && has_rows_of(&x->a, 16) && has_rows_of(&x->b, 16) && has_rows_of(&x->d, 8) &&
                   has_rows_of(&x->c, 8)
               ? WM_OK
               : wm_fp8_gemm_workspace(args, options, bytes);
}

/* Each row becomes a function of warpmill._core, and an operator in torch.ops.warpmill. */
operation operations[] = {
    {"fp8_gemm", {"d", "status"}, fp8_gemm_from_header, .quick_workspace = room_for_fp8},
    {"gemm", {"d", "status"}, gemm_from_header},
    /* A table's results are only addresses. Calling the table written keeps the call in a traced graph. */
    {"grouped_gemm", {"d", "table", "status"}, grouped_gemm_from_header, .quick_workspace = room_for_table},
    {"pad_offsets", {"padded_offsets", "row_map", "status"}, pad_offsets_from_header},
    {"prenorm_gemm", {"d", "squares"}, prenorm_gemm_from_header},
    {"linear", {"d"}, linear_from_header},
    {"moe", {"out", "kept", "status"}, moe_from_header},
    {"moe_backward",
     {"d_x", "d_w1", "d_up", "d_w2", "d_bias1", "d_bias2", "d_topk_weights", "status"},
     moe_backward_from_header},
    {"mqa_logits", {"logits", "status"}, mqa_logits_from_header},
    {"conv2d_fprop", {"y"}, conv2d_from_header},
    {"conv2d_dgrad", {"x"}, conv2d_from_header},
    {"conv2d_wgrad", {"w"}, conv2d_from_header},
    {"route", {"weights", "ids"}, route_from_header},
    {"route_backward", {"grad_logits", "status"}, route_backward_from_header},
    {"activation_backward", {"grad_x"}, activation_backward_from_header},
    {"pack", {"packed"}, pack_from_header},
    {"unpack", {"codes", "scales", "zeros", "global_scale"}, pack_from_header},
    {"quantize", {"data", "scale"}, quantize_from_header},
    {"dequantize", {"out"}, dequantize_from_header},
    {"convert_scales", {"to", "status"}, convert_scales_from_header},
    {0},
};
