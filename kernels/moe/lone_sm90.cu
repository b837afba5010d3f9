/* Either GEMM of a layer, for so few tokens that each slot may as well read its expert's weights alone. There is no
 * pipeline to fill: weights go straight to registers, and the second GEMM's are there before the first has ended.
 *
 * A block's tile is a piece of one slot in the first GEMM, and of all of a token's in the second, which so combines
 * them too. A job is a few strips of one slot. The warps share out a tile's jobs, and their sums are added in a fixed
 * order. */
#include "moe/routed_values.h"
#include "ptx/mma.h"

/* Of a row in each half: a lane's two units of each strip, and the scale of strip lane % 4. */
typedef struct {
    uint4 units[2][STRIPS][2];
    float scales[2];
} weights;

__shared__ float2 job_sums[MOST_LONE_JOBS][8];
__shared__ float choice_weights[MOST_LONE_JOBS];

/* Strips past the `strips` that there are stay unset, and their products are dropped. */
WM_INLINE void load_weights(const wm_routed_params *p, i32 expert, i32 row, i32 first, i32 strips, weights *w) {
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        const uint4 *from =
            (const uint4 *)vector_at(&p->halves[half], SPEC.b_type, {expert, row}) + (first * 8 + lane_index() % 4);
        WM_UNROLL
        for (i32 i = 0; i < 2 * STRIPS; i++)
            w->units[half][i / 2][i % 2] = global_load_4_or_any(i / 2 < strips, from + 4 * i);
    }
    WM_UNROLL
    for (i32 half = 0; half < 2; half++)
        w->scales[half] =
            IS_SCALED ? scale_of_row(p, expert, half, row, wm_min(first + lane_index() % 4, p->strips - 1)) : 1;
}

/* mma has eight columns for one row of a. Each gets another half of a strip, so that no value is converted twice. */
WM_INLINE void load_row(const wm_routed_params *p, i32 row, i32 first, u32 *words) {
    const i32 unit = wm_min(first + lane_index() / 8, p->strips - 1) * 8 + lane_index() % 8;
    load_words((const uint4 *)vector_at(&p->a, SPEC.a_type, {0, row}) + unit * LINES, words, 4 * LINES);
}

WM_INLINE uint2 operand_of(uint4 unit, i32 step) {
    const u32 words[] = {unit.x, unit.y, unit.z, unit.w};
    return IS_SCALED ? widen_bytes(words[step], SPEC.b_type) : make_uint2(words[step % 2 * 2], words[step % 2 * 2 + 1]);
}

/* Only one column of each product means anything: lane % 4 has both for that strip. Lane 0 of four gets their sums. */
WM_INLINE float2 multiply(const weights *w, u32 *words, i32 strips) {
    const i32 own = lane_index() % 4;
    const float of_a = IS_SCALED && SPEC.a_type == TYPE_BF16 ? WM_FROM(rescale_to_fp16(words), 8 * own) : 1;
    float sums[2] = {};
    WM_UNROLL
    for (i32 strip = 0; strip < STRIPS; strip++) {
        float products[2][4] = {};
        WM_UNROLL
        for (i32 i = 0; i < 4 * LINES; i++)
            mma(PRODUCT_TYPE, products[i % 2], operand_of(w->units[0][strip][i % 2], i / 2),
                operand_of(w->units[1][strip][i % 2], i / 2), {words[i / 2 * 2], words[i / 2 * 2 + 1]});
        WM_UNROLL
        for (i32 half = 0; half < 2; half++)
            sums[half] = own == strip ? products[0][2 * half] + products[1][2 * half + 1] : sums[half];
    }
    WM_UNROLL
    for (i32 half = 0; half < 2; half++) {
        sums[half] = own < strips ? sums[half] * w->scales[half] * of_a : 0;
        WM_UNROLL
        for (i32 gap = 1; gap < STRIPS; gap *= 2)
            sums[half] += __shfl_xor_sync(~0U, sums[half], gap);
    }
    return make_float2(sums[0], sums[1]);
}

