/* wm_moe: routes the tokens if it is given logits, and then takes one of two ways. */
#include "ops/moe/steps.h"

static wm_view take_slots(const wm_layer_steps *l, i32 type) {
    return (wm_view){wm_take_scratch(l->call, (int64_t)l->layer.rows * 4), 0, l->layer.top_k, 1, type, false, 0};
}

static void add_choices(wm_layer_steps *l) {
    wm_layer *c = &l->layer;
    const wm_moe_args *x = &c->x;
    l->slots = (wm_slots){wm_view_of(&x->topk_ids),
                          wm_view_of(&x->expert_map),
                          wm_view_of(&x->topk_weights),
                          x->status.type ? x->status.data : NULL,
                          take_slots(l, TYPE_INT32).data,
                          (i32)x->x.shape[0],
                          c->top_k,
                          c->all_experts,
                          c->experts};
    if (!x->logits.type)
        return;
    l->slots.ids = c->route.ids = take_slots(l, TYPE_INT32);
    l->slots.weights = c->route.weights = take_slots(l, TYPE_FP32);
}

/* Callers size their workspace for their most tokens, so it must not shrink where the routed GEMMs give way. */
static void keep_room_for_few(const wm_layer_steps *l, int64_t bytes_before) {
    const wm_layer *c = &l->layer;
    const int64_t row_bytes = 2 * (int64_t)c->inner + (int64_t)c->hidden * wm_type_bytes(l->sum_type);
    const int64_t needed = bytes_before + 512 + wm_min(c->rows, MOST_ROUTED_SLOTS) * row_bytes;
    if (l->is_on_hopper && !c->is_masked && l->call->scratch_bytes < needed)
        l->call->scratch_bytes = needed;
}

wm_status wm_lower_moe(const void *args, wm_call *call) {
    wm_layer_steps l = {.call = call};
    const wm_moe_args *x = &l.layer.x;
    int32_t arch;
    WM_TRY(wm_check_moe(args, call, &l.layer));
    call->places = 2;
    WM_TRY(wm_read_plan(call->options.plan, call));
    WM_TRY(wm_arch_of_call(call, &arch));
    l.is_on_gpu = arch != 0;
    l.is_on_hopper = arch == 90;
    /* FP16 lacks the range for these, and BF16 would cost a layer that is all in FP16 its precision. */
    l.sum_type = x->x.type == WM_FP16 && wm_product_type(&l.layer) == WM_FP16 ? TYPE_FP32 : TYPE_BF16;
    if (!l.layer.is_masked)
        add_choices(&l);
    const int64_t bytes_before = call->scratch_bytes;
    WM_TRY(wm_has_few_tokens(&l) ? wm_add_routed_steps(&l) : wm_add_dispatched_steps(&l));
    keep_room_for_few(&l, bytes_before);
    for (i32 i = 0; i < call->count; i++)
        call->steps[i].is_idle |= !l.layer.hidden || !wm_size_from_end(&x->x, 2);
    return WM_OK;
}
