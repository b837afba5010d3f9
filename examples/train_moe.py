"""Trains a small language model with experts three times from one seed: in PyTorch, and on Warpmill in BF16 and FP8.

usage: train_moe.py [--text FILE] [--plot PICTURE] [--steps N] [--device cuda]

It predicts the next byte. The text is by default the part of Python's manual that `help` shows, which comes with
Python: copyright the Python Software Foundation, under the PSF License. A tenth of it is held out, and gives the last
loss. The exit status is 1 if that is not within 1% of PyTorch's. On one machine, a seed gives the same bits every time.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import warpmill

HIDDEN, WIDTH, EXPERTS, TOP_K, HEADS, CONTEXT = 256, 256, 8, 2, 4, 128
STRETCH = 10 * (CONTEXT + 1)
Experts = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def in_torch(x: Tensor, w1: Tensor, w2: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """So few experts may as well all take every token."""
    best, ids = logits.topk(TOP_K)
    shares = torch.zeros_like(logits).scatter(1, ids, best.softmax(-1))
    gate, up = (x @ w1.mT).chunk(2, -1)
    return (shares.T[..., None] * ((functional.silu(gate) * up) @ w2.mT)).sum(0).to(x.dtype), ids


def on_warpmill(x: Tensor, w1: Tensor, w2: Tensor, logits: Tensor, precision: str | None) -> tuple[Tensor, Tensor]:
    weights, ids = warpmill.route(logits, TOP_K, renormalize=True)
    return warpmill.moe(x, w1, w2, ids, weights, precision=precision), ids


RUNS: dict[str, Experts] = {
    "PyTorch BF16": in_torch,
    "Warpmill BF16": functools.partial(on_warpmill, precision=None),
    "Warpmill FP8": functools.partial(on_warpmill, precision="fp8"),
}


class Block(nn.Module):
    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts, self.norms = experts, nn.ModuleList(nn.LayerNorm(HIDDEN) for _ in range(2))
        self.qkv, self.mix = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.w1 = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) * 0.02)
        self.w2 = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) * 0.02)

    def forward(self, x: Tensor, nearness: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the loss that keeps the experts' loads even."""
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, nearness).transpose(1, 2).flatten(2))
        tokens = self.norms[1](x).flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            logits = self.router(tokens.float())
        y, ids = self.experts(tokens.bfloat16(), self.w1.bfloat16(), self.w2.bfloat16(), logits)
        loads = (ids[..., None] == torch.arange(EXPERTS, device=x.device)).float().mean((0, 1))
        return x + y.view_as(x), EXPERTS * (loads * logits.softmax(-1).mean(0)).sum()


class Model(nn.Module):
    """Attention is biased towards near bytes. With learned positions the loss would stall for a while, and the least
    rounding would change for how long."""

    nearness: Tensor

    def __init__(self, experts: Experts, layers: int) -> None:
        super().__init__()
        self.bytes = nn.Parameter(torch.randn(256, HIDDEN) * 0.1)
        back, slopes = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT), 4.0 ** -torch.arange(HEADS)
        self.register_buffer("nearness", (-slopes.view(1, -1, 1, 1) * back).masked_fill(back < 0, -math.inf))
        self.blocks = nn.ModuleList(Block(experts) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, 256))

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        x, imbalances = functional.embedding(rows[:, :-1], self.bytes), []
        with torch.autocast(rows.device.type, torch.bfloat16):
            for block in self.blocks:
                x, imbalance = block(x, self.nearness)
                imbalances.append(imbalance)
            logits = self.head(x)
        return functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten()), torch.stack(imbalances)


def train(experts: Experts, stretches: Tensor, options: argparse.Namespace) -> tuple[list[float], float]:
    """Each step's loss, in nats for each byte, and then that on the last row of each stretch, which no step sees."""
    torch.manual_seed(options.seed)
    model, losses = Model(experts, options.layers).to(stretches.device), []
    rows = stretches[:, :-1].flatten(1).unfold(1, CONTEXT + 1, 1)
    picks = torch.stack([torch.randint(size, (options.steps, options.batch)) for size in rows.shape[:2]], 1)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step, (stretch, start) in enumerate(picks.to(rows.device)):
        rate = min(1, 8 * (step + 1) / options.steps) * (1 + math.cos(math.pi * step / options.steps)) / 2
        optimizer.param_groups[0]["lr"] = options.rate * rate
        loss, imbalances = model(rows[stretch, start])
        optimizer.zero_grad()
        (loss + 0.01 * imbalances.mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    with torch.no_grad():
        held_out = sum(model(part)[0].item() * len(part) for part in stretches[:, -1].split(options.batch))
    return torch.stack(losses).tolist(), held_out / len(stretches)


def manual() -> bytes:
    """The topics repeat many paragraphs, which would put held-out text among the rest."""
    return "\n\n".join(dict.fromkeys("\n".join(topics.values()).split("\n\n"))).encode()


def plot(curves: dict[str, list[float]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, (whole, apart) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for name, losses in curves.items():
        whole.plot(losses, label=name, linewidth=0.9)
        apart.plot([100 * (a / b - 1) for a, b in zip(losses, curves["PyTorch BF16"], strict=True)], linewidth=0.9)
    whole.set(xlabel="Step", ylabel="Training loss, in nats for each byte")
    apart.set(xlabel="Step", ylabel="Difference from PyTorch, in %")
    whole.legend()
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a file to learn")
    parser.add_argument("--plot", help="a picture to write; needs matplotlib")
    parser.add_argument("--losses", type=Path, help="a JSON file to write, with each step's")
    parser.add_argument("--device", default="cuda")
    for name, default in {"steps": 400, "batch": 64, "layers": 4, "seed": 0, "rate": 1e-3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    text = options.text.read_bytes() if options.text else manual()
    if len(text) < STRETCH or min(options.steps, options.batch, options.layers) < 1:
        parser.error(f"the text must have at least {STRETCH} bytes, and steps, batch and layers must be positive")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    stretches = torch.tensor(list(text), device=options.device).unfold(0, STRETCH, STRETCH).unflatten(1, (10, -1))
    curves, last = {}, {}
    for name, experts in RUNS.items():
        curves[name], last[name] = train(experts, stretches, options)
        first, difference = curves[name][0], last[name] / last["PyTorch BF16"] - 1
        print(f"{name}: from {first:.4f} to {last[name]:.4f} on held-out text, {difference:+.2%}", flush=True)
    if options.losses:
        options.losses.write_text(json.dumps(curves))
    if options.plot:
        plot(curves, options.plot)
    return int(not all(abs(loss / last["PyTorch BF16"] - 1) <= 0.01 for loss in last.values()))


if __name__ == "__main__":
    sys.exit(main())
