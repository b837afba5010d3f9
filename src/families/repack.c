/* The kernel that copies, pads or transposes tensors. */
#include "families/repack.h"

#include <string.h>

#include "families/table.h"

WM_SPEC(repack_spec, element_bytes);

typedef struct {
    i64 size, from, to;
} axis;

bool wm_has_lines(const wm_array *array) {
    const wm_view *v = &array->view;
    return v->group_stride == 1 || v->scan_stride == 1 || v->row_stride == 1 || v->col_stride == 1;
}

static void swap(axis *a, axis *b) {
    const axis held = *a;
    *a = *b;
    *b = held;
}

/* Puts them in the order of the copy's strides, and joins those that follow on in both tensors. Returns how many are
 * left. The first is the line. */
static i32 sort_and_join(axis *axes, i32 bytes, bool pads) {
    for (i32 pass = 0; pass < 3; pass++)
        for (axis *x = axes + pads; x < axes + 3; x++)
            if (x[1].size > 1 && (x[0].size == 1 || x[1].to < x[0].to))
                swap(x, x + 1);
    i32 count = 1;
    for (const axis *x = axes + 1; x < axes + 4 && x->size > 1; x++) {
        axis *last = &axes[count - 1];
        if (x->to == last->to * last->size && x->from % last->size == 0 && x->from / last->size == last->from &&
            (double)(last->size * x->size * bytes) <= LONGEST_LINE)
            last->size *= x->size;
        else
            axes[count++] = *x;
    }
    return count;
}

void wm_add_copy(const wm_array *from, const wm_view *to, i64 pitch, wm_repack_params *p) {
    const wm_view *v = &from->view;
    const i32 *sizes = from->sizes, bytes = p->element_bytes = wm_type_bytes(v->type);
    axis axes[] = {{sizes[3], v->col_stride, to->col_stride},
                   {sizes[2], v->row_stride, to->row_stride},
                   {sizes[1], v->scan_stride, to->scan_stride},
                   {sizes[0], v->group_stride, to->group_stride}};
    const i32 count = sort_and_join(axes, bytes, pitch);
    wm_copy *c = &p->copies[p->count++];
    *c = (wm_copy){v->data, .to = to->data, .step = (axes->size > 1 ? axes->from : 1) * bytes,
                   .line_bytes = (i32)axes->size * bytes,
                   .padded_bytes = pitch ? (i32)(axes->size + pitch - sizes[3]) * bytes : 0};
    /* Shorter or fewer lines would fill too little of a job that transposes. */
    for (i32 i = 1; i < wm_min(count, 4) && c->step != bytes && c->line_bytes > UNIT_BYTES && !c->transposes; i++)
        if ((c->transposes = axes[i].from == 1 && axes[i].size >= 16))
            swap(&axes[1], &axes[i]);
    i64 span = (axes->size - 1) * c->step + bytes, starts = (i64)(uintptr_t)to->data, lines = 1;
    for (i32 i = 1; i < 4; i++) {
        const axis x = i < count ? axes[i] : (axis){1, 0, 0};
        c->axes[i - 1] = (wm_copy_axis){wm_divisor_of((u32)x.size), x.from * bytes, x.to * bytes};
        span += (x.size - 1) * x.from * bytes;
        starts |= x.to * bytes;
        lines *= x.size;
    }
    c->from_end = (const char *)((uintptr_t)v->data + (uintptr_t)span); // NOLINT(performance-no-int-to-ptr)
    const i32 across = (i32)c->axes->size.value, slack = starts % UNIT_BYTES ? UNIT_BYTES - bytes : 0;
    c->pieces =
        wm_divisor_of((u32)(c->transposes ? wm_ceil_div(c->line_bytes, LINE_BYTES)
                                          : wm_ceil_div(wm_max(c->padded_bytes, c->line_bytes + slack), UNIT_BYTES)));
    c->bands = wm_divisor_of((u32)wm_ceil_div(across, TURNED_LINES));
    c->units = (u32)lines * c->pieces.value;
    c->jobs = c->transposes ? c->units / (u32)across * c->bands.value : (u32)wm_ceil_div((i32)c->units, REPACK_UNITS);
    p->jobs += c->jobs;
}

wm_spec wm_repack_spec(i32 element_bytes) { return WM_KERNEL(wm_repack_family, repack_spec, element_bytes); }

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    (void)device;
    const wm_repack_params *p = params;
    plan->spec = wm_repack_spec(p->element_bytes);
    wm_give_workers(p->jobs, 1, INT32_MAX, plan);
    return WM_OK;
}

static wm_status run_on_cpu(const void *params, int thread_budget) {
    (void)thread_budget;
    const wm_repack_params *p = params;
    for (const wm_copy *c = p->copies; c < p->copies + p->count; c++)
        for (i32 number = 0; number < (i32)(c->units / c->pieces.value); number++) {
            const wm_digits at = wm_split(number, c->axes->size);
            const wm_line line = wm_line_at(c, at.rest, at.quotient);
            memset(line.to, 0, (size_t)c->padded_bytes);
            for (i64 i = 0; i * p->element_bytes < c->line_bytes; i++)
                memcpy(line.to + i * p->element_bytes, line.from + i * c->step, (size_t)p->element_bytes);
        }
    return WM_OK;
}

const wm_family wm_repack_family = {"repack",
                                    {WM_SPEC_TYPE(repack_spec), NULL},
                                    .source.file = "gemm/repack.cu",
                                    .lay_out = lay_out,
                                    .run_on_cpu = run_on_cpu};
