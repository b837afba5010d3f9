/* Device memory and timing, for the command line's bench and tune. The library's own calls use none of this.
 * Everything here needs a current context: see wm_driver_enter. */
#pragma once
#include "warpmill.h"

wm_status wm_driver_allocate(size_t bytes, void **memory);
void wm_driver_free(void *memory);

/* Between host and device memory in either direction, after all queued work. */
wm_status wm_driver_copy(void *to, const void *from, size_t bytes);

/* Queues call number `number` on the stream. */
typedef wm_status wm_timed_call(void *context, int number, void *stream);

/* Captures `calls` calls in a graph and gives the median time of one over `rounds` replays. */
wm_status wm_driver_time(wm_timed_call *call, void *context, int calls, int rounds, double *microseconds);
