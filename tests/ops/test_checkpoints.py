"""The readers' inverses and refusals, and joining and cutting. tests/peers has the layouts' own decoders."""

from functools import partial

import pytest
import torch
from four_bit import FOUR_BIT, decoded, drawn
from oracle import FP32

import warpmill
from warpmill import checkpoints as c

# The reader, its inverse, and the weights that the layout holds.
LAYOUTS = {
    "gpt_oss": (c.from_gpt_oss, c.to_gpt_oss, "mxfp4"),
    "deepseek_v4": (c.from_deepseek_v4, c.to_deepseek_v4, "mxfp4"),
    "modelopt": (c.from_modelopt, c.to_modelopt, "nvfp4"),
    "compressed_mxfp4": (c.from_compressed_tensors, c.to_compressed_tensors, "mxfp4"),
    "compressed_rows": (c.from_compressed_tensors, c.to_compressed_tensors, "int4_rows_fp16"),
    "compressed_zeros": (partial(c.from_compressed_tensors, group_size=64), c.to_compressed_tensors, "int4_64_zeros"),
    "awq": (partial(c.from_awq, group_size=128), c.to_awq, "int4_128_zeros_fp16"),
    "gptq_symmetric": (c.from_gptq, c.to_gptq, "int4_32"),
    "gptq_v2": (partial(c.from_gptq, version=2), partial(c.to_gptq, version=2), "int4_32_zeros_fp16"),
}


def some(name, *shape, device="cpu", seed=0):
    w = drawn(torch.Generator().manual_seed(seed), name, *shape, exact=False, device=device)
    return w._replace(global_scale=w.global_scale[..., 0] + seed + 0.1) if w.format == "nvfp4" else w


def values(w):
    """As the library sees them."""
    eye = torch.eye(2 * w.codes.shape[-1], dtype=torch.bfloat16, device=w.codes.device)
    return warpmill.linear(eye, w.pack(), out_dtype=FP32).mT


def bits(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for name, t in tensors.items()}


@pytest.mark.parametrize("shape", [(13, 204), (3, 16, 256), (1, 1, 32)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_there_and_back(device, layout, shape):
    read, write, name = LAYOUTS[layout]
    w = some(name, *shape[:-1], shape[-1] // 32 * 32 if layout == "gpt_oss" else shape[-1], device=device)
    tensors = write(w)
    back = read(**tensors)
    assert torch.equal(decoded(back), decoded(w))
    assert (back.zeros is None) == (w.zeros is None)
    assert bits(write(back.pack().unpack())) == bits(tensors)


def test_a_global_scale_that_divides_comes_back():
    w, divisors = some("nvfp4", 64, 8, 32), 1 + torch.rand(64, 1, generator=torch.Generator().manual_seed(0))
    assert not torch.equal(1 / (1 / divisors), divisors)
    back = c.from_compressed_tensors(w.codes, w.scales, weight_global_scale=divisors).pack().unpack()
    assert torch.equal(c.to_compressed_tensors(back, weight_global_scale=divisors)["weight_global_scale"], divisors)
    with pytest.raises(ValueError, match="not the one"):
        c.to_compressed_tensors(back, weight_global_scale=2 * divisors)


@pytest.mark.parametrize("name", FOUR_BIT)
def test_joined_stacked_and_cut(device, name):
    parts = [some(name, 5, 332, device=device, seed=seed) for seed in range(4)]
    parts[1] = parts[1]._replace(zeros=None)
    whole, wanted = c.stack([c.join(*parts[:2]), c.join(*parts[2:])]), torch.cat([*map(decoded, parts)]).view(2, 10, -1)
    assert torch.equal(decoded(whole), wanted)
    for dim, start, length in (0, 1, 1), (-2, 5, 5), (-1, 0, 166), (-1, 96, 236), (-1, 256, 76), (2, 34, 4):
        assert torch.equal(decoded(c.narrow(whole, dim, start, length)), wanted.narrow(dim, start, length))
    for start, length in (96, 236), (160, 128), (34, 4):
        assert torch.equal(values(c.narrow(parts[0], -1, start, length)), values(parts[0]).narrow(-1, start, length))


def test_gptq_cut_for_another_rank():
    w = some("int4_32", 8, 128)
    t = c.to_gptq(w)
    part = c.from_gptq(t["qweight"][8:], t["qzeros"][2:], t["scales"][2:], t["g_idx"][64:])
    assert torch.equal(decoded(part), decoded(w)[:, 64:])


INT4, NVFP4, MXFP4 = some("int4_64_zeros", 16, 128), some("nvfp4", 16, 128), some("mxfp4", 16, 128)
GPTQ, AWQ, CT = c.to_gptq(INT4, version=2), c.to_awq(INT4), c.to_compressed_tensors(INT4)
REFUSED = {
    "g_idx .* act-order": lambda: c.from_gptq(**GPTQ | {"g_idx": torch.arange(128) % 2}),
    "weight_g_idx .* act-order": lambda: c.from_compressed_tensors(**CT, weight_g_idx=GPTQ["g_idx"].flip(0)),
    "version is 3": lambda: c.from_gptq(**GPTQ, version=3),
    "outside 1 to 16": lambda: c.to_gptq(INT4._replace(zeros=INT4.zeros * 0)),
    "qweight has shape": lambda: c.from_awq(GPTQ["qweight"], GPTQ["qzeros"], GPTQ["scales"]),
    "scales has shape": lambda: c.from_gptq(**AWQ),
    "scales has 2 groups": lambda: c.from_awq(**AWQ, group_size=32),
    "a row has 16 words": lambda: c.from_compressed_tensors(**CT | {"weight_shape": (16, 256)}),
    "it must be even": lambda: c.from_compressed_tensors(**CT | {"weight_shape": (16, 127)}),
    "weight_global_scale is given": lambda: c.from_compressed_tensors(**CT, weight_global_scale=torch.ones(1)),
    "weight_global_scale is a NoneType": lambda: c.from_compressed_tensors(NVFP4.codes, NVFP4.scales),
    "weight_scale_2 has shape": lambda: c.from_modelopt(NVFP4.codes, NVFP4.scales, torch.ones(2)),
    "scale is torch.float32": lambda: c.from_deepseek_v4(MXFP4.codes, MXFP4.scales.float()),
    "blocks has shape": lambda: c.from_gpt_oss(MXFP4.codes, MXFP4.scales),
    "holds only 'int4'": lambda: c.to_awq(MXFP4),
    "global scales differ": lambda: c.to_modelopt(c.join(NVFP4, some("nvfp4", 16, 128, seed=1))),
    "must agree": lambda: c.join(INT4, some("int4_32", 16, 128)),
    "multiples of 32": lambda: c.narrow(MXFP4, -1, 16, 64),
    "do not have 16 from 1": lambda: c.narrow(MXFP4, 0, 1, 16),
    "does not tell": lambda: c.to_gptq(some("int4_96_fp32", 8, 192)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    with pytest.raises((TypeError, ValueError, IndexError, NotImplementedError), match=words):
        REFUSED[words]()
