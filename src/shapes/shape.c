#include "shapes/shape.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "ops/common/packed.h"
#include "shapes/layers.h"

static wm_status read_sizes_of_m(const char *text, wm_shape *shape) {
    const char *at = text;
    do {
        if (shape->m_count == MAX_SIZES_OF_M || !wm_read_number(&at, INT32_MAX, &shape->ms[shape->m_count]) ||
            (*at && *at != ','))
            return WM_INVALID("%s is \"%s\": it must be up to %d whole numbers from 0 to %d, with commas between",
                              wm_flag_of_m(shape), text, MAX_SIZES_OF_M, INT32_MAX);
        shape->m_count++;
    } while (wm_skip(&at, ","));
    return WM_OK;
}

static const wm_choices TYPES = {
    {[WM_E4M3] = "e4m3", "e5m2", "bf16", "fp16", "fp32", "int32", [WM_FP64] = "fp64", "int8", "tf32"},
    "e4m3, e5m2, bf16, fp16, tf32, fp32, fp64, int8 or int32"};
static const wm_choices INDICES = {{[WM_INT32] = "int32", "int64"}, "int32 or int64"};
static const wm_choices ORDERS = {{"nn", "nt", "tn", "tt"}, "nn, nt, tn or tt"};
static const wm_choices WIDE = {{[WM_BF16] = "bf16", "fp16", "fp32"}, "bf16, fp16 or fp32"};
static const wm_choices ACTIVATIONS = {
    {"none", "relu", "leaky-relu", "gelu", "silu", "sigmoid", "tanh", "hardswish", "gelu-tanh", "relu2"},
    "none, relu, leaky-relu, gelu, silu, sigmoid, tanh, hardswish, gelu-tanh or relu2"};
static const wm_choices GATES = {{[GATE_IN_HALVES] = "halves", "interleaved", "none"}, "halves, interleaved or none"};
static const wm_choices PASSES = {{[FORWARD_PASS] = "forward", "backward"}, "forward or backward"};
static const wm_choices SCHEDULES = {{"any", "data-parallel", "split-k", "stream-k"},
                                     "any, data-parallel, split-k or stream-k"};
static const wm_choices SPLIT_K_MODES = {{"any", "serial", "parallel"}, "any, serial or parallel"};
const wm_choices wm_precisions = {{[WM_IN_FP8] = "fp8"}, "fp8"};

void wm_open_shape(wm_shape *shape) {
    *shape = (wm_shape){.n = -1,
                        .k = -1,
                        .b_scale_rows = SCALE_BLOCK,
                        .top_k = -1,
                        .keys = -1,
                        .order = -1,
                        .activation = -1,
                        .options = WM_INIT(wm_options)};
    shape->conv = (wm_conv_shape){.channels = -1, .size = {-1}, .taps = {-1}, .stride = {1, 1}, .dilation = {1, 1}};
}

static wm_status read_conv_flag(wm_words *words, wm_shape *shape) {
    wm_conv_shape *c = &shape->conv;
    const wm_flag flags[] = {
        {"--batch", .text = &shape->batch_text},
        {"--channels", .size = &c->channels},
        {"--size", .pair = c->size},
        {"--filter", .pair = c->taps},
        {"--stride", .pair = c->stride},
        {"--padding", .pair = c->padding},
        {"--dilation", .pair = c->dilation},
        {"--split-k-mode", .choice = &c->split_k_mode, &SPLIT_K_MODES},
        {"--split-k-slices", .size = &c->split_k_slices},
    };
    char **const word = words->next;
    WM_TRY(wm_read_flag(flags, WM_COUNT(flags), words));
    shape->conv_flag = words->next == word ? shape->conv_flag : *word;
    return WM_OK;
}

static wm_status read_route_flag(wm_words *words, wm_shape *shape) {
    wm_route_shape *r = &shape->route;
    const wm_flag flags[] = {
        {"--logits", .choice = &r->logits_type, &WIDE},
        {"--ranking-bias", .choice = &r->bias_type, &WIDE},
        {"--sigmoid", .bits = &r->flags, WM_SIGMOID_SCORES},
        {"--renormalize", .bits = &r->flags, WM_RENORMALIZE},
        {"--expert-groups", .pair = r->groups},
    };
    char **const word = words->next;
    WM_TRY(wm_read_flag(flags, WM_COUNT(flags), words));
    shape->route_flag = words->next == word ? shape->route_flag : *word;
    return words->next == word ? read_conv_flag(words, shape) : WM_OK;
}

