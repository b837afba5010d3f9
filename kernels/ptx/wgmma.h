/* Hopper's warpgroup matrix instruction, on tiles with 128-byte lines and the 128-byte swizzle. */
#pragma once
#include "shared/portable.h"

/* Operand lists depend on the width, so src/jit/source.c defines these macros:
 *
 *     WGMMA_SUMS(d)            all of d, as the first operands of a statement; for INT8, the bits of INT32
 *     WGMMA_INPUT_0 to _8      the names of the inputs that follow them
 *     WGMMA_A_TRANSPOSED       1 if its lines cross K; and the same for B
 *     WGMMA(a, b, add)         the text of one instruction, over 32 bytes of K
 *     WGMMA_OF_WIDTH(width, d, a, b)   if a kernel has several widths: starts d += a * b, with a in four registers
 * and b a wgmma_address, whose lines run along K
 *
 * A whole strip is one statement, because the time to compile grows with the operands of them all. */

/* The low half of a matrix descriptor. Adding bytes / 16 moves it. */
WM_INLINE u32 wgmma_address(u32 shared_address) { return shared_address >> 4 & 0x3FFF; }

/* The descriptor of one quarter of a strip. Its fields are the swizzle, the distance between groups of 8 lines and, if
 * lines run across K, the distance between squares of 64 x 64. */
WM_INLINE u64 wgmma_operand(u32 address, bool is_transposed, i32 quarter) {
    const u64 layout = (u64)1 << 62 | (u64)(1024 / 16) << 32 | (is_transposed ? (8192 / 16) << 16 : 0);
    return (layout | address) + (u64)(quarter * (is_transposed ? 16 * 128 : 32) / 16);
}

#define QUARTER(i) "l"(wgmma_operand(a, WGMMA_A_TRANSPOSED, i)), "l"(wgmma_operand(b, WGMMA_B_TRANSPOSED, i))

/* Starts d = a * b + (add ? d : 0) over one strip: 128 bytes of K. d is an input either way, or else ptxas would give
 * the next strip registers of its own, and spill. */
WM_INLINE void wgmma_start(float *d, u32 a, u32 b, bool add) {
    // clang-format off
    asm volatile("{.reg .pred p; setp.ne.b32 p, " WGMMA_INPUT_8 ", 0; wgmma.fence.sync.aligned;"
                 WGMMA(WGMMA_INPUT_0, WGMMA_INPUT_1, "p") WGMMA(WGMMA_INPUT_2, WGMMA_INPUT_3, "1")
                 WGMMA(WGMMA_INPUT_4, WGMMA_INPUT_5, "1") WGMMA(WGMMA_INPUT_6, WGMMA_INPUT_7, "1")
                 "wgmma.commit_group.sync.aligned;}"
                 : WGMMA_SUMS(d)
                 : QUARTER(0), QUARTER(1), QUARTER(2), QUARTER(3), "r"((u32)add)
                 : "memory");
    // clang-format on
}

/* For a group of instructions in an order of the caller's: a fence for each d, the quarters, and one commit. */
WM_INLINE void wgmma_fence(float *d) { asm volatile("wgmma.fence.sync.aligned;" : WGMMA_SUMS(d)::"memory"); }
WM_INLINE void wgmma_commit(void) { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

WM_INLINE void wgmma_quarter(float *d, u32 a, u32 b, i32 quarter, bool add) {
    if (add)
        asm volatile(WGMMA(WGMMA_INPUT_0, WGMMA_INPUT_1, "1") : WGMMA_SUMS(d) : QUARTER(quarter) : "memory");
    else
        asm volatile(WGMMA(WGMMA_INPUT_0, WGMMA_INPUT_1, "0") : WGMMA_SUMS(d) : QUARTER(quarter) : "memory");
}

/* Starts d = a * b over some quarters of a strip. */
WM_INLINE void wgmma_start_quarters(float *d, u32 a, u32 b, i32 first, i32 quarters) {
    wgmma_fence(d);
    WM_UNROLL
    for (i32 i = first; i < first + quarters; i++)
        wgmma_quarter(d, a, b, i, i > first);
    wgmma_commit();
}

/* The same over one of a strip's equal parts. */
WM_INLINE void wgmma_start_part(float *d, u32 a, u32 b, i32 part, i32 parts) {
    if (parts == 1)
        wgmma_start(d, a, b, false);
    else
        wgmma_start_quarters(d, a, b, part * 4 / parts, 4 / parts);
}

/* As wgmma_start, over only the first quarters. */
WM_INLINE void wgmma_start_short(float *d, u32 a, u32 b, i32 quarters, bool add) {
    // clang-format off
    asm volatile("{.reg .pred p; setp.ne.b32 p, " WGMMA_INPUT_2 ", 0; wgmma.fence.sync.aligned;"
                 WGMMA(WGMMA_INPUT_0, WGMMA_INPUT_1, "p") "}"
                 : WGMMA_SUMS(d)
                 : QUARTER(0), "r"((u32)add)
                 : "memory");
    // clang-format on
    WM_UNROLL
    for (i32 i = 1; i < quarters; i++)
        wgmma_quarter(d, a, b, i, true);
    wgmma_commit();
}

/* Starts d += a * b over 256 bytes of K, with a in registers: eight fragments of four, laid out as for mma. b is two
 * tiles, `b_pitch` bytes apart. */
WM_INLINE void wgmma_start_from_registers(float *d, const u32 (*a)[4], u32 b, i32 b_pitch) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    WM_UNROLL
    for (i32 i = 0; i < 8; i++)
        asm volatile(
            WGMMA("{" WGMMA_INPUT_0 "," WGMMA_INPUT_1 "," WGMMA_INPUT_2 "," WGMMA_INPUT_3 "}", WGMMA_INPUT_4, "1")
            : WGMMA_SUMS(d)
            : "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]),
              "l"(wgmma_operand(b + i / 4 * b_pitch / 16, false, i % 4))
            : "memory");
    wgmma_commit();
}

/* Waits for all strips but the latest. */
WM_INLINE void wgmma_finish_earlier(void) { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

/* Naming d keeps the compiler from using it before the wait. */
WM_INLINE void wgmma_finish(float *d) { asm volatile("wgmma.wait_group.sync.aligned 0;" : WGMMA_SUMS(d)::"memory"); }

/* The same for another d that the last wait covered. */
WM_INLINE void wgmma_also_finished(float *d) { asm volatile("" : WGMMA_SUMS(d)::"memory"); }
