#include "ops/moe/check.h"

#include <inttypes.h>

#include "ops/common/packed.h"
#include "ops/route/check.h"

/* This keeps the number of a row's piece within 32 bits. */
static const int64_t MOST_VALUES = (int64_t)1 << 37;

static wm_status read_format(const char *name, const wm_tensor *data, const wm_tensor *scale, wm_format *format) {
    return wm_is_packed(data->type) ? WM_OK : wm_read_weight_format(name, data, scale, wm_block_formats(0, 0), format);
}

/* From here on, the weights have the shape of their values, and their headings stand for their scales. */
static wm_status open_packed(const char *name, int64_t packing, wm_tensor *data, wm_tensor *scale, wm_format *format) {
    wm_packed w;
    if (!data->type && !packing)
        return WM_OK;
    WM_TRY(wm_read_packed(name, data, packing, &w));
    *data = w.strips;
    *scale = w.headings;
    *format = w.format;
    return WM_OK;
}

/* Rows `first` on of each matrix. */
static wm_tensor rows_of(const wm_tensor *t, int64_t first, int64_t count) {
    wm_tensor part = *t;
    part.shape[1] = count;
    if (t->data)
        part.data = (char *)t->data + first * t->strides[1] * wm_type_bytes(t->type);
    return part;
}

/* The rows of each half's scales, if w1_scale may hold them one after the other; or else 0. */
static i32 scale_rows_apart(const wm_layer *c, i32 *block) {
    const wm_tensor *scale = &c->x.w1_scale;
    const i32 rows = wm_size_from_end(scale, 2), cols = wm_size_from_end(scale, 1);
    const bool is_told = c->x.flags & WM_HALVES_APART;
    for (*block = SCALE_BLOCK; *block >= 32; *block /= 2) {
        const i32 each = wm_ceil_div(c->inner, *block);
        if (cols == wm_ceil_div(c->hidden, *block * (scale->type == WM_INT32 ? 4 : 1)) &&
            (rows == 2 * each || rows == wm_ceil_div(2 * c->inner, *block)))
            return c->inner % *block && (is_told || rows == 2 * each) ? each : 0;
    }
    *block = WHOLE;
    return rows == 2 && cols == 1;
}

/* A block of scales may lie across the seam of a joined w1, or else each half has blocks of its own. */
static wm_status part_halves(wm_layer *c) {
    wm_moe_args *x = &c->x;
    const i32 rows = wm_size_from_end(&x->w1_scale, 2);
    i32 block;
    const i32 each = scale_rows_apart(c, &block);
    if (!x->w1_scale.type || !each || rows == 2 * c->inner || x->flags & WM_HALVES_TOGETHER)
        return WM_OK;
    if (!(x->flags & WM_HALVES_APART) && rows == wm_ceil_div(2 * c->inner, block))
        return WM_INVALID("w1_scale has %d rows for gates and ups that are each %d high: that does not tell whether "
                          "they were quantised apart, as checkpoints are, or together. Give the two halves, or say "
                          "which with `halves` (WM_HALVES_APART or WM_HALVES_TOGETHER)",
                          rows, c->inner);
    WM_TRY(wm_check_shape("w1_scale", &x->w1_scale, 3,
                          (int64_t[]){c->experts, 2 * (int64_t)each, wm_size_from_end(&x->w1_scale, 1)},
                          "one for each block of each half"));
    x->up = rows_of(&x->w1, c->inner, c->inner);
    x->up_scale = rows_of(&x->w1_scale, each, each);
    x->w1 = rows_of(&x->w1, 0, c->inner);
    x->w1_scale = rows_of(&x->w1_scale, 0, each);
    return WM_OK;
}

static wm_status read_pairs(wm_layer *c) {
    const wm_moe_args *x = &c->x;
    const bool has_gate = x->up.type || !c->inner || wm_size_from_end(&x->w1, 2) != c->inner;
    c->pairs = !has_gate ? PAIRS_NONE : x->flags & WM_INTERLEAVED ? PAIRS_INTERLEAVED : PAIRS_IN_HALVES;
    if (x->flags & WM_HALVES_TOGETHER && (x->flags & WM_HALVES_APART || x->up.type))
        return WM_INVALID("the halves are said to be quantised together: they may not also be %s",
                          x->up.type ? "given apart" : "said to be quantised apart");
    if (x->flags & WM_INTERLEAVED && (x->up.type || x->flags & WM_HALVES_APART))
        return WM_INVALID("the gates and the ups are said to be interleaved: they may not also be apart");
    if (!has_gate && (x->flags & (WM_INTERLEAVED | WM_HALVES_APART) || x->beta != 0))
        return WM_INVALID("w1 has w2's I of %d rows, and so no gate: interleaving, halves and beta do not apply",
                          c->inner);
    return WM_OK;
}

