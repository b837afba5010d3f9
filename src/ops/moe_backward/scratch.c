#include "ops/moe_backward/scratch.h"

#include "ops/common/gemm_step.h"

enum { PIECE_ALIGNMENT = 256 };

/* Only a gradient with no gaps, and no values to keep, has any. */
static wm_room room_in(const wm_tensor *d, bool is_added_to, u32 written_in) {
    if (!d->type || is_added_to)
        return (wm_room){0};
    const wm_view v = wm_view_of(d);
    const i64 rows = d->shape[1], cols = d->shape[2];
    const bool is_dense = (v.row_stride == cols && v.col_stride == 1) || (v.row_stride == 1 && v.col_stride == rows);
    if (!is_dense || (d->shape[0] > 1 && v.group_stride != rows * cols) || (uintptr_t)d->data % 16)
        return (wm_room){0};
    return (wm_room){(uintptr_t)d->data, d->shape[0] * rows * cols * wm_type_bytes(d->type), written_in - 1};
}

static i64 first_gap(const wm_shared_scratch *s, i32 room, i64 bytes) {
    i64 at = 0;
    for (i32 i = 0; i < s->count;) {
        const wm_piece *p = &s->pieces[i++];
        if (p->room == room && p->phases & s->phases && p->start < at + bytes && at < p->end) {
            at = (p->end + PIECE_ALIGNMENT - 1) / PIECE_ALIGNMENT * PIECE_ALIGNMENT;
            i = 0;
        }
    }
    return at;
}

static void *take_piece(void *sharing, int64_t bytes) {
    wm_shared_scratch *s = sharing;
    i32 room = 0;
    while (room < ROOMS - 1 &&
           (s->phases & ~s->rooms[room].phases || first_gap(s, room, bytes) + bytes > s->rooms[room].bytes))
        room++;
    const i64 at = first_gap(s, room, bytes), end = s->unshared_bytes + at + bytes;
    s->pieces[s->count++] = (wm_piece){at, at + bytes, s->phases, room};
    if (room == ROOMS - 1 && end > s->call->scratch_bytes)
        s->call->scratch_bytes = end;
    return (void *)(s->rooms[room].start + (uintptr_t)at); // NOLINT(performance-no-int-to-ptr): it may be NULL
}

void wm_share_scratch(const wm_moe_backward_args *args, wm_call *call, wm_shared_scratch *s) {
    const wm_room rest = {.start = (uintptr_t)wm_take_scratch(call, 0)};
    *s = (wm_shared_scratch){call,
                             .rooms = {room_in(&args->d_w1, args->flags & WM_ADD_TO_D_W1, PHASE_D_W1),
                                       room_in(&args->d_w2, args->flags & WM_ADD_TO_D_W2, PHASE_D_W2), rest},
                             call->scratch_bytes};
    call->take_shared = take_piece;
    call->sharing = s;
}
