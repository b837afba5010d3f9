/* Uses a tuning file with no GPU, as the preset that $ARCH names would, or else an H100. Usage:
 *   tuning_tool FILE               prints the file as it would be saved, or why it is ignored
 *   tuning_tool FILE SHAPE         prints each GEMM's plan for each M of a line of a list of shapes
 *   tuning_tool FILE SHAPE PLAN    saves the plan for each M in turn, as `warpmill tune` does with its winners */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "exec/gpu.h"
#include "exec/tuning_file.h"
#include "shapes/describe.h"
#include "shapes/list.h"

static wm_status print_or_save(const char *path, const wm_target *target, const wm_call *call, wm_step *step) {
    char name[WM_PLAN_NAME_BYTES];
    wm_plan plan;
    if (wm_environment("BF16_SCALES"))
        step->problem.b.scale_type = TYPE_BF16;
    const wm_tuned_plan entry = {wm_tuning_key_of(&step->problem, &target->device, LIKE_IN_ALL),
                                 call->named[step->place]};
    if (call->options.plan)
        return entry.config.family ? wm_save_tuned_plan(path, &target->device, &entry) : WM_OK;
    WM_TRY(wm_plan_step(call, step, target, &plan));
    wm_name_config(&plan.config, name, sizeof name);
    printf("%s %s\n", plan.is_tuned ? "tuned" : "planned", name);
    return WM_OK;
}

static wm_status print_or_save_plans(const char *path, const wm_target *target, char *line, const char *plan) {
    wm_shape shape;
    WM_TRY(wm_parse_shape(line, &shape));
    shape.options.plan = plan;
    for (size_t i = 0; i < shape.m_count; i++) {
        wm_call call;
        WM_TRY(wm_lower_for_gpu(&shape, shape.ms[i], wm_aim_to_plan("sm_90a"), &call));
        for (i32 j = 0; j < call.count; j++)
            if (!call.steps[j].family)
                WM_TRY(print_or_save(path, target, &call, &call.steps[j]));
    }
    return WM_OK;
}

static wm_status run(int count, char **words, wm_target *target) {
    const char *arch = wm_environment("ARCH");
    WM_TRY(wm_find_target(arch ? arch : "sm_90a", 0, target));
    if (count < 4)
        WM_TRY(wm_read_tuning(words[1], &target->device, &target->tuning));
    if (count > 2)
        return print_or_save_plans(words[1], target, words[2], words[3]);
    wm_text text = {0};
    wm_write_tuning(&target->tuning, &target->device, &text);
    fputs(text.data, stdout);
    free(text.data);
    return WM_OK;
}

int main(int count, char **words) {
    wm_target target = {0};
    const bool failed = count < 2 || run(count, words, &target) != WM_OK;
    if (failed)
        fprintf(stderr, "%s\n", wm_last_error());
    free(target.tuning.entries);
    return failed;
}
