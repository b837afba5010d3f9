"""Writes tiny checkpoints in each form that vLLM reads, and gives back the values that they stand for."""

import json
import math
import re

import torch
from four_bit_forms import FOUR_BIT_FORMS, four_bit
from safetensors.torch import save_file

VOCABULARY = 256
COMMON = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2, "hidden_act": "silu"}
COMMON |= {"max_position_embeddings": 4096, "tie_word_embeddings": False, "rms_norm_eps": 1e-6, "dtype": "bfloat16"}
COMMON |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
ARCHITECTURES = {
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 4, "moe_intermediate_size": 256, "head_dim": 64,
        "norm_topk_prob": True,
    },
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": 4, "head_dim": 64},
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"], "num_local_experts": 4, "head_dim": 64, "attention_bias": True,
        "sliding_window": 128, "rms_norm_eps": 1e-5, "swiglu_limit": 7.0,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1.5e5, "factor": 4.0, "original_max_position_embeddings": 1024,
            "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
        },
    },
    # Its attention kernels have these sizes built in.
    "deepseek_v32": {
        "architectures": ["DeepseekV32ForCausalLM"], "n_routed_experts": 4, "n_shared_experts": 1,
        "moe_intermediate_size": 256, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": True,
        "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "index_topk": 2048,
        "num_attention_heads": 64, "num_key_value_heads": 64, "index_n_heads": 64, "index_head_dim": 128,
    },
}  # fmt: skip
STATIC_SCALE = 16 / 448
ONLY_LINEAR = ("modelopt-channel", "modelopt-128", "int8-static")  # vLLM has no experts in these.
CHANNEL, TENSOR, MX = (1, math.inf), (math.inf, math.inf), (1, 32)


def _fp8(scheme, block=None):
    return {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}


def _compressed(weights, inputs, form="float-quantized"):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "weights": fp8 | weights, "input_activations": fp8 | inputs}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def _int8(weights, inputs):
    return _compressed({"type": "int"} | weights, {"type": "int"} | inputs, "int-quantized")


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_GROUPS = {"strategy": "group", "group_size": 128, "dynamic": True}
_TOKENS = {"strategy": "token", "dynamic": True}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# Each form's configuration, its block, and whether its activations have static scales.
FORMS = {
    "plain": (None, None, False),
    "fp8-128": (_fp8("dynamic", [128, 128]), (128, 128), False),
    "fp8-64": (_fp8("dynamic", [64, 64]), (64, 64), False),
    "fp8-32": (_fp8("dynamic", [32, 32]), (32, 32), False),
    "fp8-256": (_fp8("dynamic", [256, 256]), (256, 256), False),
    "fp8-tensor": (_fp8("dynamic"), TENSOR, False),
    "fp8-static": (_fp8("static"), TENSOR, True),
    "compressed-128": (_compressed({"strategy": "block", "block_structure": [128, 128]}, _GROUPS), (128, 128), False),
    "compressed-channel": (_compressed({"strategy": "channel"}, _TOKENS), CHANNEL, False),
    "compressed-static": (_compressed({"strategy": "tensor"}, {"strategy": "tensor"}), TENSOR, True),
    "compressed-mx": (_compressed(_MX, _MX | {"dynamic": True}, "mxfp8-quantized"), MX, False),
    "int8": (_int8({"strategy": "channel"}, _TOKENS), CHANNEL, False),
    "int8-static": (_int8({"strategy": "tensor"}, {"strategy": "tensor"}), TENSOR, True),
    "int8-zeros": (_int8({"strategy": "channel"}, _TOKENS | {"symmetric": False}), CHANNEL, False),
    "modelopt-static": (_modelopt("FP8"), TENSOR, True),
    "modelopt-channel": (_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), CHANNEL, False),
    "modelopt-128": (_modelopt("FP8_PB_WO"), (128, 128), False),
    "modelopt-mx": (_modelopt("MXFP8"), MX, False),
}


