/* Whether copies in the workspace save a GEMM more time than they take. Every call that could use one asks, so these
 * are a few operations, and look at no plan. */
#pragma once
#include "plan/problem.h"

/* `moved_bytes` is the size of all the copies. An operand that is odd would be loaded an element at a time. */
bool wm_pays_to_copy_operands(const wm_problem *p, bool a_is_odd, bool b_is_odd, bool gains_wgmma, double moved_bytes);

/* Of d, or c, or both. */
bool wm_pays_to_copy_results(const wm_problem *p, bool of_d, bool of_c, double moved_bytes);

/* Of a convolution's operand, whose channels end `rest` bytes into half a line. */
bool wm_pays_to_pad(const wm_problem *p, bool of_a, i32 rest, bool adds_launch, double moved_bytes);
