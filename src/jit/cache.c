/* An entry, format 1: the line "warpmill-kernel 1", the SHA-256 of the rest of the file, the key, the cubin's size as
 * 16 decimal digits (each on a line of its own), then the cubin, then the compiler's log. */
#include "jit/cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

#define FIRST_LINE "warpmill-kernel 1\n"
enum {
    CHECKSUM_AT = sizeof FIRST_LINE - 1,
    KEY_AT = CHECKSUM_AT + WM_DIGEST_DIGITS + 1,
    CUBIN_AT = KEY_AT + WM_DIGEST_DIGITS + 1 + 16 + 1,
};

bool wm_cache_folder(char folder[WM_PATH_BYTES]) {
    static const char *const PLACES[][2] = {{"WARPMILL_CACHE_DIR", ""},
                                            {"DG_JIT_CACHE_DIR", "/warpmill"},
                                            {"XDG_CACHE_HOME", "/warpmill"},
                                            {"HOME", "/.cache/warpmill"}};
    for (size_t i = 0; i < WM_COUNT(PLACES); i++) {
        const char *root = wm_environment(PLACES[i][0]);
        if (root)
            return snprintf(folder, WM_PATH_BYTES, "%s%s", root, PLACES[i][1]) < WM_PATH_BYTES;
    }
    return false;
}

static bool entry_path(const char *key, char path[WM_PATH_BYTES]) {
    char folder[WM_PATH_BYTES];
    return wm_cache_folder(folder) && wm_join_path(path, folder, key, WM_CACHE_SUFFIX);
}

bool wm_cache_read(const char *key, wm_binary *binary) {
    char path[WM_PATH_BYTES];
    size_t bytes = 0;
    char *file = entry_path(key, path) ? wm_read_file(path, &bytes) : NULL;
    const char *at = file;
    int64_t cubin_bytes = 0;
    if (!file || bytes < CUBIN_AT || !wm_skip(&at, FIRST_LINE) ||
        !wm_skip(&at, wm_sha256(file + KEY_AT, bytes - KEY_AT).hex) || !wm_skip(&at, "\n") || !wm_skip(&at, key) ||
        !wm_skip(&at, "\n") || !wm_read_number(&at, (int64_t)(bytes - CUBIN_AT), &cubin_bytes)) {
        free(file);
        return false;
    }
    /* The driver reads the cubin in place, so give it malloc's alignment. */
    memmove(file, file + CUBIN_AT, bytes - CUBIN_AT + 1);
    *binary = (wm_binary){file, file, file + cubin_bytes, (size_t)cubin_bytes};
    return true;
}

bool wm_cache_write(const char *key, const wm_binary *binary) {
    char path[WM_PATH_BYTES];
    if (!entry_path(key, path))
        return WM_FAIL(false, "there is no cache folder: set WARPMILL_CACHE_DIR");
    const size_t log_bytes = strlen(binary->log), bytes = CUBIN_AT + binary->cubin_bytes + log_bytes;
    char *file = malloc(bytes + 1);
    if (!file)
        return WM_FAIL(false, "out of host memory");
    snprintf(file, CUBIN_AT + 1, FIRST_LINE "%*s\n%s\n%016zu\n", WM_DIGEST_DIGITS, "", key, binary->cubin_bytes);
    memcpy(file + CUBIN_AT, binary->cubin, binary->cubin_bytes);
    memcpy(file + CUBIN_AT + binary->cubin_bytes, binary->log, log_bytes + 1);
    memcpy(file + CHECKSUM_AT, wm_sha256(file + KEY_AT, bytes - KEY_AT).hex, WM_DIGEST_DIGITS);
    const bool written = wm_save(path, file, bytes) == WM_OK;
    free(file);
    return written;
}
