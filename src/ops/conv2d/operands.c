#include "ops/conv2d/operands.h"

#include "families/compact.h"
#include "families/parts/conv_maps.h"
#include "families/stem.h"
#include "ops/common/gemm_step.h"
#include "plan/cost/compact.h"
#include "plan/cost/copying.h"

static wm_array turned(wm_array x) {
    return (wm_array){wm_turned(x.view), {x.sizes[3], x.sizes[1], x.sizes[2], x.sizes[0]}};
}

/* The GEMM's a and b. */
typedef struct {
    wm_array at[2];
    bool is_padded[2]; /* if it is a copy */
    bool has_turned_filters;
} operands;

static bool is_odd(const operands *x, int which) {
    const wm_array *t = &x->at[which];
    return !x->is_padded[which] && !(t->view.is_vector && t->sizes[3] * (i64)wm_type_bytes(t->view.type) % 16 == 0);
}

static bool has_strides_for_tma(const wm_array *t) {
    const i64 strides[] = {t->view.group_stride, t->view.scan_stride, t->view.row_stride};
    for (int i = 0; i < 3; i++)
        if (t->sizes[i] > 1 && (!strides[i] || (strides[i] * wm_type_bytes(t->view.type)) >> 40))
            return false;
    return true;
}

/* With any padding. */
static i32 channels_of(const operands *x, int which) {
    return x->is_padded[which] ? (i32)wm_pitch_of_copy(&x->at[which]) : x->at[which].sizes[3];
}

/* Whether TMA can load a whole step from each tap. It would be too slow with less than so many quarters of a line. */
static bool suits_im2col(const wm_conv *c, i64 tap_bytes, i32 fewest_quarters) {
    bool suits = tap_bytes >= fewest_quarters * (LINE_BYTES / 4);
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        const wm_axis x = c->axes[axis];
        const i32 first = wm_corner(c->pass, x), last = wm_last_corner(c->pass, x);
        suits = suits && wm_window_stride(c->pass, x) <= 8 && wm_min(first, last) >= -128 &&
                wm_max(first, last) < 128 && wm_reach(c->pass, x) < 255 && x.input;
    }
    return suits;
}

/* Whatever the strides of its operands, which may be yet to be copied. wgmma can only transpose 16-bit types. */
static bool may_fit_im2col(const operands *x, const wm_conv *c, bool is_for_hopper) {
    const i32 bytes = wm_type_bytes(x->at->view.type);
    /* wgrad multiplies whole lines, but the portable kernel is so slow there that 24 channels are enough. */
    const bool is_wgrad = c->pass == PASS_WGRAD, has_short_strips = is_for_hopper && !is_wgrad;
    const i64 channels = is_wgrad           ? wm_round_up(channels_of(x, 1), 16)
                         : has_short_strips ? channels_of(x, 0)
                                            : wm_tap_channels(c);
    return (bytes == 2 || (bytes == 4 && (c->pass == PASS_FPROP || x->has_turned_filters))) && !is_odd(x, 0) &&
           !is_odd(x, 1) && suits_im2col(c, channels * bytes, has_short_strips ? 1 : 2);
}

static bool fits_im2col(const operands *x, const wm_gathering *conv) {
    const wm_conv *c = &conv->shape;
    wm_view unused;
    return may_fit_im2col(x, c, conv->is_for_hopper) && has_strides_for_tma(&x->at[0]) &&
           has_strides_for_tma(&x->at[1]) &&
           (c->pass == PASS_WGRAD ? wm_pixels_as_rows(&x->at[0].view, c, false, &unused)
                                  : wm_taps_as_groups(&x->at[1].view, c, &unused));
}

