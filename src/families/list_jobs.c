/* The lists that the combining kernel works from. A thread takes a few slots. */
#include "families/table.h"
#include "shared/combining.h"

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    const wm_list_jobs_params *p = params;
    wm_give_workers(p->slots, 2 * PLAIN_THREADS, device->sms, plan);
    return WM_OK;
}

const wm_family wm_list_jobs_family = {"list_jobs", .source.file = "moe/list_jobs.cu", .lay_out = lay_out};
