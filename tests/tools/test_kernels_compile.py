"""Compiles kernels with no GPU, and fails on what would make them slow: spills, and wgmma that ptxas has serialised.

The covering set has every tile in its plain, paired and split forms, and each other feature on the tile with the most
registers that the planner allows it. WARPMILL_TEST_ALL_KERNELS=1 compiles every candidate of every case instead.
"""

import dataclasses
import functools
import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import cases
import conv_cases
import conv_oracle
import formats
import four_bit
import gemm_cases
import gemm_oracle
import moe_oracle
import mqa_oracle
import prenorm_oracle
import pytest
import torch
from compiler_logs import faults, faults_in_cache
from oracle import BF16, FP16, Case, Problem
from programs import BUILD, EMULATION, ROOT, cli, run

import warpmill
from warpmill import _core


def gemm_problem(case):
    return gemm_oracle.Problem(case, "cpu", True)


def assert_clean(jobs, arch="sm_90a"):
    """Each job is a problem and a plan."""
    assert jobs
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        logs = list(pool.map(lambda job: job[0].compile(job[1], arch).log, jobs))
    assert not {plan: faults(log) for (_, plan), log in zip(jobs, logs, strict=True) if faults(log)}


def form_of(plan):
    """The family, tile rows and columns, whether it splits K, its pairing, its staging and the rest of its kernel."""
    family, rows, cols = re.match(r"(\w+):(\d+)x(\d+)", plan).groups()
    settings = defaultdict(int, {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", plan)})
    rest = settings["stream"] > 0, settings["warps"], settings["rows"], settings["depth"]
    return family, int(rows), int(cols), settings["split"] > 1, settings["pair"], settings["staging"], *rest


def distinct(problems, key):
    jobs = [(problem, plan) for problem in problems for plan in sorted(problem.plans()) if ":" in plan]
    return list({key(form_of(plan)): (problem, plan) for problem, plan in jobs}.values())


def largest_of_each(problem, key):
    jobs = distinct([problem], lambda form: form)
    jobs.sort(key=lambda job: form_of(job[1])[1] * form_of(job[1])[2])
    return list({key(form_of(plan)): (problem, plan) for _, plan in jobs}.values())


def test_every_tile():
    problems = [Problem(Case("dense", (m,), 392, 1024), "cpu", True) for m in (8, 16, 32, 300)]
    assert_clean(distinct(problems, lambda form: form[:4] if form[1:3] < (256, 128) else form))


@pytest.mark.parametrize("name", [*cases.FEATURES, "ids_small", "offsets_small", "counts_capacity_16"])
def test_each_feature_on_the_largest_tiles(name):
    assert_clean(largest_of_each(Problem(cases.ALL[name], "cpu", True), lambda form: (form[0], form[3])))


def test_every_broad_tile():
    problems = [gemm_problem(gemm_oracle.Case("dense", (m,), 1000, 1024)) for m in (8, 16, 32, 300)]
    assert_clean(distinct(problems, lambda form: form[:3] if form[1:3] != (128, 256) else form))


@pytest.mark.parametrize(
    "name", [*gemm_cases.FEATURES, "tn", "ids", "k_groups", "shrink_many_rows", "expand_many_rows"]
)
def test_each_feature_of_gemm_on_the_largest_tiles(name):
    problem = gemm_problem(gemm_cases.ALL[name])
    assert_clean(largest_of_each(problem, lambda form: form[0]) or [(problem, "general")])


@pytest.mark.parametrize("shape", prenorm_oracle.SHAPES[2:], ids=str)
def test_prenorm_at_each_depth(shape):
    assert_clean(largest_of_each(prenorm_oracle.Prenorm("cpu", True, *shape), lambda form: (form[0], form[-1])))


def test_the_shrink_kernel_on_odd_rows():
    problem = gemm_problem(gemm_oracle.Case("dense", (32,), 16, 777, a_form="plain", b_form="transposed"))
    assert_clean([(problem, "shrink:32x16,warps=4,depth=64"), (problem, "shrink:32x32,warps=4,depth=32")])


def test_grouped_gemm():
    for size in 512, 511:  # by tensor maps, and by threads
        a = [torch.empty(size, size, dtype=BF16)]
        assert not faults(warpmill.precompile(warpmill.grouped_gemm, a, a, arch="sm_90a").log)


@pytest.mark.parametrize("layout", ["dense", "ids"])
def test_quantising_inside(layout):
    problem = Problem(Case(layout, (20,), 392, 1024), "cpu", True)
    problem.a = torch.empty(20, 1024, dtype=BF16)
    assert_clean(distinct([problem], lambda form: form))


@pytest.mark.parametrize("which", conv_oracle.PASSES)
def test_convolutions(which):
    wide, formula, odd, stem = (
        conv_oracle.Problem(conv_cases.ALL[name], which, "cpu", True)
        for name in ("wide", "formula", "channels_45", "stem")
    )
    jobs = [
        (wide, "broad:128x256,pair=2"),
        (wide, "broad:192x192,split=2"),
        (formula, "broad:128x128"),
        (odd, "portable:128x128"),
    ]
    if which != "wgrad":
        few = conv_oracle.Problem(conv_cases.ALL["formula_of_few"], which, "cpu", True)
        jobs += [(few, "compact:32x32"), (few, "compact:32x64")]
    assert_clean([*jobs, (stem, next(plan for plan in stem.plans() if plan.startswith("stem")))])


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100a", "sm_120"])
def test_the_kernels_of_every_other_card(arch):
    stems = [conv_oracle.Problem(conv_cases.ALL["stem_of_8"], which, "cpu", True) for which in conv_oracle.PASSES]
    fp8, bf16 = Problem(cases.ALL["counts"], "cpu", True), Problem(Case("dense", (20,), 392, 1024), "cpu", True)
    bf16.a = torch.empty(20, 1024, dtype=BF16)
    jobs = [(fp8, "general"), (fp8, "portable:128x128"), (prenorm_oracle.Prenorm("cpu", True, 13, 24, 512), None)]
    jobs += [(fp8, "portable:32x128"), (bf16, "portable:32x128")]
    jobs += [
        (gemm_problem(gemm_cases.ALL[name]), plan)
        for name, plan in [("expand", "expand:16x256"), ("tn", "portable:128x128"), ("tf32", "portable:128x128")]
    ]
    assert_clean([*jobs, (stems[1], "portable:128x128"), *((stem, "stem,warps=4") for stem in stems)], arch)


@pytest.mark.parametrize(
    ("arch", "name", "plan"),
    [
        ("sm_90a", "fp32", "general"),
        ("sm_90a", "fp64", "general"),
        ("sm_80", "fp64", "general"),
        ("sm_90a", "fp64", "portable:128x128,stream=1"),
        ("sm_80", "fp64", "portable:128x128"),
        ("sm_89", "fp32", "portable:128x128"),
        ("sm_89", "int8", "portable:128x128"),
    ],
)
def test_fp32_fp64_and_int8_on_their_other_kernels(arch, name, plan):
    assert_clean([(gemm_problem(gemm_cases.ALL[name]), plan)], arch)


@pytest.mark.parametrize(
    ("arch", "plans"), [("sm_103a", ["portable:128x128", "tmem:128x128"]), ("sm_121", ["portable:128x128"])]
)
def test_a_later_card_of_a_family_gets_code_of_its_own(arch, plans):
    """Code for sm_100a would not load on sm_103."""
    problem = Problem(dataclasses.replace(cases.ALL["counts"], packed="ab"), "cpu", True)
    for plan in plans:
        log = problem.compile(plan, arch).log
        assert f"for '{arch}'" in log
        assert not faults(log)


def test_sm100s_own_kernels(monkeypatch):
    def packed(name, **changes):
        return Problem(dataclasses.replace(cases.ALL[name], packed="ab", **changes), "cpu", True)

    unpacked = Problem(cases.ALL["offsets"], "cpu", True)
    unpacked.arguments["power_of_two_scales"] = True
    jobs = [(packed("dense_200x400x2304"), f"tmem:128x{width},pair={width // 16 % 3}") for width in (16, 96, 240, 256)]
    jobs += [
        (packed("ids", b_form="column_major"), "tmem:128x192"),
        (packed("counts_c_per_row"), "tmem:128x128"),
        (unpacked, "tmem:128x256"),
    ]
    jobs += [(prenorm_oracle.Prenorm("cpu", True, 300, 24, 512), "tmem:128x32")]
    assert_clean(jobs, "sm_100a")
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("WARPMILL_NVRTC_OPTIONS", EMULATION)
    assert all(problem.compile(plan, "sm_90a:sm_100a").cubin_bytes for problem, plan in jobs[-2:])


def test_the_gemms_of_a_moe_layer():
    layer = moe_oracle.Layer(moe_oracle.Case(), "cpu", True)
    masked = moe_oracle.Layer(moe_oracle.Case(counts=(1,) * 5), "cpu", True)
    plain = moe_oracle.Layer(moe_oracle.Case(w_type=BF16), "cpu", True)
    jobs = [(layer, "tall:128x256;"), (layer, "tall:128x256,pair=2;"), (masked, "tall:128x256,pair=1;")]
    jobs += [(layer, "skinny:32x128;"), (masked, "tall:192x128,pair=1;")]
    for problem, plan in [*jobs, (plain, "broad:128x256;"), (plain, "broad:192x128;"), (plain, "routed:16x64;")]:
        assert not faults(problem.call(warpmill.precompile, warpmill.moe, plan=plan, arch="sm_90a").log), plan


@pytest.mark.parametrize("b_type", ["e4m3", "bf16"])
def test_the_gemms_that_chain_or_combine(b_type, tmp_path):
    """They have the fewest registers to spare."""
    tiles = {1: "routed:1x16", 128: "chained:64x256", 384: "combining:176x256", 1024: "combining:176x128"}
    for tokens, tile in tiles.items():
        shape = f"moe --m {tokens} --n 256 --k 4096 --groups 128 --top-k 8 --b-type {b_type} --arch sm_90a"
        assert tile in re.findall(r"^plan +(.*)", cli(f"plan {shape}"), re.MULTILINE)[-1]
        cli(f"compile {shape}", WARPMILL_CACHE_DIR=tmp_path)
    reports = faults_in_cache(tmp_path)
    assert len(reports) >= 5
    assert not any(reports)


def test_one_token_whose_second_gemm_takes_rounds(tmp_path):
    shape = "moe --m 1 --n 1408 --k 2048 --groups 64 --top-k 6 --arch sm_90a"
    assert ";routed:1x16,strips=4,warps=9" in cli(f"plan {shape}")
    cli(f"compile {shape}", WARPMILL_CACHE_DIR=tmp_path)
    assert faults_in_cache(tmp_path) == [[], []]


@pytest.mark.parametrize("flags", ["--m 2 --bias", "--m 4 --b-format nvfp4"])
def test_the_gemms_of_a_few_tokens_that_share_experts(flags, tmp_path):
    shape = f"moe --n 256 --k 4096 --groups 16 --top-k 4 --logits bf16 {flags} --arch sm_90a"
    assert len(re.findall(r"^plan +;?(?:routed:2x|direct:8x)", cli(f"plan {shape}"), re.MULTILINE)) == 2
    cli(f"compile {shape}", WARPMILL_CACHE_DIR=tmp_path)
    assert faults_in_cache(tmp_path) == [[], []]


def test_routed_gemms_with_the_most_scales_and_the_most_keys():
    w1, w2 = (formats.scaled(None, torch.zeros(2, n, 256), formats.FORMATS["mxfp8"], "cpu")[0] for n in (512, 256))
    routing = {"logits": torch.empty(16, 512), "top_k": 8, "expert_map": torch.empty(512, dtype=torch.int32)}
    call = torch.empty(16, 256, dtype=BF16), w1, w2
    assert not faults(warpmill.precompile(warpmill.moe, *call, **routing, plan="routed:16x128;", arch="sm_90a").log)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_86", "sm_89", "sm_100a", "sm_120"])
def test_the_logits_of_attention(arch):
    for name in ["plain", "paged", *["heads_32", "heads_100", "paged_pairs", "paged_sevens"] * (arch == "sm_90a")]:
        problem = mqa_oracle.Logits(mqa_oracle.CASES[name], "cpu", True)
        assert not faults(problem.call(warpmill.precompile, warpmill.mqa_logits, arch=arch).log), name


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_routing(arch):
    """The most keys that registers hold, in both ways of loading them; and the most of all."""
    for experts, groups, score in (1024, 8, "sigmoid"), (1000, 4, "softmax"), (4080, 17, "softmax"):
        logits = torch.zeros(1, experts)
        choice = {"score": score, "bias": logits[0], "groups": groups, "renormalize": True}
        assert not faults(warpmill.precompile(warpmill.route, logits, 8, **choice, arch=arch).log), experts


@pytest.mark.parametrize("name", ["channel", "1x64_fp16", "32x32", "mxfp8"])
def test_the_other_formats_of_fp8(name):
    """In the tiles that the planner picks for few and for many rows."""
    w, _ = formats.scaled(None, torch.zeros(4096, 1024), formats.FORMATS[name], "cpu")
    for m in 16, 32, 4096:
        assert not faults(warpmill.precompile(warpmill.linear, torch.empty(m, 1024, dtype=BF16), w, arch="sm_90a").log)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_gemm_that_scales_its_columns_and_gates(activation):
    w1, w2 = (formats.scaled(None, torch.zeros(2, n, 256), formats.FORMATS["channel"], "cpu")[0] for n in (512, 256))
    call = torch.empty(512, 256, dtype=BF16), w1, w2, torch.zeros(512, 2).int(), torch.ones(512, 2)
    kernel = warpmill.precompile(warpmill.moe, *call, activation=activation, plan="tall:128x256;", arch="sm_90a")
    assert not faults(kernel.log)


def test_int8_with_scales_in_the_widest_tiles(tmp_path):
    shape = "moe --m 512 --n 256 --k 512 --groups 2 --b-format int8/channel/fp32 --arch sm_90a"
    cli(f"compile {shape} --plan broad:128x256;broad:128x256", WARPMILL_CACHE_DIR=tmp_path)
    reports = faults_in_cache(tmp_path)
    assert len(reports) >= 4
    assert not any(reports)


def packed_call(name, kind, m, is_layer):
    random = torch.Generator().manual_seed(0)
    x, w = torch.empty(m, 2048, dtype=kind), four_bit.drawn(random, name, 2, 256, 2048).pack()
    if not is_layer:
        return functools.partial(warpmill.linear, x, w[0], x[0, :256])
    w2, ids = four_bit.drawn(random, name, 2, 2048, 128).pack(), torch.zeros(m, 1, dtype=torch.int32)
    return functools.partial(warpmill.moe, x, w, w2, ids, ids.float(), bias1=x[:2, :256], interleaved=True)


@pytest.mark.parametrize(
    ("name", "kind", "m", "is_layer", "setting", "arch"),
    [
        ("mxfp4", BF16, 512, True, "slabs=2", "sm_90a"),
        ("nvfp4", FP16, 512, False, "slabs=1", "sm_90a"),
        ("int4_32", BF16, 64, True, "room=2", "sm_90a"),
        ("int4_128_zeros_fp16", BF16, 32, False, "teams=[2-4]", "sm_90a"),
        ("int4_32_zeros_fp16", FP16, 64, False, "stream=[12]", "sm_90a"),
        ("mxfp4", BF16, 64, False, "", "sm_80"),
    ],
    ids=str,
)
def test_packed_weights(name, kind, m, is_layer, setting, arch):
    """In the largest tile that has the setting."""
    call = packed_call(name, kind, m, is_layer)
    names = [plan.name for plan in warpmill.plans(call, arch=arch) if re.match(f"packed:.*{setting}", plan.name)]
    plan = max(sorted(names), key=lambda plan: form_of(plan)[1] * form_of(plan)[2])
    assert not faults(warpmill.precompile(call, plan=plan, arch=arch).log), plan


@pytest.mark.parametrize(
    ("name", "m", "is_layer", "plan"),
    [
        ("mxfp4", 512, False, "packed:160x256"),
        ("nvfp4", 2, True, "direct:1x32;direct:1x32"),
        ("int4_32_zeros_fp16", 16, False, "direct:16x16"),
    ],
)
def test_mxfp4_in_fp8_and_direct_kernels(name, m, is_layer, plan):
    call = functools.partial(packed_call(name, BF16, m, is_layer), precision="fp8" if name == "mxfp4" else None)
    assert not faults(warpmill.precompile(call, plan=plan, arch="sm_90a").log)


SMALL_KERNELS = """fp8-offsets --groups 2 --m 8 --n 64 --k 128
grouped-gemm --groups 2 --m 8 --n 64 --k 64
gemm --m 64 --n 64 --k 65536 --accumulate --activation gelu --schedule stream-k
gemm --m 64 --n 64 --k 65536 --a-type fp64 --schedule stream-k
conv2d-wgrad --batch 16 --channels 64 --size 60 --k 64 --filter 3 --padding 1 --a-type fp16
gemm --m 8 --n 8 --k 8 --a-type e4m3 --order nn
conv2d-fprop --batch 1 --channels 9 --size 3 --k 8 --filter 3
moe --groups 2 --m 80 --n 128 --k 128
moe --groups 2 --m 80 --n 128 --k 128 --a-type e4m3
moe --groups 2 --m 80 --n 128 --k 128 --a-type fp16 --b-type fp16
linear --m 8 --n 64 --k 128 --b-format mxfp4"""


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_small_kernels_of_gradients(arch):
    x, kernels = torch.ones(8, 128), []
    for w in warpmill.quantize(x), four_bit.drawn(torch.Generator(), "nvfp4", 8, 128).pack():
        kernels.append(warpmill.precompile(warpmill.dequantize, w, arch=arch))
    options = 0, None, None, (True, arch, kernels)
    _core.route_backward(options, logits=x, ids=x.int(), grad_weights=x, grad_logits=x)
    _core.activation_backward(options, x=x, grad_y=x, grad_x=x, activation=3)
    assert [faults(warpmill.Kernel(*kernel).log) for kernel in kernels] == [[]] * 4


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_kernels_that_do_no_gemm(arch):
    log = run(BUILD / "tests/c/kernels_of", arch, SMALL_KERNELS)
    assert len(set(re.findall(r"^(\w+): ", log, re.MULTILINE))) == 10
    assert not faults(log)


def test_the_kernels_of_training(tmp_path, monkeypatch):
    """The biases bring in the kernels that only they need."""
    monkeypatch.setenv("WARPMILL_CACHE_DIR", str(tmp_path))
    shapes = (16384, 2048), (8, 2048, 2048), (8, 2048, 1024)
    layer = [torch.empty(shape, dtype=BF16, requires_grad=True) for shape in shapes]
    ids, weights = torch.empty(16384, 2, dtype=torch.int32), torch.empty(16384, 2, requires_grad=True)
    for options in {"bias2": layer[2][..., 0]}, {"precision": "fp8"}:
        warpmill.precompile(warpmill.moe, *layer, ids, weights, **options, plan=";;;;;", arch="sm_90a")
    reports = faults_in_cache(tmp_path)
    assert len(reports) > 20
    assert not any(reports)


def test_the_check_notices_a_slow_kernel():
    """In a process of its own: after one debug build, NVRTC makes worse code for the rest of the process."""
    assert faults(
        run(BUILD / "tests/c/kernels_of", "sm_90a", "moe --groups 2 --m 8 --n 8 --k 8", WARPMILL_NVRTC_OPTIONS="-G")
    )


@pytest.mark.skipif(not os.environ.get("WARPMILL_TEST_ALL_KERNELS"), reason="set WARPMILL_TEST_ALL_KERNELS=1")
@pytest.mark.parametrize("name", cases.ALL)
def test_every_candidate(name):
    assert_clean(distinct([Problem(cases.ALL[name], "cpu", True)], lambda form: form))


@pytest.mark.skipif(not os.environ.get("WARPMILL_TEST_ALL_KERNELS"), reason="set WARPMILL_TEST_ALL_KERNELS=1")
@pytest.mark.parametrize("name", gemm_cases.ALL)
def test_every_candidate_of_gemm(name):
    problem = gemm_problem(gemm_cases.ALL[name])
    assert_clean([*distinct([problem], lambda form: form), (problem, "general")])
