"""Times a step of a whole vLLM, with Warpmill's plug-in and without. docs/performance.md describes it."""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import vllm_site

QWEN3_30B = {
    "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 48, "hidden_size": 2048,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936, "dtype": "bfloat16",
}  # fmt: skip
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(48)]
FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "ignored_layers": ROUTERS,
}
PROMPT_TOKENS, SETTLING_STEPS, TIMED_STEPS = 512, 8, 40


def fill(model):
    """vLLM's dummy weights would send every token to the same experts. With these, the embedding decides."""
    import torch

    draw = torch.Generator("cuda").manual_seed(0)
    for name, parameter in model.named_parameters():
        values = parameter.data
        if "scale" in name:
            values.fill_(2.0**-13)
        elif values.ndim == 1:
            values.fill_(1)
        else:
            spread = 64 if values.itemsize == 1 else 1 if "embed" in name else 2.0**-7
            noise = torch.randn(values.shape, generator=draw, device="cuda", dtype=torch.bfloat16)
            values.copy_(noise.clamp_(-7, 7).mul_(spread))


def steps_of(llm, requests, prompt_tokens, new_tokens):
    """The seconds that each step of the engine takes to serve these."""
    from vllm import SamplingParams

    engine, draw = llm.llm_engine, random.Random(0)
    how = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True, detokenize=False)
    for number in range(requests):
        prompt = draw.choices(range(engine.model_config.get_vocab_size()), k=prompt_tokens)
        engine.add_request(str(number), {"prompt_token_ids": prompt}, how)
    seconds = []
    while engine.has_unfinished_requests():
        started = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - started)
    return seconds


def milliseconds(llm, stage, size):
    if stage == "prefill":
        return 1e3 * sum(steps_of(llm, size // PROMPT_TOKENS, PROMPT_TOKENS, 1))
    steps = steps_of(llm, size, 16, 2 * SETTLING_STEPS + TIMED_STEPS)
    return 1e3 * statistics.mean(steps[SETTLING_STEPS : SETTLING_STEPS + TIMED_STEPS])


def serve(pipe, is_ours, folder, options):
    """Answers each (stage, size) with its time, after a first answer that says what runs."""
    sys.path += vllm_site.paths(Path(folder, f"site{is_ours}"))
    os.environ.update(WARPMILL_DISABLE=str(int(not is_ours)), VLLM_DISABLE_COMPILE_CACHE="1")
    os.dup2(2, 1)  # The table is alone on the standard output.
    llm = vllm_site.start(
        options.model or folder, load_format="auto" if options.model else "dummy", attention_backend=options.attention,
        max_model_len=2 * PROMPT_TOKENS, max_num_seqs=max(*options.decode, options.prefill // PROMPT_TOKENS),
        max_num_batched_tokens=options.prefill, kv_cache_memory_bytes=2 << 30, gpu_memory_utilization=0.1,
        compilation_config={"cudagraph_capture_sizes": options.decode},
    )  # fmt: skip
    import torch

    if not options.model:
        llm.apply_model(torch.inference_mode()(fill))
    (kinds,) = llm.apply_model(lambda m: [str(getattr(each, "experts_cls", each)) for each in methods_of(m)])
    pipe.send((torch.cuda.get_device_name(), sum("warpmill." in kind for kind in kinds)))
    while True:
        pipe.send(milliseconds(llm, *pipe.recv()))


def methods_of(model):
    return [layer.quant_method for layer in model.modules() if hasattr(layer, "quant_method")]


def race(pipes, options):
    """The engines take turns, so that both meet the same heat."""
    (card, taken), (_, stray) = pipes["warpmill"].recv(), pipes["stock"].recv()
    if not taken or stray:
        sys.exit(f"Warpmill runs {taken} layers of one engine and {stray} of the other: see its line in the log")
    for case in [*(("decode", size) for size in options.decode), ("prefill", options.prefill)]:
        samples = {name: [] for name in pipes}
        for _ in range(1 + options.rounds):  # The first compiles what vLLM has left.
            for name, pipe in pipes.items():
                pipe.send(case)
                samples[name].append(pipe.recv())
        ms = {name: round(statistics.median(each[1:]), 3) for name, each in samples.items()}
        row = {
            "card": card,
            "stage": case[0],
            "size": case[1],
            "ms": ms,
            "ratio": round(ms["stock"] / ms["warpmill"], 3),
        }
        print(json.dumps(row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint; by default Qwen3-30B-A3B's shapes, in FP8, with random weights")
    parser.add_argument("--decode", type=int, nargs="+", default=[1, 16, 128], help="numbers of requests")
    parser.add_argument("--prefill", type=int, default=8192, help=f"tokens, in prompts of {PROMPT_TOKENS}")
    parser.add_argument("--attention", default="TRITON_ATTN", help="vLLM's back end")
    parser.add_argument("--rounds", type=int, default=5)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    if options.prefill <= 0 or options.prefill % PROMPT_TOKENS:
        parser.error(f"--prefill must be a positive multiple of {PROMPT_TOKENS}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(QWEN3_30B | {"quantization_config": FP8}))
        pipes, engines = {}, []
        for name in "stock", "warpmill":
            pipes[name], theirs = context.Pipe()
            engines.append(context.Process(target=serve, args=(theirs, name == "warpmill", folder, options)))
            engines[-1].start()
            theirs.close()  # So that an engine's death ends the wait for it.
        try:
            race(pipes, options)
        finally:
            for engine in engines:
                engine.kill()


if __name__ == "__main__":
    main()
