/* Plans or compiles a call's steps without running them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/structs.h"
#include "exec/call.h"
#include "exec/gpu.h"
#include "exec/kernel_set.h"

static wm_status plan_call(const wm_call *call, const char *arch, wm_target *target, wm_plan *plans) {
    if (!arch && call->device != WM_CUDA)
        return WM_INVALID("arch is NULL: it must name an architecture, as the tensors are on the CPU");
    WM_TRY(wm_find_target(arch, call->device_index, target));
    return wm_plan_steps(call, target, plans);
}

static wm_plan_info describe(const wm_call *call, i32 place, const wm_plan *plan) {
    static const char GAPS[WM_MOST_PLACES] = ";;;";
    char name[WM_PLAN_NAME_BYTES - 2 * WM_MOST_PLACES];
    wm_plan_info info = {sizeof info,        plan->workers * plan->cluster_blocks,
                         plan->threads,      plan->cluster_blocks,
                         plan->shared_bytes, plan->is_tuned,
                         plan->estimated_us, .workspace_bytes = call->scratch_bytes + plan->workspace_bytes};
    wm_name_config(&plan->config, name, sizeof name);
    snprintf(info.name, sizeof info.name, "%.*s%s%.*s", place, GAPS, name, wm_max(0, call->places - 1 - place), GAPS);
    snprintf(info.reason, sizeof info.reason, "%s", plan->reason);
    return info;
}

/* With `lists_spared`, a GEMM has its plans even if the kernel before it does its work. */
static wm_status list_place(const wm_call *call, const char *arch, i32 place, bool lists_spared, wm_plan_info **plans,
                            size_t *count) {
    const wm_step *step = wm_step_in_place(call, place);
    wm_target target;
    wm_plan all[WM_MOST_STEPS], *chosen = &all[step - call->steps], *others = NULL;
    size_t other_count = 0;
    WM_TRY(plan_call(call, arch, &target, all));
    if (call->places > 1 && (step->family || step->place != place))
        return WM_OK; /* A backward pass leaves out the GEMMs that it does not need. */
    const bool is_spared = chosen > all && chosen[-1].does_next_step;
    if (is_spared && !lists_spared)
        return WM_OK;
    if (is_spared)
        chosen->reason = "it runs only if it is named, as the first GEMM's kernel does this work";
    if (!step->family) {
        wm_estimate_plan(&step->problem, &target.device, chosen);
        WM_TRY(wm_list_plans(&step->problem, &target.device, &others, &other_count));
    }
    wm_plan_info *grown = realloc(*plans, (*count + 1 + other_count) * sizeof *grown);
    if (grown) {
        *plans = grown;
        grown[(*count)++] = describe(call, place, chosen);
    }
    for (size_t i = 0; grown && i < other_count; i++)
        if (memcmp(&others[i].config, &chosen->config, sizeof chosen->config) != 0)
            grown[(*count)++] = describe(call, place, &others[i]);
    free(others);
    return grown ? WM_OK : WM_NO_MEMORY();
}

wm_status wm_list_place(const wm_call *call, const char *arch, i32 place, wm_plan_info **plans, size_t *count) {
    return list_place(call, arch, place, false, plans, count);
}

wm_status wm_plans_of_call(const wm_call *call, const char *arch, wm_plan_info *plans, size_t capacity, size_t *count) {
    if (!count || (capacity && !plans))
        return WM_INVALID("%s is NULL: it is required", count ? "plans" : "count");
    const uint32_t stride = capacity ? plans->struct_size : 0;
    if (capacity)
        WM_TRY(wm_check_struct_size("plans[0]", stride, WM_SIZE_THROUGH(wm_plan_info, workspace_bytes)));
    wm_plan_info *ours = NULL;
    size_t found = 0;
    wm_status status = WM_OK;
    for (i32 place = 0; status == WM_OK && place < wm_max(1, call->places); place++)
        status = list_place(call, arch, place, true, &ours, &found);
    for (size_t i = 0; status == WM_OK && i < found && i < capacity; i++)
        wm_write_struct((char *)plans + i * stride, stride, &ours[i], sizeof *ours);
    if (status == WM_OK)
        *count = found;
    free(ours);
    return status;
}

static wm_status gather(const wm_call *call, const wm_plan *plans, wm_kernel_set *set) {
    if (set->count && set->device_index != call->device_index)
        return WM_INVALID("the call is on device %d: the kernels that are gathered are for device %d",
                          call->device_index, set->device_index);
    set->device_index = call->device_index;
    for (i32 i = 0; i < call->count; i++)
        if (wm_is_launched(plans, i) && !call->steps[i].is_idle)
            WM_TRY(wm_add_plan(set, &plans[i]));
    return WM_OK;
}

wm_status wm_compile_call(const wm_call *call, const char *arch, wm_kernel_info *info) {
    wm_target target;
    wm_plan plans[WM_MOST_STEPS];
    wm_kernel_info ours;
    if (info)
        WM_TRY(wm_check_struct_size("info", info->struct_size, WM_SIZE_THROUGH(wm_kernel_info, was_bundled)));
    if (call->options.gather && info)
        return WM_INVALID("info is given: it must be NULL, as the kernels are only gathered");
    if (call->options.gather && !arch && call->device == WM_CPU)
        return WM_OK;
    WM_TRY(plan_call(call, arch, &target, plans));
    if (call->options.gather)
        return gather(call, plans, call->options.gather);
    for (i32 i = 0, code = wm_code_of(&target.device); i < call->count; i++) {
        if (wm_is_launched(plans, i))
            WM_TRY(wm_store_kernel(&plans[i].spec, code, &call->steps[i] == wm_step_in_place(call, 0) ? &ours : NULL));
        if (plans[i].streamers)
            WM_TRY(wm_store_kernel(&plans[i].adder, code, NULL));
    }
    if (info)
        wm_write_struct(info, info->struct_size, &ours, sizeof ours);
    return WM_OK;
}
