"""Times candidate plans on shapes from real models, for fit_cost.py.  Usage: sweep.py OUT.jsonl.gz [--seed S]"""

import argparse
import dataclasses
import gzip
import json
import math
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
from conv_problems import PASSES, ConvProblem, ConvShape
from gemm_problems import GemmProblem, GemmShape
from problems import Problem, Shape
from stored_sweeps import keeps_k_whole
from timing import Sprints, race

NOT_FITTED = ("general", "slim", "share")  # These families have only a formula.
# N x K of the linear layers of DeepSeek-V3 and V4, Kimi K2, GLM, Qwen3 and MiniMax, some split over 4 or 8 GPUs.
LINEAR = [
    (2112, 7168), (576, 7168), (24576, 1536), (3072, 1536), (32768, 512), (4096, 512), (7168, 16384), (7168, 2048),
    (4608, 7168), (7168, 2304), (4096, 7168), (512, 7168), (7168, 256), (12288, 1536), (16384, 512), (7168, 8192),
    (1024, 4096), (512, 4096), (32768, 1024), (4096, 8192), (1536, 7168), (2624, 6144), (16384, 2048), (6144, 4096),
    (9216, 4096), (1152, 4096), (4096, 1024), (10240, 5120), (5120, 8192), (12800, 5120), (5120, 3200), (8192, 3072),
    (3072, 6144), (4096, 10944), (2048, 2048), (1280, 5120),
]  # fmt: skip
ROWS = [
    1,
    4,
    8,
    13,
    16,
    24,
    32,
    48,
    64,
    80,
    96,
    128,
    160,
    192,
    256,
    320,
    384,
    512,
    700,
    1024,
    1536,
    2048,
    3000,
    4096,
    8192,
]
# Hidden size, intermediate size and local experts of their MoE layers.
EXPERTS = [
    (7168, 2048, 32), (7168, 2048, 8), (7168, 256, 256), (4096, 2048, 32), (7168, 3072, 12), (2048, 768, 128),
    (2048, 768, 16), (4096, 1536, 16), (4096, 384, 128), (2048, 512, 64), (5120, 1536, 20), (6144, 2048, 8),
    (3072, 1536, 32), (6144, 3072, 4),
]  # fmt: skip
GROUP_ROWS = [2, 6, 12, 20, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096]
# Size, input and output channels, filter size and stride of layers of ResNet, VGG, YOLO, and diffusion U-Nets and VAEs.
CONVOLUTIONS = [
    (56, 64, 64, 3, 1), (56, 256, 64, 1, 1), (56, 64, 256, 1, 1), (56, 64, 128, 3, 2), (56, 128, 128, 3, 2),
    (56, 256, 512, 1, 2), (28, 128, 128, 3, 1), (28, 512, 128, 1, 1), (28, 128, 512, 1, 1), (28, 256, 256, 3, 2),
    (14, 256, 256, 3, 1), (14, 256, 1024, 1, 1), (14, 1024, 256, 1, 1), (14, 512, 512, 3, 2), (7, 512, 512, 3, 1),
    (7, 2048, 512, 1, 1), (7, 512, 2048, 1, 1), (112, 64, 128, 3, 1), (112, 128, 128, 3, 1), (56, 128, 256, 3, 1),
    (28, 256, 512, 3, 1), (28, 512, 512, 3, 1), (80, 96, 96, 3, 1), (80, 96, 192, 3, 2), (40, 192, 192, 3, 1),
    (20, 384, 384, 3, 1), (160, 32, 64, 3, 2), (35, 48, 64, 5, 1), (28, 192, 384, 2, 2), (64, 320, 320, 3, 1),
    (64, 640, 320, 3, 1), (32, 320, 640, 3, 1), (32, 640, 640, 3, 1), (16, 1280, 1280, 3, 1), (8, 1280, 1280, 3, 1),
    (64, 512, 512, 3, 1), (128, 256, 256, 3, 1), (256, 128, 128, 3, 1), (128, 256, 128, 3, 1), (96, 64, 64, 3, 1),
]  # fmt: skip


