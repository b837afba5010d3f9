"""Times Warpmill beside whichever peers are installed, and writes the results as JSON for report.py."""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contenders
import conv_problems
import cublas_mma
import gemm_contenders
import mqa_problems
import torch
from conv_problems import PASSES, ConvProblem, ConvShape
from gemm_problems import GemmProblem, GemmShape
from moe_problems import MoeProblem, MoeShape
from problems import Problem, Shape
from timing import beside_others, race, race_in_a_model, sustained

import warpmill

# N x K of DeepSeek-V3's linear layers, and of its experts' two GEMMs.
LINEAR = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
EXPERT = [(4096, 7168), (7168, 2048)]
SMALL_EXPERT = [(1536, 2048), (2048, 768)]  # Qwen3-30B-A3B
SPLIT_EXPERT = [(512, 7168), (7168, 256)]  # DeepSeek-V3 over 8 GPUs
BF16_DENSE = [
    (1, 4096, 7168), (16, 7168, 16384), (128, 4096, 7168), (128, 576, 7168), (512, 4096, 4096), (1152, 2304, 8192),
    (256, 256, 65536), (4096, 4096, 4096), (4096, 7168, 2048), (8192, 8192, 8192),
]  # fmt: skip
# Segments, their mean rows, N and K: both halves of LoRA in decode and in prefill, then Mixtral's and Qwen3's experts.
BF16_SEGMENTS = [
    (64, 2, 16, 4096), (64, 2, 4096, 16), (16, 256, 64, 4096), (16, 256, 4096, 64), (8, 512, 14336, 4096),
    (128, 32, 1536, 2048), (128, 256, 1536, 2048),
]  # fmt: skip
# Batch, size, channels in and out, filter size and stride: ResNet-50's layers, a diffusion U-Net's and a VAE's.
CONVOLUTIONS = [
    (64, 224, 3, 64, 7, 2), (64, 56, 64, 64, 3, 1), (64, 56, 64, 256, 1, 1), (64, 56, 128, 128, 3, 2),
    (64, 28, 128, 128, 3, 1), (64, 14, 256, 256, 3, 1), (64, 7, 512, 512, 3, 1), (2, 64, 320, 320, 3, 1),
    (1, 256, 256, 256, 3, 1),
]  # fmt: skip
OTHER_GEMMS = [
    ("tf32", "nn", 4096, 4096, 4096), ("tf32", "tn", 2048, 2048, 8192), ("fp32", "nn", 2048, 2048, 2048),
    ("fp32", "nt", 512, 4096, 4096), ("fp64", "nn", 2048, 2048, 2048), ("int8", "nt", 4096, 4096, 4096),
    ("int8", "nt", 64, 4096, 7168), ("bf16", "nn", 4095, 4095, 4095), ("bf16", "nt", 2048, 50257, 768),
]  # fmt: skip
OTHER_CONVOLUTIONS = [(32, 56, 45, 45), (32, 28, 128, 128, 3, 1, "tf32"), (32, 64, 80, 160, 3, 2, "bf16")]
LISTS = [(32, 256, 1024, 1024), (16, 40, 2048, 1024), (8, 1024, 2048, 2048), (64, 128, 4096, 512)]
KINDS = {
    Shape: (Problem, contenders),
    GemmShape: (GemmProblem, gemm_contenders),
    ConvShape: (ConvProblem, conv_problems),
}


def _dense(*sizes):
    return [Shape("dense", m, n, k) for m in sizes for n, k in LINEAR]


def _grouped(layout, spread, *loads):
    return [
        Shape(layout, m, n, k, groups, spread, capacity=(4096 if m > 512 else 1024) * (layout == "counts"))
        for groups, m, experts in loads
        for n, k in experts
    ]


