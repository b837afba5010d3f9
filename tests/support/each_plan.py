"""Launches operations in each kind of plan, for compute-sanitizer."""

import argparse
import re

import torch
from larger_calls import LARGER_CALLS
from operations import OPERATIONS, Call


def launch_each_plan(name, for_initcheck):
    """Each tensor gets memory of its own, so that a stray access shows."""
    call = Call(name, "cuda")
    own = {argument: torch.empty_like(tensor).copy_(tensor) for argument, tensor in call.tensors.items()}
    for found in call.plans(with_clusters=True):
        # Only a layer reads what its own GEMMs store.
        plan = re.sub(r"staging=\d", "staging=0", found) if for_initcheck and ";" in (found or "") else found
        print(name, plan, flush=True)
        call.launch(plan, **own)
        torch.cuda.synchronize()


def launch_larger_call(name):
    call, plans = LARGER_CALLS[name]("cuda")
    for plan in None, *plans:
        print(name, plan, flush=True)
        call(**{"plan": plan} if plan else {})
        torch.cuda.synchronize()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=[*OPERATIONS, *LARGER_CALLS])
    parser.add_argument("--for-initcheck", action="store_true", help="layers do not store by TMA, which it cannot see")
    options = parser.parse_args()
    torch.autograd.set_multithreading_enabled(False)  # Its thread could still be freeing memory when Python exits.
    for name in options.operations:
        if name in OPERATIONS:
            launch_each_plan(name, options.for_initcheck)
        elif not options.for_initcheck:  # Their steps hand rows on by TMA.
            launch_larger_call(name)
    print("All launched")
