/* The self-test's checks of all but the GEMMs, which must give the very bits that the CPU does. */
#pragma once
#include "warpmill.h"

/* NULL after the last. */
const char *helper_name(size_t number);

wm_status check_helper(size_t number, int device_index);
