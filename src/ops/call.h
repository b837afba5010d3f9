/* Any GEMM or convolution, checked and lowered to what the planner and the kernels take. */
#pragma once
#include "exec/target.h"
#include "ops/check.h"

typedef struct {
    wm_options options;
    int32_t device, device_index;
    wm_problem problem;
    wm_config forced;
    wm_gemm_params params;
    int64_t workspace_bytes;
} wm_call;

/* `will_run` adds the checks of memory, which planning and compiling do not need. */
wm_status wm_lower_fp8_gemm(const wm_fp8_gemm_args *args, const wm_options *options, bool will_run, wm_call *call);
wm_status wm_lower_gemm(const wm_gemm_args *args, const wm_options *options, bool will_run, wm_call *call);
wm_status wm_lower_grouped_gemm(const wm_grouped_gemm_args *args, const wm_options *options, bool will_run,
                                wm_call *call);
wm_status wm_lower_prenorm_gemm(const wm_prenorm_gemm_args *args, const wm_options *options, bool will_run,
                                wm_call *call);
wm_status wm_lower_conv2d(const wm_conv2d_args *args, const wm_options *options, bool will_run, wm_call *call);

/* ---- The steps of lowering, in their order ---- */

/* Clears the call and reads the options. */
wm_status wm_open_call(const wm_options *options, wm_call *call);

/* The types that b may have beside a's, and those of d, c and bias. */
unsigned wm_b_types_for(int32_t a_type);
unsigned wm_result_types_for(int32_t a_type);
enum { OPERAND_TYPES = FP8_TYPES | WIDE_TYPES | WM_TYPE_BIT(WM_FP64) | WM_TYPE_BIT(WM_INT8) };

wm_status wm_read_formula(const double *alpha, const double *beta, double slope, int64_t activation, bool has_c,
                          wm_call *call);

/* Checks the workspace. `tensor` gets it as an output on the same device as `like`, to be checked for overlap. */
wm_status wm_check_workspace(void *workspace, int64_t bytes, const wm_tensor *like, wm_tensor *tensor);
/* The same, and binds it. */
wm_status wm_read_workspace(void *workspace, int64_t bytes, const wm_tensor *like, wm_tensor *tensor, wm_call *call);

/* Checks the shapes of the index and the status word, for a problem whose layout and sizes are set, and binds them. */
wm_status wm_read_index_and_status(const wm_tensor *index, const wm_tensor *status, int64_t start_alignment,
                                   wm_call *call);

/* Derives the rest from the problem's layout and sizes and the parameters' views. `first` gives the device. */
wm_status wm_close_call(const wm_tensor *first, int64_t expected_m, bool rounds_to_tf32, wm_call *call);

/* ---- What can be done with a lowered call ---- */

wm_status wm_run_call(const wm_call *call, void *stream);
/* As if it had been given one. */
wm_status wm_workspace_of_call(wm_call *call, int64_t *bytes);
wm_status wm_plans_of_call(const wm_call *call, const char *arch, wm_plan_info *plans, size_t capacity, size_t *count);
wm_status wm_compile_call(const wm_call *call, const char *arch, wm_kernel_info *info);

/* That of `arch`, or else of the tensor's GPU. */
wm_status wm_target_of_call(const wm_tensor *first, const char *arch, wm_target *target);
/* Puts them in the disk cache. `info` is the caller's, describes the first, and may be NULL. */
wm_status wm_store_kernels(const wm_spec *specs, size_t count, const wm_target *target, wm_kernel_info *info);

/* On the CPU an index can be read before anything is written, so a bad one is refused unless there is a status word. */
wm_status wm_check_host_index(const wm_schedule *schedule, wm_tiling tiling);
