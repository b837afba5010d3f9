/* The broad kernel: every tensor-core type and layout on Hopper that the scaled family does not take. */
#include "families/parts/pipeline.h"

/* Decides how each operand reaches shared memory. wgmma can only transpose 16-bit types. */
static void choose_loaders(const wm_problem *p, wm_pipeline_spec *spec) {
    const bool is_16_bit = wm_type_bytes(p->b.type) == 2;
    spec->a_transposed = is_16_bit && (p->a_order == ORDER_ACROSS_K || p->a_order == ORDER_ODD_ACROSS_K);
    spec->b_transposed = is_16_bit && (p->b_order == ORDER_ACROSS_K || p->b_order == ORDER_ODD_ACROSS_K);
    /* A box must start on 16 bytes along its lines, which a segment's first row need not. */
    spec->a_by_threads =
        p->a_order !=
        (is_16_bit && wm_rows_are_aligned(p->layout) && spec->a_transposed ? ORDER_ACROSS_K : ORDER_ALONG_K);
    spec->b_by_threads = p->b_order != (spec->b_transposed ? ORDER_ACROSS_K : ORDER_ALONG_K);
    /* TMA can cut a group of K short only between lines, and then both operands must be shifted alike. */
    const bool cuts_lines = wm_groups_k(p->layout) && !wm_has_blocks(p->b) &&
                            !(is_16_bit && p->a_order == ORDER_ACROSS_K && p->b_order == ORDER_ACROSS_K);
    const bool lacks_maps = p->layout == LAYOUT_TABLE && (!p->d_fits_tma || spec->a_by_threads || spec->b_by_threads ||
                                                          spec->tile_m % 16 || spec->tile_n % SLAB_ROWS);
    if (cuts_lines || p->layout == LAYOUT_K_PACKED || lacks_maps)
        spec->a_by_threads = spec->b_by_threads = true;
}

static const char *declines(const wm_problem *problem, const wm_device *device) {
    if (problem->a.type == TYPE_FP32 || problem->a.type == TYPE_FP64)
        return "wgmma takes INT8, FP8, BF16, FP16 and TF32";
    if (problem->a.type == TYPE_INT8 && (problem->k > DEEPEST_INT8 || wm_pass_of(problem)))
        return "in INT8 it takes a GEMM with K below 2^17";
    if (problem->d_type == TYPE_INT32 && problem->activation > ACT_LEAKY_RELU)
        return "for INT32 it has no activation but ReLU and the leaky one";
    if (device->arch != 90)
        return "the tensor-core kernels need Hopper (sm_90a)";
    if (problem->layout == LAYOUT_K_SHARES &&
        (problem->a_order != ORDER_ALONG_K || problem->b_order != ORDER_ALONG_K || problem->terms.batch_invariant))
        return "only the shrink kernel sums squares in any strides, or in a batch-invariant order";
    if (wm_pass_of(problem) && !problem->conv->fits_im2col)
        return "TMA cannot load this convolution";
    wm_pipeline_spec loaders = {0};
    choose_loaders(problem, &loaders);
    if (problem->b.type == TYPE_TF32 && (loaders.a_by_threads || loaders.b_by_threads))
        return "it needs TF32 to have stride 1 along K, with addresses and other strides in multiples of 16 bytes";
    if (problem->k == 0)
        return "K is 0";
    if (!wm_groups_k(problem->layout) && !wm_declines(&wm_tall_family, problem, device))
        return "the tall and skinny kernels take this problem";
    if (wm_quantizes(problem))
        return "to quantise a, tensor cores need K in multiples of 8, and a and b to have stride 1 along K, with "
               "addresses and other strides in multiples of 16 bytes";
    return NULL;
}

