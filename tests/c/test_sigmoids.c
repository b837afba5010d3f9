/* The polynomial behind GELU, which the host shares with the kernels, beside the C library in FP64. */
#include <float.h>
#include <math.h>

#include "check.h"
#include "shared/sigmoids.h"

static void check_at(float x) {
    const double exact = erfc(-x / sqrt(2)) / 2, share = wm_normal_share(x);
    CHECK(fabs(share - exact) <= 2e-7, "the share below %g is %.9g", x, share);
    /* A quarter of what docs/numerics.md allows, as a GPU's exponential is less exact. */
    CHECK(fabs(x * share - x * exact) <= (2e-6 * fabs(x * exact) + 5e-7) / 4, "GELU of %g is %.9g", x, x * share);
}

int main(void) {
    for (int i = -200000; i <= 200000; i++)
        check_at((float)i / 10000);
    for (int power = FLT_MIN_EXP; power < FLT_MAX_EXP; power++) {
        check_at(ldexpf(1.5F, power));
        check_at(ldexpf(-1.5F, power));
    }
    CHECK(wm_normal_share(INFINITY) == 1 && wm_normal_share(-INFINITY) == 0, "an infinity is past the whole tail");
    CHECK(isnan(wm_normal_share(NAN)), "a NaN is kept");
    return 0;
}
