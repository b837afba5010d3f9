/* FP8 GEMM on the CPU. Threads share tiles by the GPU's scheduler; each widens one step of a tile to FP32, in cache,
 * and multiplies it in loops that the compiler vectorises. A row's bits depend on nothing but that row. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "cpu/cpu.h"
#include "cpu/threads.h"
#include "shared/elements.h"

enum { TILE_M = 128, TILE_N = 64, BAND = 4 };

/* Products of FP8 values are exact in FP32, so every clone gives the same bits. A sanitizer cannot resolve clones. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTORISED __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define VECTORISED
#endif

typedef struct {
    _Alignas(64) float b[SCALE_BLOCK][TILE_N];
    float sums[TILE_M][TILE_N], b_scales[TILE_N], a[SCALE_BLOCK];
} workspace;

typedef struct {
    wm_gemm_params p;
    float a_values[256], b_values[256]; /* of each FP8 code */
    workspace *workspaces;
} job;

VECTORISED static void multiply_row(const workspace *w, int depth, float a_scale, float *restrict sums) {
    float part[TILE_N] = {0};
    for (int k = 0; k < depth; k++)
        for (int n = 0; n < TILE_N; n++)
            part[n] += w->a[k] * w->b[k][n];
    for (int n = 0; n < TILE_N; n++)
        sums[n] = fmaf(part[n], a_scale * w->b_scales[n], sums[n]);
}

static void widen_b(const job *j, wm_tile tile, int first_k, int depth, workspace *w) {
    const wm_gemm_params *p = &j->p;
    for (int n = 0; n < TILE_N; n++) {
        const int col =
            wm_min(tile.col + n, p->schedule.n - 1); /* Spare columns repeat the last, and are not stored. */
        const u8 *codes = (const u8 *)p->b.data + wm_offset(&p->b, tile.group, col, first_k);
        for (int k = 0; k < depth; k++)
            w->b[k][n] = j->b_values[codes[k * p->b.col_stride]];
        w->b_scales[n] = wm_get_scale(&p->b_scale, tile.group, col >> p->b_scale_shift, first_k / SCALE_BLOCK);
    }
}

/* Returns the row's scale. */
static float widen_a(const job *j, int group, int row, int first_k, int depth, float *values) {
    const wm_gemm_params *p = &j->p;
    const float scale = wm_a_scale(p, group, row, first_k);
    if (p->a.type == TYPE_BF16) {
        for (int k = 0; k < depth; k++)
            values[k] = wm_a_value(p, group, row, first_k + k, scale);
    } else {
        const u8 *codes = (const u8 *)p->a.data + wm_offset(&p->a, group, row, first_k);
        for (int k = 0; k < depth; k++)
            values[k] = j->a_values[codes[k * p->a.col_stride]];
    }
    return scale;
}

static void compute_tile(const job *j, wm_tile tile, workspace *w) {
    const wm_gemm_params *p = &j->p;
    memset(w->sums, 0, tile.rows * sizeof w->sums[0]);
    for (int k = 0; k < p->k; k += SCALE_BLOCK) {
        const int depth = wm_min(SCALE_BLOCK, p->k - k);
        widen_b(j, tile, k, depth, w);
        for (int m = 0; m < tile.rows; m++)
            multiply_row(w, depth, widen_a(j, tile.group, tile.row + m, k, depth, w->a), w->sums[m]);
    }
    for (int m = 0; m < tile.rows; m++)
        for (int n = 0; n < wm_min(TILE_N, p->schedule.n - tile.col); n++)
            wm_finish(p, tile.group, tile.row + m, tile.col + n, w->sums[m][n]);
}

static wm_tiling tiling_of(const wm_gemm_params *p) {
    return (wm_tiling){p->layout, TILE_M, TILE_N, p->index_is_64_bit, PAIR_NONE};
}

static void work(void *context, int worker, int workers) {
    (void)workers;
    const job *j = context;
    const wm_tiling tiling = tiling_of(&j->p);
    wm_walk walk = wm_start_walk(&j->p.schedule, worker, 0);
    for (wm_tile tile; wm_next_tile(&j->p.schedule, tiling, &walk, &tile);)
        compute_tile(j, tile, &j->workspaces[worker]);
}

wm_status wm_cpu_gemm(const wm_gemm_params *params, int thread_budget) {
    job j = {.p = *params};
    wm_schedule *s = &j.p.schedule;
    /* Widening an element of b costs about as much as multiplying it by 16 rows. */
    const double rows = (double)s->m * (params->layout == LAYOUT_MASKED ? s->groups : 1) + 16.0 * s->groups;
    s->workers = wm_workers_for(rows * s->n * params->k, thread_budget);
    s->band = BAND;
    if (params->layout == LAYOUT_DENSE)
        wm_cut_dense(s, tiling_of(params), 1);
    for (u32 code = 0; code < 256; code++) {
        j.a_values[code] = wm_from_fp8(code, params->a.type);
        j.b_values[code] = wm_from_fp8(code, params->b.type);
    }
    j.workspaces = aligned_alloc(_Alignof(workspace), (size_t)s->workers * sizeof(workspace));
    if (!j.workspaces)
        return WM_NO_MEMORY();
    wm_run_workers(work, &j, s->workers);
    free(j.workspaces);
    return WM_OK;
}
