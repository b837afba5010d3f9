/* fprop with few input channels, as in the first layer of a vision model. A pixel is too short for TMA or a vector
 * load, so each lane gathers its share of mma's a from the patch. The block keeps 64 filters in shared memory.
 *
 * The order of K does not matter as long as both operands agree: a lane has taps lane % 4, and 4, 8 and 12 further. */
#include "conv/patches.h"
#include "parts/bands.h"

enum { STRIP_BYTES = 16 * STEM_FILTERS * 2 };

/* The filters lie as the lanes want them. They are shuffled as in expand.cu, to give each lane eight neighbours. */
WM_INLINE u32 weight_offset(u32 filter, u32 tap) {
    const u32 block = filter / 32 * 4 + filter / 2 % 4, lane = (filter / 8 % 4 * 2 + filter % 2) * 4 + tap % 4;
    return tap / 16 * STRIP_BYTES + (block / 2 * 32 + lane) * 16 + block % 2 * 8 + tap / 4 % 4 * 2;
}

/* After the filters comes each tap's offset in the patch. */
WM_INLINE void load_filters(u32 memory, const wm_gemm_params *p, const wm_stem_frame *s, i32 first_filter) {
    enum { AT_ONCE = 16 };
    WM_ROLLED
    for (u32 job = threadIdx.x; job < (u32)s->depth * (STEM_FILTERS / AT_ONCE); job += THREADS) {
        const u32 first = job / (u32)s->depth * AT_ONCE, tap = job % (u32)s->depth;
        const wm_tap at = dense_tap_at(&p->conv, tap);
        u32 loaded[AT_ONCE];
        WM_UNROLL
        for (i32 i = 0, filter = first_filter + (i32)first; i < AT_ONCE; i++, filter++)
            loaded[i] = (i32)tap < p->schedule.k && filter < p->schedule.n
                            ? ((const u16 *)p->b.data)[wm_offset_of(&p->b, {filter, at.across, at.channel, 0, at.down})]
                            : 0;
        WM_UNROLL
        for (u32 i = 0; i < AT_ONCE; i++)
            shared_store_half(memory + weight_offset(first + i, tap), loaded[i]);
        if (first == 0)
            shared_store(memory + s->depth * STEM_FILTERS * 2 + (tap / 16 * 16 + tap % 4 * 4 + tap / 4 % 4) * 4,
                         offset_of_tap(&p->conv.shape, s, at));
    }
}

typedef struct {
    float at[2][STEM_FILTERS / 8][4]; /* two rows of the tile */
} warp_sums;

/* `corners` are those of the lane's windows in the two rows. Of its four taps, only `mask` exist. */
WM_INLINE void multiply_strip(const u32 *corners, u32 offsets_at, u32 weights_at, uint2 mask, warp_sums *sums) {
    const uint4 taps = shared_load_4(offsets_at);
    uint2 a[4];
    WM_UNROLL
    for (i32 i = 0; i < 2; i++) {
        const u32 words[] = {shared_load(corners[i] + taps.x), shared_load(corners[i] + taps.y),
                             shared_load(corners[i] + taps.z), shared_load(corners[i] + taps.w)};
        a[2 * i] = make_uint2(__byte_perm(words[0], words[1], 0x5410) & mask.x,
                              __byte_perm(words[2], words[3], 0x5410) & mask.y);
        a[2 * i + 1] = make_uint2(__byte_perm(words[0], words[1], 0x7632) & mask.x,
                                  __byte_perm(words[2], words[3], 0x7632) & mask.y);
    }
    WM_UNROLL
    for (i32 j = 0; j < STEM_FILTERS / 8; j += 2) {
        const uint4 b = shared_load_4(weights_at + j / 2 * 32 * 16);
        WM_UNROLL
        for (i32 i = 0; i < 4; i++)
            mma(SPEC.b_type, sums->at[i / 2][j + i % 2], a[i / 2 * 2], a[i / 2 * 2 + 1],
                i % 2 ? make_uint2(b.z, b.w) : make_uint2(b.x, b.y));
    }
}

