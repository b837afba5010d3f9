/* Ends a stream-K GEMM: adds the parts of each streamed tile in a fixed order, and stores the result.
 *
 * As a second kernel it needs no flags to be cleared, and no block ever waits for another. */
#include "parts/fp64_results.h"
#include "ptx/control.h"
#include "ptx/copy.h"
#include "shared/schedule.h"

enum { RUN = ADD_PARTS_RUN, PARTS_AT_ONCE = SPEC.parts_at_once };
/* Left to choose this, ptxas at times spills a little to fit one more block on an SM. */
enum { RESIDENT = PARTS_AT_ONCE > 16 ? 2 : 4 };

/* 1 << shift lanes share a run, and take its parts in turn. */
WM_INLINE void add_fp32(const wm_gemm_params *p, wm_place at, i64 offset, i32 pitch, i32 parts, i32 shift) {
    const i32 runs = 32 >> shift, share = lane_index() >> (5 - shift);
    offset += (i64)share * pitch;
    pitch <<= shift;
    parts = (parts - share + (1 << shift) - 1) >> shift;
    float v[RUN] = {};
    WM_ROLLED
    for (i32 first = 0; first < parts; first += PARTS_AT_ONCE) {
        float4 loaded[PARTS_AT_ONCE];
        WM_UNROLL
        for (i32 i = 0; i < PARTS_AT_ONCE; i++)
            loaded[i] = first + i < parts && at.valid > 0
                            ? *(const float4 *)((const float *)p->workspace + offset + (i64)(first + i) * pitch)
                            : float4{};
        WM_UNROLL
        for (i32 i = 0; i < PARTS_AT_ONCE; i++)
            v[0] += loaded[i].x, v[1] += loaded[i].y, v[2] += loaded[i].z, v[3] += loaded[i].w;
    }
    /* The parts are dead now. Dropping them from L2 saves writing them back, which would slow the next kernel's reads.
     */
    __syncwarp();
    const float *start = (const float *)p->workspace + offset;
    const i32 lanes_of_line = 128 / (RUN * 4), lane = lane_index() % lanes_of_line;
    for (i32 part = lane; (u64)p->workspace % 128 == 0 && runs >= lanes_of_line && part < parts; part += lanes_of_line)
        discard_line(start + (i64)part * pitch - lane * RUN);
    WM_ROLLED
    for (i32 apart = runs; apart < 32; apart *= 2) {
        WM_UNROLL
        for (i32 i = 0; i < RUN; i++)
            v[i] += __shfl_xor_sync(~0U, v[i], apart);
    }
    at.valid = share ? 0 : at.valid;
    add_extras_to_run(p, factors_of(p), at, v, RUN);
    write_run(&p->d, at, v, RUN);
}

WM_INLINE void add_fp64(const wm_gemm_params *p, wm_place at, i64 offset, i32 pitch, i32 parts) {
    double v[RUN] = {};
#pragma unroll 8
    for (i32 part = 0; part < (at.valid > 0 ? parts : 0); part++) {
        const double2 *from = (const double2 *)((const double *)p->workspace + offset + (i64)part * pitch);
        v[0] += from[0].x, v[1] += from[0].y, v[2] += from[1].x, v[3] += from[1].y;
    }
    if constexpr (SPEC.d_type == TYPE_FP64) {
        finish_fp64_run(p, at, v);
        finish_fp64_run(p, {at.group, at.row, at.col + 2, at.valid - 2, at.scan}, v + 2);
    } else {
        WM_ROLLED
        for (i32 i = 0; i < wm_min(RUN, at.valid); i++, v[0] = v[1], v[1] = v[2], v[2] = v[3])
            wm_finish(p, at.group, at.row, at.col + i, v[0]);
    }
}

extern "C" __global__ void __launch_bounds__(ADD_PARTS_THREADS, RESIDENT)
    warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    const wm_stream *stream = &p.schedule.stream;
    const wm_tiling t = p.tiling;
    const u32 members = t.pair ? 2 : 1, tile_size = (u32)(t.tile_m * t.tile_n);
    const u32 shift = SPEC.sums_in_fp64
                          ? 0
                          : (u32)wm_adding_shift((i32)tile_size, (i32)stream->tiles, (i32)stream->workers.value),
              blocks_each = (u32)wm_blocks_to_add_tile(t) << shift;
    for (u32 job = blockIdx.x; job < stream->tiles * members * blocks_each; job += gridDim.x) {
        const u32 number = job / blocks_each / members,
                  value = (((job % blocks_each * ADD_PARTS_THREADS + threadIdx.x / 32 * 32) >> shift) +
                           (threadIdx.x & 31 >> shift)) *
                          RUN;
        const u32 first_strip = number * stream->strips.value, first = wm_stream_owner(stream, first_strip);
        const i32 parts = (i32)(wm_stream_owner(stream, first_strip + stream->strips.value - 1) + 1 - first);
        const i32 row = (i32)(value / (u32)t.tile_n), col = (i32)(value % (u32)t.tile_n);
        wm_tile tile = wm_dense_tile(&p.schedule, t, p.schedule.whole_tiles + number);
        tile.slot = wm_stream_slot(first, number);
        wm_take_member(t, (i32)(job / blocks_each % members), &tile);
        const wm_place at = run_in_tile(&p, tile, row, col);
        const i64 offset = wm_workspace_offset(t, tile.slot, row, col);
        wait_for_previous_kernel();
        let_next_kernel_start();
        if (!__any_sync(~0U, at.valid > 0))
            continue;
        if constexpr (SPEC.sums_in_fp64)
            add_fp64(&p, at, offset, (i32)(members * tile_size), parts);
        else
            add_fp32(&p, at, offset, (i32)(members * tile_size), parts, (i32)shift);
    }
}
