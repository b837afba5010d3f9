/* Number formats, and the quantiser's arithmetic. The host and every GPU get the same bits from these functions. */
#pragma once
#include "shared/portable.h"

/* The values of warpmill.h's types, which device code cannot include. src/ops/common/check.c asserts that they agree.
 */
enum {
    TYPE_NONE,
    TYPE_E4M3,
    TYPE_E5M2,
    TYPE_BF16,
    TYPE_FP16,
    TYPE_FP32,
    TYPE_INT32,
    TYPE_INT64,
    TYPE_FP64,
    TYPE_INT8,
    TYPE_TF32, /* not public: FP32 in memory, rounded as it is read */
    TYPE_UINT8,
    /* The codes of packed weights, which no public tensor has. INT4's zero point is 8, and UINT4 has its own. */
    TYPE_E2M1,
    TYPE_INT4,
    TYPE_UINT4,
    TYPE_E2M1_FOR_FP8, /* the same codes, with their bits where a decoder to FP8 wants them */
};
enum { SCALE_BLOCK = 128, UE8M0_NAN = 255 };
enum { DEEPEST_INT8 = (1 << 17) - 1 }; /* the K up to which INT32 holds every sum of products */

WM_CONSTEXPR i32 wm_type_bytes(i32 type) {
    return type <= TYPE_E5M2 || type == TYPE_INT8 || type >= TYPE_UINT8 ? 1
           : type <= TYPE_FP16                                          ? 2
           : type <= TYPE_INT32 || type == TYPE_TF32                    ? 4
                                                                        : 8;
}

WM_CONSTEXPR bool wm_is_fp8(i32 type) { return type == TYPE_E4M3 || type == TYPE_E5M2; }
WM_CONSTEXPR bool wm_is_packed(i32 type) { return type >= TYPE_E2M1; }
WM_CONSTEXPR bool wm_is_e2m1(i32 type) { return type == TYPE_E2M1 || type == TYPE_E2M1_FOR_FP8; }

/* Whether products of this type are added in FP64, which is exact for INT8. All others are added in FP32. */
WM_CONSTEXPR bool wm_sums_in_fp64(i32 type) { return type == TYPE_FP64 || type == TYPE_INT8; }

#ifdef __CUDACC__
WM_INLINE u32 wm_bits(float x) { return __float_as_uint(x); }
WM_INLINE float wm_float(u32 bits) { return __uint_as_float(bits); }
#else
#include <math.h>
typedef union {
    float value;
    u32 bits;
} wm_word;
WM_INLINE u32 wm_bits(float x) { return ((wm_word){.value = x}).bits; }
WM_INLINE float wm_float(u32 bits) { return ((wm_word){.bits = bits}).value; }
#endif

/* The value of a finite code without its sign. */
WM_INLINE float wm_widen(u32 code, i32 mantissa_bits, i32 bias) {
    if (code >> mantissa_bits == 0)
        return (float)code * wm_float((u32)(128 - bias - mantissa_bits) << 23);
    return wm_float((code << (23 - mantissa_bits)) + ((u32)(127 - bias) << 23));
}

/* The code nearest to |x|, ties to even, capped at `largest`. x is not NaN. */
WM_INLINE u32 wm_narrow(float x, i32 mantissa_bits, i32 bias, u32 largest) {
    const u32 bits = wm_bits(x) & 0x7FFFFFFF;
    if (bits < (u32)(128 - bias) << 23) {
        /* Adding a number whose last place is the least subnormal makes the adder do the rounding. */
        const u32 anchor = (u32)(151 - bias - mantissa_bits) << 23;
        return wm_bits(wm_float(bits) + wm_float(anchor)) - anchor;
    }
    const i32 dropped = 23 - mantissa_bits;
    const u32 rounded = (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    const u32 code = rounded - ((u32)(127 - bias) << mantissa_bits);
    return code < largest ? code : largest;
}

WM_INLINE float wm_from_fp16(u32 code) {
#ifdef __CUDACC__
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)code));
    return x;
#else
    const u32 size = code & 0x7FFF;
    const u32 bits = size >= 0x7C00 ? 0x7F800000 | size << 13 : wm_bits(wm_widen(size, 10, 15));
    return wm_float(bits | (code & 0x8000) << 16);
#endif
}

WM_INLINE float wm_from_16_bits(u32 code, i32 type) {
    return type == TYPE_BF16 ? wm_float(code << 16) : wm_from_fp16(code);
}

