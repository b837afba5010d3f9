"""Packing 4-bit weights, undoing that, and the values that each code and scale then have."""

import copy
import io

import pytest
import torch
from four_bit import FOUR_BIT, decoded, drawn
from oracle import BF16, E4M3, FP16, FP32, same_bits

import warpmill
from warpmill import Unpacked


def random_bits(like, random):
    return (
        torch.randint(
            256, (*like.shape[:-1], like.shape[-1] * like.element_size()), generator=random, dtype=torch.uint8
        )
        .view(like.dtype)
        .to(like.device)
    )


def assert_same(w, other):
    for mine, theirs in zip(w, other, strict=True):
        assert (
            mine.shape == theirs.shape and same_bits(mine.cpu(), theirs.cpu())
            if torch.is_tensor(mine)
            else mine == theirs
        )


@pytest.mark.parametrize("name", FOUR_BIT)
@pytest.mark.parametrize("shape", [(1, 2), (8, 128), (3, 21, 2880), (2, 2, 70, 350)], ids=str)
def test_any_bits_come_back(device, name, shape):
    random = torch.Generator().manual_seed(shape[-1])
    w = Unpacked(
        *(random_bits(t, random) if torch.is_tensor(t) else t for t in drawn(random, name, *shape, device=device))
    )
    packed = w.pack()
    assert packed.shape == shape
    assert_same(packed.unpack(), w)
    assert_same(packed.to("cpu").unpack(), w)


@pytest.mark.parametrize("name", FOUR_BIT)
def test_the_bytes_follow_from_the_weights_alone(device, name):
    w = drawn(torch.Generator().manual_seed(0), name, 2, 13, 224)
    transposed = Unpacked(*(t.to(device).mT.contiguous().mT if torch.is_tensor(t) else t for t in w))
    torch.full((1 << 16,), 255, dtype=torch.uint8, device=device)  # for the allocator to hand out next
    assert torch.equal(transposed.pack().data.cpu(), w.pack().data)


def test_little_is_added():
    w = drawn(torch.Generator().manual_seed(0), "mxfp4", 64, 2880)
    assert w.pack().data.numel() < 1.03 * (w.codes.numel() + w.scales.numel())


def assert_decodes(w, kind, device):
    """A row with a weight that is not finite in FP32 may only give results that are not finite."""
    expected = decoded(w, kind).float()
    k = expected.shape[-1]
    got = warpmill.linear(torch.eye(k, dtype=kind, device=device), w.pack().to(device), out_dtype=FP32).cpu().T
    is_finite = expected.isfinite().all(1)
    assert is_finite.any()
    wrong = (got != expected).any(1) & is_finite
    assert not wrong.any(), (wrong.sum(), w.scales[wrong][:4], got[wrong][0], expected[wrong][0])
    assert not got[~expected.isfinite()].isfinite().any()


def every_code(rows, k):
    codes = (torch.arange(k) + torch.arange(k) // 16 + torch.arange(rows)[:, None]) % 16
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)


@pytest.mark.parametrize("kind", [BF16, FP16], ids=str)
@pytest.mark.parametrize("form", ["mxfp4", "nvfp4"])
def test_every_pair_of_scales_of_fp4(device, form, kind):
    scales = torch.cartesian_prod(torch.arange(256), torch.arange(256)).to(torch.uint8)
    codes = every_code(len(scales), 64 if form == "mxfp4" else 32)
    if form == "mxfp4":
        codes[::3, :16] = 0x80  # A group of zeros may have any scale.
        assert_decodes(Unpacked(codes, scales, form), kind, device)
    else:
        sizes = torch.tensor([1, -0.3, 0, 1e-30, 3e35, 7.7, 1e-3]).repeat(len(scales))[: len(scales)]
        assert_decodes(Unpacked(codes, scales.view(E4M3), form, global_scale=sizes), kind, device)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("scale_type", "kind"), [(BF16, BF16), (FP16, FP16), (FP16, BF16), (BF16, FP16), (FP32, BF16)], ids=str
)
def test_every_scale_of_int4(device, scale_type, kind, has_zeros):
    """Beside itself, or beside another at random."""
    random = torch.Generator().manual_seed(0)
    own = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(BF16 if scale_type == BF16 else FP16).to(scale_type)
    own = own * 1.2345 if scale_type == FP32 else own
    scales = torch.stack(
        [own, own.where(torch.arange(len(own)) % 3 > 0, own[torch.randperm(len(own), generator=random)])], 1
    )
    zeros = (torch.rand(scales.shape, generator=random) ** 6 * 256).to(torch.uint8) if has_zeros else None
    assert_decodes(Unpacked(every_code(len(own), 64), scales, "int4", zeros), kind, device)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 1), (3, 1, 1), (3, 8), (3, 8, 1)], ids=str)
def test_each_shape_of_global_scale(shape):
    random = torch.Generator().manual_seed(0)
    w = drawn(random, "nvfp4", 3, 8, 32)._replace(global_scale=torch.rand(shape, generator=random))
    packed = w.pack()
    assert torch.equal(warpmill.linear(torch.eye(32, dtype=BF16), packed[1], out_dtype=FP32).T, decoded(w)[1].float())
    assert torch.equal(packed.unpack().global_scale, w.global_scale if shape[:1] == (3,) else w.global_scale.expand(3))


def test_what_is_stored_is_the_checkpoints_form():
    w = drawn(torch.Generator().manual_seed(0), "int4_64_zeros", 2, 16, 128)
    torch.save(w.pack(), file := io.BytesIO())
    assert w.codes.numpy().tobytes() in file.getvalue()
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False).unpack(), w)
    assert_same(copy.deepcopy(w.pack()).to(BF16).unpack(), w)


MX, INT = (drawn(torch.Generator().manual_seed(0), name, 2, 8, 192) for name in ("mxfp4", "int4_32"))


@pytest.mark.parametrize(
    ("w", "words"),
    [
        (MX._replace(format="fp4"), "format is 'fp4': it must be one of 'mxfp4'"),
        (MX._replace(codes=MX.codes.int()), "codes has type INT32: it must be UINT8"),
        (MX._replace(codes=MX.codes[0, 0]), r"it must be \[..., N, K / 2\]"),
        (MX._replace(scales=MX.scales[..., :3]), r"scales has shape \[2, 8, 3\]: .* \[2, 8, 6\]"),
        (MX._replace(scales=MX.scales[0]), "it must have the matrices of codes"),
        (MX._replace(scales=INT.scales), "scales has type BF16: it must be UINT8"),
        (MX._replace(zeros=MX.scales), "zeros .* must be left out"),
        (MX._replace(global_scale=2.0), "global_scale .* must be left out"),
        (MX._replace(group=16), "this format's is 32"),
        (MX._replace(format="nvfp4", global_scale=torch.ones(8)), "for each matrix, or"),
        (INT._replace(zeros=MX.scales[..., :1]), "one for each scale"),
        (INT._replace(scales=INT.scales[..., :2]), "does not tell"),
        (INT._replace(scales=INT.scales[..., :4]), "does not tell"),
        (INT._replace(scales=INT.scales[..., :4], group=48), "a multiple of 32, or K"),
        (INT._replace(group=0), "must be positive"),
    ],
)
def test_bad_input(w, words):
    with pytest.raises(ValueError, match=words):
        w.pack()
