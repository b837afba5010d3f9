/* How the logits are shared among blocks. A team is the queries of one sequence that a block takes together, and its
 * strips cover all of their keys. The strips of all teams are put end to end, and each block takes an equal share.
 *
 * Every block adds them up for itself, so there is no schedule that could be out of date. */
#pragma once
#include "ptx/control.h"
#include "shared/mqa.h"

static constexpr wm_mqa_frame FRAME = wm_mqa_frame_of(SPEC);
enum {
    OWN_QUERIES = SPEC.queries,
    TEAM_QUERIES = OWN_QUERIES * FRAME.consumers,
    IS_PAGED = SPEC.is_paged,
    CONSUMER_WARPS = 4 * SPEC.consumers,
    THREADS = FRAME.threads,
    SETUP_STRIPS = 2, /* what it costs to start on a team */
};

typedef struct {
    i32 sequence, query, queries; /* its first query, counted over all sequences */
    i32 first_strip, end_strip, start_key, end_key;
} team;

WM_INLINE i32 team_count(const wm_mqa_params *p) { return p->sequences * (i32)p->teams.value; }

/* If the whole warp asks for one team, its lanes take a query each. */
WM_INLINE team team_at(const wm_mqa_params *p, i32 number, bool is_by_warp) {
    const i32 sequence = IS_PAGED ? (i32)wm_divide((u32)number, p->teams) : 0;
    const i32 first = (number - sequence * (i32)p->teams.value) * TEAM_QUERIES;
    team t = {sequence, sequence * p->queries + first, wm_min(TEAM_QUERIES, p->queries - first), 0, 0, p->key_count, 0};
    WM_UNROLL
    for (i32 i = 0; i < (is_by_warp ? 1 : TEAM_QUERIES); i++) {
        const i32 query = TEAM_QUERIES == 1 ? 0 : wm_min(is_by_warp ? lane_index() : i, t.queries - 1);
        const wm_key_range range = wm_range_of_query(p, IS_PAGED, t.query + query);
        t.start_key = wm_min(t.start_key, range.start < range.end ? range.start : p->key_count);
        t.end_key = wm_max(t.end_key, range.start < range.end ? range.end : 0);
    }
    if (is_by_warp && TEAM_QUERIES > 1) {
        t.start_key = IS_PAGED ? 0 : __reduce_min_sync(~0U, t.start_key);
        t.end_key = __reduce_max_sync(~0U, t.end_key);
    }
    t.end_strip = wm_ceil_div(t.end_key, MQA_STRIP_KEYS);
    t.first_strip = IS_PAGED ? 0 : wm_min(t.end_strip, t.start_key / MQA_STRIP_KEYS);
    return t;
}

WM_INLINE i32 cost_of(team t) { return t.end_strip - t.first_strip + SETUP_STRIPS; }

/* What is left of a block's share. */
typedef struct {
    i64 cost;
    i32 team, skipped; /* the part of that team's cost that earlier blocks bear */
} share;

/* Where a block's run starts. Any rounding that keeps their order will do, and a division would slow a small call. */
WM_INLINE i64 start_of_run(i64 total, u32 block) {
    const u32 fraction = __float2uint_rz((float)block * __fdividef(0x1p32F, (float)gridDim.x));
    return block == gridDim.x ? total : (i64)__umul64hi((u64)total, (u64)fraction << 32);
}

/* Of this lane's team, among the 32 from `first`. */
WM_INLINE u32 cost_in_lane(const wm_mqa_params *p, i64 first) {
    const i64 number = first + lane_index();
    const u32 cost = (u32)cost_of(team_at(p, (i32)min(number, (i64)team_count(p) - 1), false));
    return number < team_count(p) ? cost : 0;
}

/* This block's share, which starts `start` into the 32 teams from `first`. */
WM_INLINE share share_among(i32 first, u32 own, u32 start, i64 total) {
    u32 through = own;
    WM_RUNNING_SUM(through);
    const i32 lane = __popc(__ballot_sync(~0U, through <= start));
    return {start_of_run(total, blockIdx.x + 1) - start_of_run(total, blockIdx.x), first + lane,
            (i32)(start - WM_FROM(through - own, lane))};
}

/* Where each team has a lane, no warp waits for another. */
WM_INLINE share find_share_of_few(const wm_mqa_params *p) {
    const u32 own = cost_in_lane(p, 0), total = __reduce_add_sync(~0U, own);
    return share_among(0, own, (u32)start_of_run(total, blockIdx.x), total);
}

/* All threads call it. `memory` has room for a share, and then a sum for each warp.
 *
 * A warp adds up a range of teams, 32 at a time so that its loads are coalesced. Its lanes keep the sums of equal parts
 * of that range, so the one that finds the block's start has little to read again. */
WM_INLINE share find_share(const wm_mqa_params *p, char *memory) {
    share *found = (share *)memory;
    i64 *warp_sums = (i64 *)(found + 1), own = 0, total = 0;
    const i32 lane = lane_index(), warp = (i32)threadIdx.x / 32;
    const i32 steps = wm_ceil_div(team_count(p), THREADS), shift = 32 - __clz((steps - 1) / 32);
    u32 cost = 0;
    enum { AT_ONCE = TEAM_QUERIES <= 2 ? 4 : 1 };
    WM_ROLLED
    for (i32 first = 0; first < steps; first += AT_ONCE) {
        u32 costs[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0; i < AT_ONCE; i++)
            costs[i] = cost_in_lane(p, ((i64)warp * steps + first + i) * 32);
        WM_UNROLL
        for (i32 i = 0, step = first; i < AT_ONCE; i++, step++) {
            const u32 sum = __reduce_add_sync(~0U, costs[i]);
            own += step >> shift == lane && step < steps ? sum : 0;
        }
        cost = costs[0];
    }
    i64 through = own;
    WM_UNROLL
    for (i32 gap = 1; gap < 32; gap *= 2) {
        const i64 earlier = __shfl_up_sync(~0U, through, gap);
        through += lane >= gap ? earlier : 0;
    }
    if (lane == 31)
        warp_sums[warp] = through;
    __syncthreads();
    for (i32 other = 0; other < THREADS / 32; other++) {
        through += other < warp ? warp_sums[other] : 0;
        total += warp_sums[other];
    }
    i64 start = start_of_run(total, blockIdx.x);
    if (const u32 owners = __ballot_sync(~0U, through - own <= start && start < through)) {
        i32 first = (warp * steps + (WM_LOWEST_BIT(owners) << shift)) * 32;
        start -= WM_FROM(through - own, WM_LOWEST_BIT(owners));
        WM_ROLLED
        for (u32 sum; steps > 1 && start >= (sum = __reduce_add_sync(~0U, cost = cost_in_lane(p, first))); first += 32)
            start -= sum;
        const share s = share_among(first, cost, (u32)start, total);
        if (lane == 0)
            *found = s;
    }
    __syncthreads();
    return *found;
}

/* Gives the next team, with only the strips that are this block's. Each role calls it for itself. */
WM_INLINE bool next_team(const wm_mqa_params *p, share *s, team *t) {
    while (s->cost > 0) {
        *t = team_at(p, s->team++, true);
        const i32 taken = (i32)min(s->cost, (i64)(cost_of(*t) - s->skipped));
        t->end_strip = uniform(t->first_strip + s->skipped + taken - SETUP_STRIPS);
        t->first_strip = uniform(t->first_strip + wm_max(0, s->skipped - SETUP_STRIPS));
        s->cost -= taken;
        s->skipped = 0;
        if (t->first_strip < t->end_strip)
            return true;
    }
    return false;
}
