/* Every family of kernels. A row NAME stands for wm_NAME_family, which NAME.c defines. */
#pragma once
#include "plan/family.h"

#define WM_FAMILIES(ROW)                                                                                               \
    ROW(skinny)                                                                                                        \
    ROW(tall)                                                                                                          \
    ROW(slim)                                                                                                          \
    ROW(broad)                                                                                                         \
    ROW(routed)                                                                                                        \
    ROW(combining)                                                                                                     \
    ROW(chained)                                                                                                       \
    ROW(packed)                                                                                                        \
    ROW(direct)                                                                                                        \
    ROW(tmem)                                                                                                          \
    ROW(share)                                                                                                         \
    ROW(shrink)                                                                                                        \
    ROW(expand)                                                                                                        \
    ROW(compact)                                                                                                       \
    ROW(stem)                                                                                                          \
    ROW(portable)                                                                                                      \
    ROW(general)                                                                                                       \
    ROW(add_parts)                                                                                                     \
    ROW(repack)                                                                                                        \
    ROW(upload)                                                                                                        \
    ROW(pad_offsets)                                                                                                   \
    ROW(route)                                                                                                         \
    ROW(quantize)                                                                                                      \
    ROW(route_backward)                                                                                                \
    ROW(activation_backward)                                                                                           \
    ROW(add_groups)                                                                                                    \
    ROW(dequantize)                                                                                                    \
    ROW(convert_scales)                                                                                                \
    ROW(pack)                                                                                                          \
    ROW(count_slots)                                                                                                   \
    ROW(shuffle)                                                                                                       \
    ROW(dispatch)                                                                                                      \
    ROW(gate)                                                                                                          \
    ROW(combine)                                                                                                       \
    ROW(list_jobs)                                                                                                     \
    ROW(list_rows)                                                                                                     \
    ROW(spread)                                                                                                        \
    ROW(gate_gradient)                                                                                                 \
    ROW(sum_rows)                                                                                                      \
    ROW(dot_rows)                                                                                                      \
    ROW(transposing)                                                                                                   \
    ROW(mqa)

#define WM_DECLARE_FAMILY(name) extern const wm_family wm_##name##_family;
WM_FAMILIES(WM_DECLARE_FAMILY)
#undef WM_DECLARE_FAMILY
