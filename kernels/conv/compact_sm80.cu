/* fprop and dgrad whose filters fit in shared memory whole. With so few channels TMA's lines would be mostly empty.
 *
 * Each warp takes tiles of its own, and loads their pixels straight into registers: L1 serves the windows' repeats. The
 * order of K does not matter as long as both operands agree, so a lane takes one run of each strip. */
#include "parts/bands.h"
#include "ptx/control.h"
#include "ptx/copy.h"
#include "ptx/mma.h"
#include "ptx/shared_memory.h"
#include "shared/compact_frame.h"

enum { ROWS = SPEC.tile_m / 8, BLOCKS = SPEC.tile_n / 8 };
enum { AHEAD = (SPEC.a_by_threads ? 4 : 8) / ROWS }; /* strips that are in flight */
/* The columns of a band's blocks are shuffled as in expand_sm80.cu, to give each lane neighbours. */
enum { BAND_BLOCKS = wm_min(BLOCKS, 4), BANDS = BLOCKS / BAND_BLOCKS, RUN = 2 * BAND_BLOCKS };

/* A block's share of one phase. */
typedef struct {
    const wm_compact_params *all;
    u32 memory;
    i32 group, strips, end; /* which is past the share's last tile */
} job;

/* The last warps do it, as they may have no tile to find meanwhile. */
WM_INLINE void list_runs(const wm_gemm_params *p, const job *j) {
    const wm_conv *c = &p->conv.shape;
    const wm_window *w = &j->all->phases[j->group].window;
    WM_ROLLED
    for (i32 run = (i32)(blockDim.x - 1 - threadIdx.x); run < j->strips * STRIP_RUNS; run += (i32)blockDim.x) {
        const wm_digits digits = wm_split(run, j->all->runs);
        const i32 tap = digits.quotient, channel = digits.rest * 8;
        const wm_spot a = wm_depth_spot(&p->conv, PASS, w, &p->a, true, tap * c->pitch + channel),
                      b = wm_depth_spot(&p->conv, PASS, w, &p->b, false, tap * c->pitch + channel);
        const i32 channels = b.down == NOWHERE ? 0 : wm_tap_channels(c) - channel;
        shared_store_4(j->memory + run * 32, make_uint4(a.offset * 2, a.offset >> 31, a.down, a.across));
        shared_store_4(j->memory + run * 32 + 16, make_uint4(b.offset * 2, b.offset >> 31, channels, 0));
    }
}

WM_INLINE uint4 run_of_lane(const job *j, i32 strip, bool of_a) {
    return shared_load_4(j->memory + (strip * STRIP_RUNS + lane_index() % 4) * 32 + !of_a * 16);
}

WM_INLINE i64 bytes_to(uint4 run) { return (i64)((u64)run.y << 32 | run.x); }

/* Those of a run that lie so far apart. The rest are zero. */
WM_INLINE void load_items(const char *from, i64 apart_bytes, i32 count, u32 *items) {
    WM_UNROLL
    for (i32 k = 0; k < 8; k++, from += apart_bytes)
        items[k] = global_load_half_or_zero(k < count, from);
}

WM_INLINE uint4 run_of_items(const u32 *items) {
    return make_uint4(items[0] | items[1] << 16, items[2] | items[3] << 16, items[4] | items[5] << 16,
                      items[6] | items[7] << 16);
}

/* A tile's fragments lie together, a strip after another. */
WM_INLINE void load_filters(const wm_gemm_params *p, const job *j) {
    enum { AT_ONCE = SPEC.b_by_threads ? 3 : 1 };
    const i64 col_bytes = 2 * (PASS == PASS_FPROP ? p->b.group_stride : p->b.col_stride),
              k_bytes = 2 * (PASS == PASS_FPROP ? p->b.col_stride : p->b.group_stride);
    const u32 count = j->all->across.value * j->strips * BLOCKS, warps = blockDim.x / 32, place = (u32)lane_index() / 4;
    const u32 to = j->memory + wm_fragments_at(j->strips) + lane_index() * 16;
    WM_ROLLED
    for (u32 first = threadIdx.x / 32; first < count; first += AT_ONCE * warps) {
        u32 items[AT_ONCE][8];
        WM_UNROLL
        for (u32 i = 0, number = first; i < AT_ONCE; i++, number += warps) {
            const u32 block = number % BLOCKS, tile = wm_divide(number / BLOCKS, j->all->phases[j->group].by_strips);
            const u32 col = tile * SPEC.tile_n + block / 4 * 32 + place / 2 * RUN + block % 4 * 2 + place % 2;
            const uint4 run = run_of_lane(j, (i32)(number / BLOCKS - tile * j->strips), false);
            const i32 channels = (i32)col < p->schedule.n ? (i32)run.z : 0;
            const char *from = (const char *)p->b.data + bytes_to(run) + col * col_bytes;
            if (SPEC.b_by_threads)
                load_items(from, k_bytes, channels, items[i]);
            else
                vector_load_or_zero(to + number * FRAGMENT_BYTES, from, channels > 0);
        }
        WM_UNROLL
        for (u32 i = 0, number = first; SPEC.b_by_threads && i < AT_ONCE; i++, number += warps)
            if (number < count)
                shared_store_4(to + number * FRAGMENT_BYTES, run_of_items(items[i]));
    }
}

