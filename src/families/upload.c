/* Makes a table of problems from lists of their matrices, by sending it as the argument of a kernel. */
#include "families/upload.h"

#include "driver/driver.h"
#include "shared/lists.h"

static void fill_table(const wm_lists *lists, i64 first, i64 count, wm_table_entry *table) {
    for (i64 i = first; i < first + count; i++, table++) {
        const wm_tensor *a = &lists->matrices[TABLE_A][i], *b = &lists->matrices[TABLE_B][i];
        *table = (wm_table_entry){.m = a->shape[0], .n = b->shape[1], .k = b->shape[0]};
        for (int which = TABLE_A; which <= TABLE_D; which++) {
            if (!lists->matrices[which])
                continue;
            const wm_tensor *t = &lists->matrices[which][i];
            table->matrices[which].address = (i64)t->data;
            table->matrices[which].row_stride = t->shape[0] > 1 ? t->strides[0] : 0;
            table->matrices[which].col_stride = t->shape[1] > 1 ? t->strides[1] : 0;
        }
    }
}

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    (void)device;
    const i32 count = ((const wm_lists *)params)->count;
    plan->more_launches = wm_max(0, count - 1) / UPLOAD_ENTRIES;
    plan->threads = UPLOAD_THREADS;
    wm_give_workers(count, 1, UPLOAD_ENTRIES, plan);
    return WM_OK;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)plan;
    const wm_lists *lists = (const wm_lists *)&step->params;
    const i32 first = launch * UPLOAD_ENTRIES, count = wm_min(UPLOAD_ENTRIES, lists->count - first);
    wm_upload_params *piece = argument;
    piece->to = lists->table + (i64)first * lists->row_bytes;
    piece->count = count;
    piece->row_bytes = lists->row_bytes;
    piece->operand_bytes = wm_type_bytes(lists->type);
    piece->is_across_k[MAP_OF_A] = lists->a_order == ORDER_ACROSS_K;
    piece->is_across_k[MAP_OF_B] = lists->b_order == ORDER_ACROSS_K;
    fill_table(lists, first, count, piece->entries);
    if (lists->row_bytes != sizeof(wm_mapped_entry))
        return WM_OK;
    /* What the driver sets for a small tensor is right for any. */
    const i32 cols = LINE_BYTES / piece->operand_bytes;
    return wm_driver_map(&(wm_view){lists->table, .type = lists->type},
                         (wm_map_shape){1, 1, cols, 1, cols, .swizzles = true}, &piece->model);
}

static wm_status run_on_cpu(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_lists *lists = params;
    fill_table(lists, 0, lists->count, (wm_table_entry *)lists->table);
    return WM_OK;
}

const wm_family wm_upload_family = {"upload", .source.file = "gemm/upload.cu", .bind = bind, .lay_out = lay_out,
                                    .run_on_cpu = run_on_cpu};
