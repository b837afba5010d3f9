#include "ops/route/check.h"

#include <inttypes.h>

static wm_status read_sizes(const wm_route_args *x, int64_t top_k, wm_route_params *p) {
    const i32 experts = wm_size_from_end(&x->logits, 1);
    const int64_t groups = x->groups ? x->groups : 1, top_groups = x->top_groups ? x->top_groups : 1;
    if (experts > MOST_ROUTED_EXPERTS)
        return WM_FAIL(WM_UNSUPPORTED, "logits has %d experts: it may have at most %d", experts, MOST_ROUTED_EXPERTS);
    if (groups < 1 || experts % groups)
        return WM_INVALID("groups is %" PRId64 ": it must divide the %d experts", groups, experts);
    if (top_groups < 1 || top_groups > groups)
        return WM_INVALID("top_groups is %" PRId64 ": it must be from 1 to groups, %" PRId64, top_groups, groups);
    const i32 allowed = (i32)(experts / groups * top_groups);
    if (top_k < 1 || top_k > allowed)
        return WM_INVALID("top_k is %" PRId64 ": it must be from 1 to the %d experts that may be chosen", top_k,
                          allowed);
    if (top_groups < groups && groups > MOST_EXPERT_GROUPS)
        return WM_FAIL(WM_UNSUPPORTED, "groups is %" PRId64 ": it may be at most %d", groups, MOST_EXPERT_GROUPS);
    p->top_k = (i32)top_k;
    p->groups = top_groups < groups ? (i32)groups : 1;
    p->top_groups = top_groups < groups ? (i32)top_groups : 1;
    p->group_size = experts / p->groups;
    p->spec.group_lanes = 32 / wm_power_of_two_for(p->groups, 1);
    p->spec.lane_keys = wm_power_of_two_for(wm_ceil_div(p->group_size, p->spec.group_lanes), 1);
    p->spec.is_full = experts == 32 * p->spec.lane_keys && p->logits.is_vector && (!p->bias.type || p->bias.is_vector);
    return WM_OK;
}

wm_status wm_check_route(const wm_route_args *x, const char *bias_name, int64_t top_k, wm_route_params *p) {
    WM_TRY(wm_check_rank("logits", &x->logits, 2, "[T, E]"));
    WM_TRY(wm_check_shape(bias_name, &x->bias, 1, &x->logits.shape[1], "[E]"));
    const double factor = x->factor ? *x->factor : 1;
    if (!isfinite((float)factor))
        return WM_INVALID("factor is %g: it must be finite in FP32", factor);
    *p = (wm_route_params){.logits = wm_view_of(&x->logits),
                           .bias = wm_view_of(&x->bias),
                           .spec = {.logits_type = x->logits.type,
                                    .bias_type = x->bias.type,
                                    .is_sigmoid = (x->flags & WM_SIGMOID_SCORES) != 0,
                                    .renormalizes = (x->flags & WM_RENORMALIZE) != 0},
                           .tokens = (i32)x->logits.shape[0],
                           .factor = (float)factor};
    return read_sizes(x, top_k, p);
}
