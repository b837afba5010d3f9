/* `warpmill tune`: time the candidates on this card, and save the fastest in its tuning file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "exec/gpu.h"
#include "exec/tuning_file.h"
#include "progress.h"
#include "verify.h"

enum { CANDIDATES = 24, FINALISTS = 4 };

/* One place in a call's plan, and the winners of those before it. */
typedef struct {
    bool takes_all;
    char path[WM_PATH_BYTES]; /* of the tuning file */
    workload *w;
    wm_call call;
    i32 place;
    char earlier[2 * WM_PLAN_NAME_BYTES], named[2 * WM_PLAN_NAME_BYTES];
} race;

static void use_plan(race *r, const wm_plan_info *plan) {
    snprintf(r->named, sizeof r->named, "%.*s%s", (int)strcspn(r->earlier, ";"), r->earlier, plan->name);
    r->w->options.plan = r->named;
}

/* Puts the time of the whole call in each plan's estimated_us. */
static wm_status time_plans(race *r, wm_plan_info *plans, size_t count, const char *label, double burst_us,
                            int rounds) {
    for (size_t i = 0; i < count; i++) {
        use_plan(r, &plans[i]);
        WM_TRY(time_workload(r->w, burst_us, rounds, &plans[i].estimated_us));
        show_progress(label, i + 1, count);
    }
    return WM_OK;
}

static int by_time(const void *left, const void *right) {
    const double a = ((const wm_plan_info *)left)->estimated_us, b = ((const wm_plan_info *)right)->estimated_us;
    return (a > b) - (a < b);
}

/* A call with no GEMM has one plan, so there is nothing to save. */
static wm_status save(race *r) {
    const wm_step *step = wm_step_in_place(&r->call, r->place);
    wm_call named = r->call;
    WM_TRY(wm_read_plan(r->named, &named));
    if (step->family)
        return WM_OK;
    const wm_tuned_plan entry = {wm_tuning_key_of(&step->problem, &r->w->device, LIKE_IN_ALL), named.named[r->place]};
    return wm_save_tuned_plan(r->path, &r->w->device, &entry);
}

static bool is_last_resort(const race *r, const wm_plan_info *plan) {
    wm_call named = r->call;
    return named.places && wm_read_plan(plan->name, &named) == WM_OK && named.named[r->place].family->is_last_resort;
}

/* The first plan is the one that runs today, and it is always a finalist. */
static wm_status run_race(race *r, wm_plan_info *plans, size_t count) {
    if (is_last_resort(r, plans))
        return WM_FAIL(WM_UNSUPPORTED, "there is nothing to tune: %s", plans->reason);
    size_t kept = 0;
    for (size_t i = 0; i < count && (r->takes_all || kept < CANDIDATES); i++)
        if (!is_last_resort(r, &plans[i]))
            plans[kept++] = plans[i];
    const wm_status compiled = compile_plans(&r->call, NULL, plans, kept);
    if (compiled != WM_IO_ERROR) /* Without a cache, each is compiled again as it is timed. */
        WM_TRY(compiled);
    WM_TRY(time_plans(r, plans, kept, "timing", 400, 3));
    qsort(plans + 1, kept - 1, sizeof *plans, by_time);
    const size_t finalists = kept < FINALISTS ? kept : FINALISTS;
    WM_TRY(time_plans(r, plans, finalists, "final", 1500, 7));
    const double before_us = plans->estimated_us;
    qsort(plans, finalists, sizeof *plans, by_time);

    use_plan(r, plans);
    WM_TRY(check_workload(r->w, &(tally){0}));
    WM_TRY(save(r));
    memcpy(r->earlier, r->named, sizeof r->earlier);
    print_problem(r->w->shape, r->w->m);
    printf(": %.2f us, from %.2f, with %s%s\n", plans->estimated_us, before_us, r->named,
           r->call.places ? "" : ", its only plan");
    return WM_OK;
}

static wm_status tune(workload *w, void *context) {
    race *r = context;
    *r = (race){r->takes_all, .w = w};
    if (!wm_tuning_path(&w->device, r->path))
        return WM_FAIL(WM_IO_ERROR, "there is no place for a tuning file: set WARPMILL_TUNING_FILE");
    wm_tuning existing;
    if (wm_read_tuning(r->path, &w->device, &existing) != WM_OK)
        return WM_FAIL(WM_IO_ERROR, "%s is left as it is, because %s. Remove it, or set WARPMILL_TUNING_FILE", r->path,
                       wm_last_error());
    free(existing.entries);
    wm_status status = lower_workload(w, &r->call);
    for (; status == WM_OK && r->place < wm_max(1, r->call.places); r->place++) {
        wm_plan_info *plans = NULL;
        size_t count = 0;
        status = wm_list_place(&r->call, NULL, r->place, &plans, &count);
        if (status == WM_OK && count)
            status = run_race(r, plans, count);
        free(plans);
    }
    return status;
}

wm_status run_tune(const request *r) {
    if (r->uses_cpu)
        return WM_INVALID("--device is cpu: only a GPU has plans to tune");
    if (r->shape.schedule || r->shape.conv.split_k_mode || r->shape.conv.split_k_slices)
        return WM_INVALID("%s is given: a call that forces one does not use the tuning file",
                          r->shape.schedule ? "--schedule" : "a split of K");
    race one = {.takes_all = r->lists_all};
    wm_call call = {.places = 0};
    for (size_t i = 0; i < r->shape.m_count; i++) {
        WM_TRY(wm_lower_for_gpu(&r->shape, r->shape.ms[i], wm_aim_to_plan("sm_90a"), &call));
        if (wm_step_in_place(&call, 0)->is_idle)
            return WM_INVALID("%s is 0: an empty problem has nothing to tune", empty_flag(&r->shape));
    }
    /* Here a missing tuning file is no fault, and a bad one is an error, so a warning of either is dropped. */
    wm_gpu *gpu;
    WM_TRY(wm_gpu_get((int)r->device_index, &gpu));
    wm_take_warning(NULL, 0);
    WM_TRY(each_workload(r, tune, &one));
    if (call.places)
        printf("saved in %s\n", one.path);
    return WM_OK;
}
