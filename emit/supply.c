/* Takes the place of src/exec/target.c and src/jit: plans and kernels come only from what was emitted. */
#include <string.h>

#include "exec/target.h"
#include "jit/jit.h"
#include "launcher.h"

static const char *cubin_of(wm_spec spec) {
    for (const wm_emitted_kernel *k = wm_emitted.kernels; k < wm_emitted.kernels + wm_emitted.kernel_count; k++) {
        /* An adder's depth only affects its speed. */
        spec.depth = spec.kernel == KERNEL_ADD_PARTS ? k->spec.depth : spec.depth;
        if (!memcmp(&k->spec, &spec, sizeof spec))
            return k->cubin;
    }
    return NULL;
}

wm_status wm_jit_build(const wm_spec *spec, int arch, int driver_version, wm_built_kernel *built) {
    (void)arch, (void)driver_version;
    *built = (wm_built_kernel){.binary = {.cubin = cubin_of(*spec)}};
    return built->binary.cubin ? WM_OK : WM_FAIL(WM_UNSUPPORTED, "the call needs a kernel that was not emitted");
}

void wm_tune_target(wm_target *target) { (void)target; }

static bool can_run(const char *name, const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_config config;
    return wm_parse_config(name, &config) == WM_OK && wm_plan_config(problem, device, &config, plan) == WM_OK &&
           cubin_of(plan->spec) && (!plan->streamers || cubin_of(wm_add_parts_spec(problem, plan)));
}

wm_status wm_target_plan(const wm_target *target, const wm_problem *problem, const wm_config *forced, wm_plan *plan,
                         bool *is_tuned) {
    (void)forced;
    const wm_device *device = &target->device;
    wm_device usual;
    *is_tuned = false;
    WM_TRY(wm_device_preset(wm_emitted.arch, &usual));
    if (device->arch != usual.arch)
        return WM_FAIL(WM_UNSUPPORTED, "the device is %s (sm_%d): the kernels were emitted for %s", device->name,
                       device->arch, wm_emitted.arch);
    bool has_plan = false;
    for (const char *const *name = wm_emitted.plans; *name; name++) {
        wm_plan other;
        if (can_run(*name, problem, device, &other) && (!has_plan || other.estimated_us < plan->estimated_us)) {
            *plan = other;
            has_plan = true;
        }
    }
    /* The general kernel takes any strides and sizes, but adds in another order. */
    if (has_plan || (!problem->batch_invariant && can_run("general", problem, device, plan)))
        return WM_OK;
    return WM_FAIL(WM_UNSUPPORTED,
                   "M is %d, N %d and K %d: no emitted kernel takes those sizes with these strides and addresses",
                   problem->m, problem->n, problem->k);
}