static const struct {
    i32 m, n;
    bool serves_all; /* If not, it is only for dense calls that TMA loads. */
} TILES[] = {
    {8, 64, true},     {8, 128, false},   {16, 64, true},    {16, 128, true},   {32, 64, true},    {32, 128, true},
    {64, 32, false},   {64, 64, true},    {64, 96, false},   {64, 128, true},   {64, 256, true},   {128, 32, false},
    {128, 64, true},   {128, 96, false},  {128, 112, false}, {128, 128, true},  {128, 144, false}, {128, 160, false},
    {128, 176, false}, {128, 192, true},  {128, 208, false}, {128, 224, false}, {128, 256, true},  {192, 64, false},
    {192, 96, false},  {192, 112, false}, {192, 128, true},  {192, 160, false}, {192, 192, true},
};

static void prenorm_candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    /* With few rows, the shrink kernel ends before this one's pipeline has filled. */
    for (i32 m = SLAB_ROWS; m <= 2 * SLAB_ROWS && problem->m > 2 * m; m *= 2)
        wm_visit_variants(problem, device,
                          wm_open_config(&wm_broad_family, m, wm_min(64, wm_round_up(wm_max(1, problem->n), 8))), true,
                          visit, context);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    if (problem->layout == LAYOUT_K_SHARES) {
        prenorm_candidates(problem, device, visit, context);
        return;
    }
    wm_pipeline_spec loaders = {0};
    choose_loaders(problem, &loaders);
    const bool is_dense = wm_is_dense(problem->layout), copies = loaders.a_by_threads || loaders.b_by_threads;
    const bool has_low_tiles = !copies && !loaders.a_transposed && !wm_has_blocks(problem->b);
    for (size_t i = 0; i < WM_COUNT(TILES); i++) {
        const i32 m = TILES[i].m, n = TILES[i].n;
        /* Far too low a tile would read b many times. One much too high or wide has a smaller twin. */
        const bool is_too_low =
            m < SLAB_ROWS && (copies || (problem->layout == LAYOUT_TABLE && m < 16) || problem->group_rows > 2 * m);
        const bool is_too_high = problem->layout != LAYOUT_TABLE && m > 8 &&
                                 problem->m <= m - wm_min(m / 2, SLAB_ROWS) && (m > SLAB_ROWS || has_low_tiles);
        const bool is_too_wide = problem->layout != LAYOUT_TABLE && n > 64 && problem->n <= n / 2;
        /* The cost model has seen these two only in convolutions. */
        if (!wm_pass_of(problem) && ((m == 128 && n == 112) || (m == 192 && n == 64)))
            continue;
        if (is_too_low || is_too_high || is_too_wide || !(TILES[i].serves_all || (is_dense && !copies)))
            continue;
        wm_config config = wm_open_config(&wm_broad_family, m, n);
        wm_visit_variants(problem, device, config, true, visit, context);
        /* INT8's parts are added in FP64, more slowly than the cost model knows. */
        if (!is_dense || !problem->terms.workspace_bytes || !TILES[i].serves_all ||
            (problem->a.type == TYPE_INT8 && !problem->terms.schedule))
            continue;
        for (config.pair = PAIR_NONE; config.pair <= (m == 64 || m == 128 ? PAIR_DOWN : PAIR_NONE); config.pair++)
            for (config.stream = STREAM_ALL_WORKERS; config.stream <= STREAM_EQUAL_PARTS; config.stream++)
                if ((config.pair != PAIR_DOWN || problem->m > m) && (config.pair != PAIR_ACROSS || problem->n > n))
                    visit(context, &config);
    }
}