static wm_status check_first_weights(wm_layer *c) {
    wm_moe_args *x = &c->x;
    WM_TRY(read_pairs(c));
    const int64_t joined[] = {c->experts, (c->pairs ? 2 : 1) * (int64_t)c->inner, c->hidden},
                  half[] = {c->experts, c->inner, c->hidden};
    if (!x->up.type)
        WM_TRY(wm_check_shape("w1", &x->w1, 3, joined, "[w2's G, 2 * w2's I, H]"));
    if (!x->up.type && c->pairs == PAIRS_IN_HALVES && !x->w1_packing)
        WM_TRY(part_halves(c));
    WM_TRY(wm_check_shape("w1", &x->w1, 3, x->up.type ? half : joined, "[w2's G, w2's I, H]"));
    WM_TRY(wm_check_shape("up", &x->up, 3, half, "[w2's G, w2's I, H]"));
    WM_TRY(wm_check_shape("bias1", &x->bias1, 2, joined, "[G, the rows of the gates and the ups]"));
    WM_TRY(read_format("w1_scale", &x->w1, &x->w1_scale, &c->w1_format));
    WM_TRY(read_format("up_scale", &x->up, &x->up_scale, &c->up_format));
    if (x->up.type && wm_scale_depth(c->w1_format) != wm_scale_depth(c->up_format))
        return WM_INVALID("w1_scale has blocks %d deep and up_scale %d: they must be the same",
                          wm_scale_depth(c->w1_format), wm_scale_depth(c->up_format));
    return WM_OK;
}

static wm_status check_logits(wm_layer *c) {
    const wm_moe_args *x = &c->x;
    const wm_route_args route = {
        .flags = (uint32_t)x->route_flags, x->logits, x->ranking_bias, .groups = x->groups, x->top_groups};
    WM_TRY(wm_check_shape("logits", &x->logits, 2, (int64_t[]){x->x.shape[0], c->all_experts}, "[T, E]"));
    return wm_check_route(&route, "ranking_bias", x->top_k, &c->route);
}

static wm_status check_routing(wm_layer *c) {
    const wm_moe_args *x = &c->x;
    if (x->expert_map.type)
        WM_TRY(wm_check_rank("expert_map", &x->expert_map, 1, "[E]"));
    c->all_experts = x->expert_map.type ? (i32)x->expert_map.shape[0] : c->experts;
    WM_TRY(x->logits.type ? check_logits(c) : wm_check_rank("topk_ids", &x->topk_ids, 2, "[T, top_k]"));
    const int64_t shape[] = {x->x.shape[0], x->logits.type ? x->top_k : x->topk_ids.shape[1]};
    WM_TRY(wm_check_shape("topk_ids", &x->topk_ids, 2, shape, "[T, top_k]"));
    WM_TRY(wm_check_shape("topk_weights", &x->topk_weights, 2, shape, "[T, top_k]"));
    if (shape[0] * shape[1] > LARGEST_DIMENSION)
        return WM_FAIL(WM_UNSUPPORTED, "topk_ids has shape %s: T * top_k may not pass %d", wm_list(shape, 2).text,
                       LARGEST_DIMENSION);
    c->top_k = (i32)shape[1];
    c->rows = (i32)(shape[0] * shape[1]);
    return x->flags & WM_UNCOMBINED
               ? wm_check_shape(c->out_name, &x->out, 3, (int64_t[]){shape[0], shape[1], c->hidden}, "[T, top_k, H]")
               : WM_OK;
}

static wm_status check_shapes(wm_layer *c) {
    const wm_moe_args *x = &c->x;
    WM_TRY(wm_check_rank("x", &x->x, 2 + c->is_masked, c->is_masked ? "[G, M, H]" : "[T, H]"));
    WM_TRY(wm_check_rank("w2", &x->w2, 3, "[G, H, I]"));
    c->rows = wm_size_from_end(&x->x, 2);
    c->hidden = wm_size_from_end(&x->x, 1);
    c->experts = wm_size_from_end(&x->w2, 3);
    c->inner = wm_size_from_end(&x->w2, 1);
    const int64_t groups = c->experts, tokens = c->rows, hidden = c->hidden, inner = c->inner;
    WM_TRY(wm_check_shape("w2", &x->w2, 3, (int64_t[]){groups, hidden, inner}, "[G, x's H, I]"));
    WM_TRY(read_format("w2_scale", &x->w2, &x->w2_scale, &c->w2_format));
    WM_TRY(wm_check_shape("bias2", &x->bias2, 2, (int64_t[]){groups, hidden}, "[G, H]"));
    WM_TRY(check_first_weights(c));
    const int64_t shape[] = {groups, tokens, hidden};
    WM_TRY(wm_check_matrix("x", &x->x, c->is_masked, shape, WM_RULES("M, H")));
    if (!(x->flags & WM_UNCOMBINED))
        WM_TRY(wm_check_matrix(c->out_name, &x->out, c->is_masked, shape,
                               (const char *const[]){"x's shape", "x's shape"}));
    WM_TRY(wm_read_activation_format("x_scale", &x->x, &x->x_scale, c->w1_format, &c->x_format));
    WM_TRY(c->is_masked ? wm_check_shape("counts", &x->counts, 1, &groups, "[G]") : check_routing(c));
    if (groups > MOST_EXPERTS)
        return WM_FAIL(WM_UNSUPPORTED, "w1 has %d experts: it may have up to %d", c->experts, MOST_EXPERTS);
    const int64_t rows = c->rows > tokens ? c->rows : tokens, cols = hidden > 2 * inner ? hidden : 2 * inner;
    if (rows * cols > MOST_VALUES)
        return WM_FAIL(WM_UNSUPPORTED,
                       "the layer has %" PRId64 " rows of %" PRId64 " values: their product may not pass 2^37", rows,
                       cols);
    return wm_check_status_word(&x->status);
}

