/* The quantiser and the scale converter on the CPU. */
#include "shared/quantize.h"
#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

static void quantize_block(const wm_quantize_params *p, wm_region block) {
    if (block.row >= wm_rows_to_quantize(p, block.group))
        return;
    const float given = wm_given_scale(p, block);
    float peak = fabsf(p->least_peak);
    for (int row = block.row; row < block.row + block.rows; row++)
        for (int col = block.col; col < block.col + block.cols; col++)
            peak = wm_raise_peak(peak, given * wm_get(&p->x, block.group, row, col), p->data.type);
    const float scale = wm_scale_for(p->static_scale, peak, p->data.type, p->power_of_two), factor = 1.0F / scale;
    wm_set(&p->scale, block.group, block.row / p->block_rows, block.col / p->block_cols, scale);
    for (int row = block.row; row < block.row + block.rows; row++)
        for (int col = block.col; col < block.col + block.cols; col++)
            wm_set_quantized(&p->data, block.group, row, col, given * wm_get(&p->x, block.group, row, col) * factor);
}

static void quantize_share(void *context, int worker, int workers) {
    const wm_quantize_params p = *(const wm_quantize_params *)context;
    const i64 blocks = wm_count_regions(&p, p.block_rows, p.block_cols), each = (blocks + workers - 1) / workers;
    for (i64 i = worker * each; i < (worker + 1) * each && i < blocks; i++)
        quantize_block(&p, wm_region_at(&p, p.block_rows, p.block_cols, i));
}

wm_status wm_cpu_quantize(const void *params, int thread_budget) {
    wm_quantize_params p = *(const wm_quantize_params *)params;
    wm_run_workers(quantize_share, &p, wm_workers_for(30.0 * p.groups * p.rows * p.cols, thread_budget));
    return WM_OK;
}

static wm_status check_packable(const wm_convert_params *p) {
    for (i32 group = 0; group < p->groups; group++)
        for (i32 row = 0; row < p->rows; row++)
            for (i32 block = 0; block < p->blocks; block++) {
                const float scale = wm_get_scale(&p->from, group, row, block);
                if (wm_to_ue8m0(scale) == UE8M0_NAN)
                    return WM_INVALID("from holds %.9g in matrix %d, row %d, column %d: UE8M0 holds only powers of two",
                                      (double)scale, group, row, block);
            }
    return WM_OK;
}

wm_status wm_cpu_convert_scales(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_convert_params *p = params;
    if (p->from.type != TYPE_INT32 && p->to.type == TYPE_INT32 && !p->status)
        WM_TRY(check_packable(p));
    for (i64 i = 0; i < (i64)p->groups * p->rows * p->cols; i++)
        wm_convert_scale(p, i);
    return WM_OK;
}
