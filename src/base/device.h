/* What the planner and the compiler need to know of a GPU. The driver fills it in, or an architecture's preset. */
#pragma once
#include "warpmill.h"

typedef struct {
    char name[96];
    int32_t arch; /* compute capability, such as 90 */
    int32_t sms;
    int32_t shared_bytes;    /* the most that one block may have */
    int32_t memory_gb_per_s; /* nominal bandwidth */
} wm_device;

/* The usual card of an architecture named like "sm_90a". */
wm_status wm_device_preset(const char *arch, wm_device *device);

/* That card, and then any others of the architecture that plan differently. */
wm_status wm_device_presets(const char *arch, const wm_device **first, size_t *count);

/* What follows the number in the name of the target that kernels are compiled for. */
static inline const char *wm_arch_suffix(int arch) { return arch == 90 ? "a" : ""; }

/* The entry point of every kernel. */
#define WM_KERNEL_SYMBOL "warpmill_kernel"
