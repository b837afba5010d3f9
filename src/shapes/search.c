#include "shapes/search.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "cpu/tasks.h"
#include "exec/choices.h"
#include "families/upload.h"
#include "ops/common/operations.h"
#include "shapes/describe.h"
#include "shapes/list.h"
#include "shared/quantize.h"

/* Past these, only the same few large tiles are chosen. */
enum { LARGEST_M = 1 << 20, LARGEST_CAPACITY = 1 << 14, LARGEST_BATCH = 1 << 12 };

typedef struct {
    char **lines;
    const wm_target *targets;
    size_t target_count;
    bool takes_every_candidate;
    pthread_mutex_t lock; /* guards the set */
    wm_kernel_set *set;
} search;

/* One shape on one target, as a single size varies: M, or else the rows that a group is expected to have. */
typedef struct {
    search *search;
    const wm_target *target;
    wm_shape shape;
    int64_t capacity; /* M, if the other size varies; else 0 */
    bool is_through_linear, is_listed;
} sweep;

static wm_status add_plans(search *s, const wm_plan *plans, size_t count) {
    wm_status status = WM_OK;
    pthread_mutex_lock(&s->lock);
    for (size_t i = 0; i < count && status == WM_OK; i++)
        status = wm_add_plan(s->set, &plans[i]);
    pthread_mutex_unlock(&s->lock);
    return status;
}

static wm_status add_spec(search *s, wm_spec spec) { return add_plans(s, &(wm_plan){.spec = spec}, 1); }

static wm_status add_candidates(const sweep *w, const wm_problem *problem) {
    wm_plan *plans;
    size_t count;
    WM_TRY(wm_list_plans(problem, &w->target->device, &plans, &count));
    const wm_status status = add_plans(w->search, plans, count);
    free(plans);
    return status;
}

static wm_status lower_linear(const wm_shape *shape, int64_t m, wm_aim aim, wm_call *call) {
    const wm_operands x = wm_describe_operands(shape, m, WM_CUDA, 0);
    const wm_linear_args args = {sizeof args,      0,       x.at[A],
                                 x.at[A_SCALE],    x.at[B], x.at[B_SCALE],
                                 x.at[BIAS],       x.at[D], .workspace = x.workspace,
                                 x.workspace_bytes};
    return wm_lower(wm_lower_linear, &args, &shape->options, aim, call);
}

static wm_status lower_at(sweep *w, int64_t size, wm_copying copying, wm_call *call) {
    if (w->capacity)
        w->shape.expected_m = size;
    WM_TRY((w->is_through_linear ? lower_linear : wm_lower_for_gpu)(
        &w->shape, w->capacity ? w->capacity : size, (wm_aim){TO_PLAN, w->target->device.arch, copying}, call));
    wm_problem *p = &call->steps[0].problem;
    if (w->is_listed && wm_gains_by_maps(p->a.type, p->a_order, p->b_order, w->target->device.arch))
        p->d_fits_tma = p->aligned_results = true;
    return WM_OK;
}

/* A step that a plan takes over is added all the same, since another plan may be named or stand in. */
static wm_status add_steps(const sweep *w, const wm_call *call, const wm_plan *plans) {
    for (i32 i = 0; i < call->count && w->search->takes_every_candidate; i++)
        if (!call->steps[i].family)
            WM_TRY(add_candidates(w, &call->steps[i].problem));
    return add_plans(w->search, plans, (size_t)call->count);
}

/* A caller may give no room for copies, or have a size at which they pay. The line's own plan may then not suit. */
static wm_status visit(sweep *w, int64_t size) {
    wm_call call;
    wm_plan plans[WM_MOST_STEPS];
    WM_TRY(lower_at(w, size, COPY_ALWAYS, &call));
    const wm_copying last = call.has_copies ? COPY_ALWAYS : COPY_IF_IT_PAYS;
    for (wm_copying copying = COPY_IF_IT_PAYS; copying <= last; copying++) {
        WM_TRY(lower_at(w, size, copying, &call));
        const wm_status status = wm_plan_steps(&call, w->target, plans);
        if (status == WM_OK || copying == COPY_IF_IT_PAYS)
            WM_TRY(status == WM_OK ? add_steps(w, &call, plans) : status);
    }
    return WM_OK;
}

/* A size, and a hash of all that its kernels depend on; 0 if no call can have so many rows. */
typedef struct {
    int64_t size;
    uint64_t key;
} sample;

static sample sample_at(sweep *w, int64_t size) {
    wm_call call;
    sample s = {size, lower_at(w, size, COPY_IF_IT_PAYS, &call) == WM_OK};
    for (const wm_step *step = call.steps; s.key && step < call.steps + call.count; step++) {
        wm_plan plan;
        if (step->family && wm_plan_step(&call, step, w->target, &plan) == WM_OK)
            s.key = wm_quick_hash(s.key, &plan.spec, sizeof plan.spec);
        else if (!step->family)
            s.key = s.key * 3 + wm_key_of_choice(w->target, &step->problem);
    }
    return s;
}

/* Visits each class between two sizes once. All that a class rests on grows with the size, so equal ends have no other
 * between them. Each batch of a convolution is a class, and of those it takes one in every 0.4% or less. */
static wm_status bisect(sweep *w, sample low, sample high) { // NOLINT(misc-no-recursion): it halves
    if (high.size - low.size <= 1 + (w->shape.kind == CONV2D ? low.size / 256 : 0) || low.key == high.key)
        return high.key && high.key != low.key ? visit(w, high.size) : WM_OK;
    const sample middle = sample_at(w, (low.size + high.size) / 2);
    WM_TRY(bisect(w, low, middle));
    return bisect(w, middle, high);
}

