/* A call is a list of steps. Whatever can be done with a call is written here once, over that list. */
#pragma once
#include "exec/target.h"

typedef enum {
    TO_RUN,
    TO_PLAN, /* Its memory is not checked, and need not exist. */
    TO_SIZE, /* The same, as if it had been given a workspace. */
} wm_purpose;

/* When tensors that the fast kernels cannot take are copied to the workspace, if it has room. */
typedef enum { COPY_IF_IT_PAYS, COPY_NEVER, COPY_ALWAYS } wm_copying;

/* The steps may depend on the card. */
typedef struct {
    wm_purpose purpose;
    int32_t arch; /* such as 90; 0 for the call's own device */
    wm_copying copying;
} wm_aim;

/* TO_PLAN, for an architecture named like "sm_90a", or NULL. A bad name is left for the planner to refuse. */
wm_aim wm_aim_to_plan(const char *arch);

enum { WM_MOST_STEPS = 33, WM_MOST_PLACES = 4 };

typedef struct {
    wm_purpose purpose;
    int32_t arch;
    wm_copying copying;
    bool has_copies; /* or at least, other steps than with COPY_NEVER */
    wm_options options;
    int32_t device, device_index;
    void *workspace; /* the caller's */
    int64_t workspace_bytes;
    /* What the steps hand on to each other lies at the start of that, or for the CPU, in the call's own memory. */
    void *host_scratch;
    int64_t scratch_bytes;
    void *sharing; /* While a lowering sets this, `take_shared` places its scratch. */
    void *(*take_shared)(void *sharing, int64_t bytes);
    i32 places, count;
    wm_config named[WM_MOST_PLACES]; /* with no family where options.plan names none */
    wm_step steps[WM_MOST_STEPS];
} wm_call;

/* Checks the arguments of one operation, and adds its steps to a call that has only its options. */
typedef wm_status wm_lowering(const void *args, wm_call *call);

/* A call that is lowered TO_RUN must then be run, which frees what it holds. */
wm_status wm_lower(wm_lowering *lowering, const void *args, const wm_options *options, wm_aim aim, wm_call *call);

/* For a lowering that has read its tensors. The CPU is 0. */
wm_status wm_arch_of_call(const wm_call *call, int32_t *arch);

/* Appends a step with a copy of these parameters. `family` is NULL for a GEMM. */
wm_step *wm_add_step(wm_call *call, const wm_family *family, const void *params, size_t bytes);

/* Its address means nothing unless the call is to run. */
void *wm_take_scratch(wm_call *call, int64_t bytes);

/* Reads a plan such as "FIRST;SECOND" into `named`. */
wm_status wm_read_plan(const char *plan, wm_call *call);

/* The first GEMM that has that place in the plan; or in a call with no GEMM, its last step. */
const wm_step *wm_step_in_place(const wm_call *call, i32 place);

wm_status wm_plan_step(const wm_call *call, const wm_step *step, const wm_target *target, wm_plan *plan);

/* A plan for each step. One that has nothing to do in a call that is to run gets one with no kernel. */
wm_status wm_plan_steps(const wm_call *call, const wm_target *target, wm_plan plans[WM_MOST_STEPS]);

/* Whether step `i` launches a kernel of its own. */
static inline bool wm_is_launched(const wm_plan *plans, i32 i) {
    return plans[i].spec.family && !(i && plans[i - 1].does_next_step);
}

/* ---- run.c ---- */

wm_status wm_run_call(wm_call *call, void *stream);
wm_status wm_workspace_of_call(const wm_call *call, int64_t *bytes);

/* Whether its copies leave its plans too little of the workspace, so that it had better be lowered with none. */
bool wm_is_crowded_by_copies(const wm_call *call);

/* ---- inspect.c. `arch` may be NULL for the call's own GPU. ---- */

/* Appends the plans for one place, the chosen one first. The caller frees *plans, whether this succeeds or not. */
wm_status wm_list_place(const wm_call *call, const char *arch, i32 place, wm_plan_info **plans, size_t *count);
wm_status wm_plans_of_call(const wm_call *call, const char *arch, wm_plan_info *plans, size_t capacity, size_t *count);
wm_status wm_compile_call(const wm_call *call, const char *arch, wm_kernel_info *info);
