/* From a spec to a cubin, by way of the disk cache. Needs no GPU. */
#pragma once
#include "base/hash.h"
#include "jit/compiler.h"
#include "shared/spec.h"

typedef struct {
    wm_binary binary;
    wm_digest key;
    bool was_cached;
    bool is_stored; /* if not, wm_last_error says why */
} wm_built_kernel;

/* On success the caller frees built->binary.storage. */
wm_status wm_jit_build(const wm_spec *spec, int arch, int driver_version, wm_built_kernel *built);
