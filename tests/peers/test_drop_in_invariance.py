"""Where a peer never splits K, a row's bits do not depend on M, and engines rely on that."""

import re

import pytest
import torch
from oracle import BF16, FP32, same_bits

import warpmill
from warpmill import deep_gemm, flashinfer

N, K, SIZES = 256, 7168, (1, 7, 16, 33, 130, 600, 4100)


def calls(m, device):
    """Each gives the result for the first `m` rows of the same operands."""
    random = torch.Generator().manual_seed(0)
    w, x = (torch.randn(rows, K, generator=random).to(device, BF16) for rows in (N, 16))
    x = x.repeat(-(-m // 16), 1)[:m]
    a, b = warpmill.quantize(x), warpmill.quantize(w, (128, 128))
    stacked_a, stacked_b = (tuple(part[None] for part in pair) for pair in (a, b))
    ids, count = torch.zeros(m, device=device).int(), torch.tensor([m], device=device).int()

    def new():
        return torch.zeros(m, N, dtype=FP32, device=device)

    def into(function):
        return lambda: (function(d := new()), d)[1]

    def prenorm(splits):
        lead = (splits,) if splits else ()
        d, squares = torch.zeros(*lead, m, 24, device=device), torch.zeros(*lead, m, device=device)
        deep_gemm.tf32_hc_prenorm_gemm(x, w[:24].float(), d, squares, splits)
        return torch.cat([d, squares[..., None]], -1).movedim(-2, 0)

    def logits():
        q, keys = a[0][:, :4096].view(m, 32, 128), (b[0][:, :128], w[:, 0].float())
        return deep_gemm.fp8_fp4_mqa_logits((q, None), keys, x[:, :32].float(), ids, ids + N, N)

    by_head = tuple(part[:, None] for part in a)
    return {
        "dense": into(lambda d: deep_gemm.fp8_gemm_nt(a, b, d)),
        "ids": into(lambda d: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, stacked_b, d, ids)),
        "psum": into(
            lambda d: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, stacked_b, d, count, use_psum_layout=True)
        ),
        "masked": into(lambda d: deep_gemm.m_grouped_fp8_gemm_nt_masked(stacked_a, stacked_b, d[None], count, m)),
        "einsum": into(lambda d: deep_gemm.fp8_einsum("bhr,hdr->bhd", by_head, stacked_b, d[:, None])),
        "heads": into(lambda d: deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (128, 0, 128))),
        "BF16 ids": into(lambda d: deep_gemm.m_grouped_bf16_gemm_nt_contiguous(x, w[None], d, ids)),
        "BF16 masked": into(lambda d: deep_gemm.m_grouped_bf16_gemm_nt_masked(x[None], w[None], d[None], count, m)),
        "prenorm": lambda: prenorm(None),
        "prenorm in splits": lambda: prenorm(4),
        "logits": logits,
        "groupwise": lambda: flashinfer.gemm_fp8_nt_groupwise(a[0], b[0], a[1], b[1], "K", out=new()),
        "sm90": lambda: flashinfer.fp8_blockscale_gemm_sm90(x, b[0], None, b[1], out=new()),
        "segments": lambda: flashinfer.SegmentGEMMWrapper().run(x, w[None, :16], 1, True, new()[:, :16], count),
    }


@pytest.fixture(autouse=True)
def _whatever_the_switch_says():
    deep_gemm.use_deterministic_algorithms(False)
    yield
    deep_gemm.use_deterministic_algorithms(True)


def test_the_first_row_does_not_depend_on_m(device):
    first = {name: call()[0] for name, call in calls(1, device).items()}
    assert all(row.any() for row in first.values())
    sizes = SIZES[1:] if device == "cuda" else (3,)
    assert [
        (name, m) for m in sizes for name, call in calls(m, device).items() if not same_bits(call()[0], first[name])
    ] == []


@pytest.mark.parametrize("m", [1, 16, 40])
def test_hopper_would_use_tensor_cores_and_not_split_k(monkeypatch, m):
    """The CPU never splits K, so this asks the planner. Left to itself, it splits the same dense call."""
    planned, chosen = [], calls(m, "cpu")

    def planning(function):
        return lambda *args, **kwargs: planned.append(warpmill.plans(function, *args, arch="sm_90a", **kwargs)[0].name)

    def is_whole(plan):
        return plan.startswith("share:") or ("split=1," in plan and not re.search("stream=[^0]", plan))

    a, b = warpmill.quantize(torch.ones(m, K)), warpmill.quantize(torch.ones(N, K), (128, 128))
    assert not is_whole(warpmill.plans(warpmill.fp8_gemm, a, b, arch="sm_90a")[0].name)
    for name in "gemm", "fp8_gemm", "segment_gemm", "prenorm_gemm":
        for module in deep_gemm._fp8, deep_gemm._bf16, warpmill.flashinfer:
            monkeypatch.setattr(module, name, planning(getattr(warpmill, name)), raising=False)
    monkeypatch.setattr(deep_gemm._fp8, "_dense", planning(deep_gemm._fp8._dense))
    for name in chosen.keys() - {"logits"}:
        planned.clear()
        chosen[name]()
        assert planned
        assert all(map(is_whole, planned)), (name, planned)
