#include "jit/jit.h"

#include <stdlib.h>

#include "base/error.h"
#include "jit/cache.h"
#include "jit/source.h"

static wm_status find_or_compile(const char *source, const char *options, const wm_text *identity,
                                 wm_built_kernel *built) {
    built->key = wm_sha256(identity->data, identity->length);
    built->was_cached = built->is_stored = wm_cache_read(built->key.hex, &built->binary);
    if (built->was_cached)
        return WM_OK;
    WM_TRY(wm_compile(source, options, &built->binary));
    built->is_stored = wm_cache_write(built->key.hex, &built->binary);
    return WM_OK;
}

wm_status wm_jit_build(const wm_spec *spec, int arch, int driver_version, wm_built_kernel *built) {
    wm_compiler_info compiler;
    WM_TRY(wm_compiler_find(driver_version, &compiler));
    const char *extra_options = wm_environment("WARPMILL_NVRTC_OPTIONS");
    wm_text source = {0}, options = {0}, identity = {0};
    wm_write_source(spec, &source);
    wm_append(&options, "-arch=sm_%d%s -std=c++20 --minimal --ptxas-options=-v %s", arch, arch == 90 ? "a" : "",
              extra_options ? extra_options : "");
    /* Everything that decides the cubin, and no path: a cache can move, and so can the library. */
    if (!source.failed && !options.failed)
        wm_append(&identity, "nvrtc %d.%d\n%s\n%s\n%s", compiler.major, compiler.minor, options.data,
                  wm_kernel_files_digest, source.data);
    const wm_status status =
        identity.data ? find_or_compile(source.data, options.data, &identity, built) : WM_NO_MEMORY();
    free(source.data);
    free(options.data);
    free(identity.data);
    return status;
}
