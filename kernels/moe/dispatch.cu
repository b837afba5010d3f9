/* Sorts the slots by expert, and copies each token's activations to its rows, or lists each row's token.
 *
 * Every block that sorts counts all the slots for itself, so none waits for another and nothing has to be cleared. It
 * then knows where its own tokens' rows start. Their order within that share varies unless the sort is stable, which
 * changes no result of a forward pass. */
#include "moe/runs.h"
#include "ptx/mma.h"

enum { WARPS = DISPATCH_THREADS / 32, LOADED_AT_ONCE = 8 };

/* For each expert: its slots in the blocks before this one, its other slots, and this block's next row. */
__shared__ i32 earlier[MOST_EXPERTS], later[MOST_EXPERTS], next_row[MOST_EXPERTS];

/* The usual case needs far fewer instructions. */
WM_INLINE void count_plain_ids(const wm_slots *s, u32 slots, u32 own_first) {
    for (u32 first = threadIdx.x; first < slots; first += LOADED_AT_ONCE * DISPATCH_THREADS) {
        u32 ids[LOADED_AT_ONCE];
        WM_UNROLL
        for (u32 i = 0; i < LOADED_AT_ONCE; i++)
            ids[i] =
                first + i * DISPATCH_THREADS < slots ? ((const u32 *)s->ids.data + first)[i * DISPATCH_THREADS] : ~0U;
        WM_UNROLL
        for (u32 i = 0; i < LOADED_AT_ONCE; i++)
            if (ids[i] < (u32)s->experts)
                atomicAdd(first + i * DISPATCH_THREADS < own_first ? &earlier[ids[i]] : &later[ids[i]], 1);
    }
}

/* Only the batch that the block starts in is counted again. */
WM_INLINE void add_up_batches(const wm_dispatch_params *p, wm_divisor top_k, u32 slots, u32 own_first) {
    const u32 each = (u32)p->batch_slots, own_batch = own_first / each;
    const wm_divisor experts = wm_divisor_of((u32)p->slots.experts);
    for (u32 i = threadIdx.x; i < (slots + each - 1) / each * experts.value; i += DISPATCH_THREADS) {
        const u32 batch = wm_divide(i, experts), expert = i - batch * experts.value;
        atomicAdd(batch < own_batch ? &earlier[expert] : &later[expert], p->counts[i]);
    }
    for (u32 slot = own_batch * each + threadIdx.x; slot < own_first; slot += DISPATCH_THREADS) {
        const i32 expert = wm_local_expert(&p->slots, wm_id_of_slot(&p->slots, top_k, slot));
        if (expert >= 0) {
            atomicAdd(&earlier[expert], 1);
            atomicAdd(&later[expert], -1);
        }
    }
}

WM_INLINE void count_slots(const wm_dispatch_params *p, wm_divisor top_k, u32 own_first) {
    const wm_view *ids = &p->slots.ids;
    const u32 slots = (u32)p->slots.tokens * top_k.value;
    if (SPEC.is_stable && p->batch_slots) {
        add_up_batches(p, top_k, slots, own_first);
        return;
    }
    if (ids->type == TYPE_INT32 && ids->col_stride == 1 && ids->row_stride == top_k.value &&
        !p->slots.expert_map.type) {
        count_plain_ids(&p->slots, slots, own_first);
        return;
    }
    for (u32 first = threadIdx.x; first < slots; first += LOADED_AT_ONCE * DISPATCH_THREADS) {
        i32 experts[LOADED_AT_ONCE];
        WM_UNROLL
        for (u32 i = 0, slot = first; i < LOADED_AT_ONCE; i++, slot += DISPATCH_THREADS)
            experts[i] = slot < slots ? wm_id_of_slot(&p->slots, top_k, slot) : -1;
        WM_UNROLL
        for (u32 i = 0; i < LOADED_AT_ONCE; i++)
            experts[i] = wm_local_expert(&p->slots, experts[i]);
        WM_UNROLL
        for (u32 i = 0; i < LOADED_AT_ONCE; i++)
            if (experts[i] >= 0)
                atomicAdd(first + i * DISPATCH_THREADS < own_first ? &earlier[experts[i]] : &later[experts[i]], 1);
    }
}

