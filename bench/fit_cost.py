"""Fits the planner's cost model to the sweeps in bench/sweeps. Needs scipy, torch and a C compiler, and no GPU.

It prints the regret (the chosen plan's time over the fastest measured one's) on shapes that the fit has not seen: each
fold leaves out all shapes of some layers, on both cards. --write then fits everything and saves it.
"""

import argparse
import re
import textwrap
import zlib

import numpy as np
import torch
from scipy.optimize import least_squares
from stored_sweeps import ROOT, Sweeps, kind_of, layer_of
from torch.nn.functional import softsign as squash

# Each network, and the families whose plans it corrects.
NETWORKS = {
    "fp8": {"scaled": ("tall", "skinny")},
    "gemm": {"broad": ("broad",), "thin": ("shrink", "expand")},
    "conv": {"conv": ("broad",)},
    "short_fp8": {"short_scaled": ("tall", "skinny")},
    "short_gemm": {"short_broad": ("broad",), "short_thin": ("shrink",)},
}
MEMBERS, BATCH_SHAPES = 3, 128


class WeightColumn:
    """One of the values of each WEIGHT in a header."""

    def __init__(self, name, column):
        self.path = ROOT / "src/plan/cost/fitted" / name
        self.pattern = re.compile(rf"^(WEIGHT\(\w+, (?:[^,]+, ){{{column}}})([^,]+)", re.MULTILINE)

    def read(self):
        return [float(value) for _, value in self.pattern.findall(self.path.read_text())]

    def write(self, values):
        """Takes as many as it needs from the iterator."""
        self.path.write_text(self.pattern.sub(lambda match: f"{match[1]}{next(values):.4g}", self.path.read_text()))


COLUMNS = {
    "fp8": [WeightColumn("sm90_weights.h", 0)],
    "gemm": [WeightColumn("sm90_weights.h", 1), WeightColumn("thin_weights.h", 0)],
    "conv": [WeightColumn("sm90_weights.h", 2)],
    "short_fp8": [WeightColumn("sm90_weights.h", 3)],
    "short_gemm": [WeightColumn("sm90_weights.h", 4), WeightColumn("thin_weights.h", 1)],
}


def targets(sweeps, traits, owner, used):
    """What to estimate. Beside calls timed in a model, any other is given what the most similar plans lost there."""
    times, extra_us = sweeps.measured.copy(), np.exp(sweeps.measured) - np.exp(sweeps.chained)
    is_in_a_model = sweeps.is_in_a_model[sweeps.shape_of]
    for own in (owner.numpy() == number for number in np.unique(owner[is_in_a_model])):
        lenders, borrowers = own & is_in_a_model & used[sweeps.shape_of], np.flatnonzero(own & ~is_in_a_model)
        places = torch.tensor(traits / np.maximum(traits[lenders].std(0), 0.1))
        for part in np.array_split(borrowers, 32):
            nearest = torch.cdist(places[part], places[lenders]).topk(min(16, lenders.sum()), largest=False).indices
            alone, lost = np.exp(times[part]), extra_us[lenders][nearest.numpy()].mean(1)
            times[part] = np.log(np.maximum(alone + lost, alone / 10))  # On a busy card, a loss can be far below zero.
    return times


def fit_formula(sweeps, times, start, used):
    matters = sweeps.importance(times)

    def residuals(log_weights):
        error = sweeps.formula(np.exp(log_weights))[0] - times
        shared = np.add.reduceat(error * matters, sweeps.starts)  # changes no choice, so it counts for less
        own = (error - shared[sweeps.shape_of]) * np.sqrt(matters)
        return np.concatenate([own[used[sweeps.shape_of]], 0.5 * shared[used], 0.03 * (log_weights - np.log(start))])

    def jacobian(x, step=0.01):  # wide enough to see across the formula's roundings
        here = residuals(x)
        return np.stack([(residuals(x + step * unit) - here) / step for unit in np.eye(len(x))], axis=1)

    return np.exp(least_squares(residuals, np.log(start), jacobian, max_nfev=10).x)


def log_factor(vote):
    return 0.3 * squash(vote)


