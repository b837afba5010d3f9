"""Builds calls of `mqa_logits`, with an FP64 reference. With `exact` data the bits must match."""

from dataclasses import dataclass

import torch
from oracle import BF16, E4M3, FP16, FP32, TENSOR_CORE_ERROR, assert_right, bits, guarded, relaid

import warpmill


@dataclass(frozen=True)
class Case:
    queries: int = 23  # of each sequence
    keys: int = 700
    heads: int = 64
    depth: int = 128
    sequences: int = 0  # 0 for no pages
    page: int = 64
    fill: bool = True
    compress: bool = False
    out_type: torch.dtype = FP32
    weights_type: torch.dtype = FP32
    index_type: torch.dtype = torch.int32
    out_form: str = "aligned"


class Logits:
    def __init__(self, case, device, exact, seed=0):
        self.case, self.device, self.exact = case, device, exact
        random = torch.Generator().manual_seed(seed)

        def draw(*shape):
            return torch.randint(-2, 3, shape, generator=random) if exact else torch.randn(shape, generator=random)

        sequences = max(1, case.sequences)
        rows, keys = sequences * case.queries, -(-case.keys // case.page) * case.page if case.sequences else case.keys
        self.q, self.data = draw(rows, case.heads, case.depth).to(E4M3), draw(sequences, keys, case.depth).to(E4M3)
        self.scale, self.weights = draw(sequences, keys).float().exp2(), draw(rows, case.heads).to(case.weights_type)
        self.starts, self.ends = torch.randint(-9, case.keys + 9, (2, rows), generator=random).sort(0).values
        if case.sequences:
            self.starts, self.ends = self.starts * 0, self.ends.clamp(max=case.keys)
        self.ends[2::7] = self.starts[2::7] - 1
        data, scale, index = self.data[0], self.scale[0], {"starts": self.starts}
        if case.sequences:
            order = torch.randperm(sequences * keys // case.page, generator=random)
            data = bits(self.data).view(-1, case.page, case.depth)[order].view(E4M3)
            scale, index = self.scale.view(-1, case.page)[order], {"pages": order.argsort().view(sequences, -1)}
        self.keys = relaid(data.to(device), "padded"), relaid(scale.to(device), "stepped")
        self.arguments = {name: t.to(device, case.index_type) for name, t in (index | {"ends": self.ends}).items()}
        self.arguments |= {"fill": case.fill, "compress": case.compress}

    def reference(self):
        """The logits, their bounds, and which columns are in range."""
        case = self.case
        q = self.q.double().view(len(self.data), case.queries, case.heads, case.depth)
        weights, data = self.weights.double().view(q.shape[:3]), self.data.double()

        def total(products, factors):
            sums = torch.einsum("bmhn,bmh->bmn", products, factors) * self.scale[:, None]
            return sums.flatten(0, 1)[:, : case.keys]

        logits = total(torch.einsum("bmhd,bnd->bmhn", q, data).relu(), weights)
        bounds = total(torch.einsum("bmhd,bnd->bmhn", q.abs(), data.abs()), weights.abs()) * TENSOR_CORE_ERROR / 4
        starts = self.starts.clamp(0, case.keys)[:, None]
        keys = torch.arange(case.keys) + starts * case.compress
        within = (keys >= starts) & (keys < self.ends.clamp(max=case.keys)[:, None])
        return *(t.gather(1, keys.clamp(max=case.keys - 1)) for t in (logits, bounds)), within

    def call(self, function=warpmill.mqa_logits, *first, **options):
        q, weights = self.q.to(self.device), relaid(self.weights.to(self.device), "stepped")
        return function(*first, q, self.keys, weights, **self.arguments | options)

    def check(self, out, band):
        expected, bounds, within = self.reference()
        got, written = out.cpu(), within | self.case.fill
        is_right = got == expected.where(within, -torch.inf).to(out.dtype)
        if not self.exact:
            is_right |= within & ((got - expected).abs() <= bounds + torch.finfo(out.dtype).eps * expected.abs())
        assert_right(~is_right[written], band, out, written, self.case)

    def run(self, **options):
        band, out = guarded((len(self.q), self.case.keys), self.case.out_type, self.device, self.case.out_form)
        self.call(out=out, **options)
        self.check(out, band)


CASES = {
    "plain": Case(),
    "heads_32": Case(heads=32, depth=64, out_type=BF16, out_form="misaligned"),
    "heads_5": Case(heads=5, depth=16, fill=False, weights_type=BF16, index_type=torch.int64),
    "heads_100": Case(queries=7, heads=100, depth=96, out_type=FP16),
    "compressed": Case(compress=True, fill=False, depth=32),
    "compressed_and_filled": Case(compress=True, out_form="misaligned"),
    "many_teams": Case(queries=6000, keys=140, heads=16, depth=16),
    "paged_7000_teams": Case(1, keys=16, heads=16, depth=16, sequences=7000, page=16),
    "one_key": Case(keys=1),
    "no_keys": Case(keys=0),
    "no_queries": Case(queries=0),
    "paged": Case(1, sequences=19, fill=False),
    "paged_pairs": Case(2, sequences=5, heads=32, out_type=BF16, index_type=torch.int64),
    "paged_fours": Case(4, sequences=3, page=16),
    "paged_sevens": Case(7, sequences=3, page=48, depth=64),
    **{f"paged_{count}_teams": Case(1, keys=200, sequences=count, heads=16, depth=32) for count in (32, 33, 250)},
    "paged_long": Case(1, keys=9000, sequences=1, page=256, heads=32),
}
