"""The sweeps stored in bench/sweeps, beside the shipped cost model. Needs a C compiler and no GPU."""

import ctypes
import gzip
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
LAYOUTS = ("dense", "ids", "offsets", "counts")
GB_PER_S = {"H100": 3352, "H200": 4814}


def _build_model():
    sources = [ROOT / "bench/cost_model.c", *(ROOT / "src/plan").glob("*.c"), *(ROOT / "src/base").glob("*.c")]
    includes = [f"-I{ROOT / name}" for name in ("include", "src", "kernels")]
    flags = ["-O3", "-fno-math-errno", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", *flags, *includes, *sources, "-lm", "-o", f"{folder}/model.so"], check=True)
        model = ctypes.CDLL(f"{folder}/model.so")
    model.add_plan.restype = ctypes.c_bool
    return model


class Sweeps:
    """Arrays have an entry for each timed plan; the plans of shape i start at starts[i]. Times are logarithms."""

    def __init__(self):
        self.model, self.shapes, self.names = _build_model(), [], []
        times, starts = [], []
        for path in sorted((ROOT / "bench/sweeps").glob("*.jsonl.gz")):
            self.shapes += map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
        for shape in self.shapes:
            bandwidth = next(value for card, value in GB_PER_S.items() if card in shape["card"])
            sizes = [shape[key] for key in ("buffer_rows", "n", "k", "groups", "expected_m", "bf16")]
            sizes = (ctypes.c_int32 * 8)(LAYOUTS.index(shape["layout"]), *sizes, bandwidth)
            names = [name for name in shape["us"] if self.model.add_plan(sizes, name.encode())]
            starts.append(len(times))
            self.names += names
            times += [shape["us"][name] for name in names]
        self.measured, self.starts = np.log(times), np.array(starts)
        self.shape_of = np.repeat(np.arange(len(starts)), np.diff([*starts, len(times)]))
        self.excess = self.measured - np.minimum.reduceat(self.measured, self.starts)[self.shape_of]

    def shipped_estimates(self):
        microseconds = np.empty_like(self.measured)
        self.model.estimate_all(microseconds.ctypes)
        return np.log(microseconds)

    def formula(self, weights):
        """The estimates before correction, and the traits that the correction takes."""
        microseconds = np.empty_like(self.measured)
        traits = np.empty((len(microseconds), self.model.trait_count()), np.float32)
        self.model.apply_formula(weights.ctypes, microseconds.ctypes, traits.ctypes)
        return np.log(microseconds), traits

    def regrets(self, estimates):
        """For each shape, how much longer the plan with the least estimate took than the fastest."""
        picks = self.starts + [part.argmin() for part in np.split(estimates, self.starts[1:])]
        return np.expm1(self.excess[picks])
