/* The calls that plan or compile an operation without running it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exec/gpu.h"
#include "jit/jit.h"
#include "ops/fp8_call.h"

typedef struct {
    wm_fp8_call call;
    wm_target target;
    wm_plan chosen;
    bool is_tuned;
} planned_call;

static wm_status plan_call(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch, planned_call *p) {
    WM_TRY(wm_lower_fp8_call(args, options, false, &p->call));
    p->target = (wm_target){0};
    if (arch) {
        WM_TRY(wm_device_preset(arch, &p->target.device));
    } else if (p->call.args.a.device == WM_CUDA) {
        wm_gpu *gpu;
        WM_TRY(wm_gpu_get(p->call.args.a.device_index, &gpu));
        p->target = *wm_gpu_target(gpu);
    } else {
        return WM_INVALID("arch is NULL: it must name an architecture, as the tensors are on the CPU");
    }
    return wm_target_plan(&p->target, &p->call.problem, &p->call.forced, &p->chosen, &p->is_tuned);
}

static wm_status check_result_size(const char *name, uint32_t their_bytes, size_t first_bytes) {
    if (their_bytes >= first_bytes)
        return WM_OK;
    return WM_INVALID("%s.struct_size is %u: it must be the struct's size, at least %zu; use WM_INIT", name,
                      their_bytes, first_bytes);
}

static void write_plan(const wm_plan *plan, bool is_tuned, void *to, uint32_t their_bytes) {
    wm_plan_info info = {.blocks = plan->workers * plan->cluster_blocks,
                         .threads = plan->threads,
                         .cluster_blocks = plan->cluster_blocks,
                         .shared_bytes = plan->shared_bytes,
                         .tuned = is_tuned,
                         .estimated_us = plan->estimated_us};
    wm_name_config(&plan->config, info.name, sizeof info.name);
    snprintf(info.reason, sizeof info.reason, "%s", plan->reason);
    wm_write_struct(to, their_bytes, &info, sizeof info);
}

wm_status wm_fp8_gemm_plans(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch,
                            wm_plan_info *plans, size_t capacity, size_t *count) {
    if (!count || (capacity && !plans))
        return WM_INVALID("%s is NULL: it is required", count ? "plans" : "count");
    const uint32_t stride = capacity ? plans->struct_size : 0;
    if (capacity)
        WM_TRY(check_result_size("plans[0]", stride, WM_SIZE_THROUGH(wm_plan_info, reason)));
    planned_call p;
    wm_plan *others;
    size_t other_count;
    WM_TRY(plan_call(args, options, arch, &p));
    WM_TRY(wm_list_plans(&p.call.problem, &p.target.device, &others, &other_count));
    if (capacity)
        write_plan(&p.chosen, p.is_tuned, plans, stride);
    *count = 1;
    for (size_t i = 0; i < other_count; i++) {
        if (!memcmp(&others[i].config, &p.chosen.config, sizeof p.chosen.config))
            continue;
        if (*count < capacity)
            write_plan(&others[i], false, (char *)plans + *count * stride, stride);
        ++*count;
    }
    free(others);
    return WM_OK;
}

wm_status wm_fp8_gemm_compile(const wm_fp8_gemm_args *args, const wm_options *options, const char *arch,
                              wm_kernel_info *info) {
    if (info)
        WM_TRY(check_result_size("info", info->struct_size, WM_SIZE_THROUGH(wm_kernel_info, log)));
    planned_call p;
    wm_built_kernel built;
    WM_TRY(plan_call(args, options, arch, &p));
    WM_TRY(wm_jit_build(&p.chosen.spec, p.target.device.arch, wm_driver_version(), &built));
    wm_kernel_info ours = {.was_cached = built.was_cached, .cubin_bytes = (int64_t)built.binary.cubin_bytes};
    snprintf(ours.key, sizeof ours.key, "%s", built.key.hex);
    snprintf(ours.log, sizeof ours.log, "%s", built.binary.log);
    free(built.binary.storage);
    /* A launch can do without the cache, but filling it is all that this call is for. */
    if (!built.is_stored)
        return WM_IO_ERROR;
    if (info)
        wm_write_struct(info, info->struct_size, &ours, sizeof ours);
    return WM_OK;
}
