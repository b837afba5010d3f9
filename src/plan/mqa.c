#include "plan/mqa.h"

#include "plan/family.h"

static i32 power_of_two_for(i32 size, i32 least) {
    while (least < size)
        least *= 2;
    return least;
}

wm_plan wm_plan_mqa(const wm_mqa_params *p, const wm_device *device) {
    enum { MOST_OWN_QUERIES = 4, MOST_CONSUMERS = 3 };
    const bool is_paged = p->pages.type, has_wgmma = device->arch == 90;
    /* mma needs more registers than wgmma, so it takes half as many columns, or else has the SM to itself. */
    const i32 heads = power_of_two_for(p->heads, 16), cols = MQA_MOST_HEADS >> !has_wgmma;
    const i32 most_own = wm_min(MOST_OWN_QUERIES, wm_max(1, cols / heads));
    /* Without pages, the kernel does not depend on the number of queries. */
    const i32 own = is_paged ? power_of_two_for(wm_min(p->queries, most_own), 1) : most_own;
    const i32 wanted = is_paged ? wm_max(1, wm_ceil_div(p->queries, own)) : MOST_CONSUMERS;
    /* Beside three consumers, the loaders of pages would spill. */
    const i32 consumers = wm_min(wanted, has_wgmma && !is_paged ? MOST_CONSUMERS : heads > cols ? 1 : 2);
    wm_plan plan = {.spec = {.kernel = KERNEL_MQA,
                             .layout = is_paged ? LAYOUT_TABLE : LAYOUT_DENSE,
                             .tile_m = own,
                             .tile_n = heads,
                             .a_type = TYPE_E4M3,
                             .b_type = TYPE_E4M3,
                             .d_type = p->logits.type,
                             .c_type = p->weights.type,
                             .warps = 4 * consumers,
                             .warp_rows = has_wgmma ? SLAB_ROWS : 16,
                             .depth = power_of_two_for(p->depth, 32)}};
    const wm_mqa_shape shape = wm_mqa_shape_of(plan.spec);
    for (i32 resident = shape.resident; resident >= 1 && plan.config.stages < 3; resident--) {
        const i32 room = (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / resident - BLOCK_OVERHEAD_BYTES;
        for (plan.config.stages = MQA_MOST_STAGES;; plan.config.stages--) {
            plan.shared_bytes = wm_mqa_ring_at(shape, plan.config.stages) + plan.config.stages * MQA_STAGE_BYTES;
            if (plan.shared_bytes <= room)
                break;
        }
        plan.workers = resident * device->sms;
    }
    plan.threads = shape.threads;
    return plan;
}
