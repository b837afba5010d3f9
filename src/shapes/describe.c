#include "shapes/describe.h"

#include "ops/common/operations.h"

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* On the device of `t`. */
static wm_tensor strided(wm_tensor t, int32_t type, int rank, const int64_t *shape, const int64_t *strides) {
    t.type = type == TYPE_TF32 ? WM_FP32 : type;
    for (t.rank = 0; t.rank < rank; t.rank++) {
        t.shape[t.rank] = shape[t.rank];
        t.strides[t.rank] = strides[t.rank];
    }
    return t;
}

/* `groups` of 0 gives a plain matrix. A size that overflows gives a stride that the library refuses. */
static wm_tensor matrix(wm_tensor t, int32_t type, int64_t groups, int64_t rows, int64_t cols, bool is_column_major) {
    const int64_t unit = 16 / wm_type_bytes(type), pitch = divide_up(is_column_major ? rows : cols, unit) * unit;
    const int64_t shape[] = {groups, rows, cols};
    const int64_t strides[] = {pitch * (is_column_major ? cols : rows), is_column_major ? 1 : pitch,
                               is_column_major ? pitch : 1};
    return strided(t, type, groups ? 3 : 2, shape + !groups, strides + !groups);
}

static wm_tensor vector(wm_tensor t, int32_t type, int64_t size) { return strided(t, type, 1, &size, (int64_t[]){1}); }

wm_tensor wm_contiguous(wm_tensor t, int32_t type, int rank, const int64_t *shape) {
    t.type = type;
    t.rank = rank;
    for (int i = rank - 1; i >= 0; i--) {
        t.shape[i] = shape[i];
        if (__builtin_mul_overflow(i == rank - 1 ? 1 : t.strides[i + 1], i == rank - 1 ? 1 : shape[i + 1],
                                   &t.strides[i]))
            t.strides[i] = -1; /* which the library refuses */
    }
    return t;
}

wm_tensor wm_describe_scales(wm_tensor data, wm_format f) {
    if (!wm_is_fp8(data.type) && data.type != WM_INT8)
        return (wm_tensor){0};
    data.shape[data.rank - 2] = (data.shape[data.rank - 2] + f.block_rows - 1) / f.block_rows;
    data.shape[data.rank - 1] = (data.shape[data.rank - 1] + f.block_depth - 1) / f.block_depth;
    return wm_contiguous(data, f.scale_type, data.rank, data.shape);
}

/* Channels-last. Sizes that overflow give strides that the library refuses. */
static wm_tensor images(wm_tensor t, int32_t type, int64_t count, int64_t channels, const int64_t *size) {
    const double span = (double)channels * (double)size[DOWN] * (double)size[ACROSS];
    const int64_t shape[] = {count, channels, size[DOWN], size[ACROSS]}, scan = channels * size[ACROSS];
    return strided(t, type, 4, shape, (int64_t[]){span < 0x1p62 ? scan * size[DOWN] : -1, 1, scan, channels});
}

static void describe_convolution(const wm_shape *shape, int64_t batch, wm_tensor place, wm_tensor *at) {
    const wm_conv_shape *c = &shape->conv;
    int64_t output[2];
    for (int axis = DOWN; axis <= ACROSS; axis++) {
        const int64_t room = c->size[axis] + 2 * c->padding[axis] - (c->taps[axis] - 1) * c->dilation[axis] - 1;
        output[axis] = room >= 0 && room < INT32_MAX && c->stride[axis] ? room / c->stride[axis] + 1 : 0;
    }
    const int32_t types[] = {[A] = shape->a_type, [B] = shape->b_type, [D] = shape->d_type};
    const wm_conv_slots slots = wm_conv_slots_of(c->pass);
    at[slots.x] = images(place, types[slots.x], batch, c->channels, c->size);
    at[slots.w] = images(place, types[slots.w], shape->k, c->channels, c->taps);
    at[slots.y] = images(place, types[slots.y], batch, shape->k, output);
    if (shape->accumulates)
        at[C] = at[D];
    if (shape->has_bias)
        at[BIAS] = vector(place, at[D].type, at[D].shape[1]);
}

