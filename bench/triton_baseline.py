"""A block-scaled grouped GEMM in Triton, of the kind that engines fall back to. It is only a baseline."""

import triton
import triton.language as tl

# Tile rows, warps and stages. The suite times each and keeps the fastest.
SETTINGS = ((16, 4, 4), (64, 4, 4), (128, 8, 3))
TILE_N, BAND = 128, 8


@triton.jit(do_not_specialize=["m"])
def grouped_gemm(
    a, a_scale, b, b_scale, d, index, m, n, k, a_scale_group, a_scale_block,
    LAYOUT: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    tiles_down, tiles_across = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    top, in_band = tl.program_id(0) // (BAND * tiles_across) * BAND, tl.program_id(0) % (BAND * tiles_across)
    height = tl.minimum(BAND, tiles_down - top)
    row, across = (top + in_band % height) * TILE_M, in_band // height
    stack = tl.program_id(1).to(tl.int64)  # the group, if a has one matrix for each
    group, valid_rows = stack, m
    if LAYOUT == "ids":
        group = tl.load(index + row).to(tl.int64)
    if LAYOUT == "counts":
        valid_rows = tl.load(index + stack)
    if (group < 0) | (row >= valid_rows):
        return

    rows, cols, depth = row + tl.arange(0, TILE_M), across * TILE_N + tl.arange(0, TILE_N), tl.arange(0, 128)
    read_rows, read_cols = tl.minimum(rows, valid_rows - 1), tl.minimum(cols, n - 1)
    a += (stack * m + read_rows[:, None]) * k + depth[None, :]
    b += (group * n + read_cols[None, :]) * k + depth[:, None]
    a_scale += stack * a_scale_group + read_rows
    b_scale += (group * tiles_across + across) * (k // 128)
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(k // 128):
        scale = tl.load(a_scale + step * a_scale_block) * tl.load(b_scale + step)
        sums += tl.dot(tl.load(a + step * 128), tl.load(b + step * 128)) * scale[:, None]
    inside = (rows[:, None] < valid_rows) & (cols[None, :] < n)
    tl.store(d + (stack * m + rows[:, None]) * n + cols[None, :], sums.to(tl.bfloat16), inside)


def calls(problem):
    """One function for each setting. K is a multiple of 128."""
    shape, (a, a_scale), m = problem.shape, problem.a, problem.d.shape[-2]

    def with_setting(tile_m, warps, stages):
        grid = triton.cdiv(m, tile_m) * triton.cdiv(shape.n, TILE_N), shape.groups if shape.layout == "counts" else 1
        sizes = m, shape.n, shape.k, a_scale.stride(0) * (a.dim() == 3), a_scale.stride(-1)
        constants = shape.layout, tile_m, TILE_N, BAND
        return lambda copy: grouped_gemm[grid](
            a,
            a_scale,
            *problem.b[copy],
            problem.d,
            problem.index,
            *sizes,
            *constants,
            num_warps=warps,
            num_stages=stages,
        )

    return {setting: with_setting(*setting) for setting in SETTINGS if setting[0] > 16 or shape.m <= 64}
