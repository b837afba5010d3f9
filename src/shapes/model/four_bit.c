/* Which parts of a model have 4-bit or INT8 weights, and in which formats. Only `linear` and `moe` take those. */
#include <string.h>

#include "base/text.h"
#include "plan/format.h"
#include "shapes/model/reader.h"

enum { ALL_PARTS = (1 << PARTS) - 1, WHOLE_ROWS = -1 };

static bool is_true(const char *value) { return value && (*value == 't' || *value == '1'); }

static int64_t number_in(wm_model *m, const char *name, const char *value, int64_t otherwise) {
    return !value                                                   ? otherwise
           : !strncmp(value, "-1", 2) && wm_json_length(value) == 2 ? -1
                                                                    : wm_size_in(m, name, value);
}

/* `format` is a bit, or 0 if no kernel reads it. */
static bool add_format(wm_model *m, unsigned parts, u64 format) {
    for (int part = 0; part < PARTS; part++)
        m->four_bit.formats[part] |= parts >> part & 1 ? format : 0;
    return format;
}

static unsigned parts_in_4_bits(const wm_model *m) {
    unsigned parts = 0;
    for (int part = 0; part < PARTS; part++)
        parts |= m->four_bit.formats[part] ? 1U << part : 0;
    return parts;
}

static u64 format_of_int4(wm_model *m, int64_t group, bool has_zeros) {
    if (group != WHOLE_ROWS && (!group || group % 32))
        return 0;
    m->four_bit.has_groups |= group != WHOLE_ROWS;
    return (u64)1 << wm_int4_format(has_zeros, group == WHOLE_ROWS ? WHOLE : group).number;
}

static void refuse_act_order(wm_model *m, const char *key, const char *value) {
    REFUSE(m, "%s is %.*s: no kernel reads act-order, in which g_idx gives each input its group", key, SHOWN(value));
}

static const char *setting(const char *own, const char *scheme, const char *names) {
    return wm_json_member(wm_json_member(own, names) ? own : scheme, names);
}

/* `own` is NULL, or has the settings in which some modules differ. */
static u64 format_of_awq_or_gptq(wm_model *m, const char *scheme, const char *own) {
    const int64_t group = number_in(m, "group_size", setting(own, scheme, "group_size q_group_size"), 128);
    const char *order = setting(own, scheme, "desc_act");
    const bool is_awq = wm_json_is(wm_json_member(scheme, "quant_method"), "awq");
    const char *zeros = setting(own, scheme, is_awq ? "zero_point" : "sym");
    if (number_in(m, "bits", setting(own, scheme, "bits w_bit"), 4) != 4)
        return 0;
    if (is_true(order) && group != WHOLE_ROWS && !is_true(setting(own, scheme, "static_groups")))
        refuse_act_order(m, "desc_act", order);
    m->four_bit.scale_types |= 1U << TYPE_FP16; /* Checkpoints have that, and vLLM converts it to the model's type. */
    return format_of_int4(m, group, is_awq == (!zeros || is_true(zeros)));
}

static bool read_awq_or_gptq(wm_model *m, const char *scheme) {
    const unsigned parts = is_true(wm_json_member(scheme, "lm_head")) ? ALL_PARTS : ALL_PARTS & ~(1U << HEAD_PART);
    if (!add_format(m, parts, format_of_awq_or_gptq(m, scheme, NULL)))
        return false;
    const char *rules = wm_json_member(scheme, "dynamic");
    bool may_spare = true; /* A module follows the first rule that it matches. */
    for (wm_json_item rule = {0}; wm_json_next(rules, &rule) && rule.name;) {
        const bool spares = !strncmp(rule.name, "\"-:", 3);
        may_spare &= spares;
        if (may_spare)
            wm_spare_part(m, rule.name);
        if (!spares && add_format(m, parts_in_4_bits(m), format_of_awq_or_gptq(m, scheme, rule.value)))
            continue;
        if (!spares)
            wm_note(m, "no kernel reads the weights of %.*s, so they are listed in 16 bits", SHOWN(rule.name));
        m->linear_forms |= IN_16_BITS;
        m->expert_forms |= wm_json_mentions(rule.name, "attn lm_head shared gate$") ? 0 : IN_16_BITS;
    }
    return true;
}

bool wm_read_four_bit_method(wm_model *m, const char *scheme) {
    const char *method = wm_json_member(scheme, "quant_method");
    if (wm_json_is(method, "mxfp4 gpt_oss_mxfp4")) {
        m->linear_forms |= IN_16_BITS;
        return add_format(m, 1U << EXPERT_PART, WM_FORMAT(MXFP4));
    }
    if (wm_json_is(wm_json_member(scheme, "quant_algo"), "NVFP4 W4A16_NVFP4"))
        return number_in(m, "group_size", wm_json_member(scheme, "group_size"), 16) == 16 &&
               add_format(m, ALL_PARTS, WM_FORMAT(NVFP4));
    return wm_json_is(method, "awq gptq") && read_awq_or_gptq(m, scheme);
}

/* Targets may be patterns, so this errs towards all parts. */
static unsigned parts_of_targets(const char *targets) {
    unsigned parts = 0;
    for (wm_json_item item = {0}; wm_json_next(targets, &item);)
        parts |= !wm_json_mentions(item.value, "experts") || wm_json_mentions(item.value, "attn ?!") ? ALL_PARTS
                 : wm_json_mentions(item.value, ".experts") && !wm_json_mentions(item.value, "shared")
                     ? 1U << EXPERT_PART
                     : 1U << EXPERT_PART | 1U << SHARED_PART;
    return parts ? parts : ALL_PARTS;
}

