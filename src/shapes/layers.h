/* The shapes that are not one GEMM, or that have packed weights. They stand apart because `warpmill emit` needs none of
 * their code. */
#pragma once
#include "shapes/describe.h"

extern const wm_layer_kind wm_linear_kind, wm_moe_kind, wm_logits_kind;
