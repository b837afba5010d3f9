/* What lets one source be both C11 and CUDA with no system headers: types, function qualifiers, and warp votes. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;

/* A vote evaluates `value` once for each `lane` of 0..31: across a warp on the device, in a loop on the host. Code
 * that is otherwise the same in all lanes therefore runs unchanged on both. WM_LANES declares a variable with a value
 * for each lane. Within WM_EACH a lane uses its own, by WM_AT; outside it, all lanes read one lane's by WM_FROM. */
#ifdef __CUDACC__
#define WM_INLINE static __device__ __forceinline__
#define WM_CONSTEXPR static constexpr __device__
#define WM_ALIGNAS(bytes) alignas(bytes)
#define WM_STATIC_ASSERT static_assert
#define WM_UNROLL _Pragma("unroll")
#define WM_ROLLED _Pragma("unroll 1")
#define WM_VOTE(result, lane, value, reduce)                                                                           \
    do {                                                                                                               \
        [[maybe_unused]] const i32 lane = (i32)(threadIdx.x % 32);                                                     \
        (result) = reduce(~0U, value);                                                                                 \
    } while (0)
#define WM_BALLOT(result, lane, value) WM_VOTE(result, lane, value, __ballot_sync)
#define WM_LEAST(result, lane, value) WM_VOTE(result, lane, value, __reduce_min_sync)
#define WM_LANES(name) name
#define WM_EACH(lane) for ([[maybe_unused]] i32 lane = (i32)(threadIdx.x % 32), once = 1; once; once = 0)
#define WM_AT(values, lane) (values)
#define WM_FROM(values, lane) __shfl_sync(~0U, values, lane)
#define WM_RUNNING_SUM(values)                                                                                         \
    WM_UNROLL                                                                                                          \
    for (u32 gap = 1; gap < 32; gap *= 2) {                                                                            \
        const u32 earlier = __shfl_up_sync(~0U, values, gap);                                                          \
        (values) = wm_add_or_saturate(values, threadIdx.x % 32 >= gap ? earlier : 0);                                  \
    }
#define WM_LOWEST_BIT(mask) (__ffs((i32)(mask)) - 1)
#define WM_ATOMIC_OR(word, bits) atomicOr(word, bits)
#else
#include <stdbool.h>
#define WM_INLINE static inline
#define WM_CONSTEXPR static inline
#define WM_ALIGNAS(bytes) _Alignas(bytes)
#define WM_STATIC_ASSERT _Static_assert
#define WM_UNROLL
#define WM_ROLLED
#define WM_BALLOT(result, lane, value)                                                                                 \
    do {                                                                                                               \
        (result) = 0;                                                                                                  \
        for (i32 lane = 0; (lane) < 32; (lane)++)                                                                      \
            (result) |= (value) ? 1U << (lane) : 0;                                                                    \
    } while (0)
#define WM_LEAST(result, lane, value)                                                                                  \
    do {                                                                                                               \
        (result) = 0x7FFFFFFF;                                                                                         \
        for (i32 lane = 0; (lane) < 32; (lane)++)                                                                      \
            (result) = wm_min(result, value);                                                                          \
    } while (0)
#define WM_LANES(name) name[32]
#define WM_EACH(lane) for (i32 lane = 0; (lane) < 32; (lane)++)
#define WM_AT(values, lane) (values)[lane]
#define WM_FROM(values, lane) (values)[lane]
#define WM_RUNNING_SUM(values)                                                                                         \
    for (i32 later = 1; later < 32; later++)                                                                           \
    (values)[later] = wm_add_or_saturate((values)[later], (values)[later - 1])
#define WM_LOWEST_BIT(mask) __builtin_ctz(mask)
#define WM_ATOMIC_OR(word, bits) __atomic_fetch_or(word, bits, __ATOMIC_RELAXED)
#endif

WM_CONSTEXPR i32 wm_min(i32 a, i32 b) { return a < b ? a : b; }
WM_CONSTEXPR i32 wm_max(i32 a, i32 b) { return a > b ? a : b; }
/* For a >= 0 and b > 0. Unsigned division is the cheaper one on the device. */
WM_CONSTEXPR i32 wm_ceil_div(i32 a, i32 b) { return (i32)(((u32)a + (u32)b - 1) / (u32)b); }
WM_CONSTEXPR i32 wm_round_up(i32 a, i32 b) { return wm_ceil_div(a, b) * b; }

/* For values below 2^31. */
WM_CONSTEXPR u32 wm_add_or_saturate(u32 a, u32 b) { return a + b < 0x7FFFFFFF ? a + b : 0x7FFFFFFF; }

/* Division by a multiplication, for dividends below 2^31. */
typedef struct {
    u32 value, inverse;
} wm_divisor;

WM_INLINE wm_divisor wm_divisor_of(u32 value) {
    const wm_divisor divisor = {value, ~0U / value};
    return divisor;
}

WM_INLINE u32 wm_divide(u32 a, wm_divisor b) {
    const u32 low = (u32)((u64)a * b.inverse >> 32); /* right, or one too small */
    return low + (a - low * b.value >= b.value);
}
