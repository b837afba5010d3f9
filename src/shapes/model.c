#include "shapes/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"

enum { LARGEST_SIZE = 1 << 24 }; /* so that sums of products of two stay far from overflowing */

typedef struct {
    const char *outer, *inner; /* the whole configuration, and that of its language model */
    const char *half;          /* the 16-bit type */
    bool uses_fp8;
    int64_t hidden, tensor_parallel, expert_parallel;
    wm_text *list;
    wm_status status; /* the first fault; after one, the list is of no use */
} model;

static const char *member(const model *m, const char *name) {
    const char *value = wm_json_member(m->inner, name);
    return value ? value : wm_json_member(m->outer, name);
}

static bool is_text(const char *value, const char *text) {
    return value && wm_skip(&value, "\"") && wm_skip(&value, text) && *value == '"';
}

/* `otherwise` if it is missing or 0. If that is negative, it is required. */
static int64_t size_of(model *m, const char *name, int64_t otherwise) {
    const char *value = wm_json_member(m->inner, name), *end = value;
    int64_t size = 0;
    const bool is_size = !value || (wm_read_number(&end, LARGEST_SIZE, &size) && end == value + wm_json_length(value));
    if (!is_size && m->status == WM_OK)
        m->status = WM_INVALID("%s is %.*s: it must be a whole number from 0 to %d", name,
                               wm_json_length(value) < 40 ? (int)wm_json_length(value) : 40, value, LARGEST_SIZE);
    if (!size && otherwise < 0 && m->status == WM_OK)
        m->status = WM_INVALID("%s is missing or 0: it is needed, at the top or in text_config", name);
    return size ? size : otherwise < 0 ? 1 : otherwise;
}

static int64_t share_of(model *m, const char *what, int64_t size, const char *flag, int64_t parts) {
    if (size % parts && m->status == WM_OK)
        m->status = WM_INVALID("%s is %" PRId64 ": it must divide %s, %" PRId64, flag, parts, what, size);
    return size / parts;
}

/* `operation` is followed by any flags but those of its size and type. */
static void add_line(const model *m, const char *operation, int64_t groups, int64_t n, int64_t k) {
    wm_append(m->list, "%s --n %" PRId64 " --k %" PRId64, operation, n, k);
    if (groups)
        wm_append(m->list, " --groups %" PRId64, groups);
    if (strcmp(m->half, "bf16") != 0 && strncmp(operation, "hc-", 3) != 0 && strncmp(operation, "mqa-", 4) != 0)
        wm_append(m->list, " --%c-type %s", strncmp(operation, "fp8-", 4) ? 'a' : 'd', m->half);
    wm_append(m->list, "\n");
}

/* The second line is for the calls of warpmill.deep_gemm. */
static void add_half_linear(const model *m, int64_t n, int64_t k) {
    add_line(m, "gemm", 0, n, k);
    add_line(m, "gemm --batch-invariant", 0, n, k);
}

static void add_linear(const model *m, int64_t n, int64_t k) {
    if (!m->uses_fp8) {
        add_half_linear(m, n, k);
        return;
    }
    add_line(m, "fp8-gemm", 0, n, k);
    if (!strcmp(m->half, "bf16"))
        add_line(m, "fp8-gemm --a-type bf16", 0, n, k);
}

/* Engines fuse the projections that read the same input, and transformers keeps them apart. Both ways are listed. */
static void add_latent_attention(model *m, int64_t heads, int64_t kv_rank) {
    const int64_t q_rank = size_of(m, "q_lora_rank", 0), rope = size_of(m, "qk_rope_head_dim", 0);
    const int64_t nope = size_of(m, "qk_nope_head_dim", -1), value = size_of(m, "v_head_dim", -1);
    if (q_rank) {
        add_linear(m, q_rank + kv_rank + rope, m->hidden);
        add_linear(m, q_rank, m->hidden);
    }
    add_linear(m, kv_rank + rope, m->hidden);
    add_linear(m, heads * (nope + rope), q_rank ? q_rank : m->hidden);
    add_linear(m, heads * (nope + value), kv_rank);
    add_linear(m, m->hidden, heads * value);
}

static void add_attention(model *m) {
    const int64_t all_heads = size_of(m, "num_attention_heads", -1), kv_rank = size_of(m, "kv_lora_rank", 0);
    const int64_t heads = share_of(m, "num_attention_heads", all_heads, "tp", m->tensor_parallel);
    if (kv_rank) {
        add_latent_attention(m, heads, kv_rank);
        return;
    }
    /* With fewer of these than GPUs, each GPU has a copy of one. */
    const int64_t kv_heads = (size_of(m, "num_key_value_heads", all_heads) - 1) / m->tensor_parallel + 1;
    const int64_t width = size_of(m, "head_dim", m->hidden / all_heads);
    add_linear(m, (heads + 2 * kv_heads) * width, m->hidden);
    add_linear(m, heads * width, m->hidden);
    add_linear(m, kv_heads * width, m->hidden);
    add_linear(m, m->hidden, heads * width);
}

