/* Either GEMM of a layer with one or two tokens. There is no pipeline to fill: weights go straight to registers, and
 * the second GEMM's are there before the first has ended.
 *
 * A block's tile is a piece of one slot in the first GEMM, and of all of a token's in the second, which so combines
 * them too. A job is a few strips of one slot. The warps share out a tile's jobs, and their sums are added in a fixed
 * order. With tiles of two rows, the slots of an expert pair up, and the earlier of two does the jobs of both. A tile
 * of the second GEMM then has every token. */
#include "moe/routed_values.h"
#include "parts/fused_route.h"
#include "ptx/mma.h"

enum {
    PAIRS_UP = SPEC.tile_m == 2,
    ROW_STRIPS = wm_lone_strips(SPEC.tile_m),
    STRIP_PARTS = SPEC.strip_parts,
    HURRIES = !SPEC.has_rounds && STRIP_PARTS == 1, /* from the id to the weights; it gains nothing in the others */
    MOST_WARPS = IS_SECOND && SPEC.has_rounds ? MOST_WARPS_IN_ROUNDS : MOST_LONE_WARPS,
    HAS_FEW_REGISTERS = STRIPS <= 2 && STRIP_PARTS == 1 && !SPEC.has_rounds && !ROUTES && !PAIRS_UP,
};

WM_INLINE i32 own_strip(void) { return lane_index() % ROW_STRIPS; }

/* Of a row in each half: a lane's two units of each strip, and the scales of its own strip. */
typedef struct {
    uint4 units[2][STRIPS][2];
    float scales[2][STRIP_PARTS];
} weights;

__shared__ float2 job_sums[MOST_LONE_JOBS][8];
__shared__ float choice_weights[MOST_LONE_JOBS];

/* A lane's first unit in a half of expert 0. Nothing of this need wait for the id. */
WM_INLINE const char *start_of(const wm_routed_params *p, i32 half, i32 row, i32 first) {
    const char *start = vector_at(&p->halves[half], SPEC.b_type, {0, row}) + (first * 8 + lane_index() % 4) * 16;
    if (HURRIES)
        asm volatile("" : "+l"(start));
    return start;
}

/* Strips past the `strips` that there are stay unset, and their products are dropped. */
WM_INLINE void load_weights(const wm_routed_params *p, const char *const *starts, i32 expert, i32 row, i32 first,
                            i32 strips, weights *w) {
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        const uint4 *from = (const uint4 *)(starts[half] + (u32)expert * (u64)p->halves[half].group_stride *
                                                               wm_type_bytes(SPEC.b_type));
        WM_UNROLL
        for (i32 i = 0; i < 2 * STRIPS; i++)
            w->units[half][i / 2][i % 2] = global_load_4_or_any(i / 2 < strips, from + 4 * i, true);
    }
    if (HURRIES)
        __syncwarp(); /* Or else ptxas makes those loads wait for these addresses. */
    const i32 block = wm_min(first + own_strip(), p->strips - 1) * STRIP_PARTS;
    WM_UNROLL
    for (i32 i = 0; i < 2 * STRIP_PARTS; i++)
        w->scales[i % 2][i / 2] = IS_SCALED ? scale_of_row(p, expert, i % 2, row, block + i / 2) : 1;
}

/* mma has eight columns for one row of a. Each gets another half of a strip, so that no value is converted twice. */
WM_INLINE void load_row(const wm_routed_params *p, i32 row, i32 first, u32 *words) {
    const i32 unit = wm_min(first + lane_index() / 8 % ROW_STRIPS, p->strips - 1) * 8 + lane_index() % 8;
    load_words((const uint4 *)vector_at(&p->a, SPEC.a_type, {0, row}) + unit * LINES, words, 4 * LINES);
}

WM_INLINE uint2 operand_of(uint4 unit, i32 step) {
    const u32 words[] = {unit.x, unit.y, unit.z, unit.w};
    return IS_SCALED ? widen_bytes(words[step], SPEC.b_type) : make_uint2(words[step % 2 * 2], words[step % 2 * 2 + 1]);
}

/* Only one column of each product means anything: lane % 4 has both for that strip. Where a unit has two scales, each
 * pair of lanes has a product of its own. With several parts, the sums are scaled. */
WM_INLINE void multiply_strip(const weights *w, const u32 *words, i32 strip, float *sums) {
    enum { CUTS = wm_ceil_div(STRIP_PARTS, 2) };
    float products[2 * CUTS][4] = {};
    WM_UNROLL
    for (i32 i = 0; i < 4 * LINES; i++) {
        const uint2 upper = operand_of(w->units[0][strip][i % 2], i / 2),
                    lower = operand_of(w->units[1][strip][i % 2], i / 2), b = {words[i / 2 * 2], words[i / 2 * 2 + 1]};
        WM_UNROLL
        for (i32 cut = 0; cut < CUTS; cut++)
            mma(PRODUCT_TYPE, products[i % 2 * CUTS + cut], upper, lower, lane_index() / 2 % CUTS == cut ? b : uint2{});
    }
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        float sum = STRIP_PARTS == 1 ? products[0][2 * half] + products[1][2 * half + 1] : 0;
        WM_UNROLL
        for (i32 part = 0; part < STRIP_PARTS && STRIP_PARTS > 1; part++)
            sum = fmaf(products[part][2 * half + part / CUTS], w->scales[half][part], sum);
        sums[half] = own_strip() == strip ? sum : sums[half];
    }
}