static wm_status visit_up_to(sweep *w, int64_t largest) {
    WM_TRY(visit(w, 1));
    return bisect(w, sample_at(w, 1), sample_at(w, largest));
}

static wm_status visit_sizes(sweep *w) {
    /* Callers of the masked layout give a new expected_m with each step. */
    const bool varies_hint = w->shape.layout == WM_MASKED && !w->shape.expected_m;
    for (size_t i = 0; i < w->shape.m_count; i++) {
        w->capacity = varies_hint ? w->shape.ms[i] : 0;
        WM_TRY(w->capacity ? visit_up_to(w, w->capacity) : visit(w, w->shape.ms[i]));
    }
    if (w->shape.m_count)
        return WM_OK;
    if (!varies_hint)
        return visit_up_to(w, w->shape.kind == CONV2D ? LARGEST_BATCH : LARGEST_M);
    for (w->capacity = 1; w->capacity <= LARGEST_CAPACITY; w->capacity *= 2)
        WM_TRY(visit_up_to(w, w->capacity));
    return WM_OK;
}

static wm_status add_quantizer(const sweep *w, wm_quantize_params p) {
    wm_plan plan;
    WM_TRY(wm_quantize_family.lay_out(&p, &w->target->device, &plan));
    return add_spec(w->search, plan.spec);
}

static wm_status add_quantizers(const sweep *w, i32 to) {
    static const i32 BLOCKS[][2] = {{1, SCALE_BLOCK}, {SCALE_BLOCK, SCALE_BLOCK}, {SCALE_BLOCK, 1}, {1, 1}};
    for (i32 from = TYPE_BF16; from <= TYPE_FP32 && wm_is_fp8(to); from++)
        for (size_t i = 0; i < WM_COUNT(BLOCKS); i++) {
            const wm_quantize_params p = {.x.type = from, .data.type = to, .block_rows = BLOCKS[i][0], BLOCKS[i][1]};
            WM_TRY(add_quantizer(w, p));
        }
    return WM_OK;
}

static wm_status add_row_quantizers(const sweep *w) {
    const i32 k = (i32)w->shape.k;
    for (i32 from = TYPE_BF16; from <= TYPE_FP32; from++)
        WM_TRY(add_quantizer(w, (wm_quantize_params){.x.type = from, .data.type = TYPE_INT8, .cols = k, 1, k}));
    return WM_OK;
}

/* A line that leaves out --top-k serves the usual ones, on which the kernels for one or two tokens depend. */
static wm_status add_usual_choices(sweep w) {
    const wm_shape *s = &w.shape;
    if (s->top_k != 1 || s->m_count || s->layout == WM_MASKED || s->route_flag)
        return WM_OK;
    for (w.shape.top_k = 2; s->top_k <= 10 && s->top_k <= s->groups; w.shape.top_k += 2)
        for (int64_t tokens = 1; tokens <= 2; tokens++)
            WM_TRY(visit(&w, tokens));
    return WM_OK;
}

/* The kernels that make a call's inputs, or that take them in another usual form. */
static wm_status add_helpers(sweep w) {
    const wm_shape *shape = &w.shape;
    if (wm_is_packed(shape->b_type))
        WM_TRY(add_spec(w.search, (wm_spec){.family = &wm_pack_family}));
    w.shape.weights_type = shape->d_type; /* Some routers give their weights in the model's own type. */
    if (shape->kind == MOE) {
        WM_TRY(visit(&w, shape->m_count ? shape->ms[0] : 1));
        return add_usual_choices(w);
    }
    if (shape->layout == WM_OFFSETS)
        WM_TRY(add_spec(w.search,
                        (wm_spec){.family = shape->kind == GROUPED_GEMM ? &wm_upload_family : &wm_pad_offsets_family}));
    if (shape->kind != FP8_GEMM)
        return shape->a_type == WM_INT8 && wm_has_int8_scales(shape) ? add_row_quantizers(&w) : WM_OK;
    WM_TRY(add_quantizers(&w, shape->a_type));
    WM_TRY(add_quantizers(&w, shape->b_type));
    return add_spec(w.search, (wm_spec){.family = &wm_convert_scales_family});
}

/* A line for such a GEMM also serves wm_linear, which decodes the weights for many rows. */
static bool is_mxfp8_linear(const wm_shape *s) {
    return s->kind == FP8_GEMM && s->layout == WM_DENSE && !s->accumulates && s->a_type == TYPE_BF16 &&
           s->b_format.block_rows == 1 && s->b_format.scale_type == TYPE_UINT8;
}

static wm_status search_line(void *context, size_t number) {
    search *s = context;
    sweep w = {.search = s, .target = &s->targets[number % s->target_count]};
    char *line = strdup(s->lines[number / s->target_count]);
    wm_status status = line ? wm_parse_shape(line, &w.shape) : WM_NO_MEMORY();
    if (status == WM_OK)
        status = add_helpers(w);
    if (status == WM_OK)
        status = visit_sizes(&w);
    w.is_through_linear = status == WM_OK && is_mxfp8_linear(&w.shape);
    w.is_listed =
        status == WM_OK && w.shape.kind == GROUPED_GEMM; /* Its line describes a table, and serves lists too. */
    if (w.is_through_linear || w.is_listed)
        status = visit_sizes(&w);
    free(line);
    return status;
}

wm_status wm_find_kernels(const char *list, const wm_target *targets, size_t target_count, bool takes_every_candidate,
                          wm_kernel_set *set) {
    *set = (wm_kernel_set){0};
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
