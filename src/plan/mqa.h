/* The one kernel of the attention logits, fitted to a call and a device. */
#pragma once
#include "plan/plan.h"
#include "shared/mqa.h"

/* Sets the spec, the workers, the threads, the shared memory and the config's stages. */
wm_plan wm_plan_mqa(const wm_mqa_params *params, const wm_device *device);
