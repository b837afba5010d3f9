"""Launches operations in each kind of plan, for compute-sanitizer: those that are named, or else all."""

import sys

import torch
from operations import OPERATIONS, Call


def launch_each_plan(name):
    """Each tensor gets memory of its own, so that a stray access shows."""
    call = Call(name, "cuda")
    own = {argument: torch.empty_like(tensor).copy_(tensor) for argument, tensor in call.tensors.items()}
    for plan in call.plans(with_clusters=True):
        print(name, plan, flush=True)
        call.launch(plan, **own)
        torch.cuda.synchronize()


if __name__ == "__main__":
    for name in sys.argv[1:] or OPERATIONS:
        launch_each_plan(name)
    print("All launched")