FAMILIES = {
    "decode": _dense(1, 16, 64, 128),
    "mid": _dense(256, 1024),
    "prefill": _dense(4096),
    "contiguous": _grouped("ids", 0.3, (4, 8192, EXPERT), (8, 4096, EXPERT)),
    "ragged": _grouped(
        "ids",
        1.0,
        (32, 64, EXPERT),
        (32, 256, EXPERT),
        (128, 32, SMALL_EXPERT),
        (128, 256, SMALL_EXPERT),
        (256, 128, SPLIT_EXPERT),
    ),
    "masked": _grouped("counts", 0.3, (6, 20, EXPERT), (32, 20, EXPERT), (32, 192, EXPERT), (6, 1024, EXPERT)),
    "bf16_dense": [GemmShape("gemm", *sizes) for sizes in BF16_DENSE],
    "bf16_segment": [GemmShape("segment", m, n, k, groups, 1.0) for groups, m, n, k in BF16_SEGMENTS],
    "prenorm": [GemmShape("prenorm", m, 24, k) for m in (13, 137, 4096, 8192) for k in (7168, 28672)],
    "conv2d": [ConvShape(which, *sizes) for sizes in CONVOLUTIONS for which in PASSES],
    "other_gemm": [GemmShape("gemm", m, n, k, order=order, dtype=dtype) for dtype, order, m, n, k in OTHER_GEMMS],
    "conv2d_other": [ConvShape(which, *sizes) for sizes in OTHER_CONVOLUTIONS for which in PASSES],
    "lists": [GemmShape("grouped", m, n, k, groups, 1.0) for groups, m, n, k in LISTS],
}


def family(name):
    for shape in FAMILIES[name]:
        make, rivals = KINDS[type(shape)]
        problem = make(shape)
        calls = rivals.ours(problem) | rivals.peers(problem)
        contenders.check_agreement(problem, calls)
        work = {"flop": shape.flop, "bytes": shape.least_bytes, "type": getattr(shape, "dtype", "e4m3")}
        yield {"case": str(shape), **work, "us": race_in_a_model(calls, problem.copies)}


def throttled():
    problem = Problem(Shape("dense", 4096, 4096, 7168))
    calls = {"Warpmill": problem.warpmill()} | contenders.peers(problem)
    times = {name: sustained(call, problem.copies, 4) for name, call in calls.items() if name != "DeepGEMM"}
    yield {"case": str(problem.shape), "flop": problem.shape.flop, "us": times}


def padding():
    """The same rows in a tight buffer, and in one that is 90% padding."""
    for shape in FAMILIES["ragged"]:
        tight = Problem(shape)
        loose = Problem(shape, padding_rows=max(0, 10 * sum(shape.rows) - len(tight.index)))
        yield {
            "case": str(shape),
            "us": race({"tight": tight.warpmill(), "padded": loose.warpmill()}, tight.copies, rounds=3),
        }


def sizes_of_m():
    """Around every edge of a tile or a wave, where a smaller problem might take longer than a larger one."""
    edges = [8, 16, 32, 48, *range(64, 512, 64), *range(512, 2048, 256), *range(2048, 8192, 1024)]
    sizes = sorted({1, 4, 8192, *edges, *(edge + 1 for edge in edges)})
    for n, k in (4096, 7168), (7168, 2048), (2112, 7168):
        whole = Problem(Shape("dense", max(sizes), n, k))
        parts = {m: whole.first_rows(m) for m in sizes}
        with ThreadPoolExecutor(os.cpu_count()) as compilers:
            list(compilers.map(lambda part: part.compile(None), parts.values()))
        times = race(
            {m: part.warpmill() for m, part in parts.items()}, whole.copies, burst_us=1000, rounds=5, rest_s=0.004
        )
        yield {"case": f"{n}x{k}", "us": times, "plans": {m: part.plans()[0].name for m, part in parts.items()}}


def crowded():
    problem = GemmProblem(GemmShape("gemm", 4096, 4096, 4096))
    calls = {"Warpmill": problem.warpmill(), "cuBLAS": gemm_contenders.peers(problem)["cuBLAS"]}
    for others in 0, 6:
        times = {name: beside_others(call, problem.copies, others) for name, call in calls.items()}
        yield {"case": f"{problem.shape} beside {others}", "us": times}


def portable():
    """The kernel of the other cards, at the planner's choice among its plans."""
    for shape in *(s for s in FAMILIES["masked"] if s.m == 20), GemmShape("gemm", 4096, 4096, 4096):
        make, rivals = KINDS[type(shape)]
        problem = make(shape)
        plan = next(plan.name for plan in problem.plans(arch="sm_90a:sm_100a") if plan.name.startswith("portable"))
        calls = {"portable": problem.warpmill(plan=plan), "Warpmill": problem.warpmill()} | rivals.peers(problem)
        if isinstance(shape, GemmShape):
            kernel, call = cublas_mma.fastest(problem)
            calls[f"mma.sync: {kernel}"] = call
        contenders.check_agreement(problem, calls)
        yield {"case": str(shape), "plan": plan, "bytes": shape.least_bytes, "us": race(calls, problem.copies)}


