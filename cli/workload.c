#include "workload.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "exec/gpu.h"
#include "four_bit.h"

enum { COLD_BYTES = 160 << 20, MAX_COPIES = 256, MAX_CALLS = 256, TABLE_SIZE = 1 << 12 };

size_t tensor_bytes(const wm_tensor *tensor) {
    int64_t elements = 0;
    for (int i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] * tensor->strides[i] > elements)
            elements = tensor->shape[i] * tensor->strides[i];
    return (size_t)(elements * wm_type_bytes(tensor->type));
}

uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 33);
}

/* Draws from a table of bell-shaped values: computing each would take longer than the benchmark. */
static void fill(const wm_tensor *t, float mean, float spread, uint64_t *state) {
    const size_t bytes = (size_t)wm_type_bytes(t->type), count = tensor_bytes(t) / bytes;
    uint64_t table[TABLE_SIZE] = {0};
    for (size_t i = 0; i < TABLE_SIZE; i++) {
        float sum = -2;
        for (int j = 0; j < 4; j++)
            sum += (float)next_random(state) / 0x1p31F;
        const float value = mean + spread * sum * 1.73F;
        if (t->type == WM_INT8)
            table[i] = (uint8_t)(int8_t)(value * 32);
        else
            wm_store_wide(&(wm_view){.data = &table[i], .type = t->type}, 0, value);
    }
    for (size_t i = 0; i < count; i++) {
        const uint64_t *value = &table[next_random(state) % TABLE_SIZE];
        if (bytes == 1)
            ((u8 *)t->data)[i] = *(const u8 *)value;
        else
            memcpy((char *)t->data + i * bytes, value, bytes);
    }
}

/* From half to one and a half times the mean, in a scrambled order. */
static int64_t size_of_group(const wm_shape *shape, int32_t group, int64_t mean) {
    const double place = ((double)((int64_t)group * 37 % shape->groups) + 0.5) / (double)shape->groups;
    return (int64_t)((double)mean * (0.5 + place) + 0.5);
}

static void set_index(const workload *w, int64_t at, int64_t value) {
    const size_t bytes = (size_t)wm_type_bytes(w->host.at[INDEX].type);
    memcpy((char *)w->host.at[INDEX].data + (size_t)at * bytes, &value, bytes);
}

/* For the operations in which every row of d is valid. */
static void fill_all_rows(const wm_shape *shape, int64_t m, workload *w) {
    const bool groups_k = shape->layout == WM_K_OFFSETS;
    int64_t depth = groups_k ? 0 : shape->k;
    for (int64_t row = 0; row < w->rows; row++)
        w->row_groups[row] = (int32_t)(row / m);
    for (int32_t group = 0; groups_k && group < shape->groups; group++) {
        const int64_t end = depth + size_of_group(shape, group, (shape->k + shape->groups - 1) / shape->groups);
        depth = end < shape->k ? end : shape->k;
        set_index(w, group + 1, depth);
    }
    w->valid_rows = w->rows;
    w->products = (double)(shape->kind == PRENORM_GEMM || groups_k ? m : w->rows) * (double)shape->n * (double)depth;
}

/* Shares the rows among the groups, as far as they fit. */
static void route(const wm_shape *shape, int64_t m, workload *w) {
    const bool is_masked = shape->layout == WM_MASKED;
    const int64_t share = is_masked ? m : (m + shape->groups - 1) / shape->groups;
    const int64_t mean = shape->expected_m                                ? shape->expected_m
                         : shape->layout == WM_CONTIGUOUS && share >= 128 ? share - 64
                                                                          : share;
    memset(w->row_groups, -1, (size_t)w->rows * sizeof *w->row_groups);
    int64_t start = 0;
    for (int32_t group = 0; group < shape->groups; group++) {
        const int64_t room = is_masked ? m : m - start, wanted = size_of_group(shape, group, mean);
        const int64_t rows = wanted < room ? wanted : room;
        for (int64_t row = 0; row < rows; row++)
            w->row_groups[start + row] = group;
        w->valid_rows += rows;
        start += is_masked                                                            ? m
                 : shape->layout == WM_CONTIGUOUS && (rows + 127) / 128 * 128 <= room ? (rows + 127) / 128 * 128
                                                                                      : rows;
        if (is_masked || shape->layout == WM_OFFSETS)
            set_index(w, group + !is_masked, is_masked ? rows : start);
    }
    for (int64_t row = 0; shape->layout == WM_CONTIGUOUS && row < m; row++)
        set_index(w, row, w->row_groups[row]);
    w->products = (double)w->valid_rows * (double)shape->n * (double)shape->k;
}

