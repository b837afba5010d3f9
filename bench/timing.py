"""Times GPU calls as CUDA graph replays, with the contenders taking turns."""

import functools
import itertools
import math
import random
import statistics
import time

import torch

MOST_CALLS, MOST_IDLE_BYTES = 256, 2**34


class Burst:
    """A graph of `calls` calls, each with the next of `copies` copies of the weights."""

    def __init__(self, call, copies, calls, stream=None, pool=None):
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream or torch.cuda.Stream()):
            self.graph.capture_begin(pool)
            try:
                for number in range(calls):
                    call(number % copies)
            finally:
                self.graph.capture_end()

    def microseconds(self, replays=1):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(300_000)  # keeps the GPU waiting until the host has queued the replay
        start.record()
        for _ in range(replays):
            self.graph.replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / (self.calls * replays)


def burst_of(call, copies, burst_us, expected_us=None):
    call(0)  # compiles
    torch.cuda.synchronize()
    expected_us = expected_us or Burst(call, copies, copies).microseconds()
    laps = min(MOST_CALLS // copies, round(burst_us / (expected_us * copies)))
    return Burst(call, copies, copies * max(1, laps))


def race(calls, copies, *, burst_us=3000, rounds=7, rest_s=0.006, expected_us=None, pick=statistics.median):
    """The median microseconds of each call. Rests and a shuffled order keep one from running in another's heat."""
    bursts = {name: burst_of(call, copies, burst_us, expected_us) for name, call in calls.items()}
    samples = {name: [] for name in bursts}
    turns, shuffler = list(bursts.items()), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(turns)
        for name, burst in turns:
            time.sleep(rest_s)
            samples[name].append(burst.microseconds())
    del bursts, turns, burst
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > MOST_IDLE_BYTES:
        torch.cuda.empty_cache()  # The pools of graphs that are gone are not given back during a capture.
    return {name: round(pick(times), 2) for name, times in samples.items()}


def race_in_a_model(calls, copies, **pace):
    """With an ordinary small kernel before each call, whose time is taken off. Back to back, ours would overlap."""
    small = torch.zeros(4096, device="cuda")
    behind = {name: lambda copy, call=call: (small.add_(1), call(copy)) for name, call in calls.items()}
    us = race(behind | {None: lambda _: small.add_(1)}, copies, **pace)
    return {name: round(us[name] - us[None], 2) for name in calls}


class Sprints:
    """Times a call both in a model and back to back, in a few milliseconds: for sweeps over thousands of plans."""

    ROUNDS = 3
    DISCARDED = 4  # On an H200, the first eight graphs of a race were up to 0.7 us a call faster than long bursts.

    def __init__(self):
        self.small, self.stream = torch.zeros(4096, device="cuda"), torch.cuda.Stream()
        self.larger_than_l2, self.pool = torch.zeros(2**25, device="cuda"), torch.cuda.graph_pool_handle()
        self.spacers = functools.cache(lambda count: self._capture([self.space] * count))
        self.space()
        self.spacers(1)  # A pool must always have a graph.

    def space(self):
        self.small.add_(1)

    def _capture(self, steps):
        graph = Burst(lambda number: steps[number](), len(steps), len(steps), self.stream, self.pool).graph
        graph.replay()  # The first replay uploads it.
        return graph

    def _microseconds(self, sprints, rest_us):
        """Each sprint is a step that brings its kernel into the caches, and a graph."""
        events = [[[torch.cuda.Event(enable_timing=True) for _ in "se"] for _ in sprints] for _ in range(self.ROUNDS)]
        for pairs in events:
            self.larger_than_l2.max()
            torch.cuda._sleep(60_000 * len(sprints))  # lets the host get ahead
            for (prime, graph), (start, end) in zip(sprints, pairs, strict=True):
                if rest_us:
                    torch.cuda._sleep(round(1800 * rest_us))
                prime()
                start.record()
                graph.replay()
                end.record()
        torch.cuda.synchronize()
        return [1e3 * statistics.median(s.elapsed_time(e) for s, e in own) for own in zip(*events, strict=True)]

    def race(self, calls, copies, count, rest_us=0):
        """Microseconds in a model and back to back, from `count` calls each way, which is at least 2."""
        next_copy, sprints = itertools.cycle(range(copies)), []
        for call in [*itertools.islice(itertools.cycle(calls.values()), self.DISCARDED), *calls.values()]:
            for is_spaced in True, False:
                prime, *steps = (functools.partial(call, next(next_copy)) for _ in range(1 + count))
                steps = [x for step in steps for x in (self.space, step)] if is_spaced else [self.space, *steps]
                prime()
                sprints.append((prime, self._capture(steps)))
        sprints += [(self.space, self.spacers(count)), (self.space, self.spacers(1))]
        *us, all_spacers, one_spacer = self._microseconds(sprints, rest_us)[2 * self.DISCARDED :]
        in_a_model = [(total - all_spacers) / count for total in us[::2]]
        chained = [
            (total - one_spacer - first) / (count - 1) for total, first in zip(us[1::2], in_a_model, strict=True)
        ]
        return [{name: round(x, 2) for name, x in zip(calls, own, strict=True)} for own in (in_a_model, chained)]


def beside_others(call, copies, others):
    """Microseconds a call while that many long kernels of one block run, as communication kernels do."""
    burst, streams, samples = burst_of(call, copies, 2000), [torch.cuda.Stream() for _ in range(others)], []
    for _ in range(7):
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(20_000_000)
        samples.append(burst.microseconds())
        torch.cuda.synchronize()
    return round(statistics.median(samples), 2)


def sustained(call, copies, seconds):
    """Microseconds a call in the last second of a run that long, by when the card has throttled."""
    burst = burst_of(call, copies, 20_000)
    per_second = math.ceil(1e6 / (burst.microseconds() * burst.calls))
    burst.microseconds(per_second * (seconds - 1))
    return round(burst.microseconds(per_second), 2)
