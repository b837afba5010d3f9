/* What wm_route and wm_moe check alike. */
#pragma once
#include "ops/common/check.h"
#include "shared/route_keys.h"

/* For arguments whose tensors have been read. Sets all of the parameters but the weights and the ids. */
wm_status wm_check_route(const wm_route_args *x, const char *bias_name, int64_t top_k, wm_route_params *p);
