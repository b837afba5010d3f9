/* Layers whose first GEMM is the chained kernel's, which gates and may do the second GEMM too. */
#pragma once
#include "ops/moe/steps.h"

bool wm_is_chained(const wm_layer_steps *l);

/* Whether a layer with few rows for each expert is faster with a dispatch, chained or not, than with routed GEMMs. */
bool wm_gains_by_dispatch(const wm_layer_steps *l);

/* If the chained kernel can do the call's last step, which is a second GEMM, this hands it to the step before. */
void wm_chain_second_gemm(const wm_layer_steps *l);