WM_INLINE float wm_from_fp8(u32 code, i32 type) {
    if (type == TYPE_E5M2)
        return wm_from_fp16(code << 8);
    const u32 size = code & 0x7F;
    return wm_float((size == 0x7F ? 0x7FC00000 : wm_bits(wm_widen(size, 3, 7))) | (code & 0x80) << 24);
}

/* Two BF16 or FP16 values in a word, `low` first in memory. */
WM_INLINE u32 wm_to_16_bits(float low, float high, i32 type) {
    u32 pair = 0;
#ifdef __CUDACC__
    if (type == TYPE_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    for (i32 i = 0; i < 2; i++) {
        const float x = i ? high : low;
        const u32 bits = wm_bits(x), sign = bits >> 16 & 0x8000;
        const u32 code =
            type == TYPE_BF16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : sign | wm_narrow(x, 10, 15, 0x7C00);
        pair |= (isnan(x) ? 0x7FFF : code) << 16 * i;
    }
#endif
    return pair;
}

/* Two FP8 values in the low 16 bits, saturating. */
WM_INLINE u32 wm_to_fp8(float low, float high, i32 type) {
    u16 pair = 0;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if (type == TYPE_E4M3)
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    for (i32 i = 0; i < 2; i++) {
        const float x = i ? high : low;
        const u32 size = type == TYPE_E4M3 ? wm_narrow(x, 3, 7, 0x7E) : wm_narrow(x, 2, 15, 0x7B);
        pair |= (u16)((isnan(x) ? 0x7F : size | (wm_bits(x) >> 24 & 0x80)) << 8 * i);
    }
#endif
    return pair;
}

/* The same, or two of INT8, rounded to nearest even. A NaN becomes 0 there. */
WM_INLINE u32 wm_to_8_bits(float low, float high, i32 type) {
    if (type != TYPE_INT8)
        return wm_to_fp8(low, high, type);
    u32 pair = 0;
#ifdef __CUDACC__
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
#else
    for (i32 i = 0; i < 2; i++) {
        const float x = i ? high : low;
        pair |= (u32)(u8)(isnan(x) ? 0 : (i32)rintf(fminf(fmaxf(x, -128), 127))) << 8 * i;
    }
#endif
    return pair;
}

/* The nearest number with a mantissa of 10 bits, ties to even. */
WM_INLINE u32 wm_to_tf32(u32 bits) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(wm_float(bits)));
    return bits;
#else
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFFE000 : (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFFU;
#endif
}

/* Byte `which` of a packed word. */
WM_INLINE float wm_from_ue8m0(u32 word, i32 which) {
    const u32 exponent = word >> 8 * which & 0xFF;
    /* The top mantissa bit turns exponent 0 into the subnormal 2^-127, and exponent 255 into NaN. */
    return wm_float(exponent << 23 | (exponent == 0 || exponent == UE8M0_NAN ? 0x400000 : 0));
}

/* UE8M0_NAN for anything that is neither a power of two nor zero. */
WM_INLINE u32 wm_to_ue8m0(float scale) {
    const u32 bits = wm_bits(scale);
    if (bits == 0x400000)
        return 0;
    return bits & 0x807FFFFF ? (u32)UE8M0_NAN : bits >> 23;
}

/* The larger magnitude, where `peak` is one. INT8 has no NaN, so its peak keeps one, for the scale to carry. */
WM_INLINE float wm_raise_peak(float peak, float x, i32 type) {
    const u32 size = wm_bits(x) & 0x7FFFFFFF;
    return type != TYPE_INT8 ? fmaxf(peak, fabsf(x)) : wm_float(size > wm_bits(peak) ? size : wm_bits(peak));
}

/* The scale of a block whose largest magnitude is `peak`. It is at least FP32's least normal number, so that
 * 1 / scale is finite. */
WM_INLINE float wm_block_scale(float peak, i32 type, bool power_of_two) {
    const float largest = type == TYPE_E4M3   ? 448.0F
                          : type == TYPE_INT8 ? 127.0F
                                              : 57344.0F,
                scale = fmaxf(peak, largest * 0x1p-126F) / largest;
    return power_of_two ? wm_float((wm_bits(scale) + 0x7FFFFF) & 0x7F800000) : scale;
}

/* The same, unless there is a static one. */
WM_INLINE float wm_scale_for(const float *static_scale, float peak, i32 type, bool power_of_two) {
    if (type == TYPE_INT8 && wm_bits(peak) > 0x7F800000)
        return peak;
    return static_scale ? *static_scale : wm_block_scale(peak, type, power_of_two);
}
