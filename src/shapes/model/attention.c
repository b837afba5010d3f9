/* The projections of attention. Engines fuse those that read the same input, and transformers keeps them apart. Both
 * ways are listed. */

#include "shapes/model/reader.h"

#define HEADS "num_attention_heads n_heads"
#define KV_HEADS "kv_n_heads num_key_value_heads num_attention_groups"

static int64_t share_of_key(wm_model *m, const char *name) { return wm_share(m, name, wm_size(m, name, REQUIRED)); }

static void add_output(wm_model *m, int64_t heads, int64_t value, bool has_bias) {
    if (m->traits & (GATE_BY_VALUE | GATE_BY_HEAD))
        wm_add_linear(m, m->traits & GATE_BY_HEAD ? heads : heads * value, m->hidden, false);
    wm_add_linear(m, m->hidden, heads * value, has_bias && !(m->traits & PLAIN_OUTPUT));
}

static void add_latent(wm_model *m, int64_t heads, int64_t kv_rank, bool has_bias) {
    const int64_t q_rank = wm_key(m, "kv_source_layers") ? 0 : wm_usual_size(m, "q_lora_rank", 0);
    const int64_t rope = wm_usual_size(m, "qk_rope_head_dim", 0), nope = wm_size(m, "qk_nope_head_dim", REQUIRED);
    const int64_t value = wm_size(m, "v_head_dim", REQUIRED);
    if (q_rank) {
        wm_add_linear(m, q_rank + kv_rank + rope, m->hidden, has_bias);
        wm_add_linear(m, q_rank, m->hidden, has_bias);
    }
    wm_add_linear(m, kv_rank + rope, m->hidden, has_bias);
    wm_add_linear(m, heads * (nope + rope), q_rank ? q_rank : m->hidden, false);
    wm_add_linear(m, heads * (nope + value), kv_rank, false);
    add_output(m, heads, value, has_bias);
}

/* DeepSeek-V4's. Its compressors are as wide as a head, or twice that. */
static void add_compressed(wm_model *m, int64_t heads, int64_t o_rank) {
    const int64_t q_rank = wm_size(m, "q_lora_rank", REQUIRED), width = wm_size(m, "head_dim", REQUIRED);
    const int64_t groups = share_of_key(m, "o_groups");
    wm_add_linear(m, q_rank + width, m->hidden, false);
    wm_add_linear(m, q_rank, m->hidden, false);
    wm_add_linear(m, width, m->hidden, false);
    wm_add_linear(m, heads * width, q_rank, false);
    wm_add_line(m, "gemm", groups, o_rank, heads * width / (groups ? groups : 1), "");
    wm_add_linear(m, m->hidden, groups * o_rank, false);
    wm_add_half_linear(m, width, m->hidden, false);
    wm_add_half_linear(m, 2 * width, m->hidden, false);
}

static void add_grouped_query(wm_model *m, int64_t all_heads, int64_t all_kv_heads, bool has_bias) {
    /* With fewer of these than GPUs, each GPU has a copy of one. */
    const int64_t kv_heads = m->tensor_parallel % all_kv_heads ? wm_share(m, "num_key_value_heads", all_kv_heads) : 1;
    const int64_t width = (m->traits & HEAD_DIM ? wm_usual_size : wm_size)(m, "head_dim", m->hidden / all_heads);
    const int64_t value = (m->traits & DOUBLE_KV ? wm_usual_size : wm_size)(m, "v_head_dim", width);
    const int64_t heads = all_heads / m->tensor_parallel, queries = (m->traits & GATE_IN_QUERY ? 2 : 1) * heads * width;
    wm_add_linear(m, queries + kv_heads * (width + value), m->hidden, has_bias);
    wm_add_linear(m, queries, m->hidden, has_bias);
    wm_add_linear(m, kv_heads * width, m->hidden, has_bias);
    wm_add_linear(m, kv_heads * value, m->hidden, has_bias);
    add_output(m, heads, value, has_bias);
}

static void add_softmax_attention(wm_model *m) {
    const int64_t all_heads = wm_size(m, HEADS, REQUIRED), heads = wm_share(m, "num_attention_heads", all_heads);
    const int64_t kv_rank = wm_size(m, "kv_lora_rank", 0), o_rank = wm_size(m, "o_lora_rank", 0);
    const bool has_bias = wm_is_on(m, "attention_bias qkv_bias use_qkv_bias use_bias", m->traits & QKV_BIAS);
    if (kv_rank) {
        add_latent(m, heads, kv_rank, has_bias);
    } else if (o_rank) {
        add_compressed(m, heads, o_rank);
    } else {
        const int64_t kv_heads = wm_usual_size(m, KV_HEADS, all_heads);
        add_grouped_query(m, all_heads, kv_heads, has_bias);
        if (m->traits & DOUBLE_KV && !wm_has_key(m, "swa_num_key_value_heads"))
            add_grouped_query(m, all_heads, 2 * kv_heads, has_bias);
        return;
    }
    /* These follow from the others. */
    wm_key(m, KV_HEADS), wm_key(m, "head_dim"), wm_key(m, "qk_head_dim"), wm_key(m, "qk_rope_head_dim");
}

