#include "request.h"

#include <string.h>

#include "base/text.h"
#include "shared/numbers.h"

static wm_status read_size(const char *flag, const char *text, int64_t *value) {
    const char *at = text;
    if (!wm_read_number(&at, INT32_MAX, value) || *at)
        return WM_INVALID("%s is \"%s\": it must be a whole number from 0 to %d", flag, text, INT32_MAX);
    return WM_OK;
}

static wm_status read_sizes_of_m(const char *text, request *r) {
    const char *at = text;
    r->m_count = 0;
    do {
        if (r->m_count == MAX_SIZES_OF_M || !wm_read_number(&at, INT32_MAX, &r->ms[r->m_count]) || (*at && *at != ','))
            return WM_INVALID("--m is \"%s\": it must be up to %d whole numbers from 0 to %d, with commas between",
                              text, MAX_SIZES_OF_M, INT32_MAX);
        r->m_count++;
    } while (wm_skip(&at, ","));
    return WM_OK;
}

/* The words that a flag takes, by value. */
typedef struct {
    const char *words[TYPE_TF32 + 1], *rule;
} choices;

static const choices TYPES = {
    {[WM_E4M3] = "e4m3", "e5m2", "bf16", "fp16", "fp32", "int32", [WM_FP64] = "fp64", "int8", "tf32"},
    "e4m3, e5m2, bf16, fp16, tf32, fp32, fp64, int8 or int32"};
static const choices ORDERS = {{"nn", "nt", "tn", "tt"}, "nn, nt, tn or tt"};
static const choices ACTIVATIONS = {{"none", "relu", "leaky-relu", "gelu", "silu", "sigmoid", "tanh", "hardswish"},
                                    "none, relu, leaky-relu, gelu, silu, sigmoid, tanh or hardswish"};
static const choices SCHEDULES = {{"any", "data-parallel", "split-k", "stream-k"},
                                  "any, data-parallel, split-k or stream-k"};

static wm_status read_choice(const char *flag, const char *text, const choices *from, int32_t *value) {
    for (*value = 0; *value < (int32_t)WM_COUNT(from->words); ++*value)
        if (from->words[*value] && !strcmp(text, from->words[*value]))
            return WM_OK;
    return WM_INVALID("%s is \"%s\": it must be %s", flag, text, from->rule);
}

static wm_status read_device(const char *text, request *r) {
    const char *at = text;
    r->uses_cpu = !strcmp(text, "cpu");
    r->device_index = 0;
    if (r->uses_cpu || !strcmp(text, "cuda") ||
        (wm_skip(&at, "cuda:") && wm_read_number(&at, INT32_MAX, &r->device_index) && !*at))
        return WM_OK;
    return WM_INVALID("--device is \"%s\": it must be cpu, cuda or cuda:INDEX", text);
}

/* Exactly one of the pointers and `option_bit` is set, except for the two flags with readers of their own. */
typedef struct {
    const char *name;
    unsigned needs;
    uint32_t option_bit;
    int64_t *size;
    int32_t *choice;
    const choices *from; /* goes with `choice` */
    const char **text;
    bool *is_set;
} flag;

static wm_status apply_flag(const flag *f, const char *value, request *r) {
    if (f->size)
        return read_size(f->name, value, f->size);
    if (f->choice)
        return read_choice(f->name, value, f->from, f->choice);
    if (!f->text)
        return f->needs == TAKES_DEVICE ? read_device(value, r) : read_sizes_of_m(value, r);
    *f->text = value;
    return WM_OK;
}

/* Reads one flag, as "--name value" or "--name=value", and moves `at` to its last word. */
static wm_status read_flag(const char *command, unsigned takes, int count, char **words, int *at, request *r) {
    const flag flags[] = {
        {"--m", TAKES_PROBLEM, .size = NULL},
        {"--n", TAKES_PROBLEM, .size = &r->n},
        {"--k", TAKES_PROBLEM, .size = &r->k},
        {"--groups", TAKES_PROBLEM, .size = &r->groups},
        {"--expected-m", TAKES_PROBLEM, .size = &r->expected_m},
        {"--b-scale-rows", TAKES_PROBLEM, .size = &r->b_scale_rows},
        {"--sms", TAKES_PROBLEM, .size = &r->options.sm_budget},
        {"--a-type", TAKES_PROBLEM, .choice = &r->a_type, &TYPES},
        {"--b-type", TAKES_PROBLEM, .choice = &r->b_type, &TYPES},
        {"--d-type", TAKES_PROBLEM, .choice = &r->d_type, &TYPES},
        {"--order", TAKES_PROBLEM, .choice = &r->order, &ORDERS},
        {"--activation", TAKES_PROBLEM, .choice = &r->activation, &ACTIVATIONS},
        {"--schedule", TAKES_PROBLEM, .choice = &r->schedule, &SCHEDULES},
        {"--bias", TAKES_PROBLEM, .is_set = &r->has_bias},
        {"--accumulate", TAKES_PROBLEM, .is_set = &r->accumulates},
        {"--no-pdl", TAKES_PROBLEM, .option_bit = WM_NO_PDL},
        {"--constant-weights", TAKES_PROBLEM, .option_bit = WM_CONSTANT_WEIGHTS},
        {"--batch-invariant", TAKES_PROBLEM, .option_bit = WM_BATCH_INVARIANT},
        {"--arch", TAKES_ARCH, .text = &r->arch},
        {"--plan", TAKES_PLAN, .text = &r->options.plan},
        {"--all", TAKES_ALL, .is_set = &r->lists_all},
        {"--device", TAKES_DEVICE, .size = NULL},
    };
    for (const flag *f = flags; f < flags + WM_COUNT(flags); f++) {
        const char *rest = words[*at];
        if (!(f->needs & takes) || !wm_skip(&rest, f->name) || (*rest && *rest != '='))
            continue;
        if (f->is_set || f->option_bit) {
            r->options.flags |= f->option_bit;
            if (f->is_set)
                *f->is_set = true;
            return *rest ? WM_INVALID("%s takes no value", f->name) : WM_OK;
        }
        if (!*rest && *at + 1 == count)
            return WM_INVALID("%s needs a value", f->name);
        return apply_flag(f, *rest ? rest + 1 : words[++*at], r);
    }
    return WM_INVALID("`warpmill %s` has no option %s", command, words[*at]);
}

