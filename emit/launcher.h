/* What stands between an emitted operation's own functions and the library's checks, planner and launch. */
#pragma once
#include "base/error.h"
#include "families/table.h"
#include "shapes/describe.h"

typedef struct {
    const char *cubin;
    wm_spec spec;
} wm_emitted_kernel;

/* Defined by the generated file. */
extern const struct wm_emitted {
    wm_shape shape;
    const char *arch;
    const char *const *plans; /* names that leave open whatever depends on a size; ends with NULL */
    const wm_emitted_kernel *kernels;
    size_t kernel_count;
} wm_emitted;

/* Puts a file's bytes in the program. */
#define WM_EMBED(symbol, file)                                                                                         \
    __asm__(".pushsection .rodata\n.balign 16\n" #symbol ":\n.incbin \"" file "\"\n.popsection");                      \
    extern const char(symbol)[] __attribute__((visibility("hidden")))

/* The generated header describes these. A tensor whose shape is NULL is not on offer. */
typedef struct {
    struct {
        const void *data;
        const int64_t *shape, *strides;
    } at[GEMM_TENSORS];
    double alpha, beta;
    int64_t expected_m;
    const int64_t *stride, *padding, *dilation; /* these five are a convolution's */
    int64_t split_k_mode, split_k_slices;
    void *workspace;
    int64_t workspace_bytes;
    int device, table_is_on_host;
} wm_emitted_call;

wm_status wm_emitted_run(const wm_emitted_call *given, void *stream);

/* One of `bytes` and `name` is NULL. `name` has room for WM_PLAN_NAME_BYTES. */
wm_status wm_emitted_plan(const wm_emitted_call *given, int64_t *bytes, char *name);
