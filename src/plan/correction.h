/* A small fitted network that corrects the cost formula for what it leaves out: how blocks land on SMs, how loads meet
 * in L2, and how the clock follows the power drawn. It can move an estimate by 35% at most. */
#pragma once

enum { CORRECTION_INPUTS = 36, CORRECTION_UNITS = 96 };

/* The factor on an estimate. Each input is first held to the range that the fit has seen. */
double wm_correction(const float inputs[CORRECTION_INPUTS]);