typedef struct {
    i32 row, across;    /* the one that the lane finds for the warp; the tile's place in its row of tiles */
    wm_spot rows[ROWS]; /* their offsets are addresses */
    uint4 runs[AHEAD][ROWS];
} tile_in_flight;

WM_INLINE void load_strip(const wm_gemm_params *p, const job *j, i32 strip, const wm_spot *rows, uint4 *runs) {
    const uint4 run = run_of_lane(j, strip, true);
    WM_UNROLL
    for (i32 i = 0; i < ROWS; i++) {
        const char *from = (const char *)(rows[i].offset + bytes_to(run)); // NOLINT(performance-no-int-to-ptr)
        const bool is_inside = wm_is_inside(&p->conv.shape, PASS, true, rows[i], {0, (i32)run.z, (i32)run.w});
        if constexpr (SPEC.a_by_threads) {
            u32 items[8];
            load_items(from, 2 * p->a.col_stride, is_inside ? (i32)run_of_lane(j, strip, false).z : 0, items);
            runs[i] = run_of_items(items);
        } else {
            runs[i] = global_load_4_or_zero(is_inside, from, false);
        }
    }
}

/* What a lane has found for a row of the tile. */
WM_INLINE i32 of_row(i32 own, i32 row) { return __shfl_sync(~0U, own, row); }
WM_INLINE i64 wide_of_row(i64 own, i32 row) {
    return (i64)of_row((i32)(own >> 32), row) << 32 | (u32)of_row((i32)own, row);
}

WM_INLINE void find_tile(const wm_gemm_params *p, const job *j, i32 number, tile_in_flight *t) {
    const wm_digits digits = wm_split(number, j->all->across);
    t->row = digits.quotient * SPEC.tile_m + lane_index();
    t->across = digits.rest;
    const wm_spot own = wm_pixel_spot(&p->conv, &p->a, PASS == PASS_FPROP, t->row);
    WM_UNROLL
    for (i32 i = 0, row = lane_index() / 4; i < ROWS; i++, row += 8)
        t->rows[i] = {wide_of_row((i64)p->a.data + own.offset * 2, row), of_row(own.down, row),
                      of_row(own.across, row)};
}

WM_INLINE void start_tile(const wm_gemm_params *p, const job *j, tile_in_flight *t) {
    WM_UNROLL
    for (i32 strip = 0; strip < AHEAD; strip++)
        if (strip < j->strips)
            load_strip(p, j, strip, t->rows, t->runs[strip]);
}

typedef struct {
    float at[ROWS / 2][BLOCKS][4];
} warp_sums;

/* Two rows' words must be interleaved for mma, so each four serve a whole band. */
WM_INLINE void multiply_strip(u32 fragments, const uint4 *a, warp_sums *sums) {
    WM_UNROLL
    for (i32 first = 0; first < BLOCKS; first += BAND_BLOCKS) {
        uint4 b[BAND_BLOCKS];
        WM_UNROLL
        for (i32 j = 0; j < BAND_BLOCKS; j++)
            b[j] = shared_load_4(fragments + (first + j) * FRAGMENT_BYTES);
        WM_UNROLL
        for (i32 i = 0; i < ROWS; i += 2) {
            WM_UNROLL
            for (i32 j = 0; j < BAND_BLOCKS; j++)
                mma(SPEC.b_type, sums->at[i / 2][first + j], {a[i].x, a[i].y}, {a[i + 1].x, a[i + 1].y},
                    {b[j].x, b[j].y});
            WM_UNROLL
            for (i32 j = 0; j < BAND_BLOCKS; j++)
                mma(SPEC.b_type, sums->at[i / 2][first + j], {a[i].z, a[i].w}, {a[i + 1].z, a[i + 1].w},
                    {b[j].z, b[j].w});
        }
    }
}

WM_INLINE void multiply_tile(const wm_gemm_params *p, const job *j, tile_in_flight *t, warp_sums *sums) {
    const u32 fragments =
        j->memory + wm_fragments_at(j->strips) + t->across * j->strips * BLOCKS * FRAGMENT_BYTES + lane_index() * 16;
    WM_ROLLED
    for (i32 first = 0; first < j->strips; first += AHEAD) {
        WM_UNROLL
        for (i32 i = 0, strip = first; i < AHEAD; i++, strip++) {
            if (strip < j->strips)
                multiply_strip(fragments + strip * BLOCKS * FRAGMENT_BYTES, t->runs[i], sums);
            if (strip + AHEAD < j->strips)
                load_strip(p, j, strip + AHEAD, t->rows, t->runs[i]);
        }
    }
}

