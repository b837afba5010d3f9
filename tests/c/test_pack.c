/* 4-bit weights through the public header: packing, undoing that, a linear layer and a layer of experts. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "warpmill.h"

/* The same two matrices are both of an expert's, so it has no gate. The last group is short. */
enum { EXPERTS = 2, SIZE = 96, GROUP = 64, GROUPS = 2, ONE_IN_BF16 = 0x3F80, ROOM = 1 << 14 };

static struct {
    uint8_t codes[EXPERTS][SIZE][SIZE / 2], zeros[EXPERTS][SIZE][GROUPS];
    float scales[EXPERTS][SIZE][GROUPS];
} given, undone;
static _Alignas(16) uint8_t packed[EXPERTS][ROOM], before[EXPERTS][ROOM];
static uint16_t x[SIZE];
static float y[SIZE];

static wm_tensor matrices(void *data, int32_t type, int64_t cols) {
    return (wm_tensor){data, type, .rank = 3, .shape = {EXPERTS, SIZE, cols}, .strides = {SIZE * cols, cols, 1}};
}

static wm_tensor row(void *data, int32_t type, int64_t cols) {
    return (wm_tensor){data, type, .rank = 2, .shape = {1, cols}, .strides = {cols, 1}};
}

static double weight(int expert, int n, int k) {
    const int code = given.codes[expert][n][k / 2] >> k % 2 * 4 & 15;
    const int group = k / GROUP;
    return (double)(code - given.zeros[expert][n][group]) * given.scales[expert][n][group];
}

static wm_pack_args good_pack(void) {
    wm_pack_args args = WM_INIT(wm_pack_args);
    int64_t bytes;
    args.codes = matrices(given.codes, WM_UINT8, SIZE / 2);
    args.scales = matrices(given.scales, WM_FP32, GROUPS);
    args.zeros = matrices(given.zeros, WM_UINT8, GROUPS);
    args.format = WM_INT4;
    args.group = GROUP;
    CHECK(!wm_pack_layout(&args, &bytes, &args.packing) && bytes <= ROOM, "%s", wm_last_error());
    args.packed = (wm_tensor){packed, WM_UINT8, .rank = 2, .shape = {EXPERTS, bytes}, .strides = {ROOM, 1}};
    return args;
}

static wm_linear_args good_linear(void) {
    const wm_pack_args w = good_pack();
    return (wm_linear_args){sizeof(wm_linear_args), .a = row(x, WM_BF16, SIZE),
                            .b = {packed[1], WM_UINT8, .rank = 1, .shape = {w.packed.shape[1]}, .strides = {1}},
                            .d = row(y, WM_FP32, SIZE), .b_packing = w.packing};
}

static wm_moe_args good_moe(void) {
    static int32_t id = 1;
    static float share = 0.5F;
    const wm_pack_args w = good_pack();
    return (wm_moe_args){sizeof(wm_moe_args),
                         .x = row(x, WM_BF16, SIZE),
                         .w1 = w.packed,
                         .w2 = w.packed,
                         .topk_ids = row(&id, WM_INT32, 1),
                         .topk_weights = row(&share, WM_FP32, 1),
                         .out = row(y, WM_FP32, SIZE),
                         .activation = WM_RELU2,
                         .w1_packing = w.packing,
                         .w2_packing = w.packing};
}

static void check_packing_is_undone(void) {
    wm_pack_args args = good_pack();
    CHECK(!wm_pack(&args, NULL, NULL), "%s", wm_last_error());
    for (int64_t i = args.packed.shape[1]; i < ROOM; i++)
        CHECK(!packed[0][i] && !packed[1][i], "byte %d is past the matrix", (int)i);
    args.flags = WM_UNPACK;
    args.codes.data = undone.codes;
    args.scales.data = undone.scales;
    args.zeros.data = undone.zeros;
    CHECK(!wm_pack(&args, NULL, NULL) && !memcmp((char *)&given, (char *)&undone, sizeof given), "%s", wm_last_error());
}

