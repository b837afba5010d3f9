#include "selftest_helpers.h"

#include <stdlib.h>
#include <string.h>

#include "driver/driver.h"
#include "shared/view.h"
#include "workload.h"

enum { ROWS = 200, COLS = 384, SEGMENTS = 40 };

/* Every tensor of every check, so that one copy moves them all. */
typedef struct {
    _Alignas(16) uint8_t data[ROWS * COLS];
    _Alignas(16) uint8_t codes[ROWS * COLS / 2];
    float x[ROWS * COLS], powers[ROWS * 3], scales[2 * COLS];
    int32_t offsets[SEGMENTS + 1], padded[SEGMENTS + 1], words[ROWS];
} arena;

/* Contiguous. With no columns it is a vector. */
static wm_tensor tensor(wm_tensor place, void *data, int32_t type, i32 rows, i32 cols) {
    return (wm_tensor){data, type, place.device, place.device_index, cols ? 2 : 1, {rows, cols}, {wm_max(1, cols), 1}};
}

static wm_status pad_offsets(wm_tensor place, arena *a, const int32_t *multiple) {
    const wm_pad_offsets_args args = {sizeof args, *multiple, tensor(place, a->offsets, WM_INT32, SEGMENTS + 1, 0),
                                      tensor(place, a->padded, WM_INT32, SEGMENTS + 1, 0),
                                      .row_map = tensor(place, a->words, WM_INT32, ROWS, 0)};
    return wm_pad_offsets(&args, NULL, NULL);
}

static wm_status pack_scales(wm_tensor place, arena *a, const int32_t *blocks) {
    const wm_convert_scales_args args = {sizeof args, 0, tensor(place, a->powers, WM_FP32, ROWS, *blocks),
                                         .to = tensor(place, a->words, WM_INT32, ROWS, 1)};
    return wm_convert_scales(&args, NULL, NULL);
}

static wm_status quantize(wm_tensor place, arena *a, const int32_t *block) {
    const wm_tensor x = tensor(place, a->x, WM_FP32, ROWS, COLS), data = tensor(place, a->data, WM_E4M3, ROWS, COLS);
    const wm_tensor scale = tensor(place, a->scales, WM_FP32, wm_ceil_div(ROWS, block[0]), wm_ceil_div(COLS, block[1]));
    const wm_quantize_args args = {sizeof args, 0, x, data, scale, .block_rows = block[0], block[1]};
    return wm_quantize(&args, NULL, NULL);
}

/* The packed weights take a little over half of `data`. */
static wm_status pack_weights(wm_tensor place, arena *a, const int32_t *group) {
    wm_pack_args args = {sizeof args,
                         0,
                         tensor(place, a->codes, WM_UINT8, ROWS, COLS / 2),
                         tensor(place, a->powers, WM_FP32, ROWS, COLS / *group),
                         .format = WM_INT4,
                         *group};
    int64_t bytes;
    WM_TRY(wm_pack_layout(&args, &bytes, &args.packing));
    args.packed = tensor(place, a->data, WM_UINT8, (i32)bytes, 0);
    return wm_pack(&args, NULL, NULL);
}

static const struct {
    const char *name;
    wm_status (*run)(wm_tensor place, arena *a, const int32_t *sizes);
    int32_t sizes[2];
} HELPERS[] = {
    {"pad-offsets", pad_offsets, {4}},      {"pack-scales", pack_scales, {3}},
    {"quantize:1x128", quantize, {1, 128}}, {"quantize:128x128", quantize, {128, 128}},
    {"quantize:128x1", quantize, {128, 1}}, {"quantize:7x300", quantize, {7, 300}},
    {"pack-weights", pack_weights, {128}},
};

const char *helper_name(size_t number) { return number < WM_COUNT(HELPERS) ? HELPERS[number].name : NULL; }

static void fill(arena *a) {
    uint64_t state = 3;
    for (size_t i = 0; i < WM_COUNT(a->x); i++)
        a->x[i] = (float)next_random(&state) / 0x1p28F - 4;
    for (size_t i = 0; i < WM_COUNT(a->powers); i++)
        a->powers[i] = ldexpf(1, (int)(next_random(&state) % 9) - 4);
    for (size_t i = 0; i < WM_COUNT(a->codes); i++)
        a->codes[i] = (uint8_t)next_random(&state);
    for (size_t i = 0; i < SEGMENTS; i++)
        a->offsets[i + 1] = a->offsets[i] + (int32_t)(next_random(&state) % (ROWS / SEGMENTS + 1));
}

static wm_status compare(size_t number, int device_index, arena *expected, arena *actual, arena *on_gpu) {
    const wm_tensor cpu = {.device = WM_CPU}, gpu = {.device = WM_CUDA, .device_index = device_index};
    fill(expected);
    WM_TRY(wm_driver_copy(on_gpu, expected, sizeof *expected));
    WM_TRY(HELPERS[number].run(cpu, expected, HELPERS[number].sizes));
    WM_TRY(HELPERS[number].run(gpu, on_gpu, HELPERS[number].sizes));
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
