/* Whether copies in the workspace save a GEMM more time than they take. Every call that could use one asks, so these
 * are a few operations, and look at no plan. */
#pragma once
#include "plan/problem.h"

/* `moved_bytes` is the size of all the copies. An operand that is odd would be loaded an element at a time. If the
 * copies take TF32 from mma.sync to wgmma, `wgmma_fill` is the share of its products that are of use; else it is 0. */
bool wm_pays_to_copy_operands(const wm_problem *p, bool a_is_odd, bool b_is_odd, double wgmma_fill, double moved_bytes);

/* `d` and `c` are NULL unless they would be copied. A kernel that stores by parts/bands.h gains little. */
bool wm_pays_to_copy_results(const wm_problem *p, const wm_view *d, const wm_view *c, bool stores_bands,
                             double moved_bytes);

/* Of the image of fprop or dgrad, or else its filters, whose channels end `rest` bytes past where TMA could stop. */
bool wm_pays_to_pad(const wm_problem *p, bool of_image, i32 rest, bool adds_launch, double moved_bytes);
