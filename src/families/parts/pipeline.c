#include "families/parts/pipeline.h"

const wm_setting wm_pipeline_settings[] = {WM_PIPELINE_SETTINGS, {0}};

enum { MAX_SPLIT_TILES = 65535 };

static bool may_split(const wm_problem *problem, bool splits_segments) {
    return !problem->terms.batch_invariant &&
           (wm_is_dense(problem->layout) || (splits_segments && wm_has_segments(problem->layout)));
}

/* A pair shares only what TMA loads. With gathered rows of a, even sharing b was slower. */
static bool is_worth_pairing(const wm_problem *problem, const wm_pipeline_config *c) {
    if (c->pair && problem->finds_rows &&
        !(wm_groups_k(problem->layout) && c->pair == (problem->terms.gathers_b ? PAIR_ACROSS : PAIR_DOWN)))
        return false;
    return c->pair != PAIR_DOWN || problem->group_rows > c->tile_m / 2;
}

void wm_visit_variants(const wm_problem *problem, const wm_device *device, wm_config tile, bool splits_segments,
                       wm_visitor *visit, void *context) {
    static const i32 SPLITS[] = {2, 3, 4, 6, 8};
    wm_pipeline_config *c = (wm_pipeline_config *)&tile;
    const bool is_large = c->tile_m > SLAB_ROWS && c->tile_n > 96;
    const i64 tiles = wm_most_tiles(problem, c->tile_m, c->tile_n);
    for (c->room = 1; c->room <= (is_large ? 1 : 4); c->room *= 2) {
        c->split = 1;
        c->resident = c->room;
        for (c->pair = PAIR_NONE; c->pair <= (is_large ? PAIR_DOWN : PAIR_NONE); c->pair++)
            if (is_worth_pairing(problem, c))
                visit(context, &tile);
        c->pair = PAIR_NONE;
        for (size_t i = 0; may_split(problem, splits_segments) && i < WM_COUNT(SPLITS); i++) {
            c->split = SPLITS[i];
            /* Some of a grouped call's clusters find no tile, and end at once. */
            if (wm_is_worth_splitting(problem, c->split,
                                      tiles * c->split <=
                                          (i64)device->sms * c->room * (wm_is_dense(problem->layout) ? 1 : 2)))
                visit(context, &tile);
        }
        /* Leaving half of each SM free lets the next kernel set itself up meanwhile. */
        c->split = 1;
        c->resident = c->room / 2;
        if (c->resident && !problem->finds_rows && tiles > wm_block_limit(problem, device, c->resident))
            visit(context, &tile);
    }
}

static i32 most_stages(const wm_pipeline_spec *spec, i32 room_bytes) {
    const wm_sm90_frame frame = wm_sm90_frame_of(*spec);
    return wm_min(MAX_STAGES,
                  (room_bytes - frame.scales_at - frame.staging_bytes) / (frame.stage_bytes + frame.scale_bytes));
}

/* Divides a block's shared memory between the ring and the output staging. */
static const char *fit_memory(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    const wm_sm90_frame frame = wm_sm90_frame_of(*spec);
    const i32 room_bytes = wm_room_bytes(device, c->room);
    const i32 piece_chunks = frame.wgmma_n / frame.chunk_cols;
    const i32 fewest_stages = wm_quantizes(problem) ? FEEDER_WARPS : c->stages == CHOOSE ? 3 : 2;
    if (spec->is_swapped || c->split > 1 || !wm_is_16_bit(problem->d_type) || !problem->d_fits_tma ||
        (problem->layout == LAYOUT_TABLE && spec->a_by_threads))
        c->staging = 0;
    if (c->staging > piece_chunks && c->staging != 2 * piece_chunks)
        return "staging must hold at most one piece of the tile, or exactly two";
    spec->staging = c->staging;
    if (c->staging == CHOOSE) {
        /* A ring of four comes first, then room for a whole piece, then a longer ring. */
        spec->staging = piece_chunks;
        while (spec->staging > 1 && most_stages(spec, room_bytes) < (c->stages == CHOOSE ? 4 : c->stages))
            spec->staging--;
        c->staging = spec->staging;
    }
    const i32 strips = wm_ceil_div(wm_ceil_div(problem->k, frame.strip_depth), c->split);
    const i32 stages = most_stages(spec, room_bytes);
    /* With a longer ring, a split tile's blocks finish further apart. */
    const i32 useful = wm_max(fewest_stages, c->tile_m >= SLAB_ROWS ? wm_min(strips, 6) : strips);
    wm_choose(&c->stages, c->split > 1 ? wm_min(stages, useful) : stages);
    if (c->stages < fewest_stages)
        return "too few stages fit in shared memory";
    plan->shared_bytes = wm_sm90_shared_bytes(*spec, c->stages);
    return plan->shared_bytes > room_bytes ? "it does not fit in shared memory" : NULL;
}

