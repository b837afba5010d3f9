"""Bad input gets an exception that names the argument, its value and the rule, and nothing is written."""

import pytest
import torch
from oracle import BF16, E4M3, FP32, Case, Problem, bits, zeros

import warpmill


def refusals():
    """Each is a layout, an argument, its bad value or a function that makes it, an exception and its words."""
    value, unsupported, wrong_type = ValueError, NotImplementedError, TypeError
    return [
        ("dense", "a", zeros(20, 256), value, "a has type FP32: it must be E4M3 or E5M2"),
        ("dense", "a", zeros(20, 256, dtype=BF16), value, "a has type BF16"),
        ("dense", "a", zeros(20, 128, dtype=E4M3), value, r"a has shape \[20, 128\]: it must be .* \[20, 256\]"),
        ("dense", "a", zeros(1, 20, 256, dtype=E4M3), value, r"a has shape \[1, 20, 256\]: it must be \[M, K\]"),
        ("dense", "a", zeros(1, 1, 1, 1, 1, dtype=E4M3), value, "a has shape .*: it may have at most 4"),
        ("dense", "a", "text", wrong_type, "a is a str: it must be a torch.Tensor"),
        ("dense", "a_scale", None, value, "a_scale is left out: it must be BF16, FP16, FP32, INT32 or UINT8"),
        (
            "dense",
            "a_scale",
            zeros(20, 2, dtype=torch.float64),
            value,
            "a_scale has type FP64: it must be BF16, FP16, FP32, INT32 or UINT8",
        ),
        ("dense", "a_scale", zeros(2, 20), value, r"a_scale has shape \[2, 20\]: .* \[20, 2\]"),
        ("dense", "a_scale", zeros(20, 2, dtype=torch.int32), value, r"must be \[20, 1\] .* four in each word"),
        ("dense", "b", zeros(136, 256, dtype=torch.uint8), value, "b has type UINT8"),
        ("dense", "b", lambda call: call["b"].to("meta"), value, "b is on meta"),
        (
            "dense",
            "b_scale",
            zeros(135, 2),
            value,
            r"b_scale has shape \[135, 2\]: it must be \[2, 2\] .* or \[136, 2\]",
        ),
        ("dense", "b_scale", lambda call: call["b_scale"].to_sparse(), value, "b_scale has layout torch.sparse_coo"),
        ("dense", "recipe", (1, 1, 128), value, r"b_scale has shape \[2, 2\]: it must be \[136, 2\] for"),
        ("dense", "recipe", (1, 128, 32), unsupported, r"recipe is \(1, 128, 32\)"),
        ("dense", "recipe", 128, value, "recipe is 128"),
        ("dense", "out", zeros(20, 137), value, r"d has shape \[20, 137\]: it must be \[M, N\]"),
        ("dense", "out", zeros(20, 136, dtype=E4M3), value, "d has type E4M3: it must be BF16, FP16 or FP32"),
        ("dense", "out", lambda call: call["out"][:1].expand(20, -1), value, r"strides \[0, 1\]: .* overlap itself"),
        ("dense", "out", lambda call: call["out"].as_strided((20, 136), (135, 1)), value, "overlap itself"),
        ("dense", "out_dtype", FP32, value, "out_dtype is torch.float32"),
        ("dense", "a_scale", lambda call: call["out"].view(FP32)[:, :2], value, "d at 0x.* overlaps a_scale at 0x"),
        ("dense", "c", lambda call: call["out"].as_strided((20, 136), (136, 1)), value, "overlaps c .* same view"),
        ("dense", "c", zeros(136), value, r"c has shape \[136\]"),
        ("dense", "bias", zeros(20), value, r"bias has shape \[20\]: it must be \[N\], which is \[136\]"),
        ("dense", "bias", lambda call: call["out"][0], value, "overlaps bias"),
        ("dense", "status", zeros(2, dtype=torch.int32), value, r"status has shape \[2\]"),
        ("dense", "sm_budget", -1, value, "sm_budget is -1"),
        ("dense", "sm_budget", 1.5, wrong_type, "sm_budget is 1.5"),
        ("dense", "plan", "fast", value, 'plan is "fast"'),
        ("dense", "plan", "tall:128x128,split=9", value, "split must be from 1 to 8"),
        ("dense", "plan", "tall:128x128,speed=9", value, '"speed" does not apply to tall'),
        ("dense", "ids", zeros(20, dtype=torch.int32), value, r"b has shape \[136, 256\]: it must be \[G, N, K\]"),
        ("ids", "ids", zeros(19, dtype=torch.int32), value, r"index has shape \[19\]: it must be one id for each row"),
        ("ids", "ids", zeros(20), value, "index has type FP32: it must be INT32 or INT64"),
        ("ids", "counts", zeros(1, dtype=torch.int32), value, "more than one of ids, offsets and counts"),
        ("offsets", "offsets", zeros(1, dtype=torch.int32), value, r"it must be G \+ 1 offsets, which is \[2\]"),
        ("counts", "a", zeros(2, 20, 256, dtype=E4M3), value, r"a has shape \[2, 20, 256\]: .* \[1, 20, 256\]"),
        ("counts", "expected_m", -4, value, "expected_m is -4"),
    ]


