/* A problem filled with random data, on the CPU or a GPU, that can be run and timed. */
#pragma once
#include "base/device.h"
#include "request.h"
#include "shapes/describe.h"

typedef struct {
    const wm_shape *shape;
    bool is_on_gpu, switched_context;
    wm_device device;
    wm_operands host, run; /* the same tensors in host memory and where they run */
    int32_t *row_groups;   /* for each row of d, over all groups if they are stacked: its group, or -1 */
    int64_t rows, valid_rows;
    double products;
    int weight_copies; /* on a GPU, calls go round this many copies of b, so that it is never in L2 */
} workload;

/* Call close_workload afterwards, whether this succeeds or not. */
wm_status open_workload(const request *r, int64_t m, workload *w);
void close_workload(workload *w);

size_t tensor_bytes(const wm_tensor *tensor);
uint32_t next_random(uint64_t *state);

/* For planning and compiling, as if there were any amount of workspace. */
wm_status lower_workload(const workload *w, const wm_options *options, wm_call *call);

/* The plan that would run. It also makes room for that plan's workspace, so it comes before running one on a GPU. */
wm_status plan_workload(workload *w, const wm_options *options, wm_plan_info *plan);

wm_status run_workload(const workload *w, const wm_options *options, int weight_copy, void *stream);

/* Times bursts of calls that last about `burst_us`. */
wm_status time_workload(workload *w, const wm_options *options, double burst_us, int rounds, double *microseconds);
