#include "plan/plan.h"

#include <stdlib.h>

#include "base/error.h"

const char *wm_declines(const wm_family *family, const wm_problem *problem, const wm_device *device) {
    if (problem->finds_rows && problem->finds_rows != family->finds_rows)
        return problem->finds_rows == ROWS_BY_INDEX    ? "it cannot gather the rows of a"
               : problem->finds_rows == ROWS_BY_CHAIN  ? "it is not the chained kernel"
               : problem->finds_rows == ROWS_BY_RANGES ? "it cannot combine"
                                                       : "if one of a layer's GEMMs is routed, both must be";
    const char *reason = family->declines(problem, device);
    const bool reads_both = wm_is_among(problem->a, family->formats) && wm_is_among(problem->b, family->formats);
    return reason || reads_both ? reason : "it does not read these number formats";
}

const wm_layer_rules *wm_layer_rules_for(wm_format weights) {
    for (const wm_family *const *f = wm_families; *f; f++)
        if (wm_is_among(weights, (*f)->layer.weights))
            return &(*f)->layer;
    return NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, const wm_config *config,
                            wm_plan *plan) {
    *plan = (wm_plan){*config, *config, .cluster_blocks = 1};
    const char *fault = config->family->complete(problem, device, plan);
    if (!fault && problem->terms.must_gate && !plan->does_next_step)
        return "a layer this large needs a first GEMM that gates";
    return fault || plan->cluster_blocks <= wm_largest_cluster(device) ? fault : "its clusters do not fit the context";
}

/* The kernel that gates reads two 16-bit values for each byte that it writes. That of the gradient moves six. */
static void estimate(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    plan->reason = "there is nothing to do";
    if (!wm_is_empty(p))
        plan->config.family->cost(p, device, plan);
    if (p->terms.precedes_gate && !plan->does_next_step)
        plan->estimated_us += 2 + (p->terms.gate_form == GATE_GRADIENT ? 12e-3 : 2.5e-3) * p->groups * p->group_rows *
                                      p->n / device->memory_gb_per_s;
}

wm_config wm_fit_clusters(wm_config config, const wm_device *device) {
    config.split = wm_min(config.split, wm_largest_cluster(device));
    if (config.pair > PAIR_NONE && wm_largest_cluster(device) < 2)
        config.pair = PAIR_NONE;
    return config;
}

/* Such a plan only stands in where a schedule is forced and no tile is worth cutting. */
static bool cuts_nothing(const wm_terms *terms, const wm_plan *plan) {
    return terms->schedule == SCHEDULE_SERIAL ? plan->config.split <= 1 && terms->slices
                                              : plan->config.stream > STREAM_NONE && !plan->streamers;
}

static bool follows_schedule(const wm_terms *terms, const wm_plan *plan, bool has_few_plans) {
    const wm_config *c = &plan->config;
    if (terms->schedule == WM_ANY_SCHEDULE)
        return has_few_plans || !cuts_nothing(terms, plan);
    if (terms->schedule >= SCHEDULE_SERIAL)
        return wm_max(STREAM_NONE, c->stream) ==
               (terms->schedule == SCHEDULE_SERIAL ? STREAM_NONE : STREAM_EQUAL_PARTS);
    return terms->schedule == (c->stream == STREAM_ALL_WORKERS                   ? WM_STREAM_K
                               : c->stream == STREAM_EQUAL_PARTS || c->split > 1 ? WM_SPLIT_K
                                                                                 : WM_DATA_PARALLEL);
}

typedef struct {
    const wm_problem *problem;
    const wm_device *device;
    bool (*is_usable)(const wm_plan *); /* may be NULL */
    wm_plan best;
    wm_plan *all; /* if not NULL, has room for every candidate */
    size_t count;
} search;

static bool is_better(const wm_terms *terms, const wm_plan *plan, const wm_plan *other) {
    if (plan->config.family->is_last_resort != other->config.family->is_last_resort)
        return other->config.family->is_last_resort;
    if (plan->is_preferred != other->is_preferred)
        return plan->is_preferred;
    return cuts_nothing(terms, plan) == cuts_nothing(terms, other) ? plan->estimated_us < other->estimated_us
                                                                   : cuts_nothing(terms, other);
}

