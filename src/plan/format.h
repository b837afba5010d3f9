/* Number formats. Checks of scales, byte counts, tuning keys and the decoders of the CPU and of the general kernel all
 * come from a format's row. */
#pragma once
#include "shared/numbers.h"

enum { WHOLE = 0x7FFFFFFF };

/* Each row: its name; an element's type and bits; and the rows and the depth that share a scale, or zeros for none.
 * Those are WHOLE, or powers of two with a depth from 32 to 128. Where two rows fit some scales, the first is taken. */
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
    ROW(E4M3_1X32, TYPE_E4M3, 8, 1, 32)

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
#define WM_ROUTED_FORMATS (WM_16_BIT_FORMATS | WM_FP8_128_FORMATS | WM_CHANNEL_FORMATS | WM_FINE_FORMATS)
#define WM_MMA_FORMATS                                                                                                 \
    (WM_16_BIT_FORMATS | WM_FP8_128_FORMATS | WM_FORMAT(TF32) | WM_FORMAT(E4M3) | WM_FORMAT(E5M2) |                    \
     WM_FORMAT(E4M3_TENSOR) | WM_FORMAT(E5M2_TENSOR))

static inline bool wm_is_among(wm_format format, u64 set) { return set >> format.number & 1; }
static inline bool wm_has_blocks(wm_format format) { return format.block_rows && format.block_rows != WHOLE; }
/* Weights with one scale for each row are multiplied unscaled, and their scales go to the columns of the result. */
static inline bool wm_scales_columns(wm_format format) { return format.block_rows == 1 && format.block_depth == WHOLE; }
/* How much of K is summed before it is scaled, and so how deep the blocks of a are beside such weights. */
static inline i32 wm_scale_depth(wm_format format) {
    return format.block_depth ? wm_min(format.block_depth, SCALE_BLOCK) : SCALE_BLOCK;
}
static inline double wm_bytes_of(wm_format format, double elements) { return elements * format.bits / 8; }

/* The columns of the scales of `k` elements. */
static inline i32 wm_scale_cols(wm_format format, i32 k) {
    return format.block_depth == WHOLE
               ? 1
               : wm_ceil_div(wm_ceil_div(k, format.block_depth), format.scale_type == TYPE_INT32 ? 4 : 1);
}

/* That of elements with no scales. */
wm_format wm_plain_format(i32 type);

/* Those whose blocks have so many rows and such a depth. Zero stands for any. */
u64 wm_block_formats(i32 rows, i32 depth);

/* Such as "bf16". */
const char *wm_type_name(i32 type);

typedef struct {
    char text[48];
} wm_format_name;

/* Such as "bf16", "e4m3/tensor" or "e4m3/128x128/fp32", which ends with the scales' type. */
wm_format_name wm_name_format(wm_format format);
