/* The portable kernel: every type and layout, on every GPU from Ampere on. */
#include "plan/cost/portable.h"
#include "families/parts/tiled.h"

WM_CONFIG(portable_config, stages, warps, rows, fma);

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    if (problem->a.type == TYPE_INT8 &&
        (problem->k > DEEPEST_INT8 || (problem->d_type == TYPE_INT32 && problem->activation > ACT_LEAKY_RELU)))
        return "in INT8 it takes K below 2^17, and for INT32 no activation but ReLU or the leaky one";
    if (problem->layout == LAYOUT_K_SHARES)
        return "it does not sum squares";
    if (problem->a.scale_type == TYPE_UINT8 || problem->b.scale_type == TYPE_UINT8)
        return "it needs exponents in whole words, four neighbours in each";
    if (wm_quantizes(problem) && (problem->k % 8 || problem->a_order != ORDER_ALONG_K))
        return "to quantise a, tensor cores need K in multiples of 8, and a to have stride 1 along K, with its address "
               "and other strides in multiples of 16 bytes";
    return NULL;
}

static bool is_plain(const wm_problem *problem) { return problem->b.type == TYPE_FP32 || problem->b.type == TYPE_FP64; }

/* Whether a warp can hold only half as many sums. Gathering bytes takes many registers too. */
static bool needs_more_warps(const wm_problem *problem) {
    return wm_is_fp8(problem->b.type) || is_plain(problem) || (problem->b.type == TYPE_INT8 && wm_pass_of(problem));
}

/* ldmatrix cannot transpose bytes, so FP8 or INT8 that lies across K is copied item by item. */
static void choose_loaders(const wm_problem *p, wm_portable_spec *spec) {
    const i32 forms[] = {p->a_order, p->b_order};
    i32 *const transposed[] = {&spec->a_transposed, &spec->b_transposed}, *const is_odd[] = {&spec->a_by_threads,
                                                                                             &spec->b_by_threads};
    for (int i = 0; i < 2; i++) {
        *transposed[i] = p->b.bits > 8 && (forms[i] == ORDER_ACROSS_K || forms[i] == ORDER_ODD_ACROSS_K);
        /* A segment, or a group of K, may start anywhere in a line. */
        const bool starts_anywhere =
            *transposed[i] ? i == 0 && !wm_rows_are_aligned(p->layout) : wm_groups_k(p->layout) && !wm_has_blocks(p->b);
        *is_odd[i] = forms[i] != (*transposed[i] ? ORDER_ACROSS_K : ORDER_ALONG_K) || starts_anywhere ||
                     p->layout == LAYOUT_K_PACKED || p->layout == LAYOUT_TABLE;
    }
}

enum { FOR_PLAIN = 1, FOR_OTHERS = 2, FOR_ALL = 3 };

static const struct {
    i32 m, n, warps, rows, use;
} TILES[] = {
    {16, 64, 4, 16, FOR_ALL},      {16, 128, 4, 16, FOR_OTHERS},  {32, 32, 4, 16, FOR_PLAIN},
    {32, 64, 4, 32, FOR_ALL},      {32, 128, 4, 32, FOR_OTHERS},  {64, 64, 4, 32, FOR_ALL},
    {64, 128, 4, 64, FOR_OTHERS},  {128, 16, 4, 32, FOR_ALL},     {128, 32, 4, 32, FOR_OTHERS},
    {128, 64, 4, 64, FOR_OTHERS},  {128, 128, 4, 64, FOR_OTHERS}, {128, 128, 8, 64, FOR_ALL},
    {128, 256, 8, 64, FOR_OTHERS},
};

/* Widening FP32 leaves too few registers to copy it item by item. */
static bool would_spill(const wm_problem *problem, const wm_device *device, i32 sums_of_warp) {
    wm_portable_spec spec = {0};
    choose_loaders(problem, &spec);
    if (problem->b.type == TYPE_FP32 && wm_has_fast_fp64(device) && (spec.a_by_threads || spec.b_by_threads))
        return sums_of_warp > 32 * 32;
    return needs_more_warps(problem) && sums_of_warp > 64 * 32;
}

static bool suits(const wm_problem *problem, const wm_device *device, size_t tile) {
    const i32 m = TILES[tile].m, n = TILES[tile].n;
    if (!(TILES[tile].use & (is_plain(problem) ? FOR_PLAIN : FOR_OTHERS)))
        return false;
    /* Plain types multiply so slowly that small tiles cost little, and they fill the SMs. */
    const bool is_small = TILES[tile].use == FOR_PLAIN;
    const double tiles = (double)problem->groups * wm_ceil_div(problem->group_rows, m) * wm_ceil_div(problem->n, n);
    const bool fills_sms = is_small || (is_plain(problem) && m == 32 && tiles <= 5 * device->sms);
    const bool is_too_low = m < 64 && problem->group_rows > 4 * m && !fills_sms,
               is_too_high = m > 16 && problem->m <= m / 2 && n > 32;
    const bool is_unsuited = n <= 32 ? problem->n > n && !is_small : n > 64 && problem->n <= n / 2;
    const bool is_twin = n == 128 && TILES[tile].warps == 8 && !needs_more_warps(problem) && !wm_pass_of(problem);
    return !is_too_low && !is_twin && !would_spill(problem, device, m * n / TILES[tile].warps) &&
           (problem->layout == LAYOUT_TABLE || (!is_too_high && !is_unsuited));
}

