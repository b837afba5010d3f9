/* The time of a plan is a fixed part, plus the longer of the busiest SM's time and the memory system's. The terms
 * follow the hardware; their weights are fitted to measurements. Times are in nanoseconds. */
#include "plan/cost/sm90.h"

#include "base/error.h"
#include "plan/cost/overlap.h"
#include "plan/cost/short_call.h"

static const wm_cost_weights WEIGHTS[] = {
#define WEIGHT(name, scaled, broad, conv, short_scaled, short_broad, meaning)                                          \
    [SCALED_NETWORK].name = (scaled), [BROAD_NETWORK].name = (broad), [CONV_NETWORK].name = (conv),                    \
    [SHORT_SCALED_NETWORK].name = (short_scaled), [SHORT_BROAD_NETWORK].name = (short_broad),
#include "plan/cost/fitted/sm90_weights.h"
#undef WEIGHT
};

enum { GROUP_SAMPLES = 8 };

typedef struct {
    const wm_problem *problem;
    const wm_plan *plan;
    const wm_pipeline_config *config;
    const wm_pipeline_spec *spec;
    const wm_cost_weights *w;
    wm_sm90_frame frame;
    wm_tiling tiling;
    double strips;                                 /* of one tile in one block */
    double sharing;                                /* blocks on the busiest SM */
    double tile_ns[MAX_TILE_ROWS / SLAB_ROWS + 1]; /* by the number of slabs */
} model;

/* The copiers' time for one strip of an operand. */
static double copy_ns(const model *m, bool is_copied, i32 order, double rows) {
    const i32 bytes = wm_type_bytes(m->problem->b.type);
    const bool by_vectors = order == ORDER_ALONG_K || (order == ORDER_ACROSS_K && bytes == 2);
    /* However few the rows are, their items take a trip to memory. */
    const double items_ns = fmax(rows, SLAB_ROWS) * m->w->copy_items * (bytes == 1 ? 2 : 1);
    return !is_copied ? 0 : by_vectors ? rows * m->w->copy_vectors : items_ns;
}

static double strip_ns(const model *m, i32 slabs, double rows) {
    const wm_cost_weights *w = m->w;
    const wm_pipeline_config *c = m->config;
    const wm_sm90_frame *s = &m->frame;
    const bool is_tall = !m->spec->is_swapped;
    const double pieces = is_tall ? slabs << s->is_wide : s->consumers;
    const double own_pieces = is_tall ? wm_ceil_div(slabs, s->consumers) << s->is_wide : 1;
    const double scales =
        is_tall && wm_is_fp8(m->problem->b.type) ? (double)s->wgmma_n / wm_max(8, s->scale_cols) * w->scale_unit : 0;
    const double shared = (pieces * (SLAB_ROWS + s->wgmma_n) + rows + c->tile_n) * w->shared;
    double busy = wm_overlap(pieces * (s->wgmma_n * w->tensor + scales), shared, w->unit_blend) +
                  (is_tall ? 0 : pieces * w->skinny_strip);
    double chain = is_tall ? own_pieces * (w->chain + s->wgmma_n * w->chain_col + scales)
                           : w->skinny_chain + s->wgmma_n * w->skinny_chain_row;
    if (m->problem->layout == LAYOUT_K_SHARES) {
        busy += pieces * w->widen;
        chain += w->widen_chain;
    }
    if (wm_quantizes(m->problem)) {
        busy += c->tile_m * w->quantize_row;
        chain = fmax(chain, w->quantize + c->tile_m * w->quantize_row);
    }
    const wm_pipeline_spec *spec = m->spec;
    chain = fmax(chain, copy_ns(m, spec->a_by_threads, m->problem->a_order, rows) +
                            copy_ns(m, spec->b_by_threads, m->problem->b_order, c->tile_n));
    const double boxes = (spec->b_transposed ? c->tile_n / 64.0 / (c->pair == PAIR_DOWN ? 2 : 1) : 1) +
                         ceil(rows / (spec->a_transposed ? 64 : c->box) / (c->pair == PAIR_ACROSS ? 2 : 1));
    if (spec->b_transposed && !spec->b_by_threads && m->problem->n < 64)
        busy = fmax(busy, w->narrow_box / sqrt(m->problem->n));
    chain = fmax(fmax(chain, boxes * w->box),
                 (m->problem->group_rows > 256 ? w->l2_latency : w->memory_latency) / (c->stages - w->busy_stages));
    return wm_overlap(busy * m->sharing, chain, w->chain_blend) * (s->consumers == 3 ? w->three_consumers : 1) *
           (own_pieces > 1 ? w->two_pieces : 1) * (c->pair ? w->paired_strip : 1);
}

