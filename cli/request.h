/* A parsed command line, and the commands that take one. */
#pragma once
#include <stdbool.h>

#include "base/error.h"

enum { MAX_SIZES_OF_M = 256 };

typedef enum { FP8_GEMM, GEMM, GROUPED_GEMM, PRENORM_GEMM } operation;

typedef struct {
    const char *operand; /* the word after the command, or NULL */
    operation kind;      /* if that word is an operation */
    int32_t layout;      /* of its rows or its K; the problems of GROUPED_GEMM are segments of rows */
    int64_t ms[MAX_SIZES_OF_M];
    size_t m_count;
    int64_t n, k, groups, expected_m, b_scale_rows, device_index;
    int32_t a_type, b_type, d_type; /* TYPE_TF32 is one too */
    int32_t order;                  /* bit 1 is set if a is column-major, and bit 0 if b [K, N] is */
    int32_t activation, schedule;
    bool has_bias, accumulates, lists_all, uses_cpu;
    const char *arch;
    wm_options options;
} request;

/* Which flags a command takes, beside --help. */
enum { TAKES_PROBLEM = 1, TAKES_ARCH = 2, TAKES_PLAN = 4, TAKES_ALL = 8, TAKES_DEVICE = 16, TAKES_WORD = 32 };

/* `words` are those after the command. */
wm_status parse_request(const char *command, unsigned takes, int count, char **words, request *r);

wm_status run_info(const request *r);
wm_status run_plan(const request *r);
wm_status run_compile(const request *r);
wm_status run_cache(const request *r);
wm_status run_bench(const request *r);
wm_status run_tune(const request *r);
