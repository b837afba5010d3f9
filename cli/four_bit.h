/* Random 4-bit weights, as a checkpoint has them. */
#pragma once
#include "shapes/shape.h"

/* Draws weights [N, K] of the shape's format, with values of about 1 / sqrt(K), and packs them on the CPU. The caller
 * frees `given`, whether this succeeds or not. */
wm_status draw_four_bit(const wm_shape *shape, int64_t n, int64_t k, const wm_tensor *packed, uint64_t *state,
                        wm_pack_args *given);
void free_four_bit(const wm_pack_args *given);

/* One weight, by the formulas in warpmill.h. It does not read the packed form. */
double four_bit_value(const wm_pack_args *given, i32 a_type, i32 group, i32 row, i32 k);
