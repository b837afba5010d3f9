/* What only a C caller can get wrong, through the public header and the shared library. */
#include <string.h>

#include "check.h"
#include "warpmill.h"

enum { K = 128, ONE_IN_E4M3 = 0x38 };
static unsigned char a[K], b[K];
static float a_scale = 2, b_scale = 3, d;

static wm_tensor row(void *data, int32_t type, int64_t size) {
    return (wm_tensor){.data = data, .type = type, .rank = 2, .shape = {1, size}, .strides = {size, 1}};
}

static wm_fp8_gemm_args good_call(void) {
    wm_fp8_gemm_args args = WM_INIT(wm_fp8_gemm_args);
    args.a = row(a, WM_E4M3, K);
    args.b = row(b, WM_E4M3, K);
    args.a_scale = row(&a_scale, WM_FP32, 1);
    args.b_scale = row(&b_scale, WM_FP32, 1);
    args.d = row(&d, WM_FP32, 1);
    return args;
}

static void expect(const wm_fp8_gemm_args *args, const wm_options *options, wm_status wanted, const char *words) {
    d = -1;
    const wm_status status = wm_fp8_gemm(args, options, NULL);
    CHECK(status == wanted && (status == WM_OK || strstr(wm_last_error(), words)), "status %d, \"%s\", not \"%s\"",
          status, wm_last_error(), words);
    CHECK(d == (status == WM_OK ? 6 * K : -1), "d is %g after \"%s\"", (double)d, words);
}

#define REFUSED(change, status, words)                                                                                 \
    do {                                                                                                               \
        wm_fp8_gemm_args x = good_call();                                                                              \
        wm_options o = WM_INIT(wm_options);                                                                            \
        change;                                                                                                        \
        expect(&x, &o, status, words);                                                                                 \
    } while (0)

static void check_bad_input(void) {
    expect(NULL, NULL, WM_INVALID_ARGUMENT, "args is NULL");
    REFUSED(x.struct_size = 0, WM_INVALID_ARGUMENT, "args.struct_size is 0");
    REFUSED(o.struct_size = 4, WM_INVALID_ARGUMENT, "options.struct_size is 4");
    REFUSED(o.flags = 1U << 20, WM_UNSUPPORTED, "options.flags is 0x100000");
    REFUSED(x.layout = 4, WM_INVALID_ARGUMENT, "layout is 4");
    REFUSED(x.a.data = NULL, WM_INVALID_ARGUMENT, "a has a NULL address");
    REFUSED(x.d.data = NULL, WM_INVALID_ARGUMENT, "d has a NULL address");
    REFUSED(x.d.type = WM_NONE, WM_INVALID_ARGUMENT, "d is left out");
    REFUSED(x.b.type = 99, WM_INVALID_ARGUMENT, "b has type 99");
    REFUSED(x.b.rank = 9, WM_INVALID_ARGUMENT, "b has rank 9");
    REFUSED(x.b.device = 7, WM_INVALID_ARGUMENT, "b has device 7");
    REFUSED(x.b.device = WM_CUDA, WM_INVALID_ARGUMENT, "b is on CUDA device 0: it must be on the CPU");
    REFUSED(x.b.shape[0] = -1, WM_INVALID_ARGUMENT, "b has shape [-1, 128]");
    REFUSED(x.b.shape[0] = INT64_MAX, WM_UNSUPPORTED, "no size may pass");
    REFUSED(x.b.strides[1] = -1, WM_INVALID_ARGUMENT, "b has strides [128, -1]");
    REFUSED(x.b.strides[1] = INT64_MAX, WM_INVALID_ARGUMENT, "span more than 2^56");
    REFUSED(x.d.data = (char *)&d + 1, WM_INVALID_ARGUMENT, "multiple of its element size, 4");
    REFUSED(x.d.data = &a_scale, WM_INVALID_ARGUMENT, "overlaps a_scale");
    REFUSED(x.b_scale_rows = 64, WM_UNSUPPORTED, "b_scale_rows is 64");
    REFUSED(x.index = row(&a_scale, WM_INT32, 1), WM_INVALID_ARGUMENT, "index has type INT32: it must be left out");
}

/* A program built against a later header passes larger structs. */
static void check_larger_structs(void) {
    struct {
        wm_fp8_gemm_args args;
        int64_t later;
    } call = {good_call(), 0};
    call.args.struct_size = sizeof call;
    expect(&call.args, NULL, WM_OK, "");
    call.later = 1;
    expect(&call.args, NULL, WM_UNSUPPORTED, "this version knows only");

    struct {
        wm_plan_info info;
        int64_t later;
    } plans[3] = {{{.struct_size = sizeof plans[0]}, 1}, {.later = 1}, {.later = 1}};
    size_t count = 0;
    wm_fp8_gemm_args args = good_call();
    args.a.data = args.b.data = NULL;
    CHECK(wm_fp8_gemm_plans(&args, NULL, "sm_90a", &plans[0].info, 2, &count) == WM_OK, "%s", wm_last_error());
    CHECK(count > 2 && strchr(plans[1].info.name, ':') && plans[1].later == 0 && plans[2].later == 1, "%zu plans",
          count);
}

int main(void) {
    memset(a, ONE_IN_E4M3, K);
    memset(b, ONE_IN_E4M3, K);
    const wm_fp8_gemm_args args = good_call();
    expect(&args, NULL, WM_OK, "");
    check_bad_input();
    check_larger_structs();
    CHECK(wm_version() == WM_VERSION_MAJOR * 10000 + WM_VERSION_MINOR * 100 + WM_VERSION_PATCH, "%u", wm_version());
    return 0;
}
