#include "shapes/search.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "cpu/tasks.h"
#include "shapes/list.h"
#include "shapes/needs.h"

/* Past these, only the same few large tiles are chosen. */
enum { LARGEST_M = 1 << 20, LARGEST_CAPACITY = 1 << 14, LARGEST_BATCH = 1 << 12 };

typedef struct {
    char **lines;
    const wm_target *targets;
    size_t target_count;
    bool takes_every_candidate;
    pthread_mutex_t lock; /* guards the set */
    wm_spec_set *set;
} search;

/* One shape on one target, as a single size varies: M, or else the rows that a group is expected to have. */
typedef struct {
    search *search;
    const wm_target *target;
    wm_shape shape;
    int64_t capacity; /* M, if the other size varies; else 0 */
} sweep;

static wm_status add_spec(search *s, wm_spec spec) {
    wm_status status = WM_OK;
    pthread_mutex_lock(&s->lock);
    wm_spec_set *set = s->set;
    size_t at = 0;
    while (at < set->count && memcmp(&set->specs[at], &spec, sizeof spec) != 0)
        at++;
    wm_spec *grown = at < set->count ? set->specs : realloc(set->specs, (at + 1) * sizeof spec);
    if (grown) {
        set->specs = grown;
        set->specs[at] = spec;
        set->count += at == set->count;
    } else {
        status = WM_NO_MEMORY();
    }
    pthread_mutex_unlock(&s->lock);
    return status;
}

static wm_status add_plan(search *s, const wm_problem *problem, const wm_plan *plan) {
    WM_TRY(add_spec(s, plan->spec));
    return plan->streamers ? add_spec(s, wm_add_parts_spec(problem, plan)) : WM_OK;
}

static wm_status add_candidates(const sweep *w, const wm_problem *problem) {
    wm_plan *plans;
    size_t count;
    WM_TRY(wm_list_plans(problem, &w->target->device, &plans, &count));
    wm_status status = WM_OK;
    for (size_t i = 0; i < count && status == WM_OK; i++)
        status = add_plan(w->search, problem, &plans[i]);
    free(plans);
    return status;
}

/* A size, and what was chosen for it. */
typedef struct {
    int64_t size;
    wm_spec specs[2];
} sample;

static wm_status visit(sweep *w, int64_t size, sample *found) {
    wm_needs needs;
    if (w->capacity)
        w->shape.expected_m = size;
    WM_TRY(wm_needs_of_shape(&w->shape, w->capacity ? w->capacity : size, &w->target->device, &needs));
    *found = (sample){.size = size};
    for (size_t i = 0; i < needs.fixed_count; i++)
        WM_TRY(add_spec(w->search, needs.fixed[i]));
    for (size_t i = 0; i < needs.gemm_count; i++) {
        wm_plan plan;
        wm_choose_plan(w->target, &needs.gemms[i], &plan);
        found->specs[i] = plan.spec;
        if (w->search->takes_every_candidate)
            WM_TRY(add_candidates(w, &needs.gemms[i]));
        WM_TRY(add_plan(w->search, &needs.gemms[i], &plan));
    }
    return WM_OK;
}

/* Between two different choices there may be a third. */
static wm_status bisect(sweep *w, const sample *low, const sample *high) { // NOLINT(misc-no-recursion): it halves
    if (high->size - low->size < 2 || !memcmp(low->specs, high->specs, sizeof low->specs))
        return WM_OK;
    sample middle;
    WM_TRY(visit(w, (low->size + high->size) / 2, &middle));
    WM_TRY(bisect(w, low, &middle));
    return bisect(w, &middle, high);
}

/* Estimates jump where a tile is just full and where another begins, and change smoothly between. So this takes every
 * small size, and then the three around multiples of 64: at first each, and fewer as tiles come to matter less. */
static int64_t size_after(int64_t size) {
    if (size < 64 || size % 64 == 63 || size % 64 == 0)
        return size + 1;
    const int64_t left_out = size < 16384 ? size / 4096 : size / 512;
    return size / 64 * 64 + 63 + 64 * left_out;
}

/* Groups are taken to differ in size, which puts edges at all sorts of means. */
static int64_t next_size(const sweep *w, int64_t size) {
    if (w->shape.kind == CONV2D) /* An image may end anywhere in a tile. */
        return size + 1 + size / 512;
    const int64_t at_edge = size_after(size), unit = w->shape.layout == WM_MASKED ? 1 : w->shape.groups;
    const int64_t rows = size / unit, with_more_rows = (rows + 1 + rows / 256) * unit;
    const bool has_groups = w->shape.layout != WM_DENSE && w->shape.layout != WM_K_OFFSETS;
    return has_groups && rows < 4096 && with_more_rows < at_edge ? with_more_rows : at_edge;
}

