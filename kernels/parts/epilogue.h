/* From FP32 sums in registers to d. Each warp stores its own results, so no barrier involves another warp.
 *
 * A warp's sums are fragments of 16 x 8, four values to a lane: value i of a fragment is in row lane / 4 + i / 2 * 8
 * and column lane % 4 * 2 + i % 2. In the skinny kernel those rows are columns of d, and the columns rows. */
#pragma once
#include "parts/bands.h"
#include "parts/pipeline.h"
#include "ptx/copy.h"

enum { LOADED_AT_ONCE = RUNS_ARE_ALIGNED && !(C_TYPE && BIAS_TYPE) ? 32 : 16 };
enum { RUN = IS_SKINNY ? 1 : 2 }; /* of a lane's values that are neighbours in d */

/* Rows and columns are counted from the tile's corner. */
WM_INLINE bool is_in_output(const block *b, wm_tile tile, i32 row, i32 col) {
    return row < tile.rows && (LAYOUT == LAYOUT_TABLE || tile.col + col < b->p->gemm.schedule.n);
}

/* Where value i of a warp's fragments belongs. `top` places the fragments among wgmma's results. */
typedef struct {
    i32 row, col;
} place;

WM_INLINE place place_of(i32 top, i32 i) {
    const i32 down = top + lane_index() / 4 + i / 2 % 2 * 8, across = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    return IS_SKINNY ? place{across, down} : place{down, across};
}

/* The run that starts with value i. Its column is a constant away from the first one's: computed afresh, each would be
 * hoisted out of the loop over tiles, into a register of its own. */
WM_INLINE wm_place run_of(const wm_gemm_params *p, wm_tile tile, i32 top, i32 i) {
    const place first = place_of(top, 0);
    const i32 down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2, right = IS_SKINNY ? down : across;
    if (SPEC.pass == PASS_WGRAD)
        return run_in_tile(p, tile, first.row + down, first.col + across);
    const wm_place at = run_in_tile(p, tile, first.row + (IS_SKINNY ? across : down), first.col);
    return {at.group, at.row, at.col + right, at.valid - right, at.scan};
}

/* For a formula that reads only a bias. A lane's two rows share each load, and its addresses lie a constant from the
 * first: ptxas would work out each anew, which took longer than a short tile's products. */
WM_INLINE void add_bias(const wm_gemm_params *p, wm_tile tile, float *v) {
    const i32 col = tile.col + place_of(0, 0).col;
    const factors f = factors_of(p);
    wm_view bias = p->bias;
    bias.data = (char *)bias.data + wm_offset(&bias, tile.group, 0, col) * wm_type_bytes(BIAS_TYPE);
    WM_UNROLL
    for (i32 first = 0; first < SUMS; first += LOADED_AT_ONCE) {
        if (tile.col + first * 2 >= p->schedule.n) /* as in add_extras */
            continue;
        WM_UNROLL
        for (i32 i = first; i < first + LOADED_AT_ONCE && i < SUMS; i += 4) {
            addends a;
            read_run(&bias, BIAS_TYPE, {0, 0, i * 2, p->schedule.n - col - i * 2}, a.bias, 2);
            apply_formula(f, &a, v + i, 2);
            apply_formula(f, &a, v + i + 2, 2);
        }
    }
}

/* All loads come before any store, since c may be d and the compiler would otherwise do them one by one. */
WM_INLINE void add_extras(const wm_gemm_params *p, wm_tile tile, i32 top, float *v) {
    if constexpr (BIAS_TYPE && !C_TYPE && !COL_SCALE_TYPE && !IS_INTEGER && !PASS && !IS_SKINNY) {
        add_bias(p, tile, v);
    } else if constexpr (HAS_EXTRAS) {
        const factors f = factors_of(p);
        WM_UNROLL
        for (i32 first = 0; first < SUMS; first += LOADED_AT_ONCE) {
            /* This branch also keeps ptxas from starting every load at once, and spilling. */
            if (!IS_SKINNY && tile.col + first * 2 >= p->schedule.n)
                continue;
            WM_UNROLL
            for (i32 i = first; i < first + LOADED_AT_ONCE; i += RUN)
                if (i < SUMS)
                    add_extras_to_run(p, f, run_of(p, tile, top, i), v + i, RUN);
        }
    }
}

