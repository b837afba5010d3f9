"""Benchmark calls of the attention logits, and their contenders. The peer is DeepGEMM 2.8."""

import functools
from dataclasses import dataclass

import torch
from contenders import DEEP_GEMM, with_and_without_pdl
from problems import COLD_BYTES, ceil_div, random_fp8, random_scales

import warpmill

PAGE = 64


@dataclass(frozen=True)
class MqaShape:
    """With no sequences, the queries are the causal end of one. Else each has `keys`, give or take 30%."""

    sequences: int
    queries: int
    keys: int
    heads: int = 64
    depth: int = 128
    columns: int = 0  # of paged logits, if more than the longest sequence needs

    def __str__(self):
        sizes = f"{self.queries} x {self.keys}, {self.heads} heads of {self.depth}"
        sizes += f", {self.columns} columns" * bool(self.columns)
        return f"Paged, {self.sequences} of {sizes}" if self.sequences else sizes


SHAPES = [
    MqaShape(0, 256, 32768), MqaShape(0, 2048, 8192), MqaShape(0, 8192, 8192), MqaShape(0, 4096, 65536),
    MqaShape(0, 2048, 8192, 32), MqaShape(0, 2048, 8192, 64, 64), MqaShape(0, 2048, 8192, 32, 32),
    MqaShape(1, 1, 65536), MqaShape(32, 1, 2048), MqaShape(64, 2, 8192), MqaShape(256, 1, 8192),
    MqaShape(256, 2, 8192, 32), MqaShape(4096, 1, 2048),
    MqaShape(1, 1, 65536, columns=163840), MqaShape(64, 2, 8192, columns=163840),
]  # fmt: skip


def _plain(shape, q, weights):
    keys = random_fp8(shape.keys, shape.depth), random_scales(shape.keys)
    ends = torch.arange(shape.keys - shape.queries, shape.keys, dtype=torch.int32, device="cuda") + 1
    starts = torch.zeros_like(ends)
    return lambda library, _: library.fp8_fp4_mqa_logits((q, None), keys, weights, starts, ends, shape.keys), ends, 1


def _paged(shape, q, weights):
    lengths = (shape.keys * (0.7 + 0.6 * torch.rand(shape.sequences, 1, device="cuda"))).int()
    ends = lengths + torch.arange(shape.queries, dtype=torch.int32, device="cuda")
    longest = ceil_div(int(ends.max()), PAGE)
    copies = ceil_div(COLD_BYTES, shape.sequences * shape.keys * shape.depth)
    pages = copies * shape.sequences * longest
    parts = random_fp8(pages, PAGE * shape.depth), random_scales(pages, PAGE)
    cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(pages, PAGE, 1, -1)
    tables = torch.randperm(pages, dtype=torch.int32, device="cuda").view(copies, shape.sequences, longest)
    q = q.view(shape.sequences, shape.queries, shape.heads, shape.depth)
    # An engine makes this once for all of its layers, so it is not timed.
    schedule = functools.cache(lambda library: library.get_paged_mqa_logits_metadata(ends, PAGE, library.get_num_sms()))

    def call(library, copy):
        arguments = (q, None), cache, weights, ends, tables[copy], schedule(library), shape.columns or longest * PAGE
        return library.fp8_fp4_paged_mqa_logits(*arguments)

    return call, ends, copies


def contenders(shape):
    """The calls, and how many copies of the keys they go round."""
    torch.manual_seed(0)
    rows = max(1, shape.sequences) * shape.queries
    operands = random_fp8(rows, shape.heads, shape.depth), torch.randn(rows, shape.heads, device="cuda")
    call, ends, copies = (_paged if shape.sequences else _plain)(shape, *operands)
    calls = {"Warpmill": functools.partial(call, warpmill.deep_gemm)}
    if DEEP_GEMM:
        ours, theirs = call(warpmill.deep_gemm, 0), call(DEEP_GEMM, 0)
        valid = torch.arange(ours.shape[1], device="cuda") < ends.view(-1, 1)
        if not (ours - theirs).where(valid, 0).abs().max() <= 1e-4 * ours.where(valid, 0).abs().max():
            raise RuntimeError(f"DeepGEMM disagrees with Warpmill on {shape}")
        calls |= with_and_without_pdl("DeepGEMM", functools.partial(call, DEEP_GEMM))
    return calls, copies
