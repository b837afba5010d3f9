#include "shapes/layers.h"

#include "ops/common/operations.h"
#include "ops/common/packed.h"

enum { PAGE_KEYS = 64 };

/* As wm_pack has it: a group that covers K is packed as the deepest kind. */
static wm_format packed_format(const wm_shape *s, int64_t k) {
    if (wm_is_e2m1(s->b_type) || k > s->b_format.block_depth)
        return s->b_format;
    wm_format whole = wm_int4_format(s->b_type == TYPE_UINT4, WHOLE);
    whole.scale_type = s->b_format.scale_type;
    return whole;
}

static int64_t packing_of(const wm_shape *s, int64_t n, int64_t k) {
    return wm_is_packed(s->b_type) ? wm_packing_number(packed_format(s, k), (i32)n, (i32)k) : 0;
}

static wm_tensor describe_weights(const wm_shape *s, wm_tensor place, int64_t n, int64_t k) {
    if (!wm_is_packed(s->b_type))
        return wm_contiguous(place, s->b_type, 2 + (s->kind == MOE), (int64_t[]){s->groups, n, k} + (s->kind != MOE));
    const int64_t shape[] = {s->groups, wm_packed_bytes(packed_format(s, k), (i32)n, (i32)k)};
    return wm_contiguous(place, WM_UINT8, 1 + (s->kind == MOE), shape + (s->kind != MOE));
}

static void describe_linear(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    at[A] = wm_contiguous(place, s->a_type, 2, (int64_t[]){m, s->k});
    at[B] = describe_weights(s, place, s->n, s->k);
    at[A_SCALE] = wm_describe_scales(at[A], wm_scales_of_a(s));
    at[B_SCALE] = wm_describe_scales(at[B], wm_scales_of_b(s));
    at[D] = wm_contiguous(place, s->d_type, 2, (int64_t[]){m, s->n});
    if (s->has_bias)
        at[BIAS] = wm_contiguous(place, s->bias_type, 1, &s->n);
}

static wm_status lower_linear(const wm_shape *s, const wm_operands *x, const wm_options *options, wm_aim aim,
                              wm_call *call) {
    const wm_tensor *t = x->at;
    const wm_linear_args args = {sizeof args,        .a = t[A],
                                 t[A_SCALE],         t[B],
                                 t[B_SCALE],         .bias = t[BIAS],
                                 .d = t[D],          .workspace = x->workspace,
                                 x->workspace_bytes, packing_of(s, s->n, s->k),
                                 s->precision};
    return wm_lower(wm_lower_linear, &args, options, aim, call);
}

static void describe_routing(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    const int64_t slots[] = {m, s->top_k}, logits[] = {m, wm_all_experts(s)};
    if (s->all_experts)
        at[EXPERT_MAP] = wm_contiguous(place, WM_INT32, 1, &s->all_experts);
    if (s->route.bias_type)
        at[RANKING_BIAS] = wm_contiguous(place, s->route.bias_type, 1, logits + 1);
    if (s->route.logits_type) {
        at[LOGITS] = wm_contiguous(place, s->route.logits_type, 2, logits);
        return;
    }
    at[INDEX] = wm_contiguous(place, s->index_type, 2, slots);
    at[WEIGHTS] = wm_contiguous(place, s->weights_type, 2, slots);
}

static void describe_moe(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    const bool is_masked = s->layout == WM_MASKED;
    const int64_t rows[] = {s->groups, m, s->k};
    at[A] = wm_contiguous(place, s->a_type, 2 + is_masked, rows + !is_masked);
    at[D] = wm_contiguous(place, s->d_type, 2 + is_masked, rows + !is_masked);
    at[B] = describe_weights(s, place, wm_first_rows(s), s->k);
    at[B2] = describe_weights(s, place, s->k, s->n);
    at[A_SCALE] = wm_describe_scales(at[A], wm_scales_of_a(s));
    at[B_SCALE] = wm_describe_scales(at[B], wm_scales_of_b(s));
    at[B2_SCALE] = wm_describe_scales(at[B2], wm_scales_of_b(s));
    if (s->has_bias) {
        at[BIAS] = wm_contiguous(place, s->bias_type, 2, (int64_t[]){s->groups, wm_first_rows(s)});
        at[BIAS2] = wm_contiguous(place, s->bias_type, 2, (int64_t[]){s->groups, s->k});
    }
    if (is_masked)
        at[INDEX] = wm_contiguous(place, s->index_type, 1, rows);
    else
        describe_routing(s, m, place, at);
}

static wm_tensor gradient_of(wm_tensor t) { return WM_TYPE_BIT(t.type) & WIDE_TYPES ? t : (wm_tensor){0}; }

