/* The prenorm GEMM with a block for each tile of each share of K.
 *
 * Each of eight warps takes all of the tile and 32 of every 256 of K. That is the order of the shrink kernel's
 * batch-invariant plans, so every plan here has their bits. Nothing is read twice from shared memory, and each load by
 * TMA lies beside three more, which suits DRAM. */
#include "ptx/barrier.h"
#include "ptx/control.h"
#include "ptx/copy.h"
#include "ptx/mma.h"
#include "ptx/shared_memory.h"
#include "shared/share_frame.h"

enum {
    TILE_M = SPEC.tile_m,
    TILE_N = SPEC.tile_n,
    STAGES = SPEC.stages,
    ROWS = TILE_M / 8, /* of a, and of b, that a lane loads from */
    COLS = TILE_N / 8,
    PIECES = wm_share_pieces(SPEC),
    TURNS = wm_ceil_div(PIECES, SHARE_WARPS), /* that the warps take to add them up */
};

typedef struct {
    const wm_share_params *p;
    i32 row, rows, col, cols, first_k, depth, warp;
    u32 memory;
} block;

/* Each is eight neighbouring values of K; see parts/fragments.h. */
typedef struct {
    uint4 a[ROWS], b[COLS][2];
} operands;

/* Of a lane, in every eight. Those of neighbouring lanes lie four apart, or their loads from the ring would conflict.
 */
WM_INLINE i32 own_row(void) { return lane_index() / 8 + lane_index() / 4 % 2 * 4; }

WM_INLINE bool has_part_of(const block *b, i32 strip) { return strip * SHARE_DEPTH + b->warp * 32 < b->depth; }

WM_INLINE u32 stage_of(i32 strip) { return (u32)strip % wm_max(1, STAGES); }
WM_INLINE u32 full_barrier(const block *b, i32 strip) { return b->memory + stage_of(strip) * 8; }

WM_INLINE u32 lines_of(const block *b, i32 strip, bool of_b) {
    return b->memory + SHARE_RING_AT + stage_of(strip) * wm_share_stage_bytes(SPEC) +
           (of_b ? 4 * TILE_M + b->warp * TILE_N : b->warp / 2 * TILE_M) * LINE_BYTES;
}

/* Each warp asks for its own lines of b, and every other one for those of a that two share. TMA rounds b. */
WM_INLINE void start_loading(const block *b, i32 strip) {
    const wm_share_params *p = b->p;
    const i32 k = b->first_k + strip * SHARE_DEPTH + b->warp * 32;
    if (strip * SHARE_DEPTH < b->depth && elect_one()) {
        const bool has_b = has_part_of(b, strip), has_a = has_b && b->warp % 2 == 0;
        const u32 full = full_barrier(b, strip);
        barrier_expect(full, (has_b * b->cols + has_a * b->rows) * LINE_BYTES);
        if (has_a)
            tma_load(lines_of(b, strip, false), full, b->rows == TILE_M ? p->maps : p->end_maps, 0, b->row, k, true);
        if (has_b)
            tma_load(lines_of(b, strip, true), full, (b->cols == TILE_N ? p->maps : p->end_maps) + 1, 0, b->col, k,
                     false);
    }
    __syncwarp();
}

/* Rows that the tile lacks have whatever was there, and are never stored. */
WM_INLINE operands read_ring(const block *b, i32 strip) {
    const i32 lane = lane_index();
    operands x;
    WM_UNROLL
    for (i32 i = 0; i < ROWS; i++)
        x.a[i] = shared_load_4(lines_of(b, strip, false) + unit_offset(own_row(), b->warp % 2 * 4 + lane % 4) +
                               i * 8 * LINE_BYTES);
    WM_UNROLL
    for (i32 i = 0; i < 2 * COLS; i++)
        x.b[i / 2][i % 2] = shared_load_4(lines_of(b, strip, true) + unit_offset(lane / 4, lane % 4 * 2 + i % 2) +
                                          i / 2 * 8 * LINE_BYTES);
    return x;
}

