/* `warpmill selftest`: runs every family of kernels that the card has, and checks it against FP64 on the CPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "exec/gpu.h"
#include "selftest_helpers.h"
#include "shapes/list.h"
#include "verify.h"

#define DENSE " --m 300 --n 392 --k 1152"
#define GROUPS " --m 900 --n 264 --k 640 --groups 3"
#define SCALES " --power-of-two-scales"
#define IMAGES " --batch 3 --channels 64 --size 15,13 --k 72 --filter 3 --stride 2 --padding 1"
#define STEM " --batch 2 --channels 3 --size 45,70 --k 64 --filter 7 --stride 2 --padding 3 --a-type fp16"

/* SM100's own come last: they have run on no real card, and a fault in one spoils all that follow. */
static const struct {
    const char *plan, *problem;
} CHECKS[] = {
    {"general", "fp8-offsets" GROUPS},
    {"general", "gemm --a-type fp64" DENSE},
    {"general", "conv2d-dgrad --a-type fp32" IMAGES},
    {"portable:128x128", "gemm --order nn --bias --activation gelu" DENSE},
    {"portable:64x64,stream=1", "gemm --a-type tf32 --order tn" DENSE},
    {"portable:64x64", "gemm --a-type fp64 --order nn" DENSE},
    {"portable:64x64", "gemm --a-type fp32 --order nn" DENSE},
    {"portable:64x64", "gemm --a-type int8" DENSE},
    {"portable:128x64", "fp8-gemm" DENSE},
    {"portable:16x128", "fp8-gemm --a-type bf16 --m 9 --n 392 --k 1152"},
    {"portable:64x128", "fp8-contiguous --a-type e5m2" GROUPS},
    {"portable:32x128", "fp8-masked --expected-m 20" GROUPS},
    {"portable:64x128", "segment-gemm --a-type fp16" GROUPS},
    {"portable:64x128", "k-grouped-gemm" GROUPS},
    {"portable:64x128", "grouped-gemm" GROUPS},
    {"portable:128x64", "conv2d-fprop" IMAGES},
    {"portable:128x64", "conv2d-dgrad" IMAGES},
    {"portable:128x64", "conv2d-wgrad" IMAGES},
    {"portable:128x64", "conv2d-fprop --batch 4 --channels 45 --size 40 --k 45 --filter 3"}, /* on copies */
    {"shrink:16x16", "segment-gemm --m 40 --n 16 --k 2048 --groups 8"},
    {"shrink:32x24", "hc-prenorm --m 70 --n 24 --k 2048"},
    {"expand:16x256", "segment-gemm --m 40 --n 1024 --k 16 --groups 8"},
    {"compact:32x32", "conv2d-fprop" IMAGES " --channels 24"},
    {"compact:16x32", "conv2d-dgrad" IMAGES " --channels 24"},
    {"stem", "conv2d-fprop" STEM},
    {"stem", "conv2d-dgrad" STEM},
    {"stem", "conv2d-wgrad" STEM},
    {";", "moe --m 200 --n 128 --k 384 --groups 3 --top-k 2"},
    {";", "moe-masked --b-type bf16 --m 40 --n 128 --k 384 --groups 3"},
    {"packed:32x128", "linear --b-format nvfp4 --bias" DENSE},
    {"packed:16x128", "linear --b-format uint4/1x128/fp16 --a-type fp16 --m 9 --n 392 --k 1152"},
    {";", "moe --b-format mxfp4 --bias --gate interleaved --m 200 --n 96 --k 352 --groups 3 --top-k 2"},
    {";", "moe-masked --b-format int4/1x32/bf16 --m 40 --n 128 --k 384 --groups 3"},
    {"mqa", "mqa-logits --m 6 --n 16 --k 64 --keys 192"},
    {"mqa", "mqa-logits --paged --groups 2 --m 3 --n 16 --k 64 --keys 192"},
    {"tall:256x128,pair=1", "fp8-contiguous" GROUPS},
    {"tall:64x64,split=3", "fp8-gemm" DENSE},
    {"skinny:16x64", "fp8-masked --expected-m 10" GROUPS},
    {"slim:64x24,teams=2", "fp8-gemm" DENSE},
    {"share:32x24", "hc-prenorm --m 70 --n 24 --k 2048"},
    {"broad:128x256,pair=2", "gemm" DENSE},
    {"broad:128x128", "grouped-gemm" GROUPS},
    {"broad:64x24", "hc-prenorm --m 300 --n 24 --k 2048"},
    {"broad:128x64", "conv2d-fprop" IMAGES},
    {"broad:128x64", "conv2d-dgrad" IMAGES},
    {"broad:128x128,split=2", "conv2d-wgrad" IMAGES},
    {"tmem:128x128", "fp8-gemm" DENSE SCALES},
    {"tmem:128x256,pair=2", "fp8-gemm --accumulate --b-scale-rows 1" DENSE SCALES},
    {"tmem:128x144,pair=1", "fp8-contiguous" GROUPS SCALES},
    {"tmem:128x16", "fp8-masked --expected-m 20" GROUPS SCALES},
    {"tmem:128x32", "hc-prenorm --m 300 --n 24 --k 2048 --groups 3"},
};

