"""The 4-bit forms that the engines read. They are encoded here, apart from the package's own writers."""

import torch
from four_bit import decoded, drawn

AWQ_COLUMNS = [0, 2, 4, 6, 1, 3, 5, 7]


def _words(nibbles, order=range(8)):
    """Along the last dimension."""
    eights = nibbles.unflatten(-1, (-1, 8))
    return sum(eights[..., column].int() << 4 * place for place, column in enumerate(order)).contiguous()


def _compressed_int4(w):
    n, half = w.codes.shape
    zeros = {} if w.zeros is None else {"weight_zero_point": _words(w.zeros.T).T}
    shape = torch.tensor([n, 2 * half])
    return {"weight_packed": w.codes.view(torch.int32), "weight_scale": w.scales, "weight_shape": shape} | zeros


def _compressed_fp4(w):
    tensors = {"weight_packed": w.codes, "weight_scale": w.scales}
    if w.format == "nvfp4":
        tensors |= {"weight_global_scale": 1 / w.global_scale[None], "input_global_scale": torch.ones(1)}
    return tensors


def _modelopt(w):
    return {
        "weight": w.codes,
        "weight_scale": w.scales,
        "weight_scale_2": w.global_scale,
        "input_scale": torch.ones(()),
    }


def _awq(w):
    nibbles = torch.stack([w.codes & 15, w.codes >> 4], -1).flatten(1)
    return {"qweight": _words(nibbles.T, AWQ_COLUMNS), "qzeros": _words(w.zeros.T, AWQ_COLUMNS), "scales": w.scales.T}


def _gptq(w):
    k, groups = 2 * w.codes.shape[1], w.scales.shape[1]
    tensors = {"qweight": w.codes.view(torch.int32).T, "qzeros": _words(torch.full(w.scales.T.shape, 7))}
    return tensors | {"scales": w.scales.T, "g_idx": torch.arange(k).int() // (k // groups)}


def _gpt_oss(w):
    return {"blocks": w.codes.unflatten(-1, (-1, 16)), "scales": w.scales}


def _deepseek_v4(w):
    return {"weight": w.codes.view(torch.int8), "weight_scale": w.scales.view(torch.float8_e8m0fnu)}


def _compressed(form, weights, inputs=None):
    usual = {"num_bits": 4, "type": "int" if form == "pack-quantized" else "float", "strategy": "group"}
    group = {"targets": ["Linear"], "weights": usual | weights, "input_activations": inputs and usual | inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


_NV = {"strategy": "tensor_group", "group_size": 16}
_V4 = {"quant_method": "deepseek_v4_fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "desc_act": False, "sym": True}
# Each form's configuration, the weights that four_bit.py draws for it, and its tensors.
FOUR_BIT_FORMS = {
    "gpt-oss": ({"quant_method": "mxfp4"}, "mxfp4", _gpt_oss),
    "deepseek-v4": (_V4, "mxfp4", _deepseek_v4),
    "compressed-int4": (_compressed("pack-quantized", {"group_size": 32}), "int4_32", _compressed_int4),
    "compressed-zeros": (
        _compressed("pack-quantized", {"group_size": 64, "symmetric": False}),
        "int4_64_zeros",
        _compressed_int4,
    ),
    "compressed-mxfp4": (_compressed("mxfp4-pack-quantized", {"group_size": 32}), "mxfp4", _compressed_fp4),
    "compressed-nvfp4": (
        _compressed("nvfp4-pack-quantized", _NV, _NV | {"dynamic": "local"}),
        "nvfp4",
        _compressed_fp4,
    ),
    "modelopt-nvfp4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", _modelopt),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "int4_128_zeros_fp16", _awq),
    "gptq": (_GPTQ | {"group_size": -1}, "int4_rows_fp16", _gptq),
    "gptq-32": (_GPTQ | {"group_size": 32}, "int4_32", _gptq),
}


def four_bit(form, shape, draw, dtype):
    """The tensors of one weight, and its values. Each matrix has a global scale of its own."""
    _, kind, encode = FOUR_BIT_FORMS[form]
    w = drawn(draw, kind, *shape, size=0.2 * shape[-1] ** -0.5, exact=False)
    if w.format == "nvfp4":
        w = w._replace(global_scale=(0.2 + 0.3 * torch.rand((), generator=draw)) * shape[-1] ** -0.5)
    if w.format == "int4":  # Without -8, the weights' mean is 0.
        w = w._replace(codes=w.codes | 8 * (w.codes & 15 == 0).byte() | 128 * (w.codes < 16).byte())
    return {name: tensor.contiguous() for name, tensor in encode(w).items()}, decoded(w, dtype).float()
