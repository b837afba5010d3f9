#include "jit/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/files.h"
#include "jit/source.h"

#define NVRTC_FUNCTIONS(F)                                                                                             \
    F(nvrtcVersion)                                                                                                    \
    F(nvrtcGetErrorString)                                                                                             \
    F(nvrtcCreateProgram)                                                                                              \
    F(nvrtcCompileProgram)                                                                                             \
    F(nvrtcDestroyProgram)                                                                                             \
    F(nvrtcGetProgramLogSize)                                                                                          \
    F(nvrtcGetProgramLog)                                                                                              \
    F(nvrtcGetPTXSize)                                                                                                 \
    F(nvrtcGetPTX)                                                                                                     \
    F(nvrtcGetCUBINSize)                                                                                               \
    F(nvrtcGetCUBIN)

enum { OLDEST_NVRTC = 1209, MAX_OPTIONS = 32 };

static struct {
#define DECLARE(name) __typeof__(name) *(name);
    NVRTC_FUNCTIONS(DECLARE)
#undef DECLARE
} nvrtc;

static pthread_mutex_t search_lock = PTHREAD_MUTEX_INITIALIZER;
static wm_compiler_info found;
static bool has_searched;

/* NVRTC opens its builtins by name alone, which fails in a wheel's folder unless they are already loaded. */
static void load_builtins(const wm_compiler_info *info) {
    const char *slash = strrchr(info->path, '/');
    char path[WM_PATH_BYTES];
    snprintf(path, sizeof path, "%.*slibnvrtc-builtins.so.%d.%d", slash ? (int)(slash + 1 - info->path) : 0, info->path,
             info->major, info->minor);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static bool try_library(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    bool is_whole = true;
#define FIND(name) is_whole &= (*(void **)&nvrtc.name = dlsym(library, #name)) != NULL;
    NVRTC_FUNCTIONS(FIND)
#undef FIND
    wm_compiler_info info = {0};
    Dl_info place;
    if (!is_whole || nvrtc.nvrtcVersion(&info.major, &info.minor) != NVRTC_SUCCESS ||
        info.major * 100 + info.minor < OLDEST_NVRTC || !dladdr(*(void **)&nvrtc.nvrtcVersion, &place)) {
        dlclose(library);
        return false;
    }
    info.path = place.dli_fname;
    load_builtins(&info);
    found = info;
    return true;
}

static void search(int driver_version) {
    const char *chosen = wm_environment("WARPMILL_NVRTC"), *home = wm_environment("CUDA_HOME");
    if (chosen) {
        try_library(chosen);
        return;
    }
    /* A bare name also finds a library that is already loaded, and the folders of this binary's run path. */
    const char *const roots[] = {NULL, home, "/usr/local/cuda"};
    for (int major = driver_version && driver_version < 13000 ? 12 : 13; major >= 12; major--)
        for (size_t i = 0; i < WM_COUNT(roots); i++) {
            char path[WM_PATH_BYTES];
            snprintf(path, sizeof path, "%s%slibnvrtc.so.%d", roots[i] ? roots[i] : "", roots[i] ? "/lib64/" : "",
                     major);
            if (try_library(path))
                return;
        }
}

wm_status wm_compiler_find(int driver_version, wm_compiler_info *info) {
    pthread_mutex_lock(&search_lock);
    if (!has_searched)
        search(driver_version);
    has_searched = true;
    *info = found;
    pthread_mutex_unlock(&search_lock);
    if (info->path)
        return WM_OK;
    const char *chosen = wm_environment("WARPMILL_NVRTC");
    if (chosen)
        return WM_FAIL(WM_COMPILE_FAILED, "WARPMILL_NVRTC is \"%s\": it must be the library of NVRTC 12.9 or later",
                       chosen);
    return WM_FAIL(WM_COMPILE_FAILED,
                   "NVRTC 12.9 or later was not found: run `pip install nvidia-cuda-nvrtc%s`, or set "
                   "WARPMILL_NVRTC to the path of libnvrtc.so",
                   driver_version && driver_version < 13000 ? "-cu12" : "");
}

static wm_status collect(nvrtcProgram program, nvrtcResult result, wm_binary *binary) {
    size_t log_bytes = 0, cubin_bytes = 0;
    nvrtc.nvrtcGetProgramLogSize(program, &log_bytes);
    if (result == NVRTC_SUCCESS)
        result = nvrtc.nvrtcGetCUBINSize(program, &cubin_bytes);
    const bool is_ptx = result == NVRTC_SUCCESS && !cubin_bytes; /* A virtual architecture has no cubin. */
    if (is_ptx)
        result = nvrtc.nvrtcGetPTXSize(program, &cubin_bytes);
    char *storage = calloc(cubin_bytes + log_bytes + 1, 1);
    if (!storage)
        return WM_NO_MEMORY();
    nvrtc.nvrtcGetProgramLog(program, storage + cubin_bytes);
    if (result == NVRTC_SUCCESS)
        result = (is_ptx ? nvrtc.nvrtcGetPTX : nvrtc.nvrtcGetCUBIN)(program, storage);
    if (result != NVRTC_SUCCESS) {
        wm_set_error("NVRTC %d.%d failed with %s:\n%s", found.major, found.minor, nvrtc.nvrtcGetErrorString(result),
                     storage + cubin_bytes);
        free(storage);
        return WM_COMPILE_FAILED;
    }
    *binary = (wm_binary){storage, storage, storage + cubin_bytes, cubin_bytes};
    return WM_OK;
}

wm_status wm_compile(const char *source, const char *options, wm_binary *binary) {
    char *words = strdup(options), *rest = NULL;
    if (!words)
        return WM_NO_MEMORY();
    const char *list[MAX_OPTIONS + 1];
    int count = 0;
    /* NVRTC's own cache would initialise the driver, and leave the log empty on a hit. */
    list[count++] = "--no-cache";
    for (char *word = strtok_r(words, " ", &rest); word && count <= MAX_OPTIONS; word = strtok_r(NULL, " ", &rest))
        list[count++] = word;

    nvrtcProgram program;
    wm_status status;
    if (count > MAX_OPTIONS) {
        status = WM_FAIL(WM_COMPILE_FAILED, "WARPMILL_NVRTC_OPTIONS makes more than %d options", MAX_OPTIONS);
    } else if (nvrtc.nvrtcCreateProgram(&program, source, "warpmill.cu", wm_kernel_file_count, wm_kernel_file_texts,
                                        wm_kernel_file_names) != NVRTC_SUCCESS) {
        status = WM_NO_MEMORY();
    } else {
        status = collect(program, nvrtc.nvrtcCompileProgram(program, count, list), binary);
        nvrtc.nvrtcDestroyProgram(&program);
    }
    free(words);
    return status;
}