WM_INLINE operands read_directly(const block *b, i32 strip) {
    const wm_share_params *p = b->p;
    const i32 lane = lane_index(), skipped = strip * SHARE_DEPTH + b->warp * 32 + lane % 4 * 8;
    const u16 *a = p->a + (b->row + own_row()) * p->a_stride + b->first_k + skipped;
    const float *weights = p->b + (b->col + lane / 4) * p->b_stride + b->first_k + skipped;
    operands x;
    WM_UNROLL
    for (i32 i = 0; i < ROWS; i++)
        x.a[i] =
            global_load_4_or_zero(skipped < b->depth && own_row() + i * 8 < b->rows, a + i * 8 * p->a_stride, true);
    WM_UNROLL
    for (i32 i = 0; i < 2 * COLS; i++)
        x.b[i / 2][i % 2] = global_load_4_or_zero(skipped < b->depth && lane / 4 + i / 2 * 8 < b->cols,
                                                  weights + i / 2 * 8 * p->b_stride + i % 2 * 4, false);
    return x;
}

/* The last piece of each 16 rows has the squares of a lane's two rows, in place of their first columns. */
typedef float warp_sums[ROWS / 2][COLS + 1][4];

WM_INLINE void multiply(const operands *x, warp_sums sums) {
    WM_UNROLL
    for (i32 step = 0; step < 4; step++) {
        uint2 a[ROWS];
        WM_UNROLL
        for (i32 row = 0; row < ROWS; row++) {
            float *square = &sums[row / 2][COLS][row % 2 * 2];
            a[row] = widen_bf16_pair(((const u32 *)&x->a[row])[step]);
            const float low = wm_float(a[row].x), high = wm_float(a[row].y);
            *square = fmaf(high, high, fmaf(low, low, *square));
        }
        WM_UNROLL
        for (i32 col = 0; col < COLS; col++) {
            const u32 *pair = (const u32 *)x->b[col] + 2 * step;
            const uint2 b =
                STAGES ? make_uint2(pair[0], pair[1]) : make_uint2(wm_to_tf32(pair[0]), wm_to_tf32(pair[1]));
            WM_UNROLL
            for (i32 row = 0; row < ROWS; row += 2)
                mma(TYPE_TF32, sums[row / 2][col], a[row], a[row + 1], b);
        }
    }
}

WM_INLINE u32 piece_at(const block *b, i32 warp, i32 piece) {
    return b->memory + SHARE_RING_AT + ((piece * SHARE_WARPS + warp) * 32 + lane_index()) * 16;
}

/* Where a lane's share of a piece goes, and the rows and columns that the tile has from there on. */
typedef struct {
    float *at;
    i64 down, across; /* by 8 rows, and by a column */
    i32 rows, cols;
    bool has_squares;
} target;

WM_INLINE target target_of(const block *b, u32 share, u32 piece) {
    const wm_share_params *p = b->p;
    const i32 row = (i32)(piece / (COLS + 1)) * 16 + own_row(),
              col = (i32)(piece % (COLS + 1)) * 8 + lane_index() % 4 * 2;
    const bool has_squares = piece % (COLS + 1) == COLS;
    const i64 *strides = p->strides[has_squares];
    target t = {p->results[has_squares] + share * strides[0] + (b->row + row) * strides[1] +
                    (b->col + col) * strides[2],
                8 * strides[1],
                strides[2],
                b->rows - row,
                has_squares ? b->col == 0 && col == TILE_N : b->cols - col,
                has_squares};
    /* This keeps the compiler from working it out after the main loop. */
    asm volatile("" : "+l"(t.at), "+l"(t.down), "+l"(t.across), "+r"(t.rows), "+r"(t.cols));
    return t;
}

