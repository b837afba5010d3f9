/* The second GEMM of a layer with the combine inside it: its parameters and its shared memory.
 *
 * A sheet is every slot's results for one tile's columns, in the order of the slots. A job either multiplies a range of
 * one expert's rows for a sheet, or adds up some tokens of a sheet. Sheets take turns in a few buffers. */
#pragma once
#include "shared/moe.h"

WM_SPEC(wm_combining_spec, tile_m, tile_n, type);

enum {
    COMBINING_THREADS = 512,
    ADDING_THREADS = 384,
    COMBINING_STAGES = 8,
    COMBINING_RING_AT = 3072,
    STAGE_SIDE_BYTES = 2048,
    RANGE_ROWS = 176, /* three slabs, less the lines that a stage's side takes */
    RANGE_STEP = 128, /* the rows of a range that is not its expert's last */
    RANGE_BOX_ROWS = 16,
};

enum { MULTIPLIES, ADDS, NO_JOB };

/* A NaN that stands for the weight of a skipped slot. Any real one is given other bits. */
#define NO_WEIGHT 0xFFFFFFFFU

/* What list_jobs.cu leaves in the workspace. */
typedef struct {
    u32 *claims, *range_count;
    u32 *finished; /* for each sheet, its jobs that multiply and those that add */
    u32 *ranges;   /* first row * MOST_EXPERTS + expert. One more entry ends the last. */
    u32 *slot_of_row, *weights;
} wm_job_lists;

typedef struct {
    wm_job_lists lists;
    wm_view weights; /* Without them, each is 1. */
    const i32 *row_of_slot, *offsets, *expert_of_segment;
    i32 slots, top_k, segments, counters;
} wm_list_jobs_params;
WM_STATIC_ASSERT(sizeof(wm_list_jobs_params) == 136, "host and device layouts differ");

/* What such a step has beside the parameters of a GEMM, whose d is the layer's result. */
typedef struct {
    wm_job_lists lists;
    char *buffers; /* on a line of the cache */
    i64 buffers_bytes;
    i32 tokens, top_k;
    float factor;
} wm_combining;

typedef struct {
    wm_tensor_map a_map, b_map;
    wm_combining own;
    wm_view a_scale, b_scale, out;
    i64 sheet_bytes;
    i32 strips, stages, sheets, buffers;
    i32 most_ranges, stage_tokens;
    i32 lag;    /* jobs from a sheet's last that multiplies to its first that adds */
    i32 spread; /* the percentage of a sheet's ranges among which its jobs that add are spread */
} wm_combining_params;
WM_STATIC_ASSERT(sizeof(wm_combining_params) == 640, "host and device layouts differ");

WM_CONSTEXPR i32 wm_combining_stage_bytes(i32 tile_n) { return STAGE_SIDE_BYTES + (RANGE_ROWS + tile_n) * LINE_BYTES; }

/* The results of so many fit in a stage. */
WM_CONSTEXPR i32 wm_stage_slots(i32 tile_n) { return (RANGE_ROWS + tile_n) * LINE_BYTES / (2 * tile_n); }

/* With the entry that ends the list. There are no more segments than rows. */
WM_CONSTEXPR i32 wm_most_ranges(i32 rows, i32 segments) { return segments + (rows - segments) / RANGE_STEP + 1; }
