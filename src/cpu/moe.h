/* The steps around a mixture-of-experts layer's GEMMs, on host memory. Each may be empty. */
#pragma once
#include "shared/moe.h"

void wm_cpu_dispatch(const wm_dispatch_params *params);
void wm_cpu_gate(const wm_gate_params *params);
void wm_cpu_combine(const wm_combine_params *params);
