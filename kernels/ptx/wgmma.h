/* Hopper's warpgroup matrix instruction, on K-major FP8 tiles with 128-byte rows and the 128-byte swizzle. */
#pragma once
#include "shared/portable.h"

/* d = a * b + (add ? d : 0) over 32 of K. Its operand list depends on the width, so src/jit/source.c writes it. */
WM_INLINE void wgmma(float *d, u64 a, u64 b, i32 add);

/* The low half of a matrix descriptor. Adding bytes / 16 moves it. */
WM_INLINE u32 wgmma_address(u32 shared_address) { return shared_address >> 4 & 0x3FFF; }

/* Keeps the compiler from moving uses of these registers into or across the asynchronous region. */
WM_INLINE void wgmma_pin(float *d, i32 count) {
    WM_UNROLL
    for (i32 i = 0; i < count; i++)
        asm volatile("" : "+f"(d[i])::"memory");
}

/* Starts d = a * b over 128 of K. */
WM_INLINE void wgmma_start(float *d, i32 count, u32 a, u32 b) {
    const u64 layout = (u64)1 << 62 | (u64)(1024 / 16) << 32; /* the swizzle, and the distance between 8-row groups */
    wgmma_pin(d, count);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        wgmma(d, (layout | a) + (u64)(i * 32 / 16), (layout | b) + (u64)(i * 32 / 16), i);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

WM_INLINE void wgmma_finish(float *d, i32 count) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    wgmma_pin(d, count);
}