static wm_status describe_problem(const operands *x, wm_step *step) {
    wm_problem *p = &step->problem;
    wm_conv *c = &step->conv.shape;
    wm_gemm_params *g = &step->params.gemm;
    const bool is_wgrad = c->pass == PASS_WGRAD;
    const i32 bytes = wm_type_bytes(x->at->view.type);
    g->a = x->at[0].view;
    g->b = x->has_turned_filters ? wm_turned(x->at[1].view) : x->at[1].view;
    step->conv.fits_im2col = fits_im2col(x, &step->conv);
    for (int i = 0; i < 2; i++)
        step->conv.channels[i] = channels_of(x, i);
    /* Neither a vector nor a run of wgrad's results may span two taps. */
    const i32 vector = x->is_padded[1] || (x->is_padded[0] && !is_wgrad) ? 16 / bytes : 1;
    c->pitch =
        wm_round_up(wm_tap_channels(c), step->conv.fits_im2col ? LINE_BYTES / bytes : wm_max(vector, is_wgrad ? 4 : 1));
    g->conv = wm_conv_params_of(c);
    double pixels = c->batch, depth = c->pitch, phases = 1;
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        pixels *= wm_places(c->pass, c->axes[axis]);
        depth *= wm_ceil_div(c->axes[axis].taps, c->pass == PASS_DGRAD ? g->conv.periods[axis] : 1);
        phases *= wm_phases(c->pass, c->axes[axis]);
    }
    if (fmax(pixels, fmax(depth, phases)) > (double)LARGEST_DIMENSION)
        return WM_FAIL(WM_UNSUPPORTED, "there are %.0f pixels, %.0f taps x channels and %.0f phases: none may pass %d",
                       pixels, depth, phases, LARGEST_DIMENSION);
    p->conv = &step->conv;
    p->m = is_wgrad ? c->outputs : (i32)pixels;
    p->n = is_wgrad ? (i32)depth : c->pass == PASS_FPROP ? c->outputs : c->inputs;
    p->k = (i32)(is_wgrad ? pixels : depth);
    p->groups = (i32)phases;
    p->a_order = (is_wgrad ? ORDER_ACROSS_K : ORDER_ALONG_K) + (is_odd(x, 0) ? ORDER_ODD_ALONG_K : 0);
    p->b_order = (c->pass == PASS_FPROP || x->has_turned_filters ? ORDER_ALONG_K : ORDER_ACROSS_K) +
                 (is_odd(x, 1) ? ORDER_ODD_ALONG_K : 0);
    const bool has_runs = (c->pass == PASS_FPROP ? c->outputs : c->inputs) % 8 == 0;
    p->d_fits_tma = has_runs && g->d.is_vector;
    p->aligned_results =
        p->d_fits_tma && (!g->c.type || g->beta == 0 || g->c.is_vector) && (!g->bias.type || g->bias.is_vector);
    return WM_OK;
}

/* With the batch as their channels, x and y are an image and its filters, whose fprop is w. */
static wm_conv wgrad_as_fprop(const wm_conv *c) {
    wm_conv twin = {PASS_FPROP, .batch = c->inputs, .inputs = c->batch, .outputs = c->outputs};
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        const wm_axis x = c->axes[axis];
        twin.axes[axis] = (wm_axis){x.input, x.taps, x.output, x.dilation, x.padding, x.stride};
    }
    return twin;
}

static double bytes_of_copies(const operands *x) {
    return x->is_padded[0] * wm_bytes_of_copy(&x->at[0]) + x->is_padded[1] * wm_bytes_of_copy(&x->at[1]);
}

static void turn_filters(operands *x) {
    x->at[1] = x->has_turned_filters ? x->at[1] : turned(x->at[1]);
    x->is_padded[1] = x->has_turned_filters = true;
}

/* Marks what is odd for copying; and on Hopper, the TF32 that lies across the depth. Returns whether the call thereby
 * becomes an fprop. A batch-invariant call may not choose by its size. */