static wm_status check_numbers(const wm_layer *c) {
    const wm_moe_args *x = &c->x;
    const double alpha = x->alpha ? *x->alpha : 1, factor = x->factor ? *x->factor : 1;
    if (!isfinite((float)alpha) || !isfinite((float)x->beta) || !isfinite((float)factor))
        return WM_INVALID("alpha is %g, beta %g and factor %g: each must be finite in FP32", alpha, x->beta, factor);
    if (!(x->limit >= 0))
        return WM_INVALID("limit is %g: it must be positive, or 0 for none", x->limit);
    if (c->is_masked && factor != 1)
        return WM_INVALID("factor is %g: it must be 1, as counts is given and nothing is combined", factor);
    const int64_t activation = x->activation ? x->activation : WM_SILU;
    if (activation != WM_SILU && activation != WM_GELU && activation != WM_GELU_TANH && activation != WM_RELU2)
        return WM_INVALID("activation is %" PRId64 ": it must be WM_SILU or 0, WM_GELU, WM_GELU_TANH or WM_RELU2",
                          activation);
    if (activation != WM_SILU && alpha != 1)
        return WM_INVALID("alpha is %g: it must be 1, as the activation is not SiLU", alpha);
    return wm_check_hint("expected_m", x->expected_m);
}

static bool is_all_mxfp4(const wm_layer *c) {
    return wm_is_among(c->w1_format, WM_MXFP4_FORMATS) && wm_is_among(c->w2_format, WM_MXFP4_FORMATS) &&
           (!c->x.up.type || wm_is_among(c->up_format, WM_MXFP4_FORMATS));
}

static wm_status check_kept(const wm_layer *c) {
    const wm_moe_args *x = &c->x;
    const wm_argument kept = {"kept", &x->kept, WM_TYPE_BIT(wm_sum_type(c)), true, NULL};
    if (!x->kept.type)
        return WM_OK;
    if (c->is_masked || x->logits.type)
        return WM_FAIL(WM_UNSUPPORTED, "kept is given with %s: a backward pass needs topk_ids",
                       c->is_masked ? "counts" : "logits");
    if (x->kept.type != wm_sum_type(c))
        return wm_refuse_type(&kept);
    return wm_check_shape("kept", &x->kept, 2, (int64_t[]){c->rows, wm_first_cols(c)},
                          "[T * top_k, the rows of the gates and the ups]");
}

