#include "progress.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "cpu/cpu.h"
#include "cpu/threads.h"

void show_progress(const char *label, size_t done, size_t total) {
    static const char FULL[] = "##############################";
    const int width = sizeof FULL - 1;
    const bool is_terminal = isatty(STDERR_FILENO);
    if (is_terminal || done == total)
        fprintf(stderr, "%s%-10s [%-*.*s] %zu/%zu%s", is_terminal ? "\r" : "", label, width,
                total ? (int)((size_t)width * done / total) : width, FULL, done, total, done == total ? "\n" : "");
}

typedef struct {
    const wm_call *call;
    const char *arch;
    const wm_plan_info *plans;
    size_t count;
    pthread_mutex_t lock; /* guards what follows */
    size_t done;
    wm_status status;
    char message[1024];
} batch;

static void compile_share(void *context, int worker, int workers) {
    batch *b = context;
    wm_call call = *b->call;
    for (size_t i = (size_t)worker; i < b->count; i += (size_t)workers) {
        wm_status status = wm_parse_config(b->plans[i].name, &call.forced);
        if (status == WM_OK)
            status = wm_compile_call(&call, b->arch, NULL);
        pthread_mutex_lock(&b->lock);
        if (status != WM_OK) {
            b->status = status;
            snprintf(b->message, sizeof b->message, "%s", wm_last_error());
        }
        const bool has_failed = b->status != WM_OK;
        if (!has_failed)
            show_progress("compiling", ++b->done, b->count);
        pthread_mutex_unlock(&b->lock);
        if (has_failed)
            return;
    }
}

wm_status compile_plans(const wm_call *call, const char *arch, const wm_plan_info *plans, size_t count) {
    batch b = {.call = call, .arch = arch, .plans = plans, .count = count, .lock = PTHREAD_MUTEX_INITIALIZER};
    wm_run_workers(compile_share, &b, wm_min(wm_min(wm_cpu_count(), 64), (int)count));
    return b.status == WM_OK ? WM_OK : WM_FAIL(b.status, "%s", b.message);
}