static const char *lay_out_grid(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const i32 members = c->pair ? 2 : 1;
    const wm_tiling tiling = WM_TILING_OF(*wm_pipeline_spec_of(plan));
    const i64 tiles = wm_most_tiles(problem, wm_worker_rows(tiling), wm_worker_cols(tiling));
    const i32 limit = wm_block_limit(problem, device, c->resident) / members;
    plan->cluster_blocks = members * c->split;
    wm_give_workers(tiles, 1, limit, plan);
    if (wm_is_dense(problem->layout) && tiles > LARGEST_DIMENSION / 4)
        return "there are too many tiles";
    if (c->stream > STREAM_NONE) {
        c->tail = 1;
        return wm_plan_stream(problem, tiles, limit, wm_strip_depth_of(*wm_pipeline_spec_of(plan)), plan);
    }
    if (c->split > 1) {
        if (tiles > MAX_SPLIT_TILES ||
            (wm_usable_sms(problem, device) < device->sms && (tiles ? tiles : 1) * c->split > limit))
            return "a split needs a cluster for each tile, and there are too many";
        plan->workers = wm_max(1, (i32)tiles);
    }
    if (!wm_is_dense(problem->layout) || c->split > 1 || c->tile_m < SLAB_ROWS)
        c->tail = 1;
    if (!wm_is_dense(problem->layout) || tiles == 0) {
        wm_choose(&c->tail, 1);
        return NULL;
    }
    /* Cut the last wave's tiles by rows if that gives idle workers a share. */
    const i32 left_over = (i32)(tiles % plan->workers), slabs = wm_ceil_div(wm_min(problem->m, c->tile_m), SLAB_ROWS);
    const i32 parts = left_over ? wm_min(slabs, plan->workers / left_over) : 1;
    wm_choose(&c->tail, slabs == 4 && parts == 3 ? 2 : parts);

    /* Workers that would not shorten the job only draw power. */
    if (c->tail == 1)
        plan->workers = wm_ceil_div((i32)tiles, wm_ceil_div((i32)tiles, plan->workers));
    return NULL;
}

/* These rules come from timing each setting against its neighbours on an H100 and an H200. Each is worth 1 to 5%. */
static const char *choose_loads(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    enum { L2_SHARE_BYTES = 16 << 20 }; /* of an operand that is to stay in L2 while the other one streams past */
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const bool is_dense = wm_is_dense(problem->layout);
    const i64 row_bytes = (i64)wm_max(1, wm_group_depth(problem)) * wm_type_bytes(problem->b.type);
    const wm_tiling tiling = WM_TILING_OF(*wm_pipeline_spec_of(plan));
    const i32 worker_rows = wm_worker_rows(tiling);
    const bool has_full_tiles =
        is_dense && c->tail == 1 && (problem->m % worker_rows == 0 || (problem->m <= c->tile_m && !c->pair));
    if (c->tile_m < SLAB_ROWS)
        c->box = c->tile_m;
    wm_choose(&c->box,
              has_full_tiles ? c->tile_m >> (c->pair == PAIR_ACROSS)
              : is_dense || wm_groups_k(problem->layout) || (problem->layout == LAYOUT_TABLE && problem->d_fits_tma)
                  ? SLAB_ROWS
                  : 32);

    const bool keeps_b = problem->n * row_bytes <= L2_SHARE_BYTES && problem->group_rows >= problem->n;
    const i32 band_rows = keeps_b ? 512 : wm_min(8192, wm_max(2048, (i32)(L2_SHARE_BYTES / row_bytes)));
    const i32 tile_rows = wm_max(1, wm_ceil_div(problem->group_rows, worker_rows));
    const i32 band = wm_max(1, band_rows / worker_rows);
    wm_choose(&c->band, is_dense ? wm_ceil_div(tile_rows, wm_ceil_div(tile_rows, band)) : band);
    if (!(is_dense || problem->terms.index_is_settled) || wm_pass_of(problem))
        c->prefetch = 0;
    wm_choose(&c->prefetch, problem->terms.constant_weights                          ? c->stages
                            : c->split > 1 || (c->tile_m < SLAB_ROWS && c->room > 1) ? 4
                                                                                     : 2);
    if (problem->terms.constant_weights) /* They go straight to the ring. */
        c->prefetch = wm_min(c->prefetch, c->stages);
    /* The hint keeps results in L2. Among ids it costs up to 7% once they do not fit there, with their padding. */
    const bool fills_l2 = problem->layout == LAYOUT_CONTIGUOUS &&
                          (i64)problem->m * problem->n * wm_type_bytes(problem->d_type) >= 2 * L2_SHARE_BYTES;
    wm_choose(&c->evict,
              fills_l2 || problem->groups_share_b || wm_pass_of(problem) || problem->layout == LAYOUT_K_SHARES
                  ? EVICT_NEVER
              : (is_dense ? problem->m <= 256 : wm_is_broad(wm_pipeline_spec_of(plan)) && problem->n <= c->tile_n)
                  ? EVICT_ALWAYS
                  : EVICT_IF_READ_ONCE);
    /* On an H200 this costs up to 8% of the memory's rate. */
    wm_choose(&c->ahead, device->memory_gb_per_s < 4000 && (!is_dense || problem->layout == LAYOUT_K_SHARES ||
                                                            problem->n * row_bytes > 2 * L2_SHARE_BYTES));
    /* A single wave of narrow tiles is bound by L2, and is up to 7% slower on an H100 if its lower tiles run ahead.
     * Wider ones lose more by the idle arithmetic than they gain. */
    wm_choose(&c->pace, is_dense && c->tile_n <= 64 && tile_rows > 1 && c->tail == 1 && c->room == 1 &&
                            wm_most_tiles(problem, worker_rows, wm_worker_cols(tiling)) <= plan->workers);
    if (c->box % 8 || (has_full_tiles ? c->tile_m : SLAB_ROWS) % c->box)
        return "box must be a multiple of 8 that divides 64, or the tile's rows if every tile is full";
    return NULL;
}

