#include "exec/launch.h"

#include "base/error.h"
#include "exec/gpu.h"
#include "shared/elements.h"
#include "shared/sm90_shape.h"

static bool uses_pdl(const wm_queue *queue, const wm_gpu *gpu) {
    return queue->uses_pdl && wm_gpu_target(gpu)->device.arch >= 90;
}

static wm_status map_operand(const wm_view *view, wm_map_shape shape, wm_tensor_map *map, wm_tensor_map *end_map) {
    WM_TRY(wm_driver_map(view, shape, map));
    shape.box_rows = shape.rows % shape.box_rows;
    return end_map && shape.box_rows ? wm_driver_map(view, shape, end_map) : WM_OK;
}

static wm_status bind_sm90(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *p) {
    const wm_config *c = &plan->config;
    const wm_sm90_shape shape = wm_sm90_shape_of(plan->spec);

    const i32 m = problem->m, row_groups = problem->layout == LAYOUT_MASKED ? problem->groups : 1;
    p->stages = c->stages;
    p->data_at = wm_sm90_data_at(&shape, c->stages);
    p->box_rows = wm_min(c->box, m);
    p->split = c->split;
    p->prefetch_steps = problem->constant_weights ? wm_min(c->prefetch, c->stages) : c->prefetch;
    p->loads_early = problem->constant_weights;

    p->evict = c->evict;

    const wm_map_shape a_shape = {row_groups, m, problem->k, p->box_rows, SCALE_BLOCK, true, c->ahead};
    const wm_map_shape b_shape = {problem->groups, problem->n, problem->k, c->tile_n >> (c->pair == PAIR_DOWN),
                                  SCALE_BLOCK,     true,       c->ahead};
    if (problem->a_type != TYPE_BF16)
        WM_TRY(
            map_operand(&p->gemm.a, a_shape, &p->a_map, wm_boxes_are_aligned(problem->layout) ? &p->a_end_map : NULL));
    WM_TRY(map_operand(&p->gemm.b, b_shape, &p->b_map, &p->b_end_map));
    if (!plan->spec.staging)
        return WM_OK;
    return wm_driver_map(
        &p->gemm.d, (wm_map_shape){row_groups, m, problem->n, 16, shape.chunk_cols, shape.chunk_cols % 32 == 0, false},
        &p->d_map);
}

static wm_status launch_gemm_in_context(wm_gpu *gpu, const wm_queue *queue, const wm_problem *problem,
                                        const wm_config *forced, const wm_gemm_params *params) {
    wm_plan plan;
    wm_kernel *kernel;
    WM_TRY(wm_gpu_plan(gpu, problem, forced, &plan, &kernel));
    wm_sm90_params bound = {.gemm = *params};
    wm_plan_schedule(&plan, problem->layout, &bound.gemm.schedule);
    const wm_launch launch = {plan.workers * plan.cluster_blocks, plan.cluster_blocks, plan.threads, plan.shared_bytes,
                              uses_pdl(queue, gpu)};
    if (plan.spec.kernel == KERNEL_GENERAL)
        return wm_driver_launch(kernel, &launch, &bound.gemm, queue->stream);
    WM_TRY(bind_sm90(problem, &plan, &bound));
    return wm_driver_launch(kernel, &launch, &bound, queue->stream);
}

wm_status wm_launch_gemm(const wm_queue *queue, const wm_problem *problem, const wm_config *forced,
                         const wm_gemm_params *params) {
    wm_gpu *gpu;
    bool switched;
    WM_TRY(wm_gpu_get(queue->device_index, &gpu));
    WM_TRY(wm_driver_enter(queue->device_index, &switched));
    const wm_status status = launch_gemm_in_context(gpu, queue, problem, forced, params);
    wm_driver_leave(switched);
    return status;
}

/* For kernels whose blocks stride over `pieces` of work. */
static wm_status launch_plain(const wm_queue *queue, const wm_spec *spec, i64 pieces, void *params) {
    wm_gpu *gpu;
    wm_kernel *kernel;
    bool switched;
    WM_TRY(wm_gpu_get(queue->device_index, &gpu));
    WM_TRY(wm_driver_enter(queue->device_index, &switched));
    const bool has_budget = queue->sm_budget && queue->sm_budget < wm_gpu_target(gpu)->device.sms;
    const i32 limit = has_budget ? queue->sm_budget : INT32_MAX;
    const wm_launch launch = {pieces < limit ? (i32)pieces : limit, 1, PLAIN_THREADS, 0, uses_pdl(queue, gpu)};
    wm_status status = wm_gpu_kernel(gpu, spec, &kernel);
    if (status == WM_OK)
        status = wm_driver_launch(kernel, &launch, params, queue->stream);
    wm_driver_leave(switched);
    return status;
}

static wm_spec quantize_spec(const wm_quantize_params *params) {
    const i32 rows = params->block_rows, cols = params->block_cols;
    const bool has_own_kernel =
        (cols == SCALE_BLOCK && (rows == 1 || rows == SCALE_BLOCK)) || (cols == 1 && rows == SCALE_BLOCK);
    return (wm_spec){.kernel = KERNEL_QUANTIZE,
                     .tile_m = has_own_kernel ? rows : 0,
                     .tile_n = has_own_kernel ? cols : 0,
                     .a_type = params->x.type,
                     .d_type = params->data.type};
}

wm_status wm_launch_quantize(const wm_queue *queue, wm_quantize_params *params) {
    const wm_spec spec = quantize_spec(params);
    const i64 patches = spec.tile_m ? wm_count_patches(params, wm_quantize_patch_rows(spec.tile_m), SCALE_BLOCK)
                                    : wm_count_patches(params, params->block_rows, params->block_cols);
    return launch_plain(queue, &spec, patches, params);
}

wm_status wm_launch_convert_scales(const wm_queue *queue, wm_convert_params *params) {
    const wm_spec spec = {.kernel = KERNEL_CONVERT_SCALES};
    return launch_plain(
        queue, &spec, ((i64)params->groups * params->rows * params->cols + PLAIN_THREADS - 1) / PLAIN_THREADS, params);
}
