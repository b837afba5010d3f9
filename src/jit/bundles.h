/* The bundles that this process takes kernels from: those of WARPMILL_BUNDLES, then those that it adds. */
#pragma once
#include "jit/manifest.h"

typedef struct wm_bundle {
    _Atomic(struct wm_bundle *) next;
    char *folder; /* absolute, so that the process may change its directory */
    wm_manifest manifest;
} wm_bundle;

/* The list only grows, and may be walked at any time. */
const wm_bundle *wm_first_bundle(void);

/* Whether the driver can load its kernels. A `driver_version` of 0 allows any. */
bool wm_bundle_suits_driver(const wm_bundle *bundle, int driver_version);