static void time_tiles(model *m) {
    const wm_cost_weights *w = m->w;
    const wm_pipeline_config *c = m->config;
    const i32 slab_rows = wm_slab_rows(m->tiling);
    const i32 rounds = c->staging ? wm_ceil_div(m->frame.wgmma_n, c->staging * m->frame.chunk_cols) : 1;
    for (i32 slabs = 1; slabs <= c->tile_m / slab_rows; slabs++) {
        const double rows = wm_min(slabs * slab_rows, m->problem->m), results = rows * c->tile_n / 128;
        const double own_pieces = wm_ceil_div(slabs, m->frame.consumers) << m->frame.is_wide;
        const double stores = results * (c->staging ? w->store : w->direct_store) * m->sharing;
        const double own_stores = own_pieces * (m->frame.wgmma_n * w->store_chain + (rounds - 1) * w->store_round);
        const double ns = m->strips * strip_ns(m, slabs, rows) + w->tile +
                          (c->split > 1 ? 0 : wm_overlap(stores, own_stores, w->chain_blend));
        m->tile_ns[slabs] = wm_is_dense(m->problem->layout) ? ns : wm_overlap(ns, w->find_tile, w->chain_blend);
    }
}

/* Sums over the tiles of one column. */
typedef struct {
    double tile_rows, slabs, ns, longest_ns, weight_reads;
} column;

static i32 block_slabs(const model *m, i32 worker_slabs) {
    return m->config->pair == PAIR_DOWN ? (worker_slabs + 1) / 2 : worker_slabs;
}

static void add_segment(const model *m, i32 rows, double count, column *sum) {
    if (rows <= 0)
        return;
    const i32 slabs = wm_ceil_div(rows, wm_slab_rows(m->tiling)),
              tile_rows = wm_ceil_div(rows, wm_worker_rows(m->tiling));
    const i32 each = slabs / tile_rows, taller = slabs % tile_rows;
    const double low_ns = m->tile_ns[block_slabs(m, each)], high_ns = m->tile_ns[block_slabs(m, each + (taller > 0))];
    sum->tile_rows += count * tile_rows;
    sum->slabs += count * slabs;
    sum->ns += count * (taller * high_ns + (tile_rows - taller) * low_ns);
    sum->longest_ns = fmax(sum->longest_ns, high_ns);
    sum->weight_reads += count * (1 + m->w->memory_reread * wm_min(tile_rows - 1, 8));
}

/* The groups' sizes are on the device, so they are taken to be spread evenly about the guess. */
static column column_of(const model *m) {
    const wm_problem *p = m->problem;
    const bool is_masked = p->layout == LAYOUT_MASKED;
    column sum = {0};
    if (wm_rows_are_known(p)) {
        add_segment(m, p->m, p->groups, &sum);
        return sum;
    }
    const double mean = p->group_rows * (is_masked ? m->w->masked_fill : 1),
                 spread = is_masked ? m->w->masked_spread : m->w->group_spread;
    for (i32 i = 0; i < GROUP_SAMPLES; i++) {
        const double rows = fmin(p->m, ceil(mean * (1 + spread * ((2.0 * i + 1) / (double)GROUP_SAMPLES - 1))));
        add_segment(m, (i32)rows, p->groups / (double)GROUP_SAMPLES, &sum);
    }
    return sum;
}

static double busiest_worker_ns(const model *m, const column *sum, double cols, double workers) {
    const double tiles = sum->tile_rows * cols, mean_ns = sum->ns / sum->tile_rows;
    if (!wm_is_dense(m->problem->layout))
        return m->config->split > 1 ? sum->longest_ns
                                    : fmax(sum->longest_ns, tiles * mean_ns / workers + m->w->uneven_groups * mean_ns);
    const wm_plan *plan = m->plan;
    if (plan->streamers)
        return (floor(tiles / workers) +
                (double)plan->streamed_tiles / plan->streamers * (wm_is_scattered(plan) ? m->w->stream_scatter : 1)) *
               mean_ns;
    const double earlier_waves = ceil(tiles / workers) - 1;
    const i32 slabs = (i32)ceil(sum->slabs / sum->tile_rows);
    return earlier_waves * mean_ns + m->tile_ns[block_slabs(m, wm_ceil_div(slabs, m->config->tail))];
}

