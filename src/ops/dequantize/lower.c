/* wm_dequantize. */
#include "ops/common/dequantize.h"
#include "ops/common/operations.h"
#include "ops/common/packed.h"
#include "ops/common/scales.h"

wm_status wm_lower_dequantize(const void *args, wm_call *call) {
    wm_dequantize_args x;
    WM_TRY(WM_READ_ARGS(wm_dequantize_args, args, w_packing, &x));
    WM_TRY(wm_check_flags("args", x.flags, 0));
    const wm_argument tensors[] = {{"w", &x.w, x.w_packing ? WM_TYPE_BIT(WM_UINT8) : BYTE_TYPES, false, NULL},
                                   {"w_scale", &x.w_scale, x.w_packing ? OPTIONAL : SCALE_TYPES, false, NULL},
                                   {"out", &x.out, HALF_TYPES, true, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    wm_packed w = {.strips = x.w, .headings = x.w_scale};
    if (x.w_packing) {
        WM_TRY(wm_read_packed("w", &x.w, x.w_packing, &w));
    } else {
        WM_TRY(wm_check_matrices("w", &x.w));
        WM_TRY(wm_read_weight_format("w_scale", &x.w, &x.w_scale, wm_block_formats(0, 0), &w.format));
    }
    WM_TRY(wm_check_shape("out", &x.out, w.strips.rank, w.strips.shape, "the shape of w's values"));
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    wm_add_dequantizer(call, &w.strips, &w.headings, w.format, 0, wm_size_from_end(&x.out, 3), wm_view_of(&x.out));
    return WM_OK;
}
