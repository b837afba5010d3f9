#include "ops/common/operations.h"

#include "base/error.h"

static wm_status lower(wm_lowering *lowering, const void *args, const wm_options *options, wm_aim aim, wm_call *call) {
    WM_TRY(wm_lower(lowering, args, options, aim, call));
    aim.copying = COPY_NEVER;
    return aim.purpose == TO_RUN && wm_is_crowded_by_copies(call) ? wm_lower(lowering, args, options, aim, call)
                                                                  : WM_OK;
}

#define DEFINE(name, suffix, aim, action, ...)                                                                         \
    wm_status wm_##name##suffix(const wm_##name##_args *args, const wm_options *options, __VA_ARGS__) {                \
        wm_call call;                                                                                                  \
        WM_TRY(lower(wm_lower_##name, args, options, aim, &call));                                                     \
        return action;                                                                                                 \
    }

#define DEFINE_ALL(name)                                                                                               \
    DEFINE(name, , (wm_aim){.purpose = TO_RUN}, wm_run_call(&call, stream), void *stream)                              \
    DEFINE(name, _workspace, (wm_aim){.purpose = TO_SIZE}, wm_workspace_of_call(&call, bytes), int64_t *bytes)         \
    DEFINE(name, _plans, wm_aim_to_plan(arch), wm_plans_of_call(&call, arch, plans, capacity, count),                  \
           const char *arch, wm_plan_info *plans, size_t capacity, size_t *count)                                      \
    DEFINE(name, _compile, wm_aim_to_plan(arch), wm_compile_call(&call, arch, info), const char *arch,                 \
           wm_kernel_info *info)

WM_OPERATIONS(DEFINE_ALL)
