"""Prints suite.py's results as Markdown tables, and draws them. Needs no GPU."""

import argparse
import json
import math
import statistics
from pathlib import Path

FP8_FAMILIES = ("decode", "mid", "prefill", "contiguous", "ragged", "masked")
FAMILIES = (*FP8_FAMILIES, "bf16_dense", "bf16_segment", "prenorm", "conv2d", "other_gemm", "conv2d_other", "lists")
PEERS = ("DeepGEMM", "cuBLAS", "cuDNN", "torch._grouped_mm")
# The best rates seen from a kernel that only reads, and from a GEMM.
BYTES_PER_US = {"H100": 3.17e6, "H200": 4.6e6}
FLOP_PER_US = {"e4m3": 1.56e9, "int8": 1.56e9, "bf16": 8e8, "fp16": 8e8, "tf32": 4e8, "fp32": 6.2e7, "fp64": 6.2e7}


def time_of(case, library):
    """A peer gets the best of its settings, and Warpmill its default. In the prenorm GEMM each gets its best split."""
    if library in case["us"] and library not in PEERS:
        return case["us"][library]
    return min((us for name, us in case["us"].items() if name.startswith(library)), default=None)


def best_peer(case):
    return min(filter(None, (time_of(case, peer) for peer in PEERS)), default=math.nan)


def roofline(case, card):
    bandwidth = next((rate for name, rate in BYTES_PER_US.items() if name in card), None)
    return bandwidth and max(case["bytes"] / bandwidth, case["flop"] / FLOP_PER_US[case["type"]])


def table(title, heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    print(f"{title}\n", *("| " + " | ".join(map(str, line)) + " |" for line in lines), "", sep="\n")


def mean_ratio(cases, above, below="Warpmill"):
    ratios = [time_of(case, above) / time_of(case, below) for case in cases if time_of(case, above)]
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else ""


def summary_row(name, cases):
    row = [name, len(cases)]
    for ours in "Warpmill", "Warpmill, drop-in":
        wins = [best_peer(case) / time_of(case, ours) for case in cases if time_of(case, ours)]
        row += [f"{statistics.geometric_mean(wins):.2f}", f"{min(wins):.2f}"] if wins else ["", ""]
    return row


def worst_cliff(case):
    times = sorted((int(m), us) for m, us in case["us"].items())
    ratio, small, large = max((a_us / b_us, a, b) for a, a_us in times for b, b_us in times if a < b)
    return case["case"], len(times), f"{ratio:.2f}", f"M = {small} against {large}"


def print_tables(results):
    families = {name: results[name] for name in FAMILIES if name in results}
    heading = ["Family", "Cases", "Over the best peer", "Worst case", "The drop-in", "Worst case"]
    table("Speed-ups, as geometric means", heading, [summary_row(*item) for item in families.items()])
    for name in "padding", "crowded", "host", "throttled":
        if name in results:
            table(
                f"{name}, in microseconds",
                ["Case", *results[name][0]["us"]],
                [(c["case"], *c["us"].values()) for c in results[name]],
            )
    for name in "other_gemm", "conv2d_other", "lists":
        if name in results:
            rows = [(case["case"], time_of(case, "Warpmill"), best_peer(case)) for case in results[name]]
            table(f"{name}, in microseconds", ["Case", "Warpmill", "Best peer"], rows)
    if "mqa" in results:
        rows = [(c["case"], time_of(c, "Warpmill"), time_of(c, "DeepGEMM")) for c in results["mqa"]]
        means = "Speed-up", "", mean_ratio(results["mqa"], "DeepGEMM")
        table("mqa, in microseconds", ["Case", "Warpmill", "DeepGEMM"], [*rows, means])
    if "portable" in results:
        columns = "portable", "mma.sync", "Warpmill"
        rows = [(c["case"], *(time_of(c, name) or "" for name in columns), best_peer(c)) for c in results["portable"]]
        table("The portable kernel, in microseconds", ["Case", *columns, "Best peer"], rows)
    if "sizes_of_m" in results:
        table("Cliffs", ["N x K", "Sizes of M", "Largest ratio", "Where"], map(worst_cliff, results["sizes_of_m"]))
    for name in "cold_compile", "first_call":
        if name in results:
            table(name, ["Case", "Seconds"], [case.values() for case in results[name]])


def draw(results, path):
    import matplotlib.pyplot as plt

    cases = [(name, case) for name in FAMILIES for case in results.get(name, [])]
    figure, axes = plt.subplots(figsize=(9, 0.19 * len(cases) + 1.5), layout="constrained")
    styles = {
        "Warpmill": ("o", "#d1495b"),
        "DeepGEMM": ("s", "#00798c"),
        "cuBLAS": ("^", "#66a182"),
        "cuDNN": ("P", "#2e4057"),
        "torch._grouped_mm": ("v", "#6a4c93"),
        "Roofline": ("|", "black"),
    }
    for library, (marker, colour) in styles.items():
        times = [
            roofline(case, results["card"]) if library == "Roofline" else time_of(case, library) for _, case in cases
        ]
        points = [(best_peer(case) / us, y) for y, ((_, case), us) in enumerate(zip(cases, times, strict=True)) if us]
        if points:
            axes.scatter(
                *zip(*points, strict=True),
                marker=marker,
                color=colour,
                s=26,
                label=library,
                zorder=3 + (library == "Warpmill"),
            )
    labels = [f"{name} {case['case']}  ({time_of(case, 'Warpmill'):.1f} µs)" for name, case in cases]
    axes.set_yticks(range(len(cases)), labels, fontsize=7)
    axes.set(
        xscale="log",
        ylim=(len(cases), -1),
        xlabel="Speed over the best peer",
        title=results["card"],
    )
    ticks = [0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 20]
    axes.set_xticks(ticks, [f"{tick}" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="grey")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", help="a picture to write; needs matplotlib")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    print(results["card"], results["versions"], end="\n\n")
    print_tables(results)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
