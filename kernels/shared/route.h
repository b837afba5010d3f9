/* wm_route, for the GPU and the CPU. All lanes of a warp take one token together. */
#pragma once
#include "shared/route_keys.h"

typedef struct {
    i32 best, second;
} wm_best_two;

WM_INLINE wm_best_two wm_merge_best(wm_best_two a, i32 best, i32 second) {
    const wm_best_two both = {wm_min(a.best, best), wm_min(wm_max(a.best, best), wm_min(a.second, second))};
    return both;
}

/* A mask of the lanes whose groups are chosen. */
WM_INLINE u32 wm_choose_groups(const wm_route_params *p, wm_route_spec s, const i32 *keys) {
    i32 WM_LANES(best), WM_LANES(second), WM_LANES(ahead);
    wm_best_two WM_LANES(two);
    WM_EACH (lane) {
        WM_AT(two, lane).best = WM_AT(two, lane).second = NO_KEY;
        WM_EACH_KEY (i, s)
            WM_AT(two, lane) = wm_merge_best(WM_AT(two, lane), keys[wm_key_at(s, lane, i)], NO_KEY);
    }
    WM_UNROLL
    for (i32 gap = 1; gap < s.group_lanes; gap *= 2) {
        WM_EACH (lane)
            WM_AT(best, lane) = WM_AT(two, lane).best, WM_AT(second, lane) = WM_AT(two, lane).second;
        WM_EACH (lane) {
            const i32 other_second = s.bias_type ? WM_FROM(second, lane ^ gap) : NO_KEY;
            WM_AT(two, lane) = wm_merge_best(WM_AT(two, lane), WM_FROM(best, lane ^ gap), other_second);
        }
    }
    WM_EACH (lane) {
        const wm_best_two own = WM_AT(two, lane);
        const bool adds = s.bias_type && own.second != NO_KEY;
        WM_AT(best, lane) = adds ? wm_key_of(wm_rank_of(own.best) + wm_rank_of(own.second)) : own.best;
    }
    WM_EACH (lane) {
        WM_AT(ahead, lane) = 0;
        WM_UNROLL
        for (i32 group = 0; group < 32 / s.group_lanes; group++) {
            const i32 theirs = WM_FROM(best, group * s.group_lanes), ours = WM_AT(best, lane);
            WM_AT(ahead, lane) += group < lane / s.group_lanes ? theirs <= ours : theirs < ours;
        }
    }
    u32 chosen;
    WM_BALLOT(chosen, lane, WM_AT(ahead, lane) < p->top_groups);
    return chosen;
}

typedef struct {
    i32 key, place;
} wm_candidate;

WM_INLINE wm_candidate wm_best_of_lane(wm_route_spec s, const i32 *keys, i32 lane) {
    wm_candidate best = {wm_least_key(s, keys, lane), 0};
    WM_EACH_KEY (i, s) {
        const i32 place = s.lane_keys - 1 - i;
        best.place = keys[wm_key_at(s, lane, place)] == best.key ? place : best.place;
    }
    return best;
}

/* Every key is written, as registers have no index. */
WM_INLINE void wm_drop_key(wm_route_spec s, i32 *keys, i32 lane, i32 place) {
    WM_EACH_KEY (i, s)
        keys[wm_key_at(s, lane, i)] = i == place ? NO_KEY : keys[wm_key_at(s, lane, i)];
}

WM_INLINE i32 *wm_id_at(const wm_route_params *p, i32 token, i32 choice) {
    return (i32 *)p->ids.data + wm_offset(&p->ids, 0, token, choice);
}

WM_INLINE float wm_logit_of(const wm_route_params *p, wm_route_spec s, i32 token, i32 id) {
    return wm_load(p->logits.data, wm_offset(&p->logits, 0, token, id), s.logits_type);
}

/* A lane keeps the logit of its `first` choice. Later ones are rare, so it reads back the ids that it wrote. */
WM_INLINE float wm_chosen_logit(const wm_route_params *p, wm_route_spec s, i32 token, i32 choice, float first) {
    return choice < 32 ? first : wm_logit_of(p, s, token, *wm_id_at(p, token, choice));
}

#define WM_EACH_CHOICE(choice, lane, p)                                                                                \
    WM_ROLLED                                                                                                          \
    for (i32 choice = lane; (choice) < (p)->top_k; (choice) += 32)

