"""4-bit weights as checkpoints have them, and a decoder that shares no code with the library."""

import torch
from oracle import BF16, E4M3, FP16, FP32, ceil_div

from warpmill import Unpacked

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
# The format; the group, or 0 for whole rows; the scales' type; and whether there are zero points.
FOUR_BIT = {
    "mxfp4": ("mxfp4", 32, torch.uint8, False),
    "nvfp4": ("nvfp4", 16, E4M3, False),
    "int4_32": ("int4", 32, BF16, False),
    "int4_32_zeros_fp16": ("int4", 32, FP16, True),
    "int4_64_zeros": ("int4", 64, BF16, True),
    "int4_96_fp32": ("int4", 96, FP32, False),
    "int4_128_zeros_fp16": ("int4", 128, FP16, True),
    "int4_rows_fp16": ("int4", 0, FP16, False),
}


def decoded(w, activations=BF16):
    """In FP64, on the CPU."""
    codes = torch.stack([w.codes.cpu() & 15, w.codes.cpu() >> 4], -1).flatten(-2).long()
    group = torch.arange(codes.shape[-1]) // (w.group or max(1, codes.shape[-1] // max(1, w.scales.shape[-1])))
    if w.format == "mxfp4":
        exponents = w.scales.cpu().view(torch.uint8).double()
        return E2M1[codes] * (exponents - 127).exp2().where(exponents < 255, torch.nan)[..., group]
    scales = w.scales.cpu().double()[..., group]
    if w.format == "int4":
        return (
            ((codes - (8 if w.zeros is None else w.zeros.cpu().long()[..., group])) * scales)
            .float()
            .to(activations)
            .double()
        )
    global_scale = torch.ones(()) if w.global_scale is None else w.global_scale.cpu()
    return (
        E2M1[codes]
        * scales
        * global_scale.double().reshape(*global_scale.shape, *[1] * (codes.dim() - global_scale.dim()))
    )


def drawn(random, name, *shape, size=1.0, exact=True, device="cpu"):
    """Weights of up to about 16 times `size`. If they are `exact`, each scale is a power of two."""
    form, group, kind, has_zeros = FOUR_BIT[name]
    *rows, k = shape
    columns = (*rows, ceil_div(k, group or max(1, k)))
    steps = torch.randint(-1, 2, columns, generator=random)
    scales = (
        steps.exp2()
        * (1 if exact else 1 - torch.rand(columns, generator=random) / 2)
        * (1 if form == "nvfp4" else size)
    )
    return Unpacked(
        torch.randint(256, (*rows, k // 2), generator=random, dtype=torch.uint8).to(device),
        (scales.log2().ceil() + 127 if form == "mxfp4" else scales).to(kind).to(device),
        form,
        torch.randint(16, columns, generator=random, dtype=torch.uint8).to(device) if has_zeros else None,
        (size * torch.randint(1, 3, rows, generator=random) / 2).to(device) if form == "nvfp4" else None,
        group if group and k % group else None,
    )