WM_INLINE void *pixel_of_row(const wm_view *view, i32 type, wm_place own, i32 row) {
    return (char *)view->data + wide_of_row(wm_offset_of(view, own) * wm_type_bytes(type), row);
}

/* Of the eight rows from `top`. */
WM_INLINE void store_pairs(const wm_view *all, wm_place own, i32 top, i32 col, float (*v)[RUN]) {
    WM_UNROLL
    for (i32 band = 0; band < BANDS; band++)
        trade_pairs(all, v[band], RUN);
    wm_view d = *all;
    WM_UNROLL
    for (i32 i = 0; i < RUN; i += 2) {
        const i32 row = top + row_of_pair(all, i, RUN), first = col + place_of_pair(all, i, RUN);
        const i32 valid = of_row(own.valid, row) - first;
        d.data = pixel_of_row(all, D_TYPE, own, row);
        WM_UNROLL
        for (i32 band = 0; band < BANDS; band++)
            write_pair(d, {0, 0, first + band * 32, valid - band * 32}, v[band] + i);
    }
}

WM_INLINE void store_tile(const wm_gemm_params *all, i32 group, i32 own_row, i32 col, const warp_sums *sums) {
    const wm_place own =
        wm_place_in_tensor(&all->conv, PASS, {group, own_row, 0, own_row < all->schedule.m ? all->schedule.n : 0});
    wm_gemm_params p = *all;
    WM_UNROLL
    for (i32 i = 0, row = lane_index() / 4; i < ROWS; i++, row += 8) {
        p.d.data = RUNS_ARE_ALIGNED ? pixel_of_row(&all->d, D_TYPE, own, row) : nullptr;
        p.c.data = C_TYPE ? pixel_of_row(&all->c, C_TYPE, own, row) : nullptr;
        wm_place at = {0, 0, col, RUNS_ARE_ALIGNED || HAS_EXTRAS ? of_row(own.valid, row) - col : 0};
        float v[BANDS][RUN];
        WM_UNROLL
        for (i32 band = 0; band < BANDS; band++, at.col += 32, at.valid -= 32) {
            WM_UNROLL
            for (i32 n = 0; n < RUN; n++)
                v[band][n] = sums->at[i / 2][band * BAND_BLOCKS + n / 2][i % 2 * 2 + n % 2];
            add_extras_to_run(&p, factors_of(all), at, v[band], RUN);
            if (RUNS_ARE_ALIGNED)
                write_run(&p.d, at, v[band], RUN);
        }
        if (!RUNS_ARE_ALIGNED)
            store_pairs(&all->d, own, i * 8, col, v);
    }
}

/* A job takes neighbouring tiles, whose windows overlap. */
extern "C" __global__ void __launch_bounds__(SPEC.warps * 32, 1)
    warpmill_kernel(const __grid_constant__ wm_compact_params all) {
    extern __shared__ __align__(128) char shared_memory[];
    const wm_gemm_params *p = &all.gemm;
    for (i32 turn = (i32)blockIdx.x; turn < p->schedule.groups * p->split; turn += (i32)gridDim.x) {
        const wm_digits share = PASS == PASS_FPROP ? wm_digits{0, turn} : wm_split(turn, all.jobs);
        const i32 first = share.rest * all.each + wm_min(share.rest, all.spare);
        const job j = {&all, (u32)__cvta_generic_to_shared(shared_memory), share.quotient,
                       all.phases[share.quotient].strips, first + all.each + (share.rest < all.spare)};
        i32 number = first + uniform((i32)threadIdx.x / 32);
        tile_in_flight t = {};
        list_runs(p, &j);
        if (number < j.end)
            find_tile(p, &j, number, &t);
        __syncthreads();
        wait_for_previous_kernel();
        let_next_kernel_start();
        if (number < j.end)
            start_tile(p, &j, &t);
        load_filters(p, &j);
        word_loads_finish();
        __syncthreads();
        while (number < j.end) {
            warp_sums sums = {};
            multiply_tile(p, &j, &t, &sums);
            const i32 row = t.row, col = t.across * SPEC.tile_n + lane_index() % 4 * RUN;
            number += (i32)blockDim.x / 32;
            if (number < j.end) {
                find_tile(p, &j, number, &t);
                start_tile(p, &j, &t);
            }
            store_tile(p, j.group, row, col, &sums);
        }
        __syncthreads(); /* The lists and the filters have been read. */
    }
}
