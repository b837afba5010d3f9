/* Calls that work on copies: the steps that Hopper gets, run on the CPU; and what they ask of a workspace. */
#include <string.h>

#include "base/error.h"
#include "check.h"
#include "mock/mock.h"
#include "ops/common/operations.h"

#define MUST(call) CHECK(!(call), "%s", wm_last_error())

typedef struct {
    wm_tensor tensor;
    size_t bytes;
} held;

/* Small integers, in any order of dimensions, with gaps. The sanitizer knows just where they end. */
static held draw(int32_t type, int32_t rank, const int64_t *shape) {
    held x = {{.type = type, .rank = rank}, 1};
    int64_t stride = RANDOM_OF(1, 1, 1, 2);
    for (int i = 0, first = random_below(rank); i < rank; i++) {
        const int at = (first + rank - i) % rank;
        x.tensor.shape[at] = shape[at];
        x.tensor.strides[at] = stride;
        x.bytes += (size_t)((shape[at] - 1) * stride);
        stride = stride * shape[at] + RANDOM_OF(0, 0, 3);
    }
    const i64 count = (i64)x.bytes;
    x.tensor.data = malloc(x.bytes *= (size_t)wm_type_bytes(type));
    for (i64 i = 0; i < count; i++)
        wm_store(x.tensor.data, i, type, (float)(random_below(5) - 2));
    return x;
}

#define DRAW(type, ...) draw(type, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (int64_t[]){__VA_ARGS__})

/* Frees the tensors, of which the first is the result. Returns whether there were copies. */
static bool compare(wm_lowering *lowering, const void *args, held tensors[5]) {
    const held d = tensors[0];
    char *before = memcpy(malloc(d.bytes), d.tensor.data, d.bytes), *expected = malloc(d.bytes);
    wm_call call;
    for (wm_copying copying = COPY_NEVER; copying <= COPY_ALWAYS; copying++) {
        memcpy(expected, d.tensor.data, d.bytes);
        memcpy(d.tensor.data, before, d.bytes);
        MUST(wm_lower(lowering, args, NULL, (wm_aim){TO_RUN, 90, copying}, &call));
        MUST(wm_run_call(&call, NULL));
    }
    CHECK(!memcmp(expected, d.tensor.data, d.bytes), "the results differ, with %d steps", call.count);
    free(before);
    free(expected);
    for (int i = 0; i < 5; i++)
        free(tensors[i].tensor.data);
    return call.has_copies;
}

static bool compare_gemm(void) {
    const int32_t type = RANDOM_OF(WM_E4M3, WM_BF16, WM_FP32), d_type = RANDOM_OF(WM_FP16, WM_FP32);
    const int64_t g = RANDOM_OF(1, 2), m = RANDOM_OF(1, 5, 16), n = RANDOM_OF(1, 9, 16), k = RANDOM_OF(1, 7, 16);
    held t[] = {DRAW(d_type, g, m, n), DRAW(type, RANDOM_OF(1, (int)g), m, k), DRAW(type, g, k, n),
                DRAW(WM_BF16, RANDOM_OF(1, (int)m), RANDOM_OF(1, (int)n)), DRAW(WM_FP32, g, n)};
    const wm_gemm_args x = {sizeof x,    WM_DENSE,        t[1].tensor,
                            t[2].tensor, t[0].tensor,     t[RANDOM_OF(0, 3)].tensor,
                            t[4].tensor, .flags = WM_TF32};
    return compare(wm_lower_gemm, &x, t);
}

static bool compare_convolution(void) {
    const int32_t type = RANDOM_OF(WM_FP16, WM_FP32), pass = RANDOM_OF(WM_FPROP, WM_DGRAD, WM_WGRAD);
    const int64_t n = RANDOM_OF(1, 1, 17), c = RANDOM_OF(3, 9), k = RANDOM_OF(8, 17), stride = RANDOM_OF(1, 3);
    const int64_t taps = RANDOM_OF(1, 2), width = taps > 1 ? 5 : 1;
    const held images[] = {[WM_FPROP] = DRAW(type, n, k, (2 + taps) / stride + 1, (width - 2 * taps + 1) / stride + 1),
                           [WM_DGRAD] = DRAW(type, n, c, 4, width),
                           [WM_WGRAD] = DRAW(type, k, c, taps, taps)};
    held t[] = {images[pass], images[pass % 3 + 1], images[(pass + 1) % 3 + 1],
                draw(type, 4, images[pass].tensor.shape),
                RANDOM_OF(0, 1) ? DRAW(type, images[pass].tensor.shape[1]) : (held){.bytes = 0}};
    const wm_conv2d_args x = {
        sizeof x,        pass,        images[WM_DGRAD].tensor, images[WM_WGRAD].tensor, images[WM_FPROP].tensor,
        t[3].tensor,     t[4].tensor, {stride, stride},        {taps - 1, 0},           {1, 2},
        .flags = WM_TF32};
    return compare(wm_lower_conv2d, &x, t);
}

