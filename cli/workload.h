/* A problem filled with random data, on the CPU or a GPU, that can be run and timed. */
#pragma once
#include "driver/stopwatch.h"
#include "ops/common/check.h"
#include "request.h"
#include "shapes/describe.h"

typedef struct {
    const wm_shape *shape;
    int64_t m;
    wm_options options; /* of every call; at first the shape's */
    bool is_on_gpu, switched_context;
    wm_device device;
    wm_operands host, run; /* the same tensors in host memory and where they run */
    wm_call on_host;       /* for the references: lowered with no workspace, and with a list of problems as segments */
    wm_pack_args given[2]; /* what B and B2 were packed from, if they are */
    int32_t *row_groups;   /* for each row of d, over all groups if they are stacked: its group, or -1 */
    int64_t rows, valid_rows;
    double products;
    /* On a GPU, calls go round copies of the weights, and of a layer's routing, so that the weights are never in L2. */
    int copies[TENSORS], weight_copies;
} workload;

/* Makes the workload for each M of the request in turn, and hands it to `use`. */
wm_status each_workload(const request *r, wm_status (*use)(workload *w, void *context), void *context);

size_t tensor_bytes(const wm_tensor *tensor);
uint32_t next_random(uint64_t *state);

/* For planning and compiling, as if there were any amount of workspace. */
wm_status lower_workload(const workload *w, wm_call *call);

/* What would run in one place of the call's plan. It also makes room for the workspace, so it comes before running. */
wm_status plan_workload(workload *w, i32 place, wm_plan_info *plan);

/* Call `number` takes that copy of the weights, counting round. */
wm_timed_call run_workload;

/* Times bursts of calls that last about `burst_us`. */
wm_status time_workload(workload *w, double burst_us, int rounds, double *microseconds);