class Network:
    """The twin of correction.c. Its units are trained as separate members, whose mean is steadier than any."""

    def __init__(self, traits, units):
        self.least, self.greatest = traits.amin(0), traits.amax(0)
        self.mean, self.spread = traits.mean(0), traits.std(0).clamp(min=0.01)
        torch.manual_seed(0)
        self.inner = torch.nn.Linear(traits.shape[1], units)
        self.outer = torch.nn.Parameter(0.1 * torch.randn(units))
        self.outer_bias = torch.nn.Parameter(torch.zeros(MEMBERS))
        self.member_of = torch.eye(MEMBERS).repeat(units // MEMBERS, 1)

    def votes(self, traits):
        scaled = (traits.clamp(self.least, self.greatest) - self.mean) / self.spread
        return squash(self.inner(scaled)) @ (self.outer[:, None] * self.member_of) + self.outer_bias

    def as_c(self):
        inner = self.inner.weight.T / self.spread[:, None]
        fields = {
            "least": self.least,
            "greatest": self.greatest,
            "inner": inner,
            "inner_bias": self.inner.bias - self.mean @ inner,
            "outer": self.outer / MEMBERS,
            "outer_bias": self.outer_bias.mean(),
        }

        def text(x):
            return "{" + ", ".join(map(text, x)) + "}" if x.dim() else f"{x.item():.4f}F"

        lines = [textwrap.fill(f".{name} = {text(value)},", 120) for name, value in fields.items()]
        return "\n".join(["/* Written by bench/fit_cost.py. */", *lines, ""])


def votes_of(networks, owner, traits):
    """`owner` says which network each plan belongs to."""
    votes = torch.zeros(len(traits), MEMBERS)
    for number, network in enumerate(networks):
        votes[owner == number] = network.votes(traits[owner == number])
    return votes


def loss_of(networks, owner, traits, shape_of, error, excess, matters):
    def total(values):
        return torch.zeros(int(shape_of[-1]) + 1, MEMBERS).index_add(0, shape_of, values)

    corrected = error + log_factor(votes_of(networks, owner, traits))
    shared = total(corrected * matters)
    own = corrected - shared[shape_of]
    odds = torch.exp((-(own + excess) / 0.015).clamp(-40, 40))
    regret = total(odds * excess) / total(odds)  # of a choice that is blurred, to give it a slope
    return total(own**2 * matters).mean() + 0.1 * (shared**2).mean() + 0.02 * regret.mean()


def fit_networks(sweeps, times, estimates, traits, owner, used, steps):
    traits, shape_of = torch.tensor(traits), torch.tensor(sweeps.shape_of)
    columns = torch.tensor(np.stack([estimates - times, sweeps.excess(times), sweeps.importance(times)])).float()
    is_seen = torch.tensor(used)[shape_of]
    networks = [Network(traits[is_seen & (owner == n)], sweeps.model.unit_count()) for n in owner.unique()]
    parameters = [x for network in networks for x in (*network.inner.parameters(), network.outer, network.outer_bias)]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=steps)
    draw, shapes = np.random.default_rng(0), np.flatnonzero(used)
    plans_of = np.split(np.arange(len(times)), sweeps.starts[1:])
    for _ in range(steps):
        drawn = [plans_of[shape] for shape in draw.choice(shapes, BATCH_SHAPES)]
        plans = torch.tensor(np.concatenate(drawn))
        places = torch.tensor(np.repeat(np.arange(BATCH_SHAPES), [*map(len, drawn)]))
        optimiser.zero_grad()
        (100 * loss_of(networks, owner[plans], traits[plans], places, *columns[:, plans, None])).backward()
        optimiser.step()
        schedule.step()
    return networks


def fit(sweeps, start, used, families, steps):
    owner = torch.tensor([next(i for i, own in enumerate(families) if name.startswith(own)) for name in sweeps.names])
    times = targets(sweeps, sweeps.formula(start)[1], owner, used)
    weights = fit_formula(sweeps, times, start, used)
    estimates, traits = sweeps.formula(weights)
    networks = fit_networks(sweeps, times, estimates, traits, owner, used, steps)
    correction = log_factor(votes_of(networks, owner, torch.tensor(traits)).mean(1)).detach().numpy()
    return weights, networks, estimates, estimates + correction


def report(title, sweeps, estimates):
    regrets, chained = sweeps.regrets(estimates, sweeps.timed), sweeps.regrets(estimates, sweeps.chained)
    print(f"{title}: mean regret {regrets.mean():.1%}")
    labels = [(shape["card"], kind_of(shape), "chained_us" in shape) for shape in sweeps.shapes]
    for card, kind, is_in_a_model in sorted(set(labels)):
        mine = np.array([label == (card, kind, is_in_a_model) for label in labels])
        ways = [("in a model", regrets[mine])] * is_in_a_model + [("back to back", chained[mine])]
        figures = "; ".join(f"{way} mean {values.mean():.1%}, worst {values.max():.0%}" for way, values in ways)
        print(f"  {card}, {mine.sum()} {kind} shapes: {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", choices=COLUMNS)
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=6000, help="of training each network")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    sweeps, columns, named = Sweeps(options.operations), COLUMNS[options.operations], NETWORKS[options.operations]
    start = np.array([value for column in columns for value in column.read()])
    if options.folds:
        fold_of = np.array([zlib.crc32(layer_of(s).encode()) % options.folds for s in sweeps.shapes])
        fits = [fit(sweeps, start, fold_of != fold, named.values(), options.steps) for fold in range(options.folds)]
        for title, which in ("Unseen shapes, formula alone", 2), ("Unseen shapes", 3):
            report(title, sweeps, np.choose(fold_of[sweeps.shape_of], [result[which] for result in fits]))
    if options.write:
        weights, networks, _, estimates = fit(
            sweeps, start, np.ones(len(sweeps.shapes), bool), named.values(), options.steps
        )
        report("Fitted shapes", sweeps, estimates)
        values = iter(weights)
        for column in columns:
            column.write(values)
        for name, network in zip(named, networks, strict=True):
            (ROOT / f"src/plan/cost/fitted/{name}_correction.inc").write_text(network.as_c())


if __name__ == "__main__":
    main()
