/* The logits of multi-query attention. */
#include "shared/mqa.h"
#include "base/error.h"
#include "cpu/cpu.h"
#include "driver/driver.h"
#include "families/table.h"

WM_CONFIG(mqa_config, stages);

static wm_status check_for_gpu(const wm_mqa_params *p) {
    if (p->heads > MQA_MOST_HEADS || p->depth > LINE_BYTES || p->depth % 16)
        return WM_FAIL(WM_UNSUPPORTED, "q has %d heads of %d: a GPU takes up to 128, of a multiple of 16 up to 128",
                       p->heads, p->depth);
    if (p->pages.type && p->key_count && p->page_keys.value % MQA_PAGE_UNIT)
        return WM_FAIL(WM_UNSUPPORTED, "keys has pages of %u: a GPU needs a multiple of 16", p->page_keys.value);
    if (!p->q.is_vector || (p->key_count && !p->keys.is_vector))
        return WM_FAIL(WM_UNSUPPORTED,
                       "%s has odd strides: a GPU needs stride 1 along D, and the address and other strides in "
                       "multiples of 16 bytes",
                       p->q.is_vector ? "keys" : "q");
    if (p->cols > 1 && p->logits.col_stride != 1)
        return WM_FAIL(WM_UNSUPPORTED, "logits has stride %lld along its columns: a GPU needs 1", p->logits.col_stride);
    return WM_OK;
}

/* From nominal rates. Nothing is chosen by it. */
static void cost(const wm_mqa_params *p, const wm_device *device, wm_plan *plan) {
    const double keys = (double)p->sequences * p->key_count * p->depth;
    const double sm_ns = keys * p->queries * p->heads / 4000 / device->sms, memory_ns = keys / device->memory_gb_per_s;
    plan->estimated_us = 3 + fmax(sm_ns, memory_ns) / 1e3;
    plan->reason = memory_ns > sm_ns ? "bound by memory, at nominal rates" : "bound by the SMs, at nominal rates";
}

/* A map cannot repeat a key or a page. */
static bool keys_fit_tma(const wm_mqa_params *p) {
    const i32 keys = p->pages.type ? (i32)p->page_keys.value : p->key_count;
    return p->depth && (p->page_count || !p->pages.type) && (keys <= 1 || p->keys.row_stride) &&
           (p->page_count <= 1 || p->keys.group_stride) && (p->keys.row_stride | p->keys.group_stride) >> 40 == 0;
}

static wm_mqa_spec spec_of(const wm_mqa_params *p, bool has_wgmma) {
    enum { MOST_OWN_QUERIES = 4, MOST_CONSUMERS = 3 };
    /* mma needs more registers than wgmma, so it takes half as many columns, or else has the SM to itself. */
    const i32 heads = wm_power_of_two_for(p->heads, 16), cols = MQA_MOST_HEADS >> !has_wgmma;
    const i32 most_own = wm_min(MOST_OWN_QUERIES, wm_max(1, cols / heads));
    wm_mqa_spec s = {most_own,
                     heads,
                     wm_power_of_two_for(p->depth, 32),
                     .is_paged = p->pages.type != TYPE_NONE,
                     has_wgmma,
                     p->logits.type,
                     p->weights.type,
                     has_wgmma && keys_fit_tma(p)};
    s.consumers = has_wgmma ? MOST_CONSUMERS : heads > cols ? 1 : 2;
    /* Without pages, the kernel does not depend on the number of queries. */
    if (s.is_paged) {
        s.queries = wm_power_of_two_for(wm_min(p->queries, most_own), 1);
        /* Beside three consumers, the loaders of pages would spill. */
        s.consumers = wm_min(wm_max(1, wm_ceil_div(p->queries, s.queries)), wm_min(2, s.consumers));
    } else if (s.uses_tma && heads * MOST_OWN_QUERIES >= MQA_WIDE_COLS) {
        /* On an H100 that is 6 to 9% faster than three consumers of half the width. */
        s.queries = MQA_WIDE_COLS / heads;
        s.consumers = 2;
    }
    return s;
}

static wm_status lay_out(const void *params, const wm_device *device, wm_plan *plan) {
    const wm_mqa_params *p = params;
    WM_TRY(check_for_gpu(p));
    const wm_mqa_spec spec = spec_of(p, device->arch == 90);
    const wm_mqa_frame frame = wm_mqa_frame_of(spec);
    plan->spec = wm_spec_from(&wm_mqa_family, &spec, sizeof spec);
    /* Where several blocks of an SM load by TMA, a longer ring was up to 5% slower on an H100. */
    const i32 most_stages = spec.uses_tma && frame.resident > 1 ? 3 : MQA_MOST_STAGES;
    mqa_config *c = (mqa_config *)&plan->config;
    for (i32 resident = frame.resident; resident >= 1 && c->stages < 3; resident--) {
        const i32 room = wm_room_bytes(device, resident);
        for (c->stages = most_stages;; c->stages--) {
            plan->shared_bytes = wm_mqa_ring_at(frame, c->stages) + c->stages * MQA_STAGE_BYTES;
            if (plan->shared_bytes <= room)
                break;
        }
        plan->workers = resident * device->sms;
    }
    plan->threads = frame.threads;
    cost(p, device, plan);
    return WM_OK;
}

static wm_status bind(const wm_step *step, const wm_plan *plan, i32 launch, void *argument) {
    (void)launch;
    wm_mqa_argument *bound = argument;
    wm_mqa_params *p = __builtin_memcpy(&bound->mqa, &step->params, sizeof *p);
    const wm_mqa_spec *spec = (const wm_mqa_spec *)plan->spec.values;
    const i32 page_keys = (i32)p->page_keys.value;
    p->stages = ((const mqa_config *)&plan->config)->stages;
    p->teams = wm_divisor_of((u32)wm_ceil_div(wm_max(1, p->queries), spec->queries * spec->consumers));
    p->box_keys = spec->is_paged ? wm_min(MQA_STRIP_KEYS, page_keys & -page_keys) : MQA_STRIP_KEYS;
    /* Keys that are read once leave L2 first, which is up to 10% faster on an H100. */
    p->evicts = spec->is_paged && p->queries <= spec->queries * spec->consumers;
    if (!spec->uses_tma || !p->key_count)
        return WM_OK;
    const wm_map_shape shape = {
        wm_max(1, p->page_count), spec->is_paged ? page_keys : p->key_count, p->depth, p->box_keys, LINE_BYTES,
        .swizzles = true};
    return wm_driver_map(&p->keys, shape, &bound->key_map);
}

static void vary_source(const void *values, wm_source *source) {
    const wm_mqa_spec *spec = values;
    *source = (wm_source){
        "attention/logits.cu", .wgmma = {spec->uses_wgmma * spec->queries * spec->heads, TYPE_E4M3, TYPE_E4M3, 0, 0, 0},
        .has_dynamic_memory = true, .registers = wm_mqa_frame_of(*spec).is_wide * MQA_ENTRY_REGISTERS};
}

const wm_family wm_mqa_family = {"mqa",
                                 {WM_SPEC_TYPE(wm_mqa_spec), "shared/mqa.h"},
                                 .vary_source = vary_source,
                                 .bind = bind,
                                 .lay_out = lay_out,
                                 .run_on_cpu = wm_cpu_mqa_logits};
