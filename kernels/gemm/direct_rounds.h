/* A warp's product of a few rows of a and a tile of packed weights, over its share of K. There is no pipeline to fill:
 * in each round it loads a few strips straight into registers, and multiplies them by mma.sync. Other warps hide the
 * wait. */
#pragma once
#include "gemm/packed_decoders.h"
#include "parts/vectors.h"
#include "ptx/control.h"
#include "ptx/copy.h"
#include "ptx/mma.h"
#include "ptx/shared_memory.h"
#include "shared/direct.h"

enum {
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    STRIPS = wm_direct_strips(SPEC.tile_n),
    ROUND_DEPTH = STRIPS * PACKED_DEPTH,
    OCTETS = TILE_N / OCTET_ROWS,
    RUNS = SPEC.pairs == PAIRS_IN_HALVES ? 2 : 1, /* of neighbouring rows */
    RUN_ROWS = TILE_N / RUNS,
    EIGHTS = wm_ceil_div(TILE_M, 8),
    TABLE_BYTES = wm_direct_table_bytes(SPEC),
    WARP_BYTES = wm_direct_warp_bytes(SPEC),
    SUMS_PITCH = wm_direct_sums_pitch(TILE_N),
    SORTS = wm_direct_sorts(SPEC),
};

extern __shared__ __align__(1024) char shared_memory[];

WM_INLINE wm_direct_tables *tables(void) { return (wm_direct_tables *)shared_memory; }
WM_INLINE float *memory_of(u32 warp) { return (float *)(shared_memory + TABLE_BYTES + warp * WARP_BYTES); }

typedef struct {
    i32 group, row, rows;     /* the weights' matrix, and the rows of a */
    i32 col;                  /* of each run */
    i32 first_k, step, end_k; /* its rounds lie `step` apart */
    const u8 *list;           /* of the rows, if the kernel sorts */
} share;

/* A lane has a row of each octet. */
typedef struct {
    float sums[OCTETS / 2][4 * EIGHTS], global_scales[OCTETS];
    u32 ranges[OCTETS];
} product;

/* The last tile moves back over the one before it, so that every octet exists. */
WM_INLINE i32 moved_back(const wm_direct_params *p, i32 col) {
    return wm_min(col, wm_round_up(p->n, OCTET_ROWS) - RUN_ROWS);
}

WM_INLINE void load_bytes(const u8 *from, u32 *words, i32 bytes) {
    if (bytes < 4)
        words[0] = load_item((const char *)from, bytes);
    else
        load_words(from, words, bytes / 4);
}

WM_INLINE void load_strip(const u8 *octet, row_strip *s) {
    const i32 row = lane_index() / 4;
    const uint4 v = global_load_4_or_any(true, octet + (wm_codes_at(row) + lane_index() % 4 * 16), false);
    s->codes[0] = v.x, s->codes[1] = v.y, s->codes[2] = v.z, s->codes[3] = v.w;
    load_bytes(octet + wm_scales_at(PACKING, row), s->scales, SCALE_BYTES);
    if (HAS_ZEROS)
        load_bytes(octet + wm_zeros_at(PACKING, row), &s->zeros, STRIP_SCALES);
}

/* A strip past K is the last one again, so it is finite, and meets zeros. */
WM_INLINE void load_weights(const wm_direct_params *p, const u8 *const *runs, i32 k, row_strip (*w)[OCTETS]) {
    WM_UNROLL
    for (i32 strip = 0; strip < STRIPS; strip++) {
        const u32 number = (u32)wm_min(k + strip * PACKED_DEPTH, p->k - 1) / PACKED_DEPTH;
        WM_UNROLL
        for (i32 i = 0; i < OCTETS; i++) {
            const i32 run = i * RUNS / OCTETS;
            load_strip(runs[run] + number * (u32)p->strips[run].col_stride + i % (OCTETS / RUNS) * OCTET_BYTES,
                       &w[strip][i]);
        }
    }
}

/* Where 16 bytes of a lie. A lone row stands for all eight of the MMA's. */
WM_INLINE u32 unit_at(u32 lines, i32 row, i32 line, i32 unit) {
    return lines + line * TILE_M * LINE_BYTES + unit_offset(TILE_M > 1 ? row : 0, unit);
}