static double fixed_ns(const model *m, bool next_has_room) {
    const wm_cost_weights *w = m->w;
    const wm_pipeline_config *c = m->config;
    const double sums = (double)wm_min(c->tile_m, m->problem->m) * c->tile_n / 128;
    return w->launch +
           (next_has_room ? 0
            : c->room > 1 ? w->staggered_launch
                          : w->late_launch) +
           (c->pair ? w->pair_launch : 0) + (m->spec->is_swapped ? 0 : w->tall_launch) +
           w->first_stage * m->frame.stage_bytes / 1024 * m->sharing +
           (c->split > 1 ? w->split + w->split_block * c->split + w->split_sums * sums * m->sharing : 0);
}

/* Blocks on the busiest SM. A cluster lies within one GPC, so large ones leave SMs unused. */
static double blocks_per_sm(const wm_cost_weights *w, const wm_pipeline_config *c, double blocks, i32 sms) {
    const double stranded[] = {w->stranded_3, w->stranded_4, w->stranded_6,
                               w->stranded_6, w->stranded_8, w->stranded_8};
    if (c->split <= 2)
        return ceil(blocks / sms);
    const double load = blocks / sms / (1 - stranded[c->split - 3] / (c->room > 2 ? 2 : 1));
    return fmax(1, floor(load) + fmin(1, (load - floor(load)) / w->stranded_ramp));
}

/* What the formula found on its way, beside the plan itself. */
typedef struct {
    double blocks, tiles, cols, flight_mb;
    double worker_ns, l2_ns, tensor_ns, sm_ns, memory_ns, total_ns;
} findings;

static void add_memory_time(const model *m, const wm_device *device, const column *sum, findings *f) {
    const wm_problem *p = m->problem;
    const wm_pipeline_config *c = m->config;
    const wm_cost_weights *w = m->w;
    const double active = fmin(f->blocks, f->tiles * (c->pair ? 2 : c->split)),
                 weight_bytes = (double)p->n * p->k / wm_repeats(p, false);
    const double readers = c->pair == PAIR_DOWN ? 2 : fmin(sum->tile_rows / p->groups, c->band);
    const double strip_bytes = p->layout == LAYOUT_K_SHARES ? active * m->frame.a_bytes
                                                            : active * (c->tile_n * LINE_BYTES) / readers,
                 valid_rows = (double)p->groups * p->group_rows;
    const double saved_bytes = fmin(strip_bytes * c->prefetch, weight_bytes) * w->prefetch * (c->room > 1 ? 1 : 0.5);
    /* a has just been written or read, so it is still in L2 if it fits. Each half of L2 keeps a copy of what its own
     * SMs read, so less fits if several columns of workers read it. */
    const double a_bytes = valid_rows * p->k / wm_repeats(p, true),
                 crowding = a_bytes * fmin(2, f->cols) / 1e6 / w->l2_room;
    const double a_missed = 1 - fmin(1, w->a_in_l2) / (1 + crowding * crowding * crowding * crowding);
    const double read_bytes =
        sum->weight_reads * weight_bytes + a_bytes * (p->layout == LAYOUT_K_SHARES ? 1 : a_missed) - saved_bytes;
    f->flight_mb = strip_bytes * c->stages / 1e6;
    f->memory_ns = (read_bytes * w->memory * (1 + w->memory_depth / f->flight_mb + w->memory_flood * f->flight_mb) +
                    valid_rows * p->n * wm_type_bytes(p->d_type) * w->memory_write) /
                   device->memory_gb_per_s;
}

/* Writing the parts of streamed tiles, and the second kernel that adds them up. */
static double stream_ns(const model *m) {
    const wm_plan *plan = m->plan;
    if (!plan->streamers)
        return 0;
    const double part_kb = (double)wm_min(m->config->tile_m, m->problem->m) * m->config->tile_n / 256;
    const double each = wm_is_scattered(plan) ? 1 + (double)plan->streamed_tiles / plan->streamers : 1;
    /* Parts past these were seen to add no time, as several lanes then share a run. */
    const double parts = (double)plan->streamers / plan->streamed_tiles;
    const double most_parts = m->problem->conv ? 8 : plan->adding_shift ? 16 : parts;
    return m->w->stream +
           each * part_kb * (m->w->stream_write + plan->streamers * plan->cluster_blocks * m->w->stream_add) +
           fmin(most_parts, parts) * m->w->stream_part;
}

