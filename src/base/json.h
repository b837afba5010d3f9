/* Just enough JSON to look values up in a model's configuration. A value is a pointer to its first character. */
#pragma once
#include "warpmill.h"

/* Checks the whole text and finds its value. NaN and Infinity count as numbers, since Python writes them. */
wm_status wm_open_json(const char *text, const char **value);

/* NULL if `object` is NULL or no object, or if the member is missing or null. Escapes in names are not decoded. */
const char *wm_json_member(const char *object, const char *name);

/* The characters of a value that has been checked. */
size_t wm_json_length(const char *value);
