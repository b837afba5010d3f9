#pragma once
#include "plan/problem.h"

/* Whether the compact kernel is the one for a convolution, once its image is whole vectors. It takes w as it lies. */
bool wm_suits_compact(const wm_problem *problem);
