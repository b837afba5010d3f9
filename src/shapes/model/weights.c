/* The forms of a model's weights, and the lines that a layer has in each. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "shapes/model/reader.h"

/* Engines spread the scales of joined matrices over their channels, and the grouped calls of others take no channels.
 */
enum { CHANNEL_FORMS = BY_CHANNEL | BY_ROW, TENSOR_FORMS = BY_TENSOR | CHANNEL_FORMS };

/* These three give 0 for a form that no kernel reads. */
static uint32_t form_of_sizes(int64_t rows, int64_t depth) {
    if (rows == 1)
        return depth == 128 ? BY_ROW : depth == 32 ? IN_MXFP8 : 0;
    return rows != depth ? 0 : depth == 128 ? BY_BLOCK : depth == 64 ? BY_64 : depth == 32 ? BY_32 : 0;
}

static uint32_t form_of_block(wm_model *m, const char *block) {
    int64_t sizes[3] = {0}, count = 0;
    for (wm_json_item item = {0}; count < 3 && wm_json_next(block, &item);)
        sizes[count++] = wm_size_in(m, "weight_block_size", item.value);
    return count == 2 ? form_of_sizes(sizes[0], sizes[1]) : 0;
}

/* As compressed-tensors, ModelOpt or Quark describes them. */
static uint32_t form_of_weights(wm_model *m, const char *weights) {
    const char *strategy = wm_json_member(weights, "strategy qscheme");
    if (!wm_json_is(wm_json_member(weights, "dtype"), "fp8_e4m3") &&
        !(wm_json_is(wm_json_member(weights, "type"), "float") &&
          wm_size_in(m, "num_bits", wm_json_member(weights, "num_bits")) == 8))
        return 0;
    if (wm_json_is(strategy, "block per_block"))
        return form_of_block(m, wm_json_member(weights, "block_structure block_size"));
    if (wm_json_is(strategy, "group"))
        return form_of_sizes(1, wm_size_in(m, "group_size", wm_json_member(weights, "group_size")));
    return wm_json_is(strategy, "channel per_channel")              ? CHANNEL_FORMS
           : !strategy || wm_json_is(strategy, "tensor per_tensor") ? TENSOR_FORMS
                                                                    : 0;
}

static void add_form(wm_model *m, const char *method, uint32_t form) {
    if (!form)
        wm_note(m, "no kernel reads weights quantised as this %.*s says, so they are listed in 16 bits", SHOWN(method));
    m->linear_forms |= form ? form : IN_16_BITS;
    m->expert_forms |= form ? form : IN_16_BITS;
}

/* The names may be patterns, so this errs towards listing a layer in both forms. */
static void read_exceptions(wm_model *m, const char *names) {
    for (wm_json_item item = {0}; wm_json_next(names, &item);) {
        wm_spare_part(m, item.value);
        if (wm_json_mentions(item.value, "lm_head embed norm router gate\" gate$ _bias visual vision audio projector"))
            continue;
        m->linear_forms |= IN_16_BITS;
        if (!wm_json_mentions(item.value, "shared") &&
            (wm_json_mentions(item.value, "experts") || !wm_json_mentions(item.value, "attn attention proj")))
            m->expert_forms |= IN_16_BITS;
    }
}