/* A grouped call splits only a long K in small tiles, which keeps its kernels few. */
static void visit_splits(const wm_problem *problem, const wm_device *device, wm_config config, wm_visitor *visit,
                         void *context) {
    const double tiles = wm_portable_likely_tiles(problem, &config);
    const bool is_dense = wm_is_dense(problem->layout);
    if (device->arch != 90 || (!is_dense && (config.tile_m * config.tile_n > 64 * 64 ||
                                             wm_bytes_of(problem->b, problem->k) < 12 * LINE_BYTES)))
        return;
    if (!problem->terms.schedule && wm_bytes_of(problem->b, problem->k) <= (double)LINE_BYTES)
        return;
    for (config.split = 2; config.split <= 8; config.split *= 2)
        if (wm_is_worth_splitting(problem, config.split, tiles * config.split <= device->sms * (is_dense ? 2 : 3)))
            visit(context, &config);
}

static void visit_schedules(const wm_problem *problem, const wm_device *device, wm_config config, wm_visitor *visit,
                            void *context) {
    visit(context, &config);
    for (config.stream = STREAM_ALL_WORKERS; problem->terms.workspace_bytes && config.stream <= STREAM_EQUAL_PARTS;
         config.stream++)
        visit(context, &config);
    config.stream = CHOOSE;
    visit_splits(problem, device, config, visit, context);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    /* A card's own kernels are faster wherever they can run, but they cannot split a table's K. */
    const bool has_rival = !wm_declines(&wm_tall_family, problem, device) ||
                           !wm_declines(&wm_broad_family, problem, device) ||
                           (device->opts_in_to_tmem && !wm_declines(&wm_tmem_family, problem, device));
    if (has_rival && problem->layout != LAYOUT_TABLE)
        return;
    for (size_t i = 0; i < WM_COUNT(TILES); i++) {
        if (!suits(problem, device, i))
            continue;
        wm_config config = wm_open_config(&wm_portable_family, TILES[i].m, TILES[i].n);
        portable_config *c = (portable_config *)&config;
        c->warps = TILES[i].warps;
        c->rows = TILES[i].rows;
        /* They also have fewer threads to copy odd operands with. */
        const bool copies_faster = wm_has_odd_operand(problem) && problem->b.bits == 16 && TILES[i].m == 128 &&
                                   TILES[i].n == 128 && !problem->terms.batch_invariant;
        (has_rival && !copies_faster ? visit_splits : visit_schedules)(problem, device, config, visit, context);
        /* A bundle for the usual card of its architecture holds no other. */
        c->fma = 0;
        if (problem->b.type == TYPE_FP32 && (device->arch == 80 || device->arch == 90) && !wm_has_fast_fp64(device))
            visit_schedules(problem, device, config, visit, context);
    }
}

static const char *check_config(const wm_problem *problem, const wm_device *device, const portable_config *c) {
    if (!wm_is_power_of_two(c->tile_m) || !wm_is_power_of_two(c->tile_n) || !wm_is_power_of_two(c->rows) ||
        (c->warps != 4 && c->warps != 8) || c->tile_m > 128 || c->tile_n > 32 * c->warps || c->rows < 16 ||
        c->rows > c->tile_m || c->tile_m > c->rows * c->warps || c->tile_n * (c->tile_m / c->rows) < 16 * c->warps ||
        c->tile_n * (c->tile_m / c->rows) > 64 * c->warps)
        return "a portable tile's sides are powers of two up to 128 by 256, with 16 to 64 of each for each of 4 or 8 "
               "warps";
    const bool may_split = wm_is_dense(problem->layout) || problem->layout == LAYOUT_TABLE ||
                           (wm_has_segments(problem->layout) && is_plain(problem));
    if (c->split > 1 && (device->arch != 90 || !may_split || problem->terms.batch_invariant ||
                         wm_usable_sms(problem, device) < c->split))
        return "a split needs Hopper, an SM for each block, and a call that need not be batch-invariant: a dense one, "
               "a list, or segments in FP32 or FP64";
    return NULL;
}

static i32 blocks_that_fit(const wm_device *device, const wm_portable_spec *spec) {
    const wm_portable_frame s = wm_portable_frame_of(*spec);
    return wm_min(s.resident, wm_fitting_blocks(device, s.shared_bytes));
}

