"""Builds FP8 GEMM problems and judges results by an FP64 reference that shares no code with the library.

There are two oracles. With `exact` data (small integers, power-of-two scales) every sum is exact, so the bits must
match. With general data, each element has its own error bound. Padding holds NaN and random bits, and the output
lies inside a guard band that must not change.
"""

from dataclasses import dataclass

import torch

import warpmill

E4M3, E5M2, BF16, FP16, FP32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32
LAYOUTS = ("dense", "ids", "offsets", "counts")
GUARD = 16

# Hopper adds FP8 products with about 13 bits. This is the error allowed, relative to the sum of their magnitudes.
TENSOR_CORE_ERROR = 2**-9
FP32_ERROR = 2**-18


def ceil_div(a, b):
    return -(-a // b)


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def relaid(tensor, form):
    """The same values in other strides, with all-ones bits (NaN) in the gaps."""
    if form == "plain":
        return tensor.contiguous()
    if form in ("transposed", "column_major"):
        return relaid(tensor.mT, "padded" if form == "column_major" else "plain").mT
    *lead, cols = tensor.shape
    unit = 16 // tensor.element_size()
    pitch, start, step = {
        "padded": (ceil_div(cols, unit) * unit + unit, 0, 1),
        "misaligned": (cols + 3, 1, 1),
        "stepped": (2 * cols + 2, 0, 2),
    }[form]
    store = torch.empty(*lead, pitch, dtype=tensor.dtype, device=tensor.device)
    bits(store).fill_(-1)
    view = store[..., start : start + cols * step : step]
    bits(view).copy_(bits(tensor))
    return view


def pack(scale):
    """UE8M0, four to a word."""
    exponents = torch.nn.functional.pad(bits(scale) >> 23 & 0xFF, (0, -scale.shape[-1] % 4), value=255)
    words = exponents.reshape(*scale.shape[:-1], exponents.shape[-1] // 4, 4).long()
    return (words << torch.arange(0, 32, 8, device=scale.device)).sum(-1).int()


def dequantize(data, scale, block_rows=1):
    rows, cols = data.shape[-2:]
    return (
        data.float().double()
        * scale.double().repeat_interleave(block_rows, -2).repeat_interleave(128, -1)[..., :rows, :cols]
    )


def lay_out_rows(layout, rows, random, capacity=0, ids=None):
    """Each row's group or -1, and the layout's index argument."""
    counts = torch.tensor(rows, dtype=torch.long)
    groups, pad = torch.arange(len(counts)), torch.nn.functional.pad
    if layout == "dense":
        return torch.zeros(rows[0], dtype=torch.long), None
    if layout == "counts":
        return torch.where(torch.arange(capacity or max(rows)) < counts[:, None], groups[:, None], -1), counts
    if layout == "offsets":
        return pad(groups.repeat_interleave(counts), (3, 2), value=-1), 3 + pad(counts.cumsum(0), (1, 0))
    if layout == "lengths":
        return pad(groups.repeat_interleave(counts), (0, 2), value=-1), counts
    blocks = []
    for group in torch.randperm(len(counts), generator=random).tolist():
        blocks += [-1] * (-len(blocks) % 128) + [group] * rows[group]
    index = torch.tensor(blocks if ids is None else ids, dtype=torch.long)
    return index, index


def guarded(shape, dtype, device, form="aligned"):
    """A guard band of all-ones bits, and an output inside it."""
    *lead, m, n = shape
    pitch = ceil_div(n, 8) * 8 + 2 * GUARD + (form == "odd_pitch")
    whole = (*lead, pitch, m + 2 * GUARD) if form == "transposed" else (*lead, m + 2 * GUARD, pitch)
    band = torch.empty(whole, dtype=dtype, device=device)
    bits(band).fill_(-1)
    left = GUARD + (form == "misaligned")
    return band, (band.mT if form == "transposed" else band)[..., GUARD : GUARD + m, left : left + n]


def assert_right(wrong, band, out, valid, label):
    """`wrong` marks elements of the `valid` rows of `out`. It resets those rows, to compare the rest of the band."""
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} are wrong, first at {wrong.nonzero()[0].tolist()}: {label}"
    )
    bits(out)[valid] = -1
    assert (bits(band) == -1).all(), f"something outside the valid rows was written: {label}"


def take_zeros(out, rows):
    """Checks that the library has written zeros in those rows, and then makes them look unwritten."""
    assert rows.any()
    assert not bits(out)[rows].any()
    bits(out)[rows] = -1


def take_nans(part):
    """Checks that the library has written NaN there, and then makes it look unwritten."""
    assert part.numel()
    assert (part.isnan() & (bits(part) != -1)).all()
    bits(part).fill_(-1)


@dataclass(frozen=True)
class Case:
    """`rows` has each group's valid rows."""

    layout: str
    rows: tuple
    n: int
    k: int
    capacity: int = 0  # for "counts"; 0 for the largest count
    expected_m: int | None = None
    ids: tuple | None = None  # for "ids", in place of 128-row blocks in a shuffled order
    a_type: torch.dtype = E4M3
    b_type: torch.dtype = E4M3
    d_type: torch.dtype = BF16
    c_type: torch.dtype | None = None
    c_is_d: bool = False
    bias_type: torch.dtype | None = None
    index_type: torch.dtype = torch.int32
    b_scale_rows: int = 128
    packed: str = ""  # the operands whose scales are UE8M0
    scale_type: torch.dtype = FP32  # of the others
    a_form: str = "padded"
    b_form: str = "padded"
    d_form: str = "aligned"
    scale_form: str = "column_major"


