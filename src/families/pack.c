/* Packs 4-bit weights, or unpacks them, with a job for each thread. */
#include "shared/pack.h"
#include "cpu/cpu.h"
#include "families/table.h"

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    (void)device;
    wm_give_workers(wm_pack_jobs(params), PLAIN_THREADS, INT32_MAX, plan);
    return WM_OK;
}

const wm_family wm_pack_family = {"pack", .source.file = "quantize/pack.cu", .lay_out = lay_out,
                                  .run_on_cpu = wm_cpu_pack};