wm_operands wm_describe_operands(const wm_shape *shape, int64_t m, int32_t device, int32_t device_index) {
    const wm_tensor place = {.device = device, .device_index = device_index};
    const bool is_batch = shape->layout == WM_DENSE && shape->groups > 1, groups_k = shape->layout == WM_K_OFFSETS;
    const bool is_whole_batch = is_batch && shape->kind == GEMM;
    const int64_t a_groups = shape->layout == WM_MASKED || is_whole_batch ? shape->groups : 0;
    const int64_t b_groups = (shape->layout != WM_DENSE && !groups_k) || is_whole_batch ? shape->groups : 0;
    const int64_t d_groups = is_batch || wm_stacks_outputs(shape->layout) ? shape->groups : 0,
                  blocks = divide_up(shape->k, wm_scales_of_a(shape).block_depth);
    wm_operands x = {.alpha = shape->has_alpha ? 0.5 : 1, .beta = shape->accumulates, .workspace_bytes = INT64_MAX};
    if (shape->layer || shape->kind == CONV2D) {
        (shape->layer ? shape->layer->describe : describe_convolution)(shape, m, place, x.at);
        return x;
    }
    x.at[A] = matrix(place, shape->a_type, a_groups, m, shape->k, shape->order & 2);
    x.at[B] = shape->kind == FP8_GEMM || shape->kind == PRENORM_GEMM
                  ? matrix(place, shape->b_type, b_groups, shape->n, shape->k, false)
                  : matrix(place, shape->b_type, b_groups, shape->k, shape->n, shape->order & 1);
    x.at[D] = matrix(place, shape->d_type, d_groups, m, shape->n, false);
    if (shape->kind == FP8_GEMM) {
        if (wm_is_fp8(shape->a_type))
            x.at[A_SCALE] = matrix(place, WM_FP32, a_groups, m, blocks, true);
        x.at[B_SCALE] = shape->b_format_text
                            ? wm_describe_scales(x.at[B], shape->b_format)
                            : matrix(place, WM_FP32, b_groups, divide_up(shape->n, shape->b_scale_rows), blocks,
                                     shape->b_scale_rows == 1);
    } else if (wm_has_int8_scales(shape)) {
        const wm_format f = shape->b_format;
        x.at[A_SCALE] = wm_describe_scales(x.at[A], wm_scales_of_a(shape));
        x.at[B_SCALE] = wm_describe_scales(x.at[B], (wm_format){.block_rows = WHOLE, f.block_rows, f.scale_type});
    } else if (shape->kind == GEMM && wm_is_fp8(shape->a_type)) {
        x.at[A_SCALE] = x.at[B_SCALE] = vector(place, WM_FP32, 1);
    }
    if (shape->accumulates)
        x.at[C] = x.at[D];
    if (shape->has_bias)
        x.at[BIAS] = b_groups ? matrix(place, shape->d_type, 0, b_groups, shape->n, false)
                              : vector(place, x.at[D].type, shape->n);
    if (shape->kind == PRENORM_GEMM)
        x.at[SQUARES] = d_groups ? matrix(place, WM_FP32, 0, d_groups, m, false) : vector(place, WM_FP32, m);
    if (shape->layout != WM_DENSE)
        x.at[INDEX] = vector(place, shape->index_type,
                             shape->layout == WM_CONTIGUOUS ? m : shape->groups + wm_has_offsets(shape->layout));
    if (shape->kind == GROUPED_GEMM)
        x.at[TABLE] = matrix(place, WM_INT64, 0, shape->groups, TABLE_WORDS, false);
    return x;
}

