#include "blueprint.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "exec/gpu.h"
#include "families/repack.h"
#include "families/upload.h"
#include "jit/source.h"
#include "ops/common/copies.h"

static wm_status check_name(const char *name) {
    static const char KEYWORDS[] =
        " auto bool break case char const continue default do double else enum extern false float for goto if inline "
        "int long register restrict return short signed sizeof static struct switch true typedef union unsigned void "
        "volatile while ";
    if (!name)
        return WM_INVALID("--name is missing: it starts the name of each emitted function");
    char word[67];
    bool is_identifier = snprintf(word, sizeof word, " %s ", name) < (int)sizeof word && !strstr(KEYWORDS, word) &&
                         *name && !isdigit((unsigned char)*name);
    for (const char *c = name; *c; c++)
        is_identifier = is_identifier && (isalnum((unsigned char)*c) || *c == '_');
    if (!is_identifier)
        return WM_INVALID("--name is \"%s\": it must be a C identifier of at most 64 characters", name);
    if (!strcmp(name, "warpmill") || !strcmp(name, "wm") || !strncmp(name, "wm_", 3))
        return WM_INVALID("--name is \"%s\": the emitted code keeps warpmill, wm and wm_... for itself", name);
    return WM_OK;
}

/* Appends to an array of `size`-byte items, unless an equal one is there. */
static wm_status add_once(void *items, size_t *count, const void *item, size_t size) {
    for (size_t i = 0; i < *count; i++)
        if (!memcmp((char *)items + i * size, item, size))
            return WM_OK;
    if (*count == WM_MOST_EMITTED)
        return WM_INVALID("the sizes need more than %d kernels: give fewer", WM_MOST_EMITTED);
    memcpy((char *)items + (*count)++ * size, item, size);
    return WM_OK;
}

/* Settings that follow from a call's sizes are left to be chosen when it is made, unless --plan gave them. */
static wm_status add_plan(const wm_plan *plan, blueprint *r) {
    const wm_config open = wm_open_config(plan->config.family, 0, 0);
    const wm_config config = wm_for_any_size(plan->is_tuned ? &open : &plan->asked, plan->config);
    WM_TRY(add_once(r->kernels, &r->kernel_count, &plan->spec, sizeof plan->spec));
    if (plan->config.stream > STREAM_NONE)
        WM_TRY(add_once(r->kernels, &r->kernel_count, &plan->adder, sizeof plan->adder));
    return add_once(r->plans, &r->plan_count, &config, sizeof config);
}

/* Callers may bring sizes that a shortcut does not suit. */
static wm_status add_with_twin(const wm_problem *problem, const wm_device *device, wm_plan plan, blueprint *r) {
    wm_config twin = plan.asked;
    WM_TRY(add_plan(&plan, r));
    if (!wm_drop_shortcuts(&twin, &plan.config))
        return WM_OK;
    WM_TRY(wm_plan_as_named(problem, device, &twin, &plan));
    return add_plan(&plan, r);
}

static wm_status lower(const wm_target *target, const wm_shape *shape, int64_t m, wm_copying copying, wm_call *call) {
    wm_operands x = wm_describe_operands(shape, m, WM_CUDA, 0);
    x.workspace_bytes = wm_quantizes_in_kernel(shape) ? 0 : x.workspace_bytes;
    return wm_lower_shape(shape, &x, &shape->options, (wm_aim){TO_PLAN, target->device.arch, copying}, call);
}

/* A call may lack the room for copies, or have sizes at which they pay. --plan need suit only the sizes given. */
static wm_status add_call(const wm_target *target, const wm_shape *shape, int64_t m, blueprint *r) {
    for (wm_copying copying = COPY_IF_IT_PAYS; copying <= COPY_ALWAYS; copying++) {
        wm_call call;
        wm_plan plan;
        WM_TRY(lower(target, shape, m, copying, &call));
        const wm_step *step = wm_step_in_place(&call, 0);
        if (wm_is_empty(&step->problem))
            return WM_INVALID("%s is 0: an empty problem has no kernel to emit", empty_flag(shape));
        const wm_status status = wm_plan_step(&call, step, target, &plan);
        if (status == WM_OK || copying == COPY_IF_IT_PAYS)
            WM_TRY(status == WM_OK ? add_with_twin(&step->problem, &target->device, plan, r) : status);
    }
    return WM_OK;
}

/* A table on the host is sent by a kernel, which also gives aligned problems their tensor maps. */
static wm_status add_lists(const wm_target *target, const wm_shape *shape, int64_t m, blueprint *r) {
    wm_call call;
    wm_plan plan;
    WM_TRY(lower(target, shape, m, COPY_NEVER, &call));
    wm_problem *p = &call.steps->problem;
    p->d_fits_tma = p->aligned_results = wm_gains_by_maps(p->a.type, p->a_order, p->b_order, target->device.arch);
    if (wm_plan_step(&call, call.steps, target, &plan) == WM_OK)
        WM_TRY(add_plan(&plan, r));
    return add_once(r->kernels, &r->kernel_count, &(wm_spec){.family = &wm_upload_family}, sizeof(wm_spec));
}

