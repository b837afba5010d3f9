#include "request.h"

#include <string.h>

#include "base/text.h"
#include "plan/tuning.h"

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

static wm_status read_type(const char *flag, const char *text, int32_t *type) {
    static const char *const NAMES[] = {
        [WM_E4M3] = "e4m3", [WM_E5M2] = "e5m2", [WM_BF16] = "bf16", [WM_FP16] = "fp16", [WM_FP32] = "fp32"};
    for (*type = WM_E4M3; *type <= WM_FP32; ++*type)
        if (!strcmp(text, NAMES[*type]))
            return WM_OK;
    return WM_INVALID("%s is \"%s\": it must be e4m3, e5m2, bf16, fp16 or fp32", flag, text);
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
    int32_t *type;
    const char **text;
    bool *is_set;
} flag;

static wm_status apply_flag(const flag *f, const char *value, request *r) {
    if (f->size)
        return read_size(f->name, value, f->size);
    if (f->type)
        return read_type(f->name, value, f->type);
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
        {"--a-type", TAKES_PROBLEM, .type = &r->a_type},
        {"--b-type", TAKES_PROBLEM, .type = &r->b_type},
        {"--d-type", TAKES_PROBLEM, .type = &r->d_type},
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

static wm_status check_problem(request *r) {
    while (r->layout <= WM_MASKED && (!r->operand || strcmp(r->operand, wm_operation_name(r->layout)) != 0))
        r->layout++;
    if (r->layout > WM_MASKED)
        return WM_INVALID("the operation is \"%s\": it must be fp8-gemm, fp8-contiguous, fp8-offsets or fp8-masked",
                          r->operand ? r->operand : "");
    if (!r->m_count || r->n < 0 || r->k < 0)
        return WM_INVALID("%s is missing: --m, --n and --k are all needed", !r->m_count ? "--m"
                                                                            : r->n < 0  ? "--n"
                                                                                        : "--k");
    if (r->layout == WM_DENSE && r->groups > 1)
        return WM_INVALID("--groups is %d: fp8-gemm has no groups", (int)r->groups);
    if (r->layout != WM_DENSE && r->groups < 1)
        return WM_INVALID("--groups is missing or 0: %s needs at least one", r->operand);
    if (r->b_scale_rows != 1 && r->b_scale_rows != 128)
        return WM_INVALID("--b-scale-rows is %d: it must be 128 or 1", (int)r->b_scale_rows);
    r->groups += r->groups == 0;
    return WM_OK;
}

wm_status parse_request(const char *command, unsigned takes, int count, char **words, request *r) {
    *r = (request){.n = -1,
                   .k = -1,
                   .b_scale_rows = 128,
                   .device_index = -1,
                   .a_type = WM_E4M3,
                   .b_type = WM_E4M3,
                   .d_type = WM_BF16,
                   .options = WM_INIT(wm_options)};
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
