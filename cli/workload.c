#include "workload.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "describe.h"
#include "driver/stopwatch.h"
#include "exec/gpu.h"
#include "ops/fp8_call.h"
#include "shared/elements.h"

enum { TENSORS = 8, COLD_BYTES = 160 << 20, MAX_COPIES = 256, MAX_CALLS = 256, SAMPLES = 4096, TABLE_SIZE = 1 << 12 };

static wm_tensor *tensor_at(wm_fp8_gemm_args *x, int i) {
    wm_tensor *const tensors[TENSORS] = {&x->a, &x->a_scale, &x->b, &x->b_scale, &x->d, &x->c, &x->bias, &x->index};
    return tensors[i];
}

static uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 33);
}

/* Draws from a table of bell-shaped values: computing each would take longer than the benchmark. */
static void fill(const wm_tensor *t, float mean, float spread, uint64_t *state) {
    const size_t bytes = (size_t)wm_type_bytes(t->type), count = tensor_bytes(t) / bytes;
    uint32_t table[TABLE_SIZE] = {0};
    for (size_t i = 0; i < TABLE_SIZE; i++) {
        float sum = -2;
        for (int j = 0; j < 4; j++)
            sum += (float)next_random(state) / 0x1p31F;
        wm_store(&table[i], 0, t->type, mean + spread * sum * 1.73F);
    }
    for (size_t i = 0; i < count; i++) {
        const uint32_t *value = &table[next_random(state) % TABLE_SIZE];
        if (bytes == 1)
            ((u8 *)t->data)[i] = *(const u8 *)value;
        else
            memcpy((char *)t->data + i * bytes, value, bytes);
    }
}

/* Gives the groups from half to one and a half times their mean rows, in a scrambled order, as far as they fit. */
static void route(const request *r, int64_t m, workload *w) {
    const bool is_masked = r->layout == WM_MASKED;
    const int64_t share = is_masked ? m : (m + r->groups - 1) / r->groups;
    const int64_t mean = r->expected_m                                ? r->expected_m
                         : r->layout == WM_CONTIGUOUS && share >= 128 ? share - 64
                                                                      : share;
    int32_t *index = w->host.index.data;
    memset(w->row_groups, -1, (size_t)w->rows * sizeof *w->row_groups);
    int64_t start = 0;
    for (int32_t group = 0; group < r->groups; group++) {
        const double place = ((double)((int64_t)group * 37 % r->groups) + 0.5) / (double)r->groups;
        const int64_t room = is_masked ? m : m - start,
                      wanted = r->layout == WM_DENSE ? m : (int64_t)((double)mean * (0.5 + place) + 0.5);
        const int64_t rows = wanted < room ? wanted : room;
        for (int64_t row = 0; row < rows; row++)
            w->row_groups[start + row] = group;
        w->valid_rows += rows;
        start += is_masked                                                        ? m
                 : r->layout == WM_CONTIGUOUS && (rows + 127) / 128 * 128 <= room ? (rows + 127) / 128 * 128
                                                                                  : rows;
        if (is_masked || r->layout == WM_OFFSETS)
            index[group + !is_masked] = (int32_t)(is_masked ? rows : start);
    }
    if (r->layout == WM_CONTIGUOUS)
        memcpy(index, w->row_groups, (size_t)m * sizeof *index);
}

static wm_status make_host_data(const request *r, int64_t m, workload *w) {
    static const float MEANS[TENSORS] = {0, 0.006F, 0, 0.006F}, SPREADS[TENSORS] = {120, 0.001F, 120, 0.001F, 1, 1, 1};
    uint64_t state = 1;
    for (int i = 0; i < TENSORS; i++) {
        wm_tensor *t = tensor_at(&w->host, i);
        if (t->type && !(t->data = calloc(tensor_bytes(t) + 1, 1)))
            return WM_FAIL(WM_OUT_OF_MEMORY, "out of host memory for a tensor of %zu bytes", tensor_bytes(t));
        if (t->type && t->type <= WM_FP32)
            fill(t, MEANS[i], t->type == WM_BF16 ? 1 : SPREADS[i], &state);
    }
    w->rows = r->layout == WM_MASKED ? m * r->groups : m;
    if (!(w->row_groups = malloc((size_t)(w->rows + 1) * sizeof *w->row_groups)))
        return WM_NO_MEMORY();
    route(r, m, w);
    return WM_OK;
}

static wm_status copy_to_gpu(workload *w) {
    const size_t needed = COLD_BYTES / (tensor_bytes(&w->host.b) + 1) + 1;
    w->weight_copies = needed < MAX_COPIES ? (int)needed : MAX_COPIES;
    for (int i = 0; i < TENSORS; i++) {
        wm_tensor *t = tensor_at(&w->run, i);
        const size_t bytes = tensor_bytes(t), copies = t == &w->run.b ? (size_t)w->weight_copies : 1;
        if (!t->type)
            continue;
        WM_TRY(wm_driver_allocate(bytes * copies, &t->data));
        for (size_t copy = 0; copy < copies; copy++)
            WM_TRY(
                wm_driver_copy((char *)t->data + copy * bytes, copy ? t->data : tensor_at(&w->host, i)->data, bytes));
    }
    return WM_OK;
}

wm_status open_workload(const request *r, int64_t m, workload *w) {
    const int index = r->device_index < 0 ? 0 : (int)r->device_index;
    wm_gpu *gpu = NULL;
    *w = (workload){
        .host = describe_call(r, m, WM_CPU, 0), .run = describe_call(r, m, WM_CUDA, index), .weight_copies = 1};
    wm_fp8_call checked;
    WM_TRY(wm_lower_fp8_call(&w->host, &r->options, false, &checked));
    const wm_status found = r->uses_cpu ? WM_NO_DEVICE : wm_gpu_get(index, &gpu);
    if (found != WM_OK && !r->uses_cpu && r->device_index >= 0)
        return found;
    WM_TRY(make_host_data(r, m, w));
    if (found != WM_OK) {
        w->run = w->host;
        return WM_OK;
    }
    w->device = wm_gpu_target(gpu)->device;
    WM_TRY(wm_driver_enter(index, &w->switched_context));
    w->is_on_gpu = true;
    return copy_to_gpu(w);
}