static wm_status visit_up_to(sweep *w, int64_t largest) {
    sample low, high;
    WM_TRY(visit(w, 1, &low));
    for (; low.size < largest; low = high) {
        const int64_t size = next_size(w, low.size);
        const wm_status status = visit(w, size < largest ? size : largest, &high);
        if (status == WM_UNSUPPORTED) /* No call can have so many rows. */
            return WM_OK;
        WM_TRY(status);
        WM_TRY(bisect(w, &low, &high));
    }
    return WM_OK;
}

static wm_status visit_sizes(sweep *w) {
    /* Callers of the masked layout give a new expected_m with each step. */
    const bool varies_hint = w->shape.layout == WM_MASKED && !w->shape.expected_m;
    sample unused;
    for (size_t i = 0; i < w->shape.m_count; i++) {
        w->capacity = varies_hint ? w->shape.ms[i] : 0;
        WM_TRY(w->capacity ? visit_up_to(w, w->capacity) : visit(w, w->shape.ms[i], &unused));
    }
    if (w->shape.m_count)
        return WM_OK;
    if (!varies_hint)
        return visit_up_to(w, w->shape.kind == CONV2D ? LARGEST_BATCH : LARGEST_M);
    for (w->capacity = 1; w->capacity <= LARGEST_CAPACITY; w->capacity *= 2)
        WM_TRY(visit_up_to(w, w->capacity));
    return WM_OK;
}

/* The kernels that make a call's inputs. */
static wm_status add_helpers(search *s, const wm_shape *shape) {
    static const i32 BLOCKS[][2] = {{1, SCALE_BLOCK}, {SCALE_BLOCK, SCALE_BLOCK}, {SCALE_BLOCK, 1}, {0, 0}};
    if (shape->kind == GROUPED_GEMM)
        return add_spec(s, (wm_spec){.kernel = KERNEL_UPLOAD});
    if (shape->layout == WM_OFFSETS && shape->kind != MOE)
        WM_TRY(add_spec(s, (wm_spec){.kernel = KERNEL_PAD_OFFSETS}));
    if (shape->kind != FP8_GEMM)
        return WM_OK;
    for (i32 from = TYPE_BF16; from <= TYPE_FP32; from++)
        for (size_t i = 0; i < WM_COUNT(BLOCKS); i++) {
            WM_TRY(add_spec(s, wm_quantize_spec(BLOCKS[i][0], BLOCKS[i][1], from, shape->b_type)));
            if (wm_is_fp8(shape->a_type))
                WM_TRY(add_spec(s, wm_quantize_spec(BLOCKS[i][0], BLOCKS[i][1], from, shape->a_type)));
        }
    return add_spec(s, (wm_spec){.kernel = KERNEL_CONVERT_SCALES});
}

static wm_status search_line(void *context, size_t number) {
    search *s = context;
    sweep w = {.search = s, .target = &s->targets[number % s->target_count]};
    char *line = strdup(s->lines[number / s->target_count]);
    wm_status status = line ? wm_parse_shape(line, &w.shape) : WM_NO_MEMORY();
    if (status == WM_OK)
        status = add_helpers(s, &w.shape);
    if (status == WM_OK)
        status = visit_sizes(&w);
    free(line);
    return status;
}

wm_status wm_find_kernels(const char *list, const wm_target *targets, size_t target_count, bool takes_every_candidate,
                          wm_spec_set *set) {
    *set = (wm_spec_set){NULL, 0};
    char *text = strdup(list), **lines = (char **)calloc(wm_count_lines(list) + 1, sizeof *lines);
    wm_status status = text && lines ? WM_OK : WM_NO_MEMORY();
    if (status == WM_OK) {
        wm_lines reader = {text, 0};
        size_t count = 0;
        while ((lines[count] = wm_next_line(&reader)))
            count++;
        search s = {lines, targets, target_count, takes_every_candidate, PTHREAD_MUTEX_INITIALIZER, set};
        status = wm_run_tasks(search_line, &s, count * target_count, NULL, NULL);
    }
    free((void *)lines);
    free(text);
    return status;
}

wm_status wm_targets_of_arch(const char *arch, wm_target targets[WM_MOST_TARGETS], size_t *count) {
    const wm_device *presets;
    WM_TRY(wm_device_presets(arch, &presets, count));
    for (size_t i = 0; i < *count; i++) {
        targets[i] = (wm_target){.device = presets[i]};
        WM_TRY(wm_follow_environment(&targets[i].device, false));
    }
    return WM_OK;
}
