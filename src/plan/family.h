/* What the rest of the library asks of a family of kernels. src/families has them all. */
#pragma once
#include "base/device.h"
#include "plan/config.h"
#include "plan/problem.h"
#include "shared/chained.h"
#include "shared/combining.h"
#include "shared/routed.h"

/* One kernel: a family, and the values of its WM_SPEC. */
typedef struct {
    const wm_family *family;
    i32 values[40];
} wm_spec;

/* Makes one, as in WM_KERNEL(family, type, .field = 1). */
#define WM_KERNEL(family, type, ...) wm_spec_from(&(family), &(const type){__VA_ARGS__}, sizeof(type))
static inline wm_spec wm_spec_from(const wm_family *family, const void *values, size_t bytes) {
    wm_spec spec = {.family = family};
    __builtin_memcpy(spec.values, values, bytes);
    return spec;
}

/* How one step runs on a GPU. */
typedef struct {
    wm_config asked;  /* what it was made from */
    wm_config config; /* the same with nothing left to choose */
    wm_spec spec;
    i32 workers, cluster_blocks, threads, shared_bytes;
    i32 more_launches;                          /* of the same kernel, after the first */
    i32 strip_depth, streamed_tiles, streamers; /* 0 unless `adder` follows, to add up the last wave */
    wm_spec adder;                              /* of any config that streams */
    i32 jobs; /* if not 0, so many share each set of a convolution's filters, and the blocks take them in turn */
    i32 adding_shift;  /* from wm_adding_shift */
    bool is_preferred; /* whatever the estimates, as the call's copies were chosen for its family */
    bool does_next_step, is_tuned;
    bool claims_tiles; /* if the workspace has room for a wm_tile_counter, which it does not require */
    i64 workspace_bytes;
    double estimated_us;
    const char *reason; /* what bounds its time, or why the faster families declined */
} wm_plan;

/* Streamers that cut tiles at different places no longer read the same operands at the same time. */
static inline bool wm_is_scattered(const wm_plan *plan) {
    return plan->streamers && plan->streamers % plan->streamed_tiles;
}

/* One part of a call: a GEMM, or the work of one small kernel. */
typedef struct {
    const wm_family *family; /* NULL for a GEMM, whose family the planner chooses */
    bool is_idle;            /* It can be planned and compiled, but has nothing to write. */
    /* The rest of these are a GEMM's. */
    i32 place; /* of its name in the call's plan, "FIRST;SECOND" */
    wm_problem problem;
    wm_gathering conv; /* for the problem to point to */
    wm_view fused_d;   /* what a plan that does the next step writes in place of d */
    wm_fused_rows fused_rows;
    u32 *tile_counter; /* optional: a word that an earlier step has cleared */
    union {
        wm_gemm_params gemm;
        char own[sizeof(wm_gemm_params)];
    } params;
    wm_routing routing;     /* set only if the problem is routed */
    wm_combining combining; /* or only for ROWS_BY_RANGES */
    wm_chain chain;         /* or ROWS_BY_CHAIN */
} wm_step;

/* What it takes to compile and load a kernel. */
typedef struct {
    const char *file;        /* in kernels/ */
    const char *definitions; /* optional lines that go before it */
    struct {
        i32 width, a_type, b_type, a_transposed, b_transposed;
        u32 widths;          /* for WGMMA_OF_WIDTH, with a bit for each multiple of 8 */
    } wgmma;                 /* The width is 0 if it has none. */
    bool has_dynamic_memory; /* shared memory, whose size is given at launch */
    bool gives_up_l1;        /* Two kernels can only share an SM if neither needs its memory divided anew. */
    i32 registers; /* It is refused if it starts with fewer: one that hands registers on would wait for ever. */
} wm_source;

typedef void wm_visitor(void *context, const wm_config *config);

/* Of a family that is the only fast one for some weights, on every card: what a layer may count on. */
typedef struct {
    u64 weights;
    bool (*gathers)(const wm_view *a);
    bool (*gates)(i32 pairs, i32 inner);
} wm_layer_rules;

