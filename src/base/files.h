/* Whole files. On failure these leave the reason in errno. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

enum { WM_PATH_BYTES = 4096 };

/* The contents of a regular file with a NUL after them, for the caller to free; or NULL. */
char *wm_read_file(const char *path, size_t *bytes);

/* Readers see the old file or the whole new one. Missing folders are made, for the owner alone: they may hold code. */
bool wm_replace_file(const char *path, const void *data, size_t bytes);

/* The variable's value, or NULL if it is unset or empty. */
const char *wm_environment(const char *name);
