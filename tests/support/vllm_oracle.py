"""What a layer of the tiny Qwen3-MoE should give, in FP32 from the values that its checkpoint stands for."""

import torch
from torch.nn.functional import silu

LAYER = "model.layers.0"
# The share of a row's norm that rounding may cost: of activations to 16 bits, and of them to FP8.
BOUNDS = {False: 0.012, True: 0.08}


def tokens(count, hidden=256, dtype=torch.bfloat16, seed=1):
    return torch.randn(count, hidden, generator=torch.Generator().manual_seed(seed)).to(dtype)


def routing(count, experts=4, top_k=2, seed=2):
    weights, ids = torch.rand(count, experts, generator=torch.Generator().manual_seed(seed)).topk(top_k)
    return weights, ids.int()


def swiglu(h):
    gate, up = h.chunk(2, -1)
    return silu(gate) * up


def capped(gate, up, limit, alpha=1.0, beta=0.0):
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def gpt_oss_gate(h):
    return capped(h[:, ::2], h[:, 1::2], 7, 1.702, 1)


def weights_of(values):
    """[E, 2I, H] and [E, H, I]."""
    count = len(values[f"{LAYER}.mlp.gate.weight"])
    gate, up, down = (
        torch.stack([values[f"{LAYER}.mlp.experts.{e}.{name}_proj.weight"] for e in range(count)])
        for name in ("gate", "up", "down")
    )
    return torch.cat([gate, up], 1), down


def experts(x, weights, ids, w1, w2, activation=swiglu, bias1=None, bias2=None):
    total = torch.zeros(x.shape)
    for e in range(len(w1)):
        h = activation(torch.nn.functional.linear(x.float(), w1[e], None if bias1 is None else bias1[e]))
        y = torch.nn.functional.linear(h, w2[e], None if bias2 is None else bias2[e])
        total += y * (weights * (ids == e)).sum(1, keepdim=True)
    return total


def assert_near(got, expected, is_fp8):
    assert got.shape == expected.shape
    errors = (got.float() - expected).norm(dim=-1)
    assert (errors <= BOUNDS[is_fp8] * expected.norm(dim=-1)).all(), errors / expected.norm(dim=-1)


def check_block(block, values, is_fp8, count=9):
    """The whole block: vLLM's router, our experts, and vLLM's sum over ranks."""
    router = values[f"{LAYER}.mlp.gate.weight"]
    x = tokens(count, router.shape[1], block.gate.weight.dtype)
    weights, ids = (x @ router.to(x.dtype).T).float().softmax(-1).topk(2)
    expected = experts(x, weights / weights.sum(1, keepdim=True), ids, *weights_of(values))
    assert_near(block(x.clone()), expected, is_fp8)


def check_gpt_oss(block, values, count=9):
    """Its tokens are large enough to meet the gate's limit."""
    x, name = 3 * tokens(count, block.hidden_size), f"{LAYER}.mlp.experts"
    logits, ids = block.router(x).float().topk(2)
    first, second = (values[f"{name}.{matrix}_proj"].mT for matrix in ("gate_up", "down"))
    biases = (values[f"{name}.{matrix}_proj_bias"] for matrix in ("gate_up", "down"))
    assert_near(block(x.clone()), experts(x, logits.softmax(1), ids, first, second, gpt_oss_gate, *biases), False)


def check_attention(attention, values, count=9, rank=0, ranks=1, is_fp8=True):
    """The joined projections, whose rows are divided among ranks, and the last, whose columns are."""
    x = tokens(count, attention.hidden_size, attention.qkv_proj.params_dtype)
    names = [f"{LAYER}.self_attn.{name}_proj" for name in "qkv"]
    parts = [x.float() @ values[f"{name}.weight"].T + values.get(f"{name}.bias", 0) for name in names]
    assert_near(attention.qkv_proj(x)[0], torch.cat([part.chunk(ranks, 1)[rank] for part in parts], 1), is_fp8)
    last = values[f"{LAYER}.self_attn.o_proj.weight"]
    x = tokens(count, last.shape[1], x.dtype)
    assert_near(attention.o_proj(x.chunk(ranks, 1)[rank].contiguous())[0], x.float() @ last.T, is_fp8)
