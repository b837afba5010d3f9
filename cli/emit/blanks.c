#include "blanks.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const char *const TENSOR_NAMES[] = {"a",    "a_scale", "b",     "b_scale", "d",     "c",
                                           "bias", "squares", "index", "table",   "status"};
_Static_assert(WM_COUNT(TENSOR_NAMES) == GEMM_TENSORS, "a name for each tensor");

static const struct {
    const char *name, *in_torch;
    uint64_t one;
} TYPES[] = {
    [WM_E4M3] = {"E4M3", "float8_e4m3fn", 0x38},
    [WM_E5M2] = {"E5M2", "float8_e5m2", 0x3C},
    [WM_BF16] = {"BF16", "bfloat16", 0x3F80},
    [WM_FP16] = {"FP16", "float16", 0x3C00},
    [WM_FP32] = {"FP32", "float32", 0x3F800000},
    [WM_INT32] = {"INT32", "int32", 1},
    [WM_INT64] = {"INT64", "int64", 1},
    [WM_FP64] = {"FP64", "float64", 0x3FF0000000000000},
    [WM_INT8] = {"INT8", "int8", 1},
};

static void write_sizes(const wm_tensor *t, const char *between, wm_text *text) {
    for (int i = 0; i < t->rank; i++)
        wm_append(text, "%s%" PRId64, i ? between : "", t->shape[i]);
}

static void write_name(const blueprint *r, wm_text *text) { wm_append(text, "%s", r->name); }
static void write_arch(const blueprint *r, wm_text *text) { wm_append(text, "%s", r->arch); }

static const char *operation_of(const blueprint *r) {
    static const char *const NAMES[] = {"fp8_gemm", "gemm", "grouped_gemm", "prenorm_gemm", "conv2d"};
    return NAMES[r->shape->kind];
}

static void write_args(const blueprint *r, wm_text *text) { wm_append(text, "wm_%s_args", operation_of(r)); }

static void write_fields(const blueprint *r, wm_text *text) {
    for (int i = 0; i < GEMM_TENSORS; i++) {
        const wm_tensor *t = &r->tensors.at[i];
        if (!has_field(r, i))
            continue;
        wm_append(text, "    %s_tensor %s; /* %s [", r->name, TENSOR_NAMES[i], TYPES[t->type].name);
        write_sizes(t, ", ", text);
        wm_append(text, "]%s%s",
                  is_column_major(t) ? ", column-major"
                  : t->rank == 4     ? ", channels-last"
                                     : "",
                  i == STATUS             ? "; optional"
                  : i == C && has_beta(r) ? "; only if beta is not 0"
                                          : "");
        for (int j = A; i == TABLE && j <= D; j += 2)
            wm_append(text, "; each %s %s%s", TENSOR_NAMES[j], TYPES[r->tensors.at[j].type].name,
                      is_column_major(&r->tensors.at[j]) ? ", column-major" : "");
        const wm_conv_slots slots = wm_conv_slots_of(r->shape->conv.pass);
        if (r->shape->kind == CONV2D && i <= D)
            wm_append(text, "; it is %s", i == slots.x ? "x" : i == slots.w ? "w" : "y");
        wm_append(text, " */\n");
    }
    if (r->shape->kind == CONV2D)
        wm_append(text,
                  "    int64_t stride[2], padding[2], dilation[2];\n"
                  "    int64_t split_k_mode;   /* 1 for serial, 2 for parallel, or 0 for the planner's choice */\n"
                  "    int64_t split_k_slices; /* the most, or 0 for the planner's choice */\n");
}

static void write_last_fields(const blueprint *r, wm_text *text) {
    if (r->shape->kind == GROUPED_GEMM)
        wm_append(text, "    /* If not 0, the table is in host memory and has no gaps. Each function below then reads "
                        "and checks it, and\n"
                        "     * keeps nothing of it. Hopper is faster so, if the workspace is on 128 bytes. */\n"
                        "    int table_is_on_host;\n");
}

static void write_tensors(const blueprint *r, wm_text *text) {
    for (int i = 0; i < GEMM_TENSORS; i++) {
        const char *name = TENSOR_NAMES[i];
        if (!has_field(r, i))
            continue;
        wm_append(text, "        .at[");
        for (const char *c = name; *c; c++)
            wm_append(text, "%c", toupper((unsigned char)*c));
        wm_append(text, "] = {x->%s.data, x->%s.shape, x->%s.strides},\n", name, name, name);
    }
    if (r->shape->kind == GROUPED_GEMM)
        wm_append(text, "        .table_is_on_host = x->table_is_on_host,\n");
    if (r->shape->kind == CONV2D)
        wm_append(text,
                  "        .stride = x->stride,\n        .padding = x->padding,\n        .dilation = x->dilation,\n"
                  "        .split_k_mode = x->split_k_mode,\n        .split_k_slices = x->split_k_slices,\n");
}

