/* The thread's error message. */
#pragma once
#include "warpmill.h"

void wm_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets the message and is worth the status. */
#define WM_FAIL(status, ...) (wm_set_error(__VA_ARGS__), (status))
#define WM_INVALID(...) WM_FAIL(WM_INVALID_ARGUMENT, __VA_ARGS__)
#define WM_NO_MEMORY() WM_FAIL(WM_OUT_OF_MEMORY, "out of host memory")

#define WM_TRY(call)                                                                                                   \
    do {                                                                                                               \
        const wm_status wm_tried = (call);                                                                             \
        if (wm_tried != WM_OK)                                                                                         \
            return wm_tried;                                                                                           \
    } while (0)

#define WM_COUNT(array) (sizeof(array) / sizeof((array)[0]))
