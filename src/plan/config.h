/* The choices that make a plan, and their name: "tall:256x128,split=1,stages=4,...". Names are stored in tuning files,
 * so a setting keeps its name and meaning for good. One left out of a name is the planner's to choose. */
#pragma once
#include "shared/portable.h"
#include "warpmill.h"

typedef struct wm_family wm_family;

enum { CHOOSE = -1 };
enum { STREAM_NONE, STREAM_ALL_WORKERS, STREAM_EQUAL_PARTS };

/* Every config starts with what the scheduler is told. docs/architecture.md says what the settings mean. */
#define WM_CONFIG_START                                                                                                \
    const wm_family *family;                                                                                           \
    i32 tile_m, tile_n, split, pair, stream, band, tail

typedef struct {
    WM_CONFIG_START;
    i32 own[11];
} wm_config;

/* Declares a family's view of a config, with names for its own settings. */
#define WM_CONFIG(type, ...)                                                                                           \
    typedef struct __attribute__((may_alias)) {                                                                        \
        WM_CONFIG_START;                                                                                               \
        i32 __VA_ARGS__;                                                                                               \
    } type;                                                                                                            \
    _Static_assert(sizeof(type) <= sizeof(wm_config), "too many settings")

typedef struct {
    const char *name;
    size_t offset;
    i32 least, greatest;
    bool follows_sizes; /* It is chosen for a call's sizes, and does not change the kernel. */
    bool is_shortcut;   /* Unless it is 0, the kernel takes only some sizes. */
} wm_setting;

// clang-format off
#define WM_SETTING(type, field, least, greatest) {#field, offsetof(type, field), least, greatest, false, false}
#define WM_SIZE_SETTING(type, field, least, greatest) {#field, offsetof(type, field), least, greatest, true, false}
#define WM_SHORTCUT(type, field, greatest) {#field, offsetof(type, field), 0, greatest, false, true}
// clang-format on

/* With every setting left to choose. */
wm_config wm_open_config(const wm_family *family, i32 tile_m, i32 tile_n);

static inline void wm_choose(i32 *setting, i32 value) {
    if (*setting == CHOOSE)
        *setting = value;
}

enum { WM_PLAN_NAME_BYTES = sizeof((wm_plan_info *)0)->name };

/* For a GEMM. Refuses a setting that is repeated, or that the family does not take. */
wm_status wm_parse_config(const char *name, wm_config *config);
void wm_name_config(const wm_config *config, char *name, size_t capacity);

/* `completed`, but with what follows from the sizes as it is in `given`. */
wm_config wm_for_any_size(const wm_config *given, wm_config completed);

/* Turns off, in `given`, the shortcuts that `completed` takes. False if it takes none. */
bool wm_drop_shortcuts(wm_config *given, const wm_config *completed);

/* Refuses a setting of `given` that has another value in `completed`, the config that its family made of it. */
wm_status wm_check_settings_kept(const wm_config *given, const wm_config *completed);
