#pragma once
#include "plan/problem.h"

/* Whether the stem kernels can run a convolution, once any gradient is whole vectors. They take x and w as they lie. */
bool wm_suits_stem(const wm_problem *problem);
