/* Everything that is compiled into a kernel. No problem size is, so the set of kernels is bounded. */
#pragma once
#include "shared/portable.h"

enum { KERNEL_GENERAL, KERNEL_TALL, KERNEL_SKINNY, KERNEL_QUANTIZE, KERNEL_CONVERT_SCALES };

/* The one list of fields, from which come the struct and the source text that defines a kernel's SPEC. */
#define WM_SPEC_FIELDS(FIELD)                                                                                          \
    FIELD(kernel)                                                                                                      \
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
    FIELD(b_scale_per_row)                                                                                             \
    FIELD(pair)     /* PAIR_NONE, ... */                                                                               \
    FIELD(splits_k) /* the blocks of a cluster share one tile's K */                                                   \
    FIELD(staging)  /* chunks of shared memory that each warp sends results through; 0 to store them directly */

typedef struct {
#define WM_DECLARE_FIELD(name) i32 name;
    WM_SPEC_FIELDS(WM_DECLARE_FIELD)
#undef WM_DECLARE_FIELD
} wm_spec;