static void consider(void *context, const wm_config *candidate) {
    search *s = context;
    const wm_terms *terms = &s->problem->terms;
    wm_config config = *candidate;
    wm_plan plan;
    if (config.split > 1 && terms->schedule == SCHEDULE_SERIAL && terms->slices) {
        const i32 strips = wm_ceil_div(s->problem->k, LINE_BYTES * 8 / s->problem->b.bits);
        config.split = wm_min(wm_min(terms->slices, wm_largest_cluster(s->device)), strips);
        if (config.split < 2)
            return;
    }
    if (complete(s->problem, s->device, &config, &plan) || !follows_schedule(terms, &plan, s->is_usable) ||
        (s->is_usable && !s->is_usable(&plan)))
        return;
    estimate(s->problem, s->device, &plan);
    if (s->count == 0 || is_better(terms, &plan, &s->best))
        s->best = plan;
    if (s->all)
        s->all[s->count] = plan;
    s->count++;
}

static search run_search(const wm_problem *problem, const wm_device *device, wm_plan *all) {
    search s = {.problem = problem, .device = device, .all = all};
    for (const wm_family *const *f = wm_families; *f; f++)
        if ((*f)->complete && (!(*f)->needs_opting_in || device->opts_in_to_tmem) && !wm_declines(*f, problem, device))
            (*f)->candidates(problem, device, consider, &s);
    return s;
}

wm_plan wm_best_plan(const wm_problem *problem, const wm_device *device) {
    return run_search(problem, device, NULL).best;
}

bool wm_best_plan_among(const wm_problem *problem, const wm_device *device, const wm_config *configs, size_t count,
                        bool (*is_usable)(const wm_plan *), wm_plan *plan) {
    search s = {.problem = problem, .device = device, .is_usable = is_usable};
    for (size_t i = 0; i < count; i++) {
        const wm_config config = wm_fit_clusters(configs[i], device);
        if (!wm_declines(config.family, problem, device))
            consider(&s, &config);
    }
    *plan = s.best;
    return s.count;
}

const char *wm_try_config(const wm_problem *problem, const wm_device *device, const wm_config *config, wm_plan *plan) {
    const char *reason = wm_declines(config->family, problem, device);
    return reason ? reason : complete(problem, device, config, plan);
}

wm_status wm_plan_as_named(const wm_problem *problem, const wm_device *device, const wm_config *config, wm_plan *plan) {
    const char *reason = wm_try_config(problem, device, config, plan);
    if (!reason)
        return wm_check_settings_kept(config, &plan->config);
    char name[WM_PLAN_NAME_BYTES];
    wm_name_config(config, name, sizeof name);
    return WM_FAIL(WM_UNSUPPORTED, "plan is \"%s\": %s", name, reason);
}

void wm_estimate_plan(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const wm_problem class = wm_class_of(problem);
    const char *given_reason = plan->reason;
    wm_plan twin;
    const bool suits_class = !wm_try_config(&class, device, &plan->asked, &twin);
    if (!suits_class)
        twin = *plan;
    estimate(suits_class ? &class : problem, device, &twin);
    plan->estimated_us = twin.estimated_us;
    plan->reason = given_reason ? given_reason : twin.reason;
}

static int by_estimate(const void *left, const void *right) {
    const double a = ((const wm_plan *)left)->estimated_us, b = ((const wm_plan *)right)->estimated_us;
    return (a > b) - (a < b);
}

wm_status wm_list_plans(const wm_problem *problem, const wm_device *device, wm_plan **plans, size_t *count) {
    const wm_problem class = wm_class_of(problem);
    const size_t candidates = run_search(&class, device, NULL).count;
    if (!(*plans = calloc(candidates + 1, sizeof **plans)))
        return WM_NO_MEMORY();
    run_search(&class, device, *plans);
    qsort(*plans, candidates, sizeof **plans, by_estimate);
    *count = 0;
    for (size_t i = 0; i < candidates; i++) {
        const wm_plan twin = (*plans)[i];
        wm_plan *plan = &(*plans)[*count];
        *count += !complete(problem, device, &twin.asked, plan);
        plan->estimated_us = twin.estimated_us;
        plan->reason = twin.reason;
    }
    return WM_OK;
}

wm_tiling wm_plan_schedule(const wm_problem *problem, const wm_plan *plan, wm_schedule *schedule) {
    enum { USUAL_BAND = 8 };
    const wm_config *c = &plan->config;
    const wm_tiling tiling =
        wm_tiling_of(problem->layout, c->tile_m, c->tile_n, problem->index_type, problem->weight_index_type,
                     wm_max(PAIR_NONE, c->pair), c->stream > STREAM_NONE);
    schedule->workers = plan->jobs ? plan->streamers + 1 : plan->workers;
    schedule->band = c->band == CHOOSE ? USUAL_BAND : c->band;
    if (wm_is_dense(problem->layout))
        wm_cut_dense(schedule, tiling, wm_max(1, c->tail));
    if (plan->streamers)
        wm_stream_last_wave(schedule, plan->streamers, plan->strip_depth);
    return tiling;
}
