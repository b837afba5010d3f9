#include "selftest_helpers.h"

#include <stdlib.h>
#include <string.h>

#include "driver/driver.h"
#include "driver/stopwatch.h"
#include "workload.h"

enum { ROWS = 200, COLS = 384, SEGMENTS = 40 };

/* Every tensor of every check, so that one copy moves them all. */
typedef struct {
    float x[ROWS * COLS], powers[ROWS * 3], scales[2 * COLS];
    uint8_t data[ROWS * COLS];
    int32_t offsets[SEGMENTS + 1], padded[SEGMENTS + 1], words[ROWS];
} arena;

static wm_tensor matrix(wm_tensor place, void *data, int32_t type, int64_t rows, int64_t cols) {
    return (wm_tensor){data, type, place.device, place.device_index, 2, {rows, cols}, {cols, 1}};
}

static wm_tensor vector(wm_tensor place, int32_t *data, int64_t size) {
    return (wm_tensor){data, WM_INT32, place.device, place.device_index, 1, {size}, {1}};
}

static const struct {
    const char *name;
    int32_t block_rows, block_cols;
} HELPERS[] = {{"pad-offsets", 0, 0},          {"pack-scales", 0, 0},      {"quantize:1x128", 1, 128},
               {"quantize:128x128", 128, 128}, {"quantize:128x1", 128, 1}, {"quantize:7x300", 7, 300}};

const char *helper_name(size_t number) { return number < WM_COUNT(HELPERS) ? HELPERS[number].name : NULL; }

static wm_status run_helper(size_t number, wm_tensor place, arena *a) {
    const int32_t rows = HELPERS[number].block_rows, cols = HELPERS[number].block_cols;
    if (rows) {
        const wm_quantize_args args = {
            sizeof args,
            0,
            matrix(place, a->x, WM_FP32, ROWS, COLS),
            matrix(place, a->data, WM_E4M3, ROWS, COLS),
            matrix(place, a->scales, WM_FP32, wm_ceil_div(ROWS, rows), wm_ceil_div(COLS, cols)),
            .block_rows = rows,
            cols};
        return wm_quantize(&args, NULL, NULL);
    }
    const wm_pad_offsets_args padding = {sizeof padding, 4, vector(place, a->offsets, SEGMENTS + 1),
                                         vector(place, a->padded, SEGMENTS + 1),
                                         .row_map = vector(place, a->words, ROWS)};
    const wm_convert_scales_args packing = {sizeof packing, 0, matrix(place, a->powers, WM_FP32, ROWS, 3),
                                            .to = matrix(place, a->words, WM_INT32, ROWS, 1)};
    return number == 0 ? wm_pad_offsets(&padding, NULL, NULL) : wm_convert_scales(&packing, NULL, NULL);
}

static wm_status compare(size_t number, int device_index, arena *expected, arena *actual, arena *on_gpu) {
    uint64_t state = 3;
    for (size_t i = 0; i < WM_COUNT(expected->x); i++)
        expected->x[i] = (float)next_random(&state) / 0x1p28F - 4;
    for (size_t i = 0; i < WM_COUNT(expected->powers); i++)
        expected->powers[i] = ldexpf(1, (int)(next_random(&state) % 41) - 20);
    for (size_t i = 0; i < SEGMENTS; i++)
        expected->offsets[i + 1] = expected->offsets[i] + (int32_t)(next_random(&state) % (ROWS / SEGMENTS + 1));
    WM_TRY(wm_driver_copy(on_gpu, expected, sizeof *expected));
    WM_TRY(run_helper(number, (wm_tensor){.device = WM_CPU}, expected));
    WM_TRY(run_helper(number, (wm_tensor){.device = WM_CUDA, .device_index = device_index}, on_gpu));
    WM_TRY(wm_driver_copy(actual, on_gpu, sizeof *actual));
    return memcmp((const char *)actual, (const char *)expected, sizeof *actual)
               ? WM_FAIL(WM_DRIVER_ERROR, "WRONG RESULT: its bits are not the CPU's")
               : WM_OK;
}

wm_status check_helper(size_t number, int device_index) {
    bool switched;
    void *on_gpu = NULL;
    WM_TRY(wm_driver_enter(device_index, &switched));
    arena *on_host = calloc(2, sizeof *on_host);
    wm_status status = on_host ? wm_driver_allocate(sizeof *on_host, &on_gpu) : WM_NO_MEMORY();
    if (status == WM_OK)
        status = compare(number, device_index, on_host, on_host + 1, on_gpu);
    wm_driver_free(on_gpu);
    free(on_host);
    wm_driver_leave(switched);
    return status;
}
