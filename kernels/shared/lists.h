/* What the host's lists of problems become on the device: a table, whose rows may also hold tensor maps. */
#pragma once
#include "shared/params.h"

enum { MAP_OF_A, MAP_OF_B, MAP_OF_D, LISTED_MAPS };

typedef struct {
    wm_table_entry entry;
    wm_tensor_map maps[LISTED_MAPS];
} wm_mapped_entry;

/* The maps are made before the GEMM's tile is known, so their boxes suit every tile of whole slabs. These are a box's
 * lines; each has LINE_BYTES. */
WM_CONSTEXPR i32 wm_listed_box_lines(i32 map, bool is_across_k) {
    return map == MAP_OF_D ? 16 : map == MAP_OF_A && !is_across_k ? 32 : SLAB_ROWS;
}

/* A piece of the table, sent as a kernel's argument: unlike a copy, a captured graph then holds its own bytes. */
enum { UPLOAD_ENTRIES = 32, UPLOAD_THREADS = 32 * (LISTED_MAPS + 1) };
typedef struct {
    wm_tensor_map model; /* of the operands' type; each map starts as a copy of it */
    char *to;
    i32 count, row_bytes; /* which say whether a row has maps */
    i32 operand_bytes, is_across_k[2];
    wm_table_entry entries[UPLOAD_ENTRIES];
} wm_upload_params;
WM_STATIC_ASSERT(sizeof(wm_upload_params) == 4096, "host and device layouts differ"); /* as every driver allows */