WM_INLINE void load_rows(const wm_direct_params *p, share s, i32 k, u32 lines) {
    enum { UNROLLED_ROWS = SORTS ? 1 : 4 };
    const i32 unit = lane_index() % 16, side = lane_index() / 16, col = k + unit * 8;
    const char *from = vector_at(&p->a, A_TYPE, {0, s.row + (TILE_M > 1 && !SORTS ? side : 0), col});
    if constexpr (TILE_M == 1) {
        if (side < STRIPS)
            vector_load_or_zero(unit_at(lines, 0, 2 * side + unit / 8, unit % 8), from + side * 2 * PACKED_DEPTH,
                                col + side * PACKED_DEPTH < p->k);
    } else {
#pragma unroll UNROLLED_ROWS
        for (i32 row = side; row < s.rows; row += 2, from += SORTS ? 0 : 4 * p->a.row_stride) {
            const char *own = SORTS ? from + s.list[row] * (2 * p->a.row_stride) : from;
            WM_UNROLL
            for (i32 strip = 0; strip < STRIPS; strip++)
                vector_load_or_zero(unit_at(lines, row, 2 * strip + unit / 8, unit % 8), own + strip * 2 * PACKED_DEPTH,
                                    col + strip * PACKED_DEPTH < p->k);
        }
    }
}

WM_INLINE i32 shift_of(u32 range) { return wm_shift_of_row(PACKING, A_TYPE, (i32)(range & 0xFF)); }

/* `line` of a has this word of the strip. */
WM_INLINE void multiply_word(const row_strip *w, const u32 *keys, i32 word, u32 lines, i32 line, product *x) {
    uint4 b[EIGHTS];
    WM_UNROLL
    for (i32 i = 0; i < EIGHTS; i++)
        b[i] = shared_load_matrices(unit_at(lines, 8 * i + lane_index() % 8, line, word % 2 * 4 + lane_index() / 8),
                                    false);
    WM_UNROLL
    for (i32 j = 0; j < OCTETS; j++) {
        const i32 upper = j % (OCTETS / 2) * 2, pair = j / (OCTETS / 2) * 2;
        uint2 a[2];
        WM_UNROLL
        for (i32 i = upper; i < upper + 2; i++)
            a[i % 2] = make_uint2(decode(&w[i], keys[i], word, pair), decode(&w[i], keys[i], word, pair + 1));
        WM_UNROLL
        for (i32 i = 0; i < EIGHTS; i++)
            mma(A_TYPE, x->sums[upper / 2] + 4 * i, a[0], a[1], pair ? uint2{b[i].z, b[i].w} : uint2{b[i].x, b[i].y});
    }
}

/* Four lanes have the same rows. Where registers are short, each holds only this octet's heading until the end. */
WM_INLINE i32 own_octet(void) { return lane_index() % OCTETS; }
WM_INLINE u32 from_holder(u32 value, i32 octet) { return __shfl_sync(~0U, value, octet, 4); }

WM_INLINE void load_heading(const wm_direct_params *p, share s, i32 octet, u32 *range, float *global_scale) {
    const u8 *first = wm_heading_of(&p->headings[0], PACKING, s.group, s.col),
             *last = wm_heading_of(&p->headings[RUNS - 1], PACKING, s.group, s.col);
    const u8 *heading = (octet < OCTETS / RUNS ? first : last) + octet % (OCTETS / RUNS) * HEADING_BYTES;
    *range = *(const u16 *)(heading + wm_range_at(lane_index() / 4));
    *global_scale = IS_NV ? *(const float *)(heading + wm_global_scale_at(lane_index() / 4)) : 1;
}

