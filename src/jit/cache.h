/* The disk cache of compiled kernels: one checksummed file each. It only saves work, so none of its faults is an error.
 */
#pragma once
#include "base/files.h"
#include "base/hash.h"
#include "jit/compiler.h"

#define WM_CACHE_SUFFIX ".wmkernel"

/* False if the environment names no place for it. */
bool wm_cache_folder(char folder[WM_PATH_BYTES]);

/* False if the entry is missing or damaged, or holds another key's kernel. */
bool wm_cache_read(const char *key, wm_binary *binary);

/* On failure the reason is in wm_last_error. */
bool wm_cache_write(const char *key, const wm_binary *binary);
