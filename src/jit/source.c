#include "jit/source.h"

#include <stdio.h>
#include <string.h>

void wm_label_kernel(const wm_spec *spec, char *label, size_t capacity) {
    snprintf(label, capacity, spec->family->has_tile ? "%s_%dx%d" : "%s", spec->family->name, spec->values[0],
             spec->values[1]);
}

static const char *ptx_type(i32 type) {
    return type == TYPE_FP16 ? "f16" : type == TYPE_INT8 ? "s8" : wm_type_name(type);
}

/* kernels/ptx/wgmma.h says what these are. */
static void write_wgmma(const wm_source *s, wm_text *text) {
    enum { INPUTS = 9 };
    const int sums = s->wgmma.width / 2, bytes = wm_type_bytes(s->wgmma.b_type);
    const bool is_integer = s->wgmma.b_type == TYPE_INT8;
    wm_append(text, "#define WGMMA_A_TRANSPOSED %d\n#define WGMMA_B_TRANSPOSED %d\n#define WGMMA_SUMS(d)",
              s->wgmma.a_transposed, s->wgmma.b_transposed);
    for (int i = 0; i < sums; i++)
        wm_append(text, is_integer ? "%s \"+r\"(((u32 *)(d))[%d])" : "%s \"+f\"((d)[%d])", i ? "," : "", i);
    for (int i = 0; i < INPUTS; i++)
        wm_append(text, "\n#define WGMMA_INPUT_%d \"%%%d\"", i, sums + i);
    wm_append(text, "\n#define WGMMA(a, b, add) \"wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s.%s {", s->wgmma.width,
              32 / bytes, is_integer ? "s32" : "f32", ptx_type(s->wgmma.a_type), ptx_type(s->wgmma.b_type));
    for (int i = 0; i < sums; i++)
        wm_append(text, "%s%%%d", i ? ", " : "", i);
    wm_append(text, "}, \" a \", \" b \", \" add \"%s", is_integer ? "" : ", 1, 1");
    if (bytes == 2)
        wm_append(text, ", %d, %d", s->wgmma.a_transposed, s->wgmma.b_transposed);
    wm_append(text, ";\"\n");
}

static void write_wgmma_of_widths(const wm_source *s, wm_text *text) {
    wm_append(text, "#define WGMMA_OF_WIDTH(width, d, a, b)");
    for (u32 left = s->wgmma.widths; left; left &= left - 1) {
        const int width = 8 * (__builtin_ctz(left) + 1), sums = width / 2;
        wm_append(text,
                  " if ((width) == %d) asm volatile(\"{.reg .b64 b; mov.b64 b, {%%%d, 0x40000040}; "
                  "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {",
                  width, sums + 4, width, 32 / wm_type_bytes(s->wgmma.b_type), ptx_type(s->wgmma.a_type),
                  ptx_type(s->wgmma.b_type));
        for (int i = 0; i < sums + 4; i++)
            wm_append(text, "%s%%%d", !i ? "" : i == sums ? "}, {" : ", ", i);
        wm_append(text, "}, b, 1, 1, 1%s;}\" :", wm_is_fp8(s->wgmma.b_type) ? "" : ", 0");
        for (int i = 0; i < sums; i++)
            wm_append(text, "%s \"+f\"((d)[%d])", i ? "," : "", i);
        wm_append(text, " : \"r\"((a)[0]), \"r\"((a)[1]), \"r\"((a)[2]), \"r\"((a)[3]), \"r\"(b) : \"memory\");");
    }
    wm_append(text, "\n");
}

static void write_spec(const wm_spec *spec, wm_text *text) {
    const wm_family *family = spec->family;
    wm_append(text, "#include \"%s\"\n", family->spec.header ? family->spec.header : "shared/spec.h");
    if (!family->spec.header)
        wm_append(text, "WM_SPEC(%s, %s);\n", family->spec.type, family->spec.fields);
    wm_append(text, "[[maybe_unused]] static constexpr %s SPEC = {\n", family->spec.type);
    const i32 *value = spec->values;
    for (const char *field = family->spec.fields; *field; field += strspn(field, ", ")) {
        const int length = (int)strcspn(field, ", ");
        wm_append(text, "    .%.*s = %d,\n", length, field, *value++);
        field += length;
    }
    wm_append(text, "};\n");
}

void wm_write_source(const wm_spec *spec, wm_text *text) {
    const wm_source source = wm_source_of(spec);
    if (spec->family->spec.type)
        write_spec(spec, text);
    if (source.wgmma.width)
        write_wgmma(&source, text);
    if (source.wgmma.widths)
        write_wgmma_of_widths(&source, text);
    wm_append(text, "%s#include \"%s\"\n", source.definitions ? source.definitions : "", source.file);
}