WM_INLINE void store_lines(const wm_gemm_params *p, wm_tile tile, i32 top, const float *v) {
    const i32 cols = uniform(wm_min(p->schedule.n - tile.col, PIECE_COLS)), rows = uniform(tile.rows - top);
    WM_UNROLL
    for (i32 left = 0; left < PIECE_COLS; left += LINE_VALUES) {
        WM_UNROLL
        for (i32 row = 0; row < 16; row += 8) {
            float words[LINE_WORDS];
            WM_UNROLL
            for (i32 i = 0; i < LINE_WORDS; i++) {
                const i32 at = left / 2 + row / 4 + (HAS_PAIRS ? i * 4 : i / 2 * 4 + i % 2);
                words[i] = at >= SUMS ? 0 : HAS_PAIRS ? pair_as_word(v + at) : v[at];
            }
            if (left < cols && row < rows)
                write_lines(&p->d, {tile.group, tile.row + top + row, tile.col + left, cols - left}, rows - row, words,
                            2);
        }
    }
}

/* For any type and strides of d. In 32 bits, pairs that are vectors fill sectors as they are. */
WM_INLINE void store_directly(const wm_gemm_params *p, wm_tile tile, i32 top, const float *v) {
    if constexpr (!RUNS_ARE_ALIGNED && !PASS && !IS_SKINNY && !SUMS_SQUARES)
        if (uniform(trades_pairs(&p->d) && (HAS_PAIRS || !p->d.is_vector))) {
            store_lines(p, tile, top, v);
            return;
        }
    WM_UNROLL
    for (i32 i = 0; i < SUMS; i += RUN)
        write_run(&p->d, run_of(p, tile, top, i), v + i, RUN);
}

/* ---- The staged form, for 16-bit output with aligned rows ---- */

enum {
    CHUNK_COLS = FRAME.chunk_cols,
    CHUNK_BYTES = FRAME.chunk_bytes,
    ROUND_COLS = wm_min(PIECE_COLS, wm_max(1, SPEC.staging) * CHUNK_COLS), /* columns that one buffer holds */
    BUFFERS = SPEC.staging * CHUNK_COLS / ROUND_COLS,
};

/* The offset of 16 bytes in a buffer. Chunks of 64 and 32 columns use TMA's swizzles, to spread a column over banks. */
WM_INLINE u32 staged_offset(u32 row, u32 unit) {
    enum { UNITS = CHUNK_COLS / 8 };
    const u32 flip = CHUNK_COLS == 64 ? row % 8 : CHUNK_COLS == 32 ? row / 2 % 4 : 0;
    return unit / UNITS * CHUNK_BYTES + row * CHUNK_COLS * 2 + (unit % UNITS ^ flip) * 16;
}

/* TMA would write all 16 rows, so a warp with fewer valid ones copies them out itself. It also does if they are not
 * evenly spaced. */
WM_INLINE void copy_out(const block *b, wm_tile tile, i32 top, i32 left, i32 cols, u32 buffer) {
    const wm_view *d = &b->p->gemm.d;
    const u32 units = ROUND_COLS / 8, count = units * (u32)wm_min(16, tile.rows - top);
    WM_ROLLED
    for (u32 first = 0; first < count; first += 32) {
        const u32 row = (first + lane_index()) / units, unit = (first + lane_index()) % units;
        const uint4 v = shared_load_4(buffer + staged_offset(row, unit));
        if constexpr (SPEC.pass != PASS_NONE) {
            const wm_place at = run_in_tile(&b->p->gemm, tile, top + (i32)row, left + (i32)unit * 8);
            if ((i32)unit * 8 < cols && at.valid > 0)
                *(uint4 *)vector_at(d, D_TYPE, at) = v;
            continue;
        }
        u16 *to = (u16 *)d->data + wm_row_group(LAYOUT, tile.group) * d->group_stride +
                  (tile.row + top + (i32)row) * d->row_stride + (tile.col + left + (i32)unit * 8);
        if ((i32)unit * 8 < cols && is_in_output(b, tile, top + (i32)row, left + (i32)unit * 8))
            *(uint4 *)to = v;
    }
}

