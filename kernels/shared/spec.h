/* A spec is all that is compiled into one kernel. No problem size is, so the set of kernels is bounded.
 *
 * Each family declares its own by WM_SPEC(type, field, ...), where every field is an i32. The generated source defines
 * the constant SPEC from it. The parts that kernels share read the fields listed here, by name. */
#pragma once
#include "shared/numbers.h"
#include "shared/tiles.h"

#define WM_SPEC(type, ...) WM_SPEC_OF_LIST(type, __VA_ARGS__)
#ifdef __CUDACC__
#define WM_SPEC_OF_LIST(type, ...)                                                                                     \
    typedef struct {                                                                                                   \
        i32 __VA_ARGS__;                                                                                               \
    } type
#else
#define WM_SPEC_OF_LIST(type, ...)                                                                                     \
    typedef struct __attribute__((may_alias)) {                                                                        \
        i32 __VA_ARGS__;                                                                                               \
    } type;                                                                                                            \
    __attribute__((unused)) static const char type##_fields[] = #__VA_ARGS__
#endif

// clang-format off
/* For parts/results.h. */
#define WM_RESULT_FIELDS                                                                                               \
    tile_m, tile_n, layout, d_type, c_type, bias_type, activation,                                                     \
    pass,           /* of a convolution */                                                                             \
    scaling,        /* SCALING_BLOCKS, ... */                                                                          \
    has_alpha,      /* 0 if sums are not scaled */                                                                     \
    col_scale_type, /* of b's scales, if the formula has them */ \
    aligned_results /* the rows of d, c and bias are vectors, with room for N rounded up to 8 */

/* For a kernel that takes its tiles from the scheduler, and multiplies them on tensor cores. */
#define WM_TILED_FIELDS                                                                                                \
    WM_RESULT_FIELDS, a_type, b_type, a_scale_type, b_scale_type, b_scale_per_row, index_type, weight_index_type,      \
    a_transposed, b_transposed, /* in shared memory its lines cross K */                                               \
    a_by_threads, b_by_threads, /* it may have any strides, so neither TMA nor plain vector loads can read it */       \
    pair,                       /* PAIR_NONE, ... */                                                                   \
    splits_k,                   /* the blocks of a cluster share one tile's K */                                       \
    streams                     /* some tiles' sums go to the workspace */
// clang-format on

WM_CONSTEXPR wm_tiling wm_tiling_of(i32 layout, i32 tile_m, i32 tile_n, i32 index_type, i32 weight_index_type, i32 pair,
                                    i32 streams) {
    const wm_tiling tiling = {layout, tile_m,
                              tile_n, index_type == TYPE_INT64,
                              pair,   weight_index_type ? wm_type_bytes(weight_index_type) : 0,
                              streams};
    return tiling;
}

#define WM_TILING_OF(spec)                                                                                             \
    wm_tiling_of((spec).layout, (spec).tile_m, (spec).tile_n, (spec).index_type, (spec).weight_index_type,             \
                 (spec).pair, (spec).streams)
