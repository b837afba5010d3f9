#include "jit/source.h"

#include <stdio.h>
#include <string.h>

#include "shared/sm90_shape.h"

static const char *file_of(const wm_spec *spec) {
    static const char *const FILES[] = {
        [KERNEL_GENERAL] = "general/gemm.cu",
        [KERNEL_TALL] = "sm90/tall.cu",
        [KERNEL_SKINNY] = "sm90/skinny.cu",
        [KERNEL_BROAD] = "sm90/broad.cu",
        [KERNEL_SHRINK] = "sm80/shrink.cu",
        [KERNEL_EXPAND] = "sm80/expand.cu",
        [KERNEL_PORTABLE] = "sm80/portable.cu",
        [KERNEL_ADD_PARTS] = "general/add_parts.cu",
        [KERNEL_PAD_OFFSETS] = "general/pad_offsets.cu",
        [KERNEL_UPLOAD] = "general/upload.cu",
        [KERNEL_DISPATCH] = "moe/dispatch.cu",
        [KERNEL_GATE] = "moe/gate.cu",
        [KERNEL_COMBINE] = "moe/combine.cu",
        [KERNEL_MQA] = "mqa/logits.cu",
        [KERNEL_QUANTIZE] = "general/quantize.cu",
        [KERNEL_CONVERT_SCALES] = "general/convert_scales.cu",
    };
    if (spec->kernel == KERNEL_TMEM)
        return spec->layout == LAYOUT_K_SHARES ? "sm100/prenorm.cu" : "sm100/scaled.cu";
    if (spec->kernel == KERNEL_STEM)
        return spec->pass == PASS_FPROP   ? "sm80/stem_fprop.cu"
               : spec->pass == PASS_DGRAD ? "sm80/stem_dgrad.cu"
                                          : "sm80/stem_wgrad.cu";
    return spec->kernel == KERNEL_BROAD && spec->layout == LAYOUT_K_SHARES ? "sm90/prenorm.cu"
                                                                           : FILES[(u32)spec->kernel];
}

void wm_label_kernel(const wm_spec *spec, char *label, size_t capacity) {
    const char *name = strchr(file_of(spec), '/') + 1;
    snprintf(label, capacity, spec->tile_m ? "%.*s_%dx%d" : "%.*s", (int)strcspn(name, "."), name, spec->tile_m,
             spec->tile_n);
}

static const char *ptx_type(const wm_spec *spec, i32 type) {
    static const char *const NAMES[] = {
        [TYPE_E4M3] = "e4m3", [TYPE_E5M2] = "e5m2", [TYPE_BF16] = "bf16", [TYPE_FP16] = "f16", [TYPE_TF32] = "tf32"};
    /* By the time that it is multiplied, a BF16 operand has become E4M3 beside FP8, and TF32 beside TF32. */
    return NAMES[type != TYPE_BF16 ? type : wm_is_fp8(spec->b_type) ? TYPE_E4M3 : spec->b_type];
}

/* kernels/ptx/wgmma.h says what these are. */
static void write_wgmma(const wm_spec *spec, int width, wm_text *source) {
    enum { INPUTS = 9 };
    const int sums = width / 2, bytes = wm_type_bytes(spec->b_type);
    const bool is_swapped = spec->kernel == KERNEL_SKINNY;
    wm_append(source, "#define WGMMA_SUMS(d)");
    for (int i = 0; i < sums; i++)
        wm_append(source, "%s \"+f\"(d[%d])", i ? "," : "", i);
    for (int i = 0; i < INPUTS; i++)
        wm_append(source, "\n#define WGMMA_INPUT_%d \"%%%d\"", i, sums + i);
    wm_append(source, "\n#define WGMMA(a, b, add) \"wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {", width,
              32 / bytes, ptx_type(spec, is_swapped ? spec->b_type : spec->a_type),
              ptx_type(spec, is_swapped ? spec->a_type : spec->b_type));
    for (int i = 0; i < sums; i++)
        wm_append(source, "%s%%%d", i ? ", " : "", i);
    wm_append(source, "}, \" a \", \" b \", \" add \", 1, 1");
    if (bytes == 2)
        wm_append(source, ", %d, %d", spec->a_transposed, spec->b_transposed);
    wm_append(source, ";\"\n");
}

void wm_write_source(const wm_spec *spec, wm_text *source) {
    wm_append(source, "#include \"shared/spec.h\"\n[[maybe_unused]] static constexpr wm_spec SPEC = {\n");
#define WRITE_FIELD(name) wm_append(source, "    ." #name " = %d,\n", spec->name);
    WM_SPEC_FIELDS(WRITE_FIELD)
#undef WRITE_FIELD
    wm_append(source, "};\n");
    if (wm_is_pipelined(spec->kernel) && spec->kernel != KERNEL_TMEM)
        write_wgmma(spec, wm_sm90_shape_of(*spec).wgmma_n, source);
    if (spec->kernel == KERNEL_MQA && spec->warp_rows == SLAB_ROWS)
        write_wgmma(spec, spec->tile_m * spec->tile_n, source);
    if (spec->kernel == KERNEL_GENERAL)
        wm_append(source, "#define WM_SUM_TYPE %s\n", wm_sums_in_fp64(spec->a_type) ? "double" : "float");
    wm_append(source, "#include \"%s\"\n", file_of(spec));
}
