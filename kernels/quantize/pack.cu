/* Packs 4-bit weights, or unpacks them. A thread takes a strip of a row. */
#include "ptx/control.h"
#include "shared/pack.h"
#include "shared/params.h"

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS) warpmill_kernel(const __grid_constant__ wm_pack_params p) {
    const i64 jobs = wm_pack_jobs(&p), threads = (i64)gridDim.x * PLAIN_THREADS;
    wait_for_previous_kernel();
    for (i64 job = (i64)blockIdx.x * PLAIN_THREADS + threadIdx.x; job < jobs; job += threads)
        wm_do_pack_job(&p, job);
}