/* Each warp takes 32 experts, and adds up those before them for itself. The first block also lists the segments. */
WM_INLINE void place_experts(const wm_dispatch_params *p, i32 first) {
    const i32 lane = lane_index(), expert = first + lane;
    const bool lists_all = SPEC.is_stable && !p->expert_of_segment;
    i32 rows = 0, segments = 0;
    for (i32 other = lane; other < first; other += 32) {
        rows += earlier[other] + later[other];
        segments += lists_all || earlier[other] + later[other] > 0;
    }
    rows = __reduce_add_sync(~0U, rows);
    segments = __reduce_add_sync(~0U, segments);
    const i32 count = expert < p->slots.experts ? earlier[expert] + later[expert] : 0;
    const bool is_listed = lists_all ? expert < p->slots.experts : count > 0;
    const u32 used = __ballot_sync(~0U, is_listed);
    u32 end = (u32)count;
    WM_RUNNING_SUM(end);
    const i32 start = rows + (i32)end - count, segment = segments + __popc(used & ((1U << lane) - 1));
    if (count)
        next_row[expert] = start + earlier[expert];
    if (is_listed && blockIdx.x == 0) {
        p->offsets[segment] = start;
        if (!lists_all)
            p->expert_of_segment[segment] = expert;
    }
    rows += (i32)WM_FROM(end, 31);
    const bool is_last = blockIdx.x == 0 && first + 32 >= p->slots.experts;
    for (i32 spare = segments + __popc(used) + lane; is_last && spare <= p->segments; spare += 32) {
        p->offsets[spare] = rows;
        if (!lists_all)
            p->expert_of_segment[spare] = SKIPPED;
    }
}

WM_INLINE i32 row_of_choice(const wm_dispatch_params *p, i32 token, i32 choice) {
    return choice < p->slots.top_k ? p->slots.row_of_slot[token * p->slots.top_k + choice] : SKIPPED;
}

WM_INLINE void copy_piece(const wm_dispatch_params *p, wm_place at) {
    i32 mine = row_of_choice(p, at.row, lane_index());
    const loaded_run loaded = load_run(&p->rows.from, at);
    finished_run run = SPEC.weights_type ? finished_run{} : convert_run(&p->rows, at, &loaded, 1);
    for (i32 next = 32; next - 32 < p->slots.top_k; mine = row_of_choice(p, at.row, next + lane_index()), next += 32)
        for (u32 left = __ballot_sync(~0U, mine >= 0); left; left &= left - 1) {
            const i32 lane = WM_LOWEST_BIT(left);
            if (SPEC.weights_type)
                run =
                    convert_run(&p->rows, at, &loaded,
                                wm_load(p->slots.weights.data,
                                        wm_offset(&p->slots.weights, 0, at.row, next - 32 + lane), SPEC.weights_type));
            store_run(&p->rows, {0, WM_FROM(mine, lane), at.col, at.valid}, &run);
        }
}

/* A warp loads several pieces at once, as it has no other stores to hide their latency. */
WM_INLINE void copy_tokens(const wm_dispatch_params *p, u32 own_block, u32 blocks) {
    enum { AT_ONCE = FROM_BYTES == 4 ? 1 : 2 };
    const wm_divisor pieces = wm_divisor_of((u32)wm_ceil_div(p->rows.cols, WARP_ITEMS));
    const u32 end = (u32)p->slots.tokens * pieces.value, warps = blocks * WARPS;
    for (u32 first = threadIdx.x / 32 * blocks + own_block; first < end; first += AT_ONCE * warps) {
        wm_place at[AT_ONCE];
        loaded_run loaded[AT_ONCE];
        WM_UNROLL
        for (u32 i = 0, piece = first; i < AT_ONCE; i++, piece += warps) {
            const u32 token = wm_divide(piece, pieces);
            const i32 col = (i32)(piece - token * pieces.value) * WARP_ITEMS + lane_index() * RUN_ITEMS;
            at[i] = {0, (i32)token, col, piece < end ? p->rows.cols - col : 0};
            loaded[i] = load_run(&p->rows.from, at[i]);
        }
        WM_UNROLL
        for (u32 i = 0; i < AT_ONCE; i++) {
            const finished_run run = convert_run(&p->rows, at[i], &loaded[i], 1);
            store_run(&p->rows, at[i], &run);
        }
    }
}

/* All blocks move along the columns together, so that each sector of the scales is filled while it is in L2. */
WM_INLINE wm_place place_of_piece(const wm_dispatch_params *p, u32 first_token, u32 tokens, u32 piece) {
    const i32 col = (i32)(piece / tokens) * WARP_ITEMS + lane_index() * RUN_ITEMS;
    return {0, (i32)(first_token + piece % tokens), col, p->rows.cols - col};
}

WM_INLINE void prefetch_piece(const wm_dispatch_params *p, wm_place at) {
    prefetch_to_l2_if(at.valid > 0, (const char *)p->rows.from.data + wm_offset_of(&p->rows.from, at) * FROM_BYTES);
}

