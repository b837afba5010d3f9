/* A layer's second GEMM and its combine, for a short K. Each sheet is added up while it is still in L2, and then
 * dropped from there, so that it never reaches memory. The bits are those of the tall or the broad kernel and
 * combine.cu.
 *
 * Both kinds of job go through one ring. A stage has a strip of a range and of its weights, with their scales and slots
 * at its side; or some tokens' results, with their routing weights there.
 *
 * Results are stored as they lie in registers: in each 64 bytes of a sheet, the 4 x 4 words are transposed. */
#include "moe/combining_jobs.h"
#include "ptx/cache.h"
#include "ptx/shared_memory.h"
#include "ptx/wgmma.h"

enum {
    TILE_N = SPEC.tile_n,
    IS_SCALED = wm_is_fp8(SPEC.type),
    STRIP_DEPTH = LINE_BYTES / wm_type_bytes(SPEC.type),
    CONSUMERS = CONSUMER_WARPS / 4,
    PIECE_COLS = SCALE_BLOCK,
    PIECES = TILE_N / PIECE_COLS,
    SUMS = PIECE_COLS / 2,
    SLOT_BYTES = 2 * TILE_N,
    SLOT_UNITS = SLOT_BYTES / 16,
    B_SCALES_AT = 1008,
    SLOTS_AT = 1024,
    B_AT = STAGE_SIDE_BYTES + RANGE_ROWS * LINE_BYTES,
};

WM_INLINE char *slot_in(const wm_combining_params *p, job j, u32 slot) {
    return p->own.buffers + j.buffer * p->sheet_bytes + (u64)slot * SLOT_BYTES;
}

/* ---- The loader, which is one thread ---- */

/* Whole units of 16 bytes, so word `first` lands first % 4 words on. Returns their bytes. */
WM_INLINE u32 load_list(u32 to, ring r, const void *list, u32 first, u32 count) {
    const u32 bytes = (first % 4 + count + 3) / 4 * 16;
    bulk_load(to, full_barrier(r), (const uint4 *)list + first / 4, bytes);
    return bytes;
}

WM_INLINE u32 load_scales(const wm_combining_params *p, job j, ring r, i32 strip) {
    WM_UNROLL
    for (i32 i = 0; i < PIECES; i++)
        word_load_if(true, stage_at(r) + B_SCALES_AT + i * 4,
                     (const float *)p->b_scale.data + wm_offset(&p->b_scale, j.expert, j.sheet * PIECES + i, strip));
    word_loads_hold_if(true, full_barrier(r));
    return load_list(stage_at(r), r, (const float *)p->a_scale.data + strip * p->a_scale.col_stride, j.first, j.count);
}

/* Bytes may land before they are expected. The phase stays open, as its arrival is still due. */
WM_INLINE void load_strips(const wm_combining_params *p, job j, ring *r) {
    const i32 rows = wm_round_up(j.count, RANGE_BOX_ROWS);
    WM_ROLLED
    for (i32 strip = 0; strip < p->strips; strip++, *r = next_stage(p->stages, *r)) {
        const u32 full = full_barrier(*r);
        barrier_wait(empty_barrier(*r), r->parity ^ 1);
        tma_load(stage_at(*r) + B_AT, full, &p->b_map, j.expert, j.sheet * TILE_N, strip * STRIP_DEPTH, true);
        WM_ROLLED
        for (i32 row = 0; row < rows; row += RANGE_BOX_ROWS)
            tma_load(stage_at(*r) + STAGE_SIDE_BYTES + row * LINE_BYTES, full, &p->a_map, 0, j.first + row,
                     strip * STRIP_DEPTH, false);
        u32 bytes = (rows + TILE_N) * LINE_BYTES + (IS_SCALED ? load_scales(p, j, *r, strip) : 0);
        if (strip == p->strips - 1) { /* Nothing is stored before this stage is full. */
            bytes += load_list(stage_at(*r) + SLOTS_AT, *r, p->own.lists.slot_of_row, j.first, j.count);
            wait_for_sheet(ADDS, j.sheet - p->buffers);
        }
        barrier_expect(full, bytes);
    }
}

