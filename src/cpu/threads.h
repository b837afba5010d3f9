/* Fork and join. No thread outlives a call, so the library stays safe across fork() and unloading. */
#pragma once

typedef void wm_job(void *context, int worker, int workers);

/* How many workers are worth starting for this many simple operations. */
int wm_workers_for(double operations, int thread_budget);

/* Runs the job once for each worker, on this thread where another cannot be started. */
void wm_run_workers(wm_job *job, void *context, int workers);