static wm_status read_operation(request *r) {
    static const struct {
        const char *name;
        operation kind;
        int32_t layout;
    } OPERATIONS[] = {
        {"fp8-gemm", FP8_GEMM, WM_DENSE},
        {"fp8-contiguous", FP8_GEMM, WM_CONTIGUOUS},
        {"fp8-offsets", FP8_GEMM, WM_OFFSETS},
        {"fp8-masked", FP8_GEMM, WM_MASKED},
        {"gemm", GEMM, WM_DENSE},
        {"segment-gemm", GEMM, WM_OFFSETS},
        {"k-grouped-gemm", GEMM, WM_K_OFFSETS},
        {"grouped-gemm", GROUPED_GEMM, WM_OFFSETS},
        {"hc-prenorm", PRENORM_GEMM, WM_DENSE},
    };
    for (size_t i = 0; r->operand && i < WM_COUNT(OPERATIONS); i++)
        if (!strcmp(r->operand, OPERATIONS[i].name)) {
            r->kind = OPERATIONS[i].kind;
            r->layout = OPERATIONS[i].layout;
            return WM_OK;
        }
    return WM_INVALID("the operation is \"%s\": it must be fp8-gemm, fp8-contiguous, fp8-offsets, fp8-masked, gemm, "
                      "segment-gemm, k-grouped-gemm, grouped-gemm or hc-prenorm",
                      r->operand ? r->operand : "");
}

/* Refuses a flag that the operation would ignore. */
static wm_status check_flags_apply(const request *r) {
    const bool is_plain = r->kind == GEMM || r->kind == GROUPED_GEMM;
    const struct {
        const char *name;
        bool is_given, applies;
    } flags[] = {
        {"--order", r->order >= 0, is_plain},
        {"--activation", r->activation, is_plain},
        {"--schedule", r->schedule, r->kind == GEMM},
        {"--b-scale-rows", r->b_scale_rows != SCALE_BLOCK, r->kind == FP8_GEMM},
        {"--bias", r->has_bias, r->kind == GEMM || r->kind == FP8_GEMM},
        {"--accumulate", r->accumulates, r->kind != PRENORM_GEMM},
    };
    for (size_t i = 0; i < WM_COUNT(flags); i++)
        if (flags[i].is_given && !flags[i].applies)
            return WM_INVALID("%s does not apply to %s", flags[i].name, r->operand);
    return WM_OK;
}

static void choose_defaults(request *r) {
    if (!r->a_type)
        r->a_type = r->kind == FP8_GEMM ? WM_E4M3 : WM_BF16;
    if (!r->b_type)
        r->b_type = r->kind == FP8_GEMM ? WM_E4M3 : r->kind == PRENORM_GEMM ? TYPE_TF32 : r->a_type;
    if (!r->d_type)
        r->d_type = r->b_type == WM_INT8     ? WM_INT32
                    : r->b_type == TYPE_TF32 ? WM_FP32
                    : wm_is_fp8(r->b_type)   ? WM_BF16
                                             : r->b_type;
    if (r->order < 0)
        r->order = r->layout == WM_K_OFFSETS ? 2 : 1;
    r->groups += r->groups == 0;
}

static wm_status check_problem(request *r) {
    WM_TRY(read_operation(r));
    if (!r->m_count || r->n < 0 || r->k < 0)
        return WM_INVALID("%s is missing: --m, --n and --k are all needed", !r->m_count ? "--m"
                                                                            : r->n < 0  ? "--n"
                                                                                        : "--k");
    if (r->kind == FP8_GEMM && r->layout == WM_DENSE && r->groups > 1)
        return WM_INVALID("--groups is %d: fp8-gemm has no groups", (int)r->groups);
    if (r->layout != WM_DENSE && r->groups < 1)
        return WM_INVALID("--groups is missing or 0: %s needs at least one", r->operand);
    if (r->b_scale_rows != 1 && r->b_scale_rows != 128)
        return WM_INVALID("--b-scale-rows is %d: it must be 128 or 1", (int)r->b_scale_rows);
    WM_TRY(check_flags_apply(r));
    choose_defaults(r);
    return WM_OK;
}

wm_status parse_request(const char *command, unsigned takes, int count, char **words, request *r) {
    *r = (request){
        .n = -1, .k = -1, .b_scale_rows = 128, .device_index = -1, .order = -1, .options = WM_INIT(wm_options)};
    for (int at = 0; at < count; at++) {
        if (words[at][0] == '-')
            WM_TRY(read_flag(command, takes, count, words, &at, r));
        else if (!r->operand && takes & (TAKES_PROBLEM | TAKES_WORD))
            r->operand = words[at];
        else
            return WM_INVALID("`warpmill %s` did not expect \"%s\"", command, words[at]);
    }
    return takes & TAKES_PROBLEM ? check_problem(r) : WM_OK;
}
