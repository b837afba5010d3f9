#include "shapes/needs.h"

#include "ops/mqa_logits.h"
#include "shapes/describe.h"

static wm_tensor contiguous(int32_t type, int rank, const int64_t *shape) {
    wm_tensor t = {.type = type, .device = WM_CUDA, .rank = rank};
    for (int i = rank - 1; i >= 0; i--) {
        t.shape[i] = shape[i];
        t.strides[i] = i == rank - 1 ? 1 : t.strides[i + 1] * shape[i + 1];
    }
    return t;
}

static wm_tensor scales_of(wm_tensor data, int64_t block_rows) {
    data.shape[data.rank - 2] = (data.shape[data.rank - 2] + block_rows - 1) / block_rows;
    data.shape[data.rank - 1] = (data.shape[data.rank - 1] + SCALE_BLOCK - 1) / SCALE_BLOCK;
    return wm_is_fp8(data.type) ? contiguous(WM_FP32, data.rank, data.shape) : (wm_tensor){0};
}

/* Its plans follow from the number of slots, so each token is given one. */
static wm_status needs_of_moe(const wm_shape *s, int64_t m, wm_needs *needs) {
    const bool is_masked = s->layout == WM_MASKED;
    const int64_t rows[] = {s->groups, m, s->k}, slots[] = {m, 1};
    wm_moe_args x = WM_INIT(wm_moe_args);
    x.x = contiguous(s->a_type, 2 + is_masked, rows + !is_masked);
    x.out = contiguous(s->d_type, 2 + is_masked, rows + !is_masked);
    x.w1 = contiguous(s->b_type, 3, (int64_t[]){s->groups, 2 * s->n, s->k});
    x.w2 = contiguous(s->b_type, 3, (int64_t[]){s->groups, s->k, s->n});
    x.x_scale = scales_of(x.x, 1);
    x.w1_scale = scales_of(x.w1, s->b_scale_rows);
    x.w2_scale = scales_of(x.w2, s->b_scale_rows);
    x.expected_m = s->expected_m;
    x.flags = s->options.flags & WM_SCALES_ARE_POWERS_OF_TWO ? WM_POWER_OF_TWO_SCALES : 0;
    if (is_masked) {
        x.counts = contiguous(s->index_type, 1, rows);
    } else {
        x.topk_ids = contiguous(s->index_type, 2, slots);
        x.topk_weights = contiguous(WM_FP32, 2, slots);
    }
    wm_moe_call call;
    wm_moe_steps steps;
    WM_TRY(wm_check_moe(&x, &s->options, false, &call));
    WM_TRY(wm_lower_moe(&call, NULL, &steps));
    *needs = (wm_needs){{steps.gemms[0].problem, steps.gemms[1].problem}, .gemm_count = 2};
    needs->fixed_count = wm_moe_step_kernels(&call, &steps, false, needs->fixed);
    if (!is_masked) { /* Some routers give their weights in the model's own type. */
        needs->fixed[needs->fixed_count] = needs->fixed[needs->fixed_count - 1];
        needs->fixed[needs->fixed_count++].b_type = s->d_type;
    }
    return WM_OK;
}

/* One sequence with one page, or with as many keys, has the kernel of any other. */
static wm_status needs_of_logits(const wm_shape *s, int64_t m, const wm_device *device, wm_needs *needs) {
    const int64_t queries[] = {m, s->n, s->k}, keys[] = {1, MQA_PAGE_UNIT, s->k};
    wm_mqa_logits_args x = WM_INIT(wm_mqa_logits_args);
    x.q = contiguous(s->a_type, 3, queries);
    x.keys = contiguous(s->b_type, 2 + s->is_paged, keys + !s->is_paged);
    x.key_scale = contiguous(WM_FP32, 1 + s->is_paged, keys + !s->is_paged);
    x.weights = contiguous(WM_FP32, 2, queries);
    x.ends = contiguous(WM_INT32, 1, queries);
    x.logits = contiguous(s->d_type, 2, (int64_t[]){m, MQA_PAGE_UNIT});
    if (s->is_paged)
        x.pages = contiguous(WM_INT32, 2, (int64_t[]){1, 1});
    *needs = (wm_needs){.fixed_count = 1};
    return wm_mqa_logits_kernel(&x, &s->options, device, needs->fixed);
}

wm_status wm_needs_of_shape(const wm_shape *shape, int64_t m, const wm_device *device, wm_needs *needs) {
    if (shape->kind == MOE)
        return needs_of_moe(shape, m, needs);
    if (shape->kind == MQA_LOGITS)
        return needs_of_logits(shape, m, device, needs);
    wm_call call;
    WM_TRY(wm_lower_for_gpu(shape, m, &call));
    *needs = (wm_needs){{call.problem}, .gemm_count = 1};
    return WM_OK;
}
