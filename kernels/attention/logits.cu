/* The logits of multi-query attention, for every GPU from Ampere on. Only Hopper multiplies with wgmma.
 *
 * Keys are the rows of each product, and the heads of a few queries its columns, so the sum over heads stays within
 * four lanes. Each consumer has queries of its own and all read the same keys, which spares L2. While one multiplies,
 * the others add. */
#include "attention/loaders.h"
#include "ptx/mma.h"
#ifdef WGMMA
#include "ptx/wgmma.h"
#endif

enum { SUMS = COLS / 2, QUARTERS = SPEC.depth / 32, LOGIT_TYPE = SPEC.logit_type, STORED = (OWN_QUERIES + 1) / 2 };

/* wgmma reads shared memory by another path than the one that cp.async writes it by. */
WM_INLINE void fence_for_products(void) {
#ifdef WGMMA
    shared_fence_for_async();
#endif
}

/* For one slab of keys, of which this warp has 16. */
WM_INLINE void multiply(float *sums, u32 keys, u32 queries) {
#ifdef WGMMA
    wgmma_start_quarters(sums, wgmma_address(keys), wgmma_address(queries), 0, QUARTERS);
    wgmma_finish(sums);
#else
    const i32 lane = lane_index();
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i++)
        sums[i] = 0;
    WM_ROLLED
    for (i32 unit = 0; unit < UNITS; unit += 2) {
        const uint4 a =
            shared_load_matrices(keys + unit_offset(threadIdx.x / 32 % 4 * 16 + lane % 16, unit + lane / 16), false);
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i += 8) {
            const uint4 b = shared_load_matrices(
                queries + unit_offset(lane / 16 * 8 + lane % 8, unit + lane / 8 % 2) + i * 2 * LINE_BYTES, false);
            mma_fp8_or_widened(TYPE_E4M3, TYPE_E4M3, sums + i, {a.x, a.z}, {a.y, a.w}, {b.x, b.y});
            mma_fp8_or_widened(TYPE_E4M3, TYPE_E4M3, sums + i + 4, {a.x, a.z}, {a.y, a.w}, {b.z, b.w});
        }
    }
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i++)
        sums[i] *= (float)wm_widened_divisor(TYPE_E4M3, TYPE_E4M3);
#endif
}

/* A lane ends with one of its two keys, and with every other query. */
typedef struct {
    float weights[SUMS / 2];
    char *rows[STORED]; /* where key 0's logit would be */
    i32 starts[STORED], counts[STORED];
} own_queries;

WM_INLINE own_queries read_queries(const wm_mqa_params *p, i32 first, i32 count) {
    own_queries own;
    const i32 lane = lane_index();
    WM_UNROLL
    for (i32 query = 0; query < OWN_QUERIES; query++) {
        enum { BYTES = wm_type_bytes(SPEC.weight_type) };
        const i32 heads = query < count ? p->heads - lane % 4 * 2 : 0;
        const char *from =
            (const char *)p->weights.data + wm_offset(&p->weights, 0, first + query, lane % 4 * 2) * BYTES;
        WM_UNROLL
        for (i32 i = 0; i < HEADS / 4; i++) {
            own.weights[query * HEADS / 4 + i] = i / 2 * 8 + i % 2 < heads ? wm_load(from, 0, SPEC.weight_type) : 0;
            from += p->weights.col_stride * (i % 2 ? 7 * BYTES : BYTES);
        }
    }
    WM_UNROLL
    for (i32 i = 0; i < STORED; i++) {
        const i32 query = 2 * i + lane / 2 % 2;
        const wm_key_range range = query < count ? wm_range_of_query(p, IS_PAGED, first + query) : wm_key_range{};
        own.rows[i] =
            (char *)p->logits.data + wm_offset(&p->logits, 0, first + query, -range.shift) * wm_type_bytes(LOGIT_TYPE);
        own.starts[i] = range.start;
        own.counts[i] = range.end - range.start;
    }
    return own;
}

