"""Writes checkpoints of one layer in each form, and keeps the FP32 values that they stand for."""

import json
from typing import NamedTuple

import torch
from four_bit_forms import FOUR_BIT_FORMS, four_bit
from safetensors.torch import save_file

HIDDEN, WIDTH, EXPERTS, TOP_K = 256, 256, 4, 2
LAYER = "model.layers.0"
# Small enough to saturate, so that a result shows whether it was used.
INPUT_SCALE = 1.5 / 448
CHANNEL, TENSOR = (1, 0), (0, 0)


class Form(NamedTuple):
    config: dict | None = None
    block: tuple | None = None  # 0 stands for the whole side
    scale_name: str = "weight_scale"
    is_static: bool = False
    dtype: str = "bfloat16"
    arguments: tuple = ()
    four_bit: str | None = None  # Its name in FOUR_BIT_FORMS


def _fp8(block, method="fp8", **more):
    config = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block, **more}
    return Form(config, block, "weight_scale_inv")


def _compressed(block, weights, activations):
    kind = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**kind, "dynamic": False, **weights},
        "input_activations": {**kind, "dynamic": block != TENSOR, **activations},
    }
    config = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": group}}
    return Form(config | {"ignore": ["lm_head"]}, block, is_static=block == TENSOR)


def int8_form(weights="channel", **activations):
    kind = {"type": "int"}
    form = _compressed(CHANNEL, kind | {"strategy": weights}, kind | {"strategy": "token"} | activations)
    return form._replace(
        config=form.config | {"format": "int-quantized"}, block=CHANNEL if weights == "channel" else TENSOR
    )


def four_bit_form(name, dtype="bfloat16", **changes):
    return Form(FOUR_BIT_FORMS[name][0] | {"ignore": ["lm_head"]} | changes, dtype=dtype, four_bit=name)


_BY_CHANNEL = _compressed(CHANNEL, {"strategy": "channel"}, {"strategy": "token"})
FORMS = {
    "bf16": Form(),
    "fp16": Form(dtype="float16"),
    "fp8-128": _fp8((128, 128)),
    "fp8-128-fp16": _fp8((128, 128))._replace(dtype="float16"),
    "fp8-1x128": _fp8((1, 128)),
    "fp8-64": _fp8((64, 64)),
    "fp8-32": _fp8((32, 32), scale_fmt="ue8m0"),
    "mxfp8": _fp8((1, 32), "mxfp8"),
    "fp8-tensor": Form({"quant_method": "fp8", "activation_scheme": "dynamic"}, TENSOR),
    "fp8-static": Form({"quant_method": "fp8", "activation_scheme": "static"}, TENSOR, is_static=True),
    "w8a8_fp8": _BY_CHANNEL._replace(arguments=(("quantization", "w8a8_fp8"),)),
    "compressed-channel": _BY_CHANNEL,
    "compressed-static": _compressed(TENSOR, {"strategy": "tensor"}, {"strategy": "tensor"}),
    "compressed-128": _compressed(
        (128, 128), {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}
    ),
    "compressed-int8": int8_form(),
    "w8a8_int8": int8_form()._replace(arguments=(("quantization", "w8a8_int8"),)),
    "modelopt": Form({"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}, TENSOR, is_static=True),
    "compressed-int4": four_bit_form("compressed-int4"),
    "compressed-nvfp4": four_bit_form("compressed-nvfp4"),
    "modelopt-nvfp4": four_bit_form("modelopt-nvfp4", group_size=16),
    "modelopt-nvfp4-a16": four_bit_form("modelopt-nvfp4", group_size=16, quant_algo="W4A16_NVFP4"),
    "awq": four_bit_form("awq", "float16"),
    "gptq": four_bit_form("gptq", "float16"),
    "gptq-32": four_bit_form("gptq-32"),
}
_COMMON = {
    "hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "num_experts_per_tok": TOP_K,
    "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 128,
    "max_position_embeddings": 128, "norm_topk_prob": True,
}  # fmt: skip
QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": EXPERTS, "head_dim": 128}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "n_routed_experts": EXPERTS,
    "n_shared_experts": 1, "first_k_dense_replace": 0, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1,
    "routed_scaling_factor": 2.5, "q_lora_rank": 128, "kv_lora_rank": 128, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}  # fmt: skip


def matrix(form, rows, columns):
    """Its tensors, and its values. The scales differ enough that no block could pass for another."""
    if form.four_bit:
        return four_bit(form.four_bit, (rows, columns), torch.default_generator, getattr(torch, form.dtype))
    data = torch.randn(rows, columns)
    if form.block is None:
        data = (data / columns**0.5).to(getattr(torch, form.dtype))
        return {"weight": data}, data.float()
    high, wide = form.block[0] or rows, form.block[1] or columns
    data, exponents = (data * 64).to(torch.float8_e4m3fn), torch.randint(-11, -8, (rows // high, columns // wide))
    if form.config.get("format") == "int-quantized":
        data = data.float().clamp(-128, 127).to(torch.int8)
    scale = exponents.float().exp2()
    values = data.float() * scale.repeat_interleave(high, 0).repeat_interleave(wide, 1)
    if form.config["quant_method"] == "mxfp8":
        scale = (exponents + 127).to(torch.uint8)
    tensors = {"weight": data, form.scale_name: scale.squeeze() if form.block == TENSOR else scale}
    return tensors | ({"input_scale": torch.tensor(INPUT_SCALE)} if form.is_static else {}), values


def write(folder, form, model=QWEN, seed=0):
    """Returns each matrix by its name within the layer. SGLang leaves what is missing uninitialised."""
    torch.manual_seed(seed)
    experts = [f"mlp.experts.{e}" for e in range(EXPERTS)] + ["mlp.shared_experts"] * (model is DEEPSEEK)
    shapes = {f"{e}.{name}_proj": (WIDTH, HIDDEN) for e in experts for name in ("gate", "up")}
    shapes |= {f"{e}.down_proj": (HIDDEN, WIDTH) for e in experts}
    shapes |= {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo" if model is QWEN}
    tensors, values = {}, {}
    for name, shape in shapes.items():
        parts, values[name] = matrix(form, *shape)
        tensors |= {f"{LAYER}.{name}.{part}": tensor for part, tensor in parts.items()}
    save(folder, tensors, form, model)
    return values


def save(folder, tensors, form, model):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = _COMMON | model | {"dtype": form.dtype} | ({"quantization_config": form.config} if form.config else {})
    (folder / "config.json").write_text(json.dumps(config))
