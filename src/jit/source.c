#include "jit/source.h"

#include "shared/sm90_shape.h"

const char *wm_kernel_name(i32 kernel) {
    static const char *const FILES[] = {
        [KERNEL_GENERAL] = "general/gemm.cu",
        [KERNEL_TALL] = "sm90/tall.cu",
        [KERNEL_SKINNY] = "sm90/skinny.cu",
        [KERNEL_QUANTIZE] = "general/quantize.cu",
        [KERNEL_CONVERT_SCALES] = "general/convert_scales.cu",
    };
    return FILES[kernel];
}

/* A BF16 operand has become E4M3 by the time it is multiplied. */
static const char *ptx_type(i32 type) { return type == TYPE_E5M2 ? "e5m2" : "e4m3"; }

static void write_wgmma(const wm_spec *spec, wm_text *source) {
    const int width = wm_sm90_shape_of(*spec).wgmma_n, sums = width / 2;
    const bool is_swapped = spec->kernel == KERNEL_SKINNY;
    wm_append(source,
              "WM_INLINE void wgmma(float *d, u64 a, u64 b, i32 add) {\n"
              "    asm volatile(\"{.reg .pred p; setp.ne.b32 p, %%%d, 0; \"\n"
              "        \"wgmma.mma_async.sync.aligned.m64n%dk32.f32.%s.%s {",
              sums + 2, width, ptx_type(is_swapped ? spec->b_type : spec->a_type),
              ptx_type(is_swapped ? spec->a_type : spec->b_type));
    for (int i = 0; i < sums; i++)
        wm_append(source, "%s%%%d", i ? ", " : "", i);
    wm_append(source, "}, %%%d, %%%d, p, 1, 1;}\"\n        : ", sums, sums + 1);
    for (int i = 0; i < sums; i++)
        wm_append(source, "%s\"+f\"(d[%d])", i ? ", " : "", i);
    wm_append(source, "\n        : \"l\"(a), \"l\"(b), \"r\"(add));\n}\n");
}

void wm_write_source(const wm_spec *spec, wm_text *source) {
    wm_append(source, "#include \"shared/spec.h\"\n[[maybe_unused]] static constexpr wm_spec SPEC = {\n");
#define WRITE_FIELD(name) wm_append(source, "    ." #name " = %d,\n", spec->name);
    WM_SPEC_FIELDS(WRITE_FIELD)
#undef WRITE_FIELD
    wm_append(source, "};\n");
    if (spec->kernel == KERNEL_TALL || spec->kernel == KERNEL_SKINNY)
        write_wgmma(spec, source);
    wm_append(source, "#include \"%s\"\n", wm_kernel_name(spec->kernel));
}