void close_workload(workload *w) {
    for (int i = 0; i < TENSORS; i++) {
        free(tensor_at(&w->host, i)->data);
        if (w->is_on_gpu)
            wm_driver_free(tensor_at(&w->run, i)->data);
    }
    free(w->row_groups);
    wm_driver_leave(w->switched_context);
}

/* One element in FP64, and the sum of its products' magnitudes. */
static double reference_at(const wm_gemm_params *p, i32 group, i32 row, i32 col, double *magnitude) {
    double sum = 0;
    *magnitude = 0;
    for (i32 first = 0; first < p->k; first += SCALE_BLOCK) {
        const float a_scale = wm_a_scale(p, group, row, first);
        const double scale =
            (double)a_scale * wm_get_scale(&p->b_scale, group, col >> p->b_scale_shift, first / SCALE_BLOCK);
        for (i32 k = first; k < wm_min(p->k, first + SCALE_BLOCK); k++) {
            const double product = scale * wm_a_value(p, group, row, k, a_scale) * wm_get(&p->b, group, col, k);
            sum += product;
            *magnitude += fabs(product);
        }
    }
    return sum + wm_add_extras(p, p->c.type, p->bias.type, group, row, col, 0);
}

static wm_status compare_sample(const workload *w, const wm_gemm_params *p, double *relative_error, int64_t *checked) {
    const double rounding = p->d.type == WM_BF16 ? 0x1p-7 : p->d.type == WM_FP16 ? 0x1p-10 : 0x1p-20;
    const double summing = w->is_on_gpu ? 0x1p-9 : 0x1p-18;
    double error_squares = 0, squares = DBL_MIN;
    uint64_t state = 2;
    for (int i = 0; i < SAMPLES && w->valid_rows && p->schedule.n; i++, ++*checked) {
        int64_t at = w->rows * i / SAMPLES;
        while (w->row_groups[at] < 0)
            at = (at + 1) % w->rows;
        const i32 group = w->row_groups[at], row = (i32)(at % p->schedule.m),
                  col = (i32)(next_random(&state) % (u32)p->schedule.n);
        double magnitude;
        const double expected = reference_at(p, group, row, col, &magnitude), actual = wm_get(&p->d, group, row, col);
        if (!(fabs(actual - expected) <= summing * magnitude + rounding * (fabs(expected) + 1e-3)))
            return WM_FAIL(WM_DRIVER_ERROR, "WRONG RESULT in group %d, row %d, column %d: %g where FP64 gives %g",
                           group, row, col, actual, expected);
        error_squares += (actual - expected) * (actual - expected);
        squares += expected * expected;
    }
    *relative_error = sqrt(error_squares / squares);
    return WM_OK;
}

wm_status check_workload(workload *w, const wm_options *options, double *relative_error, int64_t *checked) {
    const size_t bytes = tensor_bytes(&w->host.d);
    wm_fp8_call on_host;
    *checked = 0;
    WM_TRY(wm_lower_fp8_call(&w->host, NULL, true, &on_host));
    memset(w->host.d.data, 0xFF, bytes); /* NaN, so that an element that is never written shows */
    if (w->is_on_gpu)
        WM_TRY(wm_driver_copy(w->run.d.data, w->host.d.data, bytes));
    WM_TRY(wm_fp8_gemm(&w->run, options, NULL));
    if (w->is_on_gpu)
        WM_TRY(wm_driver_copy(w->host.d.data, w->run.d.data, bytes));
    return compare_sample(w, &on_host.params, relative_error, checked);
}

typedef struct {
    const workload *w;
    const wm_options *options;
} timed_job;

static wm_status call_with_next_weights(void *context, int number, void *stream) {
    const timed_job *job = context;
    wm_fp8_gemm_args args = job->w->run;
    args.b.data = (char *)args.b.data + (size_t)(number % job->w->weight_copies) * tensor_bytes(&args.b);
    return wm_fp8_gemm(&args, job->options, stream);
}

static wm_status time_on_cpu(timed_job *job, double budget_us, double *microseconds) {
    struct timespec start, now;
    double elapsed_us = 0;
    int calls = 0;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do {
        WM_TRY(call_with_next_weights(job, calls++, NULL));
        clock_gettime(CLOCK_MONOTONIC, &now);
        elapsed_us = (double)(now.tv_sec - start.tv_sec) * 1e6 + (double)(now.tv_nsec - start.tv_nsec) / 1e3;
    } while (elapsed_us < budget_us);
    *microseconds = elapsed_us / calls;
    return WM_OK;
}

wm_status time_workload(workload *w, const wm_options *options, double burst_us, int rounds, double *microseconds) {
    timed_job job = {w, options};
    if (!w->is_on_gpu)
        return time_on_cpu(&job, burst_us * rounds, microseconds);
    wm_plan_info plan = WM_INIT(wm_plan_info);
    size_t count;
    WM_TRY(wm_fp8_gemm_plans(&w->run, options, NULL, &plan, 1, &count));
    const int laps = wm_min(MAX_CALLS / w->weight_copies, 1 + (int)(burst_us / plan.estimated_us / w->weight_copies));
    return wm_driver_time(call_with_next_weights, &job, laps * w->weight_copies, rounds, microseconds);
}
