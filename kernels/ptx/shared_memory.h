/* Loads and stores by 32-bit shared-memory address. */
#pragma once
#include "shared/numbers.h"

WM_INLINE u32 address_of(const void *shared) { return (u32)__cvta_generic_to_shared(shared); }

WM_INLINE u32 shared_load(u32 address) {
    u32 v;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
}

/* One byte, or two. */
WM_INLINE u32 shared_load_narrow(u32 address, i32 bytes) {
    u32 v;
    if (bytes == 1)
        asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    else
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
}

WM_INLINE uint2 shared_load_2(u32 address) {
    uint2 v;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
    return v;
}

WM_INLINE double shared_load_double(u32 address) {
    double v;
    asm volatile("ld.shared.f64 %0, [%1];" : "=d"(v) : "r"(address) : "memory");
    return v;
}

WM_INLINE double2 shared_load_doubles(u32 address) {
    double2 v;
    asm volatile("ld.shared.v2.f64 {%0, %1}, [%2];" : "=d"(v.x), "=d"(v.y) : "r"(address) : "memory");
    return v;
}

WM_INLINE uint4 shared_load_4(u32 address) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

WM_INLINE void shared_store_half(u32 address, u32 v) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}

WM_INLINE void shared_store(u32 address, u32 v) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}

WM_INLINE void shared_store_2(u32 address, uint2 v) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

WM_INLINE void shared_store_4(u32 address, uint4 v) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

WM_INLINE void shared_store_doubles(u32 address, const double *two) {
    asm volatile("st.shared.v2.f64 [%0], {%1, %2};" ::"r"(address), "d"(two[0]), "d"(two[1]) : "memory");
}

WM_INLINE void shared_load_floats(u32 address, float *four) {
    const uint4 v = shared_load_4(address);
    four[0] = wm_float(v.x), four[1] = wm_float(v.y), four[2] = wm_float(v.z), four[3] = wm_float(v.w);
}

WM_INLINE void shared_store_floats(u32 address, const float *four) {
    shared_store_4(address, make_uint4(wm_bits(four[0]), wm_bits(four[1]), wm_bits(four[2]), wm_bits(four[3])));
}

/* Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8. */
WM_INLINE void shared_store_matrices(u32 address, u32 m0, u32 m1, u32 m2, u32 m3) {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m0), "r"(m1),
                 "r"(m2), "r"(m3)
                 : "memory");
}

#define LOAD_MATRICES(modifier)                                                                                        \
    asm volatile("ldmatrix.sync.aligned.x4.m8n8" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"                        \
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                                                          \
                 : "r"(address)                                                                                        \
                 : "memory")

/* The reverse. Lane l gets word l % 4 of row l / 4 of each matrix, or of its transpose. */
WM_INLINE uint4 shared_load_matrices(u32 address, bool transposes) {
    uint4 v;
    if (transposes)
        LOAD_MATRICES(".trans");
    else
        LOAD_MATRICES("");
    return v;
}

/* Orders ordinary accesses before later ones by TMA or wgmma. Loads need it as stores do: an arrival on a barrier does
 * not wait for them, and beside a kernel that floods the SM with loads, TMA has been seen to overtake them. */
WM_INLINE void shared_fence_for_async(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* The same place in the shared memory of another block of the cluster. */
WM_INLINE u32 cluster_address(u32 address, i32 rank) {
    u32 mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
}

WM_INLINE float4 cluster_load_or_zero(bool condition, u32 address, i32 rank) {
    float4 v = {};
    asm volatile("{.reg .pred p; .reg .u32 a; setp.ne.u32 p, %6, 0; @p mapa.shared::cluster.u32 a, %4, %5;"
                 "@p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [a];}"
                 : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w)
                 : "r"(address), "r"(rank), "r"((u32)condition)
                 : "memory");
    return v;
}

/* Stores in another block of the cluster, whose barrier counts the bytes. */
WM_INLINE void cluster_send_4(u32 address, u32 barrier, i32 rank, const float *v) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
            cluster_address(address, rank)),
        "r"(cluster_address(barrier, rank)), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
        : "memory");
}

WM_INLINE void cluster_send_2(u32 address, u32 barrier, i32 rank, uint2 v) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
                     cluster_address(address, rank)),
                 "r"(cluster_address(barrier, rank)), "r"(v.x), "r"(v.y)
                 : "memory");
}

/* These two move 8 bytes as one, to any block of the cluster, and from this block's own memory. They order nothing. */
WM_INLINE void cluster_store_word_pair(u32 address, uint2 v) {
    asm volatile("st.relaxed.cluster.shared::cluster.u64 [%0], %1;" ::"r"(address), "l"((u64)v.y << 32 | v.x)
                 : "memory");
}

WM_INLINE uint2 cluster_load_word_pair(u32 address) {
    u64 v;
    asm volatile("ld.relaxed.cluster.shared::cta.u64 %0, [%1];" : "=l"(v) : "r"(address) : "memory");
    return make_uint2((u32)v, (u32)(v >> 32));
}
