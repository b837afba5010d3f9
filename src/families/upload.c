/* Makes a table of problems from lists of their matrices, by sending it as the argument of a kernel. */
#include "families/upload.h"

#include "families/parts/pipeline.h"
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

/* For the GEMM that has this plan. */
static wm_status ask_for_maps(const wm_lists *lists, const wm_plan *gemm, wm_upload_params *piece) {
    const wm_pipeline_config *c = wm_pipeline_config_of(gemm);
    const wm_pipeline_spec *spec = wm_pipeline_spec_of(gemm);
    if (gemm->spec.family != &wm_broad_family || spec->a_by_threads)
        return WM_OK;
    piece->operand_bytes = wm_type_bytes(spec->b_type);
    piece->box_rows[MAP_OF_A] = c->box;
    piece->box_rows[MAP_OF_B] = c->tile_n >> (c->pair == PAIR_DOWN);
    piece->is_across_k[MAP_OF_A] = spec->a_transposed;
    piece->is_across_k[MAP_OF_B] = spec->b_transposed;
    /* What the driver sets for a small tensor is right for any. */
    const i32 cols = LINE_BYTES / piece->operand_bytes;
    return wm_driver_map(&(wm_view){lists->table, .type = spec->b_type},
                         (wm_map_shape){1, 1, cols, 1, cols, .swizzles = true}, &piece->model);
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    const wm_lists *lists = (const wm_lists *)&step->params;
    const i32 first = launch * UPLOAD_ENTRIES, count = wm_min(UPLOAD_ENTRIES, lists->count - first);
    wm_upload_params *piece = argument;
    *piece =
        (wm_upload_params){.to = lists->table + (i64)first * lists->row_bytes, count, .row_bytes = lists->row_bytes};
    fill_table(lists, first, count, piece->entries);
    return ask_for_maps(lists, plan + 1, piece); /* A call's plans lie in the order of its steps. */
}

static wm_status run_on_cpu(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_lists *lists = params;
    fill_table(lists, 0, lists->count, (wm_table_entry *)lists->table);
    return WM_OK;
}

const wm_family wm_upload_family = {"upload", .source.file = "gemm/upload.cu", .bind = bind, .lay_out = lay_out,
                                    .run_on_cpu = run_on_cpu};
