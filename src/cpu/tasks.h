/* Slow tasks that can fail, such as compilations, spread over all CPUs. */
#pragma once
#include "warpmill.h"

typedef wm_status wm_task(void *context, size_t number);

/* Runs tasks 0 to count - 1. After a failure no more are started, and the caller gets the status and message of the
 * lowest one that failed. `progress` may be NULL, and is as in wm_prepare_args. */
wm_status wm_run_tasks(wm_task *task, void *context, size_t count, wm_progress *progress, void *progress_context);
