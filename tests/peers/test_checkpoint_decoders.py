"""Each layout, read and multiplied by an identity, against transformers' and compressed-tensors' own decoders."""

import importlib
import importlib.util
import sys

import pytest
import torch
from oracle import BF16, E4M3, FP16, FP32
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from vllm_site import FETCHED

import warpmill
from warpmill import checkpoints


@pytest.fixture(scope="module")
def ct(tmp_path_factory):
    """It may come with vLLM, whose other packages must stay out of this process."""
    folder = tmp_path_factory.mktemp("site")
    for name in "compressed_tensors", "loguru", "psutil":
        if not importlib.util.find_spec(name) and (FETCHED / name).is_dir():
            (folder / name).symlink_to(FETCHED / name)
    sys.path.append(str(folder))
    try:
        package = pytest.importorskip("compressed_tensors")
        importlib.import_module("compressed_tensors.entrypoints.convert.converters.autoawq")
    finally:
        sys.path.remove(str(folder))
    return package


def ours(read, tensors, device, dtype=BF16, **how):
    w = read(**{name: tensor.to(device) for name, tensor in tensors.items()}, **how).pack()
    return warpmill.linear(torch.eye(w.shape[-1], dtype=dtype, device=device), w, out_dtype=FP32).mT.cpu()


def assert_same(result, wanted, tolerance=0.0):
    """An identity's zeros spread an infinity or a NaN over its row."""
    is_finite = wanted.isfinite().all(1)
    assert is_finite.float().mean() > 0.95
    torch.testing.assert_close(result[is_finite], wanted[is_finite].float(), rtol=tolerance, atol=0)
    assert not result[~is_finite].isfinite().all(1).any()


def with_strangers(scales):
    """Each scale fills one row, and shares another with two that may be far from it."""
    random = torch.Generator().manual_seed(0)
    mixed = torch.stack([scales, *(scales[torch.randperm(len(scales), generator=random)] for _ in range(2))], 1)
    return torch.cat([scales[:, None].expand(-1, 3), mixed])


