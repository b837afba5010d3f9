/* Lowers any GEMM or convolution to a step. These are called in their order here. */
#pragma once
#include "ops/common/operations.h"
#include "ops/common/scales.h"

/* The types that b may have beside a's, and those of d, c and bias. */
unsigned wm_b_types_for(int32_t a_type);
unsigned wm_result_types_for(int32_t a_type);
enum { OPERAND_TYPES = FP8_TYPES | WIDE_TYPES | WM_TYPE_BIT(WM_FP64) | WM_TYPE_BIT(WM_INT8) };

/* TMA takes strides that are positive multiples of 16 bytes, below 2^40. A whole batch may share one matrix. */
bool wm_fits_tma(const wm_view *view, i32 groups, i32 rows);

/* Appends one whose name has that place in the call's plan. */
wm_step *wm_add_gemm(wm_call *call, i32 place);

wm_status wm_read_formula(const double *alpha, const double *beta, double slope, int64_t activation, bool has_c,
                          wm_gemm_params *params);

/* Checks the shapes of the index and the status word, for a problem whose layout and sizes are set, and binds them. */
wm_status wm_read_index_and_status(const wm_tensor *index, const wm_tensor *status, int64_t start_alignment,
                                   wm_step *step);

/* Lets a dense step's plan use the workspace. One that is `forced` is planned as if there were room, so that a refusal
 * can say how much it needs. */
void wm_offer_workspace(const wm_call *call, bool is_forced, wm_step *step);

/* Derives the rest from the problem's layout, its sizes, any formats with scales, and the parameters' views. */
wm_status wm_close_gemm(const wm_call *call, int64_t expected_m, bool rounds_to_tf32, wm_step *step);

/* For a closed GEMM that is the call's last step: has it work on copies, of whichever tensors that makes it faster. */
void wm_repack_gemm(wm_call *call);
