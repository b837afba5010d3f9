/* wm_route. */
#include "families/table.h"
#include "ops/common/operations.h"
#include "ops/route/check.h"

wm_status wm_lower_route(const void *args, wm_call *call) {
    wm_route_args x;
    WM_TRY(WM_READ_ARGS(wm_route_args, args, top_groups, &x));
    WM_TRY(wm_check_flags("args", x.flags, WM_SIGMOID_SCORES | WM_RENORMALIZE));
    const wm_argument tensors[] = {{"logits", &x.logits, WIDE_TYPES, false, NULL},
                                   {"bias", &x.bias, WIDE_TYPES | OPTIONAL, false, NULL},
                                   {"weights", &x.weights, WM_TYPE_BIT(WM_FP32), true, NULL},
                                   {"ids", &x.ids, WM_TYPE_BIT(WM_INT32), true, NULL}};
    WM_TRY(wm_read_tensors(tensors, WM_COUNT(tensors), call));
    WM_TRY(wm_check_rank("logits", &x.logits, 2, "[T, E]"));
    const int64_t shape[] = {x.logits.shape[0], wm_size_from_end(&x.weights, 1)};
    WM_TRY(wm_check_shape("weights", &x.weights, 2, shape, "[T, top_k]"));
    WM_TRY(wm_check_shape("ids", &x.ids, 2, shape, "[T, top_k]"));
    wm_route_params p;
    WM_TRY(wm_check_route(&x, "bias", shape[1], &p));
    p.weights = wm_view_of(&x.weights);
    p.ids = wm_view_of(&x.ids);
    WM_TRY(wm_check_memory(tensors, WM_COUNT(tensors), call));
    wm_add_step(call, &wm_route_family, &p, sizeof p)->is_idle = !p.tokens;
    return WM_OK;
}
