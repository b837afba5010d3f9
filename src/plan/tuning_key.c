#include "plan/tuning_key.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "plan/plan.h"

/* Whether elements are adjacent along K, across it, or unaligned. */
static char order_of_a(const wm_problem *p) { return "kmuu"[p->a_order]; }
static char order_of_b(const wm_problem *p) { return "knuu"[p->b_order]; }

static const char *operation_of(const wm_problem *p) {
    static const char *const PASSES[] = {NULL, "conv2d-fprop", "conv2d-dgrad", "conv2d-wgrad"};
    static const char *const LAYOUTS[] = {[LAYOUT_DENSE] = "gemm",
                                          [LAYOUT_CONTIGUOUS] = "contiguous-gemm",
                                          [LAYOUT_OFFSETS] = "segment-gemm",
                                          [LAYOUT_MASKED] = "masked-gemm",
                                          [LAYOUT_LENGTHS] = "segment-gemm",
                                          [LAYOUT_K_OFFSETS] = "k-grouped-gemm",
                                          [LAYOUT_K_LENGTHS] = "k-grouped-gemm",
                                          [LAYOUT_K_PACKED] = "k-grouped-gemm",
                                          [LAYOUT_BATCH] = "gemm",
                                          [LAYOUT_K_SHARES] = "hc-prenorm",
                                          [LAYOUT_TABLE] = "grouped-gemm"};
    return wm_pass_of(p) ? PASSES[wm_pass_of(p)] : LAYOUTS[p->layout];
}

__attribute__((format(printf, 2, 3))) static void add(char *kind, const char *format, ...) {
    const size_t length = strlen(kind);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(kind + length, WM_KIND_BYTES - length, format, arguments);
    va_end(arguments);
}

static void add_format(char *kind, char tensor, wm_format format, bool as_fp32) {
    format.scale_type = as_fp32 ? TYPE_FP32 : format.scale_type;
    add(kind, " %c=%s", tensor, wm_name_format(format).text);
}

static void add_geometry(char *kind, const wm_conv *conv) {
    const wm_axis y = conv->axes[DOWN], x = conv->axes[ACROSS];
    add(kind, " size=%dx%d filter=%dx%d stride=%dx%d padding=%dx%d dilation=%dx%d", y.input, x.input, y.taps, x.taps,
        y.stride, x.stride, y.padding, x.padding, y.dilation, x.dilation);
}

/* A few rows reach only some of the groups, which the rows of one group do not tell. */
static void add_groups_reached(char *kind, const wm_problem *p) {
    const i64 unit = p->layout == LAYOUT_CONTIGUOUS ? ID_BLOCK_ROWS : 1;
    const i64 rows = (wm_max(1, p->group_rows) + unit - 1) / unit * unit;
    i64 reached = 1;
    while (reached * rows < p->m)
        reached *= 2;
    if (2 * reached <= p->groups)
        add(kind, " reached=%d", (int)reached);
}

static void name_kind(const wm_problem *p, const wm_device *device, bool as_fp32, char *kind) {
    static const char *const ACTIVATIONS[] = {[ACT_RELU] = "relu", "leaky-relu", "gelu",     "silu",
                                              "sigmoid",           "tanh",       "hardswish"};
    add(kind, "%s", operation_of(p));
    add_format(kind, 'a', p->a, as_fp32);
    add_format(kind, 'b', p->b, as_fp32);
    if (p->c_type)
        add(kind, " c=%s", wm_type_name(p->c_type));
    add(kind, " d=%s", wm_type_name(p->d_type));
    add(kind, " order=%c%c%s", order_of_a(p), order_of_b(p), p->layout == LAYOUT_K_PACKED ? " packed" : "");
    if (wm_pass_of(p))
        add_geometry(kind, &p->conv->shape);
    if (p->layout == LAYOUT_CONTIGUOUS || wm_has_segments(p->layout))
        add_groups_reached(kind, p);
    if (p->routed.tokens)
        add(kind, " routed");
    if (p->finds_rows == ROWS_BY_RANGES)
        add(kind, " combining");
    if (p->finds_rows == ROWS_BY_CHAIN)
        add(kind, " chained=%d", p->terms.chained_cols);
    if (p->activation || p->terms.precedes_gate)
        add(kind, " %s", p->terms.precedes_gate ? "gated" : ACTIVATIONS[p->activation]);
    for (const wm_family *const *f = wm_families; device->opts_in_to_tmem && *f; f++)
        if ((*f)->needs_opting_in && !wm_declines(*f, p, device))
            add(kind, " native");
}

static void name_first_kind(const wm_problem *p, char *kind) {
    static const char *const SCALED[] = {"fp8-gemm", "fp8-contiguous", "fp8-offsets", "fp8-masked"};
    const bool groups_rows = p->layout == LAYOUT_CONTIGUOUS || p->layout == LAYOUT_MASKED;
    if (wm_has_blocks(p->b) && p->layout <= LAYOUT_MASKED)
        add(kind, "%s", SCALED[p->layout]);
    else
        add(kind, "%s:%d%c%c", groups_rows ? "segment-gemm" : operation_of(p), p->b.bits, order_of_a(p), order_of_b(p));
}

wm_tuning_key wm_tuning_key_of(const wm_problem *p, const wm_device *device, wm_likeness likeness) {
    wm_tuning_key key = {"", p->group_rows, p->n, p->k, p->groups, wm_usable_sms(p, device), 0};
    wm_problem class = wm_class_of(p);
    class.terms.precedes_gate &= likeness < LIKE_BUT_FOR_GATE;
    if (likeness != LIKE_IN_FORMAT_1)
        name_kind(&class, device, likeness != LIKE_IN_ALL, key.kind);
    else if (wm_is_among(p->b, WM_MMA_FORMATS) && !p->routed.tokens) /* It knew no others. */
        name_first_kind(p, key.kind);
    int bit = 0;
#define SET_BIT(word, field) key.conditions |= (u32)(p->field != 0) << bit++;
    WM_CONDITIONS(SET_BIT)
#undef SET_BIT
    return key;
}
