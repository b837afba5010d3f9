/* The logits of multi-query attention on the CPU. */
#include "shared/mqa.h"
#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"

typedef struct {
    wm_mqa_params params;
    float values[256]; /* of each E4M3 code */
} job;

static float logit_of(const job *j, i32 query, i32 key) {
    const wm_mqa_params *p = &j->params;
    const i32 page = p->pages.type ? wm_page_of(p, query / p->queries, key, &key) : 0;
    if (page < 0) {
        wm_report(p->status, BAD_ID);
        return NAN;
    }
    const u8 *keys = p->keys.data, *queries = p->q.data;
    float sum = 0;
    for (i32 head = 0; head < p->heads; head++) {
        float product = 0;
        for (i32 i = 0; i < p->depth; i++)
            product += j->values[queries[wm_offset(&p->q, query, head, i)]] *
                       j->values[keys[wm_offset(&p->keys, page, key, i)]];
        sum += (product < 0 ? 0 : product) * wm_get(&p->weights, 0, query, head);
    }
    return sum * wm_get(&p->key_scale, 0, page, key);
}

static void find_logits(void *context, int worker, int workers) {
    const job *j = context;
    const wm_mqa_params *p = &j->params;
    for (i32 query = worker; query < p->sequences * p->queries; query += workers) {
        const wm_key_range range = wm_range_of_query(p, p->pages.type, query);
        if (range.is_cut)
            wm_report(p->status, BAD_COUNT);
        for (i32 col = 0; col < p->cols; col++) {
            const bool is_in_range = col >= range.start - range.shift && col < range.end - range.shift;
            if (is_in_range)
                wm_set(&p->logits, 0, query, col, logit_of(j, query, col + range.shift));
            else if (p->fills || range.is_cut)
                wm_set(&p->logits, 0, query, col, range.is_cut ? NAN : -INFINITY);
        }
    }
}

static wm_status check_ranges(const wm_mqa_params *p) {
    for (i32 query = 0; !p->status && query < p->sequences * p->queries; query++) {
        const wm_key_range range = wm_range_of_query(p, p->pages.type, query);
        if (range.is_cut)
            return WM_INVALID("ends[%d] is too large: the columns of logits, or the pages, reach only %d", query,
                              range.shift + wm_min(p->key_count - range.shift, p->cols));
        for (i32 key = 0, place; p->pages.type && key < range.end;
             key += wm_min((i32)p->page_keys.value, range.end - key))
            if (wm_page_of(p, query / p->queries, key, &place) < 0)
                return WM_INVALID("pages[%d, %u] is out of range: it must be from 0 to %d", query / p->queries,
                                  (u32)key / p->page_keys.value, p->page_count - 1);
    }
    return WM_OK;
}

wm_status wm_cpu_mqa_logits(const void *params, int thread_budget) {
    const wm_mqa_params *p = params;
    WM_TRY(check_ranges(p));
    job j = {.params = *p};
    for (u32 code = 0; code < 256; code++)
        j.values[code] = wm_from_fp8(code, TYPE_E4M3);
    const double operations = 8.0 * p->sequences * p->queries * p->cols * p->heads * p->depth;
    wm_run_workers(find_logits, &j, wm_workers_for(operations, thread_budget));
    return WM_OK;
}
