#include "base/warning.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

#include "warpmill.h"

enum { KEPT = 16, WARNING_BYTES = 1024 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char ring[KEPT][WARNING_BYTES];
static unsigned oldest;
static atomic_uint waiting; /* is read without the lock, so that asking after every call costs nothing */

void wm_warn(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&lock);
    if (waiting < KEPT)
        vsnprintf(ring[(oldest + waiting++) % KEPT], WARNING_BYTES, format, arguments);
    pthread_mutex_unlock(&lock);
    va_end(arguments);
}

int32_t wm_take_warning(char *text, size_t capacity) {
    if (!waiting)
        return 0;
    pthread_mutex_lock(&lock);
    const int32_t has_one = waiting > 0;
    if (has_one) {
        snprintf(text, text ? capacity : 0, "%s", ring[oldest]);
        oldest = (oldest + 1) % KEPT;
        waiting--;
    }
    pthread_mutex_unlock(&lock);
    return has_one;
}