static void list_traits(const model *m, const wm_device *device, const wm_plan *plan, const column *sum,
                        const findings *f, float *traits) {
    const wm_problem *p = m->problem;
    const wm_pipeline_config *c = m->config;
    const double waves = f->tiles / plan->workers, rows = sum->slabs * wm_slab_rows(m->tiling);
    const double sizes[] = {
        f->total_ns,
        f->sm_ns / f->memory_ns,
        f->l2_ns / f->worker_ns,
        f->flight_mb,
        m->strips,
        waves,
        f->blocks / device->sms,
        c->tile_m,
        c->tile_n,
        c->split,
        c->room,
        c->resident,
        c->stages,
        c->tail,
        sum->tile_rows / p->groups,
        p->group_rows,
        f->cols,
        (double)p->group_rows / p->k,
        m->strips / c->stages,
        device->memory_gb_per_s,
    };
    const wm_pipeline_spec *spec = m->spec;
    const bool is_broad = wm_is_broad(spec);
    const double shares[] = {
        f->tensor_ns / f->total_ns,
        waves / ceil(waves),
        rows / sum->tile_rows / wm_worker_rows(m->tiling),
        p->n / f->cols / wm_worker_cols(m->tiling),
        f->blocks / device->sms / ceil(f->blocks / device->sms),
        is_broad ? plan->streamers > 0 : spec->is_swapped,
        c->pair == PAIR_ACROSS,
        c->pair == PAIR_DOWN,
        c->split > 1,
        c->split % 3 == 0,
        m->frame.consumers == 3,
        is_broad ? spec->b_transposed : m->frame.pieces == 2,
        is_broad ? c->tile_n % 64 != 0 : m->frame.scale_cols < 64,
        is_broad ? wm_is_fp8(p->b.type) || wm_pass_of(p) == PASS_WGRAD : wm_quantizes(p),
        wm_pass_of(p) ? log(wm_repeats(p, wm_pass_of(p) != PASS_WGRAD))
                      : wm_is_dense(p->layout) + (p->layout == LAYOUT_K_SHARES),
        is_broad ? wm_is_scattered(plan) : p->layout == LAYOUT_MASKED,
    };
    _Static_assert(WM_COUNT(sizes) + WM_COUNT(shares) == CORRECTION_INPUTS, "one trait for each input");
    wm_list_traits(sizes, WM_COUNT(sizes), shares, WM_COUNT(shares), traits);
}