WM_INLINE void load_results(const wm_combining_params *p, job j, ring *r) {
    const u32 first = j.first * p->own.top_k, slots = j.count * p->own.top_k, full = full_barrier(*r);
    wait_for_sheet(MULTIPLIES, j.sheet);
    barrier_wait(empty_barrier(*r), r->parity ^ 1);
    bulk_load_last_time(stage_at(*r) + STAGE_SIDE_BYTES, full, slot_in(p, j, first), slots * SLOT_BYTES);
    barrier_expect(full, slots * SLOT_BYTES + load_list(stage_at(*r), *r, p->own.lists.weights, first, slots));
    *r = next_stage(p->stages, *r);
}

WM_INLINE void load(const wm_combining_params *p) {
    ring r = {};
    for (u32 turn = 0;; turn++) {
        const job j = *get_job(turn);
        barrier_arrive_if(address_of(&CONTROL->taken), true);
        if (j.kind == NO_JOB)
            break;
        j.kind == ADDS ? load_results(p, j, &r) : load_strips(p, j, &r);
    }
    word_loads_finish();
}

/* ---- Consumers that multiply ---- */

/* A warp's 16 rows of one slab. */
typedef struct {
    job j;
    i32 top;
    u32 slots[2]; /* of a lane's two rows */
} share;

WM_INLINE u32 word_of_row(const share *s, u32 list, i32 which) {
    return shared_load(list + ((s->j.first & 3) + s->top + lane_index() / 4 + which * 8) * 4);
}

WM_INLINE void start_piece(const share *s, ring r, i32 piece, float *d, bool add) {
    wgmma_start(d, wgmma_address(stage_at(r) + STAGE_SIDE_BYTES + (u32)s->top / SLAB_ROWS * SLAB_ROWS * LINE_BYTES),
                wgmma_address(stage_at(r) + B_AT + piece * PIECE_COLS * LINE_BYTES), add);
}

/* Only the last strip has them. */
WM_INLINE void read_slots(share *s, ring r) {
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        s->slots[i] = word_of_row(s, stage_at(r) + SLOTS_AT, i);
    shared_fence_for_async(); /* They are used only after the stage is released. */
}

WM_INLINE uint4 narrow_unit(const float *v) {
    return make_uint4(wm_to_16_bits(v[0], v[1], TYPE_BF16), wm_to_16_bits(v[4], v[5], TYPE_BF16),
                      wm_to_16_bits(v[8], v[9], TYPE_BF16), wm_to_16_bits(v[12], v[13], TYPE_BF16));
}

/* The lanes of two neighbouring rows trade halves, so that each store fills whole lines. */
WM_INLINE void store_piece(const wm_combining_params *p, const share *s, i32 piece, const float *sums) {
    const i32 lane = lane_index();
    if (s->top >= s->j.count)
        return;
    WM_UNROLL
    for (i32 which = 0; which < 2; which++) {
        const bool is_odd = lane & 4;
        const i32 left = s->j.count - (s->top + lane / 8 * 2 + which * 8);
        char *to[2];
        WM_UNROLL
        for (i32 i = 0; i < 2; i++)
            to[i] = slot_in(p, s->j, __shfl_sync(~0U, s->slots[which], lane / 8 * 8 + i * 4)) + piece * PIECE_COLS * 2 +
                    lane % 8 * 16;
        WM_UNROLL
        for (i32 line = 0; line < 2; line++) {
            const uint4 low = narrow_unit(sums + line * 32 + which * 2),
                        high = narrow_unit(sums + line * 32 + 16 + which * 2);
            uint4 v = is_odd ? low : high;
            v = make_uint4(__shfl_xor_sync(~0U, v.x, 4), __shfl_xor_sync(~0U, v.y, 4), __shfl_xor_sync(~0U, v.z, 4),
                           __shfl_xor_sync(~0U, v.w, 4));
            store_vector_if(left > 0, to[0] + line * LINE_BYTES, is_odd ? v : low, true);
            store_vector_if(left > 1, to[1] + line * LINE_BYTES, is_odd ? high : v, true);
        }
    }
}

