#include "cpu/tasks.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

enum { MOST_WORKERS = 64 }; /* A compilation takes a few hundred MB. */

typedef struct {
    wm_task *task;
    void *context;
    size_t count;
    wm_progress *progress;
    void *progress_context;
    atomic_size_t next, done;
    pthread_mutex_t lock; /* guards what follows */
    size_t failed;
    wm_status status;
    char message[2048];
} batch;

static void fail(batch *b, size_t number, wm_status status) {
    b->next = b->count;
    pthread_mutex_lock(&b->lock);
    if (b->status == WM_OK || number < b->failed) {
        b->failed = number;
        b->status = status;
        snprintf(b->message, sizeof b->message, "%s", wm_last_error());
    }
    pthread_mutex_unlock(&b->lock);
}

static wm_status report(const batch *b, size_t done) {
    if (!b->progress || !b->progress(b->progress_context, (int64_t)done, (int64_t)b->count))
        return WM_OK;
    return WM_FAIL(WM_CANCELLED, "progress asked to stop, with %zu of %zu done", done, b->count);
}

static void take_tasks(void *context, int worker, int workers) {
    (void)workers;
    batch *b = context;
    for (size_t number; (number = b->next++) < b->count;) {
        wm_status status = b->task(b->context, number);
        const size_t done = ++b->done;
        /* Worker 0 is the caller's thread. */
        if (status == WM_OK && worker == 0 && done < b->count)
            status = report(b, done);
        if (status != WM_OK)
            fail(b, number, status);
    }
}

wm_status wm_run_tasks(wm_task *task, void *context, size_t count, wm_progress *progress, void *progress_context) {
    batch b = {task, context, count, progress, progress_context, .lock = PTHREAD_MUTEX_INITIALIZER};
    wm_run_workers(take_tasks, &b, wm_min(wm_cpu_count(), count < MOST_WORKERS ? (int)count : MOST_WORKERS));
    return b.status == WM_OK ? report(&b, count) : WM_FAIL(b.status, "%s", b.message);
}