wm_estimate wm_sm90_formula(const wm_problem *problem, const wm_device *device, const wm_cost_weights *w,
                            const wm_plan *plan) {
    /* A strip of 128 bytes takes the tensor cores as long in every type, so K is counted in bytes from here on. */
    wm_problem in_bytes = *problem;
    in_bytes.k = (i32)fmin(LARGEST_DIMENSION, (double)wm_group_depth(problem) * (i32)LINE_BYTES /
                                                  wm_strip_depth_of(*wm_pipeline_spec_of(plan)));
    const wm_problem *p = &in_bytes;
    const wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const wm_pipeline_spec *spec = wm_pipeline_spec_of(plan);
    findings f = {.blocks = (double)plan->workers * plan->cluster_blocks};
    if (c->split > 1 && !wm_is_dense(p->layout)) /* Clusters that find no tile end at once. */
        f.blocks = fmin(f.blocks, (p->groups * fmax(1, 0.5 + (double)p->group_rows / c->tile_m)) *
                                      wm_ceil_div(p->n, c->tile_n) * c->split);
    const double per_sm = blocks_per_sm(w, c, f.blocks, device->sms);
    const double crowding = (c->split > 1 ? w->cluster_crowding : w->crowding) * fmin(1, f.blocks / device->sms);
    model m = {.problem = p,
               .plan = plan,
               .config = c,
               .spec = spec,
               .w = w,
               .frame = wm_sm90_frame_of(*spec),
               .tiling = WM_TILING_OF(*spec),
               .strips = wm_ceil_div(wm_ceil_div(p->k, LINE_BYTES), c->split),
               .sharing = per_sm < c->room ? per_sm + crowding : c->room};
    time_tiles(&m);
    const column sum = column_of(&m);
    f.cols = wm_ceil_div(p->n, wm_worker_cols(m.tiling));
    f.tiles = sum.tile_rows * f.cols;

    const double loaded_rows = wm_is_dense(p->layout) ? (double)p->m * p->groups : sum.slabs * wm_slab_rows(m.tiling);
    const double l2_kb =
        (loaded_rows * f.cols + sum.tile_rows * p->n) * p->k / 1024 * (c->split > 1 ? w->l2_unshared : 1);
    f.l2_ns = l2_kb * w->l2;
    f.tensor_ns = !spec->is_swapped ? sum.slabs * p->n * p->k / (double)LINE_BYTES * w->tensor / device->sms : 0;
    f.worker_ns = busiest_worker_ns(&m, &sum, f.cols, plan->workers) * (1 + w->overflow * fmax(0, per_sm - c->room));
    f.sm_ns = wm_overlap(f.worker_ns, f.l2_ns, w->unit_blend) + w->power * f.tensor_ns * f.tensor_ns / f.worker_ns +
              l2_kb * w->l2_power;
    add_memory_time(&m, device, &sum, &f);
    f.total_ns = fixed_ns(&m, f.blocks * 2 <= device->sms * c->room) +
                 wm_overlap(f.sm_ns, f.memory_ns, w->memory_blend) + w->in_turn * fmin(f.sm_ns, f.memory_ns) +
                 stream_ns(&m);

    wm_estimate estimate = {.microseconds = f.total_ns / 1e3, .is_memory_bound = f.memory_ns > f.sm_ns};
    list_traits(&m, device, plan, &sum, &f, estimate.traits);
    return estimate;
}

/* Threads fetch a gathered row again for each column of tiles, which only the widest tiles hide. The time for a strip
 * of a row is fitted to 47 layers on an H200, where it takes the mean regret from 1.9% to 0.6%. */
static double gathering_us(const wm_problem *p, const wm_device *device, const wm_plan *plan) {
    const double strips = wm_ceil_div(p->k, wm_strip_depth_of(*wm_pipeline_spec_of(plan)));
    const i32 more_cols = wm_ceil_div(p->n, plan->config.tile_n) - wm_ceil_div(p->n, 256);
    return 5.5e-3 * strips * p->groups * p->group_rows * more_cols / device->sms;
}

void wm_sm90_estimate(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const bool is_broad = wm_is_broad(wm_pipeline_spec_of(plan));
    const wm_network which = wm_pass_of(problem) ? CONV_NETWORK
                             : wm_is_short_call(problem, device)
                                 ? (is_broad ? SHORT_BROAD_NETWORK : SHORT_SCALED_NETWORK)
                             : is_broad ? BROAD_NETWORK
                                        : SCALED_NETWORK;
    const wm_estimate estimate = wm_sm90_formula(problem, device, &WEIGHTS[which], plan);
    plan->estimated_us = estimate.microseconds * wm_correction(which, estimate.traits);
    /* Many groups with hundreds of rows each may as well be a buffer sized for the worst case: suit both. */
    if (!is_broad && problem->may_be_padding && problem->groups >= 16 && problem->group_rows >= 512) {
        wm_problem sparse = *problem;
        sparse.group_rows /= 8;
        const wm_estimate if_sparse = wm_sm90_formula(&sparse, device, &WEIGHTS[which], plan);
        plan->estimated_us = sqrt(plan->estimated_us * if_sparse.microseconds * wm_correction(which, if_sparse.traits));
    }
    /* That network learnt from calls back to back. Behind an ordinary kernel on an H200, the pipeline starts 0.5 us
     * later than a thin kernel, and a split of eight strips or fewer seldom pays. */
    if (which == BROAD_NETWORK && wm_is_dense(problem->layout))
        plan->estimated_us += plan->config.split > 1 && wm_bytes_of(problem->b, problem->k) <= 8 * LINE_BYTES ? 1 : 0.5;
    if (problem->finds_rows)
        plan->estimated_us += gathering_us(problem, device, plan);
    plan->reason = estimate.is_memory_bound ? "bound by memory" : "bound by the SMs";
}
