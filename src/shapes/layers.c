#include "shapes/layers.h"

#include "ops/common/operations.h"

enum { PAGE_KEYS = 64 };

static void describe_moe(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    const bool is_masked = s->layout == WM_MASKED;
    const int64_t rows[] = {s->groups, m, s->k}, slots[] = {m, s->top_k};
    at[A] = wm_packed(place, s->a_type, 2 + is_masked, rows + !is_masked);
    at[D] = wm_packed(place, s->d_type, 2 + is_masked, rows + !is_masked);
    at[B] = wm_packed(place, s->b_type, 3, (int64_t[]){s->groups, 2 * s->n, s->k});
    at[B2] = wm_packed(place, s->b_type, 3, (int64_t[]){s->groups, s->k, s->n});
    at[A_SCALE] = wm_describe_scales(at[A], wm_scales_of_a(s));
    at[B_SCALE] = wm_describe_scales(at[B], wm_scales_of_b(s));
    at[B2_SCALE] = wm_describe_scales(at[B2], wm_scales_of_b(s));
    at[INDEX] = wm_packed(place, s->index_type, 2 - is_masked, is_masked ? rows : slots);
    if (!is_masked)
        at[WEIGHTS] = wm_packed(place, s->weights_type, 2, slots);
}

static wm_status lower_moe(const wm_shape *s, const wm_operands *x, const wm_options *options, wm_aim aim,
                           wm_call *call) {
    const wm_tensor *t = x->at;
    wm_moe_args args = {sizeof args,
                        WM_HALVES_TOGETHER |
                            (s->options.flags & WM_SCALES_ARE_POWERS_OF_TWO ? WM_POWER_OF_TWO_SCALES : 0),
                        t[A],
                        t[A_SCALE],
                        t[B],
                        t[B_SCALE],
                        t[B2],
                        t[B2_SCALE],
                        .topk_weights = t[WEIGHTS],
                        .out = t[D],
                        .expected_m = s->expected_m,
                        x->workspace,
                        x->workspace_bytes};
    *(s->layout == WM_MASKED ? &args.counts : &args.topk_ids) = t[INDEX];
    return wm_lower(wm_lower_moe, &args, options, aim, call);
}

static void describe_logits(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    const int64_t pages = (s->keys + PAGE_KEYS - 1) / PAGE_KEYS, queries[] = {s->groups * m, s->n, s->k};
    const int64_t keys[] = {s->groups * pages, s->is_paged ? PAGE_KEYS : s->keys, s->k};
    at[A] = wm_packed(place, s->a_type, 3, queries);
    at[B] = wm_packed(place, s->b_type, 2 + s->is_paged, keys + !s->is_paged);
    at[B_SCALE] = wm_packed(place, WM_FP32, 1 + s->is_paged, keys + !s->is_paged);
    at[WEIGHTS] = wm_packed(place, s->weights_type, 2, queries);
    at[INDEX] = wm_packed(place, WM_INT32, 1, queries);
    at[D] = wm_packed(place, s->d_type, 2, (int64_t[]){queries[0], s->keys});
    if (s->is_paged)
        at[PAGES] = wm_packed(place, WM_INT32, 2, (int64_t[]){s->groups, pages});
}

static wm_status lower_logits(const wm_shape *s, const wm_operands *x, const wm_options *options, wm_aim aim,
                              wm_call *call) {
    (void)s;
    const wm_tensor *t = x->at;
    const wm_mqa_logits_args args = {sizeof args,      0,        t[A],          t[B], t[B_SCALE], t[WEIGHTS],
                                     .ends = t[INDEX], t[PAGES], .logits = t[D]};
    return wm_lower(wm_lower_mqa_logits, &args, options, aim, call);
}

const wm_layer_kind wm_moe_kind = {describe_moe, lower_moe}, wm_logits_kind = {describe_logits, lower_logits};