/* Registers hold only one piece and its product. The stages stay until a consumer's last piece. */
WM_INLINE void multiply_and_promote(const wm_combining_params *p, share s, i32 piece, bool is_last, ring *r) {
    float sums[SUMS] = {}, product[SUMS];
    i32 strip = 0;
    WM_ROLLED
    do {
        barrier_wait(full_barrier(*r), r->parity);
        start_piece(&s, *r, piece, product, false);
        const float of_cols = wm_float(shared_load(stage_at(*r) + B_SCALES_AT + piece * 4));
        const float scales[] = {wm_float(word_of_row(&s, stage_at(*r), 0)) * of_cols,
                                wm_float(word_of_row(&s, stage_at(*r), 1)) * of_cols};
        read_slots(&s, *r);
        wgmma_finish(product);
        arrive_as_warp(empty_barrier(*r), is_last);
        WM_UNROLL
        for (i32 i = 0; i < SUMS; i++)
            sums[i] = fmaf(product[i], scales[i / 2 % 2], sums[i]);
        *r = next_stage(p->stages, *r);
    } while (++strip < p->strips);
    store_piece(p, &s, piece, sums);
}

WM_INLINE void multiply_in_place(const wm_combining_params *p, share s, ring *r) {
    float sums[PIECES][SUMS];
    i32 strip = 0;
    WM_ROLLED
    do {
        barrier_wait(full_barrier(*r), r->parity);
        WM_UNROLL
        for (i32 i = 0; i < PIECES; i++)
            start_piece(&s, *r, i, sums[i], strip > 0);
        read_slots(&s, *r);
        WM_UNROLL
        for (i32 i = 0; i < PIECES; i++)
            wgmma_finish(sums[i]);
        arrive_as_warp(empty_barrier(*r), true);
        *r = next_stage(p->stages, *r);
    } while (++strip < p->strips);
    WM_UNROLL
    for (i32 i = 0; i < PIECES; i++)
        store_piece(p, &s, i, sums[i]);
}

/* The parts of all jobs are dealt to the consumers in turn. `part` is this one's first, and it returns its first in the
 * next job. One that has none only passes the stages on. */
WM_INLINE i32 multiply(const wm_combining_params *p, job j, i32 warp, i32 part, ring *r) {
    enum { SLAB_PARTS = IS_SCALED ? PIECES : 1 };
    const i32 parts = wm_ceil_div(j.count, SLAB_ROWS) * SLAB_PARTS;
    const ring start = *r;
    WM_ROLLED
    for (i32 strip = 0; part >= parts && strip < p->strips; strip++, *r = next_stage(p->stages, *r)) {
        barrier_wait(full_barrier(*r), r->parity);
        arrive_as_warp(empty_barrier(*r), true);
    }
    WM_ROLLED
    for (; part < parts; part += CONSUMERS) {
        const share s = {j, part / SLAB_PARTS * SLAB_ROWS + warp % 4 * 16};
        *r = start;
        if constexpr (IS_SCALED)
            multiply_and_promote(p, s, part % SLAB_PARTS, part + CONSUMERS >= parts, r);
        else
            multiply_in_place(p, s, r);
    }
    return part - parts;
}

/* ---- Consumers that add ---- */

