/* Everything that is compiled into a kernel. No problem size is, so the set of kernels is bounded. */
#pragma once
#include "shared/numbers.h"
#include "shared/tiles.h"

enum {
    KERNEL_GENERAL,
    KERNEL_TALL,
    KERNEL_SKINNY,
    KERNEL_BROAD,
    KERNEL_SHRINK,
    KERNEL_EXPAND,
    KERNEL_PORTABLE,
    KERNEL_STEM,
    KERNEL_TMEM,
    KERNEL_ADD_PARTS,
    KERNEL_QUANTIZE,
    KERNEL_CONVERT_SCALES,
    KERNEL_PAD_OFFSETS,
    KERNEL_UPLOAD,
    KERNEL_DISPATCH,
    KERNEL_GATE,
    KERNEL_COMBINE,
    KERNEL_MQA,
};

/* Whether it is built on the pipeline of kernels/parts, and takes wm_sm90_params. */
WM_CONSTEXPR bool wm_is_pipelined(i32 kernel) {
    return (kernel >= KERNEL_TALL && kernel <= KERNEL_BROAD) || kernel == KERNEL_TMEM;
}

/* The one list of fields, from which come the struct and the source text that defines a kernel's SPEC. */
#define WM_SPEC_FIELDS(FIELD)                                                                                          \
    FIELD(kernel)                                                                                                      \
    FIELD(pass) /* of a convolution */                                                                                 \
    FIELD(layout)                                                                                                      \
    FIELD(tile_m) /* for the quantiser, the block; 0 if it is given at launch */                                       \
    FIELD(tile_n)                                                                                                      \
    FIELD(a_type)                                                                                                      \
    FIELD(b_type)                                                                                                      \
    FIELD(d_type)                                                                                                      \
    FIELD(c_type)                                                                                                      \
    FIELD(bias_type)                                                                                                   \
    FIELD(a_scale_type)                                                                                                \
    FIELD(b_scale_type)                                                                                                \
    FIELD(index_type)                                                                                                  \
    FIELD(weight_index_type)                                                                                           \
    FIELD(b_scale_per_row)                                                                                             \
    FIELD(scaling)   /* SCALING_BLOCKS, ... */                                                                         \
    FIELD(has_alpha) /* 0 if sums are not scaled */                                                                    \
    FIELD(activation)                                                                                                  \
    FIELD(is_gated)         /* b has the gates' rows and then the ups', and a tile takes half of each */               \
    FIELD(index_is_settled) /* the previous kernel wrote neither the index nor b, and has outlived whatever did */     \
    FIELD(aligned_results)  /* N is a multiple of 8, and the rows of d, c and bias are vectors */                      \
    FIELD(a_transposed)     /* in shared memory its rows run along M, not along K */                                   \
    FIELD(b_transposed)                                                                                                \
    FIELD(a_by_threads) /* it may have any strides, so neither TMA nor plain vector loads can read it */               \
    FIELD(b_by_threads)                                                                                                \
    FIELD(warps)     /* of a kernel whose warps are all alike */                                                       \
    FIELD(warp_rows) /* of the tile that each takes at once */                                                         \
    FIELD(depth)     /* the part of K that each loads at once; the parts added at once; or the stages */               \
    FIELD(streams)   /* some tiles' sums go to the workspace */                                                        \
    FIELD(pair)      /* PAIR_NONE, ... */                                                                              \
    FIELD(splits_k)  /* the blocks of a cluster share one tile's K */                                                  \
    FIELD(staging)   /* chunks of shared memory that each warp sends results through; 0 to store them directly */

typedef struct {
#define WM_DECLARE_FIELD(name) i32 name;
    WM_SPEC_FIELDS(WM_DECLARE_FIELD)
#undef WM_DECLARE_FIELD
} wm_spec;

WM_CONSTEXPR wm_tiling wm_tiling_of(wm_spec spec) {
    const wm_tiling tiling = {spec.layout, spec.tile_m,
                              spec.tile_n, spec.index_type == TYPE_INT64,
                              spec.pair,   spec.weight_index_type ? wm_type_bytes(spec.weight_index_type) : 0,
                              spec.streams};
    return tiling;
}