void wm_read_quantization(wm_model *m, const char *scheme) {
    const char *method = wm_json_member(scheme, "quant_method"), *algorithm = wm_json_member(scheme, "quant_algo");
    const char *groups = wm_json_member(scheme, "config_groups"), *block = wm_json_member(scheme, "weight_block_size");
    const char *whole = wm_json_member(scheme, "global_quant_config");
    method = method ? method : "\"quantization_config\"";
    if (wm_json_is(method, "fp8")) { /* With no block, transformers assumes one and the engines do not. */
        add_form(m, method, block ? form_of_block(m, block) : BY_BLOCK | TENSOR_FORMS);
    } else if (wm_json_is(method, "fbgemm_fp8") || wm_json_is(algorithm, "FP8_PER_CHANNEL_PER_TOKEN")) {
        add_form(m, method, CHANNEL_FORMS);
    } else if (wm_json_is(method, "mxfp8") || wm_json_is(algorithm, "MXFP8")) {
        add_form(m, method, IN_MXFP8);
    } else if (wm_json_is(algorithm, "FP8 FP8_PB_WO")) {
        add_form(m, method, wm_json_is(algorithm, "FP8") ? TENSOR_FORMS : BY_BLOCK);
    } else if (wm_read_four_bit_method(m, scheme)) {
        if (wm_json_member(scheme, "modules_in_block_to_quantize"))
            add_form(m, method, IN_16_BITS);
    } else if (whole) {
        add_form(m, method, form_of_weights(m, wm_json_member(whole, "weight")));
        if (wm_json_next(wm_json_member(scheme, "layer_quant_config"), &(wm_json_item){0}))
            wm_note(m, "layer_quant_config was not understood");
    } else {
        bool takes_all = false, has_groups = false;
        for (wm_json_item group = {0}; wm_json_next(groups, &group);) {
            has_groups = true;
            if (!wm_read_four_bit_group(m, group.value) && !wm_read_int8_group(m, group.value))
                add_form(m, method, form_of_weights(m, wm_json_member(group.value, "weights")));
            takes_all |= wm_json_mentions(wm_json_member(group.value, "targets"), "\"Linear\"");
        }
        if (!takes_all)
            add_form(m, method, has_groups ? IN_16_BITS : 0);
    }
    if (m->linear_forms & BY_BLOCK && wm_json_is(wm_json_member(scheme, "scale_fmt"), "ue8m0"))
        add_form(m, method, BY_POWERS);
    for (wm_json_item item = {0}; wm_json_next(scheme, &item);)
        if (wm_json_is(item.name, "modules_to_not_convert ignored_layers ignore exclude exclude_modules"))
            read_exceptions(m, item.value);
}

void wm_add_line(wm_model *m, const char *operation, int64_t groups, int64_t n, int64_t k, const char *flags) {
    wm_append(m->list, "%s --n %" PRId64 " --k %" PRId64, operation, n, k);
    if (groups)
        wm_append(m->list, " --groups %" PRId64, groups);
    const bool has_fp8_a = strstr(operation, "fp8-") || strstr(operation, "--a-type");
    if (strcmp(m->half, "bf16") != 0 && !strstr(operation, "hc-") && !strstr(operation, "mqa-"))
        wm_append(m->list, " --%c-type %s", has_fp8_a ? 'd' : 'a', m->half);
    wm_append(m->list, "%s\n", flags);
}

/* OF_TOKENS is a linear layer that quantises its own input. */
enum { LINEAR, OF_TOKENS, OFFSETS, GROUPED, LAYER };

/* The lines with --batch-invariant are for the calls of warpmill.deep_gemm, which take no bias. */
static const struct {
    uint32_t form;
    int use;
    const char *operation;
} WAYS[] = {
    {IN_16_BITS, LINEAR, "gemm"},
    {IN_16_BITS, LINEAR, "gemm --batch-invariant"},
    {IN_16_BITS, OFFSETS, "segment-gemm"},
    {IN_16_BITS, GROUPED, "contiguous-gemm --batch-invariant"},
    {IN_16_BITS, GROUPED, "masked-gemm --batch-invariant"},
    {BY_BLOCK, LINEAR, "fp8-gemm"},
    {BY_BLOCK, LINEAR, "fp8-gemm --batch-invariant"},
    {BY_BLOCK, OF_TOKENS, "fp8-gemm"},
    {BY_BLOCK, OFFSETS, "fp8-offsets"},
    {BY_BLOCK, GROUPED, "fp8-contiguous"},
    {BY_BLOCK, GROUPED, "fp8-masked"},
    {BY_BLOCK, LAYER, "moe --b-type e4m3"},
    {BY_POWERS, LINEAR, "fp8-gemm --power-of-two-scales"},
    {BY_POWERS, GROUPED, "fp8-contiguous --power-of-two-scales"},
    {BY_POWERS, GROUPED, "fp8-masked --power-of-two-scales"},
    {BY_POWERS, LAYER, "moe --b-type e4m3 --power-of-two-scales"},
    {BY_ROW, LINEAR, "fp8-gemm --b-scale-rows 1"},
    {BY_ROW, OFFSETS, "fp8-offsets --b-scale-rows 1"},
    {BY_ROW, GROUPED, "fp8-contiguous --b-scale-rows 1"},
    {BY_ROW, GROUPED, "fp8-masked --b-scale-rows 1"},
    {BY_ROW, LAYER, "moe --b-type e4m3 --b-scale-rows 1"},
    {BY_TENSOR, LINEAR, "gemm --a-type e4m3"},
    {BY_TENSOR, OF_TOKENS, "fp8-gemm --b-format e4m3/tensor"},
    {BY_TENSOR, LAYER, "moe --b-format e4m3/tensor"},
    {BY_CHANNEL, OF_TOKENS, "fp8-gemm --b-format e4m3/channel/fp32"},
    {BY_CHANNEL, LAYER, "moe --b-format e4m3/channel/fp32"},
    {BY_64, OF_TOKENS, "fp8-gemm --b-format e4m3/64x64/fp32"},
    {BY_64, LAYER, "moe --b-format e4m3/64x64/fp32"},
    {BY_32, OF_TOKENS, "fp8-gemm --b-format e4m3/32x32/fp32"},
    {BY_32, LAYER, "moe --b-format e4m3/32x32/fp32"},
    {IN_MXFP8, OF_TOKENS, "fp8-gemm --b-format e4m3/1x32/uint8"},
    {IN_MXFP8, LAYER, "moe --b-format e4m3/1x32/uint8"},
};