def _attention(c):
    """The shape of each weight of attention."""
    hidden, heads = c["hidden_size"], c["num_attention_heads"]
    if "q_lora_rank" in c:
        q, kv, nope, rope, v = (c[f"{n}_lora_rank" if i < 2 else f"{n}_head_dim"] for i, n in enumerate(
            ("q", "kv", "qk_nope", "qk_rope", "v")))  # fmt: skip
        index, index_heads = c["index_head_dim"], c["index_n_heads"]
        return {
            "q_a_proj": (q, hidden), "q_a_layernorm": (q,), "q_b_proj": (heads * (nope + rope), q),
            "kv_a_proj_with_mqa": (kv + rope, hidden), "kv_a_layernorm": (kv,), "kv_b_proj": (heads * (nope + v), kv),
            "o_proj": (hidden, heads * v), "indexer.wq_b": (index_heads * index, q), "indexer.wk": (index, hidden),
            "indexer.k_norm": (index,), "indexer.weights_proj": (index_heads, hidden),
        }  # fmt: skip
    width = heads * c["head_dim"]
    norms = {"q_norm": (c["head_dim"],), "k_norm": (c["head_dim"],)} if c["model_type"] == "qwen3_moe" else {}
    return {f"{name}_proj": (width, hidden) for name in "qkv"} | {"o_proj": (hidden, width)} | norms


