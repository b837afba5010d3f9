#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void wm_append(wm_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int added = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    text->failed |= added < 0;
    if (text->failed)
        return;
    const size_t needed = text->length + (size_t)added + 1;
    if (needed > text->capacity) {
        char *grown = realloc(text->data, 2 * needed);
        text->failed = !grown;
        if (!grown)
            return;
        text->data = grown;
        text->capacity = 2 * needed;
    }
    va_start(arguments, format);
    vsnprintf(text->data + text->length, (size_t)added + 1, format, arguments);
    va_end(arguments);
    text->length += (size_t)added;
}

bool wm_skip(const char **text, const char *prefix) {
    const size_t length = strlen(prefix);
    if (strncmp(*text, prefix, length) != 0)
        return false;
    *text += length;
    return true;
}

char *wm_next_line(wm_lines *lines) {
    while (*lines->rest) {
        char *line = lines->rest;
        char *end = line + strcspn(line, "\r\n");
        lines->rest = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != 0);
        *end = 0;
        const char *from = line;
        if (lines->number++ == 0)
            wm_skip(&from, WM_BYTE_ORDER_MARK);
        char *to = line;
        for (bool after_blank = false; *from && *from != '#';) {
            if (wm_skip(&from, " ") || wm_skip(&from, "\t") || wm_skip(&from, "\xC2\xA0")) {
                after_blank = to != line;
                continue;
            }
            if (after_blank)
                *to++ = ' ';
            after_blank = false;
            *to++ = *from++;
        }
        *to = 0;
        if (to != line)
            return line;
    }
    return NULL;
}

size_t wm_count_lines(const char *text) {
    size_t count = 0;
    for (; *text; text++)
        count += *text == '\n';
    return count;
}

bool wm_read_number(const char **text, int64_t largest, int64_t *value) {
    const char *at = *text;
    int64_t number = 0;
    for (; *at >= '0' && *at <= '9'; at++)
        if (__builtin_mul_overflow(number, 10, &number) || __builtin_add_overflow(number, *at - '0', &number))
            return false;
    if (at == *text || number > largest)
        return false;
    *text = at;
    *value = number;
    return true;
}
