/* Reads a tuning file as the H100 preset would, with no GPU. Usage: tuning_tool FILE [M N K | save]
 * It prints the file as it would be saved, or the plan for a dense problem, or why the file is ignored; or saves it. */
#include <stdio.h>
#include <stdlib.h>

#include "exec/gpu.h"
#include "exec/tuning_file.h"
#include "shared/numbers.h"

static wm_status print_plan(const wm_target *target, char **sizes) {
    const i32 m = (i32)strtol(sizes[0], NULL, 10), n = (i32)strtol(sizes[1], NULL, 10),
              k = (i32)strtol(sizes[2], NULL, 10);
    const wm_problem problem = {LAYOUT_DENSE,      m, n, k, 1, m, .a_type = TYPE_E4M3, TYPE_E4M3, TYPE_BF16,
                                .d_fits_tma = true};
    const wm_config none = wm_open_config(CHOOSE, 0, 0);
    char name[sizeof((wm_plan_info *)0)->name];
    wm_plan plan;
    bool is_tuned;
    const wm_status status = wm_target_plan(target, &problem, &none, &plan, &is_tuned);
    wm_name_config(&plan.config, name, sizeof name);
    printf("%s %s\n", is_tuned ? "tuned" : "planned", name);
    return status;
}

int main(int count, char **words) {
    wm_target target = {0};
    if (count < 2 || wm_device_preset("sm_90a", &target.device) ||
        wm_read_tuning(words[1], &target.device, &target.tuning)) {
        fprintf(stderr, "ignored: %s\n", wm_last_error());
        return 1;
    }
    wm_text text = {0};
    wm_write_tuning(&target.tuning, &target.device, &text);
    const bool failed = count == 5   ? print_plan(&target, words + 2) != WM_OK
                        : count == 3 ? wm_save_tuning(words[1], &target.device, &target.tuning) != WM_OK
                                     : fputs(text.data, stdout) < 0;
    free(text.data);
    free(target.tuning.entries);
    return failed;
}
