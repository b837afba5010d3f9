/* What the host's lists of problems become on the device: a table, whose rows may also hold tensor maps. */
#pragma once
#include "shared/params.h"

enum { MAP_OF_A, MAP_OF_B, MAP_OF_D, LISTED_MAPS };

typedef struct {
    wm_table_entry entry;
    wm_tensor_map maps[LISTED_MAPS];
} wm_mapped_entry;

/* An operand's box has the plan's rows, or all of its problem's if those are fewer: TMA is slow to fill what is
 * missing. One whose lines cross K is a square. */
WM_CONSTEXPR i32 wm_listed_box_rows(i32 planned, i64 rows, bool is_across_k) {
    return is_across_k ? SLAB_ROWS : rows < planned ? wm_max(1, (i32)rows) : planned;
}

/* A piece of the table, sent as a kernel's argument: unlike a copy, a captured graph then holds its own bytes. */
enum { UPLOAD_ENTRIES = 32, UPLOAD_THREADS = 32 * (LISTED_MAPS + 1) };
typedef struct {
    wm_tensor_map model; /* of the operands' type; each map starts as a copy of it */
    char *to;
    i32 count, row_bytes;
    i32 operand_bytes, box_rows[2], is_across_k[2]; /* all 0 if no maps are made */
    wm_table_entry entries[UPLOAD_ENTRIES];
} wm_upload_params;
WM_STATIC_ASSERT(sizeof(wm_upload_params) == 4096, "host and device layouts differ"); /* as every driver allows */