/* Each token's experts follow from a random one, so that none is taken twice. */
static void choose_experts(const workload *w, uint64_t seed) {
    for (int64_t expert = 0; expert < w->shape->all_experts; expert++)
        ((int32_t *)w->host.at[EXPERT_MAP].data)[expert] = expert < w->shape->groups ? (int32_t)expert : -1;
    for (int64_t slot = 0, first = 0; slot < w->rows * w->shape->top_k; slot++) {
        first = slot % w->shape->top_k ? first + 1 : next_random(&seed);
        set_index(w, slot, first % wm_all_experts(w->shape));
    }
}

/* Every query meets every key. */
static void fill_ranges(const workload *w) {
    const wm_tensor *pages = &w->host.at[PAGES];
    for (int64_t query = 0; query < w->rows; query++)
        set_index(w, query, w->shape->keys);
    for (int64_t i = 0, count = pages->shape[0] * pages->shape[1]; i < count; i++)
        ((int32_t *)pages->data)[i] = (int32_t)(count - 1 - i);
}

static void fill_with_powers(const wm_tensor *scales, uint64_t *state) {
    for (size_t i = 0; i < tensor_bytes(scales) / (size_t)wm_type_bytes(scales->type); i++) {
        const int exponent = -6 - (int)(next_random(state) % 4);
        if (scales->type == WM_UINT8)
            ((u8 *)scales->data)[i] = (u8)(127 + exponent);
        else
            wm_store_wide(&(wm_view){.data = scales->data, .type = scales->type}, (i64)i, ldexp(1, exponent));
    }
}

static wm_status fill_tensors(const wm_shape *shape, workload *w) {
    uint64_t state = 1;
    for (int i = 0; i < TENSORS; i++) {
        wm_tensor *t = &w->host.at[i];
        const bool is_scale = i == A_SCALE || i == B_SCALE || i == B2_SCALE;
        /* A layer's weights keep its values near 1. */
        const bool is_layers = shape->kind == MOE && (i == B || i == B2);
        const float spread = wm_is_fp8(t->type) && w->host.at[B_SCALE].type ? 120.0F : 1.0F;
        if (t->type && !(t->data = calloc(tensor_bytes(t) + 1, 1)))
            return WM_FAIL(WM_OUT_OF_MEMORY, "out of host memory for a tensor of %zu bytes", tensor_bytes(t));
        if (t->type && wm_is_packed(shape->b_type) && (i == B || i == B2))
            WM_TRY(draw_four_bit(shape,
                                 i == B2     ? shape->k
                                 : is_layers ? wm_first_rows(shape)
                                             : shape->n,
                                 i == B2 ? shape->n : shape->k, t, &state, &w->given[i == B2]));
        else if (is_scale && t->type && (t->type == WM_UINT8 || shape->options.flags & WM_SCALES_ARE_POWERS_OF_TWO))
            fill_with_powers(t, &state);
        else if (t->type && (i < SQUARES || (i >= B2 && i < PAGES)))
            fill(t, is_scale ? 0.006F : 0,
                 is_scale ? 0.001F : spread / (is_layers && t->type != WM_INT8 ? sqrtf((float)t->shape[2] + 1) : 1),
                 &state);
    }
    return WM_OK;
}

static wm_status make_host_data(const wm_shape *shape, int64_t m, workload *w) {
    WM_TRY(fill_tensors(shape, w));
    const double matrices = shape->kind != MOE ? 1 : shape->gate == NO_GATE ? 2 : 3;
    const bool has_all_rows = shape->layout == WM_DENSE || shape->layout == WM_K_OFFSETS;
    w->rows = has_all_rows || shape->layout == WM_MASKED ? m * shape->groups : m;
    if (!(w->row_groups = malloc((size_t)(w->rows + 1) * sizeof *w->row_groups)))
        return WM_NO_MEMORY();
    if (shape->kind == MQA_LOGITS || (shape->kind == MOE && shape->layout != WM_MASKED)) {
        memset(w->row_groups, 0, (size_t)w->rows * sizeof *w->row_groups);
        w->valid_rows = w->rows;
        w->products = (double)w->rows * (double)shape->n * (double)shape->k * matrices *
                      (double)(shape->kind == MOE ? shape->top_k : shape->keys) * (double)shape->groups /
                      (double)wm_all_experts(shape);
        shape->kind == MOE ? choose_experts(w, 0) : fill_ranges(w);
        return WM_OK;
    }
    (has_all_rows ? fill_all_rows : route)(shape, m, w);
    w->products *= matrices;
    if (shape->kind == CONV2D) {
        const int64_t *y = w->host.at[wm_conv_slots_of(shape->conv.pass).y].shape;
        w->products = (double)(y[0] * y[1] * y[2] * y[3]) * (double)shape->conv.channels *
                      (double)(shape->conv.taps[0] * shape->conv.taps[1]);
    }
    return WM_OK;
}

