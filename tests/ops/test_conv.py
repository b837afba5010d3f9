"""The three passes of a convolution, by both oracles."""

import functools
import itertools
import math
import random
import re

import conv_cases
import pytest
import torch
from conv_oracle import PASSES, Case, Problem
from oracle import BF16, FP16, FP32, same_bits
from torch.nn import functional

import warpmill

each_pass = pytest.mark.parametrize("which", PASSES)


def plans_to_force(problem, name):
    """Every candidate of a shape; and of a feature, the largest tile in each way that a family has to store results."""
    by_size = sorted(problem.plans(), key=lambda plan: math.prod(map(int, re.findall(r"[:x](\d+)", plan))))
    return (
        by_size
        if name in conv_cases.SHAPES
        else {tuple(re.findall(r"^\w+|split=1|stream=0", plan)): plan for plan in by_size}.values()
    )


@each_pass
@pytest.mark.parametrize("name", conv_cases.ALL)
def test_every_candidate_plan(device, which, name):
    for exact in (True, False):
        problem = Problem(conv_cases.ALL[name], which, device, exact)
        for plan in [None, *(plans_to_force(problem, name) if device == "cuda" else [])]:
            problem.run(plan=plan)


@each_pass
@pytest.mark.parametrize("channels", [(3, 16), (45, 3), (64, 72)], ids=str)
def test_strides_paddings_and_dilations(device, which, channels):
    for stride, padding, dilation, taps in itertools.product((1, 2, 3), (0, 1, 4), (1, 2, 3), (1, 2, 3)):
        case = Case((2, channels[0], 9, 7), (channels[1], taps, 4 - taps), stride, padding, dilation)
        Problem(case, which, device, True).run()


@each_pass
def test_random_geometry(device, which):
    draw = random.Random(which)
    for _ in range(60):
        size, taps, stride, padding, dilation = (
            (draw.randint(low, high), draw.randint(low, high))
            for low, high in ((1, 21), (1, 5), (1, 5), (0, 6), (1, 3))
        )
        size = [max(s, (t - 1) * d + 1 - 2 * p) for s, t, p, d in zip(size, taps, padding, dilation, strict=True)]
        inputs, outputs = (draw.choice((1, 3, 8, 16, 45, 64, 72)) for _ in range(2))
        case = Case((draw.randint(1, 3), inputs, *size), (outputs, *taps), stride, padding, dilation)
        Problem(case, which, device, True).run(sm_budget=draw.choice((None, None, 1, 5)))


@pytest.mark.parametrize("which", PASSES[:2])
def test_the_compact_kernel_takes_few_channels_as_they_lie(which):
    def plan(channels, **settings):
        x, w = (
            torch.empty(n, size, size, channels, dtype=FP16).permute(0, 3, 1, 2)
            for n, size in ((32, 56), (channels, 3))
        )
        call = (warpmill.conv2d, x, w) if which == "fprop" else (warpmill.conv2d_dgrad, x.shape, w, x)
        return warpmill.plans(*call, padding=1, arch="sm_90a", **settings)[0]

    for channels in 8, 24, 32, 40:
        assert (plan(channels).name.split(":")[0], plan(channels).workspace_bytes) == ("compact", 0)
    assert plan(64).name.startswith("broad")
    assert plan(32, batch_invariant=True).name.startswith("broad")
    with pytest.raises(NotImplementedError, match="the filters are too large"):
        plan(128, plan="compact:32x32")


@pytest.mark.gpu
@pytest.mark.parametrize("which", PASSES[:2])
def test_the_compact_kernel_in_random_geometry(which):
    draw = random.Random(which)
    for _ in range(40):
        size, taps, stride, padding, dilation = (
            (draw.randint(low, high), draw.randint(low, high))
            for low, high in ((10, 25), (1, 4), (1, 3), (0, 4), (1, 3))
        )
        inputs, outputs = (draw.choice((8, 24, 40)) for _ in range(2))
        form = draw.choice(("dense", "sliced", "cropped"))
        case = Case(
            (draw.choice((1, 9)), inputs, *size), (outputs, *taps), stride, padding, dilation, form=form, d_form=form
        )
        plan = draw.choice(("compact:32x32", "compact:16x8,warps=5"))
        Problem(case, which, "cuda", True).run(plan=plan, sm_budget=draw.choice((None, 1, 5)))