wm_status wm_read_shape_flag(wm_words *words, wm_shape *shape) {
    const wm_flag flags[] = {
        {"--m", .text = &shape->m_text},
        {"--n", .size = &shape->n},
        {"--k", .size = &shape->k},
        {"--groups", .size = &shape->groups},
        {"--expected-m", .size = &shape->expected_m},
        {"--top-k", .size = &shape->top_k},
        {"--all-experts", .size = &shape->all_experts},
        {"--keys", .size = &shape->keys},
        {"--b-scale-rows", .size = &shape->b_scale_rows},
        {"--b-format", .text = &shape->b_format_text},
        {"--sms", .size = &shape->options.sm_budget},
        {"--a-type", .choice = &shape->a_type, &TYPES},
        {"--b-type", .choice = &shape->b_type, &TYPES},
        {"--d-type", .choice = &shape->d_type, &TYPES},
        {"--bias-type", .choice = &shape->bias_type, &WIDE},
        {"--precision", .choice = &shape->precision, &wm_precisions},
        {"--gate", .choice = &shape->gate, &GATES},
        {"--training", .choice = &shape->training_pass, &PASSES},
        {"--index-type", .choice = &shape->index_type, &INDICES},
        {"--order", .choice = &shape->order, &ORDERS},
        {"--activation", .choice = &shape->activation, &ACTIVATIONS},
        {"--schedule", .choice = &shape->schedule, &SCHEDULES},
        {"--bias", .is_set = &shape->has_bias},
        {"--alpha", .is_set = &shape->has_alpha},
        {"--accumulate", .is_set = &shape->accumulates},
        {"--paged", .is_set = &shape->is_paged},
        {"--no-pdl", .bits = &shape->options.flags, WM_NO_PDL},
        {"--constant-weights", .bits = &shape->options.flags, WM_CONSTANT_WEIGHTS},
        {"--batch-invariant", .bits = &shape->options.flags, WM_BATCH_INVARIANT},
        {"--power-of-two-scales", .bits = &shape->options.flags, WM_SCALES_ARE_POWERS_OF_TWO},
    };
    char **const word = words->next;
    WM_TRY(wm_read_flag(flags, WM_COUNT(flags), words));
    return words->next == word ? read_route_flag(words, shape) : WM_OK;
}

static wm_status read_operation(wm_shape *shape) {
    static const wm_layer_kind *const LAYERS[] = {
        [MOE] = &wm_moe_kind, [MQA_LOGITS] = &wm_logits_kind, [LINEAR_LAYER] = &wm_linear_kind};
    static const struct {
        const char *name;
        wm_operation kind;
        int32_t layout; /* or pass */
    } OPERATIONS[] = {
        {"fp8-gemm", FP8_GEMM, WM_DENSE},
        {"fp8-contiguous", FP8_GEMM, WM_CONTIGUOUS},
        {"fp8-offsets", FP8_GEMM, WM_OFFSETS},
        {"fp8-masked", FP8_GEMM, WM_MASKED},
        {"gemm", GEMM, WM_DENSE},
        {"segment-gemm", GEMM, WM_OFFSETS},
        {"contiguous-gemm", GEMM, WM_CONTIGUOUS},
        {"masked-gemm", GEMM, WM_MASKED},
        {"k-grouped-gemm", GEMM, WM_K_OFFSETS},
        {"grouped-gemm", GROUPED_GEMM, WM_OFFSETS},
        {"hc-prenorm", PRENORM_GEMM, WM_DENSE},
        {"conv2d-fprop", CONV2D, WM_FPROP},
        {"conv2d-dgrad", CONV2D, WM_DGRAD},
        {"conv2d-wgrad", CONV2D, WM_WGRAD},
        {"linear", LINEAR_LAYER, WM_DENSE},
        {"moe", MOE, WM_OFFSETS},
        {"moe-masked", MOE, WM_MASKED},
        {"mqa-logits", MQA_LOGITS, WM_DENSE},
    };
    for (size_t i = 0; shape->name && i < WM_COUNT(OPERATIONS); i++)
        if (!strcmp(shape->name, OPERATIONS[i].name)) {
            shape->kind = OPERATIONS[i].kind;
            shape->layer = LAYERS[shape->kind];
            *(shape->kind == CONV2D ? &shape->conv.pass : &shape->layout) = OPERATIONS[i].layout;
            return WM_OK;
        }
    return WM_INVALID("the operation is \"%s\": it must be fp8-gemm, fp8-contiguous, fp8-offsets, fp8-masked, gemm, "
                      "segment-gemm, contiguous-gemm, masked-gemm, k-grouped-gemm, grouped-gemm, hc-prenorm, "
                      "conv2d-fprop, conv2d-dgrad, conv2d-wgrad, linear, moe, moe-masked or mqa-logits",
                      shape->name ? shape->name : "");
}

