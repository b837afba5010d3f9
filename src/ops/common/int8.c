#include "ops/common/int8.h"

#include "families/table.h"

wm_quantize_params wm_add_int8_rows(wm_call *call, wm_quantize_params p, wm_format *format) {
    *format = wm_formats[FORMAT_INT8_CHANNEL];
    format->scale_type = TYPE_FP32;
    p.block_rows = 1;
    p.block_cols = wm_max(1, p.cols);
    p.data = wm_take_values(call, *format, p.groups, p.rows, p.cols);
    p.scale = wm_take_row_scales(call, p.groups, p.rows);
    wm_add_step(call, &wm_quantize_family, &p, sizeof p)->is_idle = !p.groups || !p.rows || !p.cols;
    return p;
}