wm_status wm_check_layer(const wm_argument *gradients, wm_call *call, wm_layer *layer) {
    wm_moe_args *x = &layer->x;
    WM_TRY(wm_check_flags("args", x->flags,
                          WM_POWER_OF_TWO_SCALES | WM_HALVES_APART | WM_HALVES_TOGETHER | WM_INTERLEAVED |
                              WM_LIMIT_AFTER | WM_WEIGHTS_ON_INPUT | WM_UNCOMBINED));
    layer->is_masked = x->counts.type;
    if (layer->is_masked && x->flags & (WM_WEIGHTS_ON_INPUT | WM_UNCOMBINED))
        return WM_INVALID(
            "counts is given: with no routing, there are no weights for the input, and nothing to leave uncombined");
    WM_TRY(wm_check_flags("route", x->route_flags, WM_SIGMOID_SCORES | WM_RENORMALIZE));
    if (!x->logits.type && (x->top_k || x->groups || x->top_groups || x->route_flags))
        return WM_INVALID("logits is left out: so must top_k, groups, top_groups and the kind of scores be");
    const bool lacks_ids = layer->is_masked || x->logits.type;
    const bool may_lack_weights = (x->flags & (WM_WEIGHTS_ON_INPUT | WM_UNCOMBINED)) == WM_UNCOMBINED;
    const bool is_fp8 = wm_is_fp8(x->w1.type), has_scales = is_fp8 || wm_is_in_int8(layer);
    const bool is_packed = x->w1_packing;
    if (is_packed != (x->w2_packing != 0) || (x->up.type ? is_packed : false) != (x->up_packing != 0))
        return WM_INVALID("some of the weights are packed: all of them must be, or none");
    const unsigned scales = wm_scale_types_for(x->w1.type, false);
    const wm_tensor w1 = x->w1, up = x->up, w2 = x->w2;
    const wm_tensor w1_scale = x->w1_scale, up_scale = x->up_scale, w2_scale = x->w2_scale;
    layer->out_name = gradients ? "d_out" : "out";
    const wm_argument own[] = {
        {"x", &x->x, is_packed ? HALF_TYPES : WIDE_TYPES | (has_scales ? wm_b_types_for(x->w1.type) : 0), false, NULL},
        {"x_scale", &x->x_scale, wm_scale_types_for(x->x.type, true), false, NULL},
        {"w1", &w1, is_packed ? WM_TYPE_BIT(WM_UINT8) : BYTE_TYPES | HALF_TYPES, false, NULL},
        {"w1_scale", &w1_scale, scales, false, NULL},
        {"up", &up, wm_b_types_for(x->w1.type) | OPTIONAL, false, NULL},
        {"up_scale", &up_scale, x->up.type ? scales : OPTIONAL, false, NULL},
        {"w2", &w2, wm_b_types_for(x->w1.type), false, NULL},
        {"w2_scale", &w2_scale, scales, false, NULL},
        {"bias1", &x->bias1, WIDE_TYPES | OPTIONAL, false, NULL},
        {"bias2", &x->bias2, WIDE_TYPES | OPTIONAL, false, NULL},
        {"static_x_scale", &x->static_x_scale, WM_TYPE_BIT(WM_FP32) | OPTIONAL, false, NULL},
        {"static_h_scale", &x->static_h_scale, WM_TYPE_BIT(WM_FP32) | OPTIONAL, false, NULL},
        {"topk_ids", &x->topk_ids, lacks_ids ? OPTIONAL : INDEX_TYPES, false, NULL},
        {"topk_weights", &x->topk_weights, lacks_ids ? OPTIONAL : WIDE_TYPES | (may_lack_weights ? OPTIONAL : 0), false,
         NULL},
        {"logits", &x->logits, OPTIONAL | (layer->is_masked ? 0 : WIDE_TYPES), false, NULL},
        {"ranking_bias", &x->ranking_bias, OPTIONAL | (x->logits.type ? WIDE_TYPES : 0), false, NULL},
        {"expert_map", &x->expert_map, OPTIONAL | (layer->is_masked ? 0 : INDEX_TYPES), false, NULL},
        {"counts", &x->counts, INDEX_TYPES | OPTIONAL, false, NULL},
        {layer->out_name, &x->out, WIDE_TYPES, !gradients, &x->x},
        {"kept", &x->kept, WIDE_TYPES | OPTIONAL, !gradients, NULL},
        {"status", &x->status, WM_TYPE_BIT(WM_INT32) | OPTIONAL, true, NULL},
    };
    wm_argument tensors[WM_COUNT(own) + GRADIENTS];
    const size_t count = WM_COUNT(own) + (gradients ? GRADIENTS : 0);
    for (size_t i = 0; i < count; i++)
        tensors[i] = i < WM_COUNT(own) ? own[i] : gradients[i - WM_COUNT(own)];
    WM_TRY(wm_read_tensors(tensors, count, call));
    if (is_packed) {
        WM_TRY(open_packed("w1", x->w1_packing, &x->w1, &x->w1_scale, &layer->w1_format));
        WM_TRY(open_packed("up", x->up_packing, &x->up, &x->up_scale, &layer->up_format));
        WM_TRY(open_packed("w2", x->w2_packing, &x->w2, &x->w2_scale, &layer->w2_format));
    }
    WM_TRY(wm_check_precision(x->precision, is_fp8 || x->w1.type == WM_BF16 || is_all_mxfp4(layer), "the weights"));
    WM_TRY(check_shapes(layer));
    WM_TRY(check_kept(layer));
    WM_TRY(check_numbers(layer));
    WM_TRY(wm_read_static_scale("static_x_scale", &x->static_x_scale, has_scales && !x->x_scale.type,
                                &layer->static_x_scale));
    WM_TRY(wm_read_static_scale("static_h_scale", &x->static_h_scale, has_scales, &layer->static_h_scale));
    WM_TRY(wm_read_workspace(x->workspace, x->workspace_bytes, call));
    return wm_check_memory(tensors, count, call);
}
