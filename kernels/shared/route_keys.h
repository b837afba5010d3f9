/* The parameters of wm_route, and a key for each expert of a token, spread over the lanes of a warp.
 *
 * Each group has the same number of lanes, and each lane neighbouring experts of one group. So among equals the lowest
 * lane has the lowest id, and a lane is in or out as a whole. */
#pragma once
#include "shared/spec.h"
#include "shared/view.h"

enum {
    MOST_ROUTED_EXPERTS = 4096,
    MOST_EXPERT_GROUPS = 32,
    MOST_LANE_KEYS = 2 * MOST_ROUTED_EXPERTS / 32, /* nearly half of the lanes may have no group */
    MOST_KEYS_IN_REGISTERS = 32,
    KEY_OF_NAN = -0x7FFFFFFF - 1,
    NO_KEY = 0x7FFFFFFF,
};

/* With `is_full`, every key of every lane has an expert, and logits and bias are vectors. */
#define WM_ROUTE_FIELDS logits_type, bias_type, is_sigmoid, renormalizes, group_lanes, lane_keys, is_full
WM_SPEC(wm_route_spec, WM_ROUTE_FIELDS);
#define WM_ROUTE_SPEC_OF(s)                                                                                            \
    {(s).logits_type, (s).bias_type, (s).is_sigmoid, (s).renormalizes, (s).group_lanes, (s).lane_keys, (s).is_full}

typedef struct {
    wm_view logits, bias, weights, ids;
    wm_route_spec spec;
    i32 tokens, top_k, groups, top_groups, group_size;
    float factor;
} wm_route_params;
WM_STATIC_ASSERT(sizeof(wm_route_params) == 248, "host and device layouts differ");

WM_CONSTEXPR i32 wm_route_warps(i32 lane_keys) { return lane_keys <= MOST_KEYS_IN_REGISTERS ? 4 : 1; }

#ifdef __CUDACC__
#define WM_EACH_KEY(i, s) _Pragma("unroll 32") for (i32 i = 0; (i) < (s).lane_keys; (i)++)
WM_INLINE i32 wm_key_at(wm_route_spec s, i32 lane, i32 i) {
    return s.lane_keys <= MOST_KEYS_IN_REGISTERS ? i : i * 32 + lane;
}
WM_INLINE float wm_quick_exp(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
    return x;
}
WM_INLINE float wm_quick_inverse(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
/* Adding zero makes -0 into 0, and gives every NaN the same bits. */
WM_INLINE u32 wm_canonical_bits(float x) { return wm_bits(__fadd_rn(x, 0)); }
#else
#define WM_EACH_KEY(i, s) for (i32 i = 0; (i) < (s).lane_keys; (i)++)
WM_INLINE i32 wm_key_at(wm_route_spec s, i32 lane, i32 i) { return lane * s.lane_keys + i; }
WM_INLINE float wm_quick_exp(float x) { return expf(x); }
WM_INLINE float wm_quick_inverse(float x) { return 1 / x; }
WM_INLINE u32 wm_canonical_bits(float x) { return isnan(x) ? 0x7FFFFFFF : wm_bits(x + 0); }
#endif

/* The higher a rank, the less its key. NaN comes first, and minus infinity before NO_KEY. */
WM_INLINE u32 wm_flip_order(u32 bits) { return bits ^ (bits >> 31 ? 0x80000000 : ~0U); }
WM_INLINE i32 wm_key_of(float rank) { return (i32)wm_flip_order(wm_canonical_bits(rank)); }
WM_INLINE float wm_rank_of(i32 key) { return wm_float((u32)key ^ (key < 0 ? ~0U : 0x80000000)); }

WM_INLINE float wm_quick_sigmoid(float x) { return wm_quick_inverse(1 + wm_quick_exp(-x)); }

/* In proportion to the score, and at least a half for the logit `peak`, so that a sum of these cannot underflow. */
WM_INLINE float wm_relative_score(wm_route_spec s, float logit, float peak) {
    if (!s.is_sigmoid)
        return wm_quick_exp(logit - peak);
    return wm_quick_exp((logit < 0 ? logit : 0) - (peak < 0 ? peak : 0)) * wm_quick_sigmoid(fabsf(logit));
}

/* Leaves the sum in every lane. */
#define WM_ADD_LANES(values)                                                                                           \
    WM_UNROLL                                                                                                          \
    for (i32 gap = 1; gap < 32; gap *= 2) {                                                                            \
        float WM_LANES(other);                                                                                         \
        WM_EACH (lane)                                                                                                 \
            WM_AT(other, lane) = WM_FROM(values, lane ^ gap);                                                          \
        WM_EACH (lane)                                                                                                 \
            WM_AT(values, lane) += WM_AT(other, lane);                                                                 \
    }

typedef struct {
    i32 first, count; /* which may be negative, or more than its keys */
} wm_lane_experts;

WM_INLINE wm_lane_experts wm_experts_of(const wm_route_params *p, wm_route_spec s, i32 lane) {
    const i32 group = lane / s.group_lanes, before = lane % s.group_lanes * s.lane_keys;
    const wm_lane_experts all = {lane * s.lane_keys, s.lane_keys},
                          some = {group * p->group_size + before, group < p->groups ? p->group_size - before : 0};
    return s.is_full ? all : some;
}

/* Reads a lane's values in order, from the first. */
typedef struct {
    const wm_view *view;
    i32 type, row;
    u32 words[4];
} wm_reader;

/* A key with no expert reads the first one's value, so that no load waits behind a branch. */
WM_INLINE float wm_read_expert(wm_reader *r, wm_route_spec s, wm_lane_experts own, i32 i) {
    if (!s.is_full)
        return wm_load(r->view->data, wm_offset(r->view, 0, r->row, i < own.count ? own.first + i : 0), r->type);
    const i32 bytes = wm_type_bytes(r->type), byte = i * bytes;
    const char *at = (const char *)r->view->data + (r->row * r->view->row_stride + own.first) * bytes + byte;
#ifdef __CUDACC__
    if (s.lane_keys * bytes >= 16 && s.lane_keys <= MOST_KEYS_IN_REGISTERS) {
        if (byte % 16 == 0) /* The compiler would take a uint4 apart again. */
            asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(r->words[0]), "=r"(r->words[1]), "=r"(r->words[2]), "=r"(r->words[3])
                         : "l"(at));
        const u32 word = r->words[byte / 4 % 4];
        return r->type == TYPE_FP32 ? wm_float(word) : wm_from_16_bits(word >> i % 2 * 16, r->type);
    }
#endif
    return wm_load(at, 0, r->type);
}

