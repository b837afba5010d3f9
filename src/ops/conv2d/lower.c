/* wm_conv2d. kernels/shared/conv.h says which GEMM each pass is. */
#include <inttypes.h>

#include "families/parts/conv_maps.h"
#include "families/stem.h"
#include "ops/common/copies.h"
#include "ops/common/gemm_step.h"
#include "plan/cost/copying.h"

enum { X, W, Y };
static const char *const NAMES[] = {"x", "w", "y"};

/* Which tensor is the GEMM's a, b and d. */
static const int ROLES[][3] = {[WM_FPROP] = {X, W, Y}, [WM_DGRAD] = {Y, W, X}, [WM_WGRAD] = {Y, X, W}};

static wm_status read_axis(const wm_conv2d_args *x, int axis, wm_axis *to) {
    const int64_t stride = x->stride[axis], padding = x->padding[axis], dilation = x->dilation[axis];
    const int64_t input = x->x.shape[2 + axis], taps = x->w.shape[2 + axis];
    if (stride < 1 || dilation < 1 || padding < 0)
        return WM_INVALID("stride is %s, padding %s and dilation %s: none may be negative, and only padding 0",
                          wm_list(x->stride, 2).text, wm_list(x->padding, 2).text, wm_list(x->dilation, 2).text);
    if (stride > LARGEST_EXTENT || dilation > LARGEST_EXTENT || padding > LARGEST_EXTENT ||
        input + 2 * padding > LARGEST_EXTENT)
        return WM_FAIL(WM_UNSUPPORTED,
                       "x has shape %s, with stride %s, padding %s and dilation %s: no stride, dilation or padded size "
                       "may pass 2^29",
                       wm_list(x->x.shape, 4).text, wm_list(x->stride, 2).text, wm_list(x->padding, 2).text,
                       wm_list(x->dilation, 2).text);
    const int64_t room = input + 2 * padding - (taps - 1) * dilation - 1;
    if (taps < 1 || room < 0)
        return WM_INVALID("w has shape %s: with dilation %s it must fit in x, %s, with padding %s, and have a tap",
                          wm_list(x->w.shape, 4).text, wm_list(x->dilation, 2).text, wm_list(x->x.shape, 4).text,
                          wm_list(x->padding, 2).text);
    *to = (wm_axis){(i32)input, (i32)(room / stride + 1), (i32)taps, (i32)stride, (i32)padding, (i32)dilation};
    return WM_OK;
}

static wm_status read_shapes(const wm_conv2d_args *x, const wm_tensor *result, wm_conv *c) {
    WM_TRY(wm_check_rank("x", &x->x, 4, "[N, C, H, W]"));
    WM_TRY(wm_check_rank("w", &x->w, 4, "[K, C, R, S]"));
    *c = (wm_conv){
        .pass = x->pass, .batch = (i32)x->x.shape[0], .inputs = (i32)x->x.shape[1], .outputs = (i32)x->w.shape[0]};
    WM_TRY(wm_check_shape("w", &x->w, 4, (int64_t[]){c->outputs, c->inputs, x->w.shape[2], x->w.shape[3]},
                          "[K, x's C, R, S]"));
    WM_TRY(read_axis(x, DOWN, &c->axes[DOWN]));
    WM_TRY(read_axis(x, ACROSS, &c->axes[ACROSS]));
    WM_TRY(wm_check_shape("y", &x->y, 4,
                          (int64_t[]){c->batch, c->outputs, c->axes[DOWN].output, c->axes[ACROSS].output},
                          "[N, K, P, Q]"));
    WM_TRY(wm_check_broadcast("c", &x->c, 4, result->shape, 4, "able to broadcast to the result's shape"));
    return wm_check_shape("bias", &x->bias, 1, result->shape + 1, "one value for each channel of the result");
}

/* As NHWC. A tensor of lower rank lacks its first dimensions. */
static wm_view image_of(const wm_tensor *t) {
    int64_t strides[4];
    for (int i = 0; i < 4; i++)
        strides[i] = t->type && wm_size_from_end(t, 4 - i) > 1 ? t->strides[t->rank - 4 + i] : 0;
    wm_view view = {t->data, strides[0], strides[3], strides[1], t->type, false, strides[2]};
    view.is_vector = t->type && wm_is_vector(&view, t->type);
    return view;
}

