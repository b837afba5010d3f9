/* Number formats. Checks of scales, byte counts, tuning keys and the decoders of the CPU and of the general kernel all
 * come from a format's row. */
#pragma once
#include "shared/packed.h"

enum { WHOLE = 0x7FFFFFFF };

/* Each row: its name; an element's type and bits; and the rows and the depth that share a scale, or zeros for none.
 * Those are WHOLE, or powers of two with a depth from 32 to 128, or from 16 if it is packed. Where two rows fit some
 * scales, the first is taken. */
#define WM_FORMATS(ROW)                                                                                                \
    ROW(BF16, TYPE_BF16, 16, 0, 0)                                                                                     \
    ROW(FP16, TYPE_FP16, 16, 0, 0)                                                                                     \
    ROW(TF32, TYPE_TF32, 32, 0, 0)                                                                                     \
    ROW(FP32, TYPE_FP32, 32, 0, 0)                                                                                     \
    ROW(FP64, TYPE_FP64, 64, 0, 0)                                                                                     \
    ROW(INT8, TYPE_INT8, 8, 0, 0)                                                                                      \
    ROW(E4M3, TYPE_E4M3, 8, 0, 0)                                                                                      \
    ROW(E5M2, TYPE_E5M2, 8, 0, 0)                                                                                      \
    ROW(E4M3_128X128, TYPE_E4M3, 8, 128, 128)                                                                          \
    ROW(E5M2_128X128, TYPE_E5M2, 8, 128, 128)                                                                          \
    ROW(E4M3_1X128, TYPE_E4M3, 8, 1, 128)                                                                              \
    ROW(E5M2_1X128, TYPE_E5M2, 8, 1, 128)                                                                              \
    ROW(E4M3_TENSOR, TYPE_E4M3, 8, WHOLE, WHOLE)                                                                       \
    ROW(E5M2_TENSOR, TYPE_E5M2, 8, WHOLE, WHOLE)                                                                       \
    ROW(E4M3_CHANNEL, TYPE_E4M3, 8, 1, WHOLE)                                                                          \
    ROW(E5M2_CHANNEL, TYPE_E5M2, 8, 1, WHOLE)                                                                          \
    ROW(E4M3_64X64, TYPE_E4M3, 8, 64, 64)                                                                              \
    ROW(E4M3_1X64, TYPE_E4M3, 8, 1, 64)                                                                                \
    ROW(E4M3_32X32, TYPE_E4M3, 8, 32, 32)                                                                              \
    ROW(E4M3_1X32, TYPE_E4M3, 8, 1, 32)                                                                                \
    ROW(MXFP4, TYPE_E2M1, 4, 1, 32)                                                                                    \
    ROW(NVFP4, TYPE_E2M1, 4, 1, 16)                                                                                    \
    ROW(INT4_1X32, TYPE_INT4, 4, 1, 32)                                                                                \
    ROW(INT4_1X64, TYPE_INT4, 4, 1, 64)                                                                                \
    ROW(INT4_1X128, TYPE_INT4, 4, 1, 128)                                                                              \
    ROW(UINT4_1X32, TYPE_UINT4, 4, 1, 32)                                                                              \
    ROW(UINT4_1X64, TYPE_UINT4, 4, 1, 64)                                                                              \
    ROW(UINT4_1X128, TYPE_UINT4, 4, 1, 128)                                                                            \
    ROW(MXFP4_FOR_FP8, TYPE_E2M1_FOR_FP8, 4, 1, 32)                                                                    \
    ROW(INT8_CHANNEL, TYPE_INT8, 8, 1, WHOLE)                                                                          \
    ROW(INT8_TENSOR, TYPE_INT8, 8, WHOLE, WHOLE)

enum {
#define WM_NUMBER_FORMAT(name, ...) FORMAT_##name,
    WM_FORMATS(WM_NUMBER_FORMAT) FORMAT_COUNT
#undef WM_NUMBER_FORMAT
};

typedef struct {
    i32 number, type, bits, block_rows, block_depth;
    i32 scale_type; /* A row leaves it to each operand. TYPE_INT32 packs four UE8M0 exponents along K. */
} wm_format;

extern const wm_format wm_formats[FORMAT_COUNT];

/* A set of formats is a sum of these. */
#define WM_FORMAT(name) ((u64)1 << FORMAT_##name)
#define WM_ALL_FORMATS (~(u64)0)
#define WM_16_BIT_FORMATS (WM_FORMAT(BF16) | WM_FORMAT(FP16))
#define WM_FP8_128_FORMATS                                                                                             \
    (WM_FORMAT(E4M3_128X128) | WM_FORMAT(E5M2_128X128) | WM_FORMAT(E4M3_1X128) | WM_FORMAT(E5M2_1X128))
