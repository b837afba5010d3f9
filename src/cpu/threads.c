#include "cpu/threads.h"

#include <pthread.h>
#include <sched.h>

#include "cpu/cpu.h"

enum { MAX_WORKERS = 256 };
static const double OPERATIONS_PER_THREAD = 4e6; /* a few hundred microseconds, against tens to start a thread */

int wm_cpu_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? wm_max(1, CPU_COUNT(&allowed)) : 1;
}

int wm_workers_for(double operations, int thread_budget) {
    const double worthwhile = operations / OPERATIONS_PER_THREAD;
    if (worthwhile < 2)
        return 1;
    const int allowed = wm_min(wm_cpu_count(), thread_budget ? wm_min(thread_budget, MAX_WORKERS) : MAX_WORKERS);
    return worthwhile < allowed ? (int)worthwhile : allowed;
}

typedef struct {
    wm_job *job;
    void *context;
    int worker, workers;
    pthread_t thread;
    bool has_thread;
} task;

static void *run_task(void *argument) {
    const task *t = argument;
    t->job(t->context, t->worker, t->workers);
    return NULL;
}

void wm_run_workers(wm_job *job, void *context, int workers) {
    task tasks[MAX_WORKERS];
    for (int i = 0; i < workers; i++) {
        tasks[i] = (task){.job = job, .context = context, .worker = i, .workers = workers};
        tasks[i].has_thread = i > 0 && pthread_create(&tasks[i].thread, NULL, run_task, &tasks[i]) == 0;
    }
    for (int i = 0; i < workers; i++) {
        if (tasks[i].has_thread)
            pthread_join(tasks[i].thread, NULL);
        else
            run_task(&tasks[i]);
    }
}