/* x picks the last column. So h is exact, and only y is rounded. */
static void check_results(void) {
    const wm_linear_args linear = good_linear();
    const wm_moe_args moe = good_moe();
    x[SIZE - 1] = ONE_IN_BF16;
    CHECK(!wm_linear(&linear, NULL, NULL), "%s", wm_last_error());
    for (int n = 0; n < SIZE; n++)
        CHECK(y[n] == weight(1, n, SIZE - 1), "column %d is %g", n, (double)y[n]);
    CHECK(!wm_moe(&moe, NULL, NULL), "%s", wm_last_error());
    for (int n = 0; n < SIZE; n++) {
        double sum = 0;
        for (int k = 0; k < SIZE; k++)
            sum += 0.5 * weight(1, n, k) * pow(fmax(0, weight(1, k, SIZE - 1)), 2);
        CHECK(fabs(y[n] - sum) <= 0x1p-8 * fabs(sum), "column %d is %g, not %g", n, (double)y[n], sum);
    }
}

static void expect(wm_status status, const char *words) {
    CHECK(status != WM_OK && strstr(wm_last_error(), words), "status %d, \"%s\", not \"%s\"", status, wm_last_error(),
          words);
    CHECK(y[0] == -1 && !memcmp(packed, before, sizeof packed), "something was written before \"%s\"", words);
}

#define REFUSED(call, change, words)                                                                                   \
    do {                                                                                                               \
        wm_##call##_args a = good_##call();                                                                            \
        change;                                                                                                        \
        expect(wm_##call(&a, NULL, NULL), words);                                                                      \
    } while (0)

static void check_bad_packing(void) {
    const wm_pack_args good = good_pack();
    int64_t number;
    expect(wm_pack_layout(NULL, &number, &number), "args is NULL");
    expect(wm_pack_layout(&good, NULL, &number), "bytes is NULL");
    expect(wm_pack_layout(&good, &number, NULL), "packing is NULL");
    REFUSED(pack, a.flags = 2, "args.flags is 0x2");
    REFUSED(pack, a.format = 0, "format is 0");
    REFUSED(pack, a.format = WM_MXFP4, "scales has type FP32");
    REFUSED(pack, a.group = 48, "group is 48");
    REFUSED(pack, a.group = INT64_MIN, "group is -");
    REFUSED(pack, a.group = 32, "scales has shape [2, 96, 2]");
    REFUSED(pack, a.group = 0, "Give `group`");
    REFUSED(pack, a.zeros.type = WM_NONE, "it must be what wm_pack_layout gives");
    REFUSED(pack, a.global_scale = a.scales, "global_scale has type FP32");
    REFUSED(pack, a.codes.data = NULL, "codes has a NULL address");
    REFUSED(pack, a.packed.shape[0] = 1, "as many matrices as codes has");
    REFUSED(pack, a.packed.shape[1]--, "the bytes of its packing");
    REFUSED(pack, a.packed.data = &packed[0][8], "start on 16 bytes");
    REFUSED(pack, a.packed.strides[0] = 16, "overlap");
    REFUSED(pack, a.codes.data = packed, "overlaps");
}

static void check_bad_layers(void) {
    REFUSED(linear, a.b_packing = 0, "b has type UINT8");
    REFUSED(linear, a.b_packing = -1, "Pack the weights again");
    REFUSED(linear, a.b_packing += 8, "the bytes of its packing");
    REFUSED(linear, a.b.data = NULL, "b has a NULL address");
    REFUSED(linear, a.a.shape[1] = 64, "[N, a's K]");
    REFUSED(linear, a.b_scale = a.d, "b_scale has type FP32");
    REFUSED(moe, a.w2_packing = 0, "all of them must be, or none");
    REFUSED(moe, a.up_packing = a.w1_packing, "all of them must be, or none");
    REFUSED(moe, a.w1.shape[0] = 1, "w1 has shape [1, 96, 96]");
    REFUSED(moe, a.w2.data = NULL, "w2 has a NULL address");
    REFUSED(moe, a.out.data = packed[1], "overlaps");
}

int main(void) {
    for (int i = 0; i < EXPERTS * SIZE; i++) {
        for (int k = 0; k < SIZE / 2; k++)
            given.codes[i / SIZE][i % SIZE][k] = (uint8_t)random_below(256);
        for (int group = 0; group < GROUPS; group++) {
            given.zeros[i / SIZE][i % SIZE][group] = (uint8_t)random_below(16);
            given.scales[i / SIZE][i % SIZE][group] = ldexpf(1, -random_below(3));
        }
    }
    check_packing_is_undone();
    check_results();
    y[0] = -1;
    memcpy(before, packed, sizeof packed);
    check_bad_packing();
    check_bad_layers();
    return 0;
}