/* Each lane keeps one of two values, and gets the sum of that one over both lanes. */
WM_INLINE float add_across(float first, float second, i32 gap) {
    const bool is_later = lane_index() & gap;
    return (is_later ? second : first) + __shfl_xor_sync(~0U, is_later ? first : second, gap);
}

/* Exact, and it keeps a NaN. An addition issues at twice the rate of a maximum. */
WM_INLINE float twice_relu(float x) { return __fadd_rn(x, fabsf(x)); }

WM_INLINE void store_logits(const own_queries *own, const float *sums, i32 key, float scale) {
    float totals[2 * STORED] = {};
    WM_UNROLL
    for (i32 query = 0; query < OWN_QUERIES; query++) {
        float parts[4] = {};
        WM_UNROLL
        for (i32 i = 0; i < HEADS / 2; i++)
            parts[i % 4] = fmaf(twice_relu(sums[query * HEADS / 2 + i]),
                                own->weights[query * HEADS / 4 + i / 4 * 2 + i % 2], parts[i % 4]);
        totals[query] = add_across(parts[0] + parts[1], parts[2] + parts[3], 1);
    }
    WM_UNROLL
    for (i32 i = 0; i < STORED; i++) {
        const float logit = add_across(totals[2 * i], totals[2 * i + 1], 2) * 0.5F * scale;
        store_if((u32)(key - own->starts[i]) < (u32)own->counts[i], own->rows[i] + (i64)key * wm_type_bytes(LOGIT_TYPE),
                 LOGIT_TYPE, logit);
    }
}

WM_INLINE void consume(const wm_mqa_params *p, ring r, share s, i32 consumer) {
    const u32 queries = r.memory + wm_mqa_queries_at(p->stages) + consumer * FRAME.q_bytes;
    const i32 lane = lane_index(), own_key = (i32)threadIdx.x / 32 % 4 * 16 + lane / 4 + lane % 2 * 8;
    float sums[SUMS] = {};
    for (team t; next_team(p, &s, &t);) {
        const i32 first = t.query + consumer * OWN_QUERIES, count = wm_min(OWN_QUERIES, t.query + t.queries - first);
        if (FRAME.consumers > 1 && uniform(count) <= 0) {
            r = ring_skip(p, r, t.end_strip - t.first_strip);
            continue;
        }
        named_barrier_sync(1 + consumer, 128); /* The last team's queries have been read. */
        load_queries(p, queries, first, count);
        const own_queries own = read_queries(p, first, count);
        word_loads_finish();
        fence_for_products();
        named_barrier_sync(1 + consumer, 128);
        WM_ROLLED
        for (i32 strip = t.first_strip; strip < t.end_strip; strip++, r = ring_next(p, r)) {
            barrier_wait(ring_full(r), r.parity);
            if (!USES_TMA)
                fence_for_products();
            WM_UNROLL
            for (i32 key = 0; key < MQA_STRIP_KEYS; key += SLAB_ROWS) {
                const float scale = wm_float(shared_load(ring_scales(r) + (key + own_key) * 4));
                multiply(sums, ring_keys(p, r) + key * LINE_BYTES, queries);
                if (key + SLAB_ROWS == MQA_STRIP_KEYS)
                    arrive_as_warp(ring_empty(r), true);
                store_logits(&own, sums, strip * MQA_STRIP_KEYS + key + own_key, scale);
            }
        }
    }
}

