#include "families/parts/maps.h"

#include <time.h>

#include "base/error.h"
#include "base/hash.h"
#include "families/parts/conv_maps.h"
#include "plan/cost/sm90.h"

wm_status wm_map_with_end(const wm_view *view, wm_map_shape shape, wm_tensor_map *map, wm_tensor_map *end_map) {
    WM_TRY(wm_driver_map(view, shape, map));
    shape.box_rows = shape.rows % shape.box_rows;
    return end_map && shape.box_rows ? wm_driver_map(view, shape, end_map) : WM_OK;
}

wm_status wm_map_across(const wm_view *view, wm_map_shape shape, i32 items, wm_tensor_map *map,
                        wm_tensor_map *end_map) {
    WM_TRY(wm_driver_map(view, shape, map));
    const i32 rest = items % shape.box_cols;
    shape.box_cols = wm_round_up(rest, 8);
    shape.swizzles = AS_WHOLE_LINES;
    return end_map && rest ? wm_driver_map(view, shape, end_map) : WM_OK;
}

wm_status wm_map_results(const wm_view *d, i32 groups, const wm_problem *problem, const wm_plan *plan,
                         wm_sm90_params *p) {
    const i32 cols = wm_sm90_frame_of(*wm_pipeline_spec_of(plan)).chunk_cols;
    /* Only a copy has rows that end within a run. It has room for whole sectors, which TMA stores far faster. */
    const i32 n = wm_round_up(problem->n, problem->n % 8 ? 16 : 8);
    return wm_driver_map(d, (wm_map_shape){groups, problem->m, n, 16, cols, .swizzles = cols % 32 == 0}, &p->d_map);
}

/* Maps an operand whose lines run across K. kernels/parts/tma_loader.h explains the form for groups of K. */
static wm_status map_transposed(const wm_problem *problem, wm_view view, wm_map_shape shape, i32 square,
                                wm_tensor_map *map, wm_tensor_map *end_map) {
    const bool groups_k = wm_groups_k(problem->layout);
    view.row_stride = view.col_stride;
    if (groups_k)
        view.group_stride = view.col_stride;
    const wm_map_shape across = {groups_k ? shape.cols : shape.groups,
                                 groups_k ? shape.box_cols : shape.cols,
                                 shape.rows,
                                 shape.box_cols,
                                 square,
                                 true,
                                 .reads_ahead = shape.reads_ahead};
    return wm_map_across(&view, across, shape.rows, map, end_map);
}

/* `square` is 0 unless it is transposed. */
static wm_status map_operand(const wm_problem *problem, const wm_view *view, i32 square, wm_map_shape shape,
                             wm_tensor_map *map, wm_tensor_map *end_map) {
    if (!view->group_stride)
        shape.groups = 1;
    if (square)
        return map_transposed(problem, *view, shape, square, map, end_map);
    return wm_map_with_end(view, shape, map, end_map);
}

/* It is drawn for each launch, so that no caller's data can be made to match it. */
static u64 new_key(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    const i64 seed[] = {now.tv_sec, now.tv_nsec, (i64)(uintptr_t)&now};
    return wm_quick_hash(0, seed, sizeof seed) | 1;
}

/* In a layer. A short tile would not hide its claim. A pair stays in step only over as many strips as its ring holds,
 * and gains nothing while memory is the bound. */
static bool gains_by_claims(const wm_problem *problem, const wm_pipeline_config *c, i32 strips) {
    return strips >= 6 && (!c->pair || (strips >= c->stages && problem->group_rows > SLAB_ROWS));
}

wm_status wm_bind_pipeline(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    const wm_problem *problem = &step->problem;
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    wm_sm90_params *p = argument;
    *p = (wm_sm90_params){.gemm = step->params.gemm};
    if (spec->gate) {
        p->gemm.d = step->fused_d;
        p->fused = step->fused_rows;
    }
    const wm_sm90_frame frame = wm_sm90_frame_of(*spec);
    const i32 m = problem->m, n = problem->n, k = problem->k, groups = problem->groups;
    p->stages = c->stages;
    p->last_strip = (k - 1) / frame.strip_depth;
    p->data_at = wm_sm90_data_at(&frame, c->stages);
    p->box_rows = problem->layout == LAYOUT_TABLE ? c->box : wm_min(c->box, m);
    p->prefetch_strips = c->prefetch;
    p->loads_early = problem->terms.constant_weights;
    p->evict = c->evict;
    p->keeps_pace = c->pace;
    p->counter_key = plan->claims_tiles && p->gemm.workspace ? new_key() : 0;
    p->tile_counter = gains_by_claims(problem, c, p->last_strip + 1) ? step->tile_counter : NULL;
    if (spec->pass)
        return wm_map_conv(problem, plan, p);
    if (problem->layout == LAYOUT_TABLE) /* Any maps are in the table. */
        return WM_OK;

    const bool narrows = wm_narrows_boxes(*spec);
    const wm_map_shape a_shape = {groups, m, k, p->box_rows, frame.strip_depth, true, .reads_ahead = c->ahead};
    const wm_map_shape b_shape = {p->gemm.schedule.weights,
                                  n,
                                  k,
                                  c->tile_n >>
                                      (c->pair == PAIR_DOWN || (spec->gate && spec->gate_form != GATE_GRADIENT)),
                                  frame.strip_depth / frame.b_boxes,
                                  true,
                                  .reads_ahead = c->ahead};
    if (!wm_quantizes(problem) && !spec->a_by_threads && spec->gathers != GATHERED_A)
        WM_TRY(
            map_operand(problem, &p->gemm.a, spec->a_transposed * frame.square, a_shape, &p->a_map,
                        (spec->a_transposed ? narrows : wm_rows_are_aligned(problem->layout)) ? &p->a_end_map : NULL));
    if (!spec->b_by_threads && spec->gathers != GATHERED_B)
        WM_TRY(map_operand(problem, &p->gemm.b, spec->b_transposed * frame.square, b_shape, &p->b_map,
                           !spec->b_transposed || narrows ? &p->b_end_map : NULL));
    return spec->staging && !spec->gate
               ? wm_map_results(&p->gemm.d, wm_stacks_outputs(problem->layout) ? groups : 1, problem, plan, p)
               : WM_OK;
}