static wm_array array_of(const wm_tensor *t) {
    return (wm_array){image_of(t), {(i32)t->shape[0], (i32)t->shape[2], (i32)t->shape[3], (i32)t->shape[1]}};
}

static wm_array turned(wm_array x) {
    return (wm_array){wm_turned(x.view), {x.sizes[3], x.sizes[1], x.sizes[2], x.sizes[0]}};
}

/* The GEMM's a and b. */
typedef struct {
    wm_array at[2];
    bool is_padded[2]; /* with zeros, to whole vectors */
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

/* Whether TMA can load a whole step from each tap. At least half of what it loads must be of use. */
static bool suits_im2col(const wm_conv *c, i32 bytes) {
    bool suits = wm_tap_channels(c) * (i64)bytes >= LINE_BYTES / 2;
    for (i32 axis = DOWN; axis <= ACROSS; axis++) {
        const wm_axis x = c->axes[axis];
        const i32 first = wm_corner(c->pass, x), last = wm_last_corner(c->pass, x);
        suits = suits && wm_window_stride(c->pass, x) <= 8 && wm_min(first, last) >= -128 &&
                wm_max(first, last) < 128 && wm_reach(c->pass, x) < 255 && x.input;
    }
    return suits;
}

/* wgmma can only transpose 16-bit types. */
static bool fits_im2col(const operands *x, const wm_conv *c) {
    const i32 bytes = wm_type_bytes(x->at->view.type);
    wm_view unused;
    return (bytes == 2 || (bytes == 4 && (c->pass == PASS_FPROP || x->has_turned_filters))) && !is_odd(x, 0) &&
           !is_odd(x, 1) && has_strides_for_tma(&x->at[0]) && has_strides_for_tma(&x->at[1]) &&
           suits_im2col(c, bytes) &&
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
    step->conv.fits_im2col = fits_im2col(x, c);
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
    p->layout = LAYOUT_BATCH;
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

static wm_status read_split(const wm_conv2d_args *x, const wm_call *call, wm_step *step) {
    wm_problem *p = &step->problem;
    if (x->split_k_mode < 0 || x->split_k_mode > WM_PARALLEL || x->split_k_slices < 0)
        return WM_INVALID("split_k_mode is %d and split_k_slices %" PRId64
                          ": they must be 0, WM_SERIAL or WM_PARALLEL, and not negative",
                          x->split_k_mode, x->split_k_slices);
    if (!x->split_k_mode && x->split_k_slices > 1)
        return WM_INVALID("split_k_slices is %" PRId64 ": more than one needs a split_k_mode", x->split_k_slices);
    if ((x->split_k_mode || x->split_k_slices) && call->options.plan)
        return WM_INVALID("plan is \"%s\": a call that names one cannot also say how to split K", call->options.plan);
    p->terms.schedule = x->split_k_slices == 1         ? WM_DATA_PARALLEL
                        : x->split_k_mode == WM_SERIAL ? SCHEDULE_SERIAL
                        : x->split_k_mode              ? SCHEDULE_PARALLEL
                                                       : WM_ANY_SCHEDULE;
    if (p->terms.schedule > WM_DATA_PARALLEL && call->options.flags & WM_BATCH_INVARIANT)
        return WM_INVALID("split_k_mode is %d: a batch-invariant call cannot cut K", x->split_k_mode);
    p->terms.slices = x->split_k_slices < MOST_STREAMERS ? (i32)x->split_k_slices : MOST_STREAMERS;
    wm_offer_workspace(call, p->terms.schedule == SCHEDULE_PARALLEL, step);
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

/* Copies what is odd; and on Hopper, transposes the TF32 that lies across the depth. Returns whether it has. A
 * batch-invariant call may not choose by its size. */
static bool copy_operands(wm_copies *copies, operands *given, wm_step *step) {
    const wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    const int32_t arch = step->conv.fits_im2col ? 0 : wm_arch_of_copies(copies->call, step);
    if (!arch)
        return false;
    const wm_conv *c = &step->conv.shape, twin = wgrad_as_fprop(c);
    const bool needs_turning = arch == 90 && p->a.type == TYPE_TF32, is_stem = wm_suits_stem(p);
    const bool turns_both = needs_turning && c->pass == PASS_WGRAD && !g->bias.type && suits_im2col(&twin, 4);
    operands x = {{given->at[0], given->at[1]},
                  .has_turned_filters = needs_turning && c->pass == PASS_DGRAD && suits_im2col(c, 4)};
    if (turns_both)
        x.at[0] = turned(given->at[1]);
    if (turns_both || x.has_turned_filters)
        x.at[1] = turned(given->at[!turns_both]);
    x.is_padded[0] = turns_both || (is_odd(given, 0) && !(is_stem && c->pass == PASS_FPROP));
    x.is_padded[1] = turns_both || x.has_turned_filters || (is_odd(given, 1) && !is_stem);
    const double bytes = x.is_padded[0] * wm_bytes_of_copy(&x.at[0]) + x.is_padded[1] * wm_bytes_of_copy(&x.at[1]);
    const bool it_pays =
        p->terms.batch_invariant ||
        wm_pays_to_copy_operands(p, is_odd(given, 0), is_odd(given, 1), turns_both || x.has_turned_filters, bytes);
    if (bytes == 0 || !wm_takes_copies(copies->call, bytes, it_pays))
        return false;
    for (int i = 0; i < 2; i++)
        x.at[i].view = x.is_padded[i] ? wm_copy_of(copies, &x.at[i]) : x.at[i].view;
    if (turns_both) {
        step->conv.shape = twin;
        g->d = wm_turned(g->d);
        g->c = wm_turned(g->c);
    }
    *given = x;
    return true;
}

static wm_status repack(const wm_conv2d_args *x, operands *given, const wm_tensor *d, wm_call *call, wm_step *step) {
    wm_copies copies;
    wm_start_copies(call, &copies);
    if (copy_operands(&copies, given, step)) {
        WM_TRY(describe_problem(given, step));
        WM_TRY(wm_close_gemm(call, 0, x->flags & WM_TF32, step));
    }
    if (x->pass != WM_WGRAD && !step->problem.aligned_results && !wm_suits_stem(&step->problem))
        wm_copy_results(&copies, array_of(d).sizes, step);
    wm_add_copies(&copies);
    return WM_OK;
}

wm_status wm_lower_conv2d(const void *args, wm_call *call) {
    wm_conv2d_args ours, *x = &ours;
    WM_TRY(WM_READ_ARGS(wm_conv2d_args, args, flags, x));
    WM_TRY(wm_check_flags("args", x->flags, WM_TF32));
    if (x->pass < WM_FPROP || x->pass > WM_WGRAD)
        return WM_INVALID("pass is %d: it must be WM_FPROP, WM_DGRAD or WM_WGRAD", x->pass);
    const wm_tensor *const all[] = {&x->x, &x->w, &x->y};
    const int *roles = ROLES[x->pass];
    const wm_tensor *a = all[roles[0]], *b = all[roles[1]], *d = all[roles[2]];
    const unsigned results = wm_result_types_for(a->type);
    const wm_argument tensors[] = {
        {NAMES[roles[0]], a, OPERAND_TYPES & ~(unsigned)FP8_TYPES, false, NULL},
        {NAMES[roles[1]], b, wm_b_types_for(a->type), false, NULL},
        {NAMES[roles[2]], d, results, true, &x->c},
        {"c", &x->c, results | OPTIONAL, false, NULL},
        {"bias", &x->bias, results | OPTIONAL, false, NULL},
    };
    wm_step *step = wm_add_gemm(call, 0);
    wm_gemm_params *g = &step->params.gemm;
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(read_shapes(x, d, &step->conv.shape));
    WM_TRY(wm_read_formula(x->alpha, x->beta, x->slope, x->activation, x->c.type, g));
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    operands given = {.at = {array_of(a), array_of(b)}};
    g->d = image_of(d);
    g->c = image_of(&x->c);
    g->bias = wm_view_of(&x->bias);
    WM_TRY(describe_problem(&given, step));
    WM_TRY(read_split(x, call, step));
    WM_TRY(wm_close_gemm(call, 0, x->flags & WM_TF32, step));
    return repack(x, &given, d, call, step);
}
