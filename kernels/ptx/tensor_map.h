/* Making tensor maps on the device, in shared memory. Dimensions are counted from the innermost. */
#pragma once
#include "shared/params.h"

#define MAP_FIELD(field) "tensormap.replace.tile." field ".shared::cta.b1024"

WM_INLINE void map_set_address(u32 map, i64 address) {
    asm volatile(MAP_FIELD("global_address") ".b64 [%0], %1;" ::"r"(map), "l"(address) : "memory");
}

WM_INLINE void map_set_sizes(u32 map, i32 cols, i32 rows, i64 row_bytes) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 5
    row_bytes /= 16; /* That compiler stores the value as it is given. */
#endif
    asm volatile(MAP_FIELD("global_dim") ".b32 [%0], 0, %1;" ::"r"(map), "r"(cols) : "memory");
    asm volatile(MAP_FIELD("global_dim") ".b32 [%0], 1, %1;" ::"r"(map), "r"(rows) : "memory");
    asm volatile(MAP_FIELD("global_stride") ".b64 [%0], 0, %1;" ::"r"(map), "l"(row_bytes) : "memory");
}

WM_INLINE void map_set_box(u32 map, i32 cols, i32 rows) {
    asm volatile(MAP_FIELD("box_dim") ".b32 [%0], 0, %1;" ::"r"(map), "r"(cols) : "memory");
    asm volatile(MAP_FIELD("box_dim") ".b32 [%0], 1, %1;" ::"r"(map), "r"(rows) : "memory");
}

WM_INLINE void map_set_16_bits(u32 map) { asm volatile(MAP_FIELD("elemtype") ".b32 [%0], 1;" ::"r"(map) : "memory"); }

/* All lanes call it. */
WM_INLINE void map_publish(wm_tensor_map *to, u32 map) {
    asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
                 " [%0], [%1], 128;" ::"l"(to),
                 "r"(map)
                 : "memory");
}

/* An SM may still hold an earlier map from the same address. This serves its whole block, through any barrier. */
WM_INLINE void map_acquire(const wm_tensor_map *map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}
