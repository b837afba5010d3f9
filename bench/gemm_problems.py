"""Benchmark problems of every operation but the FP8 GEMM. They are used like those of problems.py."""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from problems import COLD_BYTES, ceil_div, spread_about

import warpmill

TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "int8": torch.int8,
    "e4m3": torch.float8_e4m3fn,
}
RESULTS = {"int8": torch.int32, "e4m3": torch.bfloat16}


@dataclass(frozen=True)
class GemmShape:
    """`groups` is a batch, segments of about `m` rows, groups of about `k`, or the prenorm GEMM's splits."""

    op: str  # "gemm", "segment", "grouped", "k_grouped" or "prenorm"
    m: int
    n: int
    k: int
    groups: int = 1
    spread: float = 0.0
    order: str = "nt"  # t if a [M, K], and then if b [K, N], is column-major
    dtype: str = "bf16"

    @property
    def sizes(self):
        return spread_about(self.k if self.op == "k_grouped" else self.m, self.spread, self.groups)

    @property
    def result_rows(self):
        return self.groups * self.m if self.op == "k_grouped" else sum(self.sizes)

    @property
    def flop(self):
        return (
            2
            * self.n
            * (
                self.m * self.k
                if self.op == "prenorm"
                else sum(self.sizes) * (self.m if self.op == "k_grouped" else self.k)
            )
        )

    @property
    def least_bytes(self):
        if self.op == "prenorm":
            return 2 * self.m * self.k + 4 * self.n * (self.k + self.m)
        shapes = [(self.m, size) if self.op == "k_grouped" else (size, self.k) for size in self.sizes if size]
        size = TYPES[self.dtype].itemsize
        return sum(size * (m + self.n) * k + max(2, size) * m * self.n for m, k in shapes)

    def __str__(self):
        kind = f" {self.dtype} {self.order}" * ((self.dtype, self.order) != ("bf16", "nt"))
        return f"{self.groups}g " * (self.groups > 1) + f"{self.m}x{self.n}x{self.k}{kind}"


@functools.cache
def _noise(dtype):
    return (torch.randn(2**26 + 4096, device="cuda") * (1 if dtype.is_floating_point else 20)).to(dtype)


def random_matrices(dtype, *shape, column_major=False):
    if column_major:
        return random_matrices(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    count, noise = math.prod(shape), _noise(dtype).view(torch.uint8)
    size = count * dtype.itemsize
    return noise[:size].repeat(ceil_div(size, len(noise)))[:size].view(dtype).view(shape)


class GemmProblem:
    def __init__(self, shape):
        self.shape, self.arguments = shape, {"tf32": True} if shape.dtype == "tf32" else {}
        self.edges = list(itertools.accumulate(shape.sizes, initial=0))
        self.offsets = torch.tensor(self.edges, dtype=torch.int32, device="cuda")
        if shape.op == "prenorm":
            self._build_prenorm()
        else:
            self._build_gemm()

    def _build_prenorm(self):
        m, n, k, splits = self.shape.m, self.shape.n, self.shape.k, (self.shape.groups,) * (self.shape.groups > 1)
        self.copies = min(256, ceil_div(COLD_BYTES, (2 * m + 4 * n) * k))
        a, b = random_matrices(torch.bfloat16, self.copies, m, k), random_matrices(torch.float32, self.copies, n, k)
        self.function, self.inputs = warpmill.prenorm_gemm, list(zip(a, b, strict=True))
        self.d, self.squares = b.new_empty(*splits, m, n), b.new_empty(*splits, m)
        self.arguments = {"out": (self.d, self.squares), "num_splits": splits[0] if splits else None}

    def _build_gemm(self):
        s, dtype, total = self.shape, TYPES[self.shape.dtype], self.edges[-1]
        batch = (s.groups,) * (s.groups > 1)
        a_shape, b_shape, d_shape = {
            "gemm": ((*batch, s.m, s.k), (*batch, s.k, s.n), (*batch, s.m, s.n)),
            "k_grouped": ((s.m, total), (total, s.n), (s.groups, s.m, s.n)),
        }.get(s.op, ((total, s.k), (s.groups, s.k, s.n), (total, s.n)))
        self.copies = min(256, ceil_div(COLD_BYTES, math.prod(b_shape) * dtype.itemsize))
        self.a = random_matrices(dtype, *a_shape, column_major=s.order[0] == "t")
        self.b = random_matrices(dtype, self.copies, *b_shape, column_major=s.order[1] == "t")
        self.d = torch.empty(d_shape, dtype=RESULTS.get(s.dtype, dtype), device="cuda")
        self.function = getattr(warpmill, "gemm" if s.op == "gemm" else f"{s.op}_gemm")
        if s.op == "grouped":
            self.inputs = [(self.a.split(s.sizes), b.unbind()) for b in self.b]
        else:
            self.inputs = [(self.a, b, *[self.offsets] * (s.op != "gemm")) for b in self.b]
        self.arguments["out"] = self.d.split(s.sizes) if s.op == "grouped" else self.d

    def warpmill(self, **options):
        def call(copy):
            self.function(*self.inputs[copy], **self.arguments, **options)
            return self.d

        return call

    def plans(self, **options):
        return warpmill.plans(self.function, *self.inputs[0], **self.arguments, **options)

    def compile(self, plan):
        return warpmill.precompile(self.function, *self.inputs[0], plan=plan, **self.arguments)