/* Any call may bring tensors that need them. */
static wm_status add_copiers(const wm_shape *shape, blueprint *r) {
    const bool has_copies = shape->kind == CONV2D || (shape->kind == GEMM && wm_may_be_copied(shape->a_type)) ||
                            (shape->kind == FP8_GEMM && !wm_quantizes_in_kernel(shape));
    const int32_t types[] = {shape->a_type, shape->d_type};
    for (size_t i = 0; i < WM_COUNT(types) && has_copies; i++) {
        const wm_spec spec = wm_repack_spec(wm_type_bytes(types[i]));
        WM_TRY(add_once(r->kernels, &r->kernel_count, &spec, sizeof spec));
    }
    return WM_OK;
}

/* A convolution's callers also say later how to split K. */
static wm_status add_calls(const wm_target *target, wm_shape shape, int64_t m, blueprint *r) {
    const bool may_split = shape.kind == CONV2D && !shape.options.plan && !(shape.options.flags & WM_BATCH_INVARIANT);
    const int64_t slices = shape.conv.split_k_slices > 1 ? shape.conv.split_k_slices : 4;
    WM_TRY(add_call(target, &shape, m, r));
    for (int32_t mode = 0; may_split && mode <= WM_PARALLEL; mode++) {
        shape.conv.split_k_mode = mode;
        shape.conv.split_k_slices = mode ? slices : 1;
        WM_TRY(add_call(target, &shape, m, r));
    }
    return shape.kind == GROUPED_GEMM ? add_lists(target, &shape, m, r) : WM_OK;
}

wm_status make_blueprint(const request *r, blueprint *out) {
    wm_target target;
    wm_shape shape = r->shape;
    if (wm_is_packed(shape.b_type))
        return WM_INVALID("`warpmill emit` does not take --b-format %s: 4-bit weights need the library to pack them",
                          shape.b_format_text);
    if (shape.layer)
        return WM_INVALID("`warpmill emit` does not take %s: it writes one GEMM or convolution", shape.name);
    if (shape.b_format_text && !wm_has_int8_scales(&shape))
        return WM_INVALID("`warpmill emit` does not take --b-format for FP8: it writes blocks that are 128 deep");
    if (shape.kind == FP8_GEMM && !wm_is_fp8(shape.a_type) && shape.a_type != WM_BF16)
        return WM_INVALID("--a-type is %s: an emitted FP8 GEMM takes e4m3, e5m2 or bf16", wm_type_name(shape.a_type));
    WM_TRY(check_name(r->name));
    WM_TRY(wm_find_target(choose_arch(r), 0, &target));
    *out = (blueprint){.request = r, .shape = &r->shape, .name = r->name};
    snprintf(out->arch, sizeof out->arch, "sm_%d%s", target.device.arch, wm_arch_suffix(target.device.arch));

    /* Callers give alpha and beta only later. So sums are always scaled, and kernels that read c have twins that do
     * not. */
    shape.has_alpha = shape.kind != FP8_GEMM && shape.kind != PRENORM_GEMM;
    for (int form = 0; form <= shape.has_alpha; form++) {
        shape.accumulates = shape.has_alpha ? form : shape.accumulates;
        for (size_t i = 0; i < shape.m_count; i++)
            WM_TRY(add_calls(&target, shape, shape.ms[i], out));
    }
    WM_TRY(add_copiers(&shape, out));
    out->tensors = wm_describe_operands(&shape, shape.ms[0], WM_CUDA, 0);
    if (shape.layout != WM_DENSE)
        out->tensors.at[STATUS] = wm_describe_status(&out->tensors);
    if (shape.kind == GROUPED_GEMM)
        out->tensors.at[INDEX].type = WM_NONE;

    /* The general kernel is the last resort of every operation that it can run. */
    wm_call call;
    wm_plan last;
    const wm_config general = wm_open_config(&wm_general_family, 0, 0);
    WM_TRY(lower(&target, &shape, shape.ms[0], COPY_NEVER, &call));
    if (shape.options.flags & WM_BATCH_INVARIANT ||
        wm_try_config(&call.steps->problem, &target.device, &general, &last))
        return WM_OK;
    return add_once(out->kernels, &out->kernel_count, &last.spec, sizeof last.spec);
}

void name_kernel(const blueprint *r, size_t number, wm_text *text) {
    char label[32];
    wm_label_kernel(&r->kernels[number], label, sizeof label);
    wm_append(text, "%s_%zu_%s", r->name, number, label);
}

bool has_field(const blueprint *r, int tensor) {
    return r->tensors.at[tensor].type && (r->shape->kind != GROUPED_GEMM || tensor >= TABLE);
}
