"""Hunts for slow corners: checks random calls against FP64, and times each beside torch.

python bench/cliffs.py run cliffs.jsonl        compiles on all CPUs, and then writes a line for each case as it ends
python bench/cliffs.py report cliffs.jsonl --plot docs/cliffs.png
"""

import argparse
import collections
import json
import statistics
import sys
from pathlib import Path

import torch
from random_calls import OPERATIONS, TYPES, Draw
from timing import race_in_a_model

import warpmill

CLIFF, PACE = 0.7, {"burst_us": 200, "rounds": 5, "rest_s": 0.0002, "pick": min}


def _joined(results):
    return torch.cat([matrix.flatten() for matrix in (results if isinstance(results, list) else [results])])


def is_right(call, bound):
    for matrix in call.out if isinstance(call.out, list) else [call.out]:
        matrix.fill_(torch.nan if matrix.is_floating_point() else -1)
    call.run()
    exact = _joined(call.exact())
    return bool(((_joined(call.out) - exact).abs() <= bound * (exact.abs() + exact.square().mean().sqrt())).all())


def measure(draw):
    """Two copies of the call take turns, so small operands are in L2, for both sides alike.

    The bursts are so short that a late host can spoil several, so the fastest counts.
    """
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = draw.type == "tf32"
    copies = draw.build(), draw.build()
    call, plan = copies[0], copies[0].plans()[0]
    row = {"sizes": call.sizes, "plan": plan.name, "right": is_right(call, draw.bound)}
    calls = {i: lambda copy, i=i: copies[copy].peers[i]() for i in range(len(call.peers))}
    calls["ours"] = lambda copy: copies[copy].run()
    us = race_in_a_model(calls, len(copies), expected_us=min(plan.estimated_us, 30) + 10, **PACE)
    return row | {"us": us.pop("ours"), "torch_us": min(us.values())}


def run(draws, path):
    with path.open("w") as file:
        for draw in draws:
            row = {"case": draw.number, "operation": draw.operation, "type": draw.type, "odd": draw.is_odd}
            try:
                row |= measure(draw)
            except (NotImplementedError, ValueError, RuntimeError) as error:
                row["error"] = str(error)[:300]
            print(json.dumps(row | {"card": torch.cuda.get_device_name()}), file=file, flush=True)


def ratio(row):
    return row["torch_us"] / row["us"]


def by_kind(rows):
    kinds = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: (list(OPERATIONS).index(row["operation"]), list(TYPES).index(row["type"]))):
        kinds[row["operation"], "16 bits" if row["type"] in ("bf16", "fp16") else row["type"].upper()].append(row)
    return {", ".join(kind): own for kind, own in kinds.items()}


def plot(rows, path):
    import matplotlib.pyplot as plt

    kinds = by_kind(rows)
    figure, axes = plt.subplots(figsize=(9, 1.2 + 0.26 * len(kinds)), layout="constrained")
    for is_odd, label, marker, colour in (False, "Aligned", "o", "#00798c"), (True, "Odd sizes", "x", "#d1495b"):
        points = [(ratio(row), y) for y, own in enumerate(kinds.values()) for row in own if row["odd"] == is_odd]
        if points:
            axes.scatter(*zip(*points, strict=True), marker=marker, color=colour, s=20, alpha=0.7, label=label)
    axes.set_yticks(range(len(kinds)), list(kinds), fontsize=8)
    axes.set(xscale="log", ylim=(len(kinds), -1), xlabel="Speed over torch", title=rows[0]["card"])
    ticks = [tick for tick in (0.02, 0.05, 0.1, 0.2, 0.4, CLIFF, 1, 2, 4, 10, 20) if tick >= axes.get_xlim()[0]]
    axes.set_xticks(ticks, [f"{tick}" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="grey")
    axes.axvline(CLIFF, color="grey", linestyle=":")
    axes.grid(alpha=0.25)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=100)


def report(rows, picture=None):
    """Returns the number of cases that failed."""
    failed, timed = [row for row in rows if not row.get("right")], [row for row in rows if row.get("right")]
    print(f"{'Kind':28} Cases  Mean  Worst  Under {CLIFF}")
    for kind, own in (by_kind(timed) | {"All": timed} if timed else {}).items():
        ratios = [ratio(row) for row in own]
        cliffs = sum(value < CLIFF for value in ratios)
        print(f"{kind:28} {len(own):5} {statistics.geometric_mean(ratios):5.2f} {min(ratios):6.2f} {cliffs:6}")
    for row in sorted((row for row in timed if ratio(row) < CLIFF), key=ratio):
        line = "case {case}: {operation} {type} {sizes}{0}: {us} us against {torch_us}, by {plan}"
        print(f"{ratio(row):.2f}", line.format(", odd" * row["odd"], **row))
    for row in failed:
        print("FAILED", row)
    if picture:
        plot(timed, picture)
    return len(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "report"])
    parser.add_argument("results", type=Path, nargs="?", default=Path("cliffs.jsonl"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--share", default="0/1", help="I/N takes every Nth case, from number I")
    parser.add_argument("--plot", help="a picture to write; needs matplotlib")
    options = parser.parse_args()
    first, step = map(int, options.share.split("/"))
    draws = [Draw(options.seed, number) for number in range(first, options.cases, step)]
    if options.action == "run":
        warpmill.prepare_calls(draw.build().run for draw in draws)
        run(draws, options.results)
    return bool(report([json.loads(line) for line in options.results.read_text().splitlines()], options.plot))


if __name__ == "__main__":
    sys.exit(main())