static void write_defaults(const blueprint *r, wm_text *text) {
    const wm_conv_shape *c = &r->shape->conv;
    const struct {
        const char *name;
        const int64_t *values;
    } pairs[] = {{"stride", c->stride}, {"padding", c->padding}, {"dilation", c->dilation}};
    for (size_t i = 0; c->pass && i < WM_COUNT(pairs); i++)
        wm_append(text, "        .%s = {%" PRId64 ", %" PRId64 "},\n", pairs[i].name, pairs[i].values[0],
                  pairs[i].values[1]);
    if (c->pass)
        wm_append(text, "        .split_k_mode = %d,\n        .split_k_slices = %" PRId64 ",\n", c->split_k_mode,
                  c->split_k_slices);
}

static void write_embeds(const blueprint *r, wm_text *text) {
    for (size_t i = 0; i < r->kernel_count; i++) {
        wm_append(text, "WM_EMBED(wm_cubin_%zu, \"", i);
        name_kernel(r, i, text);
        wm_append(text, ".cubin\");\n");
    }
}

static void write_kernel_names(const blueprint *r, wm_text *text) {
    for (size_t i = 0; i < r->kernel_count; i++) {
        wm_append(text, "%s    ", i ? "\n" : "");
        name_kernel(r, i, text);
    }
}

static void write_field(const char *name, int64_t value, const char *indent, wm_text *text) {
    if (value)
        wm_append(text, "%s.%s = %" PRId64 ",\n", indent, name, value);
}

static void write_kernels(const blueprint *r, wm_text *text) {
    for (size_t i = 0; i < r->kernel_count; i++) {
        wm_append(text, "    {wm_cubin_%zu, {&wm_%s_family, {", i, r->kernels[i].family->name);
        for (size_t j = 0; j < WM_COUNT(r->kernels[i].values); j++)
            wm_append(text, "%s%d", j ? ", " : "", r->kernels[i].values[j]);
        wm_append(text, "}}},\n");
    }
}

static void write_families(const blueprint *r, wm_text *text) {
    for (const wm_family *const *f = wm_families; *f; f++) {
        size_t i = 0;
        while (i < r->plan_count && r->plans[i].family != *f)
            i++;
        if (i < r->plan_count)
            wm_append(text, "&wm_%s_family, ", (*f)->name);
    }
}

static void write_plans(const blueprint *r, wm_text *text) {
    for (size_t i = 0; i < r->plan_count; i++) {
        char name[WM_PLAN_NAME_BYTES];
        wm_name_config(&r->plans[i], name, sizeof name);
        wm_append(text, "    \"%s\",\n", name);
    }
}

static void write_shape(const blueprint *r, wm_text *text) {
    const wm_shape *s = r->shape;
    // clang-format off
#define FIELD(name) {#name, s->name}
    const struct { const char *name; int64_t value; } fields[] = {
        FIELD(kind), FIELD(layout), FIELD(ms[0]), FIELD(n), FIELD(k), FIELD(groups), FIELD(expected_m),
        FIELD(b_scale_rows), FIELD(a_type), FIELD(b_type), FIELD(d_type), FIELD(index_type), FIELD(order),
        FIELD(activation), FIELD(schedule), FIELD(has_bias), FIELD(accumulates), FIELD(options.struct_size),
        FIELD(options.flags), FIELD(options.sm_budget), FIELD(conv.pass), FIELD(b_format.type),
        FIELD(b_format.block_rows), FIELD(b_format.scale_type)};
#undef FIELD
    // clang-format on
    for (size_t i = 0; i < WM_COUNT(fields); i++)
        write_field(fields[i].name, fields[i].value, "            ", text);
}

static void write_filled(const wm_tensor *t, uint64_t bits, wm_text *text) {
    wm_append(text, "filled((size_t)");
    write_sizes(t, " * ", text);
    wm_append(text, ", %d, 0x%" PRIX64 ")", wm_type_bytes(t->type), bits);
}

/* A table of one problem. */
static void write_example_table(const blueprint *r, wm_text *text) {
    const int64_t m = r->shape->ms[0], n = r->shape->n, k = r->shape->k;
    const int64_t sizes[][2] = {[A] = {m, k}, [B] = {k, n}, [D] = {m, n}};
    wm_append(text, "    const int64_t problem[15] = {\n        %" PRId64 ", %" PRId64 ", %" PRId64 ",\n", m, n, k);
    for (int i = A; i <= D; i += 2) {
        const wm_tensor *like = &r->tensors.at[i];
        const wm_tensor t = {.type = like->type, .rank = 2, .shape = {sizes[i][0], sizes[i][1]}};
        wm_append(text, "%s        (intptr_t)", i == D ? "        0, 0, 0, /* c */\n" : "");
        write_filled(&t, i == D ? 0 : TYPES[t.type].one, text);
        wm_append(text, ", %" PRId64 ", %" PRId64 ", /* %s */\n", is_column_major(like) ? 1 : t.shape[1],
                  is_column_major(like) ? t.shape[0] : 1, TENSOR_NAMES[i]);
    }
    wm_append(text,
              "    };\n    args.table = (%s_tensor){.data = filled(15, 8, 0), .shape = {1, 15}};\n"
              "    copy(args.table.data, problem, sizeof problem);\n",
              r->name);
}

