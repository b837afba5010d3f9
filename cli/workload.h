/* A problem filled with random data, on the CPU or a GPU, that can be run, checked and timed. */
#pragma once
#include "base/device.h"
#include "request.h"

typedef struct {
    bool is_on_gpu, switched_context;
    wm_device device;
    wm_fp8_gemm_args host, run; /* the same tensors in host memory and where they run */
    int32_t *row_groups;        /* for each row of a, over all groups if masked: its group, or -1 */
    int64_t rows, valid_rows;
    int weight_copies; /* on a GPU, calls go round this many copies of b, so that it is never in L2 */
} workload;

/* Call close_workload afterwards, whether this succeeds or not. */
wm_status open_workload(const request *r, int64_t m, workload *w);
void close_workload(workload *w);

/* Runs it once and compares a sample of the output with FP64. Fails if an element is off by more than its bound. */
wm_status check_workload(workload *w, const wm_options *options, double *relative_error, int64_t *checked);

/* Times bursts of calls that last about `burst_us`. */
wm_status time_workload(workload *w, const wm_options *options, double burst_us, int rounds, double *microseconds);