WM_INLINE wm_norm wm_norm_of_chosen(const wm_route_params *p, wm_route_spec s, i32 token,
                                    const float WM_LANES(firsts)) {
    i32 WM_LANES(own), least;
    float WM_LANES(sum);
    WM_EACH (lane) {
        WM_AT(own, lane) = NO_KEY;
        WM_EACH_CHOICE (choice, lane, p) {
            const float logit = wm_chosen_logit(p, s, token, choice, WM_AT(firsts, lane));
            WM_AT(own, lane) = wm_min(WM_AT(own, lane), wm_key_of(logit));
        }
    }
    WM_LEAST(least, lane, WM_AT(own, lane));
    WM_EACH (lane) {
        WM_AT(sum, lane) = 0;
        WM_EACH_CHOICE (choice, lane, p) {
            const float logit = wm_chosen_logit(p, s, token, choice, WM_AT(firsts, lane));
            WM_AT(sum, lane) += wm_relative_score(s, logit, wm_rank_of(least));
        }
    }
    WM_ADD_LANES(sum);
    const wm_norm norm = {wm_rank_of(least), WM_AT(sum, 0)};
    return norm;
}

/* What a token's weights are made from. */
typedef struct {
    wm_norm norm;
    u32 spoiled; /* the lanes that have a NaN */
    float WM_LANES(firsts);
} wm_choices;

/* Writes the ids. `s` is p->spec, which a kernel has as a constant. `keys` has room for all that wm_key_at can name. */
WM_INLINE wm_choices wm_choose_experts(const wm_route_params *p, wm_route_spec s, i32 token, i32 *keys) {
    wm_choices c = {.norm = wm_make_keys(p, s, token, keys)};
    const u32 allowed = s.group_lanes < 32 ? wm_choose_groups(p, s, keys) : ~0U;
    wm_candidate WM_LANES(offered);
    i32 WM_LANES(offered_id), WM_LANES(last_ids);
    WM_EACH (lane)
        WM_AT(offered, lane) = wm_best_of_lane(s, keys, lane);
    WM_BALLOT(c.spoiled, lane, WM_AT(offered, lane).key == KEY_OF_NAN);
    WM_EACH (lane) {
        wm_drop_key(s, keys, lane, WM_AT(offered, lane).place);
        WM_AT(offered, lane).key = allowed >> lane & 1 ? WM_AT(offered, lane).key : NO_KEY;
        WM_AT(last_ids, lane) = 0;
    }
    for (i32 start = 0; start < p->top_k; start += 32) {
        WM_ROLLED
        for (i32 turn = 0; turn < wm_min(32, p->top_k - start); turn++) {
            i32 least;
            u32 tied;
            WM_LEAST(least, lane, WM_AT(offered, lane).key);
            WM_BALLOT(tied, lane, WM_AT(offered, lane).key == least);
            WM_EACH (lane)
                WM_AT(offered_id, lane) = wm_experts_of(p, s, lane).first + WM_AT(offered, lane).place;
            const i32 id = WM_FROM(offered_id, WM_LOWEST_BIT(tied));
            WM_EACH (lane) {
                /* It does not depend on the votes, so it is found while they are under way. */
                const wm_candidate next = wm_best_of_lane(s, keys, lane);
                const bool has_won = (tied & (~0U >> (31 - lane))) == 1U << lane;
                wm_drop_key(s, keys, lane, has_won ? next.place : -1);
                WM_AT(offered, lane) = has_won ? next : WM_AT(offered, lane);
                WM_AT(last_ids, lane) = lane == turn ? id : WM_AT(last_ids, lane);
            }
        }
        WM_EACH (lane) {
            if (!start)
                WM_AT(c.firsts, lane) = wm_logit_of(p, s, token, WM_AT(last_ids, lane));
            if (start + lane < p->top_k)
                *wm_id_at(p, token, start + lane) = WM_AT(last_ids, lane);
        }
    }
    return c;
}

WM_INLINE void wm_route_token(const wm_route_params *p, wm_route_spec s, i32 token, i32 *keys) {
    const wm_choices c = wm_choose_experts(p, s, token, keys);
    const wm_norm norm = s.renormalizes ? wm_norm_of_chosen(p, s, token, c.firsts) : c.norm;
    WM_EACH (lane)
        WM_EACH_CHOICE (choice, lane, p) {
            const float logit = wm_chosen_logit(p, s, token, choice, WM_AT(c.firsts, lane));
            const float weight = wm_relative_score(s, logit, norm.peak) / norm.total * p->factor;
            wm_store(p->weights.data, wm_offset(&p->weights, 0, token, choice), TYPE_FP32,
                     c.spoiled ? wm_float(0x7FC00000) : weight);
        }
}