WM_INLINE void multiply_rows(u32 memory, u32 patch, const wm_gemm_params *p, const wm_stem_frame *s, i32 row,
                             warp_sums *sums) {
    const wm_conv *c = &p->conv.shape;
    const i32 lane = lane_index();
    u32 corners[2], offsets_at = memory + s->depth * STEM_FILTERS * 2 + lane % 4 * 16, weights_at = memory + lane * 16;
    WM_UNROLL
    for (i32 i = 0; i < 2; i++)
        corners[i] = patch + (row + i) * c->axes[DOWN].stride * s->patch_pitch + lane / 4 * c->axes[ACROSS].stride * 4;
    WM_ROLLED
    for (i32 k = 16; k < s->depth; k += 16, offsets_at += 16 * 4, weights_at += STRIP_BYTES)
        multiply_strip(corners, offsets_at, weights_at, make_uint2(~0U, ~0U), sums);
    /* A weight of zero would not hide an infinity. */
    const i32 left = p->schedule.k - (s->depth - 16) - lane % 4;
    multiply_strip(corners, offsets_at, weights_at, make_uint2(mask_of(left, left - 4), mask_of(left - 8, left - 12)),
                   sums);
}

WM_INLINE void store_rows(const wm_gemm_params *p, wm_pixel first, i32 first_filter, const warp_sums *sums) {
    const wm_axis *axes = p->conv.shape.axes;
    WM_UNROLL
    for (i32 i = 0; i < 4; i++) {
        const wm_place corner = {first.outer, first.across + i % 2 * 8, first_filter, p->schedule.n - first_filter,
                                 first.down + i / 2};
        const i32 rows = corner.scan < axes[DOWN].output ? axes[ACROSS].output - corner.row : 0, row = lane_index() / 4;
        float words[LINE_WORDS];
        WM_UNROLL
        for (i32 band = 0, col = lane_index() % 4 * 8; band < 2; band++, col += 32) {
            const wm_place at = {corner.group, corner.row + row, corner.col + col, row < rows ? corner.valid - col : 0,
                                 corner.scan};
            float v[8];
            WM_UNROLL
            for (i32 j = 0; j < 8; j++)
                v[j] = sums->at[i / 2][band * 4 + j / 2][i % 2 * 2 + j % 2];
            add_extras_to_run(p, factors_of(p), at, v, 8);
            write_or_keep_run(&p->d, at, v, words + band * 4);
        }
        if (keeps_runs(&p->d))
            write_lines(&p->d, corner, rows, words, 8);
    }
}

/* Each 64 filters have p.split jobs, which share the tiles. */
extern "C" __global__ void __launch_bounds__(THREADS, 1) warpmill_kernel(const __grid_constant__ wm_gemm_params p) {
    extern __shared__ __align__(128) char shared_memory[];
    const wm_conv *c = &p.conv.shape;
    const wm_stem_frame s = wm_stem_frame_of(c, SPEC);
    const u32 memory = (u32)__cvta_generic_to_shared(shared_memory),
              patch = memory + s.teams_at + team_index() * s.team_bytes;
    wait_for_previous_kernel();
    let_next_kernel_start();
    for (i32 job = (i32)blockIdx.x; job < wm_ceil_div(c->outputs, STEM_FILTERS) * p.split; job += (i32)gridDim.x) {
        const i32 first_filter = job / p.split * STEM_FILTERS;
        __syncthreads(); /* The last job's filters have been read. */
        load_filters(memory, &p, &s, first_filter);
        __syncthreads();
        for (i32 number = job % p.split + team_index() * p.split; number < count_tiles(c, &s);
             number += p.split * TEAMS) {
            const wm_pixel tile = tile_at(&s, (u32)number);
            load_patch(patch, c, &s, &p.a, tile);
            team_sync();
            WM_ROLLED
            for (i32 row = warp_in_team() * 2; row < wm_min(TILE_ROWS, c->axes[DOWN].output - tile.down); row += 8) {
                warp_sums sums = {};
                multiply_rows(memory, patch, &p, &s, row, &sums);
                store_rows(&p, {tile.outer, tile.down + row, tile.across}, first_filter, &sums);
            }
            team_sync(); /* The patch has been read. */
        }
    }
}
