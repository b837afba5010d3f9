#include "base/device.h"

#include <string.h>

#include "base/error.h"
#include "base/text.h"

static const wm_device PRESETS[] = {
    {"A100", 80, 108, 166912, 2039},      {"A10", 86, 72, 101376, 600},    {"L40S", 89, 142, 101376, 864},
    {"H100 SXM", 90, 132, 232448, 3352},  {"H200", 90, 132, 232448, 4814}, {"B200", 100, 148, 232448, 7700},
    {"RTX 5090", 120, 170, 101376, 1792},
};

wm_status wm_device_presets(const char *arch, const wm_device **first, size_t *count) {
    const char *at = arch;
    int64_t number = 0;
    const bool has_form = wm_skip(&at, "sm_") && wm_read_number(&at, 999, &number) && (!*at || !strcmp(at, "a"));
    for (size_t i = 0; has_form && i < WM_COUNT(PRESETS); i++)
        if (PRESETS[i].arch == number) {
            *first = &PRESETS[i];
            for (*count = 0; i < WM_COUNT(PRESETS) && PRESETS[i].arch == number; i++)
                ++*count;
            return WM_OK;
        }
    return WM_INVALID("arch is \"%s\": it must be sm_80, sm_86, sm_89, sm_90a, sm_100a or sm_120", arch);
}

wm_status wm_device_preset(const char *arch, wm_device *device) {
    const wm_device *presets;
    size_t count;
    WM_TRY(wm_device_presets(arch, &presets, &count));
    *device = presets[0];
    return WM_OK;
}