def mqa():
    for shape in mqa_problems.SHAPES:
        yield {"case": str(shape), "us": race_in_a_model(*mqa_problems.contenders(shape), rounds=5)}


def _host_us(call, calls=200):
    """Few enough calls that the driver's queue never fills."""
    samples = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return round(statistics.median(samples), 2)


def host():
    for shape in Shape("dense", 16, 4096, 7168), Shape("dense", 1024, 2112, 7168):
        problem = Problem(shape)
        a, b, d = problem.a, problem.b[0], problem.d
        calls = {
            "deep_gemm.fp8_gemm_nt": lambda a=a, b=b, d=d: warpmill.deep_gemm.fp8_gemm_nt(a, b, d),
            "fp8_gemm(out=...)": lambda a=a, b=b, d=d: warpmill.fp8_gemm(a, b, out=d),
            "fp8_gemm": lambda a=a, b=b: warpmill.fp8_gemm(a, b),
        }
        if contenders.DEEP_GEMM:
            calls["DeepGEMM"] = lambda a=a, b=b, d=d: contenders.DEEP_GEMM.fp8_gemm_nt(a, b, d)
        plain = GemmProblem(GemmShape("gemm", shape.m, shape.n, shape.k))
        calls["gemm(out=...)"] = lambda a=plain.a, b=plain.b[0], d=plain.d: warpmill.gemm(a, b, out=d)
        layer = MoeProblem(MoeShape("", 8, 256, 128, shape.m, False, 2))
        calls["moe(out=...)"] = functools.partial(layer.warpmill(), 0)
        yield {"case": str(shape), "us": {name: _host_us(call) for name, call in calls.items()}}


def cold_compile():
    """In a new process with an empty cache, so loading NVRTC is included."""
    for problem in (
        "fp8-gemm --m 16",
        "fp8-gemm --m 4096",
        "fp8-contiguous --m 32768 --groups 8",
        "fp8-contiguous --m 32768 --groups 8 --plan tall:256x128,pair=1",
        "gemm --m 4096",
    ):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "warpmill", "compile", *problem.split(), "--n", "4096", "--k", "7168"]
            text = subprocess.check_output(command, env={**os.environ, "WARPMILL_CACHE_DIR": cache}, text=True)
        yield {"case": problem, "seconds": float(re.search(r"compiled in (\S+) s", text)[1])}


FIRST_CALL = """
import sys, time, torch, warpmill
m, n, k = map(int, sys.argv[1:])
a, b = torch.zeros(m, k, device="cuda"), torch.zeros(n, k, device="cuda")
a, b = (a.to(torch.float8_e4m3fn), a[:, ::128]), (b.to(torch.float8_e4m3fn), b[::128, ::128])
torch.cuda.synchronize()
start = time.perf_counter()
warpmill.fp8_gemm(a, b)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def first_call():
    """From a new process's first call to its result, with a bundle and with neither a compiler nor a cache."""
    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(__file__).parents[1] / "tools/release.shapes"
        subprocess.run([sys.executable, "-m", "warpmill", "bundle", shapes, "--out", folder], check=True)
        bare = {"WARPMILL_BUNDLES": folder, "WARPMILL_NVRTC": os.devnull, "WARPMILL_CACHE_DIR": os.devnull}
        command = [sys.executable, "-c", FIRST_CALL, "4096", "4096", "7168"]
        text = subprocess.check_output(command, env=os.environ | bare, text=True)
    yield {"case": "4096x4096x7168", "seconds": round(float(text), 4)}


EXTRAS = {
    part.__name__: part
    for part in (
        padding,
        sizes_of_m,
        crowded,
        mqa,
        host,
        cold_compile,
        first_call,
        portable,  # It ends with the profiler, which adds a microsecond to each later call of the process.
        throttled,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--only", nargs="+", choices=[*FAMILIES, *EXTRAS], default=[*FAMILIES, *EXTRAS])
    options = parser.parse_args()
    versions = {
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
        "DeepGEMM": getattr(contenders.DEEP_GEMM, "__version__", None),
    }
    results = {"card": torch.cuda.get_device_name(), "versions": versions}
    for name in sorted(options.only, key=[*FAMILIES, *EXTRAS].index):
        results[name] = list(family(name) if name in FAMILIES else EXTRAS[name]())
        print(f"{name}: {len(results[name])} cases", flush=True)
        with open(options.out, "w") as out:
            json.dump(results, out)


if __name__ == "__main__":
    main()
