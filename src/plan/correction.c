#include "plan/correction.h"

#include <math.h>

static const struct {
    float least[CORRECTION_INPUTS], greatest[CORRECTION_INPUTS];
    float inner[CORRECTION_INPUTS][CORRECTION_UNITS], inner_bias[CORRECTION_UNITS];
    float outer[CORRECTION_UNITS], outer_bias;
} NETWORK = {
#include "plan/correction_weights.inc"
};

static float squash(float x) { return x / (1 + fabsf(x)); }

double wm_correction(const float inputs[CORRECTION_INPUTS]) {
    float units[CORRECTION_UNITS] = {0}, output = NETWORK.outer_bias;
    for (int i = 0; i < CORRECTION_INPUTS; i++) {
        const float input = fminf(fmaxf(inputs[i], NETWORK.least[i]), NETWORK.greatest[i]);
        for (int j = 0; j < CORRECTION_UNITS; j++)
            units[j] += input * NETWORK.inner[i][j];
    }
    for (int j = 0; j < CORRECTION_UNITS; j++)
        output += squash(units[j] + NETWORK.inner_bias[j]) * NETWORK.outer[j];
    return expf(0.3F * squash(output));
}
