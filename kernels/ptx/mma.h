/* The warp-level matrix instructions of Ampere and later, and the loads that feed them from global memory. */
#pragma once
#include "shared/numbers.h"

#define MMA(shape_and_types)                                                                                           \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"         \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                               \
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y))

/* d[16, 8] += a[16, K] * b[8, K], over 32 bytes of K. A lane gives two words each of rows lane / 4 and lane / 4 + 8 of
 * a, and of row lane / 4 of b. It gets columns lane % 4 * 2 and the next, of those two rows of d. */
WM_INLINE void mma(i32 type, float *d, uint2 upper, uint2 lower, uint2 b) {
    if (type == TYPE_BF16)
        MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
    else if (type == TYPE_FP16)
        MMA("m16n8k16.row.col.f32.f16.f16.f32");
    else
        MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

/* `mma` for INT8. Each float holds the bits of an INT32. */
WM_INLINE void mma_int8(float *d, uint2 upper, uint2 lower, uint2 b) {
    u32 v[4] = {wm_bits(d[0]), wm_bits(d[1]), wm_bits(d[2]), wm_bits(d[3])};
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
    d[0] = wm_float(v[0]), d[1] = wm_float(v[1]), d[2] = wm_float(v[2]), d[3] = wm_float(v[3]);
}

/* `mma` for FP64, whose two words are one value. */
WM_INLINE void mma_fp64(double *d, double upper, double lower, double b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(upper), "d"(lower), "d"(b));
#else
    WM_UNROLL
    for (i32 i = 0; i < 4; i += 2)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(d[i]), "+d"(d[i + 1])
            : "d"(i ? lower : upper), "d"(b));
#endif
}

WM_INLINE double double_of(uint2 words) { return __hiloint2double((i32)words.y, (i32)words.x); }

WM_INLINE uint2 widen_bf16_pair(u32 pair) { return make_uint2(pair << 16, pair & 0xFFFF0000); }

/* `mma` for FP8, on sm_89 and later. */
WM_INLINE void mma_fp8(i32 a_type, i32 b_type, float *d, uint2 upper, uint2 lower, uint2 b) {
    if (a_type == TYPE_E4M3 && b_type == TYPE_E4M3)
        MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
    else if (a_type == TYPE_E4M3)
        MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32");
    else if (b_type == TYPE_E4M3)
        MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32");
    else
        MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32");
}

#if __CUDA_ARCH__ >= 890
enum { WIDENED_E4M3_DIVISOR = 1 };
#else
enum { WIDENED_E4M3_DIVISOR = 256 };
#endif

/* Bytes 0 and 1, and 2 and 3, as pairs of FP16. E4M3 is exact, but divided by WIDENED_E4M3_DIVISOR. */
WM_INLINE uint2 widen_fp8(u32 word, i32 type) {
    u32 pairs[2] = {__byte_perm(word, 0, 0x1404), __byte_perm(word, 0, 0x3424)};
#if __CUDA_ARCH__ >= 890
    if (type == TYPE_E4M3)
        asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
            : "=r"(pairs[0]), "=r"(pairs[1])
            : "r"(word));
#else
    WM_UNROLL
    for (i32 i = 0; type == TYPE_E4M3 && i < 2; i++) {
        /* Only the NaN, all ones, carries into the top bit of the exponent, and that makes it FP16's NaN. */
        const u32 size = pairs[i] >> 1 & 0x3F803F80;
        pairs[i] = (pairs[i] & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);
    }
#endif
    return make_uint2(pairs[0], pairs[1]);
}

/* The same, or for INT8. Offset by 128, a byte is the low bits of 1024 in FP16. */
WM_INLINE uint2 widen_bytes(u32 word, i32 type) {
    if (type != TYPE_INT8)
        return widen_fp8(word, type);
    u32 pairs[2];
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        asm("sub.rn.f16x2 %0, %1, %2;"
            : "=r"(pairs[i])
            : "r"(__byte_perm(word ^ 0x80808080, 0x64, i ? 0x4342 : 0x4140)), "r"(0x64806480));
    return make_uint2(pairs[0], pairs[1]);
}

/* Hopper and sm_100 have the FP8 instruction in name only: it widens its operands each time. */
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200
enum { WIDENS_FP8 = false };
#else
enum { WIDENS_FP8 = true };
#endif

/* What the next function's products are divided by. */
WM_CONSTEXPR i32 wm_widened_divisor(i32 a_type, i32 b_type) {
    return (WIDENS_FP8 && a_type == TYPE_E4M3 ? WIDENED_E4M3_DIVISOR : 1) *
           (WIDENS_FP8 && b_type == TYPE_E4M3 ? WIDENED_E4M3_DIVISOR : 1);
}

WM_INLINE void mma_fp8_or_widened(i32 a_type, i32 b_type, float *d, uint2 upper, uint2 lower, uint2 b) {
    if constexpr (WIDENS_FP8) {
        mma(TYPE_FP16, d, widen_fp8(upper.x, a_type), widen_fp8(lower.x, a_type), widen_fp8(b.x, b_type));
        mma(TYPE_FP16, d, widen_fp8(upper.y, a_type), widen_fp8(lower.y, a_type), widen_fp8(b.y, b_type));
    } else {
        mma_fp8(a_type, b_type, d, upper, lower, b);
    }
}

#define LOAD_4_IF(hints)                                                                                               \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" hints ".v4.u32 {%0, %1, %2, %3}, [%4];}"          \
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                                          \
                 : "l"(from), "r"((u32)condition))

/* Being volatile, a row of these is issued together, ahead of their uses. `is_read_once` keeps the line out of L1.
 * Each load covers half of a line, and having L2 fetch it whole is worth 6%. */
WM_INLINE uint4 global_load_4_or_zero(bool condition, const void *from, bool is_read_once) {
    uint4 v = {};
    if (is_read_once)
        LOAD_4_IF(".L1::no_allocate.L2::128B");
    else
        LOAD_4_IF(".L2::128B");
    return v;
}

/* For what is read once, if it may be anything where it is not read. `leaves_first` is a hint to both caches. */
WM_INLINE uint4 global_load_4_or_any(bool condition, const void *from, bool leaves_first) {
    uint4 v;
    asm("" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w));
    if (leaves_first)
        LOAD_4_IF(".cs.L2::128B");
    else
        LOAD_4_IF(".L1::no_allocate.L2::128B");
    return v;
}

WM_INLINE uint2 global_load_2_or_zero(bool condition, const void *from) {
    uint2 v = {};
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2];}"
                 : "+r"(v.x), "+r"(v.y)
                 : "l"(from), "r"((u32)condition));
    return v;
}

WM_INLINE u32 global_load_half_or_zero(bool condition, const void *from) {
    u32 v = 0;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
                 : "+r"(v)
                 : "l"(from), "r"((u32)condition));
    return v;
}

WM_INLINE void prefetch_to_l2_if(bool condition, const void *address) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(address),
                 "r"((u32)condition));
}

/* A predicate, where a branch would make ptxas serialise wgmma. */
WM_INLINE void store_if(bool condition, void *to, i32 type, float x) {
    if (type == TYPE_FP32)
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(to), "f"(x),
                     "r"((u32)condition));
    else
        asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1;}" ::"l"(to),
                     "h"((u16)wm_to_16_bits(x, 0, type)), "r"((u32)condition));
}

WM_INLINE void store_4_if(bool condition, void *to, uint4 v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"((u32)condition));
}