static wm_operands with_weight_copy(const workload *w, int copy) {
    wm_operands x = w->run;
    for (int i = 0; i < TENSORS; i++)
        if (w->copies[i] > 1)
            x.at[i].data = (char *)x.at[i].data + (size_t)(copy % w->copies[i]) * tensor_bytes(&x.at[i]);
    return x;
}

/* Writes the host's table, with each segment of `x` as a problem. */
static void fill_table(const workload *w, const wm_operands *x) {
    static const int MATRICES[] = {[TABLE_A] = A, [TABLE_B] = B, [TABLE_C] = C, [TABLE_D] = D};
    const wm_tensor *table = &w->host.at[TABLE];
    const int32_t *offsets = w->host.at[INDEX].data;
    for (i32 group = 0; table->type && group < table->shape[0]; group++) {
        wm_table_entry *e = (wm_table_entry *)((i64 *)table->data + group * table->strides[0]);
        *e = (wm_table_entry){.m = offsets[group + 1] - offsets[group], .n = w->shape->n, .k = w->shape->k};
        for (int i = 0; i < 4; i++) {
            const wm_view view = wm_view_of(&x->at[MATRICES[i]]);
            const i64 offset = wm_offset(&view, group, i == TABLE_B ? 0 : offsets[group], 0);
            e->matrices[i].address = (i64)(uintptr_t)view.data + offset * wm_type_bytes(view.type);
            e->matrices[i].row_stride = view.row_stride;
            e->matrices[i].col_stride = view.col_stride;
        }
    }
}

/* Copy 0 of each is made last, so that the host is left with it. */
static wm_status copy_to_gpu(workload *w) {
    const size_t needed = COLD_BYTES / (tensor_bytes(&w->host.at[B]) + tensor_bytes(&w->host.at[B2]) + 1) + 1;
    const bool is_routed = w->shape->kind == MOE && w->shape->layout != WM_MASKED;
    w->copies[B] = w->copies[B2] = w->copies[TABLE] = needed < MAX_COPIES ? (int)needed : MAX_COPIES;
    w->copies[INDEX] = is_routed
                           ? (int)fmin(MAX_COPIES, fmax(w->copies[B], 4.0 * (double)wm_all_experts(w->shape) /
                                                                          fmax(1, (double)(w->rows * w->shape->top_k))))
                           : 1;
    w->weight_copies = wm_max(w->copies[B], w->copies[INDEX]);
    for (int i = 0; i < TENSORS; i++) {
        wm_tensor *t = &w->run.at[i];
        const size_t bytes = tensor_bytes(t);
        if (!t->type) {
            w->copies[i] = 0;
            continue;
        }
        WM_TRY(wm_driver_allocate(bytes * (size_t)wm_max(1, w->copies[i]), &t->data));
        for (int copy = wm_max(1, w->copies[i]); copy--;) {
            const wm_operands x = with_weight_copy(w, i == TABLE ? copy : 0);
            if (i == TABLE)
                fill_table(w, &x);
            if (i == INDEX && is_routed)
                choose_experts(w, (uint64_t)copy);
            WM_TRY(wm_driver_copy((char *)t->data + (size_t)copy * bytes, w->host.at[i].data, bytes));
        }
    }
    return WM_OK;
}

