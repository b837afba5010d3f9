"""Quantises a trained model with compressed-tensors, and compares its perplexity in 4 bits with its decoded weights'.

transformers_four_bit.py HuggingFaceTB/SmolLM2-135M-Instruct --text FILE
"""

import argparse
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig
from transformers_fp8 import WINDOW, perplexity

import warpmill  # noqa: F401

SCHEMES = {"W4A16": 32, "W4A16_ASYM": 64, "MXFP4A16": 32, "NVFP4A16": 16}  # With their groups.


def load(name, **how):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, **how)


def quantize(name, preset, folder):
    """Rounds to nearest, with no calibration."""
    model, scheme = load(name), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights.group_size = SCHEMES[preset]
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        whole = generate_gparam(*layer.weight.aminmax()) if hasattr(layer, "weight_global_scale") else None
        ranges = layer.weight.unflatten(1, (-1, SCHEMES[preset])).aminmax(dim=-1)
        found = (*calculate_qparams(*ranges, scheme.weights, whole), whole)
        for part, value in zip(("scale", "zero_point", "global_scale"), found, strict=True):
            if hasattr(layer, f"weight_{part}"):
                getattr(layer, f"weight_{part}").copy_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "include/warpmill.h")
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens")
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), return_tensors="pt").input_ids[0]
    tokens = tokens[: min(options.windows, len(tokens) // WINDOW) * WINDOW].view(-1, WINDOW).to(options.device)
    if not len(tokens):
        parser.error(f"{options.text} has fewer than {WINDOW} tokens")

    def measured(model):
        return f"{perplexity(model.to(options.device)(tokens).logits.float(), tokens):.3f}"

    print(f"perplexity of {tokens.numel()} tokens on {options.device}: {measured(load(options.model))} unquantised")
    for preset in options.schemes:
        with tempfile.TemporaryDirectory() as folder:
            quantize(options.model, preset, folder)
            packed = measured(load(folder, experts_implementation="warpmill"))
            decoded = load(folder, quantization_config=CompressedTensorsConfig(dequantize=True))
            print(f"{preset}: {packed} on Warpmill; decoded, {measured(decoded)} in BF16", end=" ")
            print(f"and {measured(decoded.to(torch.float32))} in FP32", flush=True)


if __name__ == "__main__":
    main()
