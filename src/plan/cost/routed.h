/* What to expect of the routing of a layer with few tokens, if experts are chosen evenly. */
#pragma once
#include <math.h>

#include "plan/problem.h"

/* That a token chooses a given expert. */
static inline double wm_odds_of_expert(const wm_routed_kind *r, i32 slots) {
    return fmin(1, (double)slots / r->tokens / r->all_experts);
}

/* The local experts that have a slot. */
static inline double wm_experts_reached(const wm_routed_kind *r, i32 slots) {
    return fmax(1, r->experts * (1 - pow(1 - wm_odds_of_expert(r, slots), r->tokens)));
}

/* Short of this, under an eighth of the slots share an expert. On an H200 it then takes longer to find those than to
 * read their weights again, which L2 often still has. */
static inline bool wm_often_shares(const wm_routed_kind *r, i32 slots) {
    return r->tokens > 1 && slots > r->all_experts / 4;
}
