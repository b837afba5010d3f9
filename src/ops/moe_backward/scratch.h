/* Most of a backward pass's scratch is needed for only some of its GEMMs. So pieces take each other's places, and lie
 * in a gradient of weights until that is written, if they fit there. */
#pragma once
#include "exec/call.h"

/* A phase is a GEMM with the steps around it. They run in this order, and each has a bit. */
enum { PHASE_D_H = 1, PHASE_D_X = 2, PHASE_D_W2 = 4, PHASE_D_W1 = 8 };
enum { ROOMS = 3, MOST_PIECES = 64 }; /* A pass takes about half as many, whatever its sizes. */

typedef struct {
    uintptr_t start;
    i64 bytes;
    u32 phases; /* in which it is free */
} wm_room;

typedef struct {
    i64 start, end; /* in its room */
    u32 phases;
    i32 room;
} wm_piece;

typedef struct {
    wm_call *call;
    u32 phases;           /* of what is taken next */
    wm_room rooms[ROOMS]; /* The last is the rest of the workspace, and takes any piece. */
    i64 unshared_bytes;   /* of the workspace, before that */
    i32 count;
    wm_piece pieces[MOST_PIECES];
} wm_shared_scratch;

/* From here on, until `call->sharing` is cleared, wm_take_scratch gives such pieces. */
void wm_share_scratch(const wm_moe_backward_args *args, wm_call *call, wm_shared_scratch *s);

/* What is taken next is needed from one phase through another. */
static inline void wm_live(const wm_call *call, u32 first, u32 last) {
    ((wm_shared_scratch *)call->sharing)->phases = 2 * last - first;
}

/* A step that runs beside a GEMM of the phase before starts to write then. */
static inline void wm_live_earlier(const wm_call *call) {
    wm_shared_scratch *s = call->sharing;
    s->phases |= s->phases >> 1;
}