/* With every gradient that there is. It is only ever planned, so each is described by its input. */
static wm_status lower_training(const wm_shape *s, wm_moe_args layer, const wm_options *options, wm_aim aim,
                                wm_call *call) {
    const bool is_fp16 = s->a_type == TYPE_FP16 && !wm_is_fp8(s->b_type) && s->b_type != TYPE_BF16;
    layer.kept = wm_contiguous(layer.x, is_fp16 ? WM_FP32 : WM_BF16, 2,
                               (int64_t[]){layer.x.shape[0] * s->top_k, wm_first_rows(s)});
    const wm_moe_backward_args args = {sizeof args,
                                       0,
                                       &layer,
                                       layer.out,
                                       gradient_of(layer.x),
                                       gradient_of(layer.w1),
                                       .d_w2 = gradient_of(layer.w2),
                                       layer.bias1,
                                       layer.bias2,
                                       layer.topk_weights,
                                       layer.workspace,
                                       layer.workspace_bytes};
    return s->training_pass == FORWARD_PASS ? wm_lower(wm_lower_moe, &layer, options, aim, call)
                                            : wm_lower(wm_lower_moe_backward, &args, options, aim, call);
}

static wm_status lower_moe(const wm_shape *s, const wm_operands *x, const wm_options *options, wm_aim aim,
                           wm_call *call) {
    const wm_tensor *t = x->at;
    wm_moe_args args = {sizeof args,
                        WM_HALVES_TOGETHER | (s->gate == GATE_INTERLEAVED ? WM_INTERLEAVED : 0) |
                            (s->options.flags & WM_SCALES_ARE_POWERS_OF_TWO ? WM_POWER_OF_TWO_SCALES : 0),
                        t[A],
                        t[A_SCALE],
                        t[B],
                        t[B_SCALE],
                        t[B2],
                        t[B2_SCALE],
                        .topk_weights = t[WEIGHTS],
                        t[EXPERT_MAP],
                        .out = t[D],
                        .expected_m = s->expected_m,
                        x->workspace,
                        x->workspace_bytes,
                        .bias1 = t[BIAS],
                        t[BIAS2],
                        .activation = s->activation,
                        t[LOGITS],
                        t[RANKING_BIAS],
                        .top_k = t[LOGITS].type ? s->top_k : 0,
                        s->route.groups[0],
                        s->route.groups[1],
                        s->route.flags,
                        .w1_packing = packing_of(s, wm_first_rows(s), s->k),
                        .w2_packing = packing_of(s, s->k, s->n),
                        s->precision};
    *(s->layout == WM_MASKED ? &args.counts : &args.topk_ids) = t[INDEX];
    return s->training_pass ? lower_training(s, args, options, aim, call)
                            : wm_lower(wm_lower_moe, &args, options, aim, call);
}

static void describe_logits(const wm_shape *s, int64_t m, wm_tensor place, wm_tensor *at) {
    const int64_t pages = (s->keys + PAGE_KEYS - 1) / PAGE_KEYS, queries[] = {s->groups * m, s->n, s->k};
    const int64_t keys[] = {s->groups * pages, s->is_paged ? PAGE_KEYS : s->keys, s->k};
    at[A] = wm_contiguous(place, s->a_type, 3, queries);
    at[B] = wm_contiguous(place, s->b_type, 2 + s->is_paged, keys + !s->is_paged);
    at[B_SCALE] = wm_contiguous(place, WM_FP32, 1 + s->is_paged, keys + !s->is_paged);
    at[WEIGHTS] = wm_contiguous(place, s->weights_type, 2, queries);
    at[INDEX] = wm_contiguous(place, WM_INT32, 1, queries);
    at[D] = wm_contiguous(place, s->d_type, 2, (int64_t[]){queries[0], s->keys});
    if (s->is_paged)
        at[PAGES] = wm_contiguous(place, WM_INT32, 2, (int64_t[]){s->groups, pages});
}

static wm_status lower_logits(const wm_shape *s, const wm_operands *x, const wm_options *options, wm_aim aim,
                              wm_call *call) {
    (void)s;
    const wm_tensor *t = x->at;
    const wm_mqa_logits_args args = {sizeof args,      0,        t[A],          t[B], t[B_SCALE], t[WEIGHTS],
                                     .ends = t[INDEX], t[PAGES], .logits = t[D]};
    return wm_lower(wm_lower_mqa_logits, &args, options, aim, call);
}

const wm_layer_kind wm_linear_kind = {describe_linear, lower_linear}, wm_moe_kind = {describe_moe, lower_moe},
                    wm_logits_kind = {describe_logits, lower_logits};
