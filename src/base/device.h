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
