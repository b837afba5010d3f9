#include "plan/cost/correction.h"

#include <math.h>

typedef struct {
    float least[CORRECTION_INPUTS], greatest[CORRECTION_INPUTS];
    float inner[CORRECTION_INPUTS][CORRECTION_UNITS], inner_bias[CORRECTION_UNITS];
    float outer[CORRECTION_UNITS], outer_bias;
} network;

static const network NETWORKS[] = {
    {
#include "plan/cost/fitted/scaled_correction.inc"
    },
    {
#include "plan/cost/fitted/broad_correction.inc"
    },
    {
#include "plan/cost/fitted/conv_correction.inc"
    },
    {
#include "plan/cost/fitted/short_scaled_correction.inc"
    },
    {
#include "plan/cost/fitted/short_broad_correction.inc"
    },
    {
#include "plan/cost/fitted/thin_correction.inc"
    },
    {
#include "plan/cost/fitted/short_thin_correction.inc"
    },
};

void wm_list_traits(const double *sizes, size_t size_count, const double *shares, size_t share_count, float *traits) {
    for (size_t i = 0; i < size_count; i++)
        traits[i] = logf((float)sizes[i]);
    for (size_t i = 0; i < share_count; i++)
        traits[size_count + i] = (float)shares[i];
}

static float squash(float x) { return x / (1 + fabsf(x)); }

double wm_correction(wm_network which, const float inputs[CORRECTION_INPUTS]) {
    const network *n = &NETWORKS[which];
    float units[CORRECTION_UNITS] = {0}, output = n->outer_bias;
    for (int i = 0; i < CORRECTION_INPUTS; i++) {
        const float input = fminf(fmaxf(inputs[i], n->least[i]), n->greatest[i]);
        for (int j = 0; j < CORRECTION_UNITS; j++)
            units[j] += input * n->inner[i][j];
    }
    for (int j = 0; j < CORRECTION_UNITS; j++)
        output += squash(units[j] + n->inner_bias[j]) * n->outer[j];
    return expf(0.3F * squash(output));
}
