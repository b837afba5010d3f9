#include "ops/common/scales.h"

#include <string.h>

#define EACH_FORMAT(f, set)                                                                                            \
    for (const wm_format *(f) = wm_formats; (f) < wm_formats + FORMAT_COUNT; (f)++)                                    \
        if (wm_is_among(*(f), set))

unsigned wm_types_of(u64 formats) {
    unsigned types = 0;
    EACH_FORMAT (f, formats)
        types |= WM_TYPE_BIT(f->type);
    return types;
}

unsigned wm_scale_types_for(int32_t type, bool of_a) {
    return wm_is_fp8(type) ? SCALE_TYPES : type != WM_INT8 ? OPTIONAL : of_a ? WM_TYPE_BIT(WM_FP32) : WIDE_TYPES;
}

wm_format wm_quantized_for(wm_format b) {
    wm_format a = wm_formats[__builtin_ctzll(wm_block_formats(1, wm_scale_depth(b)))];
    a.scale_type = TYPE_FP32;
    return a;
}

/* Exponents come only in blocks. */
static bool may_scale(const wm_format *f, const wm_tensor *data, const wm_tensor *scale) {
    return f->type == data->type && (f->block_depth != WHOLE || WM_TYPE_BIT(scale->type) & WIDE_TYPES);
}

static wm_tensor shaped_for(const wm_tensor *data, bool is_transposed, wm_format format, i32 scale_type) {
    wm_tensor scale = *data;
    int64_t *rows = &scale.shape[scale.rank - 2 + is_transposed], *cols = &scale.shape[scale.rank - 1 - is_transposed];
    format.scale_type = scale_type;
    *rows = format.block_rows == WHOLE ? 1 : wm_ceil_div((i32)*rows, format.block_rows);
    *cols = wm_scale_cols(format, (i32)*cols);
    return scale;
}

wm_status wm_read_format(const char *scale_name, const wm_tensor *data, const wm_tensor *scale, bool is_transposed,
                         u64 formats, wm_format *format) {
    *format = wm_plain_format(data->type);
    if (!scale->type)
        return WM_OK;
    EACH_FORMAT (f, formats) {
        *format = f->number == FORMAT_INT8_TENSOR ? wm_formats[FORMAT_INT8_CHANNEL] : *f;
        format->scale_type = scale->type;
        if (may_scale(f, data, scale) && scale->rank == data->rank &&
            !memcmp(scale->shape, shaped_for(data, is_transposed, *f, scale->type).shape,
                    (size_t)scale->rank * sizeof *scale->shape))
            return WM_OK;
    }
    const char *joint = "it must be";
    wm_set_error("%s has shape %s:", scale_name, wm_list(scale->shape, scale->rank).text);
    EACH_FORMAT (f, formats) {
        if (!may_scale(f, data, scale))
            continue;
        wm_set_error("%s %s %s", wm_last_error(), joint,
                     wm_list(shaped_for(data, is_transposed, *f, scale->type).shape, data->rank).text);
        if (f->block_depth == WHOLE)
            wm_set_error("%s by %s", wm_last_error(), f->block_rows == 1 ? "row" : "tensor");
        else
            wm_set_error("%s for blocks of %d x %d", wm_last_error(), f->block_rows, f->block_depth);
        joint = "or";
    }
    if (*joint == 'i')
        wm_set_error("%s no such blocks are offered for %s", wm_last_error(), wm_type_name(data->type));
    else if (scale->type == WM_INT32)
        wm_set_error("%s, with four in each word", wm_last_error());
    return WM_INVALID_ARGUMENT;
}

static wm_format in_blocks(wm_format format, i32 rows, i32 depth) {
    EACH_FORMAT (f, wm_block_formats(rows, depth))
        if (f->type == format.type)
            format = (wm_format){f->number, f->type, f->bits, rows, depth, format.scale_type};
    return format;
}

wm_status wm_read_weight_format(const char *scale_name, const wm_tensor *b, const wm_tensor *scale, u64 formats,
                                wm_format *format) {
    WM_TRY(wm_read_format(scale_name, b, scale, false, formats, format));
    if (format->block_rows == WHOLE)
        *format = in_blocks(*format, SCALE_BLOCK, SCALE_BLOCK);
    return WM_OK;
}

wm_status wm_read_activation_format(const char *scale_name, const wm_tensor *a, const wm_tensor *scale, wm_format b,
                                    wm_format *format) {
    const i32 depth = wm_scale_depth(b);
    if (a->type == WM_E5M2 && depth < SCALE_BLOCK)
        return WM_FAIL(WM_UNSUPPORTED, "the activations are E5M2: beside blocks that are %d deep, they must be E4M3",
                       depth);
    WM_TRY(
        wm_read_format(scale_name, a, scale, false, wm_block_formats(1, depth) | wm_block_formats(0, WHOLE), format));
    if (format->block_depth == WHOLE)
        *format = in_blocks(*format, 1, depth);
    return WM_OK;
}

wm_status wm_read_static_scale(const char *name, const wm_tensor *scale, bool applies, const float **value) {
    *value = scale->type ? scale->data : NULL;
    for (int i = 0; scale->type && i < scale->rank; i++)
        if (scale->shape[i] != 1)
            return WM_INVALID("%s has shape %s: it must hold one value", name, wm_list(scale->shape, scale->rank).text);
    return scale->type && !applies
               ? WM_INVALID("%s is given: it must be left out, as the call does not quantise that", name)
               : WM_OK;
}

wm_view wm_take_values(wm_call *call, wm_format format, i32 matrices, i32 rows, i32 cols) {
    const i64 pitch = wm_round_up(cols, 16), each = rows * pitch;
    void *data = wm_take_scratch(call, matrices * each * format.bits / 8);
    return (wm_view){data, matrices > 1 ? each : 0, pitch, 1, format.type, true, 0};
}

wm_view wm_take_row_scales(wm_call *call, i32 matrices, i32 rows) {
    return (wm_view){
        wm_take_scratch(call, (i64)matrices * rows * 4), matrices > 1 ? rows : 0, 1, 0, TYPE_FP32, false, 0};
}

wm_view wm_take_scales(wm_call *call, wm_format format, i32 matrices, i32 rows, i32 cols) {
    if (!wm_has_blocks(format))
        return (wm_view){0};
    const i64 column = wm_round_up(rows, 4), scales = column * wm_scale_cols(format, cols);
    return (wm_view){
        wm_take_scratch(call, matrices * scales * 4), matrices > 1 ? scales : 0, 1, column, TYPE_FP32, false, 0};
}
