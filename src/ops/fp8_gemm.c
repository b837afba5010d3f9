/* wm_fp8_gemm: check, return early, plan, run. */
#include <inttypes.h>

#include "cpu/cpu.h"
#include "ops/fp8_call.h"

static int64_t host_index(const wm_gemm_params *p, int64_t i) {
    const int64_t at = i * p->schedule.index_stride;
    return p->index_is_64_bit ? ((const int64_t *)p->schedule.index)[at] : ((const int32_t *)p->schedule.index)[at];
}

/* On the CPU the index can be read before anything is written. */
static wm_status check_host_index(const wm_gemm_params *p, int64_t entries) {
    const wm_schedule *s = &p->schedule;
    for (int64_t i = 0; i < entries; i++) {
        const int64_t least = p->layout == WM_CONTIGUOUS ? -1 : p->layout == WM_OFFSETS && i ? host_index(p, i - 1) : 0;
        const int64_t greatest = p->layout == WM_CONTIGUOUS ? s->groups - 1 : s->m, value = host_index(p, i);
        if (value < least || value > greatest)
            return WM_INVALID("index[%" PRId64 "] is %" PRId64 ": it must be from %" PRId64 " to %" PRId64, i, value,
                              least, greatest);
    }
    return WM_OK;
}

wm_status wm_fp8_gemm(const wm_fp8_gemm_args *args, const wm_options *options, void *stream) {
    wm_fp8_call call;
    WM_TRY(wm_lower_fp8_call(args, options, true, &call));
    const wm_fp8_gemm_args *x = &call.args;
    const bool is_on_cpu = x->a.device == WM_CPU;
    if (is_on_cpu && call.options.plan)
        return WM_INVALID("plan is \"%s\": it must be left out, as the tensors are on the CPU", call.options.plan);
    if (is_on_cpu && x->index.type && !x->status.type)
        WM_TRY(check_host_index(&call.params, x->index.shape[0]));
    if (call.problem.m == 0 || call.problem.n == 0 || call.problem.groups == 0)
        return WM_OK;
    if (is_on_cpu)
        return wm_cpu_gemm(&call.params, call.problem.sm_budget);
    const wm_queue queue = wm_queue_of(&x->a, &call.options, stream);
    return wm_launch_gemm(&queue, &call.problem, &call.forced, &call.params);
}