WM_INLINE void fill_columns(char *row, i32 first, i32 end, float value) {
    enum { BYTES = wm_type_bytes(LOGIT_TYPE), RUN = 16 / BYTES };
    const u32 word = BYTES == 4 ? wm_bits(value) : wm_to_16_bits(value, value, LOGIT_TYPE);
    const i32 lane = lane_index(), lead = wm_min(end - first, (i32)(-(u64)(row + (i64)first * BYTES) % 16 / BYTES));
    const i32 runs = (end - first - lead) / RUN, tail = first + lead + runs * RUN + lane;
    store_if(lane < lead, row + (i64)(first + lane) * BYTES, LOGIT_TYPE, value);
    store_if(tail < end, row + (i64)tail * BYTES, LOGIT_TYPE, value);
    uint4 *to = (uint4 *)(row + (i64)(first + lead) * BYTES);
#pragma unroll 4
    for (i32 i = lane; i < runs; i += 32)
        to[i] = make_uint4(word, word, word, word);
}

/* One warp reports bad ranges, and writes what lies outside each query's. An engine's rows are as long as its longest
 * context, so where they are few, several blocks take a piece of each. */
WM_INLINE void tidy_rows(const wm_mqa_params *p) {
    const i32 rows = p->sequences * p->queries, pieces = wm_max(1, (i32)gridDim.x / wm_max(1, rows));
    const i32 width = wm_round_up(wm_ceil_div(p->cols, pieces), MQA_STRIP_KEYS);
    const i32 left = (i32)min((u32)p->cols, blockIdx.x % pieces * width), right = left + wm_min(width, p->cols - left);
    for (i32 query = (i32)blockIdx.x / pieces; query < rows; query += (i32)gridDim.x) {
        const wm_key_range range = wm_range_of_query(p, IS_PAGED, query);
        char *row = (char *)p->logits.data + wm_offset(&p->logits, 0, query, 0) * wm_type_bytes(LOGIT_TYPE);
        if (range.is_cut)
            wm_report(p->status, BAD_COUNT);
        if (p->fills || range.is_cut) {
            const float value = wm_float(range.is_cut ? 0x7FC00000 : 0xFF800000); /* NaN, or minus infinity */
            fill_columns(row, left, wm_max(left, wm_min(right, range.start - range.shift)), value);
            fill_columns(row, wm_max(left, wm_min(right, range.end - range.shift)), right, value);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, FRAME.resident)
    warpmill_kernel(const __grid_constant__ wm_mqa_argument x) {
    const wm_mqa_params &p = x.mqa;
    extern __shared__ __align__(1024) char shared_memory[];
    const ring r = {(u32)__cvta_generic_to_shared(shared_memory), 0, 0};
    const i32 warp = uniform((i32)threadIdx.x / 32);
    if (threadIdx.x < 2 * MQA_MOST_STAGES)
        barrier_init(r.memory + threadIdx.x * 8, threadIdx.x < MQA_MOST_STAGES ? 1 : CONSUMER_WARPS);
    if constexpr (USES_TMA) {
        if (warp == 0)
            barrier_publish();
        if (warp == CONSUMER_WARPS && p.key_count && elect_one())
            tma_prefetch_map(&x.key_map);
    }
    if (IS_PAGED) {
        if (warp == CONSUMER_WARPS + 1)
            prefetch_pages(&p);
        if (threadIdx.x == 32)
            touch_tensors(&p);
        __syncthreads(); /* The barriers are ready. Without pages, find_share sees to that. */
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    share s = {};
    if (!IS_PAGED || team_count(&p) > 32)
        s = find_share(&p, shared_memory + SHARE_AT);
    else if (warp <= CONSUMER_WARPS)
        s = find_share_of_few(&p);
    if (warp < CONSUMER_WARPS) {
        if constexpr (FRAME.is_wide)
            TAKE_REGISTERS((i32)MQA_CONSUMER_REGISTERS);
        consume(&p, r, s, warp / 4);
    } else {
        if constexpr (FRAME.is_wide)
            GIVE_UP_REGISTERS((i32)MQA_LOADER_REGISTERS);
        if (warp == CONSUMER_WARPS)
            load_keys(&x, r, s);
        else if (warp == CONSUMER_WARPS + 1)
            tidy_rows(&p);
    }
}
