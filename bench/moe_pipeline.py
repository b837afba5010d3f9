"""A mixture-of-experts layer from DeepGEMM's two GEMMs and four Triton kernels, which touch only the live rows.

It is leaner than the engines' own: nothing is filled or cleared by a launch of its own, the scales are written as
DeepGEMM wants them, and quantising is fused into the scatter and into the gate.
"""

import torch
import triton
import triton.language as tl

ALIGNMENT = 128


@triton.jit
def _rank(ids, counts, ranks, slots, BLOCK: tl.constexpr):
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + slot, mask=slot < slots, other=0)
    tl.store(ranks + slot, tl.atomic_add(counts + expert, 1, mask=slot < slots, sem="relaxed"), mask=slot < slots)


@triton.jit
def _quantized(values):
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-4) / 448
    return (values * (1 / scale)[:, None]).to(tl.float8e4nv), scale


@triton.jit
def _scale_at(row, blocks, WIDTH: tl.constexpr, pitch):
    """In matrices of `pitch` rows, each column-major."""
    return row // pitch * pitch * (WIDTH // 128) + blocks * pitch + row % pitch


@triton.jit
def _scatter(
    x, ids, ranks, counts, ends, rows, data, scales, pitch,
    H: tl.constexpr, TOP_K: tl.constexpr, G: tl.constexpr, BLOCKS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    token, blocks = tl.program_id(0), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    cols, slots = blocks[:, None] * 128 + tl.arange(0, 128), token * TOP_K + tl.arange(0, TOP_K)
    values, scale = _quantized(tl.load(x + token * H + cols).to(tl.float32))
    experts = tl.load(ids + slots)
    if MASKED:
        starts = experts * pitch
    else:
        sizes = tl.load(counts + tl.arange(0, G))
        padded = tl.cdiv(sizes, 128) * 128
        firsts = tl.cumsum(padded, 0) - padded
        starts = tl.gather(firsts, experts, 0)
        if token + tl.program_id(1) == 0:
            tl.store(ends + tl.arange(0, G), firsts + sizes)
    row = starts + tl.load(ranks + slots)
    if tl.program_id(1) == 0:
        tl.store(rows + slots, row)
    tl.store(data + row.to(tl.int64)[:, None, None] * H + cols[None], values[None])
    tl.store(scales + _scale_at(row[:, None], blocks[None], H, pitch), scale[None])


@triton.jit
def _gate(both, rows, data, scales, pitch, WIDTH: tl.constexpr, SLOTS: tl.constexpr):
    row, block = tl.load(rows + tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)), tl.program_id(1)
    start, cols = row.to(tl.int64)[:, None] * WIDTH, block * 128 + tl.arange(0, 128)
    gate, up = tl.load(both + 2 * start + cols).to(tl.float32), tl.load(both + 2 * start + WIDTH + cols).to(tl.float32)
    values, scale = _quantized(gate * tl.sigmoid(gate) * up)
    tl.store(data + start + cols, values)
    tl.store(scales + _scale_at(row, block, WIDTH, pitch), scale)


@triton.jit
def _combine(y, rows, weights, out, counts, H: tl.constexpr, TOP_K: tl.constexpr, G: tl.constexpr, BLOCK: tl.constexpr):
    token, cols = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + choice).to(tl.int64)
        total += tl.load(weights + token * TOP_K + choice) * tl.load(y + row * H + cols).to(tl.float32)
    tl.store(out + token * H + cols, total)
    if token + tl.program_id(1) == 0:
        tl.store(counts + tl.arange(0, G), 0)


class Pipeline:
    """In the masked layout, or else in the contiguous one with prefix sums."""

    def __init__(self, library, problem, is_masked):
        self.library, self.problem, self.is_masked = library, problem, is_masked
        shape, slots = problem.shape, problem.shape.tokens * problem.shape.top_k
        most_rows = shape.tokens if is_masked else slots + min(slots, shape.experts) * (ALIGNMENT - 1)
        self.pitch = triton.cdiv(most_rows, ALIGNMENT) * ALIGNMENT
        groups = (shape.experts,) * is_masked

        def new(*size, dtype):
            return torch.zeros(size, dtype=dtype, device="cuda")

        self.a, self.h = (
            (
                new(*groups, self.pitch, width, dtype=torch.float8_e4m3fn),
                new(*groups, width // 128, self.pitch, dtype=torch.float32).mT,
            )
            for width in (shape.hidden, shape.inner)
        )
        self.both, self.y = (new(*groups, self.pitch, n, dtype=torch.bfloat16) for n in (2 * shape.inner, shape.hidden))
        self.counts, self.ends, self.ranks, self.rows = (
            new(size, dtype=torch.int32) for size in (shape.experts, shape.experts, slots, slots)
        )
        self.expected_m = triton.cdiv(slots, shape.experts)

    def gemm(self, a, b, d, index):
        if self.is_masked:
            self.library.m_grouped_fp8_gemm_nt_masked(a, b, d, index, self.expected_m)
        else:
            self.library.m_grouped_fp8_gemm_nt_contiguous(
                a, b, d, index, use_psum_layout=True, expected_m_for_psum_layout=self.expected_m
            )

    def __call__(self, copy):
        p, shape = self.problem, self.problem.shape
        ids, slots, index = p.ids[copy], len(self.rows), self.counts if self.is_masked else self.ends
        sizes, grid = (shape.hidden, shape.top_k, shape.experts), (shape.tokens, shape.hidden // 1024)
        _rank[(triton.cdiv(slots, 256),)](ids, self.counts, self.ranks, slots, 256)
        tables = ids, self.ranks, self.counts, self.ends, self.rows
        _scatter[grid](p.x, *tables, *self.a, self.pitch, *sizes, 8, self.is_masked, num_warps=2)
        self.gemm(self.a, p.w1, self.both, index)
        each = 8 if slots < 4096 else 32
        _gate[(slots // each, shape.inner // 128)](self.both, self.rows, *self.h, self.pitch, shape.inner, each)
        self.gemm(self.h, p.w2, self.y, index)
        _combine[grid](self.y, self.rows, p.weights, p.out, self.counts, *sizes, 1024)
        return p.out

    def bare_gemms(self):
        """The two GEMMs alone, on the same routing. They read whatever rows the last whole call left."""
        p = self.problem
        counts = [torch.bincount(ids.flatten(), minlength=p.shape.experts) for ids in p.ids]
        indices = [(n if self.is_masked else (n + -n % ALIGNMENT).cumsum(0) - -n % ALIGNMENT).int() for n in counts]

        def call(copy):
            self.gemm(self.a, p.w1, self.both, indices[copy])
            self.gemm(self.h, p.w2, self.y, indices[copy])

        return call