def every_code(rows, k):
    return (torch.arange(k) + torch.arange(rows)[:, None] + torch.arange(k) // 16).remainder(16).to(torch.uint8)


def paired(nibbles):
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def mxfp4():
    """Every finite product."""
    scales = with_strangers(torch.arange(255, dtype=torch.uint8))
    codes, exponents = every_code(len(scales), 96), scales.repeat_interleave(32, 1).int()
    return paired(codes.where(exponents + (codes & 7) // 2 <= 255, 0)), scales


def test_gpt_oss(device):
    codes, scales = mxfp4()
    tensors = {"blocks": codes.unflatten(1, (-1, 16)), "scales": scales}
    wanted = convert_moe_packed_tensors(tensors["blocks"][None], scales[None])[0].mT
    assert wanted.isfinite().all()
    assert_same(ours(checkpoints.from_gpt_oss, tensors, device), wanted)


def test_deepseek_v4(device):
    codes, scales = mxfp4()
    scales[0, 1] = 255
    tensors = {"weight": codes.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
    wanted = Fp8Dequantize(None)._dequantize_one(*tensors.values(), FP32)
    assert_same(ours(checkpoints.from_deepseek_v4, tensors, device), wanted)


def scheme(ct, **weights):
    return ct.quantization.QuantizationScheme(targets=["Linear"], weights={"num_bits": 4, **weights})


def test_compressed_mxfp4(device, ct):
    tensors = dict(zip(("weight_packed", "weight_scale"), mxfp4(), strict=True))
    wanted = ct.compressors.MXFP4PackedCompressor.decompress(tensors, None)["weight"]
    assert_same(ours(checkpoints.from_compressed_tensors, tensors, device), wanted)


@pytest.mark.parametrize("divisor", [1.0, -(2.0**-100), 2.0**100, 2688 / 0.37])
def test_nvfp4(device, ct, divisor):
    """Their decoder rounds to BF16, which changes nothing if the global scale is a power of two."""
    scales, whole = with_strangers(torch.arange(256, dtype=torch.uint8)).view(E4M3), torch.tensor([divisor])
    codes, tolerance = paired(every_code(len(scales), 48)), 2.0**-8 * bool(whole.frexp()[0].abs() != 0.5)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": whole}
    wanted = ct.compressors.NVFP4PackedCompressor.decompress(tensors, None)["weight"]
    assert_same(ours(checkpoints.from_compressed_tensors, tensors, device), wanted, tolerance)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / whole[0]}
    assert_same(ours(checkpoints.from_modelopt, tensors, device), wanted, tolerance)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_int4_with_every_scale(device, ct, dtype, symmetric):
    """Zero points of 0 and 15 give every difference. A code whose product would overflow is replaced."""
    first = torch.arange(-(2**15), 2**15).short().view(dtype)
    scales = first[:, None].repeat(1, 1 if symmetric else 2)
    zeros = torch.tensor([0] if symmetric else [-8, 7], dtype=torch.int8).expand(scales.shape)
    codes, each = every_code(len(first), 32 * scales.shape[1]).char() - 8, zeros.repeat_interleave(32, 1)
    codes = codes.where(((codes - each) * first[:, None]).isfinite(), each)
    pack = ct.compressors.pack_quantized.helpers.pack_to_int32
    tensors = {"weight_packed": pack(codes, 4), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": pack(zeros, 4, packed_dim=0)}
    wanted = ct.compressors.PackedQuantizationCompressor.decompress(
        tensors, scheme(ct, symmetric=symmetric, strategy="group", group_size=32)
    )["weight"]
    assert_same(ours(checkpoints.from_compressed_tensors, tensors, device, dtype), wanted)


def words(random, *shape):
    return torch.randint(-(2**31), 2**31, shape, generator=random, dtype=torch.int32)


def wild_scales(random, *shape, dtype=FP16):
    """Of either sign, from subnormal to as large as a product allows."""
    span = 11 if dtype == FP16 else 120
    powers = torch.randint(-span - 12, span, shape, generator=random).double().exp2()
    return ((2 * torch.rand(shape, generator=random) - 1) * powers).to(dtype)


@pytest.mark.parametrize(("k", "group"), [(384, 128), (192, 64), (204, None)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_int4_as_it_compresses(device, ct, k, group, symmetric):
    """N and K leave words partly empty."""
    random, n, groups = torch.Generator().manual_seed(0), 45, k // (group or k)
    described = scheme(ct, symmetric=symmetric, strategy="group" if group else "channel", group_size=group)
    scales = wild_scales(random, n, groups, dtype=BF16)
    zeros = torch.randint(-8, 8, (n, groups), generator=random, dtype=torch.int8) * (not symmetric)
    weight = 6 * torch.randn(n, k, generator=random).clamp(-2, 2).to(BF16) * scales.repeat_interleave(k // groups, 1)
    compressor = ct.compressors.PackedQuantizationCompressor
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, described)
    read = checkpoints.from_compressed_tensors
    assert_same(ours(read, tensors, device, group_size=group), compressor.decompress(tensors, described)["weight"])
    written = checkpoints.to_compressed_tensors(read(**tensors, group_size=group).pack().unpack())
    torch.testing.assert_close(written, tensors, rtol=0, atol=0)


def test_awq(device, ct):
    random, converter = torch.Generator().manual_seed(0), ct.entrypoints.convert.converters.autoawq.AutoAWQConverter
    tensors = {"qweight": words(random, 384, 9), "qzeros": words(random, 3, 9), "scales": wild_scales(random, 3, 72)}
    parts = converter.reverse_awq_order(*converter.unpack_awq(tensors["qweight"], tensors["qzeros"], 4), 4)
    codes, zeros = (part.mT & 15 for part in parts)
    wanted = ct.quantization.dequantize(codes, tensors["scales"].mT, zeros)
    assert_same(ours(checkpoints.from_awq, tensors, device, FP16), wanted)


@pytest.mark.parametrize("version", [1, 2])
def test_gptq(device, ct, version):
    """It has no decoder for this layout, but can unpack the words along either side."""
    random, unpack = torch.Generator().manual_seed(0), ct.compressors.pack_quantized.helpers.unpack_from_int32
    tensors = {"qweight": words(random, 48, 72), "qzeros": words(random, 3, 9), "scales": wild_scales(random, 3, 72)}
    codes, zeros = unpack(tensors["qweight"], 4, (384, 72), packed_dim=0), unpack(tensors["qzeros"], 4, (3, 72))
    wanted = ct.quantization.dequantize(codes.mT, tensors["scales"].mT, zeros.mT + (version == 1))
    assert_same(ours(checkpoints.from_gptq, tensors, device, FP16, version=version), wanted)