wm_pipeline_spec *wm_start_pipeline(const wm_problem *problem, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    wm_choose(&c->split, 1);
    wm_choose(&c->pair, 0);
    wm_choose(&c->room, c->resident == CHOOSE ? 1 : c->resident);
    wm_choose(&c->resident, c->room);
    wm_pipeline_spec *spec = wm_start_spec(problem, plan);
    spec->index_is_settled = problem->terms.index_is_settled;
    spec->gathers = problem->finds_rows != ROWS_BY_INDEX ? GATHERED_NONE
                    : problem->terms.gathers_b           ? GATHERED_B
                                                         : GATHERED_A;
    spec->channel_type = spec->scaling == SCALING_BLOCKS ? spec->col_scale_type : TYPE_NONE;
    if (spec->channel_type || !spec->splits_k)
        spec->col_scale_type = TYPE_NONE;
    spec->b_scale_rows = problem->b.block_rows > 1 ? wm_min(problem->b.block_rows, SCALE_BLOCK) : SCALE_BLOCK;
    spec->strip_parts = SCALE_BLOCK / wm_scale_depth(problem->b);
    return spec;
}

static const char *check_form(const wm_problem *problem, const wm_device *device, const wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    if (problem->finds_rows && c->tile_m > MOST_GATHERED_ROWS)
        return "a tile that gathers its rows has at most 128";
    if (c->resident > c->room)
        return "resident may not pass room";
    if (c->pair && (c->tile_m < SLAB_ROWS || c->split > 1 || wm_usable_sms(problem, device) < 2))
        return "a pair needs a tile of at least 64 rows, no split and two SMs";
    if (c->pair == PAIR_DOWN && c->tile_m != 128 && !wm_is_dense(problem->layout))
        return "in a grouped call, only tiles of 128 rows pair downwards";
    if (c->split > 1 && !may_split(problem, wm_is_broad(wm_pipeline_spec_of(plan))))
        return "only a dense call that need not be batch-invariant can split K, or the broad kernel on segments";
    if (c->split > wm_ceil_div(problem->k, wm_strip_depth_of(*wm_pipeline_spec_of(plan))))
        return "each block of a split needs at least 128 bytes of K";
    return NULL;
}

const char *wm_complete_pipeline(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const char *fault = check_form(problem, device, plan);
    if (fault || (fault = fit_memory(problem, device, plan)) || (fault = lay_out_grid(problem, device, plan)))
        return fault;
    const wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    const wm_sm90_frame frame = wm_sm90_frame_of(*spec);
    plan->threads = frame.threads;
    /* Beside copiers, a consumer that scales the sums of 128 columns is left too few registers, and may spill. */
    const bool is_crowded =
        wm_is_broad(spec) && spec->scaling == SCALING_BLOCKS && frame.loader_registers > 40 && frame.wgmma_n >= 128;
    if (c->room > frame.resident || is_crowded)
        return "it needs too many registers";
    /* A pair stays in step only over more strips than its ring holds, and no claimed tile may be empty. */
    const wm_tiling tiling = WM_TILING_OF(*spec);
    plan->claims_tiles = wm_may_claim(*spec) && problem->k >= (c->stages + 2 * CLAIM_STRIPS) * frame.strip_depth &&
                         wm_most_tiles(problem, wm_worker_rows(tiling), wm_worker_cols(tiling)) > plan->workers &&
                         (c->tail == 1 || problem->m % wm_worker_rows(tiling) == 0);
    return choose_loads(problem, device, plan);
}

