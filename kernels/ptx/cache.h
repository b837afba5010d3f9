/* Copies and stores that tell L2 how long their lines are needed. */
#pragma once
#include "ptx/copy.h"

WM_INLINE u64 evict_last_policy(void) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* The line is among the last to leave if it `is_read_soon`, and otherwise among the first. */
WM_INLINE void store_vector_if(bool condition, void *to, uint4 v, bool is_read_soon) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0;"
                 "@p st.global.L1::no_allocate.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %6;}" ::"l"(to),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"((u32)condition),
                 "l"(is_read_soon ? evict_last_policy() : evict_first_policy())
                 : "memory");
}

WM_INLINE void store_pair_if(bool condition, void *to, u32 low, u32 high) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.L1::no_allocate.v2.u32 [%0], {%1, %2};}" ::"l"(to),
                 "r"(low), "r"(high), "r"((u32)condition)
                 : "memory");
}

/* Sixteen bytes, which pass L1 by. */
WM_INLINE void store_repeated(void *to, u32 word) {
    asm volatile("st.global.L1::no_allocate.v4.u32 [%0], {%1, %1, %1, %1};" ::"l"(to), "r"(word) : "memory");
}

WM_INLINE void bulk_load_last_time(u32 to, u32 barrier, const void *from, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%2], %3, [%1], %4;" ::"r"(to),
                 "r"(barrier), "l"(from), "r"(bytes), "l"(evict_first_policy())
                 : "memory");
}
