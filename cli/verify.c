#include "verify.h"

#include <string.h>

#include "four_bit.h"
#include "shared/elements.h"

enum { SAMPLES = 4096 };

typedef struct {
    double sum, magnitude, squares; /* of the products, of their magnitudes, and of a's values squared */
    double energy;                  /* of the products squared */
} reference;

/* Beside INT8 weights, that of a row which is still to be quantised; or else 0. */
static float int8_scale_of(const wm_gemm_params *p, i32 row) {
    float peak = 0;
    if (p->b.type != TYPE_INT8 || p->a.type == TYPE_INT8)
        return 0;
    for (i32 k = 0; k < p->schedule.k; k++)
        peak = fmaxf(peak, fabsf(wm_get(&p->a, 0, row, k)));
    return wm_block_scale(peak, TYPE_INT8, false);
}

static reference reference_at(const workload *w, i32 group, i32 row, i32 col) {
    const wm_gemm_params *p = &w->on_host.steps->params.gemm;
    const wm_schedule *s = &p->schedule;
    wm_tile range = {.depth = s->k};
    if (p->tiling.layout == LAYOUT_K_SHARES)
        wm_take_depth(&range, (u32)group, wm_divisor_of((u32)s->groups), K_SHARE_UNIT);
    if (p->tiling.layout == LAYOUT_K_OFFSETS) {
        range.first_k = wm_index_at(s, p->tiling, group);
        range.depth = wm_index_at(s, p->tiling, group + 1) - range.first_k;
    }
    reference r = {0};
    const float step = int8_scale_of(p, row);
    for (i32 first = range.first_k, end = first + range.depth; first < end; first += p->scale_depth) {
        const float a_scale = wm_a_scale(p, group, row, first);
        const double scale = (double)a_scale * wm_b_scale(p, group, col, first);
        for (i32 k = first; k < wm_min(end, first + p->scale_depth); k++) {
            const double a = step > 0            ? (double)step * rintf(wm_get(&p->a, 0, row, k) * (1 / step))
                             : wm_quantizes_a(p) ? wm_a_value(p, group, row, k, a_scale)
                                                 : wm_get_wide(&p->a, group, row, k);
            const double b = w->given->format ? four_bit_value(w->given, p->a.type, group, col, k)
                                              : wm_get_wide(&p->b, group, col, k);
            const double product = scale * a * b;
            r.sum += product;
            r.magnitude += fabs(product);
            r.squares += a * a;
            r.energy += product * product;
        }
    }
    return r;
}

/* Straight from the definition: every product of a pixel of y and a tap that involves this element of the result. */
static reference convolution_at(const wm_gemm_params *p, wm_place at) {
    const wm_conv *c = &p->conv.shape;
    const wm_axis down = c->axes[DOWN], across = c->axes[ACROSS];
    const bool is_wgrad = c->pass == PASS_WGRAD;
    const i32 lines = is_wgrad ? down.output : down.taps, rows = is_wgrad ? across.output : across.taps;
    const i32 others = is_wgrad ? c->batch : wm_tap_channels(c);
    reference r = {0};
    for (i32 i = 0; i < lines * rows; i++) {
        const i32 tap[] = {is_wgrad ? at.scan : i / rows, is_wgrad ? at.row : i % rows};
        i32 in_x[] = {at.scan, at.row}, in_y[] = {is_wgrad ? i / rows : at.scan, is_wgrad ? i % rows : at.row};
        bool meets = true;
        for (int axis = DOWN; axis <= ACROSS; axis++) {
            const wm_axis x = c->axes[axis];
            const i32 shift = tap[axis] * x.dilation - x.padding;
            if (c->pass == PASS_DGRAD)
                in_y[axis] = (in_x[axis] - shift) / x.stride;
            else
                in_x[axis] = in_y[axis] * x.stride + shift;
            meets = meets && in_x[axis] == in_y[axis] * x.stride + shift && (u32)in_x[axis] < (u32)x.input &&
                    (u32)in_y[axis] < (u32)x.output;
        }
        for (i32 other = 0; meets && other < others; other++) {
            const i32 image = is_wgrad ? other : at.group, input = c->pass == PASS_FPROP ? other : at.col;
            const i32 output = is_wgrad ? at.group : c->pass == PASS_FPROP ? at.col : other;
            const wm_place x = {image, in_x[ACROSS], input, 1, in_x[DOWN]},
                           y = {image, in_y[ACROSS], output, 1, in_y[DOWN]},
                           w = {output, tap[ACROSS], input, 1, tap[DOWN]};
            const double product = wm_load_wide(&p->a, wm_offset_of(&p->a, c->pass == PASS_FPROP ? x : y)) *
                                   wm_load_wide(&p->b, wm_offset_of(&p->b, is_wgrad ? x : w));
            r.sum += product;
            r.magnitude += fabs(product);
        }
    }
    return r;
}