/* The lanes of strip 0 get the sums. */
WM_INLINE float2 multiply(const weights *w, u32 *words, i32 strips) {
    const i32 own = lane_index() % 4;
    const float of_a = IS_SCALED && SPEC.a_type == TYPE_BF16 ? WM_FROM(rescale_to_fp16(words), 8 * own) : 1;
    float sums[2] = {};
    WM_UNROLL
    for (i32 strip = 0; strip < STRIPS; strip++)
        multiply_strip(w, words, strip, sums);
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        sums[half] = own_strip() < strips ? sums[half] * (STRIP_PARTS == 1 ? w->scales[half][0] : 1) * of_a : 0;
        WM_UNROLL
        for (i32 gap = 1; gap < STRIPS; gap *= 2)
            sums[half] += __shfl_xor_sync(~0U, sums[half], gap);
    }
    return make_float2(sums[0], sums[1]);
}

typedef struct {
    i32 expert;
    i32 rows; /* that it multiplies: none if an earlier slot does */
    u32 gap;  /* to the slot of the second */
} duty;

/* Where slots pair up, each lane has the expert of one. */
WM_INLINE duty duty_of(const wm_routed_params *p, const wm_slots *slots, i32 lane_expert, u32 slot) {
    if (!PAIRS_UP)
        return {expert_of_slot(p, slots, slot), 1};
    const i32 expert = WM_FROM(lane_expert, (i32)slot);
    const u32 alike = __ballot_sync(~0U, lane_expert == expert && expert >= 0), later = alike >> slot >> 1;
    return {expert, __popc(alike & ((1U << slot) - 1)) % 2 ? 0 : later ? 2 : 1, (u32)__ffs((i32)later)};
}

/* `owner` is the tile's slot, or in the second GEMM its first token. */
WM_INLINE void do_job(const wm_routed_params *p, const wm_slots *slots, i32 lane_expert, u32 owner, i32 first_row,
                      u32 job) {
    const u32 choice = IS_SECOND ? wm_divide(job, p->parts) : 0,
              slot = IS_SECOND ? owner * p->top_k.value + choice : owner;
    const i32 first = (i32)(job - choice * p->parts.value) * STRIPS, row = first_row + lane_index() / 4;
    weights w;
    u32 words[4 * LINES];
    if (!IS_SECOND && !PAIRS_UP)
        load_row(p, (i32)wm_divide(slot, p->top_k), first, words);
    const char *const starts[] = {start_of(p, 0, row, first), start_of(p, 1, row, first)};
    const duty d = duty_of(p, slots, lane_expert, slot);
    const i32 expert = d.expert, strips = expert >= 0 && d.rows ? wm_min(STRIPS, p->strips - first) : 0;
    const u32 row_slot = slot + lane_index() / 8 / ROW_STRIPS * d.gap;
    if (!IS_SECOND && PAIRS_UP)
        load_row(p, (i32)wm_divide(row_slot, p->top_k), first, words);
    load_weights(p, starts, wm_max(0, expert), row, first, strips, &w);
    const float weight = IS_SECOND || SPEC.weighs_input ? weight_of_slot(p, slots, slot) : 1;
    const i32 side = lane_index() % 4 / ROW_STRIPS;
    [[maybe_unused]] const bool has_sums = own_strip() == 0 && side < d.rows, has_bias = strips && !first;
    float2 *place = &job_sums[job + side * (IS_SECOND ? d.gap : 1) * p->parts.value][lane_index() / 4];
    if (SPEC.row_bias_type && has_sums) /* There are no registers to hold it. */
        *place = has_bias ? make_float2(bias_of_row(p, expert, 0, row), bias_of_row(p, expert, 1, row)) : float2{};
    if (IS_SECOND) {
        /* That of a skipped slot may be NaN. That of a bad one is made so, and spoils its token. */
        if (!first && lane_index() == 0)
            choice_weights[choice] = expert >= 0 ? weight : expert == SKIPPED ? 0 : wm_float(0x7FC00000);
        wait_for_previous_kernel();
        let_next_kernel_start();
        load_row(p, (i32)row_slot, first, words);
    }
    const float2 sums = multiply(&w, words, strips);
    const float factor = SPEC.weighs_input ? weight : 1;
    if (has_sums) {
        const float2 bias = SPEC.row_bias_type ? *place : float2{};
        *place = make_float2(fmaf(factor, sums.x, bias.x), fmaf(factor, sums.y, bias.y));
    }
}