/* DeepSeek-V3.2's, which every GPU has whole. */
static void add_indexer(model *m) {
    const int64_t heads = size_of(m, "index_n_heads", 0);
    if (!heads)
        return;
    const int64_t depth = size_of(m, "index_head_dim", -1);
    add_linear(m, heads * depth, size_of(m, "q_lora_rank", m->hidden));
    add_linear(m, depth, m->hidden);
    add_half_linear(m, heads, m->hidden);
    add_line(m, "mqa-logits", 0, heads, depth);
    add_line(m, "mqa-logits --paged", 0, heads, depth);
}

static void add_feed_forward(model *m, const char *what, int64_t whole_width) {
    const int64_t width = share_of(m, what, whole_width, "tp", m->tensor_parallel);
    if (!width)
        return;
    add_linear(m, 2 * width, m->hidden);
    add_linear(m, width, m->hidden);
    add_linear(m, m->hidden, width);
}

static void add_experts(model *m) {
    static const char *const OPERATIONS[2][3] = {
        {"segment-gemm", "contiguous-gemm --batch-invariant", "masked-gemm --batch-invariant"},
        {"fp8-offsets", "fp8-contiguous", "fp8-masked"}};
    const int64_t experts =
        size_of(m, "n_routed_experts", size_of(m, "num_experts", size_of(m, "num_local_experts", 0)));
    if (!experts && m->expert_parallel > 1 && m->status == WM_OK)
        m->status = WM_INVALID("ep is %" PRId64 ": it must be 1, as the model has no experts", m->expert_parallel);
    if (!experts)
        return;
    const int64_t whole_width =
        size_of(m, "moe_intermediate_size", size_of(m, "expert_ffn_hidden_size", size_of(m, "intermediate_size", 0)));
    const int64_t groups = share_of(m, "the number of experts", experts, "ep", m->expert_parallel);
    const int64_t width =
        share_of(m, "an expert's width", whole_width ? whole_width : size_of(m, "intermediate_size", -1), "tp",
                 m->expert_parallel > 1 ? 1 : m->tensor_parallel);
    for (size_t i = 0; i < WM_COUNT(OPERATIONS[0]); i++) {
        add_line(m, OPERATIONS[m->uses_fp8][i], groups, 2 * width, m->hidden);
        add_line(m, OPERATIONS[m->uses_fp8][i], groups, m->hidden, width);
    }
    char layer[32];
    snprintf(layer, sizeof layer, "moe --b-type %s", m->uses_fp8 ? "e4m3" : m->half);
    add_line(m, layer, groups, width, m->hidden);
    add_half_linear(m, experts, m->hidden);
    add_feed_forward(m, "the shared experts' width",
                     size_of(m, "shared_expert_intermediate_size", size_of(m, "n_shared_experts", 0) * whole_width));
}

wm_status wm_list_layers(const char *json, const wm_deployment *deployment, wm_text *list) {
    model m = {.tensor_parallel = deployment->tensor_parallel ? deployment->tensor_parallel : 1,
               .expert_parallel = deployment->expert_parallel ? deployment->expert_parallel : 1,
               .list = list};
    WM_TRY(wm_open_json(json, &m.outer));
    const char *text_config = wm_json_member(m.outer, "text_config");
    m.inner = text_config ? text_config : m.outer;
    const char *type = member(&m, "dtype") ? member(&m, "dtype") : member(&m, "torch_dtype");
    m.half = is_text(type, "float16") ? "fp16" : "bf16";
    m.uses_fp8 =
        deployment->uses_fp8 || is_text(wm_json_member(member(&m, "quantization_config"), "quant_method"), "fp8");
    m.hidden = size_of(&m, "hidden_size", -1);

    add_attention(&m);
    add_indexer(&m);
    add_feed_forward(&m, "intermediate_size", size_of(&m, "intermediate_size", size_of(&m, "ffn_hidden_size", 0)));
    add_experts(&m);
    const int64_t words = size_of(&m, "vocab_size", 0), streams = size_of(&m, "hc_mult", 0);
    if (words)
        add_half_linear(&m, (words - 1) / m.tensor_parallel + 1, m.hidden);
    for (int64_t splits = 1; streams && splits <= 128; splits *= 2)
        add_line(&m, "hc-prenorm", splits, (2 + streams) * streams, streams * m.hidden);
    return m.status;
}
