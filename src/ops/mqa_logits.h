/* The kernel that a call of wm_mqa_logits would run. */
#pragma once
#include "ops/call.h"
#include "shared/mqa.h"

wm_status wm_mqa_logits_kernel(const wm_mqa_logits_args *args, const wm_options *options, const wm_device *device,
                               wm_spec *spec);
