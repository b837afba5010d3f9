/* The times of fprop and dgrad with small filters, in microseconds. */
#pragma once
#include "plan/problem.h"

/* A plan of the compact kernel. `strips` are those of the deepest phase, and `each` is a job's tiles. */
typedef struct {
    i32 tile_m, tile_n, warps, strips;
    double each;
} wm_compact_work;

double wm_compact_us(const wm_problem *p, wm_compact_work work, double memory_gb_per_s);

/* Of the best other kernel, with the padding that it would be given. Their own estimates know little of lines
 * that are mostly empty, and are often half the time. */
double wm_time_without_compact(const wm_problem *p, double sms, double memory_gb_per_s);

/* For filters of one pixel: false if the compact kernel would lose to a GEMM, whatever those times say. */
bool wm_may_beat_gemm(const wm_problem *p);
