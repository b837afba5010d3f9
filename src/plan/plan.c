#include "plan/plan.h"

#include <stdlib.h>

#include "base/error.h"
#include "plan/family.h"

/* Fastest first. The last one takes every problem. */
static const wm_family *const FAMILIES[] = {&wm_sm90_family, &wm_general_family};

static const wm_family *family_of(const wm_config *config) {
    return config->kernel == KERNEL_GENERAL ? &wm_general_family : &wm_sm90_family;
}

i64 wm_most_tiles(const wm_problem *problem, i32 tile_m, i32 tile_n) {
    const i64 down = wm_ceil_div(problem->m, problem->layout == LAYOUT_CONTIGUOUS ? ID_BLOCK_ROWS : tile_m);
    const i64 tile_rows = problem->layout == LAYOUT_MASKED    ? down * problem->groups
                          : problem->layout == LAYOUT_OFFSETS ? down + wm_min(problem->groups, problem->m)
                                                              : down;
    return tile_rows * wm_ceil_div(problem->n, tile_n);
}

typedef struct {
    const wm_problem *problem;
    const wm_device *device;
    const char *declined; /* why a faster family did */
    wm_plan best;
    wm_plan *all; /* if not NULL, has room for every candidate */
    size_t count;
} search;

static void consider(void *context, const wm_config *config) {
    search *s = context;
    wm_plan plan = {.config = *config};
    if (family_of(config)->complete(s->problem, s->device, &plan))
        return;
    if (s->declined)
        plan.reason = s->declined;
    /* The general kernel adds in another order, so using it only for some M would break batch invariance. */
    if (s->count == 0 || (plan.estimated_us < s->best.estimated_us && config->kernel != KERNEL_GENERAL))
        s->best = plan;
    if (s->all)
        s->all[s->count] = plan;
    s->count++;
}

static search run_search(const wm_problem *problem, const wm_device *device, wm_plan *all) {
    search s = {.problem = problem, .device = device, .all = all};
    for (size_t i = 0; i < WM_COUNT(FAMILIES); i++) {
        const char *declined = FAMILIES[i]->declines(problem, device);
        if (declined)
            s.declined = declined;
        else
            FAMILIES[i]->candidates(problem, device, consider, &s);
    }
    return s;
}

wm_plan wm_best_plan(const wm_problem *problem, const wm_device *device) {
    return run_search(problem, device, NULL).best;
}

wm_status wm_plan_config(const wm_problem *problem, const wm_device *device, const wm_config *config, wm_plan *plan) {
    const wm_family *family = family_of(config);
    const char *reason = family->declines(problem, device);
    *plan = (wm_plan){.config = *config};
    if (!reason)
        reason = family->complete(problem, device, plan);
    if (!reason)
        return WM_OK;
    char name[sizeof((wm_plan_info *)0)->name];
    wm_name_config(config, name, sizeof name);
    return WM_FAIL(WM_UNSUPPORTED, "plan is \"%s\": %s", name, reason);
}

static int by_estimate(const void *left, const void *right) {
    const double a = ((const wm_plan *)left)->estimated_us, b = ((const wm_plan *)right)->estimated_us;
    return (a > b) - (a < b);
}

wm_status wm_list_plans(const wm_problem *problem, const wm_device *device, wm_plan **plans, size_t *count) {
    *count = run_search(problem, device, NULL).count;
    *plans = calloc(*count + 1, sizeof **plans);
    if (!*plans)
        return WM_NO_MEMORY();
    run_search(problem, device, *plans);
    qsort(*plans, *count, sizeof **plans, by_estimate);
    return WM_OK;
}

void wm_plan_schedule(const wm_plan *plan, i32 layout, wm_schedule *schedule) {
    schedule->workers = plan->workers;

    schedule->band = plan->config.band;
    const wm_tiling tiling = {layout, plan->config.tile_m, plan->config.tile_n, false, plan->config.pair};
    if (layout == LAYOUT_DENSE)
        wm_cut_dense(schedule, tiling, plan->config.tail);
}