/* The second GEMM of a layer has its first weights before the first GEMM has ended. */
WM_INLINE void multiply_share(const wm_direct_params *p, share s, u32 lines, product *x) {
    const u8 *runs[RUNS];
    *x = {};
    WM_UNROLL
    for (i32 run = 0; run < RUNS; run++)
        runs[run] = wm_octet_of(&p->strips[run], PACKING, s.group, s.col, 0);
    WM_UNROLL
    for (i32 i = 0; i < (SORTS ? 1 : OCTETS); i++)
        load_heading(p, s, SORTS ? own_octet() : i, &x->ranges[i], &x->global_scales[i]);
    i32 k = s.first_k;
    WM_ROLLED
    do {
        row_strip w[STRIPS][OCTETS];
        u32 keys[OCTETS];
        load_weights(p, runs, k, w);
        if (SPEC.is_second)
            wait_for_previous_kernel();
        load_rows(p, s, k, lines);
        __syncwarp(); /* Or else ptxas moves the loads of weights below the wait. */
        word_loads_finish();
        __syncwarp();
        /* Before the loop, these would make its loads wait for the headings. */
        [[maybe_unused]] const u32 own_key = SORTS ? key_of(shift_of(opaque(x->ranges[0]))) : 0;
        WM_UNROLL
        for (i32 i = 0; i < OCTETS; i++)
            keys[i] = SORTS && USES_KEY ? from_holder(own_key, i) : key_of(shift_of(opaque(x->ranges[i])));
        WM_UNROLL
        for (i32 i = 0; i < 4 * STRIPS; i++)
            multiply_word(w[i / 4], keys, i % 4, lines, i / 2, x);
        __syncwarp();
    } while ((k += s.step) < s.end_k);
    WM_UNROLL
    for (i32 i = OCTETS - 1; i >= 0 && SORTS; i--) {
        x->ranges[i] = from_holder(x->ranges[0], i);
        x->global_scales[i] = IS_NV ? wm_float(from_holder(wm_bits(x->global_scales[0]), i)) : 1;
    }
}

WM_INLINE float factor_of_row(const product *x, i32 octet) {
    return factor_of(shift_of(x->ranges[octet])) * x->global_scales[octet];
}

WM_INLINE u32 hard_octets(const product *x) {
    u32 hard = 0;
    WM_UNROLL
    for (i32 i = 0; i < OCTETS; i++)
        hard |= (u32)((x->ranges[i] >> 8 & wm_hard_bit(A_TYPE)) != 0) << i;
    return hard;
}

/* The share's sum for the lane's row of an octet, weight by weight. */
WM_INLINE float redo_sum(const wm_direct_params *p, share s, i32 octet, i32 row) {
    const i32 run = octet * RUNS / OCTETS, col = s.col + octet % (OCTETS / RUNS) * OCTET_ROWS + lane_index() / 4;
    float sum = 0;
    WM_ROLLED
    for (i32 k = s.first_k; k < s.end_k; k += (k + 1) % ROUND_DEPTH ? 1 : 1 + s.step - ROUND_DEPTH)
        sum = fmaf(wm_load(p->a.data, (SORTS ? s.list[row] : s.row + row) * p->a.row_stride + k, A_TYPE),
                   wm_packed_value(&p->strips[run], &p->headings[run], PACKING, A_TYPE, {s.group, col, k}), sum);
    return sum;
}

WM_INLINE void leave_sums(const wm_direct_params *p, share s, const product *x, float *to) {
    const i32 own_row = lane_index() % 4 * 2;
    to += lane_index() / 4;
    WM_UNROLL
    for (i32 octet = 0; octet < OCTETS; octet++) {
        WM_UNROLL
        for (i32 i = 0; i < 2 * EIGHTS; i++)
            to[(i / 2 * 8 + own_row + i % 2) * SUMS_PITCH + octet * OCTET_ROWS] =
                x->sums[octet / 2][i / 2 * 4 + octet % 2 * 2 + i % 2] * factor_of_row(x, octet);
    }
    for (u32 hard = hard_octets(x); hard; hard &= hard - 1)
        for (i32 row = own_row; row < s.rows; row += row % 2 ? 7 : 1)
            to[row * SUMS_PITCH + WM_LOWEST_BIT(hard) * OCTET_ROWS] = redo_sum(p, s, WM_LOWEST_BIT(hard), row);
}

/* Of the same place in each warp's memory, in their order. */
WM_INLINE float sum_of_warps(u32 place) {
    float sum = 0;
    WM_UNROLL
    for (u32 warp = 0; warp < MOST_DIRECT_WARPS; warp++)
        sum += warp < blockDim.x / 32 ? memory_of(warp)[place] : 0;
    return sum;
}
