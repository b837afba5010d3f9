/* Barriers: mbarriers in shared memory, named barriers within a block, and the cluster's barrier. */
#pragma once
#include "shared/portable.h"

WM_INLINE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/* Makes initialised barriers visible to TMA and, after a cluster barrier, to the other blocks. */
WM_INLINE void barrier_publish(void) { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/* Whether the phase of this parity has ended. Does not wait. */
WM_INLINE bool barrier_test(u32 barrier, u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return done;
}

/* With WM_BOUNDED_WAITS, a wait that would hang stops the kernel instead. It is for trying out changes. */
WM_INLINE void barrier_wait(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ < 900
    while (!barrier_test(barrier, parity))
        __nanosleep(20);
#elif defined(WM_BOUNDED_WAITS)
    asm volatile("{.reg .pred p; .reg .u32 n; mov.u32 n, 0;"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 1000; @p bra DONE;"
                 "add.u32 n, n, 1; setp.lt.u32 p, n, 4000000; @p bra AGAIN; trap; DONE:}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#else
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(barrier),
        "r"(parity)
        : "memory");
#endif
}

/* The condition is a predicate, not a branch: a divergent branch would make ptxas serialise wgmma. */
WM_INLINE void barrier_arrive_if(u32 barrier, bool condition) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
                 "r"((u32)condition)
                 : "memory");
}

/* One arrival, which speaks for every lane. */
WM_INLINE void arrive_as_warp(u32 barrier, bool condition) {
    __syncwarp();
    barrier_arrive_if(barrier, condition && threadIdx.x % 32 == 0);
}

/* The barrier may be in any block of the cluster; see cluster_address. */
WM_INLINE void barrier_arrive_in_cluster_if(u32 barrier, bool condition) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier),
                 "r"((u32)condition)
                 : "memory");
}

/* Arrives, and keeps the phase open until asynchronous copies have delivered `bytes`. */
WM_INLINE void barrier_expect(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

WM_INLINE void named_barrier_sync(u32 name, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

WM_INLINE void named_barrier_arrive(u32 name, u32 threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/* Waits for every thread of the cluster that has not exited. It orders no ordinary memory accesses. */
WM_INLINE void cluster_sync(void) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/* Its two halves. */
WM_INLINE void cluster_arrive(void) { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
WM_INLINE void cluster_wait(void) { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/* `cluster_sync`, and makes each block's earlier stores to its own shared memory visible to the others. These fences
 * are far cheaper than the barrier's own, which also wait for global memory, but need CUDA 12.8. */
WM_INLINE void cluster_share_memory(void) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
    asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
#else
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    cluster_sync();
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#endif
}