/* The first group gets every row, or all of K. */
static void write_example(const blueprint *r, wm_text *text) {
    const wm_shape *s = r->shape;
    if (s->kind == GROUPED_GEMM) {
        write_example_table(r, text);
        return;
    }
    const int64_t index = s->layout == WM_CONTIGUOUS ? 0 : s->layout == WM_K_OFFSETS ? s->k : s->ms[0];
    for (int i = 0; i < STATUS; i++) {
        const wm_tensor *t = &r->tensors.at[i];
        if (!has_field(r, i) || (i == C && has_beta(r)))
            continue;
        wm_append(text, "    args.%s = (%s_tensor){.data = ", TENSOR_NAMES[i], r->name);
        write_filled(t, i == INDEX ? (uint64_t)index : i == D || i == SQUARES ? 0 : TYPES[t->type].one, text);
        wm_append(text, ", .shape = {");
        write_sizes(t, ", ", text);
        wm_append(text, "}};\n");
    }
    if (wm_has_offsets(s->layout))
        wm_append(text, "    copy(args.index.data, &(int64_t){0}, %d);\n", wm_type_bytes(s->index_type));
}

static void write_result(const blueprint *r, wm_text *text) {
    wm_append(text, "%s, %d", r->shape->kind == GROUPED_GEMM ? "(void *)(intptr_t)problem[12]" : "args.d.data",
              wm_type_bytes(r->tensors.at[D].type));
}

void fill_template(const char *template, const blueprint *r, const char *support, wm_text *text) {
    static const struct {
        const char *blank;
        void (*write)(const blueprint *, wm_text *);
    } BLANKS[] = {
        {"@NAME@", write_name},         {"@ARCH@", write_arch},         {"@ARGS@", write_args},
        {"@FIELDS@", write_fields},     {"@TENSORS@", write_tensors},   {"@EMBEDS@", write_embeds},
        {"@KERNELS@", write_kernels},   {"@PLANS@", write_plans},       {"@KERNEL_NAMES@", write_kernel_names},
        {"@SHAPE@", write_shape},       {"@EXAMPLE@", write_example},   {"@RESULT@", write_result},
        {"@DEFAULTS@", write_defaults}, {"@FAMILIES@", write_families}, {"@LAST_FIELDS@", write_last_fields},
    };
    for (const char *at = template; *at;) {
        size_t i = 0;
        while (i < WM_COUNT(BLANKS) && !wm_skip(&at, BLANKS[i].blank))
            i++;
        if (i < WM_COUNT(BLANKS))
            BLANKS[i].write(r, text);
        else if (wm_skip(&at, "@SUPPORT@"))
            wm_append(text, "%s", support);
        else
            wm_append(text, "%c", *at++);
    }
}

void write_torch_ending(const blueprint *r, wm_text *text) {
    const wm_shape *s = r->shape;
    wm_append(text, "_FIELDS = (");
    for (int i = 0; i < GEMM_TENSORS; i++)
        if (has_field(r, i))
            wm_append(text, "\"%s\", ", TENSOR_NAMES[i]);
    wm_append(text, ")\n_SLOTS = {\n");
    for (int i = 0; i < GEMM_TENSORS; i++) {
        const wm_tensor *t = &r->tensors.at[i];
        if (t->type)
            wm_append(text, "    \"%s\": _Slot(torch.%s, %d, is_column_major=%s),\n", TENSOR_NAMES[i],
                      TYPES[t->type].in_torch, s->kind == GROUPED_GEMM ? 2 : t->rank,
                      is_column_major(t) ? "True" : "False");
    }
    wm_append(text,
              "}\n_OPERATION = _Operation(\"%s\", _STAMP, _FIELDS, _SLOTS, splits=%" PRId64 ", uses_tensor_cores=%s)\n"
              "run = torch.compiler.disable(_OPERATION.%s)  # It runs between compiled graphs, on real tensors.\n",
              r->name, s->kind == PRENORM_GEMM ? s->groups : 1, r->plans[0].family->is_last_resort ? "False" : "True",
              s->kind == CONV2D                          ? (s->conv.pass == WM_FPROP ? "conv2d" : "conv2d_gradient")
              : s->kind == GEMM && s->layout != WM_DENSE ? "segment_gemm"
                                                         : operation_of(r));
}