/* Refuses a flag that the operation would ignore. */
static wm_status check_flags_apply(const wm_shape *shape) {
    const bool is_plain = shape->kind == GEMM || shape->kind == GROUPED_GEMM, is_conv = shape->kind == CONV2D;
    const bool is_logits = shape->kind == MQA_LOGITS, is_moe = shape->kind == MOE;
    const bool is_linear = shape->kind == LINEAR_LAYER, is_routed = is_moe && shape->layout != WM_MASKED;
    const struct {
        const char *name;
        bool is_given, applies;
    } flags[] = {
        {shape->conv_flag, shape->conv_flag, is_conv},
        {shape->route_flag, shape->route_flag, is_routed},
        {"--m", shape->m_text, !is_conv},
        {"--n", shape->n >= 0, !is_conv},
        {"--groups", shape->groups, !is_conv && !is_linear && (!is_logits || shape->is_paged)},
        {"--expected-m", shape->expected_m, !is_conv && !is_logits},
        {"--paged", shape->is_paged, is_logits},
        {"--keys", shape->keys >= 0, is_logits},
        {"--top-k", shape->top_k >= 0, is_routed},
        {"--all-experts", shape->all_experts, is_routed},
        {"--training", shape->training_pass, is_routed},
        {"--gate", shape->gate, is_moe},
        {"--bias-type", shape->bias_type, is_moe || is_linear},
        {"--precision", shape->precision, is_moe || is_linear},
        {"--order", shape->order >= 0, is_plain},
        {"--activation", shape->activation > 0, is_plain || is_conv || is_moe},
        {"--alpha", shape->has_alpha, is_plain || is_conv},
        {"--schedule", shape->schedule, shape->kind == GEMM},
        {"--b-scale-rows", shape->b_scale_rows != SCALE_BLOCK, shape->kind == FP8_GEMM || is_moe},
        {"--b-format", shape->b_format_text, shape->kind == FP8_GEMM || shape->kind == GEMM || is_moe || is_linear},
        {"--index-type", shape->index_type, shape->layout != WM_DENSE && shape->kind != GROUPED_GEMM},
        {"--bias", shape->has_bias, shape->kind == GEMM || shape->kind == FP8_GEMM || is_conv || is_moe || is_linear},
        {"--accumulate", shape->accumulates, shape->kind != PRENORM_GEMM && !shape->layer},
    };
    for (size_t i = 0; i < WM_COUNT(flags); i++)
        if (flags[i].is_given && !flags[i].applies)
            return WM_INVALID("%s does not apply to %s", flags[i].name, shape->name);
    return WM_OK;
}

static wm_status read_b_format(wm_shape *shape) {
    static const i32 OF_SCALES[] = {TYPE_FP32, TYPE_BF16, TYPE_FP16, TYPE_UINT8, TYPE_E4M3};
    const char *given = shape->b_format_text;
    if (shape->b_type || shape->b_scale_rows != SCALE_BLOCK)
        return WM_INVALID("--b-format is given: --b-type and --b-scale-rows must be left out");
    for (size_t i = 0; i < FORMAT_COUNT * WM_COUNT(OF_SCALES); i++) {
        shape->b_format = wm_formats[i % FORMAT_COUNT];
        shape->b_format.scale_type = OF_SCALES[i / FORMAT_COUNT];
        shape->b_type = shape->b_format.type;
        const unsigned allowed = wm_is_packed(shape->b_type) ? wm_packed_scale_types(shape->b_format) : SCALE_TYPES;
        if (shape->b_format.block_rows && allowed & WM_TYPE_BIT(shape->b_format.scale_type) &&
            (!strcmp(given, wm_name_format(shape->b_format).text) ||
             !strcmp(given, wm_usual_name_of_format(shape->b_format).text)))
            return WM_OK;
    }
    return WM_INVALID("--b-format is \"%s\": it must be a format with scales, such as e4m3/tensor, e4m3/channel/fp32, "
                      "e4m3/64x64/bf16, e4m3/1x32/uint8, int8/channel/fp32, mxfp4, mxfp4-fp8, nvfp4, int4/1x32/bf16 or "
                      "uint4/1x128/fp16",
                      given);
}

static wm_status check_weights(const wm_shape *s) {
    if (s->b_format_text && s->kind == (wm_has_int8_scales(s) ? FP8_GEMM : GEMM))
        return WM_INVALID("--b-format does not apply to %s %s it is INT8", s->name, s->kind == GEMM ? "unless" : "if");
    if (!wm_is_packed(s->b_type))
        return s->kind == LINEAR_LAYER && !wm_has_int8_scales(s)
                   ? WM_INVALID("linear needs a --b-format of 4 bits or INT8: gemm and fp8-gemm take the other weights")
                   : WM_OK;
    if (!s->layer)
        return WM_INVALID("--b-format is %s: only linear, moe and moe-masked take 4-bit weights", s->b_format_text);
    if (s->options.flags & WM_SCALES_ARE_POWERS_OF_TWO)
        return WM_INVALID("--power-of-two-scales does not apply to 4-bit weights");
    if (s->k % 2 || (s->kind == MOE && s->n % 2))
        return WM_INVALID("--%c is odd: rows of 4-bit weights are whole bytes", s->k % 2 ? 'k' : 'n');
    if ((s->kind == MOE ? wm_first_rows(s) : s->n) > LARGEST_PACKED_SIZE || s->k > LARGEST_PACKED_SIZE)
        return WM_INVALID("--n or --k is too large: 4-bit weights have fewer than 2^24 rows and columns");
    return WM_OK;
}