/* Nothing is run, so the addresses only have to lie apart. */
static wm_tensor matrix(uintptr_t place, int64_t rows, int64_t cols) {
    void *data = (void *)(place << 36); // NOLINT(performance-no-int-to-ptr)
    return (wm_tensor){data, WM_BF16, WM_CUDA, MOCK_HOPPER, 2, {rows, cols}, {cols, 1}};
}

static int launches_of(const wm_gemm_args *x, int64_t workspace_bytes, const char *plan) {
    wm_gemm_args given = *x;
    const int before = mock.launches[MOCK_HOPPER];
    given.workspace_bytes = workspace_bytes;
    MUST(wm_gemm(&given, &(wm_options){sizeof(wm_options), .plan = plan}, NULL));
    return mock.launches[MOCK_HOPPER] - before;
}

static void check_that_copies_need_no_room(void) {
    const char *whole = "broad:128x128,stream=0", *streamed = "broad:128x128,stream=1";
    const wm_tensor d = matrix(3, 4095, 4095);
    wm_gemm_args x = {
        sizeof x, WM_DENSE, matrix(1, 4095, 4095), matrix(2, 4095, 4095), d, d, .workspace = matrix(4, 1, 1).data};
    int64_t bytes;
    MUST(wm_gemm_workspace(&x, &(wm_options){sizeof(wm_options), .plan = streamed}, &bytes));
    CHECK(launches_of(&x, bytes, whole) == 3 && launches_of(&x, bytes, streamed) == 4, "with %lld bytes",
          (long long)bytes);
    CHECK(launches_of(&x, 0, NULL) == 1, "with no workspace");
    CHECK(launches_of(&x, 64 << 20, whole) == 2, "with room for the operands alone");
    CHECK(launches_of(&x, 64 << 20, streamed) == 2, "with room for either the operands or the parts");
    x.c = (wm_tensor){0};
    CHECK(launches_of(&x, bytes, whole) == 2, "with no c, when the result needs no copy");
}

static wm_tensor image(uintptr_t place, int64_t n, int64_t c, int64_t h, int64_t w) {
    wm_tensor t = matrix(place, 1, 1);
    return (wm_tensor){t.data, t.type, t.device, t.device_index, 4, {n, c, h, w}, {h * w * c, 1, w * c, c}};
}

/* Filters that are turned may be smaller than the copy that was first weighed. */
static void check_that_a_convolution_needs_only_what_it_asks(int32_t pass, int64_t c, int64_t k, int64_t taps) {
    wm_conv2d_args x = {sizeof x,
                        pass,
                        image(1, 1, c, 10, 80),
                        image(2, k, c, taps, taps),
                        image(3, 1, k, 10, 80),
                        .stride = {1, 1},
                        {taps / 2, taps / 2},
                        {1, 1},
                        .workspace = matrix(4, 1, 1).data};
    MUST(wm_conv2d_workspace(&x, NULL, &x.workspace_bytes));
    int launches[2];
    for (int i = 0; i < 2; i++, x.workspace_bytes *= 8) {
        launches[i] = -mock.launches[MOCK_HOPPER];
        MUST(wm_conv2d(&x, NULL, NULL));
        launches[i] += mock.launches[MOCK_HOPPER];
    }
    CHECK(launches[0] == launches[1], "pass %d, %d to %d channels", pass, (int)c, (int)k);
}

int main(void) {
    enum { ROUNDS = 150 };
    int copied = 0;
    mock_install();
    for (int round = 0; round < ROUNDS; round++)
        copied += compare_gemm() + compare_convolution();
    CHECK(copied > ROUNDS, "only %d calls had copies", copied);
    check_that_copies_need_no_room();
    check_that_a_convolution_needs_only_what_it_asks(WM_DGRAD, 7, 233, 5);
    for (int round = 0; round < ROUNDS; round++)
        check_that_a_convolution_needs_only_what_it_asks(RANDOM_OF(WM_FPROP, WM_DGRAD, WM_DGRAD, WM_WGRAD),
                                                         1 + random_below(80), 1 + random_below(300),
                                                         RANDOM_OF(1, 3, 5));
    return 0;
}