static wm_place random_place(const wm_tensor *t, uint64_t *state) {
    i32 at[4];
    for (int i = 0; i < 4; i++)
        at[i] = (i32)(next_random(state) % t->shape[i]);
    return (wm_place){at[0], at[3], at[1], 1, at[2]};
}

wm_status compare_value(const char *what, const i32 place[3], double actual, double expected, double bound, tally *t) {
    *t = (tally){t->errors + pow(actual - expected, 2), t->squares + expected * expected, t->count + 1};
    if (fabs(actual - expected) <= bound)
        return WM_OK;
    return WM_FAIL(WM_DRIVER_ERROR, "WRONG %s in group %d, row %d, column %d: %g where FP64 gives %g", what, place[0],
                   place[1], place[2], actual, expected);
}

int64_t sampled_row(const workload *w, int i, int count) {
    int64_t at = w->rows * i / count;
    while (w->row_groups[at] < 0)
        at = (at + 1) % w->rows;
    return at;
}

static wm_status compare_gemm(const workload *w, tally *t) {
    const wm_gemm_params *p = &w->on_host.steps->params.gemm;
    const double rounding = p->d.type == WM_BF16   ? 0x1p-7
                            : p->d.type == WM_FP16 ? 0x1p-10
                            : p->d.type == WM_FP32 ? 0x1p-20
                                                   : 0x1p-48;
    const double summing = wm_sums_in_fp64(p->b.type) ? 0x1p-44
                           : !w->is_on_gpu            ? 0x1p-18
                           : wm_is_fp8(p->b.type)     ? 0x1p-9
                                                      : 0x1p-16;
    const int samples = p->schedule.k > 1 << 16 ? SAMPLES / 16 : SAMPLES;
    uint64_t state = 2;
    const bool is_conv = p->conv.shape.pass;
    for (int i = 0; i < samples && w->valid_rows && p->schedule.m && p->schedule.n; i++) {
        const int64_t at = sampled_row(w, i, samples);
        const i32 group = w->row_groups[at], row = (i32)(at % p->schedule.m),
                  col = (i32)(next_random(&state) % (u32)p->schedule.n), place[] = {group, row, col};
        const wm_place in_d = is_conv ? random_place(&w->host.at[D], &state) : (wm_place){group, row, col, 1, 0};
        const reference r = is_conv ? convolution_at(p, in_d) : reference_at(w, group, row, col);
        const double expected = wm_result_of(p, in_d, r.sum), actual = wm_load_wide(&p->d, wm_offset_of(&p->d, in_d));
        const double bound = summing * r.magnitude * wm_alpha_of(p, p->scaling) + rounding * (fabs(expected) + 1e-3) +
                             (p->activation || p->c.type || p->bias.type) * 0x1p-20 +
                             (w->shape->precision ? 0.25 * sqrt(r.energy) : 0); /* nine deviations of E4M3's rounding */
        WM_TRY(compare_value("RESULT", place, actual, expected, bound + (p->d.type == WM_INT32) * 0.5, t));
        if (p->squares.type)
            WM_TRY(compare_value("SUM OF SQUARES", place, wm_get(&p->squares, group, row, 0), r.squares,
                                 0x1p-14 * r.squares, &(tally){0}));
    }
    return WM_OK;
}

static wm_status copy_outputs(const workload *w, const wm_operands *to, const wm_operands *from) {
    if (!w->is_on_gpu)
        return WM_OK;
    WM_TRY(wm_driver_copy(to->at[D].data, from->at[D].data, tensor_bytes(&from->at[D])));
    return wm_driver_copy(to->at[SQUARES].data, from->at[SQUARES].data, tensor_bytes(&from->at[SQUARES]));
}

wm_status check_workload(workload *w, tally *t) {
    *t = (tally){0};
    /* NaN, so that an element that is never written shows. */
    memset(w->host.at[D].data, 0xFF, tensor_bytes(&w->host.at[D]));
    WM_TRY(copy_outputs(w, &w->run, &w->host));
    if (w->is_on_gpu)
        WM_TRY(plan_workload(w, 0, &(wm_plan_info){0}));
    WM_TRY(run_workload(w, 0, NULL));
    WM_TRY(copy_outputs(w, &w->host, &w->run));
    return (w->shape->kind == MOE ? compare_moe : w->shape->kind == MQA_LOGITS ? compare_logits : compare_gemm)(w, t);
}
