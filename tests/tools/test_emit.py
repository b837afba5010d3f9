"""Emitted folders build with nothing but the CUDA toolkit, and give the library's results."""

import ctypes
import functools
import importlib.util
import itertools
import os
import re
import sys
from pathlib import Path

import conv_oracle
import nvidia
import pytest
import torch
from oracle import BF16, E4M3, FP16, FP32, bits
from programs import ROOT, blocks_of, cli, run
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import warpmill

M, N, K, GROUPS = 256, 384, 512, 3
KINDS = {
    "plain": "gemm --a-type fp16 --order nn --bias --activation relu",
    "batched": f"gemm --groups {GROUPS} --order tn --d-type fp32",
    "streamed": "gemm --schedule stream-k",
    "grouped": f"grouped-gemm --groups {GROUPS}",
    "segments": f"segment-gemm --groups {GROUPS} --index-type int64",
    "gradients": f"k-grouped-gemm --groups {GROUPS}",
    "int8": "gemm --b-format int8/channel/fp32 --plan broad:64x64",
    "prenorm": "hc-prenorm --groups 2",
    "fp8_dense": "fp8-gemm --accumulate --plan tall:128x128",
    "fp8_ids": f"fp8-contiguous --groups {GROUPS}",
    "fp8_offsets": f"fp8-offsets --groups {GROUPS} --b-scale-rows 1",
    "fp8_counts": f"fp8-masked --groups {GROUPS} --expected-m 20",
}
IMAGES = "--batch 2 --channels 64 --size 12,10 --k 72 --filter 3 --a-type fp16"
CONVOLUTIONS = {
    "fprop": f"conv2d-fprop {IMAGES} --activation relu",
    "dgrad": f"conv2d-dgrad {IMAGES} --stride 2 --padding 1",
    "wgrad": f"conv2d-wgrad {IMAGES}",
}
SHORT_TAPS = {"short_taps": f"conv2d-fprop {IMAGES} --channels 32 --plan broad:64x64"}
# These are built only where a GPU can run them. A plan keeps a folder's kernels few.
LARGE, TF32_IMAGES = "--m 1001 --n 1203 --k 777", "--batch 32 --channels 64 --size 14 --k 128 --filter 3 --a-type tf32"
ODD_IMAGES = "--batch 8 --channels 45 --size 30,31 --k 45 --filter 3 --padding 1 --a-type fp16"
FOR_GPUS = {
    "fp32": ("gemm --a-type fp32 --order nn --m 256 --n 384 --k 512", {"portable"}),
    "fp64": ("gemm --a-type fp64 --order nn --m 256 --n 384 --k 512", {"portable"}),
    "unaligned": (f"gemm --order nn {LARGE} --plan broad:128x128", {"broad", "repack"}),
    "transposed": (f"gemm --a-type tf32 --order tn {LARGE} --plan broad:128x96", {"broad", "repack"}),
    "odd_dgrad": (f"conv2d-dgrad {ODD_IMAGES} --plan broad:128x64", {"broad", "repack"}),
    "odd_wgrad": (f"conv2d-wgrad {ODD_IMAGES} --plan broad:64x64,stream=2", {"broad", "repack", "add_parts"}),
    "tf32_dgrad": (f"conv2d-dgrad {TF32_IMAGES} --plan broad:64x64", {"broad", "repack"}),
    "tf32_wgrad": (f"conv2d-wgrad {TF32_IMAGES} --plan broad:64x64,stream=2", {"broad", "repack", "add_parts"}),
    "few_channels": (f"conv2d-fprop {IMAGES} --channels 24 --k 32 --plan compact:32x32", {"compact", "repack"}),
}


@pytest.fixture(autouse=True)
def _for_hopper(request, monkeypatch):
    """With no GPU to run them, the kernels need only compile, which is far quicker without optimising."""
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("hopper")
    if not torch.cuda.is_available():
        monkeypatch.setenv("NVCC_APPEND_FLAGS", "--Ofast-compile=min")


@pytest.fixture(scope="module", autouse=True)
def _shared_sources_compiled_once(tmp_path_factory):
    launcher = f"sh;{ROOT}/tests/support/reuse_objects.sh;{tmp_path_factory.mktemp('objects')}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CMAKE_C_COMPILER_LAUNCHER", launcher)
        patch.setenv("CMAKE_BUILD_TYPE", "Debug")
        patch.setenv("CFLAGS", "-O1 -Wall -Werror")
        yield


def build(folder):
    """With the nvcc of NVIDIA's wheel if that is installed."""
    nvcc = [f"-DNVCC={path}" for top in nvidia.__path__ for path in Path(top).glob("cu13/bin/nvcc")]
    launcher = f"-DCMAKE_CUDA_COMPILER_LAUNCHER={os.environ['CMAKE_C_COMPILER_LAUNCHER']}"
    run("cmake", "-S", folder, "-B", folder / "build", launcher, "-DCMAKE_RULE_MESSAGES=OFF", *nvcc)
    assert not re.search(r"warning\b(?!\.c)", run("cmake", "--build", folder / "build", "--parallel", "4"))


@pytest.fixture(scope="module")
def emitted(tmp_path_factory):
    @functools.cache
    def module_of(kind):
        folder = tmp_path_factory.mktemp("emitted") / "a folder" / kind
        sizes = {"m": M, "n": N, "k": K} if kind in KINDS else {}
        line = FOR_GPUS[kind][0] if kind in FOR_GPUS else (KINDS | CONVOLUTIONS | SHORT_TAPS)[kind]
        warpmill.emit(line, **sizes, arch="sm_90a", name=kind, out=folder, torch=True)
        build(folder)
        spec = importlib.util.spec_from_file_location(kind, folder / f"{kind}.py")
        sys.modules[kind] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return module_of


@pytest.fixture
def plans_run(monkeypatch):
    """Makes a module note the plan of each of its calls. On the CPU, that is the one that an H100 would run."""

    def watch(module):
        operation, names = module._OPERATION, []
        call = operation._call

        def noting(function, *arguments):
            if function == "run":
                name = ctypes.create_string_buffer(160)
                call("plan", arguments[0], name)
                names.append(name.value.decode())
            call(function, *arguments)

        monkeypatch.setattr(operation, "_call", noting)
        return names

    return watch


def calls_of(kind, device, m=M, n=N, k=K):
    """The arguments of the emitted `run`, and the library's result. Small integers make every plan's bits equal."""
    random = torch.Generator().manual_seed(m + n + k)

    def x(*shape, dtype=BF16):
        return torch.randint(-3, 4, shape, generator=random).float().to(device, dtype)

    def scaled(*shape, rows=1):
        powers = x(*shape[:-2], -(-shape[-2] // rows), -(-k // 128), dtype=FP32).sign()
        return x(*shape, dtype=E4M3), 2**powers

    def index(*values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=device)

    if kind.startswith("fp8"):
        layout = kind.removeprefix("fp8_")
        a = scaled(*[GROUPS] * (layout == "counts"), m, k)
        b = scaled(*[GROUPS] * (layout != "dense"), n, k, rows=1 if layout == "offsets" else 128)
        if layout == "dense":
            c = x(m, n)
            yield (a, b), {"C": c}, warpmill.fp8_gemm(a, b, c=c)
            return
        values = {"ids": [2] * (m - 9) + [-1] * 9, "offsets": [0, 7, 7, m - 1], "counts": [m, 0, 9]}[layout]
        out = x(*a[0].shape[:-1], n).zero_()
        yield (a, b, index(*values)), {}, warpmill.fp8_gemm(a, b, out=out, **{layout: index(*values)})
    elif kind == "int8":
        a, b = (
            (x(m, k, dtype=torch.int8), 2 ** x(m, 1, dtype=FP32)),
            (x(n, k, dtype=torch.int8).T, 2 ** x(1, n, dtype=FP32)),
        )
        yield (a, b), {}, warpmill.gemm(a, b)
    elif kind == "prenorm":
        a, b = x(m, k), x(n, k, dtype=FP32)
        yield (a, b), {}, warpmill.prenorm_gemm(a, b, num_splits=2)
    elif kind == "gradients":
        arguments = x(k, m).T, x(k, n), index(0, 77, 77, k)
        yield arguments, {}, warpmill.k_grouped_gemm(*arguments)
    elif kind == "segments":
        arguments = x(m, k), x(GROUPS, n, k).mT, index(0, 7, 7, m, dtype=torch.int64)
        yield arguments, {}, warpmill.segment_gemm(*arguments)
        c = x(m, n)
        yield (*arguments, c, 2, 1), {}, warpmill.segment_gemm(*arguments, alpha=2, out=c.clone(), accumulate=True)
    else:
        for alpha, beta in (1, 0), (0.5, 0), (1, 2), (-2, 1):
            if kind == "grouped":
                cols = 40 if alpha == 1 else 33  # The kernel with tensor maps needs every problem to be aligned.
                a, b, c = [x(m, k), x(0, 8), x(9, 72)], [x(k, n), x(8, 8), x(72, cols)], [x(m, n), x(0, 8), x(9, cols)]
                yield (a, b, c, alpha, beta), {}, warpmill.grouped_gemm(a, b, c=c, alpha=alpha, beta=beta)
                continue
            lead, inputs = (GROUPS,) * (kind == "batched"), FP16 if kind == "plain" else BF16
            a, b, c = x(*lead, m, k, dtype=inputs), x(k, n, dtype=inputs), x(m, n, dtype=FP32 if lead else inputs)
            bias, activation = ({"bias": x(n, dtype=FP16)}, "relu") if kind == "plain" else ({}, None)
            formula = {"c": c, "alpha": alpha, "beta": beta, "activation": activation, "out_dtype": c.dtype}
            yield (a, b, c, alpha, beta), bias, warpmill.gemm(a, b, **formula, **bias)


def assert_agrees(module, kind, device, **sizes):
    for arguments, keywords, expected in calls_of(kind, device, **sizes):
        torch.testing.assert_close(module.run(*arguments, **keywords), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_results_on_tensor_cores_at_the_emitted_size_and_others(emitted, plans_run, device, kind):
    module = emitted(kind)
    plans = plans_run(module)
    assert_agrees(module, kind, device)
    chosen = cli(f"plan {KINDS[kind]} --m {M} --n {N} --k {K} --arch sm_90a").split("plan      ")[1].split()[0]
    assert plans[0].split(",stages")[0] == chosen.split(",stages")[0] or device == "cuda" or kind == "grouped"
    assert_agrees(module, kind, device, m=24, n=136, k=2048)
    assert_agrees(module, kind, device, m=1000, n=1024 if device == "cuda" else 64, k=640)
    assert not [plan for plan in plans if plan.startswith("general")]
    assert all("stream=1" in plan for plan in plans) == (kind == "streamed")


def assert_convolves(module, problem, *split):
    case, (first, second, *rest) = problem.case, problem.operands
    operands = {"fprop": (first, second), "dgrad": (first, *rest, second), "wgrad": (second, *rest, first)}
    c = problem.c.to(problem.device, memory_format=torch.channels_last)
    result = module.run(*operands[problem.which], c, *problem.geometry.values(), case.alpha, case.beta, *split)
    assert torch.equal(result, problem.run())
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", CONVOLUTIONS)
@pytest.mark.parametrize(("mode", "slices"), [("serial", 1), ("serial", 3), ("parallel", 7)])
def test_convolutions_take_cutlasss_arguments(emitted, plans_run, device, kind, mode, slices):
    module = emitted(kind)
    plans, activation = plans_run(module), "relu" if kind == "fprop" else None
    for stride, padding, dilation, alpha, beta in ((1, 1), (1, 1), (1, 1), 1, 0), ((2, 1), (3, 0), (1, 2), 0.5, 2):
        case = conv_oracle.Case(
            (7, 128, 15, 17),
            (128, 3, 3),
            stride,
            padding,
            dilation,
            form="nchw",
            alpha=alpha,
            beta=beta,
            c="own",
            activation=activation,
        )
        assert_convolves(module, conv_oracle.Problem(case, kind, device, True), mode, slices)
    assert all(plan.startswith("broad") for plan in plans)
    assert slices == 1 or all(("split=3" if mode == "serial" else "stream=2") in plan for plan in plans)


def test_convolutions_take_other_channels(emitted, plans_run, device):
    """A kernel with idle quarters has a twin that takes any."""
    plans = plans_run(emitted("short_taps"))
    for channels in 32, 16, 48, 128:
        case = conv_oracle.Case((2, channels, 9, 8), (72, 3, 3), (1, 1), (1, 1), (1, 1), c="own")
        assert_convolves(emitted("short_taps"), conv_oracle.Problem(case, "fprop", device, True))
    assert [plan.split("idle=")[1] for plan in plans] == list("2200")


@pytest.mark.parametrize("kind", FOR_GPUS)
def test_each_kernel_is_emitted(tmp_path, kind):
    line, families = FOR_GPUS[kind]
    warpmill.emit(line, arch="sm_90a", name="x", out=tmp_path)
    assert {re.sub(r"x_\d+_|_\d+x\d+", "", path.stem) for path in tmp_path.glob("*.cu")} == {*families, "general"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"), [("fp32", FP32), ("fp64", torch.float64), ("unaligned", BF16), ("transposed", FP32)]
)
def test_plain_types_and_copies(emitted, plans_run, kind, dtype):
    """TF32 would round the operands of the first two."""
    plans, is_plain = plans_run(emitted(kind)), kind.startswith("fp")
    for (m, n, k), beta in itertools.product([(256, 384, 512), *[(1001, 1203, 777)] * (not is_plain)], (0, 2)):
        a, b, c = (torch.randint(-3, 4, shape, device="cuda").to(dtype) for shape in ((m, k), (k, n), (m, n)))
        a += is_plain * 2**-12
        a = a.T.contiguous().T if kind == "transposed" else a
        result = emitted(kind).run(a, b, c, 0.5, beta)
        assert torch.equal(result, (0.5 * a.double() @ b.double() + beta * c).to(dtype))
        assert torch.equal(result, warpmill.gemm(a, b, c=c, alpha=0.5, beta=beta, tf32=kind == "transposed"))
    assert {plan.split(":")[0] for plan in plans} == {"portable" if is_plain else "broad"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fprop", "odd_dgrad", "odd_wgrad", "tf32_dgrad", "tf32_wgrad", "few_channels"])
def test_convolutions_on_copies(emitted, plans_run, kind):
    plans, is_tf32, is_compact = plans_run(emitted(kind)), kind.startswith("tf32"), kind == "few_channels"
    x, filters = ((32, 64, 14, 14), 128) if is_tf32 else ((8, 21, 30, 31), 32) if is_compact else ((8, 45, 30, 31), 45)
    types = {"dtype": FP32 if is_tf32 else FP16, "tf32": is_tf32, "activation": "relu" if kind == "fprop" else None}
    for beta in 0, 2:
        case = conv_oracle.Case(x, (filters, 3, 3), (1, 1), (1, 1), (1, 1), alpha=0.5, beta=beta, c="own", **types)
        assert_convolves(emitted(kind), conv_oracle.Problem(case, "fprop" if is_compact else kind[-5:], "cuda", True))
    assert {plan.split(":")[0] for plan in plans} == {"compact" if is_compact else "broad"}


def test_aligned_lists_get_the_librarys_kernel_with_tensor_maps(emitted, plans_run, device):
    """Only that one stages its results."""
    plans = plans_run(emitted("grouped"))
    assert_agrees(emitted("grouped"), "grouped", device)
    assert ["staging=0" not in plan for plan in plans] == [True, False, True, False]
    if device == "cuda":
        (a, b, *_), _, expected = next(calls_of("grouped", device))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = emitted("grouped").run(a, b)
        graph.replay()
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_bad_table_on_the_host_is_refused(emitted):
    x, launch = ones(8, 8), emitted("grouped")._OPERATION._launch
    in_place = torch.tensor([[8, 8, 8, *[x.data_ptr(), 8, 1] * 4]])
    for table, words in (in_place[:, :14], "must be an array"), (in_place, "overlaps"), (-in_place, "a.0."):
        with pytest.raises(ValueError, match=words):
            launch(x, {"table": table}, table_is_on_host=1)
    assert (x == 1).all()


@pytest.mark.parametrize("kind", KINDS | CONVOLUTIONS)
def test_the_example(emitted, device, kind):
    folder = Path(emitted(kind).__file__).parent
    text = run(folder / "build" / f"{kind}_example", **{"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    ones = K + (kind in ("plain", "fp8_dense")) if kind != "prenorm" else K // 2
    ones = {"fprop": 9 * 64, "dgrad": 72, "wgrad": 2 * 10 * 8}.get(kind, ones)
    dtype = FP16 if kind in CONVOLUTIONS else {"plain": FP16, "batched": FP32, "prenorm": FP32}.get(kind, BF16)
    expected = bits(torch.tensor([float(ones)]).to(dtype)).item()
    assert text == f"On the {'host' if device == 'cpu' else 'GPU'}, the first result has the bits {expected:#x}\n"


CALLER = """#include <stdio.h>
#include "streamed.h"
void call(void *a, void *b, void *d, int m, int n, int k, void *workspace, int workspace_bytes, void *stream) {{
{}}}
"""


def test_the_c_in_the_docs(emitted, device, tmp_path):
    """It is for a GPU, and is only built without one."""
    folder, source = Path(emitted("streamed").__file__).parent, tmp_path / "caller.c"
    source.write_text(CALLER.format(*blocks_of("c", "docs/emit.md")).replace("my_gemm", "streamed"))
    flags = "-shared", "-fPIC", "-Wall", "-Werror", f"-I{folder}", f"-Wl,--no-undefined,-rpath,{folder / 'build'}"
    assert not run("cc", *flags, source, folder / "build/libstreamed.so", "-o", tmp_path / "caller.so")
    if device == "cuda":
        a, b = torch.ones(M, K, dtype=BF16, device=device), torch.ones(N, K, dtype=BF16, device=device)
        d, workspace = a.new_zeros(M, N), a.new_empty(2**25)
        *operands, room = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, d, workspace))
        ctypes.CDLL(str(tmp_path / "caller.so")).call(*operands, M, N, K, room, workspace.nbytes, None)
        assert (d == K).all()


@pytest.mark.filterwarnings("ignore:plain. these sizes")
def test_odd_and_empty_sizes(emitted, plans_run, device):
    plans = plans_run(emitted("plain"))
    assert_agrees(emitted("plain"), "plain", device, m=5, n=77, k=523)
    assert all(plan.startswith("broad") for plan in plans)  # on copies
    plans.clear()
    assert_agrees(emitted("plain"), "plain", device, m=5, n=8, k=0)
    assert_agrees(emitted("plain"), "plain", device, m=0, n=8, k=8)
    assert set(plans) == {"general", "none"}


@pytest.mark.gpu
def test_it_runs_on_the_callers_stream_and_warns_of_the_general_kernel(emitted):
    (a, b, *_), _, expected = next(calls_of("streamed", "cuda"))
    graph, zeros = torch.cuda.CUDAGraph(), torch.zeros_like(a)
    with torch.cuda.graph(graph):
        result = emitted("streamed").run(zeros, b)
    zeros.copy_(a)
    graph.replay()
    assert torch.equal(result, expected)
    with pytest.warns(UserWarning, match="slow general kernel"):
        emitted("streamed").run(a, b[:, :3])


def test_bad_arguments(emitted):
    a, b, module = torch.ones(8, 16, dtype=BF16), torch.ones(16, 8, dtype=BF16), emitted("streamed")
    for arguments, keywords, words in [
        ((a, a), {}, "a has shape"),
        ((a, b.half()), {}, "b is torch.float16 on cpu: it must be a tensor of torch.bfloat16"),
        ((a[None], b), {}, "it must have 2 dimensions"),
        ((a, b), {"beta": 1}, "C is left out"),
        ((a, b, a, 1, 1), {}, "c has shape"),
        ((a, b), {"bias": b[0]}, "check bias"),
    ]:
        with pytest.raises(ValueError, match=words):
            module.run(*arguments, **keywords)
    with pytest.raises(ValueError, match="problem 1 must be"):
        emitted("grouped").run([a, a], [b, a])
    with pytest.raises(ValueError, match="index"):
        emitted("segments").run(a, b, torch.tensor([0, 9]))


def ones(*shape, device="cpu", dtype=BF16):
    return torch.ones(shape, dtype=dtype, device=device)


quiet = pytest.mark.filterwarnings("ignore:.*slow general kernel")


@quiet
def test_c_is_added_unless_beta_says_otherwise(emitted, device):
    x, index = ones(8, 8, device=device), torch.tensor([0, 8], device=device)
    image, taps = ones(1, 8, 1, 1, device=device, dtype=FP16), ones(8, 8, 1, 1, device=device, dtype=FP16)
    for keywords, expected in ({}, 9), ({"beta": 0}, 8), ({"beta": 2}, 10):
        for result in (
            emitted("streamed").run(x, x, x, **keywords),
            *emitted("grouped").run([x], [x], [x], **keywords),
            emitted("segments").run(x, x[None], index, x, **keywords),
            emitted("fprop").run(image, taps, image, padding=(0, 0), **keywords),
            emitted("dgrad").run(image.shape, image, taps, image, padding=(0, 0), **keywords),
        ):
            assert result.unique().tolist() == [expected]


@pytest.mark.parametrize("kind", ["plain", "grouped", "segments", "prenorm", "fp8_dense"])
def test_only_the_backward_pass_raises(emitted, device, kind):
    arguments, keywords, expected = next(calls_of(kind, device))
    floats = [t for t in tree_leaves((arguments, keywords)) if torch.is_tensor(t) and t.dtype in (BF16, FP16, FP32)]
    for tensor in floats:
        tensor.requires_grad_()
        results = emitted(kind).run(*arguments, **keywords)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        with pytest.raises(NotImplementedError, match=f"{kind}.run has no gradient"):
            sum(t.sum() for t in (tensor, *tree_leaves(results))).backward()
        with torch.no_grad():
            assert not any(t.requires_grad for t in tree_leaves(emitted(kind).run(*arguments, **keywords)))
        tensor.requires_grad_(False)


@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*torch.jit")
def test_no_other_gradient_is_lost(emitted):
    x, image = ones(8, 8), ones(8, 8, 3, 3, dtype=FP16).requires_grad_()
    for result in (
        emitted("fprop").run(image, image).relu_(),
        emitted("prenorm").run(ones(8, 512).requires_grad_(), ones(8, 512, dtype=FP32))[1],
        emitted("streamed").run(x, x, alpha=torch.tensor(2.0, requires_grad=True)),
    ):
        with pytest.raises(NotImplementedError, match="has no gradient"):
            result.sum().backward()
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="has no gradient"):
        emitted("streamed").run(x, forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_would_miss_the_call_is_refused(emitted):
    class Square(torch.nn.Module):
        def forward(self, x):
            return call(x, x)

    call, square, x = emitted("streamed").run, Square(), ones(8, 8)
    for attempt in (
        make_fx(square),
        make_fx(square, tracing_mode="fake"),
        make_fx(square, pre_dispatch=True),
        lambda x: torch.jit.trace(square, x),
        lambda x: torch.export.export(square, (x,), strict=False),
        lambda x: torch.vmap(square)(x[None]),
        lambda x: torch.func.jvp(square, (x,), (x,)),
        torch.func.grad(square),
        torch.func.functionalize(square),
    ):
        with pytest.raises(NotImplementedError, match="cannot see streamed"):
            attempt(x)
    for tensor in FakeTensorMode().from_tensor(x), torch._to_functional_tensor(x), x.to_sparse():
        with pytest.raises(TypeError, match=r"b is a .* it must be plain"):
            call(x, tensor)


@quiet
def test_lazy_and_pending_tensors_give_their_values(emitted, device):
    call, x = emitted("streamed").run, ones(8, 8, device=device)
    assert call(x._neg_view(), x, x._neg_view()).unique().tolist() == [-9]
    assert call(x, torch._efficientzerotensor(8, 8, dtype=BF16, device=device), x).unique().tolist() == [1]
    assert call(AsyncCollectiveTensor(x)[2:], x).unique().tolist() == [8]
    pending = AsyncCollectiveTensor(x)
    assert call(x, pending).unique().tolist() == [8]
    assert pending.completed


@quiet
def test_torch_compile(emitted, device):
    call, x = emitted("streamed").run, ones(8, 8, device=device)
    layer = torch.compile(lambda x, w: x + call(x * 2, w, x), backend="aot_eager")
    assert layer(x, x).unique().tolist() == [18]
    result = layer(-x, torch.nn.Parameter(x))
    assert result.unique().tolist() == [-18]
    with pytest.raises(NotImplementedError, match="has no gradient"):
        result.sum().backward()


@quiet
def test_status_gets_a_new_version(emitted, device):
    x, status = ones(8, 8, device=device), torch.zeros(1, dtype=torch.int32, device=device)
    call = functools.partial(emitted("segments").run, x, x[None], torch.tensor([0, 9], device=device))
    call(status=status)
    assert status.item()
    assert status._version
    with pytest.raises(TypeError, match="status is a lazy"):
        call(status=status._neg_view())
    with torch.inference_mode():
        call(status=torch.zeros_like(status))


@quiet
def test_no_result_shows_earlier_memory(emitted, device, monkeypatch):
    """New memory is NaN here. The FP8 calls have rows in no group."""
    x, empty = ones(8, 8, device=device), torch.empty
    image, tap = ones(1, 8, 2, 2, device=device, dtype=FP16), ones(8, 8, 1, 1, device=device, dtype=FP16)
    monkeypatch.setattr(torch, "empty", lambda *sizes, **rest: empty(*sizes, **rest).fill_(torch.nan))
    for kind in "fp8_ids", "fp8_offsets", "fp8_counts":
        assert_agrees(emitted(kind), kind, device, m=24)
    index = torch.tensor([2, 5], device=device)
    assert emitted("segments").run(x, x[None], index)[:, 0].tolist() == [0, 0, 8, 8, 8, 0, 0, 0]
    assert not emitted("streamed").run(x[:, :0], x[:0]).any()
    assert emitted("dgrad").run((1, 8, 4, 4), image, tap, stride=(2, 2), padding=(0, 0)).unique().tolist() == [0, 8]
    assert not emitted("wgrad").run(tap.shape, image[:0], image[:0], padding=(0, 0)).any()


def test_it_stands_alone_and_names_its_generator(emitted):
    folder = Path(emitted("fp8_dense").__file__).parent
    files = [
        path
        for path in folder.rglob("*")
        if path.is_file() and not {"build", "__pycache__"} & {*path.parts[len(folder.parts) :]}
    ]
    assert len(files) > 40
    assert all(f"Warpmill {warpmill.__version__}" in path.read_text().split("\n")[0] for path in files)
    library = folder / "build/libfp8_dense.so"
    exported = re.findall(r" [A-Z] (\w+)", run("nm", "--dynamic", "--defined-only", library))
    assert exported == [f"fp8_dense_{name}" for name in ("defaults", "error", "plan", "run", "workspace")]
    assert not re.search("warpmill|nvrtc", run("readelf", "--dynamic", library))


def test_the_module_builds_itself_whenever_it_is_emitted_anew(tmp_path, monkeypatch):
    for home in (path.parents[1] for top in nvidia.__path__ for path in Path(top).glob("cu13/bin/nvcc")):
        monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path)
    library, a, b = tmp_path / "build/libexact.so", -torch.ones(1, 3), torch.ones(3, 1)
    problem = {"m": 8, "n": 8, "k": 8, "a_type": "fp32", "arch": "sm_80", "plan": "general"}
    emit = functools.partial(warpmill.emit, "gemm", **problem, name="exact", out=tmp_path, torch=True, force=True)

    emit(activation="tanh")
    module = importlib.import_module("exact")
    outdated = module.run
    emit()
    first = module.run
    assert first(a, b).item() == -3
    with pytest.raises(RuntimeError, match="was emitted again"):
        outdated(a, b)

    built = library.read_bytes()
    emit(activation="relu")
    assert not library.exists()
    library.write_bytes(built)  # as if the new sources had been copied into an old folder
    assert (module.run(a, b).item(), first(a, b).item()) == (0, -3)

    monkeypatch.setenv("PATH", "")  # What is built needs no CMake.
    emit(activation="relu")
    assert module.run(a, b).item() == 0
    with (tmp_path / "support/launcher.c").open("a") as source:
        source.write("/* edited */")
    emit(activation="relu")
    assert not library.exists()


@pytest.mark.parametrize("name", ["", "2fast", "my-gemm", "a b", "int", "é", "../x", "x" * 65, "wm_gemm", "warpmill"])
def test_a_bad_name_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=f'--name is "{name}"'):
        warpmill.emit("gemm", m=8, n=8, k=8, name=name, out=tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_only_force_overwrites(tmp_path):
    line = f"emit gemm --m 8 --n 8 --k 8 --name mine --out {tmp_path}"
    (tmp_path / "mine.h").write_text("precious")
    assert "mine.h exists: only --force overwrites it" in cli(line, status=2)
    assert "--m is 0" in cli(f"{line} --force --m 0", status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]
    assert "mine_run" in cli(f"{line} --force")
    assert "mine_run" in (tmp_path / "mine.h").read_text()
    assert not (tmp_path / "mine.py").exists()