static bool choose_copies(const wm_call *call, int32_t arch, const wm_step *step, operands *given) {
    const wm_problem *p = &step->problem;
    const wm_conv *c = &step->conv.shape, twin = wgrad_as_fprop(c);
    const bool needs_turning = arch == 90 && p->a.type == TYPE_TF32, is_stem = wm_suits_stem(p);
    const bool turns_both =
        needs_turning && c->pass == PASS_WGRAD && !p->bias_type && suits_im2col(&twin, 4 * (i64)c->batch, 2);
    operands x = *given;
    x.is_padded[0] = is_odd(given, 0) && !(is_stem && c->pass == PASS_FPROP);
    x.is_padded[1] = is_odd(given, 1) && !is_stem;
    if (turns_both)
        x = (operands){{turned(given->at[1]), turned(given->at[0])}, .is_padded = {true, true}};
    if (needs_turning && c->pass == PASS_DGRAD && suits_im2col(c, 4 * (i64)c->outputs, 2))
        turn_filters(&x);
    const double bytes = bytes_of_copies(&x);
    const wm_conv *form = turns_both ? &twin : c;
    const double lines = (double)wm_tap_channels(form) * 4 / (double)LINE_BYTES;
    const double fill = needs_turning && may_fit_im2col(&x, form, step->conv.is_for_hopper) ? lines / ceil(lines) : 0;
    const bool it_pays =
        p->terms.batch_invariant || wm_pays_to_copy_operands(p, is_odd(given, 0), is_odd(given, 1), fill, bytes);
    if (!wm_takes_copies(call, bytes, it_pays))
        return false;
    *given = x;
    return turns_both;
}

/* TMA is slow to fill up a line that ends within a half. So an image or filters that it could load as they lie may
 * still be worth padding, which changes no sum. dgrad's filters are then turned, to end with the depth. wgrad has
 * narrow boxes instead, and a short tap's line ends with a quarter. */
static void choose_padding(const wm_call *call, const wm_step *step, operands *given) {
    const wm_conv *c = &step->conv.shape;
    const i32 each = wm_type_bytes(given->at->view.type),
              unit = LINE_BYTES / (wm_tap_channels(c) <= 3 * LINE_BYTES / 4 / each ? 4 : 2) / each;
    for (int i = 1; i >= 0; i--) {
        const bool turns = i && c->pass == PASS_DGRAD;
        const i32 rest = each * ((turns && c->outputs % unit ? c->outputs : given->at[i].sizes[3]) % unit);
        if (!rest)
            continue;
        operands x = *given;
        x.is_padded[i] = true;
        if (turns)
            turn_filters(&x);
        const double bytes = bytes_of_copies(&x), before = bytes_of_copies(given);
        if ((given->is_padded[i] || wm_pays_to_pad(&step->problem, !i, rest, before == 0, bytes - before)) &&
            wm_takes_copies(call, bytes, true))
            *given = x;
    }
}

/* Its pixels, or for filters their number, by its channels. False if the pixels are not evenly spaced. */
static bool as_matrix(const wm_array *x, wm_view *matrix) {
    const wm_view *v = &x->view;
    const i64 stride = wm_joint_stride((i64[]){v->row_stride, v->scan_stride, v->group_stride},
                                       (i32[]){x->sizes[2], x->sizes[1], x->sizes[0]}, 3);
    *matrix = wm_view_of(&(wm_tensor){v->data, v->type, .rank = 2,
                                      .shape = {(i64)x->sizes[0] * x->sizes[1] * x->sizes[2], x->sizes[3]},
                                      .strides = {stride, v->col_stride}});
    return stride >= 0;
}

/* An emitted call that has no such kernel asks again, for every copy. */
static bool goes_to_compact(const wm_call *call, const wm_problem *p) {
    return call->copying != COPY_ALWAYS && wm_suits_compact(p);
}

/* A convolution of single pixels is a plain GEMM, and the fast kernels take any number of channels in that form. */
static bool may_become_gemm(const wm_call *call, const wm_step *step) {
    const wm_problem *p = &step->problem;
    for (const wm_axis *x = step->conv.shape.axes; x <= &step->conv.shape.axes[ACROSS]; x++)
        if (x->taps > 1 || x->stride > 1 || x->padding)
            return false;
    int32_t arch;
    return !step->conv.fits_im2col && !p->terms.batch_invariant && !wm_is_empty(p) && p->k && !wm_suits_stem(p) &&
           !(wm_may_beat_gemm(p) && goes_to_compact(call, p)) && call->copying != COPY_NEVER &&
           wm_arch_of_call(call, &arch) == WM_OK && arch;
}