/* `at` is the warp's first piece. */
WM_INLINE void copy_to_slots(const wm_dispatch_params *p, u32 first_token, u32 tokens, wm_place at) {
    const u32 pieces = (u32)wm_ceil_div(p->rows.cols, WARP_ITEMS);
    for (u32 piece = threadIdx.x / 32; piece < tokens * pieces; piece += WARPS) {
        const wm_place next = place_of_piece(p, first_token, tokens, piece + WARPS);
        prefetch_piece(p, next);
        copy_piece(p, at);
        at = next;
    }
}

/* The first `warps` warps take turns, and the lanes that have one expert take their rows together. */
WM_INLINE i32 take_row_in_order(i32 expert, u32 warps) {
    const u32 peers = __match_any_sync(~0U, expert);
    const i32 rank = __popc(peers & ((1U << lane_index()) - 1));
    i32 first = 0;
    WM_ROLLED
    for (u32 turn = 0; turn < warps; turn++) {
        if (turn == threadIdx.x / 32 && expert >= 0 && rank == 0)
            first = atomicAdd(&next_row[expert], __popc(peers));
        __syncthreads();
    }
    first = WM_FROM(first, WM_LOWEST_BIT(peers));
    return expert >= 0 ? first + rank : expert;
}

WM_INLINE void sort_slots(const wm_dispatch_params *p, u32 first_token, u32 end_token) {
    const wm_divisor top_k = wm_divisor_of((u32)p->slots.top_k);
    count_slots(p, top_k, first_token * top_k.value);
    __syncthreads();
    for (i32 first = (i32)threadIdx.x / 32 * 32; first < wm_max(1, p->slots.experts); first += DISPATCH_THREADS)
        place_experts(p, first);
    __syncthreads();
    const u32 end = end_token * top_k.value;
    for (u32 first = first_token * top_k.value; first < end; first += DISPATCH_THREADS) {
        const u32 slot = first + threadIdx.x;
        const i32 expert = slot < end ? wm_local_expert(&p->slots, wm_id_of_slot(&p->slots, top_k, slot)) : SKIPPED;
        const i32 row = SPEC.is_stable ? take_row_in_order(expert, min((u32)WARPS, (end - first + 31) / 32))
                        : expert >= 0  ? atomicAdd(&next_row[expert], 1)
                                       : expert;
        if (slot < end)
            p->slots.row_of_slot[slot] = row;
        if (SPEC.copies != COPIES_TO_SLOTS && row >= 0)
            p->token_of_row[row] = (i32)wm_divide(slot, top_k);
        if (SPEC.copies == COPIES_NOTHING && IS_SCALED && row >= 0)
            store_scale(&p->rows, {0, row}, wm_get(&p->rows.from_scale, 0, (i32)wm_divide(slot, top_k), 0));
        if (expert == BAD_EXPERT)
            wm_report(p->slots.status, BAD_ID);
    }
}

extern "C" __global__ void __launch_bounds__(DISPATCH_THREADS)
    warpmill_kernel(const __grid_constant__ wm_dispatch_params p) {
    /* A token's own copy does not depend on the sort, so most blocks make those meanwhile. */
    const u32 sorters = SPEC.copies == COPIES_TO_TOKENS ? (gridDim.x + 7) / 8 : gridDim.x;
    const u32 first_token = (u32)((u64)p.slots.tokens * blockIdx.x / sorters),
              end_token = (u32)((u64)p.slots.tokens * (blockIdx.x + 1) / sorters);
    for (i32 expert = (i32)threadIdx.x; expert < p.slots.experts; expert += DISPATCH_THREADS)
        earlier[expert] = later[expert] = 0;
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (p.counters && blockIdx.x == gridDim.x - 1 && (i32)threadIdx.x <= p.segments + TURN_COUNTERS)
        p.counters[threadIdx.x] = 0;

    [[maybe_unused]] const wm_place at = place_of_piece(&p, first_token, end_token - first_token, threadIdx.x / 32);
    if (SPEC.copies == COPIES_TO_SLOTS)
        prefetch_piece(&p, at);
    if (blockIdx.x < sorters)
        sort_slots(&p, first_token, end_token);
    if (SPEC.copies == COPIES_TO_SLOTS) {
        __syncthreads(); /* The block's rows are all known. */
        copy_to_slots(&p, first_token, end_token - first_token, at);
    }
    [[maybe_unused]] const u32 first_copier = min(sorters, gridDim.x - 1);
    if (SPEC.copies == COPIES_TO_TOKENS && blockIdx.x >= first_copier)
        copy_tokens(&p, blockIdx.x - first_copier, gridDim.x - first_copier);
}