/* `owner` is the tile's slot, or in the second GEMM its token. */
WM_INLINE void do_job(const wm_routed_params *p, u32 owner, i32 first_row, u32 job) {
    const wm_slots *slots = &p->slots;
    const u32 choice = IS_SECOND ? wm_divide(job, p->parts) : 0,
              slot = IS_SECOND ? owner * p->top_k.value + choice : owner;
    const i32 first = (i32)(job - choice * p->parts.value) * STRIPS, row = first_row + lane_index() / 4;
    weights w;
    u32 words[4 * LINES];
    if (!IS_SECOND)
        load_row(p, (i32)wm_divide(slot, p->top_k), first, words);
    const i32 expert = expert_of_slot(p, slots, slot), strips = expert >= 0 ? wm_min(STRIPS, p->strips - first) : 0;
    load_weights(p, wm_max(0, expert), row, first, strips, &w);
    const float weight = IS_SECOND || SPEC.weighs_input ? weight_of_slot(p, slots, slot) : 1;
    const bool has_bias = SPEC.row_bias_type && strips && !first;
    const float bias[] = {has_bias ? bias_of_row(p, expert, 0, row) : 0, has_bias ? bias_of_row(p, expert, 1, row) : 0};
    if (IS_SECOND) {
        /* That of a skipped slot may be NaN. That of a bad one is made so, and spoils its token. */
        if (!first && lane_index() == 0)
            choice_weights[choice] = expert >= 0 ? weight : expert == SKIPPED ? 0 : wm_float(0x7FC00000);
        wait_for_previous_kernel();
        let_next_kernel_start();
        load_row(p, (i32)slot, first, words);
    }
    const float2 sums = multiply(&w, words, strips);
    const float factor = SPEC.weighs_input ? weight : 1;
    if (lane_index() % 4 == 0)
        job_sums[job][lane_index() / 4] = make_float2(fmaf(factor, sums.x, bias[0]), fmaf(factor, sums.y, bias[1]));
    if (!IS_SECOND && !first_row && !first && lane_index() == 0)
        leave_for_combine(p, slots, slot, expert);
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
    const i32 row = lane_index() % 8, top_k = (i32)p->top_k.value;
    float totals[2] = {};
    for (i32 first = 0; first < top_k; first += 4) {
        const i32 choice = wm_min(first + lane_index() / 8, top_k - 1);
        float2 own = sums_of_slot(p, (u32)choice, row);
        if (SPEC.d_type != TYPE_FP32) {
            const u32 both = wm_to_16_bits(own.x, own.y, SPEC.d_type);
            own = make_float2(wm_from_16_bits(both & 0xFFFF, SPEC.d_type), wm_from_16_bits(both >> 16, SPEC.d_type));
        }
        WM_UNROLL
        for (i32 i = 0; i < 4; i++) {
            const float even = WM_FROM(own.x, i * 8 + row), odd = WM_FROM(own.y, i * 8 + row);
            if (first + i < top_k) {
                totals[0] = fmaf(choice_weights[first + i], even, totals[0]);
                totals[1] = fmaf(choice_weights[first + i], odd, totals[1]);
            }
        }
    }
    if (lane_index() < PIECE_ROWS)
        wm_set(&p->d, 0, token, 2 * (first_row + row) + lane_index() / 8,
               (lane_index() < 8 ? totals[0] : totals[1]) * p->factor);
}

/* The first GEMM lets the second start only after its own wait, so the second may read the routing at once. */
extern "C" __global__ void __launch_bounds__(MOST_LONE_WARPS * 32, STRIPS <= 2 && !SPEC.has_rounds ? 2 : 1)
    warpmill_kernel(const __grid_constant__ wm_routed_params p) {
    const i32 warp = uniform((i32)threadIdx.x / 32);
    [[maybe_unused]] const u32 jobs = p.parts.value * (IS_SECOND ? p.top_k.value : 1);
    const u32 owner = wm_divide(blockIdx.x, p.col_tiles);
    const i32 first_row = (i32)(blockIdx.x - owner * p.col_tiles.value) * 8;
    if (!IS_SECOND) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    }
    u32 job = (u32)warp;
    WM_ROLLED
    do { /* As a loop, it takes half as many registers again. */
        do_job(&p, owner, first_row, job);
    } while (SPEC.has_rounds && (job += blockDim.x / 32) < jobs);
    __syncthreads();
    if (IS_SECOND && warp == 0) {
        combine(&p, (i32)owner, first_row);
    } else if (!IS_SECOND && threadIdx.x < 8) {
        const float2 sums = sums_of_slot(&p, 0, (i32)threadIdx.x);
        store_pair(&p, (i32)owner, first_row + (i32)threadIdx.x, sums.x, sums.y);
    }
}