/* Clusters of four leave up to a tenth of the SMs unused, and one that waited for room would double the time. */
static void group_workers(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const i32 blocks = wm_tiles_abreast(*wm_pipeline_spec_of(plan));
    const i32 usable = wm_block_limit(problem, device, wm_pipeline_config_of(plan)->resident);
    plan->cluster_blocks *= blocks;
    plan->workers = wm_max(1, wm_min(plan->workers, blocks > 2 ? usable * 10 / 11 : usable) / blocks);
}

/* A gated plan stages nothing, but has the ring of its twin that does. One that spreads its rounds stages those. */
const char *wm_complete_gating(const wm_problem *problem, const wm_device *device, bool can_gate, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    plan->does_next_step = can_gate && problem->terms.gate && problem->n % c->tile_n == 0 && c->split == 1 &&
                           !problem->bias_type && problem->d_type == TYPE_BF16;
    spec->gate_form = plan->does_next_step ? problem->terms.gate_form : GATE_ALONE;
    const bool spreads = spec->gate_form != GATE_ALONE && wm_is_broad(spec) && c->tile_m <= 2 * SLAB_ROWS;
    c->staging = !plan->does_next_step ? c->staging : spreads ? 2 : CHOOSE;
    if (plan->does_next_step && spec->is_swapped) /* Its twin has no staging whose room it could take. */
        spec->gate = problem->terms.gate;
    const char *fault = wm_complete_pipeline(problem, device, plan);
    if (!fault && plan->does_next_step) {
        spec->gate = problem->terms.gate;
        spec->staging = c->staging = spreads ? 2 : 0;
        plan->shared_bytes = wm_sm90_shared_bytes(*spec, c->stages);
        group_workers(problem, device, plan);
    }
    return fault;
}

/* The cost model expects uneven groups, but training keeps them even. On an H100, wide tiles that share their rows
 * were then up to 15% faster than its choice, while a group's weights fitted in L2. */
static bool suits_training(const wm_problem *p, const wm_config *c) {
    return p->terms.is_training && !wm_groups_k(p->layout) && p->group_rows >= 512 && c->pair == PAIR_ACROSS &&
           c->tile_n == 256 && wm_bytes_of(p->b, (double)p->n * p->k) <= 32e6;
}

/* The gate takes about as long as the stores that it saves. */
void wm_cost_as_ungated(const wm_problem *problem, const wm_device *device,
                        void (*cost)(const wm_problem *, const wm_device *, wm_plan *), wm_plan *plan) {
    wm_plan twin = *plan;
    if (plan->does_next_step) {
        const i32 blocks = wm_tiles_abreast(*wm_pipeline_spec_of(plan));
        twin.workers *= blocks, twin.cluster_blocks /= blocks;
        wm_pipeline_spec_of(&twin)->gate = ACT_NONE;
        wm_pipeline_spec_of(&twin)->gate_form = GATE_ALONE;
        wm_pipeline_config_of(&twin)->staging = CHOOSE;
        fit_memory(problem, device, &twin);
    }
    cost(problem, device, &twin);
    plan->estimated_us = twin.estimated_us * (suits_training(problem, &plan->config) ? 0.9 : 1);
    plan->reason = twin.reason;
}

/* By the time that it is multiplied, a BF16 a has become E4M3 beside FP8, and TF32 beside TF32. */
void wm_describe_pipeline(const wm_pipeline_spec *spec, const char *file, wm_source *source) {
    const wm_sm90_frame frame = wm_sm90_frame_of(*spec);
    const i32 a = spec->a_type != TYPE_BF16 ? spec->a_type : wm_is_fp8(spec->b_type) ? TYPE_E4M3 : spec->b_type;
    *source = (wm_source){file,
                          .wgmma = {spec->uses_tmem ? 0 : frame.wgmma_n, spec->is_swapped ? spec->b_type : a,
                                    spec->is_swapped ? a : spec->b_type, spec->a_transposed, spec->b_transposed, 0},
                          .has_dynamic_memory = true, .gives_up_l1 = true,
                          .registers = frame.consumer_registers ? frame.entry_registers : 0};
}
