/* Counters by which the blocks of one kernel, or the warps of one block, tell each other how far they are. */
#pragma once
#include "shared/portable.h"

/* Whoever then sees this thread's counter_raise also sees all stores that this thread has made or waited for. */
WM_INLINE void fence_for_counters(void) { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

WM_INLINE void counter_raise(u32 *counter) {
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

WM_INLINE u32 counter_acquire(const u32 *counter) {
    u32 count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

/* Orders the ordinary stores that this thread has seen before later reads by TMA. */
WM_INLINE void global_fence_for_async(void) { asm volatile("fence.proxy.async.global;" ::: "memory"); }

WM_INLINE void shared_release(u32 address, i32 v) {
    asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}

WM_INLINE i32 shared_acquire(u32 address) {
    i32 v;
    asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
}

/* With WM_BOUNDED_WAITS, too many looks at a counter stop the kernel. */
WM_INLINE void bound_wait([[maybe_unused]] u32 looks) {
#ifdef WM_BOUNDED_WAITS
    if (looks > 4000000)
        asm volatile("trap;");
#endif
}

/* Between two looks. */
WM_INLINE void pause_after(u32 looks) {
    bound_wait(looks);
    __nanosleep(50);
}
