/* The stem kernels: convolutions whose input has a few channels. They run on every GPU from Ampere on. */
#include "families/stem.h"

#include "families/parts/tiled.h"
#include "plan/cost/overlap.h"
#include "shared/stem_frame.h"

WM_CONFIG(stem_config, warps, rows);

enum { MOST_CHANNELS = 8, MOST_EIGHTS = 5, LARGEST_STRIDE = 16 };

static const char *declines(const wm_problem *problem, const wm_device *device) {
    (void)device;
    const wm_conv *c = problem->conv ? &problem->conv->shape : NULL;
    if (!c || wm_type_bytes(problem->b.type) != 2 || c->inputs > MOST_CHANNELS || wm_is_empty(problem) || !problem->k)
        return "it is for convolutions in BF16 and FP16 with up to 8 input channels";
    for (i32 axis = DOWN; axis <= ACROSS; axis++)
        if (wm_max(c->axes[axis].taps, wm_max(c->axes[axis].stride, c->axes[axis].dilation)) > LARGEST_STRIDE)
            return "no filter size, stride or dilation may pass 16";
    if (wm_stem_eights(c) > MOST_EIGHTS ||
        (c->pass == PASS_DGRAD && (wm_reach(c->pass, c->axes[ACROSS]) > 16 || c->outputs > 4096)))
        return "the filters are too large";
    if (c->pass != PASS_FPROP && problem->a_order >= ORDER_ODD_ALONG_K)
        return "it needs each pixel of the gradient to be whole vectors of 16 bytes";
    if (c->pass == PASS_WGRAD && (!problem->terms.workspace_bytes || problem->terms.batch_invariant))
        return "its wgrad needs a workspace, and is not batch-invariant";
    return NULL;
}

bool wm_suits_stem(const wm_problem *problem) {
    wm_problem copied = *problem;
    copied.a_order %= ORDER_ODD_ALONG_K;
    return (wm_pass_of(problem) == PASS_FPROP || problem->conv->shape.outputs % 8 == 0) && !declines(&copied, NULL);
}

static void candidates(const wm_problem *problem, const wm_device *device, wm_visitor *visit, void *context) {
    (void)device;
    wm_config config = wm_open_config(&wm_stem_family, 0, 0);
    stem_config *c = (stem_config *)&config;
    const i32 fewest_rows = wm_pass_of(problem) == PASS_DGRAD ? 4 : 8;
    for (c->warps = 16; c->warps >= 4; c->warps -= 4)
        for (c->rows = 2 * fewest_rows; c->rows >= fewest_rows; c->rows /= 2)
            visit(context, &config);
}

static i32 columns_of(const wm_conv *c) { return c->pass == PASS_DGRAD ? 1 : wm_ceil_div(c->outputs, STEM_FILTERS); }

/* The weights are from an H100. Times are in nanoseconds. */
static void cost(const wm_problem *p, const wm_device *device, wm_plan *plan) {
    const wm_conv *c = &p->conv->shape;
    const wm_stem_spec *spec = (const wm_stem_spec *)plan->spec.values;
    const wm_stem_frame s = wm_stem_frame_of(c, *spec);
    const double tiles = (double)c->batch * s.tiles_down * s.tiles_across * columns_of(c);
    const double products = c->pass == PASS_DGRAD ? 2.0 * s.rows * c->axes[DOWN].taps * spec->eights * s.depth / 16
                                                  : (double)s.rows * s.depth / 2;
    const double busy_ns = products * (c->pass == PASS_DGRAD ? 1.9 : 1.5) + s.patch_bytes * 0.005;
    const double teams = spec->warps / 4.0, each = ceil(tiles / plan->workers);
    const double sm_ns = fmax(each * busy_ns, ceil(each / teams) * (2500 + 1.6 * busy_ns));
    const double bytes = 2.0 * c->batch *
                         ((double)c->axes[DOWN].output * c->axes[ACROSS].output * c->outputs +
                          (double)c->axes[DOWN].input * c->axes[ACROSS].input * c->inputs);
    plan->reason = "bound by memory and by gathering";
    plan->estimated_us =
        ((plan->streamers ? 7000 : 3500) + wm_overlap(sm_ns, 1.15 * bytes / device->memory_gb_per_s, 0.3)) / 1e3;
}