static wm_status check_layer(const wm_shape *s) {
    if (s->bias_type && !s->has_bias)
        return WM_INVALID("--bias-type is given: it needs --bias");
    if (s->route_flag && !s->route.logits_type)
        return WM_INVALID("%s is given: it needs --logits", s->route_flag);
    if (s->all_experts && s->all_experts < s->groups)
        return WM_INVALID("--all-experts is %d: it may not be less than --groups", (int)s->all_experts);
    if (s->kind == MOE && !s->activation)
        return WM_INVALID("--activation is none: that of %s must be silu, gelu, gelu-tanh or relu2", s->name);
    return check_weights(s);
}

static void choose_defaults(wm_shape *shape) {
    const bool has_fp8_b = shape->kind == FP8_GEMM || shape->layer;
    if (!shape->a_type)
        shape->a_type = shape->kind == FP8_GEMM || shape->kind == MQA_LOGITS ? WM_E4M3
                        : shape->kind == GEMM && wm_has_int8_scales(shape)   ? WM_INT8
                                                                             : WM_BF16;
    if (!shape->b_type)
        shape->b_type = has_fp8_b ? WM_E4M3 : shape->kind == PRENORM_GEMM ? TYPE_TF32 : shape->a_type;
    if (!shape->d_type && (shape->layer || wm_has_int8_scales(shape)))
        shape->d_type = shape->kind == MQA_LOGITS           ? WM_FP32
                        : wm_type_bytes(shape->a_type) == 1 ? WM_BF16
                                                            : shape->a_type;
    if (!shape->d_type)
        shape->d_type = shape->b_type == WM_INT8     ? WM_INT32
                        : shape->b_type == TYPE_TF32 ? WM_FP32
                        : wm_is_fp8(shape->b_type)   ? WM_BF16
                                                     : shape->b_type;
    if (!shape->bias_type)
        shape->bias_type = shape->d_type;
    if (shape->activation < 0)
        shape->activation = shape->kind == MOE ? WM_SILU : WM_IDENTITY;
    if (!shape->index_type)
        shape->index_type = WM_INT32;
    if (shape->order < 0)
        shape->order = shape->layout == WM_K_OFFSETS ? 2 : 1;
    shape->groups += shape->groups == 0;
    shape->top_k = shape->top_k < 0 ? 1 : shape->top_k;
    shape->keys = shape->keys < 0 ? 4096 : shape->keys;
    shape->weights_type = WM_FP32;
}

wm_status wm_close_shape(const char *operation, wm_shape *shape) {
    shape->name = operation;
    WM_TRY(read_operation(shape));
    WM_TRY(check_flags_apply(shape));
    if (shape->m_text || shape->batch_text)
        WM_TRY(read_sizes_of_m(shape->m_text ? shape->m_text : shape->batch_text, shape));
    const wm_conv_shape *c = &shape->conv;
    if (shape->kind == CONV2D && (c->channels < 0 || shape->k < 0 || c->size[0] < 0 || c->taps[0] < 0))
        return WM_INVALID("%s is missing: --channels, --size, --k and --filter are all needed",
                          c->channels < 0  ? "--channels"
                          : shape->k < 0   ? "--k"
                          : c->size[0] < 0 ? "--size"
                                           : "--filter");
    if (shape->kind != CONV2D && (shape->n < 0 || shape->k < 0))
        return WM_INVALID("%s is missing: --n and --k are both needed", shape->n < 0 ? "--n" : "--k");
    if (shape->kind == FP8_GEMM && shape->layout == WM_DENSE && shape->groups > 1)
        return WM_INVALID("--groups is %d: fp8-gemm has no groups", (int)shape->groups);
    if (shape->layout != WM_DENSE && shape->groups < 1)
        return WM_INVALID("--groups is missing or 0: %s needs at least one", shape->name);
    if (shape->b_scale_rows != 1 && shape->b_scale_rows != 128)
        return WM_INVALID("--b-scale-rows is %d: it must be 128 or 1", (int)shape->b_scale_rows);
    if (shape->b_format_text)
        WM_TRY(read_b_format(shape));
    WM_TRY(check_layer(shape));
    choose_defaults(shape);
    return WM_OK;
}
