/* Checks a workload's result. */
#pragma once
#include "workload.h"

/* Runs it once and compares a sample of the output with FP64. Fails if an element is off by more than its bound. */
wm_status check_workload(workload *w, const wm_options *options, double *relative_error, int64_t *checked);