static const char *complete(const wm_problem *problem, const wm_device *device, wm_plan *plan) {
    const wm_conv *conv = &problem->conv->shape;
    const bool is_wgrad = conv->pass == PASS_WGRAD;
    stem_config *c = (stem_config *)&plan->config;
    wm_choose(&c->warps, 8);
    wm_choose(&c->rows, conv->pass == PASS_DGRAD ? 4 : 8);
    c->stream = is_wgrad ? STREAM_EQUAL_PARTS : CHOOSE;
    if (c->warps % 4 || c->rows % 4)
        return "warps and rows must be multiples of 4";
    const wm_result_spec results = wm_result_spec_of(problem);
    plan->spec = wm_spec_from(&wm_stem_family, &results, sizeof results);
    wm_stem_spec *spec = (wm_stem_spec *)plan->spec.values;
    spec->b_type = problem->b.type;
    spec->warps = c->warps;
    spec->rows = c->rows;
    spec->eights = wm_stem_eights(conv);
    const bool reads_one_by_one = !problem->aligned_results && (problem->c_type || problem->bias_type);
    if (c->warps > 12 && (is_wgrad ? spec->eights == MOST_EIGHTS : conv->pass == PASS_FPROP && reads_one_by_one))
        return "it needs too many registers";
    const wm_stem_frame s = wm_stem_frame_of(conv, *spec);
    if (s.shared_bytes > device->shared_bytes)
        return "it does not fit in shared memory";
    const i32 tiles = conv->batch * s.tiles_down * s.tiles_across, sms = wm_usable_sms(problem, device);
    const i32 columns = columns_of(conv);
    const i32 wanted = is_wgrad && problem->terms.slices ? problem->terms.slices : sms / columns;
    const i64 tile_bytes = (i64)STEM_FILTERS * wm_stem_sums_pitch(conv) * 4;
    const i32 most = is_wgrad ? wm_most_streamers(problem, columns, tile_bytes) : MOST_STREAMERS;
    plan->jobs = wm_max(1, wm_min(wm_min(wanted, tiles), most / columns));
    plan->workers = wm_min(sms, columns * plan->jobs);
    plan->threads = 32 * c->warps;
    plan->shared_bytes = s.shared_bytes;
    c->tile_m = STEM_FILTERS;
    c->tile_n = is_wgrad ? wm_stem_sums_pitch(conv) : STEM_FILTERS;
    if (is_wgrad) {
        if ((i64)columns * problem->k > INT32_MAX || columns > most)
            return "there are too many tiles";
        plan->strip_depth = 1;
        wm_set_streamers(problem, columns, columns * plan->jobs, tile_bytes, plan);
    }
    return NULL;
}

static void vary_source(const void *spec, wm_source *source) {
    static const char *const FILES[] = {
        [PASS_FPROP] = "conv/stem_fprop_sm80.cu", "conv/stem_dgrad_sm80.cu", "conv/stem_wgrad_sm80.cu"};
    *source = (wm_source){FILES[((const wm_stem_spec *)spec)->pass], .has_dynamic_memory = true};
}

static const wm_setting SETTINGS[] = {WM_SETTING(stem_config, stream, 0, 2),
                                      WM_SETTING(stem_config, warps, 4, 16),
                                      WM_SETTING(stem_config, rows, 4, 64),
                                      {0}};

const wm_family wm_stem_family = {"stem",
                                  {WM_SPEC_TYPE(wm_stem_spec), "shared/stem_frame.h"},
                                  .vary_source = vary_source,
                                  .formats = WM_16_BIT_FORMATS,
                                  .settings = SETTINGS,
                                  .declines = declines,
                                  .candidates = candidates,
                                  .complete = complete,
                                  .cost = cost};