static void add_ways(wm_model *m, uint32_t forms, int use, int64_t groups, int64_t n, int64_t k, const char *flags) {
    for (size_t i = 0; i < WM_COUNT(WAYS); i++) {
        if (!(WAYS[i].form & forms) || WAYS[i].use != use || (*flags && strstr(WAYS[i].operation, "--batch-invariant")))
            continue;
        char of_tokens[96];
        snprintf(of_tokens, sizeof of_tokens, "%s --a-type %s", WAYS[i].operation, m->half);
        wm_add_line(m, use == OF_TOKENS ? of_tokens : WAYS[i].operation, groups, n, k, flags);
    }
}

/* Engines often add a bias later, or on one GPU only, so such a layer is also listed without it. */
static void add_linear(wm_model *m, uint32_t forms, int64_t n, int64_t k, bool has_bias) {
    for (int biased = 0; biased <= has_bias; biased++)
        for (int use = LINEAR; use <= OF_TOKENS; use++)
            add_ways(m, forms, use, 0, n, k, biased ? " --bias" : "");
}

void wm_add_linear(wm_model *m, int64_t n, int64_t k, bool has_bias) {
    add_linear(m, m->linear_forms, n, k, has_bias);
    wm_add_packed_linear(m, n, k, has_bias);
}

void wm_add_half_linear(wm_model *m, int64_t n, int64_t k, bool has_bias) { add_linear(m, IN_16_BITS, n, k, has_bias); }

/* torch.cumsum makes offsets of int64, and the engines make them of int32. */
static void add_grouped(wm_model *m, int64_t groups, int64_t n, int64_t k) {
    static const char *const FLAGS[] = {"", " --index-type int64", " --bias", " --index-type int64 --bias"};
    for (int i = 0; i < (m->traits & EXPERT_BIAS ? 4 : 2); i++) {
        add_ways(m, m->expert_forms, OFFSETS, groups, n, k, FLAGS[i]);
        if (m->traits & EXPERTS_BY_K && m->expert_forms & IN_16_BITS)
            wm_add_line(m, "segment-gemm --order nn", groups, n, k, FLAGS[i]);
    }
    add_ways(m, m->expert_forms, GROUPED, groups, n, k, "");
}

void wm_add_experts(wm_model *m, int64_t groups, int64_t width, int64_t hidden) {
    add_grouped(m, groups, m->traits & UNGATED ? width : 2 * width, hidden);
    add_grouped(m, groups, hidden, width);
    wm_add_packed_experts(m, groups, width, hidden);
    if (m->traits & UNGATED)
        return;
    add_ways(m, m->expert_forms, LAYER, groups, width, hidden, "");
    if (m->expert_forms & IN_16_BITS)
        wm_add_line(m, strcmp(m->half, "bf16") ? "moe --b-type fp16" : "moe --b-type bf16", groups, width, hidden, "");
}