static wm_status check_into(workload *w, void *checked) { return check_workload(w, checked); }

static wm_status check(const request *r, const char *plan, const char *problem, tally *checked) {
    char line[256];
    request one = *r;
    snprintf(line, sizeof line, "%s", problem);
    WM_TRY(wm_parse_shape(line, &one.shape));
    one.shape.options.plan = plan;
    return each_workload(&one, check_into, checked);
}

/* So that a kernel which would hang fails instead. It costs a compilation, so it is only for those never run before. */
static void bound_waits(void) {
    const char *given = wm_environment("WARPMILL_NVRTC_OPTIONS");
    char options[WM_PATH_BYTES];
    snprintf(options, sizeof options, "%s -DWM_BOUNDED_WAITS", given ? given : "");
    setenv("WARPMILL_NVRTC_OPTIONS", options, 1); // NOLINT(concurrency-mt-unsafe): no other thread is running
}

typedef struct {
    int passed, failed, skipped;
} score;

static void report(wm_status status, const char *result, score *t) {
    printf("%s%s\n",
           status == WM_OK            ? "ok, "
           : status == WM_UNSUPPORTED ? "skipped: "
                                      : "FAILED: ",
           status == WM_OK ? result : wm_last_error());
    ++*(status == WM_OK ? &t->passed : status == WM_UNSUPPORTED ? &t->skipped : &t->failed);
}

/* What is about to run is shown first, in case it never ends. */
static void announce(const char *plan, const char *problem) {
    printf("%-24s %-16.*s ", plan, (int)strcspn(problem, " "), problem);
    fflush(stdout);
}

wm_status run_selftest(const request *r) {
    wm_gpu *gpu = NULL;
    const int index = (int)r->device_index;
    const wm_status found = r->uses_cpu ? WM_NO_DEVICE : wm_gpu_get(index, &gpu);
    if (found != WM_OK && !r->uses_cpu && (r->device || found != WM_NO_DEVICE))
        return found;
    print_machine();
    printf("\nChecking %s. Errors are relative to FP64.\n",
           gpu ? wm_gpu_target(gpu)->device.name : "the CPU back end alone");
    score t = {0};
    for (size_t i = 0; gpu && helper_name(i); i++) {
        announce("helper", helper_name(i));
        report(check_helper(i, index), "the CPU's bits", &t);
    }
    for (size_t i = 0; i < WM_COUNT(CHECKS); i++) {
        tally checked = {0};
        char result[32];
        if (i && !strncmp(CHECKS[i].plan, "tmem", 4) && strncmp(CHECKS[i - 1].plan, "tmem", 4) != 0)
            bound_waits();
        announce(gpu ? CHECKS[i].plan : "cpu", CHECKS[i].problem);
        const wm_status status = check(r, gpu ? CHECKS[i].plan : NULL, CHECKS[i].problem, &checked);
        snprintf(result, sizeof result, "error %.1e", relative_error(&checked));
        report(status, result, &t);
        if (status != WM_OK && status != WM_UNSUPPORTED)
            printf("    again with: warpmill bench %s%s%s\n", CHECKS[i].problem, gpu ? " --plan " : "",
                   gpu ? CHECKS[i].plan : "");
    }
    printf("\n%d passed, %d failed, %d are not for this card\n", t.passed, t.failed, t.skipped);
    return t.failed ? WM_FAIL(WM_DRIVER_ERROR, "%d checks failed: please put this whole report in a bug", t.failed)
                    : WM_OK;
}