WM_INLINE i32 wm_least_key(wm_route_spec s, const i32 *keys, i32 lane) {
    i32 least = NO_KEY;
    WM_EACH_KEY (i, s)
        least = wm_min(least, keys[wm_key_at(s, lane, i)]);
    return least;
}

/* What a score is relative to, and what it is divided by. */
typedef struct {
    float peak, total;
} wm_norm;

/* Of a softmax over all experts, from the keys of their logits. */
WM_INLINE wm_norm wm_norm_of_all(wm_route_spec s, const i32 *keys) {
    i32 least;
    float WM_LANES(sum);
    WM_LEAST(least, lane, wm_least_key(s, keys, lane));
    WM_EACH (lane) {
        WM_AT(sum, lane) = 0;
        WM_EACH_KEY (i, s) {
            const i32 key = keys[wm_key_at(s, lane, i)];
            WM_AT(sum, lane) += key == NO_KEY ? 0 : wm_relative_score(s, wm_rank_of(key), wm_rank_of(least));
        }
    }
    WM_ADD_LANES(sum);
    const wm_norm norm = {wm_rank_of(least), WM_AT(sum, 0)};
    return norm;
}

/* With no bias the logits rank. They have the order of the scores, and no ties that come from rounding those. */
WM_INLINE wm_norm wm_make_keys(const wm_route_params *p, wm_route_spec s, i32 token, i32 *keys) {
    wm_norm norm = {0, 1};
    wm_reader logits = {&p->logits, s.logits_type, token, {0}}, bias = {&p->bias, s.bias_type, 0, {0}};
    WM_EACH (lane) {
        const wm_lane_experts own = wm_experts_of(p, s, lane);
        WM_EACH_KEY (i, s) {
            float rank = wm_read_expert(&logits, s, own, i);
            if (s.bias_type && s.is_sigmoid)
                rank = wm_quick_sigmoid(rank) + wm_read_expert(&bias, s, own, i);
            keys[wm_key_at(s, lane, i)] = i < own.count ? wm_key_of(rank) : NO_KEY;
        }
    }
    if (!s.is_sigmoid && (s.bias_type || !s.renormalizes))
        norm = wm_norm_of_all(s, keys);
    if (s.is_sigmoid || !s.bias_type)
        return norm;
    WM_EACH (lane) {
        const wm_lane_experts own = wm_experts_of(p, s, lane);
        WM_EACH_KEY (i, s) {
            i32 *key = &keys[wm_key_at(s, lane, i)];
            const float rank = fmaf(wm_relative_score(s, wm_rank_of(*key), norm.peak), wm_quick_inverse(norm.total),
                                    wm_read_expert(&bias, s, own, i));
            *key = i < own.count ? wm_key_of(rank) : NO_KEY;
        }
    }
    return norm;
}
