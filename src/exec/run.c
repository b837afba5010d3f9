/* Runs a call's steps, on the CPU or on a GPU. */
#include <stdlib.h>

#include "base/error.h"
#include "cpu/cpu.h"
#include "driver/capture.h"
#include "exec/call.h"
#include "exec/gpu.h"

/* A step that may refuse what it reads comes before any that writes the caller's tensors. */
static wm_status run_on_cpu(const wm_call *call) {
    const int threads = (int)call->options.sm_budget;
    for (const wm_step *step = call->steps; step < call->steps + call->count; step++) {
        const wm_gemm_params *gemm = &step->params.gemm;
        WM_TRY(step->family ? step->family->run_on_cpu(&step->params, threads)
                            : wm_check_host_index(&gemm->schedule, gemm->tiling));
        if (!step->family && !step->is_idle)
            WM_TRY(wm_cpu_gemm(gemm, threads));
    }
    return WM_OK;
}

static bool has_work(const wm_call *call) {
    bool has_some = false;
    for (i32 i = 0; i < call->count; i++)
        has_some |= !call->steps[i].is_idle;
    return has_some;
}

/* The parts of streamed tiles lie after the scratch, on a line of the cache. */
static int64_t parts_offset(const wm_call *call) { return (call->scratch_bytes + 127) / 128 * 128; }

static int64_t needed_bytes(const wm_call *call, const wm_plan *plans, bool with_counter) {
    int64_t bytes = call->scratch_bytes;
    for (i32 i = 0; i < call->count; i++) {
        const int64_t own =
            with_counter && plans[i].claims_tiles ? (int64_t)sizeof(wm_tile_counter) : plans[i].workspace_bytes;
        if (own && parts_offset(call) + own > bytes)
            bytes = parts_offset(call) + own;
    }
    return bytes;
}

typedef struct {
    void *stream;
    i32 most_blocks; /* of a kernel that strides over its work */
    bool uses_pdl, is_behind_ordinary;
} queue;

static wm_status launch_step(queue *q, wm_step *step, const wm_plan *plan, wm_kernel *const kernels[2]) {
    _Alignas(wm_tensor_map) char bound[LARGEST_ARGUMENT_BYTES];
    const wm_family *family = plan->spec.family;
    const i32 blocks = step->family ? wm_min(plan->workers, q->most_blocks) : plan->workers * plan->cluster_blocks;
    const wm_launch launch = {blocks, plan->cluster_blocks, plan->threads, plan->shared_bytes,
                              q->uses_pdl && !q->is_behind_ordinary};
    q->is_behind_ordinary = false;
    for (i32 i = 0; i <= plan->more_launches; i++) {
        if (family->bind)
            WM_TRY(family->bind(step, plan, i, bound));
        WM_TRY(wm_driver_launch(kernels[0], &launch, family->bind ? (void *)bound : &step->params, q->stream));
    }
    if (!plan->streamers)
        return WM_OK;
    const i32 pieces = plan->streamed_tiles * plan->cluster_blocks * wm_blocks_to_add_tile(step->params.gemm.tiling);
    const wm_launch adding = {wm_min(pieces << plan->adding_shift, q->most_blocks), 1, ADD_PARTS_THREADS, 0,
                              q->uses_pdl};
    return wm_driver_launch(kernels[1], &adding, &step->params, q->stream);
}

static wm_status launch_steps(wm_call *call, wm_gpu *gpu, void *stream) {
    const wm_target *target = wm_gpu_target(gpu);
    wm_plan plans[WM_MOST_STEPS];
    wm_kernel *kernels[WM_MOST_STEPS][2] = {0};
    WM_TRY(wm_plan_steps(call, target, plans));
    const bool has_counter = needed_bytes(call, plans, true) <= call->workspace_bytes;
    if (needed_bytes(call, plans, false) > call->workspace_bytes)
        return WM_INVALID("workspace_bytes is %lld: this call needs %lld", (long long)call->workspace_bytes,
                          (long long)needed_bytes(call, plans, false));
    /* Every kernel is loaded before any runs, so that a failure leaves the outputs as they were. */
    for (i32 i = 0; i < call->count; i++) {
        if (wm_is_launched(plans, i))
            WM_TRY(wm_gpu_kernel(gpu, &plans[i].spec, &kernels[i][0]));
        if (plans[i].streamers)
            WM_TRY(wm_gpu_kernel(gpu, &plans[i].adder, &kernels[i][1]));
    }
    /* Blocks that started early would wait on the very SMs that a budget leaves for other work. */
    const bool has_budget = call->options.sm_budget && call->options.sm_budget < target->device.sms;
    const bool uses_pdl = !has_budget && !(call->options.flags & WM_NO_PDL) && target->device.arch >= 90;
    const wm_predecessor before = uses_pdl ? wm_driver_predecessor(stream) : WM_NOT_CAPTURED;
    queue q = {stream, has_budget ? (i32)call->options.sm_budget : INT32_MAX, uses_pdl, before == WM_ORDINARY};
    for (i32 i = 0; i < call->count; i++) {
        wm_step *step = &call->steps[i];
        wm_gemm_params *gemm = &step->params.gemm;
        if (!kernels[i][0])
            continue;
        if (!step->family) {
            gemm->tiling = wm_plan_schedule(&step->problem, &plans[i], &gemm->schedule);
            gemm->split = plans[i].jobs ? plans[i].jobs : wm_max(1, plans[i].config.split);
            gemm->workspace = plans[i].streamers || (plans[i].claims_tiles && has_counter)
                                  ? (char *)call->workspace + parts_offset(call)
                                  : NULL;
        }
        WM_TRY(launch_step(&q, step, &plans[i], kernels[i]));
    }
    if (before != WM_NOT_CAPTURED)
        wm_driver_note_launch(stream);
    return WM_OK;
}

wm_status wm_run_call(wm_call *call, void *stream) {
    wm_gpu *gpu;
    bool switched;
    if (call->device == WM_CPU) {
        const wm_status status = run_on_cpu(call);
        free(call->host_scratch);
        return status;
    }
    if (!has_work(call))
        return WM_OK;
    WM_TRY(wm_gpu_enter(call->device_index, stream, &gpu, &switched));
    const wm_status status = launch_steps(call, gpu, stream);
    wm_driver_leave(switched);
    return status;
}

wm_status wm_workspace_of_call(const wm_call *call, int64_t *bytes) {
    wm_gpu *gpu;
    wm_plan plans[WM_MOST_STEPS];
    if (!bytes)
        return WM_INVALID("bytes is NULL: it is required");
    bool may_stream = false;
    for (i32 i = 0; i < call->count; i++)
        may_stream |= call->steps[i].problem.terms.workspace_bytes && !call->steps[i].is_idle;
    if (call->device == WM_CPU || !may_stream) {
        *bytes = call->device == WM_CPU ? 0 : call->scratch_bytes;
        return WM_OK;
    }
    WM_TRY(wm_gpu_get(call->device_index, &gpu));
    WM_TRY(wm_plan_steps(call, wm_gpu_target(gpu), plans));
    *bytes = needed_bytes(call, plans, true);
    return WM_OK;
}

bool wm_is_crowded_by_copies(const wm_call *call) {
    wm_gpu *gpu;
    wm_plan plans[WM_MOST_STEPS];
    return call->has_copies && call->device != WM_CPU && wm_gpu_get(call->device_index, &gpu) == WM_OK &&
           wm_plan_steps(call, wm_gpu_target(gpu), plans) == WM_OK &&
           needed_bytes(call, plans, false) > call->workspace_bytes;
}
