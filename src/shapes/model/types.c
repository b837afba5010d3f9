/* The types of model whose lists tests/tools/test_models.py compares with the models that transformers builds. */
#include "shapes/model/reader.h"

enum {
    QWEN_NEXT = HEAD_DIM | GATE_IN_QUERY | SHARED | SHARED_GATE,
    GPT_OSS = HEAD_DIM | QKV_BIAS | WIDE_EXPERTS | EXPERT_BIAS | EXPERTS_BY_K,
};

static const struct {
    const char *names;
    uint32_t traits;
    const char *left_out;
    const char *keys; /* Where one is missing, the type has a default that the list lacks. */
} TYPES[] = {
    {"llama mistral granite olmo2 phi3", .traits = DENSE},
    {"qwen3 gemma gemma2 gemma3_text", .traits = DENSE | HEAD_DIM},
    {"gemma4_text", .traits = DENSE | HEAD_DIM, .keys = "intermediate_size hidden_size_per_layer_input"},
    {"qwen2", .traits = DENSE | QKV_BIAS | PLAIN_OUTPUT},
    {"qwen3_5_text", .traits = DENSE | HEAD_DIM | GATE_IN_QUERY},
    {"longcat_flash", .keys = "ffn_hidden_size zero_expert_num"},
    {"qwen3_moe qwen3_omni_moe_text qwen3_vl_moe_text", .traits = 0},
    {"mellum", .traits = HEAD_DIM},
    {"axk1 deepseek_ocr2_text deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_vl_moe_text exaone_moe "
     "glm4_moe_lite glm_moe_dsa kimi_k2 kimi_linear mistral4 unlimited_ocr_text",
     .traits = SHARED},
    {"flint hy_v3 kolibri1 lara_mini solar_open", .traits = HEAD_DIM | SHARED},
    {"dbrx flex_olmo granitemoe granitemoe_swa granitemoeshared mixtral olmoe phimoe", .traits = WIDE_EXPERTS},
    {"cohere2_moe minimax_m2", .traits = HEAD_DIM | WIDE_EXPERTS},
    {"gpt_oss", .traits = GPT_OSS | INTERLEAVED},
    {"openai_privacy_filter", .traits = GPT_OSS},
    {"qwen3_5_moe_text qwen3_next", .traits = QWEN_NEXT},
    {"qwen4_exp_text qwen4_moe_text", .traits = QWEN_NEXT, "hyper-connections, indexers and embeddings by layer"},
    {"qwen2_moe", .traits = QKV_BIAS | PLAIN_OUTPUT | SHARED | SHARED_GATE},
    {"afmoe", .traits = HEAD_DIM | SHARED | GATE_BY_VALUE, .keys = "intermediate_size"},
    {"aria_text", .traits = WIDE_EXPERTS | SHARED | EXPERTS_BY_K},
    {"axk2", .traits = SHARED | OWN_ATTENTION, "attention and gated norms", "q_lora_rank"},
    {"bailing_hybrid", .traits = SHARED | GATE_BY_HEAD | FULL_RANK_GATES},
    {"beam", .traits = HEAD_DIM | GATE_BY_VALUE},
    {"deepseek_v4", .traits = SHARED | FP4_EXPERTS, "the head of the hyper-connections"},
    {"diffusion_gemma_text", .traits = HEAD_DIM, .keys = "intermediate_size"},
    {"doge", .traits = DENSE, "the projections for masks"},
    {"dots3_note_text", .traits = SHARED | GATE_BY_HEAD, .keys = "kv_lora_rank"},
    {"laguna step3p5", .traits = HEAD_DIM | SHARED | GATE_BY_HEAD},
    {"ernie4_5_moe", .traits = SHARED, .keys = "intermediate_size"},
    {"ergo", .traits = SHARED | UNGATED | EXPERTS_BY_K},
    {"glm4_moe", .traits = SHARED | PLAIN_OUTPUT},
    {"glm4v_moe_text", .traits = SHARED | QKV_BIAS | PLAIN_OUTPUT},
    {"glm5_next_text", .traits = SHARED},
    {"granitemoehybrid", .traits = WIDE_EXPERTS | SHARED, "Mamba layers"},
    {"hunyuan_v1_moe", .traits = WIDE_EXPERTS | ALSO_DENSE},
    {"hy_v4 hy_v4_vl_text", .traits = SHARED | GATE_BY_VALUE | OWN_STREAMS, "hyper-connections"},
    {"inkling_text", .traits = HEAD_DIM | SHARED, "the projections for positions",
     "shared_expert_sink swa_num_key_value_heads"},
    {"inkling2_text inkling2_loop_text", .traits = HEAD_DIM | GATE_BY_VALUE,
     "the projections for positions, sinks and gates", "unpadded_vocab_size"},
    {"jamba", .traits = WIDE_EXPERTS | ALSO_DENSE, "Mamba layers"},
    {"jetmoe", .traits = WIDE_EXPERTS | OWN_ATTENTION, "attention and its experts"},
    {"kolibri1_1", .traits = HEAD_DIM | SHARED, .keys = "mlp_only_intermediate_size"},
    {"lfm2_moe", .traits = 0, "the projections of short convolutions", "intermediate_size"},
    {"llama4_text", .traits = HEAD_DIM | WIDE_EXPERTS | ALSO_DENSE | EXPERTS_BY_K, .keys = "intermediate_size_mlp"},
    {"mimo_v2_flash", .traits = HEAD_DIM | DOUBLE_KV},
    {"minicpm5_moe", .traits = HEAD_DIM | SHARED | GATE_IN_QUERY},
    {"minimax", .traits = WIDE_EXPERTS, "linear attention"},
    {"minimax_m3_vl_text", .traits = HEAD_DIM | WIDE_EXPERTS | SHARED | OWN_INDEXER, "indexers"},
    {"mistral_large4_text", .traits = SHARED, "attention without rotary positions"},
    {"muse_spark_text", .traits = HEAD_DIM | GATE_BY_VALUE, .keys = "moe_hidden_size"},
    {"nemotron_h", .traits = HEAD_DIM | SHARED | UNGATED, "Mamba layers", "intermediate_size"},
    {"zaya", .traits = OWN_ATTENTION | OWN_ROUTER, "attention and routers"},
    {"nllb-moe switch_transformers vitpose_backbone", .traits = UNREADABLE},
};

void wm_read_model_type(wm_model *m, const char *type) {
    for (size_t i = 0; i < WM_COUNT(TYPES); i++)
        if (wm_json_is(type, TYPES[i].names)) {
            m->traits = KNOWN | TYPES[i].traits;
            if (TYPES[i].left_out)
                wm_note(m, "it leaves out %s", TYPES[i].left_out);
            wm_note_missing(m, TYPES[i].keys);
        }
    if (type && m->traits & UNREADABLE)
        REFUSE(m, "model_type is %.*s, whose layers are not understood: give a list of shapes", SHOWN(type));
    if (type && !m->traits)
        wm_note(m, "model_type %.*s is not known, so its layers were taken to be of the usual kinds", SHOWN(type));
}