def attempt(problem, name, bad, exception, words):
    band, out = problem.new_output()
    call = dict(
        zip(("a", "a_scale", "b", "b_scale"), (*problem.a, *problem.b), strict=True), out=out, **problem.arguments
    )
    call[name] = bad(call) if callable(bad) else bad
    a, b = (call.pop("a"), call.pop("a_scale")), (call.pop("b"), call.pop("b_scale"))
    with pytest.raises(exception, match=words):
        warpmill.fp8_gemm(a, b, **call)
    assert (bits(band) == -1).all()


@pytest.mark.parametrize(("layout", "name", "bad", "exception", "words"), refusals())
def test_gemm(device, layout, name, bad, exception, words):
    attempt(Problem(Case(layout, (20,), 136, 256), device, exact=True), name, bad, exception, words)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "bad", "exception", "words"),
    [
        ("b_scale", lambda call: call["b_scale"].cpu(), ValueError, "b_scale is on the CPU: it must be on CUDA device"),
        ("plan", "tall:100x128", NotImplementedError, 'plan is "tall:100x128": '),
        ("plan", "tall:256x192", NotImplementedError, 'plan is "tall:256x192": '),
    ],
)
def test_gemm_on_a_gpu(name, bad, exception, words):
    attempt(Problem(Case("dense", (20,), 136, 256), "cuda", exact=True), name, bad, exception, words)


@pytest.mark.parametrize(
    ("layout", "values", "words"),
    [
        ("ids", [0] * 19 + [1], r"index\[19\] is 1: it must be from -1 to 0"),
        ("offsets", [5, 4], r"index\[1\] is 4: it must be from 5 to 25"),
        ("counts", [21], r"index\[0\] is 21: it must be from 0 to 20"),
    ],
)
def test_the_cpu_refuses_a_bad_index_if_there_is_no_status_word(layout, values, words):
    attempt(Problem(Case(layout, (20,), 136, 256), "cpu", exact=True), layout, torch.tensor(values), ValueError, words)


def test_columns_of_one_buffer_do_not_overlap(device):
    problem = Problem(Case("dense", (20,), 136, 256), device, exact=True)
    buffer = torch.ones(20, 272, device=device)
    warpmill.fp8_gemm(problem.a, problem.b, out=buffer[:, :136], c=buffer[:, 136:])
    assert torch.equal(buffer[:, :136], problem.reference.float() + 1)
    with pytest.raises(ValueError, match="overlaps c"):
        warpmill.fp8_gemm(problem.a, problem.b, out=buffer[:, :136], c=buffer[:, 135:271])


def test_bad_operands_with_no_output_given():
    a, b = (warpmill.quantize(torch.ones(4, 128)) for _ in range(2))
    with pytest.raises(TypeError, match="b is a str"):
        warpmill.fp8_gemm(a, "text")
    with pytest.raises(ValueError, match="a has 0 items"):
        warpmill.fp8_gemm((), b)
    with pytest.raises(ValueError, match=r"b has shape \[128\]"):
        warpmill.fp8_gemm(a, (b[0][0], b[1]))


@pytest.mark.parametrize("first_row", [0, 1])
def test_a_tensor_with_no_memory(first_row):
    x = torch.empty(4, 128)[first_row:]
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x has a NULL address"):
        warpmill.quantize(x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: warpmill.quantize(x[0]), r"x has shape \[256\]: it must have 2 or 3"),
        (lambda x: warpmill.quantize(x.int()), "x has type INT32: it must be BF16, FP16 or FP32"),
        (lambda x: warpmill.quantize(x, (0, 128)), r"block is \(0, 128\)"),
        (lambda x: warpmill.quantize(x, dtype=BF16), "data has type BF16: it must be E4M3, E5M2 or INT8"),
        (lambda x: warpmill.quantize(x, out=(x.to(E4M3), x[:, :3].clone())), r"scale has shape \[4, 3\]: .* \[4, 2\]"),
        (lambda x: warpmill.quantize(x, out=(x.to(E4M3), x[:, :2])), "scale at .* overlaps x"),
        (lambda x: warpmill.pack_ue8m0(x), "from holds 3 in matrix 0, row 0, column 0"),
        (lambda x: warpmill.pack_ue8m0(x.int()), "scale has type torch.int32: it must be torch.float32"),
        (lambda x: warpmill.unpack_ue8m0(x.int(), 7), "blocks is 7: it must be from 1021 to 1024"),
        (lambda x: warpmill.column_major_scales(x, out=x[:3].clone()), r"to has shape \[3, 256\]"),
    ],
)
def test_quantiser_and_scale_helpers(call, words):
    x = torch.full((4, 256), 3.0)
    with pytest.raises(ValueError, match=words):
        call(x)
    assert (x == 3).all()
