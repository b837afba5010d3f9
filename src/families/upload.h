#pragma once
#include "families/table.h"

/* The parameters of a step of wm_upload_family, whose GEMM is the next step. The list of c may be NULL. */
typedef struct {
    const wm_tensor *matrices[4];
    char *table;
    i32 count, row_bytes; /* those of a wm_table_entry or a wm_mapped_entry */
} wm_lists;

/* Whether the broad kernel would load such operands by TMA, if each had a map. Only 16-bit types may lie across K. */
static inline bool wm_gains_by_maps(i32 type, i32 a_order, i32 b_order, i32 arch) {
    return arch == 90 && (wm_is_16_bit(type) || (a_order == ORDER_ALONG_K && b_order == ORDER_ALONG_K &&
                                                 (wm_type_bytes(type) == 1 || type == TYPE_TF32)));
}
