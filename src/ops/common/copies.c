#include "ops/common/copies.h"

#include "families/table.h"
#include "plan/cost/copying.h"

int32_t wm_arch_of_copies(const wm_call *call, const wm_step *step) {
    const bool has_room = call->workspace_bytes || call->purpose == TO_SIZE || call->device == WM_CPU;
    int32_t arch;
    /* A GPU that cannot be had is reported when the call is planned. */
    return call->copying != COPY_NEVER && has_room && !wm_is_empty(&step->problem) && step->problem.k &&
                   wm_arch_of_call(call, &arch) == WM_OK
               ? wm_max(0, arch)
               : 0;
}

/* TMA is fastest where a row is whole lines of the cache, which costs a long one little, and next with halves. A row of
 * more than eight values has room for whole runs of eight, and whole sectors. */
i64 wm_pitch_of_copy(const wm_array *array) {
    const i64 each = wm_type_bytes(array->view.type), bytes = array->sizes[3] * each;
    const i64 unit =
        bytes >= 8 * LINE_BYTES ? LINE_BYTES : wm_power_of_two_for(wm_min((i32)bytes, LINE_BYTES / 2), UNIT_BYTES);
    return (bytes + unit - 1) / unit * unit / each;
}

double wm_bytes_of_copy(const wm_array *array) {
    const i32 *s = array->sizes;
    const double each = wm_type_bytes(array->view.type);
    const bool is_too_long = wm_max(wm_max(s[0], s[1]), wm_max(s[2], s[3])) * each > LONGEST_LINE;
    return is_too_long ? 2 * LARGEST_PADDED_COPY : (double)s[0] * s[1] * s[2] * (double)wm_pitch_of_copy(array) * each;
}

bool wm_takes_copies(const wm_call *call, double bytes, bool it_pays) {
    const bool has_any_room = call->purpose == TO_SIZE || call->device == WM_CPU;
    return (it_pays || call->copying == COPY_ALWAYS) && bytes <= LARGEST_PADDED_COPY &&
           (has_any_room || (double)call->scratch_bytes + bytes <= (double)call->workspace_bytes);
}

/* As in any view, a dimension of size 1 has stride 0. */
static wm_view take_room(wm_call *call, const wm_array *array) {
    const i32 *s = array->sizes;
    const i64 row = wm_pitch_of_copy(array), scan = row * s[2], group = scan * s[1];
    void *data = wm_take_scratch(call, ((i64)wm_bytes_of_copy(array) + 255) / 256 * 256);
    call->has_copies = true;
    return (wm_view){data, s[0] > 1 ? group : 0, s[2] > 1 ? row : 0, 1, array->view.type, true, s[1] > 1 ? scan : 0};
}

wm_view wm_copy_of(wm_copies *copies, const wm_array *array) {
    copies->before[copies->count].from = *array;
    return copies->before[copies->count++].to = take_room(copies->call, array);
}

/* What is broadcast stays so. */
static wm_array addend_of(wm_view view, const i32 *sizes) {
    return (wm_array){
        view,
        {view.group_stride ? sizes[0] : 1, view.scan_stride ? sizes[1] : 1, view.row_stride ? sizes[2] : 1, sizes[3]}};
}

/* The last run of a padded row may then be read and written whole. The kernels read c and the bias in the same way, so
 * a bias is copied where that takes no launch of its own. */
void wm_copy_results(wm_copies *copies, const i32 sizes[4], bool stores_bands, wm_step *step) {
    wm_problem *p = &step->problem;
    wm_gemm_params *g = &step->params.gemm;
    if (p->aligned_results || sizes[3] < 8 || !wm_may_be_copied(p->a.type) ||
        wm_arch_of_copies(copies->call, step) != 90)
        return;
    const bool has_runs = sizes[3] % 8 == 0;
    const wm_array d = {g->d, {sizes[0], sizes[1], sizes[2], sizes[3]}};
    const wm_array c = addend_of(g->c, sizes), bias = {g->bias, {g->bias.group_stride ? sizes[0] : 1, 1, 1, sizes[3]}};
    const bool of_d = !p->d_fits_tma, of_c = c.view.col_stride && !(has_runs && c.view.is_vector);
    const bool bias_is_odd = g->bias.type && !(has_runs && wm_is_vector(&g->bias, g->bias.type));
    const bool of_bias = bias_is_odd && (of_c || copies->count || copies->call->copying == COPY_ALWAYS);
    const double bytes = of_d * wm_bytes_of_copy(&d) + of_c * wm_bytes_of_copy(&c) + of_bias * wm_bytes_of_copy(&bias);
    if ((of_d && !wm_has_lines(&d)) || bytes > LARGEST_COPY ||
        !wm_takes_copies(copies->call, bytes,
                         wm_pays_to_copy_results(p, of_d ? &g->d : NULL, of_c ? &g->c : NULL, stores_bands, bytes)))
        return;
    if (of_d) {
        copies->after.to = g->d;
        copies->after.from = d;
        copies->after.from.view = g->d = take_room(copies->call, &d);
    }
    g->c = of_c ? wm_copy_of(copies, &c) : g->c;
    g->bias = of_bias ? wm_copy_of(copies, &bias) : g->bias;
    p->d_fits_tma = true;
    p->aligned_results = (!g->c.type || wm_is_vector(&g->c, g->c.type)) && of_bias == bias_is_odd &&
                         (!g->scales_columns || (has_runs && wm_is_vector(&g->b_scale, g->b_scale.type)));
}

/* A launch copies elements of one size. */
void wm_add_copies(const wm_copies *copies) {
    wm_call *call = copies->call;
    if (copies->count) {
        const wm_step gemm = call->steps[--call->count];
        for (i32 bytes = 1; bytes <= 8; bytes *= 2) {
            wm_repack_params p = {0};
            for (i32 i = 0; i < copies->count; i++)
                if (wm_type_bytes(copies->before[i].to.type) == bytes)
                    wm_add_copy(&copies->before[i].from, &copies->before[i].to,
                                wm_pitch_of_copy(&copies->before[i].from), &p);
            if (p.count)
                wm_add_step(call, &wm_repack_family, &p, sizeof p);
        }
        wm_step *moved = &call->steps[call->count++];
        *moved = gemm;
        moved->problem.conv = gemm.problem.conv ? &moved->conv : NULL;
    }
    if (copies->after.to.type) {
        wm_repack_params p = {0};
        wm_add_copy(&copies->after.from, &copies->after.to, 0, &p);
        wm_add_step(call, &wm_repack_family, &p, sizeof p);
    }
}