WM_INLINE void finish_piece(const block *b, i32 piece, target t) {
    float v[4] = {}, parts[SHARE_WARPS][4];
    WM_UNROLL
    for (i32 warp = 0; warp < SHARE_WARPS; warp++)
        shared_load_floats(piece_at(b, warp, piece), parts[warp]);
    WM_UNROLL
    for (i32 i = 0; i < SHARE_WARPS * 4; i++)
        v[i % 4] += parts[i / 4][i % 4];
    if (t.has_squares) {
        WM_UNROLL
        for (i32 i = 0; i < 4; i++)
            v[i % 2 * 2] += __shfl_xor_sync(~0U, v[i % 2 * 2], 1 + i / 2);
    }
    WM_UNROLL
    for (i32 i = 0; i < 4; i++)
        store_if(i / 2 * 8 < t.rows && i % 2 < t.cols, t.at + i / 2 * t.down + i % 2 * t.across, TYPE_FP32, v[i]);
}

WM_INLINE void add_up_and_store(const block *b, warp_sums sums, const target *targets) {
    if (STAGES)
        __syncthreads(); /* The sums take the ring's place. */
    WM_UNROLL
    for (i32 piece = 0; piece < PIECES; piece++)
        shared_store_floats(piece_at(b, b->warp, piece), sums[piece / (COLS + 1)][piece % (COLS + 1)]);
    __syncthreads();
    WM_UNROLL
    for (i32 turn = 0; turn < TURNS; turn++)
        if (turn * SHARE_WARPS + b->warp < PIECES)
            finish_piece(b, turn * SHARE_WARPS + b->warp, targets[turn]);
}

WM_INLINE void multiply_from_ring(const block *b, warp_sums sums) {
    WM_ROLLED
    for (i32 strip = 0; strip * SHARE_DEPTH < b->depth; strip++) {
        shared_fence_for_async(); /* The loads of the last stage come before TMA fills it again. */
        __syncthreads();          /* Every warp has read the stage that is filled next. */
        start_loading(b, strip + STAGES - 1);
        barrier_wait(full_barrier(b, strip), (u32)strip / wm_max(1, STAGES) % 2);
        if (has_part_of(b, strip)) {
            const operands x = read_ring(b, strip);
            multiply(&x, sums);
        }
    }
}

WM_INLINE void multiply_directly(const block *b, operands x, warp_sums sums) {
    WM_ROLLED
    for (i32 strip = 1;; strip++) {
        multiply(&x, sums);
        if (!has_part_of(b, strip))
            return;
        x = read_directly(b, strip);
    }
}

extern "C" __global__ void __launch_bounds__(SHARE_WARPS * 32, ROWS == 2 && COLS <= 3 ? 3 : 1)
    warpmill_kernel(const __grid_constant__ wm_share_params p) {
    extern __shared__ __align__(1024) char shared_memory[];
    const u32 rest = wm_divide(blockIdx.x, p.across), share = wm_divide(rest, p.down);
    const i32 col = (i32)(blockIdx.x - rest * p.across.value) * TILE_N,
              row = (i32)(rest - share * p.down.value) * TILE_M;
    block b = {&p,
               row,
               wm_min(TILE_M, p.m - row),
               col,
               wm_min(TILE_N, p.n - col),
               0,
               p.k,
               uniform((i32)(threadIdx.x / 32)),
               (u32)__cvta_generic_to_shared(shared_memory)};
    wm_take_share(&b.first_k, &b.depth, share, p.each, p.spare, K_SHARE_UNIT);
    if (STAGES) {
        if (elect_one()) {
            if (b.warp < 2)
                tma_prefetch_map(((b.warp ? b.cols == TILE_N : b.rows == TILE_M) ? p.maps : p.end_maps) + b.warp);
            barrier_init(b.memory + b.warp * 8, SHARE_WARPS);
            barrier_publish();
        }
        __syncthreads();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    WM_UNROLL
    for (i32 strip = 0; strip < STAGES - 1; strip++)
        start_loading(&b, strip);
    const operands first = STAGES ? operands{} : read_directly(&b, 0);
    target targets[TURNS];
    WM_UNROLL
    for (i32 turn = 0; turn < TURNS; turn++)
        targets[turn] = target_of(&b, share, turn * SHARE_WARPS + b.warp);
    warp_sums sums = {};
    if constexpr (STAGES > 0)
        multiply_from_ring(&b, sums);
    else
        multiply_directly(&b, first, sums);
    add_up_and_store(&b, sums, targets);
}