class Problem:
    def __init__(self, case, device, exact, seed=0):
        self.case, self.device, self.exact = case, device, exact
        self.random = torch.Generator().manual_seed(seed)
        self.arguments = {"expected_m": case.expected_m}
        row_groups, index = lay_out_rows(case.layout, case.rows, self.random, case.capacity, case.ids)
        self.row_groups = row_groups.to(device)
        if index is not None:
            self.arguments[case.layout] = index.to(device, case.index_type, copy=True)
        lead = () if case.layout == "dense" else (len(case.rows),)
        a, a_scale = self._operand(self.row_groups.shape, case.a_type, 1, "a")
        b, b_scale = self._operand((*lead, case.n), case.b_type, case.b_scale_rows, "b")
        self.c = self._extra((*self.row_groups.shape, case.n), case.c_type)
        bias = self._extra((*lead, case.n), case.bias_type)
        self._compute_reference(dequantize(a, a_scale), dequantize(b, b_scale, case.b_scale_rows), bias)

        padding = self.row_groups < 0
        bits(a)[padding] = torch.randint(-128, 128, a.shape, generator=self.random, dtype=torch.int8).to(device)[
            padding
        ]
        a_scale[padding] = float("nan")
        self.a = relaid(a, case.a_form), relaid(pack(a_scale) if "a" in case.packed else a_scale, case.scale_form)
        self.b = relaid(b, case.b_form), relaid(pack(b_scale) if "b" in case.packed else b_scale, case.scale_form)
        self.arguments.update(bias=bias, c=self.c)

    def _integers(self, low, high, shape):
        return torch.randint(low, high + 1, shape, generator=self.random).float()

    def _operand(self, lead, dtype, block_rows, name):
        shape = (*lead, self.case.k)
        scale_shape = (*lead[:-1], ceil_div(lead[-1], block_rows), ceil_div(self.case.k, 128))
        scale = 2 ** self._integers(-2, 2, scale_shape)
        if self.exact:
            data = self._integers(-3, 3, shape)
        else:
            data = (torch.randn(shape, generator=self.random) * 120).clamp(-448, 448)
            scale *= 2**-8 if name in self.case.packed else (1 + torch.rand(scale_shape, generator=self.random)) / 300
        scale_type = FP32 if name in self.case.packed else self.case.scale_type
        return data.to(dtype).to(self.device), scale.to(self.device, scale_type)

    def _extra(self, shape, dtype):
        return dtype and (self._integers(-60, 60, shape) / (1 if self.exact else 7)).to(self.device, dtype)

    def _compute_reference(self, a, b, bias):
        self.reference = a.new_zeros(*self.row_groups.shape, self.case.n)
        self.magnitude = torch.zeros_like(self.reference)
        for group, weights in enumerate([b] if b.dim() == 2 else b):
            rows = self.row_groups == group
            added = a.new_zeros(()) if bias is None else (bias if bias.dim() == 1 else bias[group]).double()
            self.reference[rows] = a[rows] @ weights.T + added
            self.magnitude[rows] = a[rows].abs() @ weights.abs().T + added.abs() * FP32_ERROR / TENSOR_CORE_ERROR
        if self.c is not None:
            self.reference += self.c.double()

    def new_output(self):
        return guarded(self.reference.shape, self.case.d_type, self.device, self.case.d_form)

    def plans(self, **arguments):
        """The names of all candidate plans, for Hopper if the tensors are on the CPU."""
        arch = "sm_90a" if self.device == "cpu" else None
        found = warpmill.plans(
            warpmill.fp8_gemm, self.a, self.b, arch=arch, out=self.new_output()[1], **self.arguments, **arguments
        )
        return [plan.name for plan in found]

    def compile(self, plan, arch="sm_90a"):
        out = self.new_output()[1]
        return warpmill.precompile(warpmill.fp8_gemm, self.a, self.b, arch=arch, plan=plan, out=out, **self.arguments)

    def run(self, **arguments):
        """Runs the problem, checks the result, and returns its valid rows."""
        band, out = self.new_output()
        arguments = {**self.arguments, **arguments}
        if self.case.c_is_d:
            out[self.row_groups >= 0] = self.c[self.row_groups >= 0]
            arguments["c"] = out
        assert warpmill.fp8_gemm(self.a, self.b, out=out, **arguments) is out
        return self.check(band, out, f"{self.case}, exact={self.exact}, plan {arguments.get('plan')}")

    def check(self, band, out, label=""):
        valid = self.row_groups >= 0
        result, reference = out[valid], self.reference[valid]
        if self.exact:
            wrong = result != reference.to(out.dtype)
        else:
            summing = TENSOR_CORE_ERROR if self.device == "cuda" else FP32_ERROR
            rounding = torch.finfo(out.dtype).eps * (
                reference.abs() + torch.finfo(out.dtype).tiny + (out.dtype == FP32) * 16
            )
            wrong = ~((result.double() - reference).abs() <= summing * self.magnitude[valid] + rounding)
        assert_right(wrong, band, out, valid, label)
        return result


def zeros(*shape, dtype=FP32):
    """For a table of bad arguments: makes one on the device of a call."""
    return lambda call: torch.zeros(shape, device=call["out"].device).to(dtype)
