/* The folder that --out names. */
#pragma once
#include <stdbool.h>

#include "base/error.h"

bool is_folder(const char *path);

/* Refuses a missing --out, one that is no folder, and one that holds anything unless it may. It changes nothing. */
wm_status check_out_folder(const char *path, bool may_hold_files);

/* As wm_save_in, but the folders that it makes are for sharing, so only the umask limits them. */
wm_status save_shared(const char *folder, const char *name, const char *suffix, const void *data, size_t bytes);
