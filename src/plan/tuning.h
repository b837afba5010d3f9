/* The text of a tuning file: plans that were measured to be fastest on one kind of card. docs/planning.md has the
 * format. */
#pragma once
#include "base/device.h"
#include "base/text.h"
#include "plan/config.h"
#include "plan/problem.h"

typedef struct {
    char operation[32]; /* such as "fp8-masked" or "gemm:16kn", padded with zeros */
    i32 group_rows, n, k, groups;
    i32 sms; /* that the call was allowed */
    wm_config config;
} wm_tuned_plan;

/* Starts as {0}. The owner frees `entries`. */
typedef struct {
    wm_tuned_plan *entries;
    size_t count;
} wm_tuning;

/* The entry for a problem, all but its config. */
wm_tuned_plan wm_tuning_key(const wm_problem *problem, const wm_device *device);

/* All or nothing: on failure the tuning is left empty. `text` has `bytes` before its NUL, and is cut up. */
wm_status wm_parse_tuning(char *text, size_t bytes, const wm_device *device, wm_tuning *tuning);

void wm_write_tuning(const wm_tuning *tuning, const wm_device *device, wm_text *text);

/* Adds a plan, in place of any for the same problem. */
wm_status wm_add_tuned_plan(wm_tuning *tuning, const wm_tuned_plan *entry);

/* The config tuned for this problem, or for the nearest with up to a quarter more rows; or NULL. */
const wm_config *wm_find_tuned_plan(const wm_tuning *tuning, const wm_problem *problem, const wm_device *device);
