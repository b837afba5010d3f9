/* Two experts on host memory: quantise, multiply, compare. For a GPU, give each tensor device memory and
 * .device = WM_CUDA, and pass your stream.   Build: cc grouped_gemm.c $(pkg-config --cflags --libs warpmill) */
#include <stdio.h>
#include <warpmill.h>

enum { EXPERTS = 2, M = 5, N = 128, K = 256 };

#define MATRIX(array, kind, rows, cols)                                                                                \
    {.data = (array), .type = (kind), .rank = 2, .shape = {rows, cols}, .strides = {cols, 1}}
#define STACK(array, kind, rows, cols)                                                                                 \
    {.data = (array),                                                                                                  \
     .type = (kind),                                                                                                   \
     .rank = 3,                                                                                                        \
     .shape = {EXPERTS, rows, cols},                                                                                   \
     .strides = {(int64_t)(rows) * (cols), cols, 1}}

static float x[M][K], w[EXPERTS][N][K], x_scale[M][K / 128], w_scale[EXPERTS][N / 128][K / 128], y[M][N];
static uint8_t x8[M][K], w8[EXPERTS][N][K];
static int32_t offsets[EXPERTS + 1] = {0, 2, 5}; /* rows 0 and 1 go to expert 0, the rest to expert 1 */

int main(void) {
    double expected = 0;
    for (int k = 0; k < K; k++) {
        x[4][k] = (float)(k % 7);
        w[1][9][k] = (float)(k % 5) / 8;
        expected += (double)x[4][k] * w[1][9][k];
    }
    const wm_quantize_args tokens = {.struct_size = sizeof tokens,
                                     .x = MATRIX(x, WM_FP32, M, K),
                                     .data = MATRIX(x8, WM_E4M3, M, K),
                                     .scale = MATRIX(x_scale, WM_FP32, M, K / 128),
                                     .block_rows = 1,
                                     .block_cols = 128};
    const wm_quantize_args weights = {.struct_size = sizeof weights,
                                      .x = STACK(w, WM_FP32, N, K),
                                      .data = STACK(w8, WM_E4M3, N, K),
                                      .scale = STACK(w_scale, WM_FP32, N / 128, K / 128),
                                      .block_rows = 128,
                                      .block_cols = 128};
    const wm_fp8_gemm_args gemm = {
        .struct_size = sizeof gemm,
        .layout = WM_OFFSETS,
        .a = tokens.data,
        .a_scale = tokens.scale,
        .b = weights.data,
        .b_scale = weights.scale,
        .d = MATRIX(y, WM_FP32, M, N),
        .index = {.data = offsets, .type = WM_INT32, .rank = 1, .shape = {EXPERTS + 1}, .strides = {1}}};

    if (wm_quantize(&tokens, NULL, NULL) || wm_quantize(&weights, NULL, NULL) || wm_fp8_gemm(&gemm, NULL, NULL)) {
        fprintf(stderr, "%s\n", wm_last_error());
        return 1;
    }
    printf("y[4][9] is %.1f in FP8 and %.1f unquantised\n", y[4][9], expected);
    return y[4][9] > 0.95 * expected && y[4][9] < 1.05 * expected ? 0 : 1;
}
