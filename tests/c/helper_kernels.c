/* Compiles the kernels whose logs the public API does not give, and prints those.
 * Usage: helper_kernels [HOW_MANY] */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "jit/jit.h"
#include "shared/params.h"

int main(int count, char **words) {
    static const wm_spec SPECS[] = {
        {.kernel = KERNEL_CONVERT_SCALES},
        {.kernel = KERNEL_QUANTIZE, .tile_m = 1, .tile_n = 128, .a_type = TYPE_BF16, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_QUANTIZE, .tile_m = 128, .tile_n = 128, .a_type = TYPE_FP32, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_QUANTIZE, .tile_m = 128, .tile_n = 1, .a_type = TYPE_FP16, .d_type = TYPE_E5M2},
        {.kernel = KERNEL_QUANTIZE, .a_type = TYPE_BF16, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_PAD_OFFSETS},
        {.kernel = KERNEL_UPLOAD},
        {.kernel = KERNEL_ADD_PARTS, .d_type = TYPE_BF16, .c_type = TYPE_FP32, .activation = ACT_GELU, .depth = 36},
        {.kernel = KERNEL_ADD_PARTS, .a_type = TYPE_FP64, .depth = 1},
        {.kernel = KERNEL_DISPATCH, .a_type = TYPE_BF16, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_DISPATCH, .a_type = TYPE_E4M3, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_GATE, .a_type = TYPE_BF16, .d_type = TYPE_E4M3},
        {.kernel = KERNEL_COMBINE, .a_type = TYPE_BF16, .b_type = TYPE_FP32, .d_type = TYPE_BF16},
    };
    const size_t most = count > 1 ? strtoul(words[1], NULL, 10) : SIZE_MAX;
    for (size_t i = 0; i < 2 * WM_COUNT(SPECS) && i < most; i++) {
        wm_built_kernel built;
        if (wm_jit_build(&SPECS[i / 2], i % 2 ? 80 : 90, 0, &built) != WM_OK) {
            fprintf(stderr, "%s\n", wm_last_error());
            return 1;
        }
        puts(built.binary.log);
        free(built.binary.storage);
    }
    return 0;
}
