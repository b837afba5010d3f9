/* `warpmill plan` and `warpmill compile`. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "listing.h"
#include "progress.h"
#include "request.h"
#include "shapes/describe.h"

enum { RUNNERS_UP = 5 };

wm_status run_plan(const request *r) {
    const char *arch = choose_arch(r);
    for (size_t i = 0; i < r->shape.m_count; i++) {
        wm_call call;
        wm_plan_info *plans;
        size_t count;
        WM_TRY(wm_lower_for_gpu(&r->shape, r->shape.ms[i], &call));
        WM_TRY(list_plans(&call, arch, &plans, &count));
        print_problem(&r->shape, r->shape.ms[i]);
        printf(" on %s\nplan      %s\n", arch ? arch : "GPU 0", plans->name);
        printf("launch    %d blocks of %d threads, in clusters of %d, with %d bytes of shared memory\n", plans->blocks,
               plans->threads, plans->cluster_blocks, plans->shared_bytes);
        if (plans->workspace_bytes)
            printf("workspace %lld bytes, and a second kernel\n", (long long)plans->workspace_bytes);
        printf("estimate  %.1f us; %s\n", plans->estimated_us, plans->reason);
        printf("why       %s\n", r->shape.options.plan ? "named by --plan"
                                 : plans->tuned        ? "measured fastest by `warpmill tune`"
                                 : count > 1           ? "the least estimate"
                                                       : "the only candidate");
        const size_t shown = r->lists_all || count <= RUNNERS_UP ? count - 1 : RUNNERS_UP;
        if (shown)
            printf("runners-up, %zu of %zu\n", shown, count - 1);
        for (size_t j = 1; j <= shown; j++)
            printf("%9.1f us  %s; %s\n", plans[j].estimated_us, plans[j].name, plans[j].reason);
        free(plans);
    }
    return WM_OK;
}

static wm_status compile_all(const wm_call *call, const char *arch) {
    wm_plan_info *plans;
    size_t count;
    WM_TRY(list_plans(call, arch, &plans, &count));
    const wm_status status = compile_plans(call, arch, plans, count);
    free(plans);
    return status;
}

wm_status run_compile(const request *r) {
    const char *arch = choose_arch(r);
    for (size_t i = 0; i < r->shape.m_count; i++) {
        wm_call call;
        WM_TRY(wm_lower_for_gpu(&r->shape, r->shape.ms[i], &call));
        wm_kernel_info kernel = WM_INIT(wm_kernel_info);
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        WM_TRY(wm_compile_call(&call, arch, &kernel));
        clock_gettime(CLOCK_MONOTONIC, &end);
        print_problem(&r->shape, r->shape.ms[i]);
        printf(": kernel %.*s, %lld bytes, %s in %.2f s\n", kernel.was_bundled ? (int)sizeof kernel.key : 16,
               kernel.key, (long long)kernel.cubin_bytes,
               kernel.was_bundled  ? "found in a bundle"
               : kernel.was_cached ? "found in the cache"
                                   : "compiled",
               (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9);
        if (r->lists_all)
            WM_TRY(compile_all(&call, arch));
    }
    return WM_OK;
}
