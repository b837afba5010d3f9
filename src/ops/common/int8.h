/* The activations of a GEMM whose weights are INT8 with scales. */
#pragma once
#include "ops/common/scales.h"
#include "shared/quantize.h"

/* Adds a step that gives each row of p.x one scale. Returns p with its data and scale, which are in scratch. */
wm_quantize_params wm_add_int8_rows(wm_call *call, wm_quantize_params p, wm_format *format);
