#include "families/parts/conv_maps.h"

#include "base/error.h"
#include "families/parts/maps.h"
#include "plan/cost/sm90.h"

i64 wm_joint_stride(const i64 *strides, const i32 *sizes, int count) {
    i64 stride = -1, inner = 1, reach;
    for (int i = 0; i < count; inner *= sizes[i++]) {
        if (sizes[i] > 1 && stride < 0)
            stride = strides[i];
        else if (sizes[i] > 1 && (__builtin_mul_overflow(stride, inner, &reach) || reach != strides[i]))
            return -1;
    }
    return stride < 0 ? 0 : stride;
}

wm_view wm_turned(wm_view view) {
    view = (wm_view){view.data, view.col_stride, view.row_stride, view.group_stride, view.type, 0, view.scan_stride};
    view.is_vector = view.type && wm_is_vector(&view, view.type);
    return view;
}

bool wm_pixels_as_rows(const wm_view *image, const wm_conv *c, bool is_x, wm_view *matrix) {
    const wm_axis down = c->axes[DOWN], across = c->axes[ACROSS];
    const i32 sizes[] = {is_x ? across.input : across.output, is_x ? down.input : down.output, c->batch};
    const i64 stride = wm_joint_stride((i64[]){image->row_stride, image->scan_stride, image->group_stride}, sizes, 3);
    *matrix = (wm_view){.data = image->data, .row_stride = stride, .col_stride = 1, .type = image->type};
    return stride >= 0;
}

bool wm_taps_as_groups(const wm_view *filters, const wm_conv *c, wm_view *stack) {
    const i64 stride = wm_joint_stride((i64[]){filters->row_stride, filters->scan_stride},
                                       (i32[]){c->axes[ACROSS].taps, c->axes[DOWN].taps}, 2);
    *stack = (wm_view){.data = filters->data,
                       .group_stride = stride,
                       .row_stride = filters->group_stride,
                       .col_stride = 1,
                       .type = filters->type};
    return stride >= 0;
}

static wm_status map_results(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *p) {
    const wm_conv *c = &problem->conv->shape;
    wm_view d;
    if (c->pass == PASS_WGRAD) {
        const i32 taps = c->axes[DOWN].taps * c->axes[ACROSS].taps;
        p->d_is_matrix =
            wm_taps_as_groups(&p->gemm.d, c, &d) && (taps == 1 || d.group_stride == c->pitch) && c->pitch == c->inputs;
        d.group_stride = 0;
    } else {
        const bool skips_pixels = c->pass == PASS_DGRAD && (c->axes[DOWN].stride > 1 || c->axes[ACROSS].stride > 1);
        p->d_is_matrix = wm_pixels_as_rows(&p->gemm.d, c, c->pass == PASS_DGRAD, &d) && !skips_pixels;
    }
    p->d_is_matrix = p->d_is_matrix && wm_pipeline_spec_of(plan)->staging && d.row_stride >> 39 == 0;
    return p->d_is_matrix ? wm_map_results(&d, 1, problem, plan, p) : WM_OK;
}

wm_status wm_map_conv(const wm_problem *problem, const wm_plan *plan, wm_sm90_params *p) {
    const wm_conv *c = &problem->conv->shape;
    const i32 pass = c->pass, strip = wm_strip_depth_of(*wm_pipeline_spec_of(plan)),
              loaded = strip / 4 * (4 - wm_pipeline_spec_of(plan)->idle_quarters),
              taps = c->axes[DOWN].taps * c->axes[ACROSS].taps;
    const bool is_wgrad = pass == PASS_WGRAD, ahead = wm_pipeline_config_of(plan)->ahead;
    p->box_rows = wm_pipeline_config_of(plan)->box;
    wm_pixel_map_shape image = {.images = c->batch,
                                .channels = problem->conv->channels[is_wgrad],
                                .box_pixels = is_wgrad ? strip : p->box_rows,
                                .box_channels = loaded,
                                .reads_ahead = ahead};
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        image.sizes[axis] = wm_extent(c, pass, !is_wgrad, axis);
        image.strides[axis] = wm_window_stride(pass, c->axes[axis]);
        image.first_corner[axis] = p->corners[axis] = wm_corner(pass, c->axes[axis]);
        image.last_corner[axis] = wm_last_corner(pass, c->axes[axis]);
    }
    WM_TRY(wm_driver_map_pixels(is_wgrad ? &p->gemm.b : &p->gemm.a, &image, is_wgrad ? &p->b_map : &p->a_map));
    wm_view other;
    if (is_wgrad) {
        wm_pixels_as_rows(&p->gemm.a, c, false, &other);
        const wm_map_shape shape = {1,     problem->k, problem->conv->channels[0], strip,
                                    strip, true,       .reads_ahead = ahead};
        WM_TRY(wm_map_across(&other, shape, c->outputs, &p->a_map, &p->a_end_map));
        image.box_channels = wm_round_up(c->inputs % strip, 8);
        if (image.box_channels)
            WM_TRY(wm_driver_map_pixels(&p->gemm.b, &image, &p->b_end_map));
    } else {
        const bool is_along = problem->b_order == ORDER_ALONG_K, is_turned = is_along && pass == PASS_DGRAD;
        const wm_view filters = is_turned ? wm_turned(p->gemm.b) : p->gemm.b;
        const wm_map_shape shape = {taps,
                                    is_turned ? c->inputs : c->outputs,
                                    problem->conv->channels[1],
                                    is_along ? plan->config.tile_n >> (plan->config.pair == PAIR_DOWN) : loaded,
                                    is_along ? loaded : strip,
                                    AS_WHOLE_LINES,
                                    .reads_ahead = ahead};
        wm_taps_as_groups(&filters, c, &other);
        WM_TRY(wm_map_with_end(&other, shape, &p->b_map, is_along ? &p->b_end_map : NULL));
    }
    return map_results(problem, plan, p);
}