WM_INLINE float2 sums_of_slot(const wm_routed_params *p, u32 choice, i32 row) {
    float2 sums = {};
#pragma unroll 4
    for (u32 job = choice * p->parts.value; job < (choice + 1) * p->parts.value; job++)
        sums.x += job_sums[job][row].x, sums.y += job_sums[job][row].y;
    return sums;
}

/* With the roundings and in the order of combine.cu. A lane has one row, of every fourth choice. */
WM_INLINE void combine(const wm_routed_params *p, i32 token, i32 first_row) {
    const i32 row = lane_index() % 8, top_k = (i32)p->top_k.value, before = PAIRS_UP ? token * top_k : 0;
    float totals[2] = {};
    for (i32 first = 0; first < top_k; first += 4) {
        const i32 choice = wm_min(first + lane_index() / 8, top_k - 1);
        float2 own = sums_of_slot(p, (u32)(before + choice), row);
        if (SPEC.d_type != TYPE_FP32) {
            const u32 both = wm_to_16_bits(own.x, own.y, SPEC.d_type);
            own = make_float2(wm_from_16_bits(both & 0xFFFF, SPEC.d_type), wm_from_16_bits(both >> 16, SPEC.d_type));
        }
        WM_UNROLL
        for (i32 i = 0; i < 4; i++) {
            const float even = WM_FROM(own.x, i * 8 + row), odd = WM_FROM(own.y, i * 8 + row);
            if (first + i < top_k) {
                totals[0] = fmaf(choice_weights[before + first + i], even, totals[0]);
                totals[1] = fmaf(choice_weights[before + first + i], odd, totals[1]);
            }
        }
    }
    if (lane_index() < PIECE_ROWS)
        wm_set(&p->d, 0, token, 2 * (first_row + row) + lane_index() / 8,
               (lane_index() < 8 ? totals[0] : totals[1]) * p->factor);
}

/* Only a first GEMM routes, so `owner` is then a slot. */
WM_INLINE wm_slots find_slots(const wm_routed_params *p, u32 owner) {
    __shared__ i32 ids[MOST_BLOCK_SLOTS];
    const i32 token = (i32)wm_divide(owner, p->top_k);
    return PAIRS_UP
               ? slots_of_block(p->slots, &p->route, ids, 0, p->slots.tokens, p->slots.top_k)
               : slots_of_block(p->slots, &p->route, ids, token, token + 1, (i32)owner - token * p->slots.top_k + 1);
}

extern "C" __global__ void __launch_bounds__(MOST_WARPS * 32, HAS_FEW_REGISTERS ? 2 : 1)
    warpmill_kernel(const __grid_constant__ wm_routed_params p) {
    const i32 warp = uniform((i32)threadIdx.x / 32), tokens = PAIRS_UP ? p.slots.tokens : 1;
    [[maybe_unused]] const u32 jobs = p.parts.value * (IS_SECOND ? tokens * p.top_k.value : 1);
    const u32 owner = wm_divide(block_of_gemm(), p.col_tiles);
    const i32 first_row = (i32)(block_of_gemm() - owner * p.col_tiles.value) * 8;
    if (!IS_SECOND && start_first_gemm(&p.route))
        return;
    const wm_slots slots = find_slots(&p, owner);
    const i32 lane_expert =
        PAIRS_UP && lane_index() < tokens * slots.top_k ? expert_of_slot(&p, &slots, (u32)lane_index()) : SKIPPED;
    /* This holds up a warp's loads, but after the rounds it would spill. */
    if (!IS_SECOND && SPEC.has_rounds && !first_row && threadIdx.x == blockDim.x - 1)
        leave_for_combine(&p, &slots, owner, expert_of_slot(&p, &slots, owner));
    u32 job = (u32)warp;
    WM_ROLLED
    do { /* As a loop, it takes half as many registers again. */
        do_job(&p, &slots, lane_expert, owner, first_row, job);
    } while (SPEC.has_rounds && (job += blockDim.x / 32) < jobs);
    __syncthreads();
    if (IS_SECOND && warp < tokens) {
        combine(&p, (i32)owner + warp, first_row);
    } else if (!IS_SECOND) {
        const duty d = PAIRS_UP ? duty_of(&p, &slots, lane_expert, owner) : duty{0, 1};
        const u32 i = PAIRS_UP ? threadIdx.x / 8 : 0, row = threadIdx.x % 8;
        if (threadIdx.x < 8 * (u32)d.rows) {
            const float2 sums = sums_of_slot(&p, i, (i32)row);
            store_pair(&p, (i32)(owner + i * d.gap), first_row + (i32)row, sums.x, sums.y);
        }
        if (!SPEC.has_rounds && !first_row && threadIdx.x == blockDim.x - 1)
            leave_for_combine(&p, &slots, owner, expert_of_slot(&p, &slots, owner));
    }
}