wm_status wm_lower_shape(const wm_shape *shape, const wm_operands *x, const wm_options *options, wm_aim aim,
                         wm_call *call) {
    static const double USUAL_SLOPE = 0.01;
    const wm_tensor *t = x->at;
    const uint32_t rounds = shape->a_type == TYPE_TF32 ? WM_TF32 : 0;
    if (shape->layer)
        return shape->layer->lower(shape, x, options, aim, call);
    if (shape->kind == FP8_GEMM) {
        const wm_fp8_gemm_args args = {sizeof args,
                                       shape->layout,
                                       t[A],
                                       t[A_SCALE],
                                       t[B],
                                       t[B_SCALE],
                                       t[D],
                                       t[C],
                                       t[BIAS],
                                       t[INDEX],
                                       .status = t[STATUS],
                                       .b_scale_rows = shape->b_format_text ? 0 : shape->b_scale_rows,
                                       .expected_m = shape->expected_m,
                                       .workspace = x->workspace,
                                       x->workspace_bytes};
        return wm_lower(wm_lower_fp8_gemm, &args, options, aim, call);
    }
    if (shape->kind == PRENORM_GEMM) {
        const wm_prenorm_gemm_args args = {sizeof args, 0, t[A], t[B], t[D], t[SQUARES]};
        return wm_lower(wm_lower_prenorm_gemm, &args, options, aim, call);
    }
    if (shape->kind == CONV2D) {
        const wm_conv_shape *c = &shape->conv;
        const wm_conv_slots slots = wm_conv_slots_of(c->pass);
        const wm_conv2d_args args = {sizeof args,
                                     c->pass,
                                     t[slots.x],
                                     t[slots.w],
                                     t[slots.y],
                                     t[C],
                                     t[BIAS],
                                     {c->stride[0], c->stride[1]},
                                     {c->padding[0], c->padding[1]},
                                     {c->dilation[0], c->dilation[1]},
                                     &x->alpha,
                                     &x->beta,
                                     USUAL_SLOPE,
                                     shape->activation,
                                     c->split_k_mode,
                                     c->split_k_slices,
                                     x->workspace,
                                     x->workspace_bytes,
                                     rounds};
        return wm_lower(wm_lower_conv2d, &args, options, aim, call);
    }
    if (shape->kind == GROUPED_GEMM) {
        const uint32_t flags =
            rounds | (shape->order & 2 ? WM_A_IS_COLUMN_MAJOR : 0) | (shape->order & 1 ? WM_B_IS_COLUMN_MAJOR : 0);
        const int64_t rows = shape->expected_m ? shape->expected_m : divide_up(t[A].shape[0], shape->groups);
        wm_grouped_gemm_args args = {sizeof args,
                                     flags,
                                     t[TABLE],
                                     t[A].type,
                                     t[B].type,
                                     t[C].type,
                                     t[D].type,
                                     rows,
                                     shape->n,
                                     shape->k,
                                     .status = t[STATUS],
                                     .alpha = &x->alpha,
                                     .beta = &x->beta,
                                     .slope = USUAL_SLOPE,
                                     .activation = shape->activation};
        if (x->lists) {
            args.table.type = WM_NONE;
            args.count = t[TABLE].shape[0];
            args.a = x->lists;
            args.b = x->lists + args.count;
            args.c = t[C].type ? x->lists + 2 * args.count : NULL;
            args.d = x->lists + 3 * args.count;
            args.workspace = x->workspace;
            args.workspace_bytes = x->workspace_bytes;
        }
        return wm_lower(wm_lower_grouped_gemm, &args, options, aim, call);
    }
    const wm_gemm_args args = {sizeof args,
                               shape->layout,
                               t[A],
                               t[B],
                               t[D],
                               t[C],
                               t[BIAS],
                               t[A_SCALE],
                               t[B_SCALE],
                               t[INDEX],
                               .status = t[STATUS],
                               &x->alpha,
                               &x->beta,
                               USUAL_SLOPE,
                               shape->activation,
                               shape->schedule,
                               shape->expected_m,
                               x->workspace,
                               x->workspace_bytes,
                               rounds};
    return wm_lower(wm_lower_gemm, &args, options, aim, call);
}

wm_status wm_lower_for_gpu(const wm_shape *shape, int64_t m, wm_aim aim, wm_call *call) {
    const wm_operands x = wm_describe_operands(shape, m, WM_CUDA, 0);
    return wm_lower_shape(shape, &x, &shape->options, aim, call);
}