/* Converts the columns of one round. */
WM_INLINE void narrow_sums(const float *v, u32 *pairs, i32 left) {
    WM_UNROLL
    for (i32 i = 0; i < ROUND_COLS / 4; i++) {
        const i32 at = wm_min(left / 4 + i, SUMS / 2 - 1);
        pairs[at] = wm_to_16_bits(v[2 * at], v[2 * at + 1], D_TYPE);
    }
}

/* Sends out the columns from `left` that one buffer holds. `turn` counts the warp's calls, to go round its buffers. */
WM_INLINE void store_round(const block *b, wm_tile tile, i32 top, i32 left, const u32 *pairs, u32 *turn) {
    const u32 lane = (u32)lane_index(), rank = BUFFERS > 1 ? (*turn)++ % BUFFERS : 0;
    const u32 buffer = b->data + (b->warp * BUFFERS + rank) * (ROUND_COLS / CHUNK_COLS * CHUNK_BYTES);
    const i32 cols = PIECE_COLS % ROUND_COLS ? wm_min(ROUND_COLS, PIECE_COLS - left) : ROUND_COLS;
    /* Only the wait of the lane that made the stores shows that this buffer's last ones have been read. */
    WAIT_FOR_TMA_STORES(wm_max(1, BUFFERS) - 1);
    __syncwarp();
    WM_UNROLL
    for (i32 col = 0; col < ROUND_COLS; col += 16)
        if (col < cols)
            shared_store_matrices(buffer + staged_offset(lane % 16, col / 8 + lane / 16), pairs[col / 4],
                                  pairs[col / 4 + 1], pairs[col / 4 + 2], pairs[col / 4 + 3]);
    /* A listed problem's map ends with its last row. */
    if (LISTS_MAPS || (uniform(tile.rows) >= top + 16 && (!PASS || b->p->d_is_matrix))) {
        const wm_tensor_map *map = LISTS_MAPS ? &listed_problem(b, tile)->maps[MAP_OF_D] : &b->p->d_map;
        shared_fence_for_async();
        __syncwarp();
        if (elect_one()) {
            WM_UNROLL
            for (i32 col = 0; col < ROUND_COLS; col += CHUNK_COLS)
                if (col < cols)
                    tma_store(buffer + col / CHUNK_COLS * CHUNK_BYTES, map,
                              LISTS_MAPS ? 0 : wm_row_group(LAYOUT, tile.group), tile.row + top, tile.col + left + col);
        }
    } else {
        __syncwarp();
        copy_out(b, tile, top, left, cols, buffer);
    }
    tma_commit_stores(); /* Even if there are none, so that the wait above can count one group a buffer. */
}

/* Stores a warp's 16 rows, of which at least one is valid. */
WM_INLINE void store_sums(const block *b, const wm_gemm_params *p, wm_tile tile, i32 top, float *v, u32 *turn) {
    add_extras(p, tile, top, v);
    if constexpr (SPEC.staging) {
        u32 pairs[SUMS / 2];
        WM_UNROLL
        for (i32 left = 0; left < PIECE_COLS; left += ROUND_COLS) {
            narrow_sums(v, pairs, left);
            store_round(b, tile, top, left, pairs + left / 4, turn);
        }
    } else {
        store_directly(p, tile, top, v);
    }
}
