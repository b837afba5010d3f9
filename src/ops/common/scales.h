/* Finds an operand's number format from its type and the shape of its scales. */
#pragma once
#include "ops/common/check.h"

/* The WM_TYPE_BITs of their elements. */
unsigned wm_types_of(u64 formats);

/* `data` is [(G,) rows, K], or with `is_transposed` [(G,) K, rows], and `scale` lies the same way. Without a scale the
 * format is the plain one. With one, it is the first of `formats` that fits. INT8's scale for a whole tensor stands for
 * equal ones by row, which its strides of zero give. */
wm_status wm_read_format(const char *scale_name, const wm_tensor *data, const wm_tensor *scale, bool is_transposed,
                         u64 formats, wm_format *format);

/* The same for an operand that has scales for a GEMM in blocks. One for a whole tensor, or for a whole row of a, then
 * stands for equal ones in blocks, which its strides of zero give. */
wm_status wm_read_weight_format(const char *scale_name, const wm_tensor *b, const wm_tensor *scale, u64 formats,
                                wm_format *format);
wm_status wm_read_activation_format(const char *scale_name, const wm_tensor *a, const wm_tensor *scale, wm_format b,
                                    wm_format *format);

/* The WM_TYPE_BITs of the scales of a layer's weights, or of its activations. */
unsigned wm_scale_types_for(int32_t type, bool of_a);

/* The format that a is quantised to beside b's. */
wm_format wm_quantized_for(wm_format b);

wm_status wm_read_static_scale(const char *name, const wm_tensor *scale, bool applies, const float **value);

/* Room in the call's scratch for a stack of quantised rows, which start on 16 bytes and have column-major scales. */
wm_view wm_take_values(wm_call *call, wm_format format, i32 matrices, i32 rows, i32 cols);
wm_view wm_take_scales(wm_call *call, wm_format format, i32 matrices, i32 rows, i32 cols);
wm_view wm_take_row_scales(wm_call *call, i32 matrices, i32 rows); /* one for each */