@pytest.mark.gpu
@pytest.mark.parametrize("which", PASSES[:2])
@pytest.mark.parametrize("tile", ["16x8", "32x16", "16x32", "32x64"])
def test_the_compact_kernel_on_odd_pixels(which, tile):
    draw = random.Random(which + tile)
    for _ in range(12):
        taps, stride = draw.choice(((1, 2), (2, 1), (3, 2)))
        inputs, outputs = (draw.choice((9, 14, 28, 45, 67)) for _ in range(2))
        forms = {name: draw.choice(("dense", "dense", "sliced", "misaligned", "nchw")) for name in ("form", "d_form")}
        formula = draw.choice(({}, {"d_type": FP32, "c": "out", "beta": 2, "bias": True}))
        case = Case((2, inputs, 13, 9), (outputs, taps, 1), stride, taps // 2, **forms, **formula)
        Problem(case, which, "cuda", True).run(plan=f"compact:{tile}")


@pytest.mark.gpu
@pytest.mark.parametrize("formula", [{}, {"c": "out", "beta": 2, "bias": True}], ids=["plain", "formula"])
def test_a_stems_results_that_start_anywhere(formula):
    for outputs, form in itertools.product((1, 2, 33, 63, 64, 65, 132), ("dense", "sliced", "misaligned", "nchw")):
        Problem(Case((2, 5, 11, 27), (outputs, 3, 2), d_form=form, **formula), "fprop", "cuda", True).run(plan="stem")


@pytest.mark.parametrize("which", PASSES[:2])
def test_a_short_tap_leaves_quarters_of_its_strip_idle(which):
    def plan(channels, **settings):
        sizes = (channels, 192) if which == "fprop" else (192, channels)
        problem = Problem(Case((1, sizes[0], 9, 9), (sizes[1], 5, 5)), which, "cpu", True)
        return warpmill.plans(problem.function, *problem.operands, **{"arch": "sm_90a"} | settings)[0].name

    assert [plan(channels).split("idle=")[1] for channels in (16, 24, 32, 48, 56, 96)] == list("322100")
    assert plan(32, plan="broad:64x64,idle=1").endswith("idle=1")
    with pytest.raises(NotImplementedError, match="only quarters that the taps of an fprop or dgrad leave empty"):
        plan(40, plan="broad:64x64,idle=2")


@pytest.mark.parametrize(("dtype", "tf32"), [(FP32, True), (FP32, False), (torch.float64, False)], ids=str)
def test_a_wgrad_of_single_pixels_is_a_gemm(dtype, tf32):
    x, y = (torch.empty(12, 14, 11, channels, dtype=dtype) for channels in (384, 96))
    operands = x.permute(0, 3, 1, 2), (96, 384, 1, 1), y.permute(0, 3, 1, 2)
    of_wgrad = warpmill.plans(warpmill.conv2d_wgrad, *operands, tf32=tf32, arch="sm_90a")
    of_gemm = warpmill.plans(warpmill.gemm, y.view(-1, 96).T, x.view(-1, 384), tf32=tf32, arch="sm_90a")
    assert of_wgrad == of_gemm


def test_pixels_that_a_stride_skips_are_not_copied():
    x, w = torch.empty(32, 256, 56, 56, dtype=FP16), torch.empty(512, 256, 1, 1, dtype=FP16)
    strided, plain = (warpmill.plans(warpmill.conv2d, x, w, stride, arch="sm_90a")[0] for stride in (2, 1))
    assert (strided.workspace_bytes, plain.workspace_bytes) == (x.nbytes // 4, x.nbytes)


@pytest.mark.gpu
@pytest.mark.parametrize("slices", [17, 48, 49, 131])
def test_lanes_that_share_many_parts(slices):
    case = Case((9, 40, 50, 41), (24, 1, 1), d_type=FP32, c="out", beta=2)
    Problem(case, "wgrad", "cuda", True).run(split_k_mode="parallel", split_k_slices=slices)


def test_dilation_counts_once(device):
    x, weight = torch.ones(1, 1, 8, 8, device=device), torch.ones(1, 1, 3, 3, device=device)
    assert warpmill.conv2d(x, weight, dilation=2).tolist() == [[[[9.0] * 4] * 4]]


@each_pass
@pytest.mark.parametrize("name", ["wide", "strided", "channels_45", "stem"])
def test_both_ways_to_split_k_are_right_and_repeatable(device, which, name):
    problem = Problem(conv_cases.ALL[name], which, device, False)
    for mode, slices in itertools.product(("serial", "parallel"), (None, 1, 3, 7, 100)):
        first, *others = (
            problem.run(split_k_mode=mode, split_k_slices=slices) for _ in range(1 + 2 * (device == "cuda"))
        )
        assert all(same_bits(first, other) for other in others)


@each_pass
def test_the_slices_asked_for_are_planned(which):
    problem = Problem(conv_cases.ALL["wide"], which, "cpu", True)

    def plan(mode, slices):
        call = problem.new_call(split_k_mode=mode, split_k_slices=slices)[1]
        return warpmill.plans(problem.function, *problem.operands, arch="sm_90a", **call)[0]

    assert (plan("serial", 7).cluster_blocks, plan("serial", 7).workspace_bytes) == (7, 0)
    assert plan("parallel", 3).workspace_bytes >= 3 * 4 * problem.reference.numel()
    assert plan("parallel", 3).blocks % 3 == 0
    assert "split=1," in plan("parallel", 1).name
    assert plan("parallel", 1).workspace_bytes == 0


@each_pass
@pytest.mark.parametrize("name", ["strided", "channels_45", "stem"])
def test_an_infinity_reaches_only_its_own_results(device, which, name):
    """Padded taps and overhanging tiles must be left out, and not multiplied by zero."""
    case = conv_cases.ALL[name]
    problem = Problem(Case(case.x, case.w, case.stride, 0, case.dilation), which, device, True)
    operands = [t for t in problem.operands if isinstance(t, torch.Tensor)]
    for tensor in operands:
        tensor.fill_(1)
    image = operands[which == "dgrad"]
    image[0, :, -1, -1] = image[1, 0, 4, 2] = torch.inf
    by_torch = {"fprop": functional.conv2d, "dgrad": torch.nn.grad.conv2d_input, "wgrad": torch.nn.grad.conv2d_weight}
    wide = [t.double().cpu() if isinstance(t, torch.Tensor) else t for t in problem.operands]
    problem.reference = by_torch[which](*wide, **problem.geometry).to(device)
    problem.run()


@pytest.mark.parametrize("which", PASSES[:2])
@pytest.mark.parametrize("name", ["wide", "channels_45", "stem"])
def test_batch_invariance(device, which, name):
    problem = Problem(conv_cases.ALL[name], which, device, False)
    whole = problem.run(batch_invariant=True)
    first, weight, *gradient = problem.operands
    one = (first[1:2], weight) if which == "fprop" else ((1, *first[1:]), weight, gradient[0][1:2])
    assert same_bits(problem.function(*one, **problem.geometry, batch_invariant=True, sm_budget=3), whole[1:2])


@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
@pytest.mark.parametrize("sizes", [(0, 64, 64), (2, 0, 64), (2, 64, 0), (0, 3, 8)], ids=str)
def test_empty_sums_are_zero(device, sizes, dtype):
    n, c, k = sizes
    x, w, y = (torch.ones(shape, dtype=dtype, device=device) for shape in ((n, c, 5, 5), (k, c, 3, 3), (n, k, 3, 3)))
    results = warpmill.conv2d(x, w), warpmill.conv2d_dgrad(x.shape, w, y), warpmill.conv2d_wgrad(x, w.shape, y)
    for result, like in zip(results, (y, x, w), strict=True):
        assert torch.equal(result, torch.zeros_like(like))


@each_pass
def test_gradients_of_any_order(device, which):
    problem = Problem(Case((2, 2, 5, 4), (3, 2, 3), (2, 1), 1, (2, 1), torch.float64), which, device, False)
    tensors = [t.clone() for t in problem.operands if isinstance(t, torch.Tensor)]
    tensors += [problem.c[0].to(device), problem.bias.to(device)]

    def function(*given):
        rest = iter(given)
        operands = [next(rest) if isinstance(t, torch.Tensor) else t for t in problem.operands]
        formula = {"c": next(rest), "bias": next(rest), "alpha": 0.5, "beta": -2, "activation": "silu"}
        return problem.function(*operands, **problem.geometry, **formula)

    inputs = [t.requires_grad_() for t in tensors]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu"])
def test_a_layer_trains_as_torchs_does(device, activation):
    draw = functools.partial(torch.randint, -2, 3, generator=torch.Generator().manual_seed(0))
    ours = [draw(shape).to(device, BF16).requires_grad_() for shape in ((2, 64, 6, 7), (40, 64, 3, 3), (40,))]
    theirs = [t.detach().double().requires_grad_() for t in ours]
    leak = {"negative_slope": 0.25} if activation == "leaky_relu" else {}
    warpmill.conv2d(*ours[:2], 2, 1, bias=ours[2], activation=activation, **leak).sum().backward()
    slope = {None: 1, "relu": 0, "leaky_relu": 0.25}[activation]
    functional.leaky_relu(functional.conv2d(*theirs, 2, 1), slope).sum().backward()
    assert all(torch.equal(a.grad, b.grad.to(BF16)) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.gpu
def test_channels_last_is_used_in_place_and_a_graph_can_capture_it():
    problem = Problem(conv_cases.ALL["strided"], "fprop", "cuda", True)
    graph, call = torch.cuda.CUDAGraph(), problem.new_call(split_k_slices=1)[1]
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    warpmill.conv2d(*problem.operands, **call)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    with torch.cuda.graph(graph):
        result = warpmill.conv2d(*problem.operands, **problem.geometry, split_k_mode="parallel", split_k_slices=2)
    problem.operands[0].neg_()
    graph.replay()
    assert torch.equal(result, -problem.reference.half())


def test_bad_input():
    x, w, y, out = torch.ones(2, 3, 8, 8), torch.ones(4, 3, 3, 3), torch.ones(2, 4, 6, 6), torch.zeros(2, 4, 6, 6)
    for arguments, words in [
        ({"x": x[0]}, r"x has shape \[3, 8, 8\]: it must have 4 dimensions"),
        ({"weight": w[:, :2]}, r"w has shape \[4, 2, 3, 3\]: it must be \[K, x's C, R, S\]"),
        ({"weight": w.half()}, "w has type FP16: it must be FP32"),
        ({"weight": w[:, :, :0]}, "have a tap"),
        ({"stride": 0}, r"stride is \[0, 0\]"),
        ({"stride": (1, 1, 1)}, r"stride is \(1, 1, 1\): it must be one or two integers"),
        ({"stride": 2}, r"y has shape \[2, 4, 6, 6\]: it must be \[N, K, P, Q\], which is \[2, 4, 3, 3\]"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "same"}, "padding is 'same'"),
        ({"dilation": 4}, r"with dilation \[4, 4\] it must fit in x"),
        ({"bias": torch.ones(3)}, r"bias has shape \[3\]"),
        ({"c": x, "beta": 1}, "c has shape"),
        ({"beta": 1}, "c is left out"),
        ({"split_k_mode": "both"}, "split_k_mode is 'both'"),
        ({"split_k_slices": 2}, "needs a split_k_mode"),
        ({"split_k_mode": "serial", "batch_invariant": True}, "cannot cut K"),
        ({"x": out[:, :3], "padding": 1}, "overlaps x"),
        ({"x": x.clone().requires_grad_()}, "an input requires a gradient"),
    ]:
        with pytest.raises(ValueError, match=words):
            warpmill.conv2d(**{"x": x, "weight": w, "out": out} | arguments)
    with pytest.raises(NotImplementedError, match=r"may pass 2\^29"):
        warpmill.conv2d(x, w, padding=2**29, out=out)
    with pytest.raises(ValueError, match=r"y has shape \[2, 4, 6, 6\]"):
        warpmill.conv2d_dgrad((2, 3, 9, 8), w, y)
    with pytest.raises(ValueError, match=r"weight_size is \(4, 3\)"):
        warpmill.conv2d_wgrad(x, (4, 3), y)
    assert not out.any()
