/* The folder that --out names. */
#pragma once
#include "request.h"

bool is_folder(const char *path);

/* Refuses a missing --out, and one that holds anything unless --force is given. It changes nothing. */
wm_status check_out_folder(const request *r);

/* Makes it and the folders above it. Unlike the cache they are for sharing, so only the umask limits them. */
wm_status make_folder(const char *path);
