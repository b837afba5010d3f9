/* What the families with a pipeline share: the variants of a tile, and the settings that follow from one. */
#pragma once
#include "families/parts/maps.h"
#include "families/parts/tiled.h"
#include "plan/cost/sm90.h"

/* The settings of their plans. The broad family has `stream` and `idle` too. */
#define WM_PIPELINE_SETTINGS                                                                                           \
    WM_SETTING(wm_pipeline_config, split, 1, 8), WM_SETTING(wm_pipeline_config, pair, 0, 2),                           \
        WM_SETTING(wm_pipeline_config, room, 1, 4), WM_SETTING(wm_pipeline_config, resident, 1, 4),                    \
        WM_SIZE_SETTING(wm_pipeline_config, stages, 2, 16), WM_SETTING(wm_pipeline_config, staging, 0, 8),             \
        WM_SIZE_SETTING(wm_pipeline_config, box, 8, 256), WM_SIZE_SETTING(wm_pipeline_config, band, 1, 1024),          \
        WM_SIZE_SETTING(wm_pipeline_config, tail, 1, 4), WM_SIZE_SETTING(wm_pipeline_config, prefetch, 0, 64),         \
        WM_SIZE_SETTING(wm_pipeline_config, evict, 0, 2), WM_SIZE_SETTING(wm_pipeline_config, ahead, 0, 1),            \
        WM_SIZE_SETTING(wm_pipeline_config, pace, 0, 1)
extern const wm_setting wm_pipeline_settings[];

/* What their wm_family has alike. */
#define WM_PIPELINE_FAMILY                                                                                             \
    {WM_SPEC_TYPE(wm_pipeline_spec), "shared/sm90_frame.h"}, .bind = wm_bind_pipeline, .has_tile = true

/* Visits a tile's ways of pairing, splitting and sharing an SM. */
void wm_visit_variants(const wm_problem *problem, const wm_device *device, wm_config tile, bool splits_segments,
                       wm_visitor *visit, void *context);

/* Makes the choices that a family's own checks depend on, and starts the spec. */
wm_pipeline_spec *wm_start_pipeline(const wm_problem *problem, wm_plan *plan);

/* Completes a plan whose spec is set but for the staging. Returns NULL, or why it does not fit. */
const char *wm_complete_pipeline(const wm_problem *problem, const wm_device *device, wm_plan *plan);

/* The same, for a plan that also does the next step, the gate, if the problem and its own tile allow. */
const char *wm_complete_gating(const wm_problem *problem, const wm_device *device, bool can_gate, wm_plan *plan);
void wm_cost_as_ungated(const wm_problem *problem, const wm_device *device,
                        void (*cost)(const wm_problem *, const wm_device *, wm_plan *), wm_plan *plan);

void wm_describe_pipeline(const wm_pipeline_spec *spec, const char *file, wm_source *source);
