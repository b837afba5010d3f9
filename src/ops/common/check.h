/* Checks that every operation makes of its arguments. Each failure names the argument, its value and the rule. */
#pragma once
#include "base/error.h"
#include "base/structs.h"
#include "exec/call.h"

#define WM_TYPE_BIT(type) (1U << (type))
enum {
    FP8_TYPES = WM_TYPE_BIT(WM_E4M3) | WM_TYPE_BIT(WM_E5M2),
    BYTE_TYPES = FP8_TYPES | WM_TYPE_BIT(WM_INT8), /* that may have scales */
    HALF_TYPES = WM_TYPE_BIT(WM_BF16) | WM_TYPE_BIT(WM_FP16),
    WIDE_TYPES = HALF_TYPES | WM_TYPE_BIT(WM_FP32),
    SCALE_TYPES = WIDE_TYPES | WM_TYPE_BIT(WM_INT32) | WM_TYPE_BIT(WM_UINT8),
    INDEX_TYPES = WM_TYPE_BIT(WM_INT32) | WM_TYPE_BIT(WM_INT64),
    OPTIONAL = WM_TYPE_BIT(WM_NONE),
};

/* Reads `args` into `ours`. `first_end` was its last field in the first release. */
#define WM_READ_ARGS(type, args, first_end, ours)                                                                      \
    wm_read_struct("args", args, WM_SIZE_THROUGH(type, first_end), ours, sizeof(type))

wm_status wm_check_hint(const char *name, int64_t value);
/* `has_fp8` says whether the weights called `name` can be multiplied in FP8. */
wm_status wm_check_precision(int64_t precision, bool has_fp8, const char *name);

typedef struct {
    const char *name;
    const wm_tensor *tensor;
    unsigned types; /* WM_TYPE_BITs */
    bool is_output;
    const wm_tensor *alias; /* the one tensor that may be the very same view as this output */
} wm_argument;

wm_status wm_refuse_type(const wm_argument *argument);

/* Checks types, ranks, sizes, strides, alignment and a common device, which the call gets. The first is required. */
wm_status wm_read_tensors(const wm_argument *arguments, size_t count, wm_call *call);

wm_status wm_read_workspace(void *workspace, int64_t bytes, wm_call *call);

/* For a call that is to run: that there is data, and that neither an output nor the workspace overlaps anything. */
wm_status wm_check_memory(const wm_argument *arguments, size_t count, const wm_call *call);

/* The same for many tensors, without comparing every pair. It reorders them. */
wm_status wm_check_much_memory(wm_argument *arguments, size_t count, const wm_call *call);

/* `rule` gives the wanted shape in symbols. A tensor that is left out passes. */
wm_status wm_check_shape(const char *name, const wm_tensor *tensor, int rank, const int64_t *shape, const char *rule);

/* The same for a shape that starts with G if `is_grouped`. `rules` is from WM_RULES. */
wm_status wm_check_matrix(const char *name, const wm_tensor *tensor, bool is_grouped, const int64_t shape[3],
                          const char *const rules[2]);
#define WM_RULES(shape) ((const char *const[]){"[" shape "]", "[G, " shape "]"})

/* Like wm_check_shape, but the tensor may lack its first `loose` dimensions, or have 1 there. */
wm_status wm_check_broadcast(const char *name, const wm_tensor *t, int rank, const int64_t *shape, int loose,
                             const char *rule);

wm_status wm_check_rank(const char *name, const wm_tensor *tensor, int rank, const char *rule);
/* The stride of the first dimension of an index or table. Kernels keep it in 32 bits, to save registers. */
wm_status wm_read_index_stride(const char *name, const wm_tensor *tensor, i32 *stride);

wm_status wm_check_status_word(const wm_tensor *status);

/* That a tensor is a matrix, or a stack of them. */
wm_status wm_check_matrices(const char *name, const wm_tensor *tensor);

typedef struct {
    char text[WM_MAX_RANK * 22 + 3];
} wm_list_text;

/* Such as "[4, 128]". */
wm_list_text wm_list(const int64_t *values, int count);

/* Counting from the last dimension, which is 1. Dimensions that the tensor lacks have size 1. */
static inline i32 wm_size_from_end(const wm_tensor *tensor, int place) {
    return place <= tensor->rank ? (i32)tensor->shape[tensor->rank - place] : 1;
}

/* The last three dimensions as group, row and column. */
wm_view wm_view_of(const wm_tensor *tensor);

/* With rows and columns swapped. `cols` is how many the result has. */
wm_view wm_transposed(wm_view view, i32 cols);