/* For layers in which the keys from `first` on take the place of the model's. */
static void add_variant(wm_model *m, size_t first) {
    if (m->key_count > first)
        add_softmax_attention(m);
    wm_drop_keys(m, first);
}

static void add_variants(wm_model *m) {
    static const char *const PREFIXES[] = {"swa_", "global_"};
    const size_t count = m->key_count;
    for (size_t p = 0; p < WM_COUNT(PREFIXES); p++) {
        for (size_t i = 0; i < count; i++) {
            const char *name = m->keys[i].item.name;
            if (wm_skip(&name, PREFIXES[p]) && *m->keys[i].item.value != 'n') {
                wm_add_key(m, name, m->keys[i].item.value);
                m->keys[i].is_read = true;
            }
        }
        if (p == 1 && wm_is_on(m, "attention_k_eq_v", true))
            wm_add_key(m, "num_key_value_heads\"", wm_key(m, "num_global_key_value_heads"));
        add_variant(m, count);
    }
    wm_add_keys(m, wm_key(m, "attention_other_setting"));
    add_variant(m, count);
    const char *by_layer[] = {wm_key(m, "per_layer_config"), wm_key(m, "num_attention_heads_per_layer")};
    for (size_t i = 0; i < WM_COUNT(by_layer); i++) {
        int layers = 0;
        for (wm_json_item item = {0}; m->status == WM_OK && wm_json_next(by_layer[i], &item);) {
            if (++layers > MOST_LAYERS)
                REFUSE(m, "it has more than %d layers", MOST_LAYERS);
            if (i == 0)
                wm_add_keys(m, item.value);
            else
                wm_add_key(m, "num_attention_heads\"", item.value);
            add_variant(m, count);
        }
    }
    if (by_layer[0]) /* That has it too. */
        wm_key(m, "num_sliding_attention_heads");
}

/* Qwen3-Next fuses the projections that Qwen3.5 keeps apart. */
static void add_gated_delta(wm_model *m) {
    const int64_t heads = share_of_key(m, "linear_num_value_heads");
    const int64_t values = heads * wm_size(m, "linear_value_head_dim", REQUIRED);
    const int64_t keys = share_of_key(m, "linear_num_key_heads") * wm_size(m, "linear_key_head_dim", REQUIRED);
    const int64_t widths[] = {2 * keys + 2 * values, 2 * keys + values, values, 2 * heads, heads};
    for (size_t i = 0; i < WM_COUNT(widths); i++)
        wm_add_linear(m, widths[i], m->hidden, false);
    wm_add_linear(m, m->hidden, values, false);
}

static void add_kimi_delta(wm_model *m, const char *all_heads, const char *head_dim) {
    const int64_t heads = wm_share(m, "linear_num_heads", wm_size_in(m, "linear_num_heads", all_heads));
    const int64_t width =
        head_dim ? wm_size_in(m, "linear_head_dim", head_dim) : wm_size(m, "linear_head_dim", REQUIRED);
    wm_add_linear(m, 3 * heads * width, m->hidden, false);
    wm_add_linear(m, heads * width, m->hidden, false);
    wm_add_linear(m, heads, m->hidden, false);
    wm_add_linear(m, m->hidden, heads * width, false);
    if (m->traits & FULL_RANK_GATES)
        return;
    wm_add_linear(m, width, m->hidden, false);
    wm_add_linear(m, heads * width, width, false);
}

/* DeepSeek-V3.2's or V4's, which every GPU has whole. */
static void add_indexer(wm_model *m, int64_t heads) {
    const int64_t depth = wm_size(m, "index_head_dim", REQUIRED);
    m->part = ATTENTION_PART;
    wm_add_linear(m, heads * depth, wm_size(m, "q_lora_rank", m->hidden), false);
    if (wm_key(m, "o_lora_rank"))
        wm_add_half_linear(m, 2 * depth, m->hidden, false);
    else
        wm_add_linear(m, depth, m->hidden, false);
    wm_add_half_linear(m, heads, m->hidden, false);
    wm_add_line(m, "mqa-logits", 0, heads, depth, "");
    wm_add_line(m, "mqa-logits --paged", 0, heads, depth, "");
    m->part = OTHER_PART;
}

void wm_add_attention(wm_model *m) {
    if (!(m->traits & OWN_ATTENTION)) {
        m->part = ATTENTION_PART;
        add_softmax_attention(m);
        add_variants(m);
        m->part = OTHER_PART;
    }
    const char *nested = wm_key(m, "linear_attn_config"), *heads = wm_json_member(nested, "num_heads");
    const char *flat = wm_key(m, "linear_num_heads"), *layers = wm_key(m, "layer_types");
    if (wm_key(m, "linear_num_value_heads"))
        add_gated_delta(m);
    else if (heads || flat)
        add_kimi_delta(m, heads ? heads : flat, wm_json_member(nested, "head_dim"));
    else if (!(m->traits & KNOWN) && (nested || wm_json_mentions(layers, "linear mamba conv")))
        wm_note(m, "it leaves out linear attention");
    if (m->traits & KNOWN && wm_key(m, "index_compression")) /* Kolibri's indexer has no weights. */
        wm_key(m, "index_num_heads");
    if (!(m->traits & OWN_INDEXER) && wm_size(m, "index_n_heads", 0))
        add_indexer(m, wm_size(m, "index_n_heads", 0));
}
