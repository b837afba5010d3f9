#include "jit/bundles.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/files.h"
#include "base/warning.h"

static _Atomic(wm_bundle *) first;

/* False if the folder is already in the list. */
static bool append(wm_bundle *bundle) {
    wm_bundle *other = NULL;
    for (_Atomic(wm_bundle *) *end = &first; !atomic_compare_exchange_strong(end, &other, bundle); other = NULL) {
        if (!strcmp(other->folder, bundle->folder))
            return false;
        end = &other->next;
    }
    return true;
}

static wm_status add(const char *folder) {
    wm_bundle *bundle = calloc(1, sizeof *bundle);
    if (!bundle)
        return WM_NO_MEMORY();
    wm_status status = wm_read_manifest(folder, &bundle->manifest);
    if (status == WM_OK)
        status = wm_check_manifest_sources(folder, &bundle->manifest);
    if (status == WM_OK && !(bundle->folder = realpath(folder, NULL)))
        status = WM_FAIL(WM_IO_ERROR, "cannot read %s: %m", folder);
    if (status == WM_OK && append(bundle))
        return WM_OK;
    wm_free_manifest(&bundle->manifest);
    free(bundle->folder);
    free(bundle);
    return status;
}

static void add_from_environment(void) {
    const char *named = wm_environment("WARPMILL_BUNDLES");
    char *folders = named ? strdup(named) : NULL, *rest = folders;
    for (const char *folder; (folder = strsep(&rest, ":"));)
        if (*folder && add(folder) != WM_OK)
            wm_warn("a bundle in WARPMILL_BUNDLES is ignored: %s", wm_last_error());
    free(folders);
}

const wm_bundle *wm_first_bundle(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_from_environment);
    return first;
}

wm_status wm_add_bundle(const char *folder) {
    if (!folder || !*folder)
        return WM_INVALID("folder is %s: it must be the path of a bundle", folder ? "empty" : "NULL");
    wm_first_bundle();
    return add(folder);
}

bool wm_bundle_suits_driver(const wm_bundle *bundle, int driver_version) {
    return !driver_version || driver_version / 1000 >= bundle->manifest.cuda_major;
}