struct wm_family {
    const char *name;

    /* ---- Its kernels ---- */
    struct {
        const char *type, *fields;
        const char *header;  /* that declares the type; NULL if only the family's own file does */
        size_t needed_bytes; /* If not 0, the fields after so many affect only speed, and any value may stand in. */
    } spec;
    wm_source source;
    void (*vary_source)(const void *spec, wm_source *source); /* optional */
    /* Optional; writes the argument of one launch. Without it, the argument is the step's parameters. */
    wm_status (*bind)(const wm_step *step, const wm_plan *plan, i32 launch, void *argument);

    /* ---- For a family that does a GEMM ---- */
    u64 formats;                /* that a and b may have */
    bool has_tile;              /* in its plans' names, and at the start of its spec */
    bool is_last_resort;        /* It adds in an order of its own, so it runs only where no other family can. */
    bool needs_opting_in;       /* Unless the device's opts_in_to_tmem is set, it runs only where a call names it. */
    i32 finds_rows;             /* ROWS_BY_INDEX, ..., if it can */
    wm_layer_rules layer;       /* optional */
    const wm_setting *settings; /* in the order of its plans' names, up to one with no name */
    /* NULL if the family can run the problem, or else why not. */
    const char *(*declines)(const wm_problem *problem, const wm_device *device);
    /* Visits the configs worth considering. Some may prove not to fit. */
    void (*candidates)(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context);
    /* Completes a plan whose config is set. Returns NULL, or why it does not fit. Every call does this: keep it quick.
     */
    const char *(*complete)(const wm_problem *problem, const wm_device *device, wm_plan *plan);
    /* Sets the estimate and the reason of a complete plan, for a problem that is not empty. */
    void (*cost)(const wm_problem *problem, const wm_device *device, wm_plan *plan);

    /* ---- For any other, which a step names. Its blocks stride over the work. ---- */
    /* Sets the spec and the workers of a plan that has blocks of PLAIN_THREADS, and whatever else differs. */
    wm_status (*lay_out)(const void *params, const wm_device *device, wm_plan *plan);
    wm_status (*run_on_cpu)(const void *params, int thread_budget);
};

/* The start of wm_family.spec. */
#define WM_SPEC_TYPE(name) .type = #name, name##_fields

/* The table, up to a NULL. Among equal estimates the earlier family wins. */
extern const wm_family *const wm_families[];

enum { BLOCK_OVERHEAD_BYTES = 1024 };   /* the driver's share of each block's shared memory */
enum { LARGEST_ARGUMENT_BYTES = 4096 }; /* that every driver allows */

/* The shared memory that each block may have if so many are on an SM, and the reverse. */
static inline i32 wm_room_bytes(const wm_device *device, i32 blocks) {
    return (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / blocks - BLOCK_OVERHEAD_BYTES;
}
static inline i32 wm_fitting_blocks(const wm_device *device, i32 shared_bytes) {
    return (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / (shared_bytes + BLOCK_OVERHEAD_BYTES);
}

static inline i32 wm_usable_sms(const wm_problem *problem, const wm_device *device) {
    const i32 spared = device->sms * problem->terms.spared_sms / SHARES_OF_SMS & ~1; /* Some plans need pairs. */
    return problem->terms.sm_budget ? wm_min(problem->terms.sm_budget, device->sms) : device->sms - spared;
}

/* The first that holds `size`, from the power of two `least` on. Specs round sizes so, to keep their kernels few. */
static inline i32 wm_power_of_two_for(i32 size, i32 least) {
    while (least < size)
        least *= 2;
    return least;
}

/* Sets a plan's workers to as many as `pieces` need, with `each` for a block, and no more than `limit`. */
static inline void wm_give_workers(i64 pieces, i32 each, i32 limit, wm_plan *plan) {
    const i64 blocks = (pieces + each - 1) / each;
    plan->workers = blocks < limit ? wm_max(1, (i32)blocks) : limit;
}
