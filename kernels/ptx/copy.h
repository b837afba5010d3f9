/* Asynchronous copies between global and shared memory. Tensor maps are [group, row, column]. */
#pragma once
#include "shared/params.h"

/* Where 16 bytes of a line lie under TMA's widest swizzle. */
WM_INLINE u32 unit_offset(i32 line, i32 unit) { return line * LINE_BYTES + (unit ^ line % 8) * 16; }

WM_INLINE u64 evict_first_policy(void) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

WM_INLINE void tma_prefetch_map(const wm_tensor_map *map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

#define TMA_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"

/* `is_last_use` makes the lines the first to leave L2. Other loads carry no hint at all: with an explicit
 * "evict normal", small tiles that share an operand ran at little over half the speed. */
WM_INLINE void tma_load(u32 to, u32 barrier, const wm_tensor_map *map, i32 group, i32 row, i32 col, bool is_last_use) {
    if (is_last_use)
        asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%2, {%5, %4, %3}], [%1], %6;" ::"r"(to), "r"(barrier), "l"(map),
                     "r"(group), "r"(row), "r"(col), "l"(evict_first_policy())
                     : "memory");
    else
        asm volatile(TMA_LOAD " [%0], [%2, {%5, %4, %3}], [%1];" ::"r"(to), "r"(barrier), "l"(map), "r"(group),
                     "r"(row), "r"(col)
                     : "memory");
}

/* For a map of [group, strip, row, line], whose lines are read once. */
WM_INLINE void tma_load_strips(u32 to, u32 barrier, const wm_tensor_map *map, i32 group, i32 row, i32 strip) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%2, {%7, %4, %5, %3}], [%1], %6;" ::"r"(to),
                 "r"(barrier), "l"(map), "r"(group), "r"(row), "r"(strip), "l"(evict_first_policy()), "r"(0)
                 : "memory");
}

/* The same for the first group, and lines that other blocks read too. */
WM_INLINE void tma_load_shared_strips(u32 to, u32 barrier, const wm_tensor_map *map, i32 row, i32 strip) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%2, {%5, %3, %4, %5}], [%1];" ::"r"(to),
                 "r"(barrier), "l"(map), "r"(row), "r"(strip), "r"(0)
                 : "memory");
}

WM_INLINE void tma_prefetch_strips(const wm_tensor_map *map, i32 row, i32 strip) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%3, %1, %2, %3}];" ::"l"(map), "r"(row), "r"(strip),
                 "r"(0)
                 : "memory");
}

/* Delivers to the same address, and signals the same barrier, in both blocks of a cluster of two. */
WM_INLINE void tma_load_to_pair(u32 to, u32 barrier, const wm_tensor_map *map, i32 group, i32 row, i32 col) {
    asm volatile(TMA_LOAD ".multicast::cluster [%0], [%2, {%5, %4, %3}], [%1], %6;" ::"r"(to), "r"(barrier), "l"(map),
                 "r"(group), "r"(row), "r"(col), "h"((u16)3)
                 : "memory");
}

#define TMA_LOAD_PIXELS "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"

/* A line for each of a run of windows, from the one whose corner is `first`: their pixel `at`, from its channel on. */
WM_INLINE void tma_load_pixels(u32 to, u32 barrier, const wm_tensor_map *map, wm_pixel first, wm_tap at, bool to_pair) {
#define OPERANDS                                                                                                       \
    "r"(to), "r"(barrier), "l"(map), "r"(at.channel), "r"(first.across), "r"(first.down), "r"(first.outer),            \
        "h"((u16)at.across), "h"((u16)at.down)
    if (to_pair)
        asm volatile(TMA_LOAD_PIXELS ".multicast::cluster [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8}, %9;" ::OPERANDS,
                     "h"((u16)3)
                     : "memory");
    else
        asm volatile(TMA_LOAD_PIXELS " [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8};" ::OPERANDS : "memory");
#undef OPERANDS
}

WM_INLINE void tma_prefetch(const wm_tensor_map *map, i32 group, i32 row, i32 col) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%3, %2, %1}];" ::"l"(map), "r"(group), "r"(row),
                 "r"(col)
                 : "memory");
}

WM_INLINE void tma_store(u32 from, const wm_tensor_map *map, i32 group, i32 row, i32 col) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%4, %3, %2}], [%0];" ::"r"(from),
                 "l"(map), "r"(group), "r"(row), "r"(col)
                 : "memory");
}

WM_INLINE void tma_commit_stores(void) { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until only this thread's `allowed` latest groups of stores may still read shared memory. */
#define WAIT_FOR_TMA_STORES(allowed) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(allowed) : "memory")

/* Both addresses and the size are multiples of 16. */
WM_INLINE void bulk_load(u32 to, u32 barrier, const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::"r"(to),
                 "r"(barrier), "l"(from), "r"(bytes)
                 : "memory");
}

WM_INLINE void word_load_if(bool condition, u32 to, const void *from) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(to),
                 "l"(from), "r"((u32)condition)
                 : "memory");
}

/* Writes 16 bytes, from memory or else zeros. It counts as a word load below. */
WM_INLINE void vector_load_or_zero(u32 to, const void *from, bool reads) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(reads ? 16 : 0) : "memory");
}

#define ASYNC_LOAD_IF(form, size)                                                                                      \
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async." form " [%0], [%1], " #size ", %3;}" ::"r"(to),    \
                 "l"(from), "r"((u32)condition), "r"(read)                                                             \
                 : "memory")

/* Writes 4, 8 or 16 bytes: `read` of them from memory, and then zeros. It counts as a word load too. */
WM_INLINE void async_load_if(bool condition, u32 to, const void *from, i32 bytes, i32 read) {
    if (bytes == 4)
        ASYNC_LOAD_IF("ca.shared.global", 4);
    else if (bytes == 8)
        ASYNC_LOAD_IF("ca.shared.global", 8);
    else
        ASYNC_LOAD_IF("cg.shared.global.L2::128B", 16);
}

WM_INLINE void vector_load_if(bool condition, u32 to, const void *from) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16;}" ::"r"(to),
        "l"(from), "r"((u32)condition)
        : "memory");
}

/* As vector_load_or_zero, for lanes that read whole lines together. */
WM_INLINE void line_load_or_zero(u32 to, const void *from, bool reads) {
    asm volatile(
        "{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}" ::"r"(to),
        "l"(from), "r"((u32)reads)
        : "memory");
}

/* Keeps the barrier's phase open until this thread's word loads have landed. It uses up none of its arrivals. */
WM_INLINE void word_loads_hold_if(bool condition, u32 barrier) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p cp.async.mbarrier.arrive.shared::cta.b64 [%0];}" ::"r"(barrier),
        "r"((u32)condition)
        : "memory");
}

WM_INLINE void word_loads_finish(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }

WM_INLINE void word_loads_commit(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Waits for all of this thread's committed loads but the `allowed` latest groups. */
#define WAIT_FOR_WORD_LOADS(allowed) asm volatile("cp.async.wait_group %0;" ::"n"(allowed) : "memory")

/* Brings 32 bytes into L2. What another kernel writes there later is still seen. */
WM_INLINE void prefetch_sector(const void *place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

/* Tells L2 that these 128 aligned bytes will not be read again before they are written. */
WM_INLINE void discard_line(const void *line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }
