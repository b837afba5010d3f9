"""The sweeps stored in bench/sweeps, beside the shipped cost model. Needs a C compiler and no GPU."""

import ctypes
import gzip
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
# The values of kernels/shared.
LAYOUTS = {"dense": 0, "ids": 1, "offsets": 2, "counts": 3, "segment": 2, "gemm": 8, "prenorm": 9}
TYPES = {"e4m3": 1, "bf16": 3, "fp16": 4, "fp32": 5, "tf32": 10}
GB_PER_S = {"H100": 3352, "H200": 4814}
CHAINED_SHARE = 0.35  # how much a short call's time back to back counts, beside that in a model


def keeps_k_whole(plan):
    return not re.search("split=[2-8]|stream=[12]", plan)


def kind_of(shape):
    if shape.get("is_invariant"):
        return "batch-invariant"
    return shape.get("op") or shape.get("which") or ("dense" if shape["layout"] == "dense" else "grouped")


def layer_of(shape):
    """Shapes of one layer are left out of a fit together."""
    form = "{inputs}x{outputs}" if "which" in shape else "{m}x{k}" if shape.get("op") == "prenorm" else "{n}x{k}"
    return form.format(**shape)


def _conv_fields(shape):
    """Those of the GEMM, and those of the convolution, as src/ops/conv2d makes them for TMA."""
    number = ("fprop", "dgrad", "wgrad").index(shape["which"]) + 1
    batch, size, inputs, outputs, taps, stride = (
        shape[key] for key in ("batch", "size", "inputs", "outputs", "taps", "stride")
    )
    places, pitch = (size + taps // 2 * 2 - taps) // stride + 1, -(-(outputs if number == 2 else inputs) // 64) * 64
    sizes = {
        1: (batch * places**2, outputs, taps**2 * pitch, 1),
        2: (batch * (-(-size // stride)) ** 2, inputs, (-(-taps // stride)) ** 2 * pitch, stride**2),
        3: (outputs, taps**2 * pitch, batch * places**2, 1),
    }[number]
    gemm = LAYOUTS["gemm"], *sizes, 0, *[TYPES["fp16"]] * 3, 1, number == 3, number > 1
    return gemm, (number, batch, inputs, outputs, pitch, *(size, places, taps, stride, taps // 2, 1) * 2)


def _gemm_fields(shape):
    if "op" not in shape:
        types, scaling, order = ("bf16" if shape["bf16"] else "e4m3", "e4m3", "bf16"), 0, "nt"
    elif shape["op"] == "prenorm":
        types, scaling, order = ("bf16", "tf32", "fp32"), 1, "nt"
    else:
        types, scaling, order = (
            (shape["dtype"], shape["dtype"], "fp32" if shape["dtype"] == "tf32" else "bf16"),
            1,
            shape["order"],
        )
    fields = [
        LAYOUTS[shape.get("op") or shape["layout"]],
        *(shape[key] for key in ("buffer_rows", "n", "k", "groups", "expected_m")),
    ]
    fields += [*map(TYPES.get, types), scaling, order[0] == "t", order[1] == "n"]
    return fields, ()


def _timed_call(shape):
    """As in cost_model.c."""
    gemm, conv = (_conv_fields if "which" in shape else _gemm_fields)(shape)
    return (ctypes.c_int32 * 30)(*gemm, next(value for card, value in GB_PER_S.items() if card in shape["card"]), *conv)


def _build_model():
    """With the weights that the source has now. The rest comes from the library that `make develop` built."""
    library = Path(os.environ.get("WARPMILL_BUILD", ROOT / "build")) / "libwarpmill.a"
    sources = [ROOT / "bench/cost_model.c", *(ROOT / "src/plan/cost").glob("*.c"), library]
    includes = [f"-I{ROOT / name}" for name in ("include", "src", "kernels")]
    flags = ["-O3", "-fno-math-errno", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["cc", *flags, *includes, *sources, "-lm", "-ldl", "-lpthread", "-o", f"{folder}/model.so"], check=True
        )
        model = ctypes.CDLL(f"{folder}/model.so")
    model.add_plan.restype = model.is_short.restype = ctypes.c_bool
    return model


def _read_folder(name):
    for path in sorted((ROOT / "bench/sweeps" / name).glob("*.jsonl.gz")):
        yield from map(json.loads, gzip.decompress(path.read_bytes()).splitlines())


def _read_shapes(operations):
    shapes = [*_read_folder(operations)]
    if operations.startswith("short_"):
        others, unseen = _read_folder(operations.removeprefix("short_")), {*map(layer_of, _read_folder("unseen"))}
        shapes += [shape for shape in others if kind_of(shape) in ("dense", "gemm", "prenorm")]
        shapes = [shape for shape in shapes if layer_of(shape) not in unseen]
    for shape in shapes:
        yield shape
        whole = {name: us for name, us in shape["us"].items() if keeps_k_whole(name)}
        if "chained_us" in shape and kind_of(shape) == "dense" and 1 < len(whole) < len(shape["us"]):
            yield shape | {"us": whole, "is_invariant": True}


class Sweeps:
    """Arrays have an entry for each timed plan; the plans of shape i start at starts[i]. Times are logarithms."""

    def __init__(self, operations):
        """`operations` is a folder of bench/sweeps.

        A short FP8 call comes twice, the second time with only the plans of a batch-invariant call. A folder of short
        calls is followed by the dense calls of the other sweeps, which were timed only back to back.
        """
        self.model, self.shapes, self.names = _build_model(), [], []
        times, starts = [], []
        for shape in _read_shapes(operations):
            call = _timed_call(shape)
            both = {name: (us, shape.get("chained_us", shape["us"])[name]) for name, us in shape["us"].items()}
            # On a busy card, taking the small kernel's time off can leave nothing.
            names = [name for name in both if min(both[name]) > 0 and self.model.add_plan(call, name.encode())]
            if not names:
                continue
            self.shapes.append(shape)
            starts.append(len(times))
            self.names += names
            times += [both[name] for name in names]
        self.starts, self.shape_of = np.array(starts), np.repeat(np.arange(len(starts)), np.diff([*starts, len(times)]))
        self.is_short = np.array([self.model.is_short(_timed_call(shape)) for shape in self.shapes])
        self.is_in_a_model = np.array(["chained_us" in shape for shape in self.shapes])
        self.timed, self.chained = np.log(times).T
        # What is to be estimated: the time, moved by how the plan differs from the fast ones back to back.
        gain = self.chained - self.timed
        usual_gain = np.add.reduceat(gain * self.importance(self.timed), self.starts)[self.shape_of]
        self.measured = self.timed + CHAINED_SHARE * (gain - usual_gain)

    def excess(self, times):
        return times - np.minimum.reduceat(times, self.starts)[self.shape_of]

    def importance(self, times):
        """Sums to 1 over each shape. A plan far from the fastest only needs to be known as slow."""
        values = np.exp(-self.excess(times) / 0.25)
        return values / np.add.reduceat(values, self.starts)[self.shape_of]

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

    def regrets(self, estimates, times):
        """For each shape, how much longer the plan with the least estimate took than the fastest."""
        picks = self.starts + [part.argmin() for part in np.split(estimates, self.starts[1:])]
        return np.expm1(self.excess(times)[picks])
