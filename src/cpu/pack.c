/* Packing 4-bit weights on the CPU. */
#include "shared/pack.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

static void pack_share(void *context, int worker, int workers) {
    const wm_pack_params p = *(const wm_pack_params *)context;
    const i64 jobs = wm_pack_jobs(&p), each = (jobs + workers - 1) / workers;
    for (i64 job = worker * each; job < (worker + 1) * each && job < jobs; job++)
        wm_do_pack_job(&p, job);
}

wm_status wm_cpu_pack(const void *params, int thread_budget) {
    wm_pack_params p = *(const wm_pack_params *)params;
    wm_run_workers(pack_share, &p, wm_workers_for(30.0 * p.groups * p.n * p.k, thread_budget));
    return WM_OK;
}
