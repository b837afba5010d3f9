/* Has a GEMM or a convolution work on copies in the workspace, where the fast kernels cannot take its own tensors. */
#pragma once
#include "exec/call.h"
#include "families/repack.h"

/* The copies that are made before the call's last step, a GEMM, and the one that is made of its result. */
typedef struct {
    wm_call *call;
    i32 count;
    struct {
        wm_array from;
        wm_view to;
    } before[MOST_COPIES], after;
} wm_copies;

/* With none. Every call does this, so it leaves the lists as they are. */
static inline void wm_start_copies(wm_call *call, wm_copies *copies) {
    copies->call = call;
    copies->count = copies->after.to.type = 0;
}

/* Of a GEMM's a. Exact FP32 and FP64 are bound by their arithmetic however they lie. */
static inline bool wm_may_be_copied(i32 type) { return type != TYPE_FP32 && type != TYPE_FP64; }

/* The card that copies would be made for; 0 if the step may have none. */
int32_t wm_arch_of_copies(const wm_call *call, const wm_step *step);

/* A copy's columns are adjacent, and its rows are padded with zeros to so many. */
i64 wm_pitch_of_copy(const wm_array *array);

/* More than is ever taken if none can be made. */
double wm_bytes_of_copy(const wm_array *array);

/* Whether copies of that size are to be made. */
bool wm_takes_copies(const wm_call *call, double bytes, bool it_pays);

/* Returns the view of a new copy. */
wm_view wm_copy_of(wm_copies *copies, const wm_array *array);

/* For a closed step that writes every element of d, whose sizes are given. */
void wm_copy_results(wm_copies *copies, const i32 sizes[4], bool stores_bands, wm_step *step);

/* Puts the steps round the GEMM, which may move. */
void wm_add_copies(const wm_copies *copies);
