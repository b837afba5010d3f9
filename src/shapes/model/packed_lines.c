/* The lines of layers with 4-bit or INT8 weights. Those state all that `linear` and `moe` compile in. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "plan/format.h"
#include "shapes/model/reader.h"
#include "shared/route_keys.h"

#define TOP_K "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts moe_top_k moe_topk moe_k"

/* Where tensor parallelism cuts through a group of INT4, its scale is repeated for groups that fit. */
static u64 formats_for(const wm_model *m, wm_part part, int64_t k) {
    u64 set = m->four_bit.formats[part];
    for (i32 i = FORMAT_COUNT; m->four_bit.has_groups && m->tensor_parallel > 1 && k % 32 == 0 && i--;) {
        const wm_format f = wm_formats[i];
        if (wm_is_among(f, m->four_bit.formats[part]) && wm_is_packed(f.type) && k % f.block_depth)
            set |= (u64)1 << (i - (f.block_depth == 128 && k % 64 ? 2 : 1));
    }
    return set;
}

typedef struct {
    const char *name;
    int64_t groups, n, k;
} layer;

static void add_lines(wm_model *m, u64 formats, layer l, const char *flags) {
    const u32 scale_types = m->four_bit.scale_types | 1U << (strcmp(m->half, "bf16") ? TYPE_FP16 : TYPE_BF16);
    for (i32 i = 0; i < 3 * FORMAT_COUNT; i++) {
        wm_format f = wm_formats[i / 3];
        f.scale_type = TYPE_BF16 + i % 3;
        const bool is_usual = f.type == TYPE_INT8  ? f.scale_type == TYPE_FP32
                              : wm_is_e2m1(f.type) ? i % 3 == 0
                                                   : (scale_types >> f.scale_type & 1) != 0;
        if (!wm_is_among(f, formats) || !is_usual)
            continue;
        char operation[96];
        const bool is_in_fp8 = m->four_bit.precision && f.number == FORMAT_MXFP4;
        snprintf(operation, sizeof operation, "%s --b-format %s%s", l.name,
                 wm_usual_name_of_format(is_in_fp8 ? wm_formats[FORMAT_MXFP4_FOR_FP8] : f).text,
                 is_in_fp8 ? " --precision fp8" : "");
        wm_add_line(m, operation, l.groups, l.n, l.k, flags);
    }
}

void wm_add_packed_linear(wm_model *m, int64_t n, int64_t k, bool has_bias) {
    for (int biased = 0; biased <= has_bias; biased++)
        add_lines(m, formats_for(m, m->part, k), (layer){"linear", 0, n, k}, biased ? " --bias" : "");
}

/* NULL if `moe` lacks it. */
static const char *flag_of_activation(wm_model *m) {
    const char *name = wm_key(m, "mlp_hidden_act hidden_activation hidden_act");
    if (!name || wm_json_is(name, "silu swish swiglu swigluoai"))
        return "";
    if (wm_json_is(name, "gelu_pytorch_tanh gelu_new gelu_tanh"))
        return " --activation gelu-tanh";
    if (wm_json_is(name, "gelu relu2"))
        return wm_json_is(name, "gelu") ? " --activation gelu" : " --activation relu2";
    wm_note(m, "it leaves out the quantised experts, as moe lacks the activation %.*s", SHOWN(name));
    return NULL;
}

/* An engine may give `moe` the logits, unless the model routes in a way that it lacks. */
static void add_routing(wm_model *m, u64 formats, layer l, int64_t top_k, const char *flags) {
    const int64_t experts = l.groups * m->expert_parallel, groups = wm_size(m, "n_group num_expert_group", 1);
    const int64_t top_groups = wm_size(m, "topk_group", 1);
    const char *score = wm_key(m, "scoring_func score_function"), *method = wm_key(m, "topk_method");
    const bool is_sigmoid = score ? wm_json_is(score, "sigmoid") : wm_key(m, "n_group") != NULL;
    if (!top_k || m->traits & OWN_ROUTER || (score && !wm_json_is(score, "softmax sigmoid")) ||
        experts > MOST_ROUTED_EXPERTS || groups > MOST_EXPERT_GROUPS || experts % groups || top_groups > groups ||
        top_k > experts / groups * top_groups)
        return;
    const bool has_bias = method ? wm_json_is(method, "noaux_tc") : is_sigmoid;
    const bool renormalizes = wm_is_on(m, "norm_topk_prob", true);
    char all[320], grouping[64] = "";
    if (top_groups < groups)
        snprintf(grouping, sizeof grouping, " --expert-groups %" PRId64 ",%" PRId64, groups, top_groups);
    for (int is_wide = 0; is_wide <= 1; is_wide++) {
        snprintf(all, sizeof all, "%s --logits %s%s%s%s%s", flags, is_wide ? "fp32" : m->half,
                 is_sigmoid ? " --sigmoid" : "", renormalizes ? " --renormalize" : "",
                 has_bias ? " --ranking-bias fp32" : "", grouping);
        add_lines(m, formats, l, all);
    }
}

void wm_add_packed_experts(wm_model *m, int64_t groups, int64_t width, int64_t hidden) {
    const u64 formats = formats_for(m, EXPERT_PART, m->expert_parallel > 1 ? 0 : width);
    const char *activation = formats ? flag_of_activation(m) : NULL;
    if (!activation)
        return;
    /* Tensor parallelism can cut FP4 only between its groups, which leaves the last GPU the rest. */
    const int64_t unit = m->tensor_parallel == 1 || m->expert_parallel > 1 ? 1
                         : formats & WM_FORMAT(MXFP4)                      ? 32
                         : formats & WM_FORMAT(NVFP4)                      ? 16
                                                                           : 1;
    const layer routed = {"moe", groups, (width + unit - 1) / unit * unit, hidden};
    const layer last = {"moe", groups, width - (m->tensor_parallel - 1) * (routed.n - width), hidden};
    const int64_t top_k = wm_size(m, TOP_K, 0);
    char form[96], all_experts[48] = "", flags[192];
    if (m->expert_parallel > 1)
        snprintf(all_experts, sizeof all_experts, " --all-experts %" PRId64, groups * m->expert_parallel);
    /* transformers keeps the biases of such experts in FP32. */
    for (int is_wide = 0; is_wide <= ((m->traits & EXPERT_BIAS) != 0); is_wide++) {
        snprintf(form, sizeof form, "%s%s%s", activation,
                 m->traits & UNGATED       ? " --gate none"
                 : m->traits & INTERLEAVED ? " --gate interleaved"
                                           : "",
                 is_wide                   ? " --bias --bias-type fp32"
                 : m->traits & EXPERT_BIAS ? " --bias"
                                           : "");
        snprintf(flags, sizeof flags, " --top-k %" PRId64 "%s%s", top_k ? top_k : 1, all_experts, form);
        add_lines(m, formats, routed, flags);
        if (last.n > 0)
            add_lines(m, formats, last, flags);
        add_routing(m, formats, routed, top_k, flags);
        if (!is_wide && m->expert_parallel > 1)
            add_lines(m, formats, (layer){"moe-masked", groups, width, hidden}, form);
    }
}