static const char *check_tile(const wm_pipeline_spec *s) {
    const bool copies = s->a_by_threads || s->b_by_threads;
    if (s->layout == LAYOUT_K_SHARES)
        return (s->tile_m != 64 && s->tile_m != 128) || s->tile_n % 8 || s->tile_n < 8 || s->tile_n > 64 || s->pair ||
                       s->streams
                   ? "a broad prenorm tile is 64 or 128 rows by a multiple of 8 up to 64, and neither pairs nor streams"
                   : NULL;
    const bool is_low = s->tile_m == 8 || s->tile_m == 16 || s->tile_m == 32;
    if ((!is_low && s->tile_m != 64 && s->tile_m != 128 && s->tile_m != 192) || s->tile_n % 16 || s->tile_n < 16 ||
        s->tile_n > 256)
        return "a broad tile is 8, 16, 32, 64, 128 or 192 rows by a multiple of 16 up to 256";
    if (is_low && (s->tile_n < SLAB_ROWS || s->a_transposed || s->scaling == SCALING_BLOCKS))
        return "a tile below 64 rows needs 64 columns, a with stride 1 along K, and no block scales";
    if (s->b_transposed && s->tile_n % 64 && s->pass != PASS_DGRAD)
        return "a tile's columns must be a multiple of 64 if b has stride 1 along N";
    if (copies && s->layout == LAYOUT_TABLE && s->b_type == TYPE_TF32)
        return "a list in TF32 needs a tile of at least 16 rows, and columns in multiples of 64";
    if (copies && (s->pair || s->tile_m > 128))
        return "an operand that TMA cannot load rules out pairs, and tiles above 128 rows";
    return NULL;
}

/* TMA takes about as long to fill up the line of a short tap as to load it. */
static const char *shorten_strips(const wm_problem *p, wm_plan *plan) {
    wm_pipeline_config *c = wm_pipeline_config_of(plan);
    const bool has_taps = wm_pass_of(p) == PASS_FPROP || wm_pass_of(p) == PASS_DGRAD;
    const i32 used = has_taps ? wm_ceil_div(wm_tap_channels(&p->conv->shape), LINE_BYTES / 4 * 8 / p->b.bits) : 4;
    if (has_taps)
        wm_choose(&c->idle, wm_max(0, 4 - used));
    wm_pipeline_spec_of(plan)->idle_quarters = wm_max(0, c->idle);
    return c->idle > wm_max(0, 4 - used) ? "only quarters that the taps of an fprop or dgrad leave empty can be idle"
                                         : NULL;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_choose(&plan->config.stream, STREAM_NONE);
    wm_pipeline_spec *spec = wm_start_pipeline(problem, plan);
    spec->tiles_have_depth = true;
    choose_loaders(problem, spec);
    const char *fault = check_tile(spec);
    fault = fault ? fault : shorten_strips(problem, plan);
    const bool can_gate = (spec->b_type == TYPE_BF16 || spec->scaling == SCALING_ROWS) && spec->tile_n % 64 == 0 &&
                          problem->b_order == ORDER_ALONG_K && !spec->a_by_threads &&
                          (spec->tile_m <= 128 || spec->tile_n <= 128);
    const bool can_differentiate = spec->b_type == TYPE_BF16 && spec->tile_n % 64 == 0 && spec->tile_m <= 128 &&
                                   spec->tile_m >= SLAB_ROWS && !spec->a_by_threads && !spec->b_by_threads &&
                                   problem->d_fits_tma;
    return fault ? fault
                 : wm_complete_gating(problem, device,
                                      problem->terms.gate_form == GATE_GRADIENT ? can_differentiate : can_gate, plan);
}

static void cost(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    wm_cost_as_ungated(problem, device, wm_sm90_estimate, plan);
}

static void vary_source(const void *values, wm_source *source) {
    const wm_pipeline_spec *spec = values;
    wm_describe_pipeline(spec, spec->layout == LAYOUT_K_SHARES ? "gemm/prenorm_sm90.cu" : "gemm/broad_sm90.cu", source);
}

static const wm_setting SETTINGS[] = {
    WM_PIPELINE_SETTINGS, WM_SETTING(wm_config, stream, 0, 2), WM_SHORTCUT(wm_pipeline_config, idle, 3), {0}};

const wm_family wm_broad_family = {"broad",
                                   WM_PIPELINE_FAMILY,
                                   .vary_source = vary_source,
                                   .formats = WM_MMA_FORMATS | WM_INT8_FORMATS,
                                   .finds_rows = ROWS_BY_INDEX,
                                   .settings = SETTINGS,
                                   .declines = declines,
                                   .candidates = candidates,
                                   .complete = complete,
                                   .cost = cost};
