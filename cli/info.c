/* `warpmill info` and `warpmill cache`. */
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu/cpu.h"
#include "driver/driver.h"
#include "exec/tuning_file.h"
#include "jit/bundles.h"
#include "jit/cache.h"
#include "request.h"

typedef enum { COUNT, VERIFY, CLEAR } cache_action;

typedef struct {
    char folder[WM_PATH_BYTES];
    size_t kernels, bytes, damaged;
} cache_survey;

static wm_status visit_file(int folder, const char *name, cache_action action, cache_survey *survey) {
    /* Only the cache's own files: a key, the suffix, and more if a writer was killed part way. */
    const char *rest = name + strspn(name, "0123456789abcdef");
    struct stat facts;
    if (rest - name != WM_DIGEST_DIGITS || !wm_skip(&rest, WM_CACHE_SUFFIX) || fstatat(folder, name, &facts, 0) != 0)
        return WM_OK;
    survey->kernels += !*rest;
    survey->bytes += (size_t)facts.st_size;
    if (action == CLEAR && unlinkat(folder, name, 0) != 0 && errno != ENOENT)
        return WM_FAIL(WM_IO_ERROR, "cannot remove %s/%s: %m", survey->folder, name);
    if (action == VERIFY && !*rest) {
        wm_digest key = {{0}};
        wm_binary binary = {0};
        memcpy(key.hex, name, WM_DIGEST_DIGITS);
        if (!wm_cache_read(key.hex, &binary)) {
            printf("damaged: %s\n", name);
            survey->damaged++;
        }
        free(binary.storage);
    }
    return WM_OK;
}

static wm_status survey_cache(cache_action action, cache_survey *survey) {
    *survey = (cache_survey){.kernels = 0};
    if (!wm_cache_folder(survey->folder))
        return WM_FAIL(WM_IO_ERROR, "there is no cache folder: set WARPMILL_CACHE_DIR, XDG_CACHE_HOME or HOME");
    DIR *folder = opendir(survey->folder);
    if (!folder)
        return errno == ENOENT ? WM_OK : WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", survey->folder);
    const int descriptor = dirfd(folder);
    wm_status status = descriptor < 0 ? WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", survey->folder) : WM_OK;
    for (const struct dirent *entry; status == WM_OK && (entry = readdir(folder));) // NOLINT(concurrency-mt-unsafe)
        status = visit_file(descriptor, entry->d_name, action, survey);
    closedir(folder);
    return status;
}

static void print_survey(const char *prefix, const cache_survey *survey) {
    printf("%s%zu kernels, %.1f MB, in %s\n", prefix, survey->kernels, (double)survey->bytes / 1e6, survey->folder);
}

wm_status run_cache(const request *r) {
    const char *word = r->operand ? r->operand : "info";
    const cache_action action = !strcmp(word, "verify") ? VERIFY : !strcmp(word, "clear") ? CLEAR : COUNT;
    if (action == COUNT && strcmp(word, "info") != 0)
        return WM_INVALID("the action is \"%s\": it must be info, verify or clear", word);
    cache_survey survey;
    WM_TRY(survey_cache(action, &survey));
    print_survey(action == CLEAR ? "removed " : "", &survey);
    if (survey.damaged)
        return WM_FAIL(WM_IO_ERROR, "%zu damaged; each will be compiled again when it is needed", survey.damaged);
    return WM_OK;
}

static void print_tuning(const wm_device *device) {
    char path[WM_PATH_BYTES];
    wm_tuning tuning = {0};
    if (!wm_tuning_path(device, path))
        printf("          tuning: none, as there is no cache folder\n");
    else if (wm_read_tuning(path, device, &tuning) != WM_OK)
        printf("          tuning: %s is ignored: %s\n", path, wm_last_error());
    else
        printf("          tuning: %zu plans in %s\n", tuning.count, path);
    free(tuning.entries);
}

static void print_gpus(void) {
    int count = 0;
    if (wm_driver_count_devices(&count) != WM_OK || count == 0)
        printf("gpu       none%s%s\n", *wm_last_error() ? ": " : "", wm_last_error());
    else
        printf("driver    for CUDA %d.%d\n", wm_driver_version() / 1000, wm_driver_version() % 1000 / 10);
    for (int i = 0; i < count; i++) {
        wm_device device;
        if (wm_driver_describe(i, &device) != WM_OK) {
            printf("gpu %-5d %s\n", i, wm_last_error());
            continue;
        }
        printf("gpu %-5d %s, sm_%d, %d SMs, %d GB/s\n          %s\n", i, device.name, device.arch, device.sms,
               device.memory_gb_per_s,
               device.arch == 90 ? "every operation; FP8, BF16, FP16 and TF32 on tensor cores"
               : device.arch < 80
                   ? "not supported: sm_80 or later is needed"
                   : "every operation, but only LoRA and prenorm shapes on tensor cores; only run on Hopper so far");
        print_tuning(&device);
    }
}

static void print_bundles(void) {
    if (!wm_first_bundle())
        printf("bundle    none\n");
    for (const wm_bundle *b = wm_first_bundle(); b; b = b->next) {
        const wm_manifest *m = &b->manifest;
        printf("bundle    %zu kernels for sm_%d%s in %s\n", m->count, m->arch, wm_arch_suffix(m->arch), b->folder);
        if (!wm_bundle_suits_driver(b, wm_driver_version()))
            printf("          it is ignored: it needs a driver for CUDA %d\n", m->cuda_major);
    }
}

wm_status run_info(const request *r) {
    (void)r;
    printf("warpmill  %d.%d.%d\n", WM_VERSION_MAJOR, WM_VERSION_MINOR, WM_VERSION_PATCH);
    printf("cpu       %d threads; every operation\n", wm_cpu_count());
    print_gpus();
    wm_compiler_info compiler;
    if (wm_compiler_find(wm_driver_version(), &compiler) == WM_OK)
        printf("compiler  NVRTC %d.%d, %s\n", compiler.major, compiler.minor, compiler.path);
    else
        printf("compiler  none: %s\n", wm_last_error());
    print_bundles();
    cache_survey survey;
    if (survey_cache(COUNT, &survey) == WM_OK)
        print_survey("cache     ", &survey);
    else
        printf("cache     none: %s\n", wm_last_error());
    return WM_OK;
}
