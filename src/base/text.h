/* Building text, and reading text that a person may have edited. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define WM_BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* Starts as {0}. After an allocation fails, `failed` stays set and appends do nothing. The owner frees `data`. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool failed;
} wm_text;

void wm_append(wm_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

typedef struct {
    char *rest; /* is cut up as it is read */
    int number; /* of the line last returned */
} wm_lines;

/* The next line that is not blank or a # comment, or NULL. Any line ending works. A byte-order mark and outer blanks
 * are dropped, and each run of inner blanks becomes one space. */
char *wm_next_line(wm_lines *lines);

/* Its line feeds. */
size_t wm_count_lines(const char *text);

/* Reads decimal digits and moves past them. False if there are none or they pass `largest`. */
bool wm_read_number(const char **text, int64_t largest, int64_t *value);

/* Moves past `prefix` if the text starts with it. */
bool wm_skip(const char **text, const char *prefix);