def _shapes(c):
    hidden, is_mixtral = c["hidden_size"], c["model_type"] == "mixtral"
    experts = c.get("num_experts") or c.get("num_local_experts") or c["n_routed_experts"]
    inner, block = c.get("moe_intermediate_size", c["intermediate_size"]), "block_sparse_moe" if is_mixtral else "mlp"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    shapes = {"model.embed_tokens": (VOCABULARY, hidden), "lm_head": (VOCABULARY, hidden), "model.norm": (hidden,)}
    for number in range(c["num_hidden_layers"]):
        layer = {f"self_attn.{name}": shape for name, shape in _attention(c).items()}
        layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        if number < c.get("first_k_dense_replace", 0):
            networks = {block: c["intermediate_size"]}
        elif c["model_type"] == "gpt_oss":
            layer |= {"mlp.router": (experts, hidden), "mlp.experts.gate_up_proj": (experts, 2 * inner, hidden)}
            layer["mlp.experts.down_proj"], networks = (experts, hidden, inner), {}
        else:
            layer[f"{block}.gate"] = experts, hidden
            networks = {f"{block}.experts.{expert}": inner for expert in range(experts)}
            networks |= {f"{block}.shared_experts": inner} if "n_shared_experts" in c else {}
        for name, width in networks.items():
            layer |= {f"{name}.{gate}": (width, hidden), f"{name}.{up}": (width, hidden)}
            layer[f"{name}.{down}"] = hidden, width
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def _quantized(shape, block, draw, is_e8m0, is_int8):
    """FP8 or INT8 values, and scales that differ enough for a misplaced one to show."""
    rows, columns = (int(min(side, size)) for side, size in zip(block, shape, strict=True))
    data = (torch.randn(shape, generator=draw) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
    data = data.float().clamp(-128, 127).to(torch.int8) if is_int8 else data
    scale = 2 ** (2 * torch.rand(-(-shape[0] // rows), -(-shape[1] // columns), generator=draw) - 1.25)
    scale /= 64 * shape[1] ** 0.5
    if is_e8m0:
        scale = 2 ** scale.log2().round()
    spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: shape[0], : shape[1]]
    return data, (scale.log2().round() + 127).byte() if is_e8m0 else scale, data.float() * spread


def _is_kept(form, name, shape):
    if len(shape) == 1 or re.search(r"(lm_head|embed_tokens|\.gate|weights_proj)$", name):
        return True
    if form in FOUR_BIT_FORMS:
        return name.endswith("indexer.wk") or (form == "gpt-oss" and "experts" not in name)
    return form == "plain" or (form in ONLY_LINEAR and "experts" in name)


def _extras(config, name, shape, draw):
    """The biases and the like that go with a weight."""
    dtype, is_gpt_oss = getattr(torch, config["dtype"]), config["model_type"] == "gpt_oss"
    biased = r"([qkvo]_proj|router)$" if is_gpt_oss else r"[qkv]_proj$"
    extras = {}
    if name.endswith("indexer.k_norm") or (config.get("attention_bias") and re.search(biased, name)):
        extras[f"{name}.bias"] = (torch.randn(shape[0], generator=draw) / (4 if is_gpt_oss else 1)).to(dtype)
    if name.endswith(".gate") and "topk_method" in config:
        extras[f"{name}.e_score_correction_bias"] = torch.randn(shape[0], generator=draw) / 10
    if len(shape) == 3:
        extras[f"{name}_bias"] = (torch.randn(shape[:2], generator=draw) / 2).to(dtype)
    if is_gpt_oss and name.endswith("o_proj"):
        extras[name.replace("o_proj", "sinks")] = torch.randn(config["num_attention_heads"], generator=draw).to(dtype)
    return extras


def write(folder, form, architecture="qwen3_moe", seed=0, **changes):
    """Returns the configuration without its quantisation, and each weight's value in FP32."""
    config = COMMON | {"model_type": architecture} | ARCHITECTURES[architecture] | changes
    quantization, block, is_static = FORMS.get(form) or (FOUR_BIT_FORMS[form][0], (128, 128), False)
    draw = torch.Generator().manual_seed(seed)
    stored, values, skipped, dtype = {}, {}, [], getattr(torch, config["dtype"])
    for name, shape in _shapes(config).items():
        if _is_kept(form, name, shape):
            value = torch.randn(shape, generator=draw) * (1 if "embed" in name else shape[-1] ** -0.5)
            stored[f"{name}.weight"] = (value + (len(shape) == 1)).to(dtype)
            values[f"{name}.weight"] = stored[f"{name}.weight"].float()
            listed = name if form == "int8-static" else re.sub(r"(?<=experts)\.\d.*", "", name)
            skipped += [listed] if len(shape) == 2 else []
        elif form == "gpt-oss":
            tensors, value = four_bit(form, shape, draw, dtype)
            stored |= {f"{name}_{part}": tensor for part, tensor in tensors.items()}
            values[name] = value.mT.contiguous()
        elif form in FOUR_BIT_FORMS and (form != "deepseek-v4" or "experts" in name):
            tensors, values[f"{name}.weight"] = four_bit(form, shape, draw, dtype)
            stored |= {f"{name}.{part}": tensor for part, tensor in tensors.items()}
        else:
            is_e8m0 = block == MX or form == "deepseek-v4"
            stored[f"{name}.weight"], scale, values[f"{name}.weight"] = _quantized(
                shape, block, draw, is_e8m0, "int8" in form
            )
            scale = scale.view(torch.float8_e8m0fnu) if form == "deepseek-v4" else scale
            if block == TENSOR or (form.startswith("modelopt") and block != MX):
                scale = scale[:, None, :, None] if form == "modelopt-128" else scale.squeeze()
            stored[f"{name}.weight_scale" + "_inv" * bool(quantization.get("weight_block_size"))] = scale
            stored |= {f"{name}.input_scale": torch.tensor(STATIC_SCALE)} if is_static else {}
        for key, extra in _extras(config, name, shape, draw).items():
            stored[key], values[key] = extra, extra.float()
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors")
    lists = "modules_to_not_convert" if form.startswith(("fp8", "awq", "deepseek")) else "ignore"
    described = {"quantization_config": quantization | {lists: sorted(set(skipped))}} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config | described))
    return config, values


def in_transformers(folder, config, values):
    """The model in FP32. DeepSeek-V3.2 is V3 for as long as its indexer chooses every token."""
    import transformers

    if config["model_type"] == "deepseek_v32":
        config = config | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    folder.mkdir()
    save_file({name: value for name, value in values.items() if "indexer" not in name}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    how = {"dtype": torch.float32, "experts_implementation": "eager", "output_loading_info": True}
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **how)
    assert not any(report.values()), report
    return model