static wm_status open_workload(const request *r, int64_t m, workload *w) {
    const wm_shape *shape = &r->shape;
    const int index = (int)r->device_index;
    wm_gpu *gpu = NULL;
    wm_shape as_segments = *shape;
    as_segments.kind = shape->kind == GROUPED_GEMM ? GEMM : shape->kind;
    *w = (workload){shape,
                    m,
                    shape->options,
                    .host = wm_describe_operands(shape, m, WM_CPU, 0),
                    .run = wm_describe_operands(shape, m, WM_CUDA, index),
                    .weight_copies = 1};
    if (shape->route.logits_type)
        return WM_INVALID("--logits is only for plan, compile and lists: bench and tune choose the experts themselves");
    if (shape->training_pass)
        return WM_INVALID("--training is only for plan, compile and lists: bench/training.py times it");
    w->host.workspace_bytes = w->run.workspace_bytes = 0;
    WM_TRY(wm_lower_shape(shape, &w->host, &shape->options, (wm_aim){.purpose = TO_PLAN}, &w->on_host));
    const wm_status found = r->uses_cpu ? WM_NO_DEVICE : wm_gpu_get(index, &gpu);
    if (found != WM_OK && !r->uses_cpu && r->device)
        return found;
    WM_TRY(make_host_data(shape, m, w));
    as_segments.precision = 0; /* The reference reads the first step. */
    WM_TRY(wm_lower_shape(&as_segments, &w->host, NULL, (wm_aim){.purpose = TO_PLAN}, &w->on_host));
    if (shape->kind == LINEAR_LAYER && w->on_host.count > 1) { /* It quantises a for itself. */
        wm_gemm_params *p = &w->on_host.steps[0].params.gemm;
        *p = w->on_host.steps[1].params.gemm;
        p->a = wm_view_of(&w->host.at[A]);
        p->scaling = SCALING_NONE;
    }
    if (found != WM_OK) {
        w->run = w->host;
        fill_table(w, &w->run);
        return WM_OK;
    }
    w->device = wm_gpu_target(gpu)->device;
    WM_TRY(wm_driver_enter(index, &w->switched_context));
    w->is_on_gpu = true;
    return copy_to_gpu(w);
}

static void close_workload(workload *w) {
    for (int i = 0; i < TENSORS; i++) {
        free(w->host.at[i].data);
        if (w->is_on_gpu)
            wm_driver_free(w->run.at[i].data);
    }
    if (w->is_on_gpu)
        wm_driver_free(w->run.workspace);
    free_four_bit(&w->given[0]);
    free_four_bit(&w->given[1]);
    free(w->row_groups);
    wm_driver_leave(w->switched_context);
}

wm_status each_workload(const request *r, wm_status (*use)(workload *w, void *context), void *context) {
    wm_status status = WM_OK;
    for (size_t i = 0; i < r->shape.m_count && status == WM_OK; i++) {
        workload w;
        status = open_workload(r, r->shape.ms[i], &w);
        if (status == WM_OK)
            status = use(&w, context);
        close_workload(&w);
    }
    return status;
}

wm_status lower_workload(const workload *w, wm_call *call) {
    wm_operands x = w->run;
    x.workspace_bytes = INT64_MAX;
    return wm_lower_shape(w->shape, &x, &w->options, (wm_aim){.purpose = TO_PLAN}, call);
}

wm_status plan_workload(workload *w, i32 place, wm_plan_info *plan) {
    wm_call call;
    wm_plan_info *plans = NULL;
    size_t count = 0;
    WM_TRY(lower_workload(w, &call));
    const wm_status status = wm_list_place(&call, NULL, place, &plans, &count);
    if (status == WM_OK)
        *plan = count ? *plans : (wm_plan_info){0}; /* An earlier place may do the work of this one. */
    free(plans);
    WM_TRY(status);
    if (plan->workspace_bytes <= w->run.workspace_bytes)
        return WM_OK;
    wm_driver_free(w->run.workspace);
    w->run.workspace = NULL;
    w->run.workspace_bytes = plan->workspace_bytes;
    return wm_driver_allocate((size_t)plan->workspace_bytes, &w->run.workspace);
}

wm_status run_workload(void *context, int number, void *stream) {
    const workload *w = context;
    const wm_operands x = with_weight_copy(w, number % w->weight_copies);
    wm_call call;
    WM_TRY(wm_lower_shape(w->shape, &x, &w->options, (wm_aim){.purpose = TO_RUN}, &call));
    return wm_run_call(&call, stream);
}

static wm_status time_on_cpu(workload *w, double budget_us, double *microseconds) {
    struct timespec start, now;
    double elapsed_us = 0;
    int calls = 0;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do {
        WM_TRY(run_workload(w, calls++, NULL));
        clock_gettime(CLOCK_MONOTONIC, &now);
        elapsed_us = (double)(now.tv_sec - start.tv_sec) * 1e6 + (double)(now.tv_nsec - start.tv_nsec) / 1e3;
    } while (elapsed_us < budget_us);
    *microseconds = elapsed_us / calls;
    return WM_OK;
}

wm_status time_workload(workload *w, double burst_us, int rounds, double *microseconds) {
    if (!w->is_on_gpu)
        return time_on_cpu(w, burst_us * rounds, microseconds);
    wm_plan_info plan;
    WM_TRY(plan_workload(w, 0, &plan));
    const int laps = wm_min(MAX_CALLS / w->weight_copies, 1 + (int)(burst_us / plan.estimated_us / w->weight_copies));
    return wm_driver_time(run_workload, w, laps * w->weight_copies, rounds, microseconds);
}