/* Among four lanes. */
WM_INLINE uint4 transposed(u32 *words) {
    WM_UNROLL
    for (i32 turn = 0; turn < 4; turn++) {
        const i32 gap = 1 + turn / 2, low = turn % 2 * (3 - gap);
        const bool is_high = lane_index() & gap;
        const u32 got = __shfl_xor_sync(~0U, is_high ? words[low] : words[low + gap], gap);
        words[low] = is_high ? got : words[low];
        words[low + gap] = is_high ? words[low + gap] : got;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

/* 16 bytes of each of a token's slots, in the order of its choices. A skipped one holds anything. */
WM_INLINE uint4 add_choices(const wm_combining_params *p, const u32 *weights, const uint4 *values) {
    float sums[8] = {};
#pragma unroll 4
    for (i32 choice = 0; choice < p->own.top_k; choice++) {
        const uint4 v = values[choice * SLOT_UNITS];
        const u32 words[] = {v.x, v.y, v.z, v.w};
        const bool is_skipped = weights[choice] == NO_WEIGHT;
        const float weight = is_skipped ? 0 : wm_float(weights[choice]);
        /* These pick a word's halves, or zeros. */
        const u32 halves[] = {is_skipped ? 0x4444U : 0x1044U, is_skipped ? 0x4444U : 0x3244U};
        WM_UNROLL
        for (i32 i = 0; i < 8; i++)
            sums[i] = fmaf(weight, wm_float(__byte_perm(words[i / 2], 0, halves[i % 2])), sums[i]);
    }
    u32 words[4];
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        words[i] = wm_to_16_bits(sums[2 * i] * p->own.factor, sums[2 * i + 1] * p->own.factor, TYPE_BF16);
    return transposed(words);
}

WM_INLINE void add_tokens(const wm_combining_params *p, job j, i32 warp, ring r) {
    const char *stage = shared_memory + RING_AT + r.stage * STAGE_BYTES;
    const i32 unit = lane_index() % SLOT_UNITS, first = j.first * p->own.top_k;
    barrier_wait(full_barrier(r), r.parity);
    WM_ROLLED
    for (i32 top = warp * 32 / SLOT_UNITS; top < j.count; top += ADDING_THREADS / SLOT_UNITS) {
        const i32 token = top + lane_index() / SLOT_UNITS, slot = wm_min(token, j.count - 1) * p->own.top_k;
        const uint4 sums = add_choices(p, (const u32 *)stage + (first & 3) + slot,
                                       (const uint4 *)(stage + STAGE_SIDE_BYTES) + slot * SLOT_UNITS + unit);
        store_vector_if(token < j.count,
                        (u16 *)p->out.data + (j.first + token) * p->out.row_stride + j.sheet * TILE_N + unit * 8, sums,
                        false);
    }
    arrive_as_warp(empty_barrier(r), true);
    WM_ROLLED /* The report of this job orders these before the buffer's next stores. */
    for (i32 at = (i32)threadIdx.x * LINE_BYTES; at < j.count * p->own.top_k * SLOT_BYTES;
         at += ADDING_THREADS * LINE_BYTES)
        discard_line(slot_in(p, j, first) + at);
}

WM_INLINE void consume(const wm_combining_params *p, i32 warp) {
    ring r = {};
    i32 part = warp / 4;
    for (u32 turn = 0;; turn++) {
        job j = *get_job(turn);
        const i32 kind = uniform(j.kind);
        j.count = uniform(j.count);
        if (kind == ADDS) {
            add_tokens(p, j, warp, r);
            r = next_stage(p->stages, r);
        } else if (kind == MULTIPLIES) {
            part = multiply(p, j, warp, part, &r);
        }
        arrive_as_warp(entry_of(CONTROL->done, turn), true);
        if (kind == NO_JOB)
            return;
    }
}

WM_INLINE void set_up(const wm_combining_params *p) {
    const u32 thread = threadIdx.x;
    if (thread < QUEUED_JOBS) {
        barrier_init(full_barrier({thread}), 1);
        barrier_init(empty_barrier({thread}), CONSUMER_WARPS);
        barrier_init(entry_of(CONTROL->queued, thread), 1);
        barrier_init(entry_of(CONTROL->done, thread), CONSUMER_WARPS);
        barrier_init(entry_of(CONTROL->vacant, thread), 1);
    }
    if (thread == 0) {
        barrier_init(address_of(&CONTROL->taken), 1);
        CONTROL->finished_sheets[MULTIPLIES] = CONTROL->finished_sheets[ADDS] = 0;
        tma_prefetch_map(&p->a_map);
        tma_prefetch_map(&p->b_map);
    }
    barrier_publish();
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (i32 i = (i32)thread; i < wm_min(KEPT_RANGES, p->most_ranges); i += COMBINING_THREADS)
        CONTROL->ranges[i] = p->own.lists.ranges[i];
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(COMBINING_THREADS, 1)
    warpmill_kernel(const __grid_constant__ wm_combining_params p) {
    const i32 warp = uniform((i32)threadIdx.x / 32), helper = warp - CONSUMER_WARPS;
    set_up(&p);
    if (helper < 0) {
        TAKE_REGISTERS(160);
        consume(&p, warp);
    } else {
        GIVE_UP_REGISTERS(32);
        if (helper == 3)
            watch_sheets(&p);
        else if (elect_one())
            helper == 0 ? load(&p) : helper == 1 ? schedule_jobs(&p) : report_jobs(&p);
    }
}