bool wm_read_four_bit_group(wm_model *m, const char *group) {
    const char *weights = wm_json_member(group, "weights"), *strategy = wm_json_member(weights, "strategy");
    const char *order = wm_json_member(weights, "actorder"), *symmetric = wm_json_member(weights, "symmetric");
    const char *type = wm_json_member(weights, "type");
    if (number_in(m, "num_bits", wm_json_member(weights, "num_bits"), 8) != 4)
        return false;
    const int64_t depth = wm_json_is(strategy, "channel") ? WHOLE_ROWS
                          : !strategy || wm_json_is(strategy, "group tensor_group")
                              ? number_in(m, "group_size", wm_json_member(weights, "group_size"), 0)
                              : 0;
    const unsigned parts = parts_of_targets(wm_json_member(group, "targets"));
    if (is_true(order) || wm_json_is(order, "group dynamic"))
        refuse_act_order(m, "actorder", order);
    if (wm_json_is(type, "float"))
        return add_format(m, parts, depth == 32 ? WM_FORMAT(MXFP4) : depth == 16 ? WM_FORMAT(NVFP4) : 0);
    const char *scales = wm_json_member(weights, "scale_dtype");
    for (i32 own = TYPE_BF16; own <= TYPE_FP32; own++)
        if (wm_json_mentions(scales, own == TYPE_BF16   ? "bfloat16"
                                     : own == TYPE_FP16 ? ".float16 \"float16"
                                                        : "float32"))
            m->four_bit.scale_types |= 1U << own;
    return (!type || wm_json_is(type, "int")) &&
           add_format(m, parts, format_of_int4(m, depth, symmetric && !is_true(symmetric)));
}

static bool is_symmetric_int8(wm_model *m, const char *values, const char *strategies) {
    const char *symmetric = wm_json_member(values, "symmetric");
    return wm_json_is(wm_json_member(values, "type"), "int") && (!symmetric || is_true(symmetric)) &&
           number_in(m, "num_bits", wm_json_member(values, "num_bits"), 8) == 8 &&
           wm_json_is(wm_json_member(values, "strategy"), strategies);
}

/* The engines spread a tensor's scale over its channels. */
bool wm_read_int8_group(wm_model *m, const char *group) {
    const char *weights = wm_json_member(group, "weights");
    return is_symmetric_int8(m, weights, "channel tensor") &&
           is_symmetric_int8(m, wm_json_member(group, "input_activations"), "token tensor") &&
           add_format(m, parts_of_targets(wm_json_member(group, "targets")),
                      WM_FORMAT(INT8_CHANNEL) | (is_symmetric_int8(m, weights, "tensor") ? WM_FORMAT(INT8_TENSOR) : 0));
}

/* DeepSeek-V4's scheme says FP8, which is true of all but its routed experts. */
void wm_read_expert_type(wm_model *m, const char *scheme) {
    const char *own = wm_key(m, "expert_dtype"), *type = own ? own : wm_json_member(scheme, "expert_dtype");
    const bool is_fp4 = wm_json_is(type, "fp4"), is_nv = wm_json_is(wm_json_member(scheme, "moe_quant_algo"), "NVFP4");
    const bool may_be_fp4 = !type && m->traits & FP4_EXPERTS && m->expert_forms & ~(u32)IN_16_BITS;
    if ((is_fp4 || may_be_fp4) && !m->four_bit.formats[EXPERT_PART])
        add_format(m, 1U << EXPERT_PART, is_nv ? WM_FORMAT(NVFP4) : WM_FORMAT(MXFP4));
    if (is_fp4)
        m->expert_forms &= IN_16_BITS;
    else if (type && !wm_json_is(type, "fp8"))
        wm_note(m, "expert_dtype is %.*s, but experts are listed in the form of the other weights", SHOWN(type));
}

/* Names, wildcards and regular expressions are compared without their punctuation. Any that says more, such as the
 * number of a layer, spares no whole part. */
void wm_spare_part(wm_model *m, const char *pattern) {
    static const char *const STARTS[] = {"re:", "-:", "model", "language_model", "model", "layers"};
    static const char *const NAMES[PARTS] = {[ATTENTION_PART] = "self_attn",
                                             "mlpgate|up|gate_up|down_proj mlpgate|up|down_proj",
                                             "shared_expert shared_experts mlpshared_expert mlpshared_experts",
                                             "lm_head lm_head$",
                                             "mlpexperts"};
    char words[128] = "";
    size_t count = 0;
    const size_t length = wm_json_length(pattern);
    for (size_t i = 1; i < length && length < sizeof words; i++)
        if (!strchr(".*\\()^", pattern[i]))
            words[++count] = pattern[i];
    const char *rest = words + 1;
    for (size_t i = 0; i < WM_COUNT(STARTS); i++)
        wm_skip(&rest, STARTS[i]);
    words[rest - words - 1] = '"';
    for (int part = ATTENTION_PART; part < PARTS; part++)
        if (wm_json_is(rest - 1, NAMES[part]))
            m->four_bit.formats[part] = 0;
}
