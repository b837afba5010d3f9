/* wm_conv2d. kernels/shared/conv.h says which GEMM each pass is. */
#include <inttypes.h>

#include "ops/common/gemm_step.h"
#include "ops/conv2d/operands.h"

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
    p->layout = LAYOUT_BATCH;
    wm_offer_workspace(call, p->terms.schedule == SCHEDULE_PARALLEL, step);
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
    g->c = image_of(&x->c);
    g->bias = wm_view_of(&x->bias);
    WM_TRY(read_split(x, call, step));
    return wm_close_conv(call, (wm_array[]){array_of(a), array_of(b), array_of(d)}, x->flags & WM_TF32, step);
}
