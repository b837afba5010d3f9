/* What the files that read a model's configuration share. */
#pragma once
#include "base/error.h"
#include "base/json.h"
#include "shapes/model.h"

/* What only `model_type` tells. */
enum {
    KNOWN = 1 << 0,
    UNREADABLE = 1 << 1,
    DENSE = 1 << 2,            /* it need not have experts */
    WIDE_EXPERTS = 1 << 3,     /* intermediate_size is their width */
    SHARED = 1 << 4,           /* it has shared experts by default */
    SHARED_GATE = 1 << 5,      /* one more output weighs them */
    ALSO_DENSE = 1 << 6,       /* a layer of the experts' width goes with them */
    UNGATED = 1 << 7,          /* feed-forward layers and experts have two matrices */
    EXPERT_BIAS = 1 << 8,      /* and the router's */
    EXPERTS_BY_K = 1 << 9,     /* transformers keeps their weights as [K, N] */
    HEAD_DIM = 1 << 10,        /* its default is not hidden_size / heads */
    QKV_BIAS = 1 << 11,        /* by default */
    PLAIN_OUTPUT = 1 << 12,    /* attention's last projection never has a bias */
    GATE_IN_QUERY = 1 << 13,   /* attention's output has a gate: from the queries' projection, */
    GATE_BY_VALUE = 1 << 14,   /* from one of its own, */
    GATE_BY_HEAD = 1 << 15,    /* or from one with an output for each head */
    DOUBLE_KV = 1 << 16,       /* sliding layers have twice the heads of keys and values */
    FULL_RANK_GATES = 1 << 17, /* in linear attention */
    OWN_ATTENTION = 1 << 18,   /* These four are of a kind that is not listed. */
    OWN_INDEXER = 1 << 19,
    OWN_ROUTER = 1 << 20,
    OWN_STREAMS = 1 << 21,
    INTERLEAVED = 1 << 22, /* the rows of its experts' gates and ups */
    FP4_EXPERTS = 1 << 23, /* by vLLM's default, beside FP8 */
};

/* The forms that a layer's weights may have. */
enum {
    IN_16_BITS = 1,
    BY_BLOCK = 1 << 1,
    BY_POWERS = 1 << 2,
    BY_ROW = 1 << 3, /* in groups of 128 */
    BY_TENSOR = 1 << 4,
    BY_CHANNEL = 1 << 5,
    BY_64 = 1 << 6,
    BY_32 = 1 << 7,
    IN_MXFP8 = 1 << 8,
};

/* The parts of a model that a scheme of 4 bits or of INT8 may take or spare. */
typedef enum { OTHER_PART, ATTENTION_PART, DENSE_PART, SHARED_PART, HEAD_PART, EXPERT_PART, PARTS } wm_part;

enum { MOST_KEYS = 1024, MOST_LAYERS = 1024 };

typedef struct {
    struct {
        wm_json_item item;
        bool is_read;
    } keys[MOST_KEYS]; /* of the language model; a later one hides an earlier one of the same name */
    size_t key_count;
    uint32_t traits, linear_forms, expert_forms;
    struct {
        uint64_t formats[PARTS]; /* a bit for each */
        uint32_t scale_types;    /* likewise: those that INT4's may have, beside the 16-bit type */
        bool has_groups;         /* of INT4, which are not whole rows */
        int32_t precision;       /* of MXFP4 */
    } four_bit;
    wm_part part;     /* that is being listed */
    const char *half; /* the 16-bit type */
    int64_t hidden, tensor_parallel, expert_parallel;
    wm_text *list, notes;
    wm_status status; /* the first fault; after one, the list is of no use */
} wm_model;

#define REFUSE(m, ...) ((m)->status = (m)->status == WM_OK ? WM_INVALID(__VA_ARGS__) : (m)->status)
/* For "%.*s". */
#define SHOWN(value) wm_json_length(value) < 60 ? (int)wm_json_length(value) : 60, value

/* keys.c. `names` has the spellings of a key, with spaces between, and the first that has a value counts. */
enum { REQUIRED = -1 };
void wm_add_key(wm_model *m, const char *name, const char *value); /* the name ends with a quotation mark */
void wm_add_keys(wm_model *m, const char *object);
const char *wm_key(wm_model *m, const char *names);    /* NULL if it is missing or null */
bool wm_has_key(const wm_model *m, const char *names); /* even if it is null */
bool wm_is_on(wm_model *m, const char *names, bool otherwise);
int64_t wm_size(wm_model *m, const char *names, int64_t otherwise);       /* `otherwise` if it is missing or 0 */
int64_t wm_usual_size(wm_model *m, const char *names, int64_t otherwise); /* a known type's lack of it is noted */
int64_t wm_size_in(wm_model *m, const char *names, const char *value);
int64_t wm_share(wm_model *m, const char *what, int64_t size); /* of one GPU, by tensor_parallel */
/* Adds to the warning, unless that already says so. */
void wm_note(wm_model *m, const char *format, ...) __attribute__((format(printf, 2, 3)));
void wm_note_missing(wm_model *m, const char *keys); /* These are different keys, or NULL. */
/* Drops the keys from `first` on, and notes those that nothing has read though they seem to give a layer's size. */
void wm_drop_keys(wm_model *m, size_t first);

/* types.c */
void wm_read_model_type(wm_model *m, const char *type);

/* weights.c */
void wm_read_quantization(wm_model *m, const char *scheme);
void wm_add_line(wm_model *m, const char *operation, int64_t groups, int64_t n, int64_t k, const char *flags);
void wm_add_linear(wm_model *m, int64_t n, int64_t k, bool has_bias);
void wm_add_half_linear(wm_model *m, int64_t n, int64_t k, bool has_bias); /* one that is never quantised */
void wm_add_experts(wm_model *m, int64_t groups, int64_t width, int64_t hidden);

/* four_bit.c. The first three tell whether they found a format that a kernel reads. */
bool wm_read_four_bit_method(wm_model *m, const char *scheme);
bool wm_read_four_bit_group(wm_model *m, const char *group); /* one of config_groups */
bool wm_read_int8_group(wm_model *m, const char *group);
void wm_read_expert_type(wm_model *m, const char *scheme);
void wm_spare_part(wm_model *m, const char *pattern); /* if that names all of one */

/* packed_lines.c */
void wm_add_packed_linear(wm_model *m, int64_t n, int64_t k, bool has_bias);
void wm_add_packed_experts(wm_model *m, int64_t groups, int64_t width, int64_t hidden);

/* attention.c */
void wm_add_attention(wm_model *m);
