/* `warpmill bench`: run one problem, check it and time it. */
#include <inttypes.h>
#include <stdio.h>

#include "cpu/cpu.h"
#include "verify.h"

enum { BURST_US = 1500, ROUNDS = 7 };

static wm_status bench(workload *w, void *context) {
    (void)context;
    double microseconds = 0;
    tally checked;
    WM_TRY(check_workload(w, &checked));
    WM_TRY(time_workload(w, BURST_US, ROUNDS, &microseconds));
    printf("problem  ");
    print_problem(w->shape, w->m);
    printf(w->shape->kind == CONV2D ? "\n" : ", %" PRId64 " valid rows\n", w->valid_rows);
    if (w->is_on_gpu) {
        printf("device   %s\n", w->device.name);
        for (i32 place = 0; place < wm_max(1, w->on_host.places); place++) {
            wm_plan_info plan;
            WM_TRY(plan_workload(w, place, &plan));
            if (*plan.name)
                printf("plan     %s%s\n", plan.name, plan.tuned ? " (tuned)" : "");
        }
    } else {
        printf("device   CPU, %d threads\n", wm_cpu_count());
    }
    const double gflops = 2e-3 * w->products / microseconds;
    printf("error    %.2e relative to FP64; all %" PRId64 " sampled elements are within their bounds\n",
           relative_error(&checked), checked.count);
    printf("speed    %.2f us, %.1f %s\n", microseconds, w->is_on_gpu ? gflops / 1e3 : gflops,
           w->is_on_gpu ? "TFLOPS" : "GFLOPS");
    return WM_OK;
}

wm_status run_bench(const request *r) { return each_workload(r, bench, NULL); }