#define WM_CHANNEL_FORMATS (WM_FORMAT(E4M3_CHANNEL) | WM_FORMAT(E5M2_CHANNEL))
#define WM_FINE_FORMATS (WM_FORMAT(E4M3_64X64) | WM_FORMAT(E4M3_1X64) | WM_FORMAT(E4M3_32X32) | WM_FORMAT(E4M3_1X32))
#define WM_MXFP4_FORMATS (WM_FORMAT(MXFP4) | WM_FORMAT(MXFP4_FOR_FP8))
#define WM_PACKED_FORMATS                                                                                              \
    (WM_MXFP4_FORMATS | WM_FORMAT(NVFP4) | WM_FORMAT(INT4_1X32) | WM_FORMAT(INT4_1X64) | WM_FORMAT(INT4_1X128) |       \
     WM_FORMAT(UINT4_1X32) | WM_FORMAT(UINT4_1X64) | WM_FORMAT(UINT4_1X128))
#define WM_INT8_FORMATS (WM_FORMAT(INT8) | WM_FORMAT(INT8_CHANNEL))
#define WM_ROUTED_FORMATS                                                                                              \
    (WM_16_BIT_FORMATS | WM_FP8_128_FORMATS | WM_CHANNEL_FORMATS | WM_FINE_FORMATS | WM_FORMAT(INT8_CHANNEL))
#define WM_MMA_FORMATS                                                                                                 \
    (WM_16_BIT_FORMATS | WM_FP8_128_FORMATS | WM_FORMAT(TF32) | WM_FORMAT(E4M3) | WM_FORMAT(E5M2) |                    \
     WM_FORMAT(E4M3_TENSOR) | WM_FORMAT(E5M2_TENSOR))

static inline bool wm_is_among(wm_format format, u64 set) { return set >> format.number & 1; }
/* Whether products are scaled block by block. Packed weights are scaled before they are multiplied, and INT8 once all
 * of K is added. */
static inline bool wm_has_blocks(wm_format format) {
    return format.block_rows && format.block_rows != WHOLE && !wm_is_packed(format.type) && format.type != TYPE_INT8;
}
static inline wm_packing wm_packing_of(wm_format f) { return (wm_packing){f.type, f.scale_type, f.block_depth}; }
/* Weights with one scale for each row are multiplied unscaled, and their scales go to the columns of the result. */
static inline bool wm_scales_columns(wm_format format) { return format.block_rows == 1 && format.block_depth == WHOLE; }
/* How much of K is summed before it is scaled, and so how deep the blocks of a are beside such weights. */
static inline i32 wm_scale_depth(wm_format format) {
    return wm_has_blocks(format) ? wm_min(format.block_depth, SCALE_BLOCK) : SCALE_BLOCK;
}
/* Only packed weights have their scales counted. */
static inline double wm_bytes_of(wm_format format, double elements) {
    return wm_is_packed(format.type)
               ? elements * wm_octet_bytes(wm_packing_of(format)) / (i32)(OCTET_ROWS * PACKED_DEPTH)
               : elements * format.bits / 8;
}

/* The columns of the scales of `k` elements. */
static inline i32 wm_scale_cols(wm_format format, i32 k) {
    return format.block_depth == WHOLE
               ? 1
               : wm_ceil_div(wm_ceil_div(k, format.block_depth), format.scale_type == TYPE_INT32 ? 4 : 1);
}

/* That of elements with no scales. */
wm_format wm_plain_format(i32 type);

/* The deepest whose blocks divide `group`, which is a multiple of 32 or WHOLE. Its scales have no type yet. */
wm_format wm_int4_format(bool has_zeros, i64 group);

/* Those of 8 bits whose blocks have so many rows and such a depth. Zero stands for any. */
u64 wm_block_formats(i32 rows, i32 depth);

/* Such as "bf16". */
const char *wm_type_name(i32 type);

typedef struct {
    char text[48];
} wm_format_name;

/* Such as "bf16", "e4m3/tensor" or "e4m3/128x128/fp32", which ends with the scales' type. */
wm_format_name wm_name_format(wm_format format);

/* What its users call it, such as "mxfp4"; or else the same. */
wm_format_name wm_usual_name_of_format(wm_format format);