/* False, with the step as it was, unless each tensor is a matrix. */
static bool become_gemm(const wm_array tensors[3], wm_step *step) {
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    const wm_conv *c = &step->conv.shape;
    wm_array addend = tensors[2];
    wm_view a, b, d, c_matrix;
    addend.view = g->c;
    if (!as_matrix(&tensors[0], &a) || !as_matrix(&tensors[1], &b) || !as_matrix(&tensors[2], &d) ||
        !as_matrix(&addend, &c_matrix))
        return false;
    p->conv = NULL;
    *(c->pass == PASS_WGRAD ? &p->n : &p->k) = wm_tap_channels(c);
    g->conv = (wm_conv_params){.shape.pass = PASS_NONE};
    g->a = c->pass == PASS_WGRAD ? wm_transposed(a, p->k) : a;
    g->b = c->pass == PASS_FPROP ? b : wm_transposed(b, p->k);
    g->d = d;
    g->c = c_matrix;
    return true;
}

/* Along an axis with one tap, a stride only skips pixels of x. Left out of its view, they are never copied or gathered.
 */
static void skip_pixels(wm_conv *c, wm_array *x) {
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        wm_axis *a = &c->axes[axis];
        i64 *stride = axis == DOWN ? &x->view.scan_stride : &x->view.row_stride;
        if (a->taps > 1 || a->padding || a->stride == 1)
            continue;
        *stride = a->output > 1 ? *stride * a->stride : 0;
        x->sizes[axis == DOWN ? 1 : 2] = a->input = a->output;
        a->stride = 1;
    }
}

wm_status wm_close_conv(wm_call *call, const wm_array given[3], bool rounds_to_tf32, wm_step *step) {
    wm_gemm_params *g = &step->params.gemm;
    const bool is_wgrad = step->conv.shape.pass == PASS_WGRAD;
    wm_array tensors[] = {given[0], given[1], given[2]};
    if (step->conv.shape.pass != PASS_DGRAD)
        skip_pixels(&step->conv.shape, &tensors[is_wgrad]);
    int32_t card;
    step->conv.is_for_hopper = wm_arch_of_call(call, &card) == WM_OK && card == 90;
    operands x = {.at = {tensors[0], tensors[1]}};
    g->d = tensors[2].view;
    WM_TRY(describe_problem(&x, step));
    WM_TRY(wm_close_gemm(call, 0, rounds_to_tf32, step));
    if (may_become_gemm(call, step) && become_gemm(tensors, step)) {
        WM_TRY(wm_close_gemm(call, 0, rounds_to_tf32, step));
        step->problem.terms.constant_weights &= !is_wgrad;
        call->has_copies = true;
        wm_repack_gemm(call);
        return WM_OK;
    }
    const int32_t arch = wm_arch_of_copies(call, step);
    if (!arch)
        return WM_OK;
    if (!step->conv.fits_im2col && choose_copies(call, arch, step, &x)) {
        step->conv.shape = wgrad_as_fprop(&step->conv.shape);
        g->d = wm_turned(g->d);
        g->c = wm_turned(g->c);
    }
    const int64_t first_choice_bytes = call->scratch_bytes + (int64_t)bytes_of_copies(&x);
    if (arch == 90 && step->conv.shape.pass != PASS_WGRAD && wm_may_be_copied(step->problem.a.type) &&
        may_fit_im2col(&x, &step->conv.shape, step->conv.is_for_hopper) && !wm_suits_stem(&step->problem) &&
        !goes_to_compact(call, &step->problem))
        choose_padding(call, step, &x);
    wm_copies copies;
    wm_start_copies(call, &copies);
    for (int i = 0; i < 2; i++)
        x.at[i].view = x.is_padded[i] ? wm_copy_of(&copies, &x.at[i]) : x.at[i].view;
    /* Turning may shrink the filters, but the call makes the same choices only if it has room for each. */
    if (first_choice_bytes > call->scratch_bytes)
        wm_take_scratch(call, first_choice_bytes - call->scratch_bytes);
    if (copies.count) {
        WM_TRY(describe_problem(&x, step));
        WM_TRY(wm_close_gemm(call, 0, rounds_to_tf32, step));
    }
    if (!is_wgrad && !step->problem.aligned_results && !wm_suits_stem(&step->problem))
        wm_copy_results(&copies, tensors[2].sizes, goes_to_compact(call, &step->problem), step);
    wm_add_copies(&copies);
    return WM_OK;
}
