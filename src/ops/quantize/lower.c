/* wm_quantize and wm_convert_scales. */
#include <inttypes.h>

#include "families/table.h"
#include "ops/common/check.h"
#include "ops/common/operations.h"
#include "shared/quantize.h"

/* That `tensor` is as many matrices as `like`, each `rows` by `cols`. */
static wm_status check_like(const char *name, const wm_tensor *tensor, const wm_tensor *like, i32 rows, i32 cols,
                            const char *rule) {
    const int64_t shape[] = {wm_size_from_end(like, 3), rows, cols};
    return wm_check_shape(name, tensor, like->rank, shape + 3 - like->rank, rule);
}

wm_status wm_lower_quantize(const void *args, wm_call *call) {
    wm_quantize_args x;
    WM_TRY(WM_READ_ARGS(wm_quantize_args, args, block_cols, &x));
    WM_TRY(wm_check_flags("args", x.flags, WM_POWER_OF_TWO_SCALES));
    const wm_argument tensors[] = {{"x", &x.x, x.x_scale.type ? FP8_TYPES : WIDE_TYPES, false, NULL},
                                   {"x_scale", &x.x_scale, WIDE_TYPES | OPTIONAL, false, NULL},
                                   {"data", &x.data, BYTE_TYPES, true, NULL},
                                   {"scale", &x.scale, WM_TYPE_BIT(WM_FP32), true, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_matrices("x", &x.x));
    if (x.block_rows < 1 || x.block_cols < 1 || x.block_rows > LARGEST_DIMENSION || x.block_cols > LARGEST_DIMENSION)
        return WM_INVALID("block is %" PRId64 " x %" PRId64 ": both sizes must be from 1 to %d", x.block_rows,
                          x.block_cols, LARGEST_DIMENSION);
    if (!(x.least_maximum >= 0) || !isfinite((float)x.least_maximum))
        return WM_INVALID("least_maximum is %g: it must be zero or more, and finite in FP32", x.least_maximum);
    wm_quantize_params p = {.groups = wm_size_from_end(&x.x, 3),
                            .rows = wm_size_from_end(&x.x, 2),
                            .cols = wm_size_from_end(&x.x, 1),
                            .block_rows = (i32)x.block_rows,
                            .block_cols = (i32)x.block_cols,
                            .power_of_two = (x.flags & WM_POWER_OF_TWO_SCALES) != 0,
                            .least_peak = (float)x.least_maximum};
    WM_TRY(check_like("data", &x.data, &x.x, p.rows, p.cols, "x's shape"));
    WM_TRY(check_like("scale", &x.scale, &x.x, wm_ceil_div(p.rows, p.block_rows), wm_ceil_div(p.cols, p.block_cols),
                      "one value for each block of x"));
    WM_TRY(wm_check_shape("x_scale", &x.x_scale, x.scale.rank, x.scale.shape, "one value for each block of x"));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    p.x = wm_view_of(&x.x);
    p.x_scale = wm_view_of(&x.x_scale);
    p.data = wm_view_of(&x.data);
    p.scale = wm_view_of(&x.scale);
    wm_add_step(call, &wm_quantize_family, &p, sizeof p)->is_idle = !p.groups || !p.rows || !p.cols;
    return WM_OK;
}

wm_status wm_lower_convert_scales(const void *args, wm_call *call) {
    wm_convert_scales_args x;
    WM_TRY(WM_READ_ARGS(wm_convert_scales_args, args, status, &x));
    WM_TRY(wm_check_flags("args", x.flags, 0));
    const wm_argument tensors[] = {{"from", &x.from, SCALE_TYPES, false, NULL},
                                   {"to", &x.to, WM_TYPE_BIT(WM_FP32) | WM_TYPE_BIT(WM_INT32), true, NULL},
                                   {"status", &x.status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_matrices("from", &x.from));
    WM_TRY(wm_check_matrices("to", &x.to));
    const bool packs = x.from.type != WM_INT32 && x.to.type == WM_INT32,
               unpacks = x.from.type == WM_INT32 && x.to.type == WM_FP32;
    wm_convert_params p = {.status = x.status.type ? x.status.data : NULL,
                           .groups = wm_size_from_end(&x.from, 3),
                           .rows = wm_size_from_end(&x.from, 2),
                           .blocks = wm_size_from_end(unpacks ? &x.to : &x.from, 1),
                           .cols = wm_size_from_end(&x.to, 1)};
    if (unpacks)
        WM_TRY(check_like("from", &x.from, &x.to, wm_size_from_end(&x.to, 2), wm_ceil_div(p.blocks, 4),
                          "a word for every four scales of to"));
    else
        WM_TRY(check_like("to", &x.to, &x.from, p.rows, packs ? wm_ceil_div(p.blocks, 4) : p.blocks,
                          packs ? "a word for every four scales of from" : "from's shape"));
    WM_TRY(wm_check_status_word(&x.status));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    p.from = wm_view_of(&x.from);
    p.to = wm_view_of(&x.to);
    wm_add_step(call, &wm_convert_scales_family, &p, sizeof p)->is_idle = !p.groups || !p.rows || !p.cols;
    return WM_OK;
}
