#include "exec/call.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/structs.h"
#include "exec/choices.h"
#include "exec/gpu.h"
#include "families/table.h"

static wm_status read_options(const wm_options *theirs, wm_options *options) {
    *options = (wm_options)WM_INIT(wm_options);
    if (theirs)
        WM_TRY(wm_read_struct("options", theirs, WM_SIZE_THROUGH(wm_options, plan), options, sizeof *options));
    WM_TRY(wm_check_flags("options", options->flags,
                          WM_NO_PDL | WM_CONSTANT_WEIGHTS | WM_BATCH_INVARIANT | WM_SCALES_ARE_POWERS_OF_TWO |
                              WM_ZERO_PADDING | WM_ZERO_GAPS));
    if (options->sm_budget < 0)
        return WM_INVALID("sm_budget is %" PRId64 ": it must be positive, or 0 for all", options->sm_budget);
    if (options->sm_budget > INT32_MAX)
        options->sm_budget = 0;
    return WM_OK;
}

wm_aim wm_aim_to_plan(const char *arch) {
    wm_device device;
    return (wm_aim){TO_PLAN, .arch = !arch ? 0 : wm_device_preset(arch, &device) == WM_OK ? device.arch : -1};
}

wm_status wm_arch_of_call(const wm_call *call, int32_t *arch) {
    wm_gpu *gpu;
    *arch = call->arch;
    if (*arch || call->device == WM_CPU)
        return WM_OK;
    WM_TRY(wm_gpu_get(call->device_index, &gpu));
    *arch = wm_gpu_target(gpu)->device.arch;
    return WM_OK;
}

static wm_status lower_once(wm_lowering *lowering, const void *args, const wm_options *options, wm_aim aim,
                            wm_call *call) {
    memset(call, 0, offsetof(wm_call, steps));
    call->purpose = aim.purpose;
    call->arch = aim.arch;
    call->copying = aim.copying;
    WM_TRY(read_options(options, &call->options));
    if (call->options.gather && aim.purpose == TO_RUN)
        return WM_INVALID("options.gather is given: it must be NULL, unless the call is only to be compiled");
    WM_TRY(lowering(args, call));
    return wm_read_plan(call->options.plan, call);
}

/* A plan may be named that takes the tensors only as they lie. */
static bool declines_copies(const wm_call *call) {
    wm_device device = {0};
    return call->has_copies && call->named->family && wm_arch_of_call(call, &device.arch) == WM_OK &&
           wm_declines(call->named->family, &wm_step_in_place(call, 0)->problem, &device);
}

wm_status wm_lower(wm_lowering *lowering, const void *args, const wm_options *options, wm_aim aim, wm_call *call) {
    WM_TRY(lower_once(lowering, args, options, aim, call));
    if (declines_copies(call))
        WM_TRY(lower_once(lowering, args, options, (wm_aim){aim.purpose, aim.arch, COPY_NEVER}, call));
    if (aim.purpose != TO_RUN || call->device != WM_CPU)
        return WM_OK;
    if (call->options.plan)
        return WM_INVALID("plan is \"%s\": it must be left out, as the tensors are on the CPU", call->options.plan);
    if (!call->scratch_bytes)
        return WM_OK;
    /* Now that its size is known, the steps can be given their memory. */
    if (!(call->host_scratch = malloc((size_t)call->scratch_bytes)))
        return WM_NO_MEMORY();
    call->scratch_bytes = call->count = 0;
    const wm_status status = lowering(args, call);
    if (status != WM_OK)
        free(call->host_scratch);
    return status;
}

wm_step *wm_add_step(wm_call *call, const wm_family *family, const void *params, size_t bytes) {
    wm_step *step = memset(&call->steps[call->count++], 0, offsetof(wm_step, params));
    step->family = family;
    memcpy(&step->params, params, bytes);
    return step;
}

void *wm_take_scratch(wm_call *call, int64_t bytes) {
    enum { ALIGNMENT = 256 };
    if (call->sharing)
        return call->take_shared(call->sharing, bytes);
    const int64_t offset = (call->scratch_bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    const uintptr_t start = (uintptr_t)(call->device == WM_CPU ? call->host_scratch : call->workspace);
    call->scratch_bytes = offset + bytes;
    return (void *)(start + (uintptr_t)offset); // NOLINT(performance-no-int-to-ptr): there may be no memory yet
}

wm_status wm_read_plan(const char *plan, wm_call *call) {
    if (!plan)
        return WM_OK;
    if (!call->places && strcmp(plan, wm_step_in_place(call, 0)->family->name) != 0)
        return WM_INVALID("plan is \"%s\": it must be left out, as this call has one kernel", plan);
    if (call->places <= 1)
        return call->places ? wm_parse_config(plan, call->named) : WM_OK;
    const char *at = plan;
    for (i32 place = 0; place < wm_min(call->places, WM_MOST_PLACES); place++) {
        char name[WM_PLAN_NAME_BYTES];
        const size_t length = strcspn(at, ";");
        if (length >= sizeof name || !at[length] != (place == call->places - 1))
            return WM_INVALID("plan is \"%s\": it must be %s", plan,
                              call->places == 2
                                  ? "\"FIRST;SECOND\", for the two GEMMs; either may be empty"
                                  : "four names with a \";\" between them, for the four GEMMs; any may be empty");
        snprintf(name, sizeof name, "%.*s", (int)length, at);
        if (length)
            WM_TRY(wm_parse_config(name, &call->named[place]));
        at += length + 1;
    }
    return WM_OK;
}

const wm_step *wm_step_in_place(const wm_call *call, i32 place) {
    const wm_step *step = call->steps;
    while (step + 1 < call->steps + call->count && (step->family || step->place != place))
        step++;
    return step;
}

wm_status wm_plan_step(const wm_call *call, const wm_step *step, const wm_target *target, wm_plan *plan) {
    if (step->family) {
        *plan = (wm_plan){.config = wm_open_config(step->family, 0, 0),
                          .spec.family = step->family,
                          .workers = 1,
                          .cluster_blocks = 1,
                          .threads = PLAIN_THREADS,
                          .reason = ""};
        return step->family->lay_out(&step->params, &target->device, plan);
    }
    if (step->is_idle || !wm_is_empty(&step->problem))
        return wm_plan_gemm(target, &step->problem, &call->named[step->place], plan);
    /* With no groups there is nothing to multiply, but every row is a gap. */
    const wm_config general = wm_open_config(&wm_general_family, 0, 0);
    return wm_plan_gemm(target, &step->problem, &general, plan);
}

wm_status wm_plan_steps(const wm_call *call, const wm_target *target, wm_plan plans[WM_MOST_STEPS]) {
    for (i32 i = 0; i < call->count; i++) {
        if (call->steps[i].is_idle && call->purpose != TO_PLAN)
            plans[i] = (wm_plan){.workers = 0};
        else
            WM_TRY(wm_plan_step(call, &call->steps[i], target, &plans[i]));
    }
    return WM_OK;
}
