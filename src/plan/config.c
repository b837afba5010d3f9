#include "plan/config.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "plan/family.h"

#define EACH_SETTING(s, family) for (const wm_setting *(s) = (family)->settings; (s) && (s)->name; (s)++)

static i32 value_of(const wm_config *config, const wm_setting *s) {
    return *(const i32 *)((const char *)config + s->offset);
}

wm_config wm_open_config(const wm_family *family, i32 tile_m, i32 tile_n) {
    wm_config config;
    memset(&config, CHOOSE, sizeof config);
    config.family = family;
    config.tile_m = tile_m;
    config.tile_n = tile_n;
    return config;
}

/* Moves past `word` if it is the whole of the text's next word. */
static bool skip_word(const char **at, const char *word) {
    return strcspn(*at, ":,=") == strlen(word) && wm_skip(at, word);
}

/* Adds a word to the list that the message ends with. */
static void list_in_message(const char *word, bool is_first) {
    wm_set_error("%s%s%s", wm_last_error(), is_first ? " " : ", ", word);
}

static wm_status parse_setting(const char *name, const char **at, wm_config *config) {
    const char *rest = *at;
    if (!wm_skip(&rest, ",") || !*rest)
        return WM_INVALID("plan is \"%s\": \"%s\" is not a list of settings, such as \",split=2\"", name, *at);
    const char *word = rest;
    EACH_SETTING (s, config->family) {
        int64_t value = 0;
        if (!skip_word(&rest, s->name))
            continue;
        if (value_of(config, s) != CHOOSE)
            return WM_INVALID("plan is \"%s\": %s is given twice", name, s->name);
        if (!wm_skip(&rest, "=") || !wm_read_number(&rest, s->greatest, &value) || value < s->least)
            return WM_INVALID("plan is \"%s\": %s must be from %d to %d", name, s->name, s->least, s->greatest);
        *(i32 *)((char *)config + s->offset) = (i32)value;
        *at = rest;
        return WM_OK;
    }
    wm_set_error("plan is \"%s\": \"%.*s\" does not apply to %s, which takes", name, (int)strcspn(word, ",="), word,
                 config->family->name);
    EACH_SETTING (s, config->family)
        list_in_message(s->name, s == config->family->settings);
    return WM_INVALID_ARGUMENT;
}

wm_status wm_parse_config(const char *name, wm_config *config) {
    const char *at = name;
    int64_t tile_m = 0, tile_n = 0;
    const wm_family *const *family = wm_families;
    while (*family && !((*family)->complete && skip_word(&at, (*family)->name)))
        family++;
    if (!*family) {
        wm_set_error("plan is \"%s\": \"%.*s\" is no family: it must start like \"tall:256x128\", with one of", name,
                     (int)strcspn(name, ":,="), name);
        for (family = wm_families; *family; family++)
            if ((*family)->complete)
                list_in_message((*family)->name, family == wm_families);
        return WM_INVALID_ARGUMENT;
    }
    if (!(*family)->has_tile && *at == ':')
        return WM_INVALID("plan is \"%s\": %s takes no tile", name, (*family)->name);
    if ((*family)->has_tile && (!wm_skip(&at, ":") || !wm_read_number(&at, 1024, &tile_m) || !wm_skip(&at, "x") ||
                                !wm_read_number(&at, 1024, &tile_n)))
        return WM_INVALID("plan is \"%s\": it must start with a tile, like \"%s:32x64\"", name, (*family)->name);
    *config = wm_open_config(*family, (i32)tile_m, (i32)tile_n);
    while (*at)
        WM_TRY(parse_setting(name, &at, config));
    return WM_OK;
}

void wm_name_config(const wm_config *config, char *name, size_t capacity) {
    size_t length = (size_t)snprintf(name, capacity, config->family->has_tile ? "%s:%dx%d" : "%s", config->family->name,
                                     config->tile_m, config->tile_n);
    EACH_SETTING (s, config->family)
        if (value_of(config, s) != CHOOSE && length < capacity)
            length += (size_t)snprintf(name + length, capacity - length, ",%s=%d", s->name, value_of(config, s));
}

wm_config wm_for_any_size(const wm_config *given, wm_config completed) {
    EACH_SETTING (s, given->family)
        if (s->follows_sizes)
            *(i32 *)((char *)&completed + s->offset) = value_of(given, s);
    return completed;
}

bool wm_drop_shortcuts(wm_config *given, const wm_config *completed) {
    bool takes_any = false;
    EACH_SETTING (s, given->family)
        if (s->is_shortcut && value_of(completed, s) > 0) {
            *(i32 *)((char *)given + s->offset) = 0;
            takes_any = true;
        }
    return takes_any;
}

wm_status wm_check_settings_kept(const wm_config *given, const wm_config *completed) {
    EACH_SETTING (s, given->family) {
        /* A family may leave a setting that is off out of its names. */
        const i32 wanted = value_of(given, s), kept = wm_max(0, value_of(completed, s));
        if (wanted == CHOOSE || wanted == kept)
            continue;
        char name[WM_PLAN_NAME_BYTES];
        wm_name_config(given, name, sizeof name);
        return WM_FAIL(WM_UNSUPPORTED, "plan is \"%s\": %s=%d does not apply to this call: it must be %d, or left out",
                       name, s->name, wanted, kept);
    }
    return WM_OK;
}
