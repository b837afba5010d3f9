/* The constants are from timing some hundreds of calls both ways, on an H100 and an H200. Times are in microseconds. */
#include "plan/cost/copying.h"

static double copying_us(i32 launches, double bytes) { return 1.4 * launches + bytes / 1.6e6; }

bool wm_pays_to_copy_operands(const wm_problem *p, bool a_is_odd, bool b_is_odd, double wgmma_fill,
                              double moved_bytes) {
    const double rows = (double)p->groups * p->group_rows, depth = wm_group_depth(p);
    const double reached = fmin(p->groups, wm_rows_are_known(p) || p->layout == LAYOUT_MASKED ? p->groups : p->m);
    const double loads = depth * (a_is_odd * rows * wm_ceil_div(p->n, 192) +
                                  b_is_odd * reached * p->n * wm_ceil_div(p->group_rows, 128));
    /* The shrink and expand kernels load odd rows at half the cost. Only the broad kernel waits for each strip. */
    const bool is_narrow = wm_min(p->group_rows, p->n) <= 32;
    const bool is_thin = !p->conv && (p->b.bits == 16 ? is_narrow || depth <= 64 : p->b.type == TYPE_TF32 && is_narrow);
    const double strips = wm_bytes_of(p->b, depth) / (double)LINE_BYTES;
    const double waits_us = loads > 0 && !is_thin && !p->conv ? fmin(4, 0.4 * strips + (p->b.bits == 16) * 0.5) : 0;
    /* In a TF32 GEMM the portable kernel's stores hide the products of two strips, and the odd loads of eight. */
    const bool is_tf32_gemm = wgmma_fill > 0 && !p->conv;
    const double slow_depth = is_tf32_gemm ? fmax(0, depth - 64) : depth;
    const double products_us = wgmma_fill > 0 ? 1 + rows * p->n * slow_depth * 9e-9 * (2 - 1 / wgmma_fill) : 0;
    const double loads_us = loads * (is_thin ? 0.9e-6 : 1.6e-6) * (is_tf32_gemm ? fmax(0, 1 - 8 / strips) : 1);
    return loads_us + waits_us + products_us > copying_us(1, moved_bytes);
}

/* Eight lanes of a fragment have one column, so a matrix whose rows are adjacent is nearly as fast as its copy. */
static double saved_us(const wm_view *view, double if_rows_are_odd) {
    return !view ? 0 : view->row_stride == 1 ? 1.3e-6 : if_rows_are_odd;
}

bool wm_pays_to_copy_results(const wm_problem *p, const wm_view *d, const wm_view *c, bool stores_bands,
                             double moved_bytes) {
    return (double)p->groups * p->m * p->n * ((stores_bands ? 1e-6 : saved_us(d, 4.5e-6)) + saved_us(c, 2.7e-6)) >
           0.7 + copying_us(!!d + !!c, moved_bytes);
}

/* A line is slowest if it ends within a sector of 32 bytes. Every block loads the same lines of the filters, whose
 * delay is otherwise hidden unless they are transposed, or each tap has only that line. */
bool wm_pays_to_pad(const wm_problem *p, bool of_image, i32 rest, bool adds_launch, double moved_bytes) {
    const wm_conv *c = &p->conv->shape;
    const bool has_one_line = wm_bytes_of(p->b, c->pitch) <= (double)LINE_BYTES;
    const double taps = (double)wm_group_depth(p) / c->pitch;
    const double pixels = (double)p->groups * p->m;
    const double image_lines = pixels * taps * wm_ceil_div(p->n, 256);
    const double tiles = ceil(pixels / 192);
    const double saved = of_image                ? image_lines * (rest % 32 ? 19e-6 : 5e-6)
                         : c->pass == PASS_DGRAD ? tiles * wm_group_depth(p) * 25e-6
                                                 : tiles * taps * p->n * (rest % 32 ? 40e-6 : has_one_line * 15e-6);
    return saved > copying_us(adds_launch, moved_bytes);
}