def shapes(seed):
    draw = random.Random(seed)
    for n, k in LINEAR:
        yield from (Shape("dense", draw.choice(ROWS[start : start + 3]), n, k) for start in range(0, len(ROWS) - 1, 3))
    for n, k in draw.sample(LINEAR, 20):
        yield Shape("dense", draw.choice(ROWS[:5]), n, k, bf16=True)
    for hidden, inner, groups in EXPERTS:
        for n, k in (2 * inner, hidden), (hidden, inner):
            for m in draw.sample([m for m in GROUP_ROWS if m * groups <= 2**15], 7):
                layout = draw.choice(["ids", "ids", "offsets", "counts", "counts"])
                spread = 0.3 if layout == "counts" or m > 512 else 1.0
                yield Shape(layout, m, n, k, groups, spread, capacity=max(256, 2 * m) * (layout == "counts"))


def gemm_shapes(seed):
    draw = random.Random(seed)
    for n, k in LINEAR:
        for start in range(0, len(ROWS) - 1, 6):
            yield GemmShape(
                "gemm", draw.choice(ROWS[start : start + 6]), n, k, order=draw.choice(["nt", "nt", "nt", "nn"])
            )
    for _ in range(40):  # Weight gradients, and other shapes whose tiles do not fill the card.
        m, n = (draw.choice([128, 256, 384, 512, 768, 1152, 1536, 2304, 3072]) for _ in range(2))
        yield GemmShape(
            "gemm",
            m,
            n,
            draw.choice([1024, 4096, 8192, 16384, 65536][: 5 if m * n < 2**20 else 4]),
            order=draw.choice(["nt", "tn"]),
        )
    for _ in range(24):
        n, k = draw.choice(LINEAR[:12])
        yield GemmShape(
            "gemm",
            draw.choice(ROWS[8:22]),
            n,
            k,
            order=draw.choice(["nt", "nt", "nn"]),
            dtype=draw.choice(["tf32", "e4m3"]),
        )
    for hidden, inner, groups in EXPERTS:
        for n, k in (2 * inner, hidden), (hidden, inner):
            m = draw.choice([m for m in GROUP_ROWS if m * groups <= 2**14])
            yield GemmShape("segment", m, n, k, groups, 1.0, draw.choice(["nt", "nt", "nn"]))
    for _ in range(24):
        groups, m = draw.choice([(8, 1), (32, 1), (64, 2), (16, 8), (128, 4), (8, 64), (16, 256), (4, 1024), (32, 32)])
        rank, width, order = (
            draw.choice([8, 16, 32, 64]),
            draw.choice([1024, 2048, 4096, 7168, 11008]),
            draw.choice(["nt", "nt", "nn"]),
        )
        yield from (GemmShape("segment", m, n, k, groups, 1.0, order) for n, k in ((rank, width), (width, rank)))
    for _ in range(48):
        m, k = draw.choice([*ROWS, 16384]), draw.choice([4096, 7168, 16384, 28672])
        splits = draw.choice([1, 1, 16, max(1, min(132 // -(-m // 64), k // 256))])
        yield GemmShape("prenorm", m, draw.choice([24, 24, 24, 8, 64]), k, splits)


def conv_shapes(seed):
    draw = random.Random(seed)
    for size, inputs, outputs, taps, stride in CONVOLUTIONS:
        flop = 2 * (size / stride) ** 2 * inputs * outputs * taps**2
        for wanted in draw.uniform(1e9, 8e9), draw.uniform(8e9, 40e9):
            batch = max(1, min(round(wanted / flop), 2**26 // (size**2 * max(inputs, outputs))))
            yield from (ConvShape(which, batch, size, inputs, outputs, taps, stride) for which in PASSES)


def draw_size(draw, least, greatest, unit):
    """Evenly spread in its logarithm. Most have three significant bits, as in models, and the others six."""
    size = least * (greatest / least) ** draw.random()
    step = max(unit, 2 ** (int(math.log2(size)) - draw.choice([2, 2, 5])))
    return step * max(1, round(size / step))


def short_shapes(seed, is_fp8):
    """Those that wm_is_short_call takes, in no order."""
    draw = random.Random(seed)
    while True:
        m = draw.choice([draw_size(draw, 1, 128, 1), draw_size(draw, 16, 512, 8), draw_size(draw, 64, 2048, 16)])
        n, k = draw_size(draw, 256, 40960, 64), draw_size(draw, 256, 24576, 128)
        if is_fp8:
            shape = Shape("dense", m, n, k, bf16=m <= 16 and draw.random() < 0.6)
        elif draw.random() < 0.3:
            m, k = draw_size(draw, 1, 8192, 1), draw_size(draw, 4096, 32768, 1024)
            splits = draw.choice([1, 16, *[max(1, min(132 // -(-m // 64), k // 256))] * 2])
            shape = GemmShape("prenorm", m, draw.choice([*[24] * 8, 8, 64]), k, splits)
        else:
            if draw.random() < 0.35:  # routers, and tiles that do not fill the card
                n, k = draw_size(draw, 16, 512, 8), draw_size(draw, 2048, 131072, 128)
            shape = GemmShape("gemm", m, n, k, order=draw.choice(["nt", "nn"]))
        if 2e5 < shape.least_bytes < 2e8 and shape.flop < (8e10 if is_fp8 else 4e10):
            yield shape


def short_list(plans, most_plans, draw):
    """The names of likely plans, by blurred estimates. A third are kept for what a batch-invariant call may run."""
    plans = sorted(plans, key=lambda plan: plan.estimated_us * draw.lognormvariate(0, 0.1))
    names = [re.sub(r",(stages|staging|box|band|tail|prefetch|evict|ahead|pace)=\d+", "", plan.name) for plan in plans]
    unsplit = [name for name in names if keeps_k_whole(name)][: most_plans // 3]
    return list(dict.fromkeys(unsplit + names))[:most_plans]


def problem_of(shape):
    return {Shape: Problem, GemmShape: GemmProblem, ConvShape: ConvProblem}[type(shape)](shape)


def measure_short(problem, names, expected_us, sprints):
    names = random.Random(len(names)).sample(names, len(names))
    count = max(4, min(12, round(160 / expected_us)))
    rest_us = count * problem.shape.flop / 1e9 * (problem.shape.m > 128)  # so that the clock stays as in a model
    calls = {name: problem.warpmill(plan=name) for name in names}
    us, chained_us = sprints.race(calls, problem.copies, count, rest_us)
    return {"us": us, "chained_us": chained_us}


def measure(problem, plans, burst_us, compilers):
    list(compilers.map(problem.compile, [plan.name for plan in plans]))
    calls = {plan.name: problem.warpmill(plan=plan.name) for plan in plans}
    expected_us = plans[0].estimated_us
    times = race(
        calls,
        problem.copies,
        burst_us=burst_us,
        rounds=3,
        rest_s=max(expected_us, burst_us) * 1e-6,
        expected_us=expected_us,
    )
    return {"us": times}


def record_of(problem, times):
    call = {"buffer_rows": problem.d.shape[-2], "expected_m": getattr(problem.shape, "expected_m", 0) or 0}
    return json.dumps({"card": torch.cuda.get_device_name(), **dataclasses.asdict(problem.shape), **call, **times})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes of M")
    parser.add_argument("--plans", type=int, default=56, help="how many of each shape's candidates to time")
    parser.add_argument("--burst-us", type=int, default=250, help="longer bursts show more of the power limit")
    parser.add_argument("--every", type=int, default=1, help="time only one shape in so many")
    parser.add_argument("--grouped", action="store_true", help="leave out the dense shapes")
    parser.add_argument("--gemm", action="store_true", help="the other operations, in place of the FP8 GEMM")
    parser.add_argument("--conv", action="store_true", help="convolutions, in place of the FP8 GEMM")
    parser.add_argument("--short", type=int, metavar="SHAPES", help="so many short dense calls, as in a model")
    options = parser.parse_args()
    draw = conv_shapes if options.conv else gemm_shapes if options.gemm else shapes
    drawn = islice(short_shapes(options.seed, not options.gemm), options.short) if options.short else draw(options.seed)
    sprints, blur = Sprints(), random.Random(options.seed)
    with gzip.open(options.out, "wt") as out, ThreadPoolExecutor(os.cpu_count()) as compilers:
        for shape in list(drawn)[:: options.every]:
            if options.grouped and shape.groups == 1:
                continue
            problem = problem_of(shape)
            plans = [plan for plan in problem.plans() if not plan.name.startswith(NOT_FITTED)]
            if options.short:
                names = short_list(plans, options.plans, blur)
                list(compilers.map(problem.compile, names))
                times = measure_short(problem, names, plans[0].estimated_us, sprints)
            else:
                times = measure(problem, plans[: options.plans], options.burst_us, compilers)
            print(record_of(problem, times), file=out, flush=True)


if __name__ == "__main__":
    main()