/* A call with groups of rows launches blocks for the most tiles it could have, and the GPU crowds those that find work
 * onto some of the SMs. So each block asks for enough memory to keep out all that the likely waves do not need. */
static i32 resident_blocks(const wm_problem *problem, const wm_device *device, const wm_plan *plan) {
    const i32 fitting = blocks_that_fit(device, (const wm_portable_spec *)plan->spec.values);
    if (wm_rows_are_known(problem) || problem->layout == LAYOUT_TABLE)
        return fitting;
    const double per_sm = fmax(1, wm_portable_likely_tiles(problem, &plan->config) * plan->config.split / device->sms);
    return (i32)ceil(per_sm / ceil(per_sm / fitting));
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    portable_config *c = (portable_config *)&plan->config;
    wm_choose(&c->split, 1);
    wm_choose(&c->stream, STREAM_NONE);
    wm_choose(&c->warps, c->tile_m * c->tile_n > (needs_more_warps(problem) ? 64 : 128) * 128 ? 8 : 4);
    wm_choose(&c->rows, wm_min(c->tile_m, c->tile_m * c->tile_n >= 64 * 128    ? 64
                                          : c->tile_m == 32 && c->tile_n == 32 ? 16
                                                                               : 32));
    const char *fault = check_config(problem, device, c);
    if (fault)
        return fault;
    wm_portable_spec *spec = wm_start_spec(problem, plan);
    spec->warps = c->warps;
    spec->warp_rows = c->rows;
    if (problem->b.type == TYPE_FP32)
        wm_choose(&c->fma, !wm_has_fast_fp64(device));
    else
        c->fma = CHOOSE;
    spec->product = c->fma > 0 ? PRODUCT_FMA : is_plain(problem) ? PRODUCT_FP64_MMA : PRODUCT_MMA;
    choose_loaders(problem, spec);
    /* Three stages, or two if no more fit; and a fourth if that crowds out no block. */
    spec->stages = 3;
    const i32 with_three = blocks_that_fit(device, spec);
    spec->stages = 4;
    wm_choose(&c->stages, !with_three ? 2 : blocks_that_fit(device, spec) == with_three ? 4 : 3);
    spec->stages = c->stages;
    const wm_portable_frame frame = wm_portable_frame_of(*spec);
    const i32 fitting = blocks_that_fit(device, spec);
    const i64 tiles = wm_most_tiles(problem, c->tile_m, c->tile_n);
    if (!fitting)
        return "it needs too many registers or too much shared memory";
    if (wm_is_dense(problem->layout) && tiles > LARGEST_DIMENSION / 4)
        return "there are too many tiles";
    /* Several waves of blocks, where no budget forbids it, so that the GPU balances the load. */
    const bool has_one_wave = c->stream || (c->split > 1 && !wm_is_dense(problem->layout));
    i32 limit = wm_block_limit(problem, device, (has_one_wave ? 1 : 8) * fitting) / c->split;
    if (c->stream && is_plain(problem) && tiles && !problem->terms.slices)
        limit = (i32)fmin(limit, (double)tiles * wm_portable_most_parts(problem, device, spec));
    const i32 resident = resident_blocks(problem, device, plan);
    wm_give_workers(tiles, 1, limit, plan);
    plan->cluster_blocks = c->split;
    plan->threads = 32 * c->warps;
    plan->shared_bytes =
        resident < fitting ? (device->shared_bytes + BLOCK_OVERHEAD_BYTES) / (resident + 1) : frame.shared_bytes;
    return c->stream ? wm_plan_stream(problem, tiles, limit, frame.strip_depth, plan) : NULL;
}

static void cost(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_portable_estimate(problem, device, resident_blocks(problem, device, plan), plan);
}

static const wm_setting SETTINGS[] = {WM_SETTING(portable_config, split, 1, 8),
                                      WM_SETTING(portable_config, stages, 2, 16),
                                      WM_SETTING(portable_config, stream, 0, 2),
                                      WM_SETTING(portable_config, warps, 4, 16),
                                      WM_SETTING(portable_config, rows, 4, 64),
                                      WM_SETTING(portable_config, fma, 0, 1),
                                      {0}};

const wm_family wm_portable_family = {"portable",
                                      {WM_SPEC_TYPE(wm_portable_spec), "shared/portable_frame.h"},
                                      {"gemm/portable_sm80.cu", .has_dynamic_memory = true},
                                      .formats = WM_MMA_FORMATS | WM_CHANNEL_FORMATS | WM_FORMAT(FP32) |
                                                 WM_FORMAT(FP64) | WM_INT8_FORMATS,
                                      .has_tile = true,
                                      .settings = SETTINGS,
                                      .declines = declines,
                                      .candidates = candidates,
                                      .complete = complete,
                                      .cost = cost};
