/* The quantiser. Five sizes of block are compiled in, and so are INT8's whole rows, with their length rounded up. Those
 * read x once. For any other the spec's block is 0 x 0. */
#include "shared/quantize.h"
#include "cpu/cpu.h"
#include "families/table.h"

WM_SPEC(quantize_spec, x_type, data_type, block_rows, block_cols);

static void lay_out_rows(const wm_quantize_params *p, const wm_device *device, wm_plan *plan) {
    enum { THREADS_ON_AN_SM = 4096 }; /* several waves, so that the GPU balances the load */
    const i32 cols = wm_power_of_two_for(p->cols, WARP_COLS);
    plan->spec = WM_KERNEL(wm_quantize_family, quantize_spec, p->x.type, p->data.type, 1, cols);
    plan->threads = wm_quantize_threads(cols);
    wm_give_workers((i64)p->groups * wm_ceil_div(p->rows, plan->threads / 32 * WARP_COLS / cols), 1,
                    device->sms * THREADS_ON_AN_SM / plan->threads, plan);
}

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    const wm_quantize_params *p = params;
    const i32 rows = p->block_rows, cols = p->block_cols;
    const bool is_usual = !wm_is_fp8(p->x.type) && wm_is_fp8(p->data.type) &&
                          (rows == 1 ? cols == 32 || cols == 64 || cols == SCALE_BLOCK
                                     : rows == SCALE_BLOCK && (cols == 1 || cols == SCALE_BLOCK));
    if (p->data.type == TYPE_INT8 && !wm_is_fp8(p->x.type) && rows == 1 && p->cols &&
        p->cols <= wm_min(cols, LONGEST_HELD_ROW)) {
        lay_out_rows(p, device, plan);
        return WM_OK;
    }
    plan->spec =
        WM_KERNEL(wm_quantize_family, quantize_spec, p->x.type, p->data.type, is_usual * rows, is_usual * cols);
    wm_give_workers(is_usual ? wm_count_regions(p, wm_quantize_region_rows(rows), SCALE_BLOCK)
                             : wm_count_regions(p, rows, cols),
                    1, INT32_MAX, plan);
    return WM_OK;
}

const wm_family wm_quantize_family = {"quantize",
                                      {WM_SPEC_TYPE(quantize_spec), NULL},
                                      .source.file = "quantize/quantize.cu",
                                      .lay_out = lay_out,
                                      .run_on_cpu = wm_cpu_quantize};
