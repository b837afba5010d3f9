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

wm_status wm_follow_environment(wm_device *device, bool is_real) {
    (void)device, (void)is_real;
    return WM_OK;
}

void wm_tune_target(wm_target *target) { (void)target; }

static bool was_emitted(const wm_problem *problem, const wm_plan *plan) {
    return cubin_of(plan->spec) && (!plan->streamers || cubin_of(wm_add_parts_spec(problem, plan)));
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
    wm_config configs[WM_MOST_EMITTED];
    size_t count = 0;
    for (; wm_emitted.plans[count]; count++)
        WM_TRY(wm_parse_config(wm_emitted.plans[count], &configs[count]));
    wm_problem any_way = *problem;
    any_way.schedule = any_way.slices = 0;
    if (wm_best_plan_among(problem, device, configs, count, was_emitted, plan) ||
        wm_best_plan_among(&any_way, device, configs, count, was_emitted, plan))
        return WM_OK;
    /* The general kernel takes any strides and sizes, but adds in another order. */
    const wm_config general = wm_open_config(KERNEL_GENERAL, 0, 0);
    if (!problem->batch_invariant && wm_best_plan_among(&any_way, device, &general, 1, was_emitted, plan))
        return WM_OK;
    return WM_FAIL(WM_UNSUPPORTED,
                   "M is %d, N %d and K %d: no emitted kernel takes those sizes with these strides and addresses",
                   problem->m, problem->n, problem->k);
}
