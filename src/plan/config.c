#include "plan/config.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "shared/spec.h"

static const struct {
    const char *name;
    size_t offset;
    i32 least, greatest;
} SETTINGS[] = {
#define DESCRIBE(name, least, greatest) {#name, offsetof(wm_config, name), least, greatest},
    WM_SETTINGS(DESCRIBE)
#undef DESCRIBE
};

static const char *const FAMILY_NAMES[] = {
    [KERNEL_GENERAL] = "general",   [KERNEL_TALL] = "tall",     [KERNEL_SKINNY] = "skinny",
    [KERNEL_BROAD] = "broad",       [KERNEL_SHRINK] = "shrink", [KERNEL_EXPAND] = "expand",
    [KERNEL_PORTABLE] = "portable", [KERNEL_STEM] = "stem",     [KERNEL_TMEM] = "tmem",
};

static bool names_tile(i32 kernel) { return kernel != KERNEL_GENERAL && kernel != KERNEL_STEM; }

static i32 *setting(wm_config *config, size_t which) { return (i32 *)((char *)config + SETTINGS[which].offset); }

wm_config wm_open_config(i32 kernel, i32 tile_m, i32 tile_n) {
    wm_config config = {.kernel = kernel, .tile_m = tile_m, .tile_n = tile_n};
    for (size_t i = 0; i < WM_COUNT(SETTINGS); i++)
        *setting(&config, i) = CHOOSE;
    return config;
}

static wm_status parse_setting(const char *name, const char **at, wm_config *config) {
    for (size_t i = 0; i < WM_COUNT(SETTINGS); i++) {
        const char *rest = *at;
        int64_t value = 0;
        if (!wm_skip(&rest, ",") || !wm_skip(&rest, SETTINGS[i].name) || !wm_skip(&rest, "="))
            continue;
        if (!wm_read_number(&rest, SETTINGS[i].greatest, &value) || value < SETTINGS[i].least)
            return WM_INVALID("plan is \"%s\": %s must be from %d to %d", name, SETTINGS[i].name, SETTINGS[i].least,
                              SETTINGS[i].greatest);
        *setting(config, i) = (i32)value;
        *at = rest;
        return WM_OK;
    }
    return WM_INVALID("plan is \"%s\": \"%s\" is not a list of known settings, such as \",split=2\"", name, *at);
}

wm_status wm_parse_config(const char *name, wm_config *config) {
    const char *at = name;
    int64_t tile_m = 0, tile_n = 0;
    size_t kernel = 0;
    while (kernel < WM_COUNT(FAMILY_NAMES) && !wm_skip(&at, FAMILY_NAMES[kernel]))
        kernel++;
    if (kernel == WM_COUNT(FAMILY_NAMES) ||
        (names_tile((i32)kernel) && (!wm_skip(&at, ":") || !wm_read_number(&at, 1024, &tile_m) || !wm_skip(&at, "x") ||
                                     !wm_read_number(&at, 1024, &tile_n))))
        return WM_INVALID(
            "plan is \"%s\": it must be \"general\" or \"stem\", or start like \"tall:256x128\" with tall, skinny, "
            "broad, shrink, expand, portable or tmem",
            name);
    *config = wm_open_config((i32)kernel, (i32)tile_m, (i32)tile_n);
    while (*at)
        WM_TRY(parse_setting(name, &at, config));
    return WM_OK;
}

void wm_name_config(const wm_config *config, char *name, size_t capacity) {
    wm_config values = *config;
    size_t length = (size_t)snprintf(name, capacity, "%s", FAMILY_NAMES[config->kernel]);
    if (names_tile(config->kernel) && length < capacity)
        length += (size_t)snprintf(name + length, capacity - length, ":%dx%d", config->tile_m, config->tile_n);
    for (size_t i = 0; i < WM_COUNT(SETTINGS) && length < capacity; i++)
        if (*setting(&values, i) != CHOOSE)
            length +=
                (size_t)snprintf(name + length, capacity - length, ",%s=%d", SETTINGS[i].name, *setting(&values, i));
}
