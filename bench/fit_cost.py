"""Fits the planner's cost model to the sweeps in bench/timings. Needs no GPU; needs scipy and a C compiler.

It prints the regret (the chosen plan's time over the best measured one's) on shapes that the fit has not seen: each
fold leaves out every shape with some of the N x K pairs. With --write it then fits all of them and saves the weights.
"""

import argparse
import ctypes
import gzip
import json
import re
import subprocess
import tempfile
import zlib
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

ROOT = Path(__file__).resolve().parents[1]
WEIGHTS_FILE = ROOT / "src/plan/sm90_weights.h"
WEIGHT = re.compile(r"^(WEIGHT\(\w+, )([^,]+)", re.MULTILINE)
LAYOUTS = ("dense", "ids", "offsets", "counts")
GB_PER_S = {"H100": 3352, "H200": 4814}


def build_model(folder):
    sources = [ROOT / "bench/cost_model.c", *(ROOT / "src/plan").glob("*.c"), *(ROOT / "src/base").glob("*.c")]
    includes = [f"-I{ROOT / name}" for name in ("include", "src", "kernels")]
    flags = ["-O3", "-ffast-math", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE"]
    subprocess.run(["cc", *flags, *includes, *sources, "-lm", "-o", f"{folder}/model.so"], check=True)
    model = ctypes.CDLL(f"{folder}/model.so")
    model.add_plan.restype = ctypes.c_bool
    return model


def read_sweeps():
    for path in sorted((ROOT / "bench/timings").glob("*.jsonl.gz")):
        with gzip.open(path, "rt") as lines:
            yield from map(json.loads, lines)


class Sweeps:
    def __init__(self, model):
        self.model, self.shapes, self.names = model, list(read_sweeps()), []
        times, starts = [], []
        for shape in self.shapes:
            bandwidth = next(value for card, value in GB_PER_S.items() if card in shape["card"])
            sizes = [shape[key] for key in ("buffer_rows", "n", "k", "groups", "expected_m", "bf16")]
            sizes = (ctypes.c_int32 * 8)(LAYOUTS.index(shape["layout"]), *sizes, bandwidth)
            starts.append(len(times))
            names = [name for name in shape["us"] if model.add_plan(sizes, name.encode())]
            self.names += names
            times += [shape["us"][name] for name in names]
        self.log_us, self.starts = np.log(times), np.array(starts)
        self.shape_of = np.repeat(np.arange(len(starts)), np.diff([*starts, len(times)]))
        self.excess = self.log_us - np.minimum.reduceat(self.log_us, self.starts)[self.shape_of]

    def log_estimates(self, weights):
        microseconds = np.empty_like(self.log_us)
        self.model.estimate_all(weights.ctypes, microseconds.ctypes)
        return np.log(microseconds)

    def regrets(self, weights):
        estimates = np.split(self.log_estimates(weights), self.starts[1:])
        return np.expm1([self.excess[start + e.argmin()] for start, e in zip(self.starts, estimates, strict=True)])

    def _soft_choice(self, estimates, softness):
        odds = np.exp((np.minimum.reduceat(estimates, self.starts)[self.shape_of] - estimates) / softness)
        return odds / np.add.reduceat(odds, self.starts)[self.shape_of]

    def fit(self, start, used):
        """First the times of the plans that matter, then also the choice among them."""
        matters = np.exp(-self.excess / 0.25)
        matters /= np.add.reduceat(matters, self.starts)[self.shape_of]

        def residuals(log_weights, choice):
            estimates = self.log_estimates(np.exp(log_weights))
            error = estimates - self.log_us
            bias = np.add.reduceat(error * matters, self.starts)
            regret = np.add.reduceat(self._soft_choice(estimates, 0.012) * self.excess, self.starts)
            ranking = np.sqrt(np.add.reduceat((error - bias[self.shape_of]) ** 2 * matters, self.starts))
            drift = 0.01 * (log_weights - np.log(start))
            plans = (
                ((error - bias[self.shape_of]) * np.sqrt(matters))[used[self.shape_of]] if not choice else ranking[used]
            )
            return np.concatenate([plans, 0.4 * bias[used], choice * regret[used], drift])

        log_weights = np.log(start)
        for choice in (0, 3):
            log_weights = least_squares(
                residuals, log_weights, args=(choice,), diff_step=None, max_nfev=25, jac=_jacobian(residuals)
            ).x
        return np.exp(log_weights)


def _jacobian(residuals, step=0.01):
    """By differences wide enough to see across the model's roundings."""

    def jacobian(x, *arguments):
        here = residuals(x, *arguments)
        return np.stack([(residuals(x + step * unit, *arguments) - here) / step for unit in np.eye(len(x))], axis=1)

    return jacobian


def report(title, sweeps, regrets):
    print(title)
    for card in sorted({shape["card"] for shape in sweeps.shapes}):
        for kind in ("dense", "grouped"):
            mine = [s["card"] == card and (s["layout"] == "dense") == (kind == "dense") for s in sweeps.shapes]
            print(
                f"  {card}, {sum(mine)} {kind} shapes: mean {regrets[mine].mean():.1%}, worst {regrets[mine].max():.0%}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    text = WEIGHTS_FILE.read_text()
    start = np.array([float(value) for _, value in WEIGHT.findall(text)])
    with tempfile.TemporaryDirectory() as folder:
        sweeps = Sweeps(build_model(folder))
    report("Regret of the saved weights", sweeps, sweeps.regrets(start))
    if options.folds:
        fold_of = np.array([zlib.crc32(f"{s['n']}x{s['k']}".encode()) % options.folds for s in sweeps.shapes])
        by_fold = [sweeps.regrets(sweeps.fit(start, fold_of != fold)) for fold in range(options.folds)]
        report("Regret on shapes left out of the fit", sweeps, np.choose(fold_of, by_fold))
    if options.write:
        weights = sweeps.fit(start, np.ones(len(sweeps.shapes), bool))
        report("Regret of the new weights", sweeps, sweeps.regrets(weights))
        values = iter(weights)
        WEIGHTS_FILE.write_text(WEIGHT.sub(lambda match: f"{match[1]}{next(values):.4g}", text))


if __name__ == "__main__":
    main()
